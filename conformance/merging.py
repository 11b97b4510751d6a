"""Joins graph files into one, so that many samples share a run of the C++ compiler."""

from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

_NAMING_KEYS = ("name", "label", "value", "input", "aliases")
_SECTIONS = {
    "forward": ("inputs", "nodes", "outputs", "mutations", "saved"),
    "backward": ("saved", "tangents", "nodes", "gradients", "mutations"),
}


def merged(documents: Sequence[Json]) -> Json:
    """The n-th document's nodes get the source `part n`. All sizes must be constant."""
    joint: Json = {"format": "graphopt", "version": 1, "schemas": {}, "constants": []}
    joint |= {phase: {key: [] for key in keys} for phase, keys in _SECTIONS.items()}
    if default_dtype := documents[0].get("default_dtype"):
        joint["default_dtype"] = default_dtype
    for n, document in enumerate(documents):
        earlier_outputs = len(joint["forward"]["outputs"])
        joint["schemas"] |= document.get("schemas", {})
        joint["constants"] += [_entry(entry, n) for entry in document.get("constants", [])]
        for phase, keys in _SECTIONS.items():
            for key in keys:
                entries = [_entry(entry, n) for entry in document.get(phase, {}).get(key, [])]
                if key == "tangents":
                    entries = [{**e, "output": e["output"] + earlier_outputs} for e in entries]
                joint[phase][key] += entries
    if not joint["backward"]["tangents"]:
        del joint["backward"], joint["forward"]["saved"]
    return joint


def _entry(entry: Any, n: int) -> Any:
    if entry is None:
        return None
    if isinstance(entry, str):
        return f"p{n}_{entry}"
    if "op" not in entry:
        return entry | {key: _entry(entry[key], n) for key in _NAMING_KEYS if key in entry}
    return {
        "op": entry["op"],
        "args": _argument(entry["args"], n),
        "kwargs": {key: _argument(value, n) for key, value in entry.get("kwargs", {}).items()},
        "results": [_entry(result, n) for result in entry["results"]],
        "source": f"part {n}",
        **{key: entry[key] for key in ("autograd",) if key in entry},
    }


def _argument(value: Any, n: int) -> Any:
    if isinstance(value, list):
        return [_argument(item, n) for item in value]
    return f"%p{n}_{value[1:]}" if isinstance(value, str) else value

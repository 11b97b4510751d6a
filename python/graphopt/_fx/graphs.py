"""graphopt.to_fx: an optimized graph or pair as torch.fx.GraphModules."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental import symbolic_shapes

from graphopt._cli import run_cli
from graphopt._errors import Error
from graphopt._files import temporary_folder
from graphopt._fx.builder import Builder
from graphopt._fx.safetensors import read_safetensors
from graphopt._fx.sizes import Json
from graphopt._torch import ConstantSource, FakeTensorMode


@dataclass(frozen=True)
class Graphs:
    """`forward(*inputs)` returns `(*outputs, *saved)`.

    `backward(*saved, *tangents)` returns a gradient or None for each input.
    """

    forward: fx.GraphModule
    backward: fx.GraphModule | None
    inputs: list[str]  # their names, without the stored weights, which `forward` holds
    output_count: int
    tangents: list[int]  # the output that each is the gradient of


def to_fx(path: str | os.PathLike[str]) -> Graphs:
    """Rebuilds what `graphopt --emit json` or `--emit ir` wrote, with each type in meta["val"].

    Any other file that the CLI reads without a hint is converted first, with its ops left whole.
    """
    path = Path(path)
    document = _optimized_document(path)
    if document is not None:
        return _rebuild(document, path)
    with temporary_folder() as folder:
        converted = Path(folder, "graph.json")
        run_cli([path.absolute(), "-o", converted, "--emit=json", "--opset=whole", "--quiet"])
        return _rebuild(json.loads(converted.read_bytes()), converted)


def _optimized_document(path: Path) -> Json | None:
    with path.open("rb") as file:
        if file.read(1) != b"{":
            return None
    try:
        document: Json = json.loads(path.read_bytes())
    except ValueError:
        return None  # The CLI says what is wrong with it.
    return document if "opset" in document and document.get("version") == 1 else None


def _rebuild(document: Json, path: Path) -> Graphs:
    mode = FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(), allow_non_fake_inputs=True)
    late = late_symbols(document)
    declared = document.get("symbols", [])
    symbols = {s["name"]: new_symbol(s, mode) for s in declared if s["name"] not in late}
    weights = _read_weights(document, path.with_suffix(".safetensors"))
    builder = Builder(document, symbols, mode)
    builder.add_inputs(weights=weights)
    forward = document["forward"]
    builder.add_nodes(forward["nodes"], conditions(document))
    outputs = [builder.result(output["value"]) for output in forward["outputs"]]
    labels = [entry["label"] for entry in forward["inputs"] if entry["label"] not in weights]
    tangents = [tangent["output"] for tangent in document.get("backward", {}).get("tangents", [])]
    return Graphs(*finish_pair(document, builder, outputs, mode), labels, len(outputs), tangents)


def late_symbols(document: Json) -> set[str]:
    nodes = document["forward"]["nodes"]
    return {node["args"][1]["int"] for node in nodes if node["op"].startswith("graphopt.bind_size")}


def conditions(document: Json) -> list[str]:
    """The symbols' ranges and the guards."""
    return [
        f"{symbol['name']} {relation} {symbol[key]}"
        for symbol in document.get("symbols", [])
        for key, relation in (("min", ">="), ("max", "<="))
        if key in symbol
    ] + list(document.get("guards", []))


def finish_pair(
    document: Json,
    forward: Builder,
    outputs: Sequence[Any],
    mode: FakeTensorMode,
    sizes_first: bool = False,
) -> tuple[fx.GraphModule, fx.GraphModule | None]:
    """Forward saves its tensors and then its sizes. `sizes_first` is for AOTAutograd's backward."""
    described = document.get("backward")
    tensors = [forward.node(name) for name in document["forward"].get("saved", [])]
    sizes = [name for name in forward.sizes.symbols if described and forward.sizes.has(name)]
    saved = [*tensors, *map(forward.sizes.argument, sizes)]
    forward.add_mutations(document["forward"].get("mutations", []))
    if not described:
        return forward.finish(outputs), None

    backward = Builder(document, forward.sizes.symbols, mode)

    def add_sizes() -> None:
        for name in sizes:
            value = forward.sizes.symbols[name]
            backward.sizes.define(name, backward.placeholder(f"size {name}", value, name))

    if sizes_first:
        add_sizes()
    for entry, node in zip(described["saved"], tensors, strict=True):
        backward.placeholder(entry["name"], node.meta["val"])
    # Backward finds the inputs that it writes to among the saved tensors.
    mutations = described.get("mutations", [])
    for name in {entry["input"] for entry in mutations} - {x["name"] for x in described["saved"]}:
        saved.insert(len(tensors), forward.node(name))
        tensors.append(backward.placeholder(name, forward.node(name).meta["val"]))
    if not sizes_first:
        add_sizes()
    for index, entry in enumerate(described["tangents"], 1):
        backward.placeholder(entry["name"], backward.fake(entry["type"]), f"tangents_{index}")
    backward.add_nodes(described["nodes"])
    gradients = {
        entry["input"]: backward.result(entry["value"]) for entry in described["gradients"]
    }
    backward.add_mutations(mutations)
    results = [gradients.get(entry["name"]) for entry in document["forward"]["inputs"]]
    return forward.finish([*outputs, *saved]), backward.finish(results)


def new_symbol(declared: Json, mode: FakeTensorMode) -> Any:
    env, example = mode.shape_env, declared["example"]
    assert env is not None
    source = ConstantSource(declared["name"])
    dynamic = symbolic_shapes.DimDynamic.DYNAMIC
    symbol = env.create_symbol(
        example, source, dynamic, positive=None, do_not_specialize_zero_one=True
    )
    size: Any = env.create_symintnode(symbol, hint=example, source=source)
    symbolic_shapes.constrain_range(size, min=declared.get("min"), max=declared.get("max"))
    return size


def _read_weights(document: Json, path: Path) -> dict[str, Tensor]:
    if "weights" not in document:
        return {}
    if not path.exists():
        raise Error(f"the graph's weights belong in {path}, which is missing")
    metadata, tensors = read_safetensors(path)
    if metadata.get("graphopt", document["weights"]) != document["weights"]:
        raise Error(f"{path} holds the weights of another graph")
    weights = {}
    for entry in document["forward"]["inputs"]:
        if entry["role"] != "argument":
            label, dtype, sizes = entry["label"], entry["type"]["dtype"], entry["type"]["sizes"]
            found = tensors.get(label)
            if found is None or (str(found.dtype), [*found.shape]) != (f"torch.{dtype}", sizes):
                raise Error(f"{path} has no '{label}' of {dtype} and sizes {sizes}")
            weights[label] = found
    return weights

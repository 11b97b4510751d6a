"""Holds the standard patterns against the true sites of many models, and checks the gradients."""

import argparse
import collections
import contextlib
import dataclasses
import re
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import graphopt
from conformance import true_sites
from conformance.families import FAMILIES, MODES, Batch, build
from conformance.isolation import isolated

# Each pattern, and its operands as a rule and an op's schema spell them.
_OPERANDS = {
    "add_rms_norm": "x, residual, w?, eps",
    "add_layer_norm": "x, residual, w?, b?, eps",
    "rms_norm": "x, w?, eps",
    "layer_norm": "x, w?, b?, eps",
    "swiglu": "gate, up",
    "geglu": "gate, up, approximate",
    "rotary": "x, cos, sin, interleaved",
    "attention": "q, k, v, mask?, scale, is_causal",
    "linear_cross_entropy": "x, w, b?, target",
}
_NOT_TENSORS = {
    "eps": "float",
    "scale": "float",
    "approximate": "str",
    "interleaved": "bool",
    "is_causal": "bool",
}
# A norm cannot be replaced both with its addition and without.
_PACKS = ([*_OPERANDS][:2], [*_OPERANDS][2:])
_COLUMNS = [*dict.fromkeys("gated" if name.endswith("glu") else name for name in _OPERANDS)]


def _rule(name: str) -> str:
    """Puts an op in the pattern's place that has the pattern's own formula."""
    operands = _OPERANDS[name].split(", ")
    names = [operand.strip("?") for operand in operands]
    kinds = [_NOT_TENSORS.get(x, "Tensor?" if x.endswith("?") else "Tensor") for x in operands]
    schema = ", ".join(map("{} {}".format, kinds, names))
    captures = ", ".join(
        f"{n}: {k if 'Tensor' in k else 'Any'}" for n, k in zip(names, kinds, strict=True)
    )
    call, results = (
        f"{name}({', '.join(names)})",
        "(Tensor, Tensor)" if "add_" in name else "Tensor",
    )
    op = f"op survey::{name}({schema}) -> {results}:\n  return std::{call}\n"
    return f"{op}rule {name}({captures}):\n  match std::{call}\n  replace survey::{call}\n"


@dataclasses.dataclass
class Outcome:
    true: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    hit: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    misses: list[str] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)


class _Loss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> Any:
        return self.model(**batch).loss


def _places(rewrites: Sequence[str]) -> true_sites.Sites:
    sites: true_sites.Sites = collections.defaultdict(collections.Counter)
    for match in filter(
        None, (re.match(r"rule '(\w+)' .* at .*?(?:, model\.([\w.]+),|$)", x) for x in rewrites)
    ):
        place = "" if match[1] == "linear_cross_entropy" else match[2] or ""  # A model has one.
        sites["gated" if match[1].endswith("glu") else match[1]][place] += 1
    return sites


@torch.no_grad()
def _step_of(graph: Path, model: nn.Module, batch: Batch) -> Tensor:
    """The loss and the gradients, by PyTorch's own kernels on the rewritten graphs."""
    pair = graphopt.to_fx(graph)
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    inputs = [
        tensors.get(name, batch.get(re.sub(r"\W*batch\W+|\W", "", name))) for name in pair.inputs
    ]
    results = pair.forward(*inputs)
    assert pair.backward is not None
    found = pair.backward(*results[pair.output_count :], torch.ones_like(results[0]))
    return _joined(model, results[0], dict(zip(pair.inputs, found, strict=True)))


def _joined(model: nn.Module, loss: Tensor, gradients: dict[str, Any]) -> Tensor:
    parts = [
        torch.zeros_like(x) if gradients.get(name) is None else gradients[name]
        for name, x in model.named_parameters()
    ]
    return torch.cat([x.detach().float().flatten() for x in (loss / 10, *parts)])


def _survey(family: str, mode: str, folder: Path, explains: bool) -> Outcome:
    inner, batch = build(family, mode)
    model, graph, outcome = _Loss(inner), folder / "in.json", Outcome()
    with torch.autocast("cpu", enabled=mode == "autocast"):
        true = true_sites.count(inner, batch)
        graphopt.export(model, (batch,), graph)
        loss = model(batch)
    loss.backward()
    expected = _joined(model, loss, {name: x.grad for name, x in model.named_parameters()})
    found: true_sites.Sites = {}
    for pack in _PACKS:
        (rules := folder / "std.rules").write_text("".join(map(_rule, pack)))
        flags, explain = ["--emit=json", "--opset=whole"], pack if explains else []
        report = graphopt.compile(
            graph, folder / "out.json", rules=[rules], flags=flags, explain=explain
        )
        found |= _places(report["rewrites"])
        error = (_step_of(folder / "out.json", model, batch) - expected).norm() / expected.norm()
        if not error < (3e-2 if mode == "autocast" else 1e-4):
            outcome.faults.append(f"with {', '.join(pack)}, the step is off by {error:.1e}")
    for name in _COLUMNS:
        ours = found.get(name, collections.Counter())
        outcome.true[name], outcome.hit[name] = true[name].total(), (ours & true[name]).total()
        outcome.misses += [f"{name} misses {path}" for path in true[name] - ours]
        outcome.faults += [f"{name} also hits '{path}'" for path in ours - true[name]]
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?", default="", help="a regular expression for family/mode")
    parser.add_argument("--explain", action="store_true", help="print each rule's closest misses")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave each case's files there")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # A forked process cannot use its parent's threads.

    def survey(cases: Sequence[str]) -> dict[str, Outcome]:
        outcomes = {}
        for case in cases:
            with contextlib.ExitStack() as stack:
                folder = Path(
                    options.keep or stack.enter_context(tempfile.TemporaryDirectory()), case
                )
                folder.mkdir(parents=True, exist_ok=True)
                family, mode = case.split("/")
                try:
                    outcomes[case] = _survey(family, mode, folder, options.explain)
                except Exception as error:
                    outcomes[case] = Outcome(faults=[f"{type(error).__name__}: {error}"])
        return outcomes

    cases = [f"{family}/{mode}" for family in FAMILIES for mode in MODES]
    cases = [case for case in cases if re.search(options.cases, case)]
    batches = [cases[n : n + 16] for n in range(0, len(cases), 16)]
    rows: dict[str, Outcome] = collections.defaultdict(Outcome)
    for fresh in isolated(survey, batches, lambda text: Outcome(faults=[text])):
        for case, outcome in fresh.items():
            for row in (rows[case.split("/")[0]], rows["all"]):
                row.true += outcome.true
                row.hit += outcome.hit
                row.faults += outcome.faults
            print(
                *(f"{case}: {x}\n" for x in outcome.misses + outcome.faults),
                sep="",
                end="",
                flush=True,
            )
    print("| family |", " | ".join(_COLUMNS), "|\n| --- |" + " ---: |" * len(_COLUMNS))
    for name in (name for name in (*FAMILIES, "all") if name in rows):
        true, hit = rows[name].true, rows[name].hit
        print(
            f"| {name} |",
            " | ".join(f"{hit[x]}/{true[x]}" if true[x] else "" for x in _COLUMNS),
            "|",
        )
    share = rows["all"].hit.total() / max(rows["all"].true.total(), 1)
    print(
        f"\n{share:.1%} of {rows['all'].true.total()} sites hit; {len(rows['all'].faults)} faults"
    )
    return 0 if share >= 0.98 and not rows["all"].faults else 1


if __name__ == "__main__":
    sys.exit(main())

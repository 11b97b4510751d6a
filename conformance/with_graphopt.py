"""Exports each sample by itself, and compiles and runs many together."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import sympy
from torch import Tensor

import graphopt
from conformance.merging import Json, merged
from conformance.observation import Observation, copy_of, observe, separate
from conformance.outcomes import Outcome, Status, failure
from conformance.reference import Reference, strides_that_matter
from graphopt._cli import run_cli
from graphopt._runtime.structure import tuple_of

Results = Iterator[tuple[Reference, Outcome]]


@dataclass(frozen=True)
class _Captured:
    reference: Reference
    document: Json
    derives: bool


def run(references: Sequence[Reference], derives: bool = False) -> Results:
    """With `derives`, the captured backward is dropped, and --train makes another."""
    with tempfile.TemporaryDirectory(prefix="conformance-") as name:
        graph = Path(name, "in.json")
        batch = []
        for reference in references:
            sample = reference.sample
            try:
                graphopt.export(sample.function, [copy_of(x) for x in sample.tensors], graph)
            except graphopt.UnsupportedError as error:
                # With a cause, it only explains what PyTorch's tracing raised.
                status = Status.NOT_CAPTURABLE if error.__cause__ else Status.REFUSED
                yield reference, failure(status, error)
            except Exception as error:
                yield reference, failure(Status.NOT_CAPTURABLE, error)
            else:
                captured = _Captured(reference, json.loads(graph.read_text()), derives)
                if derives and "backward" not in captured.document:
                    yield reference, Outcome(Status.NOT_CAPTURABLE, "it has no gradient")
                elif "symbols" in captured.document:  # which merging does not rename
                    yield from _run_together([captured], graph)
                else:
                    batch.append(captured)
        yield from _run_together(batch, graph)


def _run_together(batch: Sequence[_Captured], graph: Path) -> Results:
    if not batch:
        return
    references = [each.reference for each in batch]
    library, report_file = graph.with_suffix(".so"), graph.with_name("report.json")
    document = merged([each.document for each in batch]) if batch[1:] else batch[0].document
    flags = ["--train"] if batch[0].derives else []
    tensors = [tensor for reference in references for tensor in reference.sample.tensors]
    graph.write_text(json.dumps(_without_backward(document, tensors) if flags else document))
    try:
        run_cli([graph, "-o", library, "--quiet", "--report", report_file, *flags])
        loaded = graphopt.load(library)
        joint = observe(
            lambda *inputs: y if isinstance(y := loaded(*inputs), tuple) else (y,),
            tensors,
        )
    except Exception as error:
        if batch[1:]:
            for part in _narrowed(batch, str(error)):
                yield from _run_together(part, graph)
        else:
            is_refusal = isinstance(error, graphopt.UnsupportedError)
            yield references[0], failure(Status.REFUSED if is_refusal else Status.CRASHED, error)
        return
    report = json.loads(report_file.read_text())
    found = separate(joint, [reference.expected for reference in references])
    for n, each in enumerate(batch):
        own = [
            {_op_of(node) for node in report[key] if not batch[1:] or f"part {n})" in node}
            for key in ("fallback_nodes", "recorded_types")
        ]
        status, detail = _verdict(each, found[n])
        status = status or (Status.LIBTORCH if own[0] else Status.GENERATED)
        yield each.reference, Outcome(status, detail, 1, sorted(own[0]), sorted(own[1] - own[0]))


def _without_backward(document: Json, tensors: Sequence[Tensor]) -> Json:
    """The same inputs need gradients as before."""
    forward = {key: value for key, value in document["forward"].items() if key != "saved"}
    inputs = [*enumerate(entry["name"] for entry in forward["inputs"])]
    convention = {
        "arguments": [{"name": name, "tensor": n} for n, name in inputs],
        "result": tuple_of([{"tensor": n} for n in range(len(forward["outputs"]))]),
        "frozen": [n for n, tensor in enumerate(tensors) if not tensor.requires_grad],
    }
    rest = {key: value for key, value in document.items() if key != "backward"}
    return {**rest, "forward": forward, "metadata": {"python": convention}}


def _narrowed(batch: Sequence[_Captured], message: str) -> list[Sequence[_Captured]]:
    """Smaller batches, of which one holds the sample that failed."""
    if named := re.search(r"\bpart (\d+)\)", message):
        n = int(named[1])
        return [[batch[n]], [*batch[:n], *batch[n + 1 :]]]
    return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]


def _op_of(node_description: str) -> str:
    return re.split(r"[(,)]", node_description)[1]


def _verdict(captured: _Captured, found: Observation) -> tuple[Status | None, str]:
    reference = captured.reference
    fault = reference.type_fault(found)
    if not fault and (wrong_values := reference.value_fault(found)):
        return Status.WRONG, wrong_values
    if fault := fault or reference.stride_fault(found):
        traced = _traced_types(captured.document, found)
        types = zip(_types(found), _types(reference.expected), traced, strict=False)
        as_traced = [ours == recorded for ours, eager, recorded in types if ours != eager]
        return Status.AS_TRACED if as_traced and all(as_traced) else Status.WRONG, fault
    return None, ""


def _types(observation: Observation) -> list[object]:
    return [
        (str(y.dtype), list(y.shape), strides_that_matter(y.shape, y.stride()))
        for y in observation.outputs
    ]


def _traced_types(document: Json, found: Observation) -> list[object]:
    """Sizes from the data are taken from `found`."""
    forward = document["forward"]
    values = [*document.get("constants", []), *forward["inputs"]]
    values += [result for node in forward["nodes"] for result in node["results"] if result]
    by_name = {value["name"]: value["type"] for value in values}
    types: list[object] = []
    for output, y in zip(forward["outputs"], found.outputs, strict=True):
        traced = by_name[output["value"]]
        late = {
            name: size
            for name, size in zip(traced["sizes"], y.shape, strict=False)
            if isinstance(name, str)
        }
        sizes, strides = (
            [int(sympy.sympify(n).subs(late)) for n in traced[key]] for key in ("sizes", "strides")
        )
        types.append(
            (f"torch.{traced['dtype']}", sizes, strides_that_matter(sizes, tuple(strides)))
        )
    return types

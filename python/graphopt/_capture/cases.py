"""Traces a model again where it behaves differently at a size of 1."""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from graphopt._capture.examples import Examples
from graphopt._capture.flat_call import FlatCall
from graphopt._capture.writer import Written
from graphopt._torch import quiet_fake_kernels

# Every combination of three sizes. Each case costs a trace and a compilation.
_MOST_CASES = 7


@dataclass
class Traced:
    call: FlatCall
    examples: Examples
    written: Written
    viewed_by_constants: set[str]  # the labels of those parameters and buffers
    takes_any_strides: bool


def trace_cases(main: Traced, trace_at: Callable[[Mapping[str, int]], Traced]) -> list[Traced]:
    """`trace_at` takes the sizes that differ from the example's, of which each 1 is fixed."""
    cases: list[Traced] = []
    tried: list[Mapping[str, int]] = []
    pending = collections.deque(main.examples.refused_sizes())
    expected = _interface(main) if pending else None
    while pending and len(tried) < _MOST_CASES:
        if (sizes := pending.popleft()) in tried:
            continue
        tried.append(sizes)
        try:
            with quiet_fake_kernels():
                case = trace_at(sizes)
        except Exception:  # The model may raise anything at these sizes, and a guard refuses them.
            continue
        if _interface(case) == expected:
            cases.append(case)
        pending += case.examples.refused_sizes()
    return cases


def _interface(traced: Traced) -> list[Any]:
    """What a library's caller sees, apart from sizes."""
    document = traced.written.document
    forward, backward = document["forward"], document.get("backward", {})
    results = (result for node in forward["nodes"] for result in node["results"] if result)
    values = (*document.get("constants", ()), *forward["inputs"], *results)
    kinds = {x["name"]: (x["type"]["dtype"], len(x["type"]["sizes"])) for x in values}
    labels = {x["name"]: x["label"] for x in forward["inputs"]}
    convention = traced.call.convention(traced.written.results)
    return [
        [(x["label"], kinds[x["name"]]) for x in forward["inputs"]],
        [(kinds[x["value"]], labels.get(x.get("aliases"))) for x in forward["outputs"]],
        [{labels[x["input"]] for x in phase.get("mutations", ())} for phase in (forward, backward)],
        [x["output"] for x in backward.get("tangents", ())],
        [labels[x["input"]] for x in backward.get("gradients", ())],
        {key: value for key, value in convention.items() if key != "model"},
    ]

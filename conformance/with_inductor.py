"""Runs the same samples through Inductor. Those of one case share a graph."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.exc import InductorError

from conformance.observation import observe, separate
from conformance.outcomes import Outcome, Status, failure
from conformance.reference import Reference

Results = Iterator[tuple[Reference, Outcome]]


def run(references: Sequence[Reference]) -> Results:
    for _, group in itertools.groupby(references, lambda reference: reference.sample.case):
        yield from _run_together(list(group))


def _run_together(references: Sequence[Reference]) -> Results:
    calls = [(each.sample.function, len(each.sample.tensors)) for each in references]

    def everything(*inputs: Tensor) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = ()
        for function, count in calls:
            outputs, inputs = outputs + function(*inputs[:count]), inputs[count:]
        return outputs

    torch.compiler.reset()
    compiled = torch.compile(everything, dynamic=False, options={"compile_threads": 1})
    try:
        joint = observe(compiled, [x for each in references for x in each.sample.tensors])
    except Exception as error:
        if references[1:]:
            for reference in references:
                yield from _run_together([reference])
        else:
            is_own = isinstance(error, (InductorError, BackendCompilerFailed))
            yield references[0], failure(Status.CRASHED if is_own else Status.NOT_CAPTURABLE, error)
        return
    found = separate(joint, [reference.expected for reference in references])
    for reference, seen in zip(references, found, strict=True):
        if fault := reference.type_fault(seen) or reference.value_fault(seen):
            yield reference, Outcome(Status.WRONG, fault, 1)
        elif fault := reference.stride_fault(seen):
            yield reference, Outcome(Status.AS_TRACED, fault, 1)
        else:
            # Inductor does not say what it left to libtorch, or Dynamo to eager.
            yield reference, Outcome(Status.GENERATED, "", 1)

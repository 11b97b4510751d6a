"""Holds a library on a machine against eager on the CPU."""

import torch

from conformance.database import Case, Sample
from conformance.observation import Observation, copy_of, observe, separate
from conformance.reference import Reference


def reference_for(function, tensors, tolerance):
    sample = Sample(Case("cuda", "mixed"), 0, function, tensors)
    return Reference(sample, tolerance, checks_aliasing=True)


def faults(run, machine, references, checks_layout=False):
    """`run` takes the tensors of all the references. Gives a fault or None for each."""
    tensors = [copy_of(x, device=machine.device) for r in references for x in r.sample.tensors]
    joint = observe(lambda *xs: y if isinstance(y := run(*xs), tuple) else (y,), tensors)
    run.synchronize()
    parts = separate(joint, [reference.expected for reference in references])
    for reference, found in zip(references, parts, strict=True):
        on_cpu = Observation(
            *([x if x is None else x.cpu() for x in xs] for xs in vars(found).values())
        )
        fault = reference.type_fault(found) or reference.value_fault(on_cpu)
        yield fault or (reference.stride_fault(found) if checks_layout else None)


def train_step(run, inputs):
    """The loss, the gradients, and the inputs that have none as the step left them."""
    loss = run(*inputs)
    gradients = torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])
    return [
        x.detach().cpu() for x in (loss, *gradients, *(x for x in inputs if not x.requires_grad))
    ]


def assert_trains_alike(found, eager, exact):
    """Rounding moves eager too, and a gradient that is all cancellation has no scale of its own."""
    floor = 0.1 * torch.stack([x.norm() for x in exact if x.is_floating_point()]).median()
    for n, (ours, theirs, truth) in enumerate(zip(found, eager, exact, strict=True)):
        error, eager_error = ((x.double() - truth).norm() for x in (ours, theirs))
        allowed = 4 * eager_error + 2e-5 * max(truth.double().norm(), floor)
        assert error <= allowed, f"result {n} is off by {error:.2g}, and may be by {allowed:.2g}"

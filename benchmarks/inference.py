"""Times the models' logits, with weights that do not change."""

import torch
from torch import Tensor, nn
from torch._inductor import config as inductor_config

import measure
import training
from workloads import Loss, Workload


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        if isinstance(self.model, Loss):
            return self.model.model(inputs).logits
        return self.model.layers(inputs)


def build(name: str) -> tuple[nn.Module, Tensor]:
    return for_inference(training.build(name))


def for_inference(workload: Workload) -> tuple[nn.Module, Tensor]:
    model, args = workload
    # With the initial statistics, activations would shrink layer by layer into denormals.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model(*args)
    return Logits(model).eval(), args[0]


def make_step(model: nn.Module, inputs: Tensor, system: str) -> measure.Step:
    if system == "Inductor":
        run = torch.compile(model, dynamic=False, mode="max-autotune")
        # Dynamo reads this setting too, so it cannot be one of torch.compile's options.
        with inductor_config.patch(freezing=True):
            run(inputs)
    else:
        run = measure.compiled(model, system, freeze=True)
    return lambda: {"logits": [run(inputs)]}


@torch.no_grad()
def times(name: str, settings: measure.Settings) -> measure.Figures:
    model, inputs = build(name)
    expected = make_step(model, inputs, "eager")()
    steps = {s: make_step(model, inputs, s) for s in settings.among(*training.SYSTEMS)}
    for system, step in steps.items():
        measure.check(system, step(), expected, {"logits": 1e-3})
    return measure.median_seconds(steps, settings.seconds)

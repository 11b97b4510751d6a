"""The seven workloads and ten other architectures, each as a module from tensors to a loss."""

import contextlib
import functools

import torch
from torch import nn

import small_workloads
import workloads
from architectures import ARCHITECTURES


class ByName(nn.Module):
    def __init__(self, model, batch):
        super().__init__()
        self.model = model
        self.names = [name for name, value in batch.items() if torch.is_tensor(value)]
        self.settings = {name: value for name, value in batch.items() if name not in self.names}

    def forward(self, *tensors):
        result = self.model(**dict(zip(self.names, tensors, strict=True)), **self.settings)
        if result.loss is not None:
            return result.loss
        boxes = result.get("pred_boxes")
        return result.logits.logsumexp(-1).mean() + (0 if boxes is None else boxes.square().mean())


def workload(name):
    model, make_arguments = small_workloads.build(name)
    return model, make_arguments(0)


def architecture(build):
    """Dropout, stochastic depth and masking are off, since they would not draw eager's numbers."""
    torch.manual_seed(0)
    model, batch = build()
    for module in model.modules():
        module.training = isinstance(module, nn.modules.batchnorm._BatchNorm)
    # Grouped experts and the CTC loss take sizes from the data, which the CUDA target cannot.
    if build.__name__ == "mixtral":
        model.set_experts_implementation("batched_mm")
    if build.__name__ == "wav2vec2":
        del batch["labels"]
    wrapped = ByName(model, batch)
    return wrapped, [batch[name] for name in wrapped.names]


MODELS = {name: functools.partial(workload, name) for name in workloads.WORKLOADS}
MODELS |= {build.__name__: functools.partial(architecture, build) for build in ARCHITECTURES}
PRECISIONS = ("f32", "bf16")


@contextlib.contextmanager
def autocast(precision, device="cuda"):
    """torch.autocast turns itself off on a machine without a GPU."""
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, precision == "bf16")
    torch.set_autocast_dtype(device, torch.bfloat16)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])
        torch.clear_autocast_cache()

"""What the manual's reader is taken to have: a model, its files, and an op of their own."""

import torch
import torch.distributed._functional_collectives as funcol
from torch import Tensor, nn

import graphopt


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.Sequential(*(Norm() for _ in range(9)))

    def forward(self, x, y=None):
        x = self.norms(nn.functional.interpolate(x, size=(8, 8)))
        return x if y is None else (x - y).square().mean()


@torch.library.custom_op("mylib::rms_norm", mutates_args=())
def rms_norm(x: Tensor, w: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x, w.shape, w, eps)


rms_norm.register_fake(lambda x, w, eps: torch.empty_like(x))


def prepare(page):
    """Writes the files, and returns the names that the page's Python may use."""
    model, x, y = Model(), torch.randn(2, 3, 4, 4), torch.randn(2, 3, 8, 8)
    graphopt.export(model, (x, y), "in.json")
    if page in ("import.md", "gradients.md"):
        model, x = nn.Conv2d(3, 8, 3), torch.randn(1, 3, 224, 224)
        torch.export.save(torch.export.export(model, (x,)), "model.pt2")
        torch.jit._trace.trace(model, x).save("model.pt")
    if page == "distributed.md":
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    names = {"torch": torch, "graphopt": graphopt, "Tensor": Tensor, "funcol": funcol}
    return names | {"model": model, "x": x, "y": y, "F": nn.functional}

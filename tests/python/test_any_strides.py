"""A graph says whether its inputs may be copied into the layouts of its examples."""

import json

import pytest
import torch
from torch import nn

from cli import succeed

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Plain(nn.Module):
    def forward(self, x):
        return x.t().contiguous().reshape(-1).relu()


class WritesItsInput(nn.Module):
    def forward(self, x):
        x[0].add_(1)
        return x.to(torch.float32).mul_(2) + 1


class WritesBeforeReshaping(nn.Module):
    def forward(self, x):
        return (x * 2).relu_().t().reshape(-1) + 1


class WritesTheOnlyView(nn.Module):
    def forward(self, x):
        return (x * 2).reshape(-1).add_(1)


class ViewsItsOwnLayout(nn.Module):
    def forward(self, x):
        return x.clone(memory_format=torch.contiguous_format).as_strided([2, 2], [1, 3]) + 1


class WritesThroughFlatten(nn.Module):
    def forward(self, x):
        x.flatten().add_(1)
        return x + 1


class WritesThroughContiguous(nn.Module):
    def forward(self, x):
        return x.contiguous().add_(1) * 2


class WritesThroughAResult(nn.Module):
    def forward(self, x):
        y = x * 2
        y.reshape(-1).add_(1)
        return y


class ViewsTheStorage(nn.Module):
    def forward(self, x):
        return x.sin().as_strided([2, 2], [1, 3]) + 1


class ReadsAStride(nn.Module):
    def forward(self, x):
        return x * x.stride(0)


class AsksIfContiguous(nn.Module):
    def forward(self, x):
        return x + 1 if x.cos().is_contiguous() else x - 1


INDEPENDENT = [Plain, WritesItsInput, WritesBeforeReshaping, WritesTheOnlyView, ViewsItsOwnLayout]
IN_OPS = [WritesThroughFlatten, WritesThroughContiguous, WritesThroughAResult, ViewsTheStorage]
# torch.export fixes these answers, and its file has no trace of the questions.
IN_PYTHON = [ReadsAStride, AsksIfContiguous]


def eager_ignores_strides(model):
    x = torch.randn(3, 4)
    ours, theirs = x.clone(), x.t().contiguous().t()
    return torch.allclose(model(ours), model(theirs)) and torch.equal(ours, theirs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", INDEPENDENT + IN_OPS + IN_PYTHON)
def test_export_allows_other_strides_where_eager_ignores_them(kind, mode, exported):
    with mode():
        metadata = exported(kind(), torch.randn(3, 4))["metadata"]
    assert metadata.get("any_strides", False) == eager_ignores_strides(kind())
    assert ("any_strides" in metadata) == (kind in INDEPENDENT)


def allows_any_strides(path, *flags):
    document = json.loads(succeed(path, "-o", "-", "--emit=json", *flags))
    return document["metadata"].get("any_strides", False)


# Export leaves out a contiguous() that changes nothing.
@pytest.mark.parametrize("kind", [k for k in INDEPENDENT + IN_OPS if k != WritesThroughContiguous])
def test_so_does_a_pt2(kind, tmp_path):
    torch.export.save(torch.export.export(kind(), (torch.randn(3, 4),)), tmp_path / "model.pt2")
    assert allows_any_strides(tmp_path / "model.pt2") == (kind in INDEPENDENT)


@pytest.mark.parametrize("kind", INDEPENDENT + IN_OPS + IN_PYTHON)
def test_so_does_torchscript(kind, tmp_path):
    torch.jit._script.script(kind()).save(tmp_path / "model.pt")
    assert allows_any_strides(tmp_path / "model.pt", "--shape=0=3x4") == (kind in INDEPENDENT)

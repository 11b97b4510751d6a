"""A frozen weight is packed once, however often it is used."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import c_abi as abi
import graphopt
from cli import succeed


class Reusing(nn.Module):
    def __init__(self, use, sizes, times):
        super().__init__()
        self.use, self.times = use, times
        self.weight = nn.Parameter(torch.randn(sizes) / 8)
        self.biases = nn.Parameter(torch.randn(12, sizes[0]))

    def forward(self, x):
        for step in range(self.times):
            x = self.use(x, self.weight, self.biases[step]).tanh()
        return x


def frozen_bytes(path):
    """Of the plan for the example sizes."""
    entry = ctypes.CDLL(str(path)).graphopt_entry
    entry.restype = ctypes.POINTER(abi.Library)
    library = entry().contents
    inputs = (abi.Tensor * library.input_count)(
        *(
            abi.Tensor(None, abi.CPU, 0, p.rank, p.dtype, p.example_shape, p.example_strides, 0)
            for p in library.inputs[: library.input_count]
        )
    )
    plan, error = ctypes.c_void_p(), abi.Error()
    assert library.prepare(inputs, plan, error) == 0, error.value
    count = abi.Plan.from_address(plan.value).frozen_bytes
    library.release(plan)
    return count


def halves(x, weight, bias):
    return F.linear(F.linear(x, weight[:64]), weight[64:].T, bias)


def there_and_back(x, weight, bias):
    return F.conv_transpose2d(F.conv2d(x, weight, bias, padding=2), weight, padding=2)


# The use, the sizes of the weight and of the input, and the forms in which the weight is needed.
USES = {
    "fewer rows each time": (lambda x, w, b: F.linear(x[1:], w, b), (128, 128), (20, 128), 1),
    "transposed too": (lambda x, w, b: F.linear(x @ w, w, b), (128, 128), (8, 128), 2),
    "two halves": (halves, (128, 128), (8, 128), 1),
    "two slices of one shape": (
        lambda x, w, b: F.linear(F.linear(x, w[:64]), w[64:]),
        (128, 64),
        (8, 64),
        1,
    ),
    "smaller images each time": (F.conv2d, (64, 64, 2, 2), (2, 64, 16, 16), 1),
    "pointwise convolution": (F.conv2d, (64, 64, 1, 1), (2, 64, 4, 4), 1),
    "transposed convolution too": (there_and_back, (64, 64, 5, 5), (1, 64, 6, 6), 2),
}


@pytest.mark.parametrize("name", USES)
@torch.no_grad()
def test_each_form_of_a_weight_is_kept_once(name, compiled):
    use, sizes, input_sizes, forms = USES[name]
    model, x = Reusing(use, sizes, 12).double(), torch.randn(input_sizes, dtype=torch.float64)
    library = compiled(model, (x,), "--freeze")
    assert forms <= frozen_bytes(library) / model.weight.nbytes < forms + 0.5
    torch.testing.assert_close(graphopt.load(library, model)(x), model(x), atol=1e-5, rtol=1e-5)


@torch.no_grad()
def test_a_stored_layer_that_has_many_names(tmp_path):
    layer, x = nn.Linear(128, 128), torch.randn(8, 128)
    model = nn.Sequential(*[layer, nn.Tanh()] * 10)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    succeed(tmp_path / "m.pt2", "-o", tmp_path / "m.so")
    assert 1 <= frozen_bytes(tmp_path / "m.so") / layer.weight.nbytes < 1.5
    torch.testing.assert_close(graphopt.load(tmp_path / "m.so")(x), model(x))

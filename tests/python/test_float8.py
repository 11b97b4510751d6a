"""Casts to and from float8 are generated, and fuse with the arithmetic around them."""

import pytest
import torch

import graphopt

DTYPES = [torch.float8_e4m3fn, torch.float8_e5m2]


def run(compiled, function, *args):
    return graphopt.load(compiled(function, args, "--no-fallback"))(*args)


def assert_same(found, expected):
    assert found.dtype == expected.dtype
    torch.testing.assert_close(found.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
    is_number = ~expected.float().isnan()
    assert torch.equal(found.float()[is_number].signbit(), expected.float()[is_number].signbit())


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_float8_is_read_exactly(compiled, dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert_same(run(compiled, lambda x: x.float(), every), every.float())


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_half_and_its_neighbours_round_as_in_eager(compiled, dtype):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    x = torch.cat([halves, halves * (1 + 2**-23), halves * (1 - 2**-23), halves * 2**-20])
    if dtype == torch.float8_e4m3fn and torch.tensor(1e4).to(dtype).float().isnan():
        x = x[~(x.abs() > 448)]  # Before 2.13, PyTorch does not saturate.
    assert_same(run(compiled, lambda x: x.to(dtype), x), x.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_quantizing_and_restoring_rounds_inside_a_fused_kernel(compiled, dtype):
    def quantize(x):
        scale = x.abs().amax(-1, keepdim=True) / 400
        small = (x / scale).to(dtype)
        return small, small.to(torch.bfloat16) * scale, small.t().contiguous()

    x = torch.randn(13, 37)
    for found, expected in zip(run(compiled, quantize, x), quantize(x), strict=True):
        assert_same(found, expected)


def test_a_graph_with_another_kind_of_float8_is_left_to_pytorch():
    def function(x):
        return x.to(torch.float8_e4m3fnuz).float()

    x = torch.randn(5)
    with pytest.warns(UserWarning, match="float8_e4m3fnuz"):
        assert_same(torch.compile(function, backend="graphopt")(x), function(x))

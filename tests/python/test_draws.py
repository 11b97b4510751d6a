"""Equal generator state gives equal draws, whatever is fused, eliminated or differentiated."""

import json
import math
import subprocess

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import graphopt
from agreement import leaf


def seeded(function, *args):
    """The results, and the generator's state after them."""
    torch.manual_seed(3)
    return function(*args), torch.get_rng_state()


def optimized(function, reports=None, **options):
    if reports is not None:
        options["on_report"] = reports.append
    return torch.compile(function, backend="graphopt", fullgraph=True, options=options)


def written_out(q, k, v, bias):
    # The values' dropout comes between the weights' and the product that fusion replaces.
    y = F.dropout((q @ k.mT / 2 + bias).softmax(-1), 0.3) @ F.dropout(v, 0.1)
    return F.dropout(y, 0.2), torch.rand_like(q)


def as_sdpa(q, k, v, bias):
    y = F.scaled_dot_product_attention(q + torch.randn_like(q), k, v, bias, dropout_p=0.3)
    return F.dropout(y, 0.2), torch.bernoulli(q.detach().sigmoid())


@pytest.mark.parametrize(
    ("function", "batch", "length", "dtype"),
    [
        (written_out, (2, 3), 37, torch.float32),
        (written_out, (2,), 300, torch.float64),
        (as_sdpa, (2, 3), 37, torch.float32),
    ],
)
def test_a_site_draws_alike_fused_or_not(function, batch, length, dtype):
    q, k, v = (torch.randn(*batch, n, 4, dtype=dtype) for n in (70, length, length))
    bias = torch.randn(70, length, dtype=dtype, requires_grad=True)
    reports = []
    fused = seeded(optimized(function, reports), q, k, v, bias)
    unfused = seeded(optimized(function, reports, disable=["attention"]), q, k, v, bias)
    assert ["attention" in report["routines"] for report in reports] == [True, False]
    torch.testing.assert_close(fused, unfused)


def test_reentrant_checkpointing_differentiates_what_forward_drew():
    q, k, v, bias = torch.randn(2, 2, 8, 4), torch.randn(2, 2, 8, 4), leaf(2, 2, 8, 4), leaf(8, 8)
    run = optimized(lambda v: written_out(q, k, v, bias)[0])
    loss = checkpoint(run, v, use_reentrant=True).sum()
    loss.backward()
    torch.testing.assert_close((v.grad * v).sum(), loss)  # since the loss is linear in v


class NoisyGradient(torch.autograd.Function):
    """Only backward uses what forward draws."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.rand_like(x))
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def test_a_draw_that_only_backward_uses_moves_no_other():
    run, x = optimized(lambda x: F.dropout(NoisyGradient.apply(x), 0.5)), leaf(100)
    with torch.no_grad():
        without_gradients = seeded(run, x)
    torch.testing.assert_close(seeded(run, x), without_gradients)


def test_draws_do_not_depend_on_layouts_or_on_consumers():
    def draw(x):
        return F.dropout(x, 0.5), torch.randn_like(x)

    def padded(x):
        return [F.pad(y, (3, 2))[..., 3:-2] for y in draw(x)]

    x = torch.ones(2, 19, 5, 21)
    expected = seeded(optimized(draw), x)
    torch.testing.assert_close(seeded(optimized(padded), x), expected)
    channels_last = x.to(memory_format=torch.channels_last)
    torch.testing.assert_close(seeded(optimized(draw), channels_last), expected)


def test_backward_takes_no_seed_and_survives_hooks_that_round():
    q, k, v = torch.zeros(1, 2, 9, 4), torch.zeros(1, 2, 8, 4), leaf(1, 2, 8, 4)
    run = optimized(lambda v: F.dropout(F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)))

    def pack(x):
        return (x.dtype, x.half() if x.is_floating_point() else x)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept[1].to(kept[0])):
        loss = run(v).sum()
    state = torch.get_rng_state()
    loss.backward()
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close((v.grad * v).sum(), loss, rtol=1e-2, atol=1e-2)


def test_freezing_keeps_drawing():
    class Noisy(torch.nn.Linear):
        def forward(self, x):
            return x + F.dropout(self.weight) + torch.rand(8, 8)

    run, x = optimized(Noisy(8, 8), freeze=True), torch.zeros(8, 8)
    with torch.no_grad():
        assert (run(x) != run(x)).all()


def test_dropout_is_independent_across_positions_sites_and_calls():
    rate = 0.3
    run, x = optimized(lambda x: (F.dropout(x, rate), F.dropout(x, rate))), torch.ones(1 << 21)

    def standardized(y):
        return ((y != 0).float() - (1 - rate)) / math.sqrt(rate * (1 - rate))

    first, *others = (standardized(y) for y in (*run(x), *run(x)))
    lags = [*range(1, 20), 600, 768, *(1 << n for n in range(5, 20))]
    for other in [x, *others, *(first.roll(lag) for lag in lags)]:
        assert abs(first @ other) < 5 * math.sqrt(x.numel())  # five standard deviations


def test_a_lowered_graph_has_one_impure_node_and_draws_the_same(exported, tmp_path):
    args = (leaf(2, 2, 8, 4), leaf(2, 2, 8, 4), leaf(2, 2, 8, 4), torch.randn(8, 8))
    exported(written_out, args)

    def run_cli(source, result, *flags):
        subprocess.run(["graphopt", source, "-o", result, "-q", *flags], cwd=tmp_path, check=True)
        return tmp_path / result

    lowered = run_cli("in.json", "lowered.json", "--emit", "json", "--opset", "lowered")
    nodes = json.loads(lowered.read_text())["forward"]["nodes"]
    draws = [node for node in nodes if "rand" in node["op"] or "aten.bernoulli" in node["op"]]
    assert [node["results"][0]["type"]["dtype"] for node in draws] == ["int64"]
    libraries = [run_cli(name, f"{name}.so") for name in ("in.json", "lowered.json")]
    torch.testing.assert_close(*(seeded(graphopt.load(library), *args) for library in libraries))

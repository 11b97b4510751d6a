"""Behaviours at the limits of a GPU and of NVIDIA's libraries, which the emulation has too."""

import contextlib
import math

import torch
import torch.nn.functional as F

from behaviours import BEHAVIOURS, assert_close, behaviour, error_from
from functions import leaf

__all__ = ["BEHAVIOURS"]


def with_gradients(function, tensors):
    result = function(*tensors)
    wanted = [x for x in tensors if x.requires_grad]
    return [result, *torch.autograd.grad(result.float().square().sum(), wanted)]


def on_cpu(tensors, dtype=None):
    return [
        x.detach()
        .to("cpu", dtype if x.is_floating_point() else None)
        .requires_grad_(x.requires_grad)
        for x in tensors
    ]


def assert_near(found, expected, share):
    for ours, truth in zip(found, expected, strict=True):
        error = (ours.cpu().double() - truth).norm() / truth.norm()
        assert error <= share, f"off by {error:.2g} of its size"


def shifted(x):
    """The same values, one element past an aligned address."""
    storage = x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride())
    return storage.copy_(x.detach()).requires_grad_(x.requires_grad)


def many_hits(table, values, at, image):
    return torch.stack(
        [
            (F.embedding(at, table) * values).float().sum(),
            (table[at] * values).float().sum(),
            table.index_put((at,), values, True).float().sum(),
            F.interpolate(image, size=(64, 64), mode="bilinear").float().sum(),
        ]
    )


def hits_in_bf16():
    values = (torch.rand(4096, 8) + 0.5).bfloat16()
    return [
        leaf(3, 8, dtype=torch.bfloat16),
        values,
        torch.ones(4096, dtype=torch.int64),
        leaf(1, 1, 2, 2, dtype=torch.bfloat16),
    ]


@behaviour(many_hits, hits_in_bf16)
def half_precision_scatters_sum_in_f32(run, _machine, *tensors):
    def results(function, table, values, at, image):
        sums = function(table, values, at, image)
        pairs = ((0, table), (1, table), (3, image))
        return [sums[2], *(torch.autograd.grad(sums[n], x, retain_graph=True)[0] for n, x in pairs)]

    assert_near(results(run, *tensors), results(many_hits, *on_cpu(tensors, torch.float64)), 0.01)


def colliding(x, values, at):
    return x.index_add(0, at, values), x.index_put((at,), values)


def collisions():
    return [torch.randn(4, 40), torch.randn(3000, 40) * 1e3, torch.randint(4, (3000,))]


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@behaviour(colliding, collisions, "--deterministic")
def deterministic_scatters_keep_their_order(run, _machine, x, values, at):
    added, put = x.cpu().clone(), x.cpu().clone()
    for row, index in zip(values.cpu(), at.tolist(), strict=True):
        added[index] += row
        put[index] = row
    with deterministic_algorithms():
        for _ in range(2):
            torch.testing.assert_close(
                run(x, values, at), (added, put), rtol=0, atol=0, check_device=False
            )


@behaviour(colliding, collisions)
def other_scatters_refuse_deterministic_algorithms(run, _machine, *tensors):
    with deterministic_algorithms():
        assert "without --deterministic" in error_from(lambda: run(*tensors))


def images_and_weights():
    images = torch.randn(7, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    weights = torch.randn(4, 3, 3, 3).contiguous(memory_format=torch.channels_last)
    return [images.requires_grad_(), weights.requires_grad_()]


@behaviour(F.conv2d, images_and_weights)
def convolutions_refuse_a_deterministic_cudnn(run, _machine, *tensors):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert "without --deterministic-convolutions" in error_from(lambda: run(*tensors))


@behaviour(F.conv2d, images_and_weights, "--deterministic-convolutions")
def convolutions_can_be_deterministic(run, machine, *tensors):
    with (
        torch.backends.cudnn.flags(enabled=True, deterministic=True),
        machine.setting("varying convolutions", 0),
    ):
        assert_close(with_gradients(run, tensors), with_gradients(F.conv2d, on_cpu(tensors)))
        assert machine.is_real or machine.number("varying convolutions").value == 0


@behaviour(F.conv2d, images_and_weights)
def convolutions_take_unaligned_views(run, _machine, *tensors):
    found = with_gradients(run, [shifted(x) for x in tensors])
    assert_close(found, with_gradients(F.conv2d, on_cpu(tensors)))


@behaviour(F.conv2d, images_and_weights)
def a_convolution_that_is_too_large_runs_in_pieces(run, machine, *tensors):
    with machine.setting("most elements in a convolution", 2 * tensors[0][0].numel()):
        assert_close(with_gradients(run, tensors), with_gradients(F.conv2d, on_cpu(tensors)))


@behaviour(torch.baddbmm, lambda: [leaf(66000, 1, 2), leaf(66000, 2, 3), leaf(66000, 3, 2)])
def a_batch_may_have_more_than_65535_products(run, _machine, *tensors):
    assert_close(with_gradients(run, tensors), with_gradients(torch.baddbmm, on_cpu(tensors)))


def two_products(x, w, b, y):
    return F.linear(x, w, b)[None] @ y


def product_operands():
    return [leaf(70, 37), leaf(66, 37), leaf(66), leaf(2, 66, 5)]


@behaviour(two_products, product_operands)
def a_product_needs_no_algorithm_of_cublas(run, machine, *tensors):
    with machine.setting("cuBLASLt has no algorithms", 1):
        found = with_gradients(run, tensors)
    assert_near(found, with_gradients(two_products, on_cpu(tensors, torch.float64)), 1e-5)


@behaviour(torch.sin, lambda: [torch.randn(5)])
def no_other_gpu_gets_a_context(run, machine, x):
    assert_close(run(x), x.sin())
    assert machine.is_real or machine.number("stray contexts").value == 0


def padded_keys():
    mask = torch.zeros(1, 1, 1, 192).index_fill(3, torch.arange(64, 128), -math.inf)
    return [leaf(1, 1, 70, 8), leaf(1, 1, 192, 8), leaf(1, 1, 192, 8), mask]


@behaviour(F.scaled_dot_product_attention, padded_keys)
def attention_skips_the_tiles_that_a_mask_hides(run, _machine, *tensors):
    expected = with_gradients(F.scaled_dot_product_attention, on_cpu(tensors))
    for hidden in tensors[1:3]:
        hidden.detach()[:, :, 64:128] = math.nan
    assert_close(with_gradients(run, tensors), expected)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def grouped_heads():
    return [leaf(2, heads, 40, 16, dtype=torch.bfloat16) for heads in (4, 2, 2)]


@behaviour(causal, grouped_heads)
def half_precision_attention_is_cudnns(run, machine, *tensors):
    expected = with_gradients(causal, on_cpu(tensors, torch.float64))
    with machine.setting("fused attentions", 0):
        assert_near(with_gradients(run, tensors), expected, 0.02)
        assert machine.is_real or machine.number("fused attentions").value == 2
    assert_near(with_gradients(run, [shifted(x) for x in tensors]), expected, 0.02)


def hidden_rows():
    mask = torch.rand(2, 1, 40, 40) > 0.3
    mask[0, 0, 3] = False
    return [*(leaf(2, 2, 40, 16, dtype=torch.bfloat16) for _ in range(3)), mask]


@behaviour(F.scaled_dot_product_attention, hidden_rows)
def a_query_that_sees_no_key_gets_zeros(run, _machine, *tensors):
    expected = with_gradients(F.scaled_dot_product_attention, on_cpu(tensors, torch.float64))
    assert_near(with_gradients(run, tensors), expected, 0.02)


def dropped(q, k, v, kept=None):
    weights = (q @ k.mT).softmax(-1)
    return (F.dropout(weights, 0.25) if kept is None else weights * kept / 0.75) @ v


def drops_alike_in_backward(run, _machine, q, k, v):
    torch.manual_seed(1)
    kept = run(q, k, torch.eye(48, dtype=v.dtype, device=v.device).repeat(2, 1, 1)) != 0
    assert abs(kept.float().mean() - 0.75) < 0.03
    torch.manual_seed(1)
    expected = with_gradients(dropped, on_cpu([q, k, v, kept], torch.float64))
    assert_near(with_gradients(run, [q, k, v]), expected, 0.03)


def heads_of(depth):
    scaled = [(torch.randn(2, 48, depth) / depth**0.25).bfloat16() for _ in range(2)]
    return [*(x.requires_grad_() for x in scaled), leaf(2, 48, 48, dtype=torch.bfloat16)]


@behaviour(dropped, lambda: heads_of(16))
def cudnn_drops_the_same_weights_in_backward(*arguments):
    drops_alike_in_backward(*arguments)


@behaviour(dropped, lambda: heads_of(136))
def forward_leaves_cudnn_if_backward_must(*arguments):
    drops_alike_in_backward(*arguments)


def chain(x, w):
    for _ in range(3):
        x = F.dropout((x @ w).tanh(), 0.25)
    return x


@behaviour(chain, lambda: [leaf(8, 16), leaf(16, 16)], "--cuda-graphs")
def replays_give_new_results_and_draws(run, machine, x, w):
    def step(seed):
        torch.manual_seed(seed)
        return [result.detach().cpu().clone() for result in with_gradients(run, [x, w])]

    with machine.reusing_memory(), machine.setting("graph launches", 0):
        first = step(1)
        kept = run(x, w).detach()
        kept_values = kept.cpu().clone()
        for _ in range(4):
            assert not torch.equal(step(2)[0], first[0])
            assert_close(step(1), first)
        # Those of forward, since here only the library's own memory is reused, and no tangent's.
        assert machine.is_real or machine.number("graph launches").value >= 6
    assert_close(kept, kept_values)

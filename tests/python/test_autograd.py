"""Checkpoints, saved-tensor hooks, and what a caller or a custom op may do with a tensor."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import graphopt
from agreement import assert_agrees, leaf
from routes import build_by_each_route  # noqa: F401

KEPT = []


@torch.library.custom_op("autograd_test::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    KEPT.extend([x, x[1:], x.numpy(), torch.from_dlpack(x)])
    return x.clone()


logged.register_fake(torch.empty_like)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0].cos()


def block(x, w):
    return (Sine.apply(F.layer_norm((x @ w).tanh() @ w, [16]) @ w) @ w).sigmoid()


def checkpointed(**options):
    def function(x, w):
        for _ in range(3):
            x = checkpoint(block, x, w, **options)
        return x.sum()

    return function


def held_bytes(function, *args):
    seen = {}

    def pack(tensor):
        seen[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    function(*args)
    with saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*args)
    return sum(seen.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_holds_only_its_inputs(build, reentrant):
    function, args = checkpointed(use_reentrant=reentrant), (leaf(512, 16), leaf(16, 16))
    run = build(function, *args)
    assert held_bytes(run, *args) == 3 * args[0].nbytes + args[1].nbytes
    expected = torch.autograd.grad(checkpointed(use_reentrant=False)(*args), args)
    torch.testing.assert_close(
        torch.autograd.grad(run(*args), args), expected, atol=0.05, rtol=1e-2
    )


def test_a_selective_policy_saves_what_it_names(build):
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    function = checkpointed(use_reentrant=False, context_fn=policy)
    args = leaf(512, 16).double(), leaf(16, 16).double()
    args = [x.detach().requires_grad_() for x in args]
    run = build(function, *args)
    # At most each block's input and its four products. One may follow from another.
    assert 12 <= (held_bytes(run, *args) - args[1].nbytes) / args[0].nbytes <= 15
    assert_agrees(function, run, *args)


def test_checkpoints_lower_the_peak(compiled, tmp_path):
    def peak(wrap):
        def function(x, w):
            for _ in range(8):
                x = wrap(block, x, w)
            return x.sum()

        compiled(function, (leaf(512, 16), leaf(16, 16)), "--report", tmp_path / "report.json")
        return json.loads((tmp_path / "report.json").read_text())["arena_bytes"]

    plain = peak(lambda function, *args: function(*args))
    assert peak(functools.partial(checkpoint, use_reentrant=False)) < 0.5 * plain


def test_a_checkpoint_draws_its_masks_again(build):
    def function(x):
        return checkpoint(lambda x: F.dropout(F.dropout(x, 0.3), 0.3), x, use_reentrant=False)

    x = torch.ones(4096, requires_grad=True)
    run = build(function, x)
    assert held_bytes(run, x) == 0
    with saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
        y = run(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def views_and_layouts(x, image, row):
    h = (x @ x.T).tanh()
    return h[-1], h.T[::2], F.conv2d(image, image[:, :, :2, :2]).sin() * row


HOOKS = {
    "offloading": lambda: save_on_cpu(pin_memory=True),
    "contiguous": lambda: saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x),
    "offset": lambda: saved_tensors_hooks(lambda x: torch.stack([x, x], -1), lambda x: x[..., 1]),
    "lossy": lambda: saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float),
    "narrowing": lambda: saved_tensors_hooks(torch.Tensor.half, lambda x: x),
}


def test_hooks_may_give_back_other_strides_and_rounded_values(build):
    image = torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    args = (leaf(4, 3), image, torch.randn(1).expand(3))
    run = build(views_and_layouts, *args)

    def gradients(results, **options):
        return torch.autograd.grad(sum(y.sum() for y in results), args[:2], **options)

    expected = gradients(views_and_layouts(*args))
    run(*args)
    for hooks in HOOKS.values():
        with hooks():
            results = run(*args)
        for _ in range(2):
            found = gradients(results, retain_graph=True)
            torch.testing.assert_close(found, expected, atol=2e-2, rtol=1e-2)


def test_hooks_see_the_saved_values_and_may_keep_them(build):
    x, w, seen = leaf(6, 4), leaf(4, 5), []
    run = build(lambda x, w: (x @ w).sin().sum(), x, w)
    run(x, w)
    with saved_tensors_hooks(lambda saved: seen.append(saved) or saved, lambda saved: saved):
        run(x, w).backward()
    torch.testing.assert_close(sorted(seen, key=torch.numel), [w, x, x @ w])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x @ x, (x @ x).sin()),
        lambda x: (y := x @ x, y.clone().sin()),
        lambda x: ((y := x @ x)[1:], (y + 1).sin()),
        lambda x: (y := x @ x, F.cross_entropy(y, torch.arange(8))),
    ],
    ids=["twin", "copy", "view", "logits"],
)
def test_an_output_that_eager_does_not_save_may_be_overwritten(build, function):
    x = leaf(8, 8)

    def gradient(run):
        y, z = run(x)
        y.detach().zero_()
        return torch.autograd.grad(z.sum(), x)

    torch.testing.assert_close(gradient(build(function, x)), gradient(function))


@pytest.mark.parametrize("operand", [lambda x: x * 1.5 / 1.5, torch.clone], ids=["value", "copy"])
def test_a_custom_op_may_keep_its_argument(build, operand):
    x = torch.zeros(20_000)
    run = build(lambda x: logged(operand(x)).sum() + 1, x)
    KEPT.clear()
    for _ in range(3):
        run(x.add_(1))
    assert [float(kept[100]) for kept in KEPT] == [1] * 4 + [2] * 4 + [3] * 4


def test_an_input_that_a_custom_op_keeps_stays_alive(build):
    run = build(lambda x: logged(x[8:]).sum(), torch.zeros(200_000))
    KEPT.clear()
    for value in (1.0, 2.0):
        run(torch.full([200_000], value))
    assert [float(kept[100]) for kept in KEPT] == [1] * 4 + [2] * 4


def test_an_op_that_changes_a_storage_is_not_left_to_libtorch(compiled):
    @torch.library.custom_op("autograd_test::grow", mutates_args=["x"])
    def grow(x: torch.Tensor) -> None:
        x.set_(torch.ones(3))

    run = graphopt.load(compiled(grow, torch.zeros(3)))
    with pytest.raises(RuntimeError, match="changed the storage"):
        run(torch.zeros(3))

"""What a caller relies on besides values. An entry has a function, arguments, a check and flags."""

import copy
import pickle

import torch
import torch.nn.functional as F

from functions import leaf

BEHAVIOURS = {}


def behaviour(function, make_arguments, *flags):
    def register(check):
        BEHAVIOURS[check.__name__] = function, make_arguments, check, flags
        return check

    return register


def error_from(action):
    try:
        action()
    except (IndexError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("nothing was raised")


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)


def lookups(x, at):
    return x[at].softmax(1), x.index_add(0, at, x[:3]), 12 // at


@behaviour(lookups, lambda: [torch.randn(5, 100), torch.tensor([1, 4, 2])])
def a_failed_check_is_an_error_and_harms_nothing(run, _machine, x, at):
    def with_index(index):
        run(x, torch.tensor([1, index, 2], device=x.device))
        run.synchronize()

    for index in (5, -6, 2**32 + 1):
        message = error_from(lambda index=index: with_index(index))
        assert f"IndexError: index {index} is out of range for size 5" in message
        assert "behaviours.py:" in message
    assert "RuntimeError" in error_from(lambda: with_index(0))
    assert_close(run(x, at), lookups(x.cpu(), at.cpu()))
    run.synchronize()


def layer(x, w, b):
    return F.linear(x, w, b).tanh() + x * b


@behaviour(layer, lambda: [leaf(8, 16), leaf(16, 16), leaf(16)])
def tensors_may_start_at_any_element(run, _machine, *tensors):
    shifted = [F.pad(x.flatten(), (1, 0))[1:].view(x.shape) for x in tensors]
    assert_close(run(*shifted), layer(*(x.cpu() for x in tensors)))


@behaviour(layer, lambda: [leaf(8, 16), leaf(16, 16), leaf(16)])
def a_wrong_tensor_is_refused(run, _machine, x, w, b):
    assert "expected sizes [8, 16]" in error_from(lambda: run(x[1:], w, b))
    assert "expected dtype float32" in error_from(lambda: run(x, w.double(), b))
    assert "expected strides" in error_from(lambda: run(x, w.T, b))


@behaviour(layer, lambda: [leaf(8, 16), leaf(16, 16), leaf(16)])
def backward_may_run_twice(run, _machine, *tensors):
    loss = run(*tensors).square().sum()
    first = torch.autograd.grad(loss, tensors, retain_graph=True)
    assert_close(torch.autograd.grad(loss, tensors), first)


def hidden_layer(x, w):
    return F.dropout((x @ w).sin(), 0.25) @ w


@behaviour(hidden_layer, lambda: [leaf(8, 16), leaf(16, 16)])
def hooks_may_keep_the_saved_values_on_the_cpu(run, _machine, *tensors):
    def gradients():
        torch.manual_seed(1)
        return torch.autograd.grad(run(*tensors).square().sum(), tensors)

    def pack(tensor):
        dtypes.add(tensor.dtype)
        return tensor.to("cpu", copy=True)

    dtypes = set()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        found = gradients()
    assert dtypes <= {torch.float32, torch.bool}, "a hook was given the arena's bytes"
    assert_close(found, gradients())


@behaviour(layer, lambda: [leaf(8, 16), leaf(16, 16), leaf(16)])
def copies_run_and_the_profiler_names_their_launches(run, _machine, *tensors):
    for twin in (copy.deepcopy(run), pickle.loads(pickle.dumps(run))):
        with torch.profiler.profile() as recording:
            found = twin(*tensors)
        assert_close(found, layer(*(x.cpu() for x in tensors)))
        assert any(event.name.startswith("graphopt::kernel_") for event in recording.events())


def network(x, kernel, w):
    features = F.conv2d(x, kernel).flatten(2) @ w * torch.tensor([1.0, 2, 3, 4])
    return F.scaled_dot_product_attention(*[features[None]] * 3).log_softmax(-1).mean()


@behaviour(network, lambda: [torch.randn(2, 3, 5, 5), leaf(6, 3, 3, 3), leaf(9, 4)])
def a_step_is_captured_in_a_cuda_graph(run, machine, x, *weights):
    one = torch.ones((), device=x.device)

    def step(function, x, weights, tangent=None):
        loss = function(x, *weights)
        return [loss.detach(), *torch.autograd.grad(loss, weights, tangent)]

    results, replay = machine.capture(lambda: step(run, x, weights, one))
    for _ in range(2):
        x.normal_(std=0.1)
        replay()
        assert_close(results, step(network, x.cpu(), [w.cpu() for w in weights]))


@behaviour(lambda x: F.dropout(x, 0.25), lambda: [leaf(64, 200)])
def dropout_follows_the_seed_and_backward_follows_it(run, _machine, x):
    def draw(seed):
        torch.manual_seed(seed)
        return run(x)

    y = draw(1)
    assert torch.equal(y, draw(1))
    assert not torch.equal(y, draw(2))
    assert abs((y == 0).float().mean() - 0.25) < 0.02
    assert_close(y, x * (y != 0) / 0.75)
    assert_close(torch.autograd.grad(y.sum(), x)[0], (y != 0) / 0.75)


def dropped_attention(q, k, v, kept=None):
    weights = (q @ k.mT).softmax(-1)
    return (F.dropout(weights, 0.25) if kept is None else weights * kept / 0.75) @ v


@behaviour(dropped_attention, lambda: [leaf(2, 70, 4), leaf(2, 66, 4), leaf(2, 66, 66)])
def attention_drops_the_same_weights_in_backward(run, _machine, q, k, v):
    def differentiate(function, *tensors):
        torch.manual_seed(1)
        y = function(*tensors)
        return [y, *torch.autograd.grad(y.square().sum(), tensors[:3])]

    torch.manual_seed(1)
    kept = run(q, k, torch.eye(66, device=q.device).repeat(2, 1, 1)) != 0
    assert abs(kept.float().mean() - 0.75) < 0.02
    assert not torch.equal(kept[0], kept[1])
    expected = differentiate(dropped_attention, *(x.cpu() for x in (q, k, v, kept)))
    assert_close(differentiate(run, q, k, v), expected)

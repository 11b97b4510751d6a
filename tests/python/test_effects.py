"""Each effect of a program is in its graph, or export refuses and the backend runs it eagerly."""

import copy
import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import graphopt
from agreement import leaf
from releases import traces_group_norm_rightly

pytestmark = pytest.mark.filterwarnings("ignore:graphopt leaves a graph")


class Acting(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action
        self.w = nn.Parameter(torch.ones(4))
        self.register_buffer("a", torch.arange(4.0))
        self.register_buffer("b", torch.arange(4.0) * 10)
        self.norm = nn.BatchNorm1d(4)
        self.optimizer = torch.optim.SGD([self.w], 0.1)
        self.plain, self.count, self.last, self.log, self.table = torch.ones(4), 0, None, [], {}

    def forward(self, x):
        result = self.action(self, x)
        return (x * self.w + self.a) * (1 if result is None else result)

    def observed(self):
        tensors = {**self.state_dict(), "plain": self.plain, "grad": self.w.grad}
        return copy.deepcopy((tensors, self.count)), [self.last, *self.log, self.table.get("mean")]


def step(m, x):
    (m.w.grad,) = torch.autograd.grad((m.w * x).square().sum(), m.w)
    m.optimizer.step()
    m.optimizer.zero_grad()


def draws_twice(m, x):
    with torch.random.fork_rng():
        first = torch.rand(4)
    return 1 + first - torch.rand(4)


def rewinds(m, x):
    state = torch.default_generator.get_state()
    first = torch.rand(4)
    torch.default_generator.set_state(state)
    return 1 + first - torch.rand(4)


def seeds(m, x):
    torch.manual_seed(3)
    first = torch.rand(4)
    torch.manual_seed(3)
    return 1 + first - torch.rand(4)


def counts(m, x):
    m.count += 1
    return m.count


def uses_the_last(m, x):
    last, m.last = m.last, x.sum(0)
    return last


def uses_the_log(m, x):
    if len(m.log) < 2:
        m.log.append(x.sum())


def starts_once(m, x):
    if not m.count:
        m.a.copy_(x[0])
        m.count = 1


def concatenates_the_log(m, x):
    m.log.append(x.sum(0))
    return torch.stack(m.log).sum(0)


def starts_with_its_cache(m, x):
    if m.last is None:
        m.last = torch.ones(4)
        return 100
    return m.last


def assigns_in_a_checkpoint(m, x):
    def inner(x):
        m.b = m.b + 1
        return (x * m.w).sin()

    return checkpoint(inner, x, use_reentrant=False)


@functools.cache
def ramp(length):
    return torch.arange(length) * 1.0


def rounds_what_is_saved(m, x):
    with saved_tensors_hooks(torch.round, lambda saved: saved):
        return (x * m.w).sin()


def swaps(m, x):
    m.a, m.b = m.b, m.a
    return m.b


def fills_a_cache(m, x):
    if "ramp" not in m.table:
        m.table["ramp"] = torch.arange(4.0)
    return m.table["ramp"]


def stashes(m, x):
    m.last = (x * m.w).tanh()
    m.log.append(m.last.sum())


def assigns_data(m, x):
    m.w.data = m.w.data * 2


def assigns_grad(m, x):
    m.w.grad = x[0] * 2


def assigns_buffer(m, x):
    m.a = m.a + x[0]


def sets_a_flag(m, x):
    m.count = 1


REFUSED = {
    "data": (assigns_data, "assigns to a tensor's .data"),
    "set_": (lambda m, x: m.a.set_(x[0] * 2), "more than the elements"),
    "resize_": (lambda m, x: m.b.resize_(2).sum(), "storage"),
    "storage": (lambda m, x: m.b.untyped_storage().resize_(64) and None, "storage"),
    "unsqueeze_": (lambda m, x: m.b.unsqueeze_(0).sum(), "shape in place"),
    "grad": (assigns_grad, r"\.grad"),
    "backward": (lambda m, x: (m.w * x).sum().backward(), r"backward\(\)"),
    "optimizer": (step, r"\.grad"),
    "requires_grad": (lambda m, x: m.b.requires_grad_() is None or None, "needs a gradient"),
    "constant": (lambda m, x: m.plain.mul_(2) * 1, "register_buffer"),
    "fork_rng": (draws_twice, "generator"),
    "set_state": (rewinds, "generator"),
    "manual_seed": (seeds, "generator"),
    "counter": (counts, "self.count"),
    "last": (uses_the_last, "self.last"),
    "log": (uses_the_log, "self.log"),
    "once": (starts_once, "self.count"),
    "history": (concatenates_the_log, "self.log"),
    "first call": (starts_with_its_cache, "self.last"),
    "dict": (lambda m, x: m.table.update({(0, 1): x * 2}), "self.table"),
    "assigned in a checkpoint": (assigns_in_a_checkpoint, "checkpointed"),
    "hooks": (rounds_what_is_saved, "saved-tensor hooks"),
    "checkpoint": (lambda m, x: checkpoint(m.norm, x, use_reentrant=False).sin(), "checkpointed"),
}
KEPT = {
    "through data": lambda m, x: m.b.data.mul_(0.5).sum(),
    "replaced buffer": assigns_buffer,
    "swapped buffers": swaps,
    "cache": fills_a_cache,
    "memoized": lambda m, x: ramp(4),
    "entry": lambda m, x: m.table.update(mean=x.mean()),
    "stash": stashes,
    "flag": sets_a_flag,
}


def history(model, run):
    seen = []
    for seed in range(3):
        x = torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))
        buffer = model.a
        y = run(x)
        y.sum().backward()
        seen.append((y, buffer.clone(), model.observed()))
    return seen


@pytest.mark.parametrize("name", REFUSED)
def test_export_refuses_and_changes_nothing(tmp_path, name):
    action, message = REFUSED[name]
    model, x = Acting(action), torch.randn(3, 4)
    before, generator = model.observed(), torch.get_rng_state()
    with pytest.raises(graphopt.UnsupportedError, match=message):
        graphopt.export(model, x, tmp_path / "in.json")
    torch.testing.assert_close(model.observed(), before)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not model.table


@pytest.mark.parametrize("name", KEPT)
def test_export_keeps(compiled, name):
    eager, model = Acting(KEPT[name]), Acting(KEPT[name])
    run = graphopt.load(compiled(model, torch.randn(3, 4)), model)
    torch.testing.assert_close(history(model, run), history(eager, eager))


@pytest.mark.parametrize("name", [*REFUSED, *KEPT])
def test_the_backend_does_what_eager_does(name):
    action = KEPT.get(name) or REFUSED[name][0]
    eager, model = Acting(action), Acting(action)
    run = torch.compile(model, backend="graphopt")
    torch.testing.assert_close(history(model, run), history(eager, eager))


def test_the_backend_keeps_a_change_of_pytorchs_settings():
    def function(x):
        torch.use_deterministic_algorithms(True)
        return x * 2

    run = torch.compile(function, backend="graphopt")
    for _ in range(2):
        run(torch.ones(2))
        was_set = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(False)
        assert was_set


def test_the_backend_notices_a_new_hook():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(2)
    run = torch.compile(lambda x: model(x), backend="graphopt")
    run(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        leaf(1).register_hook(print)
        run(x)
    handle = model[0].register_forward_hook(lambda module, args, y: y + 1)
    torch.testing.assert_close(run(x), model(x))
    handle.remove()
    torch.testing.assert_close(run(x), model(x))


def test_models_that_share_a_graph_keep_their_own_hooks():
    plain, hooked = (nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(2))
    hooked[1].register_forward_pre_hook(lambda module, args: args[0] * 2)
    run, x = torch.compile(lambda model, x: model(x), backend="graphopt"), torch.ones(2)
    for model in (plain, hooked, plain):
        torch.testing.assert_close(run(model, x), model(x))


CALLS = []


def test_export_refuses_changes_to_other_python_state(tmp_path):
    features, total = {}, 0

    def counts_calls(x):
        nonlocal total
        total += 1
        return x

    def logs_in_backward(x):
        y = x * 2
        y.register_hook(CALLS.append)
        return y

    @dataclasses.dataclass(slots=True)
    class Progress:
        steps: int = 0

    def steps(x):
        progress.steps += 1

    def keeps_a_distribution(m, x):
        m.last = torch.distributions.Normal(x, 1.0, validate_args=False)

    progress, generator = Progress(), np.random.default_rng(0)
    hooked = nn.Linear(4, 2)
    hooked.register_forward_hook(lambda module, args, y: features.update(y=y))
    for function, message in [
        (counts_calls, "changes total"),
        (lambda x: CALLS.append(x), "changes CALLS"),
        (logs_in_backward, "in backward"),
        (hooked, "changes features.y"),
        (steps, "changes progress.steps"),
        (lambda x: x * generator.random(), "changes generator"),
        (Acting(keeps_a_distribution), "self.last has the type Normal"),
        (lambda x: x * random.random(), "Python's random generator"),
        (lambda x: x * np.random.rand(), "NumPy's random generator"),
        (lambda x: torch.set_default_dtype(torch.float64), "default dtype"),
    ]:
        with pytest.raises(graphopt.UnsupportedError, match=message):
            graphopt.export(function, leaf(4), tmp_path / "in.json")
    assert (progress.steps, generator.random()) == (0, np.random.default_rng(0).random())
    with pytest.raises(graphopt.UnsupportedError, match=r"changes batch\.y"):
        graphopt.export(lambda batch: batch.pop("y"), [{"y": leaf(2)}], tmp_path / "in.json")
    assert (features, total, CALLS, torch.get_default_dtype()) == ({}, 0, [], torch.float32)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weights_that_hooks_derive_are_no_effect(compiled):
    model, x = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 3)), nn.GRU(3, 2)), torch.randn(2, 3)
    torch.testing.assert_close(graphopt.load(compiled(model, x), model)(x), model(x))


def through_reshape(x):
    y = F.group_norm(x, 2)
    y.reshape(2, -1).zero_()
    return y.abs().sum()


def through_contiguous(x):
    y = F.group_norm(x, 2).exp()
    z = y.contiguous()
    y.mul_(2)
    return z


def by_strides(x):
    return F.group_norm(x, 2).as_strided([8], [3]) * 1


def after_an_update(x):
    y = x.clone()
    y.index_add_(1, torch.tensor([0]), x[:, :1])
    return y.as_strided([8], [3]) * 1


def after_an_update_of_a_view(x):
    y = x.contiguous()
    y.transpose(1, 2).index_add_(1, torch.tensor([0]), x.transpose(1, 2)[:, :1])
    return y.as_strided([8], [3]) * 1


@torch.library.custom_op("effects_test::negate_", mutates_args=["x"])
def negate_(x: torch.Tensor) -> None:
    x.neg_()


def through_a_custom_op(x):
    y = x.flatten()[:16].view(4, 4) * 1
    y.T.index_add_(1, torch.tensor([0]), y[:, :1].clone())
    negate_(y.T[1:])
    return y * 1


@pytest.mark.parametrize(
    "function",
    [
        through_reshape,
        through_contiguous,
        by_strides,
        after_an_update,
        after_an_update_of_a_view,
        through_a_custom_op,
    ],
)
def test_a_layout_that_is_observed_is_eagers(compiled, function):
    x = torch.randn(2, 4, 3, 3).to(memory_format=torch.channels_last)
    torch.testing.assert_close(torch.compile(function, backend="graphopt")(x), function(x))
    if (
        function in (through_reshape, through_contiguous, by_strides)
        and traces_group_norm_rightly()
    ):
        torch.testing.assert_close(graphopt.load(compiled(function, x))(x), function(x))
        return
    with pytest.raises(graphopt.UnsupportedError, match="strides"):
        compiled(function, x)


def test_a_graph_that_is_left_to_pytorch_recomputes_the_same_masks():
    def function(x, state):
        state.data = state.data + 1
        return checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=False)

    x = torch.ones(256, requires_grad=True)
    with pytest.warns(UserWarning, match="leaves a graph"):
        y = torch.compile(function, backend="graphopt")(x, torch.ones(1))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def fills_an_expansion(x):
    y = x * 1
    y.expand(1, 2).T[:1].fill_(1)
    return y


def assigns_to_an_expansion(x):
    y = x * 1
    torch.broadcast_to(y, (3, 2))[1] = 1
    return y


@pytest.mark.parametrize("function", [fills_an_expansion, assigns_to_an_expansion])
def test_a_write_through_expand_is_exact(compiled, function):
    x = torch.tensor([1e20, torch.inf])
    torch.testing.assert_close(torch.compile(function, backend="graphopt")(x), function(x))
    with pytest.raises(graphopt.UnsupportedError, match="through expand"):
        compiled(function, x)


def test_a_copy_of_an_expansion_may_be_written(compiled):
    def function(x):
        projected = F.linear(x.expand(1, 1, 2), x[None], x[:1]).relu_()
        return x.expand(3, 2).contiguous().add_(1), x.expand(3, 2).reshape(-1).mul_(2), projected

    x = torch.randn(2)
    torch.testing.assert_close(graphopt.load(compiled(function, x))(x), function(x))


def test_a_layout_that_is_not_observed_may_differ():
    x = torch.randn(2, 4, 3, 3).to(memory_format=torch.channels_last)

    def function(x):
        return F.group_norm(x, 2).reshape(2, -1).exp().mul_(2)

    run = torch.compile(function, backend="graphopt", options={"fallback": False})
    torch.testing.assert_close(run(x), function(x))


@pytest.mark.parametrize(
    "own", [lambda t: t[-1], lambda t: t[:, 3], lambda t: t[::7, 3:], lambda t: t[5, 3].expand(4)]
)
def test_a_constant_brings_only_its_own_elements(compiled, own):
    table = torch.frombuffer(bytearray(b"SECRET!!" * 200), dtype=torch.float32).view(100, 4)
    constant = own(table)
    constant.fill_(2)
    library = compiled(lambda x: x * constant, torch.ones(1))
    assert b"SECR" not in library.read_bytes()
    torch.testing.assert_close(graphopt.load(library)(torch.ones(1)), constant)


@pytest.mark.parametrize("second", [lambda old, x: old + 2 * x, lambda old, x: old])
def test_tied_buffers_that_part_are_refused(exported, second):
    class Parting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("h", zeros := torch.zeros(1))
            self.register_buffer("c", zeros)

        def forward(self, x):
            self.h, self.c = self.h + x, second(self.c, x)
            return self.h + self.c

    with pytest.raises(graphopt.UnsupportedError, match="h is tied"):
        exported(Parting(), torch.ones(1))

"""export(..., optimizer=...): each call is a whole training step, which follows eager's."""

import copy
import json
import subprocess

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.optim import SGD, Adam, AdamW
from torch.utils.checkpoint import checkpoint

import graphopt


class Tiny(nn.Module):
    """Has parameters that are tied, frozen, unused and 0-dim, and a buffer that it updates."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 8), nn.BatchNorm1d(8)
        self.hidden, self.head = nn.Linear(8, 8, bias=False), nn.Linear(8, 11)
        self.head.weight = self.embed.weight
        self.frozen = nn.Parameter(torch.randn(8, 8) / 3, requires_grad=False)
        self.unused = nn.Parameter(torch.ones(3))
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        x = x + self.norm(self.hidden(x)).tanh() @ self.frozen
        return functional.cross_entropy(self.head(x) * self.scale, labels)


class Deep(nn.Module):
    WIDTH, DEPTH = 256, 8

    def __init__(self, after_embedding=None):
        super().__init__()
        self.embed, self.after_embedding = nn.Embedding(11, self.WIDTH), after_embedding
        self.layers = nn.ModuleList(nn.Linear(self.WIDTH, self.WIDTH) for _ in range(self.DEPTH))

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        if self.after_embedding:
            x = self.after_embedding(x, labels)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.square().mean()


def batch(size=6):
    return torch.randint(11, (size,)), torch.randint(11, (size,))


def eager_step(model, optimizer, args, max_grad_norm=None):
    model.zero_grad()
    result = model(*args)
    (result if isinstance(result, torch.Tensor) else result[0]).backward()
    if max_grad_norm is not None:
        trained = [p for group in optimizer.param_groups for p in group["params"]]
        nn.utils.clip_grad_norm_(trained, max_grad_norm)
    optimizer.step()
    return result


def assert_same_run(step, model, optimizer, **tolerances):
    """Compares every tensor of the library with eager's."""
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    graphopt.restore(step.weights, twin, twins_optimizer)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), **tolerances)
    found, expected = (each.state_dict()["state"] for each in (twins_optimizer, optimizer))
    torch.testing.assert_close(found, expected, **tolerances)


def snapshot(step):
    return {label: tensor.clone() for label, tensor in step.weights.items()}


def in_groups(model):
    """Leaves the norm out."""
    first = [model.embed.weight, model.hidden.weight, model.frozen, model.unused]
    others = {"params": [model.head.bias, model.scale], "lr": 0.03, "weight_decay": 0}
    return [{"params": first}, others]


OPTIMIZERS = {
    "sgd": lambda m: SGD(m.parameters(), lr=0.1),
    "dampened": lambda m: SGD(in_groups(m), lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "nesterov": lambda m: SGD(m.parameters(), lr=1e-3, momentum=0.8, nesterov=True, maximize=True),
    "adam": lambda m: Adam(in_groups(m), lr=0.01, weight_decay=0.1, amsgrad=True, foreach=True),
    "maximizing": lambda m: Adam(m.parameters(), 1e-3, (0.4, 0.9), 1e-3, 0.1, maximize=True),
    "adamw": lambda m: AdamW(in_groups(m), lr=0.01, weight_decay=0.2, fused=True),
}
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.mark.parametrize(
    ("name", "max_grad_norm"),
    [*((name, None) for name in OPTIMIZERS), ("sgd", 1.5), ("adamw", 0.5)],
)
def test_many_steps_with_a_schedule(compiled, name, max_grad_norm):
    model = Tiny()
    optimizer = OPTIMIZERS[name](model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    options = {"optimizer": optimizer, "max_grad_norm": max_grad_norm}
    step = graphopt.load(compiled(model, batch(), "--no-fallback", **options))
    for _ in range(25):
        args = batch()
        step.weights["optimizer.lr"].copy_(torch.tensor(schedule.get_last_lr(), dtype=torch.double))
        loss = step(*args)
        assert not loss.requires_grad
        torch.testing.assert_close(loss, eager_step(model, optimizer, args, max_grad_norm), **CLOSE)
        schedule.step()
    assert_same_run(step, model, optimizer, **CLOSE)
    assert step.parameters() == []


def test_a_bound_model_is_updated_in_place_from_the_optimizers_state(compiled):
    model = Tiny()
    optimizer = OPTIMIZERS["dampened"](model)
    for _ in range(2):
        eager_step(model, optimizer, batch())
    bound = copy.deepcopy(model)
    bound.zero_grad()
    options = {"optimizer": optimizer, "dynamic": [{0: "batch"}, {0: "batch"}]}
    step = graphopt.load(compiled(model, batch(), **options), bound)
    for size in (6, 3, 9):
        args = batch(size)
        loss = step(*args)
        assert not loss.requires_grad
        torch.testing.assert_close(loss, eager_step(model, optimizer, args))
    torch.testing.assert_close(bound.state_dict(), model.state_dict())
    assert all(parameter.grad is None for parameter in bound.parameters())
    assert_same_run(step, model, optimizer)


def test_a_step_at_a_size_that_needs_its_own_graph(exported, tmp_path):
    class Branching(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return (y if x.shape[0] == 1 else y - y.mean(0) / 2).square().mean()

    model = Branching(3, 2)
    optimizer = AdamW(model.parameters(), lr=0.1)
    assert exported(model, torch.ones(4, 3), dynamic=[{0: "n"}], optimizer=optimizer)["cases"]
    graphopt.compile(tmp_path / "in.json", tmp_path / "out.so")
    step = graphopt.load(tmp_path / "out.so")
    for size in (3, 1, 5, 1):
        x = torch.randn(size, 3)
        torch.testing.assert_close(step(x), eager_step(model, optimizer, [x]))
    assert_same_run(step, model, optimizer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_parameters_of_other_dtypes(compiled, dtype):
    class Fit(nn.Module):
        """Its gradients are exact, so any difference is the optimizer's."""

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(64, dtype=dtype))

        def forward(self, x):
            return (self.weight * x).sum()

    model = Fit()
    optimizer = AdamW(model.parameters(), lr=0.05, weight_decay=0.5)
    x = torch.randn(64, dtype=dtype)
    step = graphopt.load(compiled(model, x, optimizer=optimizer, max_grad_norm=4))
    for _ in range(10):
        x = torch.randn(64, dtype=dtype)
        step(x)
        eager_step(model, optimizer, [x], 4)
    assert_same_run(step, model, optimizer)


def test_autocast(compiled):
    model = Tiny()
    optimizer = SGD(model.parameters(), lr=0.05, momentum=0.9)
    with torch.autocast("cpu", torch.bfloat16):
        step = graphopt.load(compiled(model, batch(32), optimizer=optimizer))
    for _ in range(20):
        args = batch(32)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(*args)
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(step(*args), loss, rtol=2e-2, atol=0)
    assert_same_run(step, model, optimizer, rtol=2e-2, atol=2e-2)


def test_a_language_model_keeps_its_fusions_and_returns_its_other_outputs(tmp_path):
    config = transformers.LlamaConfig(
        num_hidden_layers=1, hidden_size=16, intermediate_size=32, num_attention_heads=2,
        vocab_size=1024, tie_word_embeddings=True, use_cache=False, attn_implementation="eager",
    )  # fmt: skip
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(1024, (8, 20))
    optimizer = AdamW(model.parameters(), lr=1e-2, eps=1e-5)
    graph, library = tmp_path / "in.json", tmp_path / "out.so"
    graphopt.export(model, tokens, graph, kwargs={"labels": tokens}, optimizer=optimizer)
    report = graphopt.compile(graph, library, flags=["--no-fallback"])
    assert [report["fusions"][name]["hits"] for name in ("attention", "projected_loss")] == [1, 1]
    step = graphopt.load(library)
    for _ in range(5):
        found = step(tokens, labels=tokens)
        optimizer.zero_grad()
        expected = model(tokens, labels=tokens)
        expected.loss.backward()
        optimizer.step()
        torch.testing.assert_close(dict(found), dict(expected), **CLOSE)
        assert not found.logits.requires_grad
    assert_same_run(step, model, optimizer, **CLOSE)


class Entangled(nn.Module):
    """Each gradient needs other parameters' old values, some of them in recomputed code."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.randn(4, 5)) for _ in range(3))
        self.conv = nn.Conv2d(1, 4, 3, padding=1).to(memory_format=torch.channels_last)
        self.fc = nn.Linear(5, 5)

    def forward(self, x):
        with torch.no_grad():
            self.c.clamp_(-1, 1)
        y = functional.max_pool2d(self.conv(x), 2) * self.a * self.b
        y = checkpoint(lambda z: self.fc(self.fc(z).sin()) * self.a, y, use_reentrant=False)
        loss = (y * self.c).mean() + (self.a * self.b.flip(0)).sum()
        return loss, y, loss


def test_no_gradient_sees_an_updated_parameter(compiled):
    model, x = Entangled(), torch.randn(2, 1, 8, 10)
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.5)
    step = graphopt.load(compiled(model, x, optimizer=optimizer))
    for _ in range(4):
        torch.testing.assert_close(step(x), eager_step(model, optimizer, [x]))
    assert_same_run(step, model, optimizer)


def test_the_gradients_never_all_exist_at_once(tmp_path):
    def report_of(**options):
        model = Deep()
        optimizer = AdamW(model.parameters())
        graphopt.export(model, batch(), tmp_path / "in.json", optimizer=optimizer, **options)
        return graphopt.compile(tmp_path / "in.json", tmp_path / "out.cpp", flags=["--emit=source"])

    gradient = Deep.WIDTH**2 * 4
    assert report_of()["arena_bytes"] < 1.5 * gradient
    assert report_of(max_grad_norm=1)["arena_bytes"] > Deep.DEPTH * gradient


@torch.library.custom_op("whole_steps::checked", mutates_args=())
def checked(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if labels.max() > 10:
        raise IndexError("a label is out of range")
    return x.clone()


checked.register_fake(lambda x, labels: torch.empty_like(x))


def failing_in_backward(derivative):
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, labels):
            ctx.save_for_backward(labels)
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            return derivative(dy, *ctx.saved_tensors), None

    return Identity.apply


@pytest.mark.parametrize(
    ("hook", "culprit"),
    [
        (None, 0),
        (failing_in_backward(checked), 1),
        (failing_in_backward(lambda dy, labels: dy * dy[0, :11][labels, None].cos()), 1),
    ],
    ids=["in forward", "in a custom op of backward", "at an index of backward"],
)
def test_a_step_that_fails_changes_nothing(compiled, hook, culprit):
    model, args = Deep(hook), batch()
    optimizer = SGD(model.parameters(), lr=0.01, momentum=0.9)
    step = graphopt.load(compiled(model, args, optimizer=optimizer))
    step(*args)
    before, bad = snapshot(step), [tensor.clone() for tensor in args]
    bad[culprit][-1] = 11
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        step(*bad)
    torch.testing.assert_close(snapshot(step), before, rtol=0, atol=0)
    step(*args)
    for _ in range(2):
        eager_step(model, optimizer, args)
    assert_same_run(step, model, optimizer, **CLOSE)


@pytest.mark.parametrize("opset", ["whole", "core", "lowered"])
def test_an_emitted_step_is_read_again(exported, tmp_path, opset):
    model = Tiny()
    optimizer = OPTIMIZERS["adamw"](model)
    assert "backward" in exported(model, batch(), optimizer=optimizer)
    flags = ["--emit=json", f"--opset={opset}"]
    graphopt.compile(tmp_path / "in.json", tmp_path / "step.json", flags=flags)
    assert "backward" not in json.loads((tmp_path / "step.json").read_text())
    graphopt.compile(tmp_path / "step.json", tmp_path / "out.so")
    step = graphopt.load(tmp_path / "out.so")
    for _ in range(3):
        args = batch()
        torch.testing.assert_close(step(*args), eager_step(model, optimizer, args))
    assert_same_run(step, model, optimizer, **CLOSE)


def test_a_step_is_verified_and_reported(exported, tmp_path):
    model = Tiny()
    exported(model, batch(), optimizer=AdamW(model.parameters()))
    command = ["graphopt", "in.json", "-o", "out.so", "--verify", "--report=page.html", "--quiet"]
    subprocess.run(command, cwd=tmp_path, check=True)
    inspected = subprocess.check_output(["graphopt", "inspect", "--json", tmp_path / "out.so"])
    assert not json.loads(inspected)["has_backward"]
    assert "optimizer" in (tmp_path / "page.html").read_text()


def test_an_argument_that_needs_a_gradient_is_refused(compiled, tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    model.total = lambda x: model(x).sum()
    options = {"optimizer": SGD(model.parameters()), "method": "total"}
    step = graphopt.load(compiled(model, x, **options))
    with pytest.raises(graphopt.Error, match="'x' needs a gradient"):
        step(x.requires_grad_())
    with pytest.raises(graphopt.UnsupportedError, match="x needs a gradient, but a whole step"):
        graphopt.export(model, x, tmp_path / "in.json", **options)


def hooked(model):
    optimizer = SGD(model.parameters())
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


def with_hooked_parameter(model):
    model.scale.register_hook(lambda gradient: gradient * 2)
    return SGD(model.parameters())


def with_shared_memory(model):
    model.head.weight = nn.Parameter(model.embed.weight.data)
    return SGD(model.parameters())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: torch.optim.RMSprop(m.parameters()), r"not torch\.optim\.rmsprop\.RMSprop"),
        (lambda m: type("Mine", (Adam,), {})(m.parameters()), "own SGD, Adam or AdamW, not .*Mine"),
        (lambda m: Adam(m.parameters(), differentiable=True), "is differentiable"),
        (lambda m: SGD(Tiny().parameters()), "that is not a parameter of the model"),
        (lambda m: SGD([m.unused]), "no gradient by any parameter of the optimizer"),
        (hooked, "step has a hook"),
        (with_hooked_parameter, "'scale' has a hook"),
        (with_shared_memory, "embed.weight and head.weight share memory"),
    ],
)
def test_optimizers_that_are_refused(tmp_path, make, message):
    model = Tiny()
    with pytest.raises(graphopt.Error, match=message):
        graphopt.export(model, batch(), tmp_path / "in.json", optimizer=make(model))
    assert [*tmp_path.iterdir()] == []


def test_calls_of_export_that_are_refused(tmp_path):
    model, path = nn.Linear(2, 3), tmp_path / "in.json"
    optimizer, x = SGD(model.parameters()), torch.ones(2)
    with pytest.raises(graphopt.Error, match=r"must return a loss.* first output is float32\[3\]"):
        graphopt.export(model, x, path, optimizer=optimizer)
    with pytest.raises(graphopt.Error, match="under no_grad"), torch.no_grad():
        graphopt.export(model, x, path, optimizer=optimizer)
    with pytest.raises(ValueError, match="needs an optimizer"):
        graphopt.export(model, x, path, max_grad_norm=1)
    with pytest.raises(ValueError, match="must be positive"):
        graphopt.export(model, x, path, optimizer=optimizer, max_grad_norm=0)


@pytest.mark.parametrize("name", ["dampened", "adam", "adamw"])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_saved_run_continues_exactly(exported, tmp_path, name, steps):
    model, twin, file = Tiny(), Tiny(), tmp_path / "run.safetensors"
    optimizer, twins_optimizer = OPTIMIZERS[name](model), OPTIMIZERS[name](twin)
    eager_step(twin, twins_optimizer, batch())
    for _ in range(steps):
        eager_step(model, optimizer, batch())
    optimizer.param_groups[1]["lr"] = 0.0123
    graphopt.save(file, model, optimizer)
    exported(model, batch(), optimizer=optimizer)
    saved, stored = map(safetensors.torch.load_file, (file, tmp_path / "in.safetensors"))
    torch.testing.assert_close(saved, stored, rtol=0, atol=0)

    graphopt.restore(file, twin, twins_optimizer)
    for _ in range(3):
        args = batch()
        assert eager_step(twin, twins_optimizer, args) == eager_step(model, optimizer, args)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)

    graphopt.restore(file, twin)
    assert twin.hidden.weight.equal(saved["hidden.weight"])


@pytest.mark.parametrize(
    ("label", "value", "message"),
    [
        ("scale", None, "lacks 'scale', which the model has"),
        ("optimizer.scale.exp_avg", None, "lacks 'optimizer.scale.exp_avg', which the optimizer"),
        ("head.bias", torch.ones(2), r"is float32\[2\] in the state, but the model has .*\[11\]"),
        ("optimizer.lr", torch.ones(3).double(), r"the optimizer has float64\[2\]"),
        ("extra", torch.ones(1), "has 'extra', for which the model has no place"),
        ("optimizer.scale.max_exp_avg_sq", torch.ones(()), "the optimizer has no place"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(tmp_path, label, value, message):
    source, model, file = Tiny(), Tiny(), tmp_path / "run.safetensors"
    graphopt.save(file, source, OPTIMIZERS["adamw"](source))
    tensors = safetensors.torch.load_file(file) | {label: value}
    optimizer = OPTIMIZERS["adamw"](model)
    eager_step(model, optimizer, batch())
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    with pytest.raises(graphopt.Error, match=message):
        graphopt.restore({k: x for k, x in tensors.items() if x is not None}, model, optimizer)
    after = model.state_dict(), optimizer.state_dict()["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)

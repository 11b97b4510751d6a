"""The benchmark's models train as accurately as they do in eager."""

import copy

import pytest
import torch
from torch import nn

import graphopt
import workloads

# How much further from a float64 run graphopt may be than eager is.
FACTOR = 4
EPSILON = torch.finfo(torch.float32).eps
# Rounding puts a few of a ReLU's inputs on the wrong side of 0. That moves a network's gradients by
# up to 1%, in eager too, and which of the two it happens to is chance.
RELU_ALLOWANCE = 0.03


def train_step(model, run, args):
    model.zero_grad()
    loss = run(*args)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    return {"loss": loss.detach(), **gradients, **buffers}


def relus(model):
    return [name for name, m in model.named_modules() if isinstance(m, (nn.ReLU, nn.ReLU6))]


def assert_as_accurate_as_eager(model, run, args):
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    truth = train_step(exact, exact, [x.double() if x.is_floating_point() else x for x in args])
    expected, found = train_step(eager, eager, args), train_step(model, run, args)
    buffers, has_relu = dict(model.named_buffers()), bool(relus(model))
    for name, value in truth.items():
        assert (found[name].dtype, found[name].shape) == (expected[name].dtype, value.shape), name
        error, eager_error = ((x[name] - value).double().norm().item() for x in (found, expected))
        size = value.double().norm().item()
        if name in buffers:  # a running mean may be all cancellation, of terms of about 1
            size = max(size, 1)
        # Eager may be lucky with one small tensor, so a few roundings are always allowed.
        allowed = FACTOR * max(eager_error, 2 * EPSILON * size)
        if has_relu and name != "loss" and name not in buffers:
            allowed += RELU_ALLOWANCE * size
        assert error <= allowed, name


def strictly(model):
    return torch.compile(model, backend="graphopt", options={"fallback": False})


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_a_step_through_the_backend(name):
    model, args = workloads.bert(dropout=0) if name == "bert" else workloads.WORKLOADS[name]()
    assert_as_accurate_as_eager(model.train(), strictly(model), args)


@pytest.mark.parametrize("name", ["llama", "bert", "resnet18", "mobilenet"])
def test_a_step_on_64_threads(name):
    model, args = workloads.bert(dropout=0) if name == "bert" else workloads.WORKLOADS[name]()
    fast = strictly(model)

    def run(*args):
        usual = torch.get_num_threads()
        torch.set_num_threads(64)  # Backward keeps the count that forward had.
        try:
            return fast(*args)
        finally:
            torch.set_num_threads(usual)

    assert_as_accurate_as_eager(model.train(), run, args)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet"])
def test_a_step_with_a_smooth_activation_needs_no_allowance(name):
    model, args = workloads.WORKLOADS[name]()
    for path in relus(model):
        model.set_submodule(path, nn.SiLU())
    assert_as_accurate_as_eager(model.train(), strictly(model), args)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet"])
def test_over_several_batches_relu_needs_no_allowance(name):
    model, (images, labels) = workloads.WORKLOADS[name]()
    exact, run = copy.deepcopy(model.train()).double(), strictly(model)

    def gradient(owner, function, batch):
        train_step(owner, function, (batch, labels))
        return torch.cat([parameter.grad.flatten() for parameter in owner.parameters()])

    error = eager_error = 0
    for batch in torch.randn(8, *images.shape):
        truth = gradient(exact, exact, batch.double())
        error += (gradient(model, run, batch) - truth).norm() / truth.norm()
        eager_error += (gradient(model, model, batch) - truth).norm() / truth.norm()
    assert error <= FACTOR * eager_error


def test_bert_with_dropout_is_seeded_and_learns():
    model, args = workloads.bert()
    run = strictly(model.train())

    def loss_with_seed(seed):
        torch.manual_seed(seed)
        return run(*args).item()

    first = loss_with_seed(1)
    assert first == loss_with_seed(1) != loss_with_seed(2)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(5):
        loss = train_step(model, run, args)["loss"]
        optimizer.step()
    assert loss < first - 1


def test_one_library_serves_three_shapes(compiled):
    model, args = workloads.llama()
    dims = {0: "batch", 1: "length"}
    run = graphopt.load(compiled(model, args, "--no-fallback", dynamic=(dims, dims)), model)
    for shape in [(2, 17), (5, 64), (3, 131)]:
        tokens = torch.randint(workloads.VOCABULARY, shape)
        assert_as_accurate_as_eager(model, run, (tokens, tokens))

"""The benchmark's models train as accurately as they do in eager."""

import copy

import pytest
import torch

import graphopt
import workloads

# How much further from a float64 run graphopt may be than eager is.
FACTOR = 4
EPSILON = torch.finfo(torch.float32).eps


def train_step(model, run, args):
    model.zero_grad()
    loss = run(*args)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    return {"loss": loss.detach(), **gradients, **buffers}


def assert_as_accurate_as_eager(model, run, args):
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    truth = train_step(exact, exact, [x.double() if x.is_floating_point() else x for x in args])
    expected, found = train_step(eager, eager, args), train_step(model, run, args)
    for name, value in truth.items():
        assert (found[name].dtype, found[name].shape) == (expected[name].dtype, value.shape), name
        error, eager_error = ((x[name] - value).double().norm() for x in (found, expected))
        # Eager may be lucky with one small tensor, so a few roundings are always allowed.
        assert error <= FACTOR * max(eager_error, 2 * EPSILON * value.double().norm()), name


def strictly(model):
    return torch.compile(model, backend="graphopt", options={"fallback": False})


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_a_step_through_the_backend(name):
    model, args = workloads.bert(dropout=0) if name == "bert" else workloads.WORKLOADS[name]()
    assert_as_accurate_as_eager(model.train(), strictly(model), args)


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

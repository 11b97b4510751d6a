"""Sizes, numbers and branches that come from the values in a tensor."""

import subprocess

import pytest
import torch
from torch._dynamo import config as dynamo_config

import graphopt
from agreement import assert_agrees, leaf, observe


def samples():
    """Some elements are positive; then none, one and all."""
    one = -torch.ones(6, 5)
    one[2, 3] = 1
    return [leaf(6, 5), *(x.requires_grad_() for x in (-torch.rand(6, 5), one, torch.rand(6, 5)))]


def leading_rows(x):
    count = (x[:, 0] > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= 6)
    return x[:count].exp().sum(0), count


SELECTIONS = {
    "mask": lambda x: x[x > 0].exp(),
    "rows": lambda x: (x[x[:, 3] > 0] @ x.T).tanh().sum(0),
    "columns": lambda x: x[:, x[2] > 0].softmax(0) * 2,
    "masked_select": lambda x: x.masked_select(x > 0).sum(),
    "nonzero": lambda x: (x > 0).nonzero(),
    "twice": lambda x: (y := x[x > 0])[y > 0.5].sin(),
    "item": leading_rows,
    "where": lambda x: torch.where(x > 0),
    "last_indices": lambda x: torch.where(x > 0)[1],
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_one_library_serves_every_count(compiled, name):
    function = SELECTIONS[name]
    run = graphopt.load(compiled(function, samples()[:1], "--no-fallback"))
    for x in samples():
        torch.testing.assert_close(observe(run, [x])[0], observe(function, [x])[0])


@pytest.mark.parametrize("dim", [None, 0])
@pytest.mark.parametrize("op", [torch.unique, torch.unique_consecutive])
def test_distinct_elements(compiled, op, dim):
    def function(x):
        return op(x, return_inverse=True, return_counts=True, dim=dim)

    run = graphopt.load(compiled(function, (torch.ones(9, 2).long(),)))
    for x in (torch.randint(2, (9, 2)), torch.arange(18).view(9, 2), torch.ones(9, 2).long()):
        torch.testing.assert_close(run(x), function(x))


def test_a_count_within_a_symbolic_size(compiled):
    function = SELECTIONS["rows"]
    run = graphopt.load(compiled(function, samples()[:1], dynamic=True))
    for x in (leaf(6, 5), leaf(300, 17), leaf(2, 4)):
        found, expected = observe(run, [x])[0], observe(function, [x])[0]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


@dynamo_config.patch(capture_dynamic_output_shape_ops=True)
def test_through_the_backend():
    function = SELECTIONS["mask"]
    run = torch.compile(function, backend="graphopt", fullgraph=True, options={"fallback": False})
    for x in samples():
        torch.testing.assert_close(observe(run, [x])[0], observe(function, [x])[0])


def filled(n, most=None):
    count = n.item()
    torch._check(count >= 0)
    if most:
        torch._check(count <= most)
    return torch.ones(count)


def test_a_size_from_the_data_needs_a_bound_and_is_held_to_it(compiled, capfd):
    run = graphopt.load(compiled(lambda n: filled(n, 10), (torch.tensor(3),)))
    assert run(torch.tensor(10)).tolist() == [1] * 10
    with pytest.raises(RuntimeError, match="from the data, must be at most 10"):
        run(torch.tensor(11))
    with pytest.raises(subprocess.CalledProcessError):
        compiled(filled, (torch.tensor(3),))
    assert "has no upper bound" in capfd.readouterr().err


def branch(x, table, index):
    def look_up(x):
        return table[index] * x

    return torch.cond(x.sum() > 0, look_up, lambda x: x.cos().contiguous(), (x.T,))


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond_runs_and_differentiates_only_the_branch_that_is_taken(compiled, dynamic):
    table, index = leaf(3, 4), torch.tensor([0, 2])
    run = graphopt.load(
        compiled(branch, (leaf(4, 2), table, index), "--no-fallback", dynamic=dynamic)
    )
    for x in (torch.rand(4, 2), -torch.rand(4, 2)):
        args = x.requires_grad_(), table, index
        torch.testing.assert_close(observe(run, args)[0], observe(branch, args)[0])
    torch.testing.assert_close(run(x, table, index + 9), x.T.cos())
    with pytest.raises(IndexError):
        run(-x, table, index + 9)


def collatz(numbers):
    def step(steps, n):
        following = torch.where(n % 2 == 0, n // 2, 3 * n + 1)
        return steps + 1, torch.where(n == 1, n, following)

    start = torch.zeros((), dtype=torch.int64)
    return torch.while_loop(lambda steps, n: (n != 1).any(), step, (start, numbers))


def test_while_loop():
    run = torch.compile(collatz, backend="graphopt", options={"fallback": False})
    for numbers, steps in [([1, 1], 0), ([2, 1], 1), ([4, 2], 2), ([27, 6], 111)]:
        assert run(torch.tensor(numbers))[0] == steps


def test_nested_control_flow_survives_emitting_and_reading(compiled, tmp_path):
    def nested(x):
        return torch.cond(
            x.min() < 0,
            lambda x: torch.cond(x.max() > 1, torch.tanh, torch.exp, (x,)),
            torch.neg,
            (x,),
        )

    emitted = compiled(nested, (torch.randn(3),), "--emit=json")
    subprocess.run(["graphopt", emitted, "-o", tmp_path / "again.so", "--quiet"], check=True)
    run = graphopt.load(tmp_path / "again.so")
    for x in ([-1.0, 2, 0], [-1.0, 0, 0], [1.0, 2, 3]):
        assert_agrees(nested, run, torch.tensor(x))

"""The kinds of wrong answer that compilers have shipped. A kind's cases share one compilation."""

import math

import pytest
import torch
import torch.nn.functional as F

import graphopt
from agreement import leaf, observe

INF, NAN = math.inf, math.nan
EXACT = {"rtol": 0, "atol": 0}


def strictly(function, **settings):
    return torch.compile(function, backend="graphopt", options={"fallback": False}, **settings)


def assert_same(function, *args, run=None, **tolerances):
    (expected, facts), found = observe(function, args), observe(run or strictly(function), args)
    torch.testing.assert_close(found[0], expected, equal_nan=True, **tolerances)
    assert found[1] == facts
    for ours, theirs in zip(found[0]["outputs"], expected["outputs"], strict=True):
        if tolerances == EXACT and theirs.is_floating_point():
            assert torch.equal(ours.signbit() & ~ours.isnan(), theirs.signbit() & ~theirs.isnan())


@pytest.mark.parametrize("side", [5, 400])
def test_a_write_does_not_reach_reads_of_other_elements(side):
    def overlapping(a, b, c, d, e, f):
        a.copy_(a.T + 1)
        b[1:] = b[:-1].clone()
        c.copy_(c.roll(1, 1) - c.flip(0))
        d -= d.amax(0)
        e.copy_(e[e[:, 0].long() % side])
        before = f * 2
        f[0] += f[-1]
        return before, f.sum(0), a + b

    assert_same(overlapping, *torch.randint(9, (6, side, side)).float().unbind(), **EXACT)


def test_an_op_that_changes_nothing_still_makes_a_tensor():
    def copies(x, n):
        same = x.clone(), x * 1, x / 1, x**1, x.to(copy=True), F.pad(x, (0, 0)), torch.cat([x])
        return *same, x.repeat(1, 1), x.flip([]), x.roll(0), n + 0, n.floor(), x.exp(), x.exp()

    assert_same(copies, torch.randn(3, 4), torch.arange(3))


def test_strides_are_eagers_whatever_layout_is_used_inside():
    def layouts(x, w):
        y = F.conv2d(x, w).relu()
        odd = x.permute(2, 0, 3, 1)
        return (
            y,
            y.as_strided((7, 5), (11, 3), 2) + 1,
            odd * 2,
            odd.sum(1),
            (odd + 1).as_strided((9,), (4,)).clone(),
        )

    assert_same(layouts, leaf(2, 8, 6, 9), leaf(16, 8, 3, 3), rtol=1e-4, atol=1e-4)


def test_sizes_that_come_to_0_or_1():
    def shrinking(x):
        rest = x[2:]
        return (
            rest.sum(0),
            rest.mean(0),
            rest.T @ rest,
            torch.cat([rest, x]).cumsum(0),
            x[1:].softmax(0),
        )

    run = torch.compile(shrinking, backend="graphopt", dynamic=True)
    for rows in (6, 3, 2, 1, 0):
        torch.testing.assert_close(
            *(observe(f, [torch.ones(rows, 20, requires_grad=True)])[0] for f in (run, shrinking)),
            equal_nan=True,
        )


def test_a_python_number_may_change_between_calls():
    def scaled(x, factor, count):
        return x * factor + count, x[:count].clamp(max=factor), F.leaky_relu(x, factor)

    run = strictly(scaled)
    for factor, count in [(0.5, 2), (0.25, 3), (-0.0, 4), (1e10, 5), (0.5, 2)]:
        torch.testing.assert_close(
            run(torch.arange(-3.0, 5), factor, count), scaled(torch.arange(-3.0, 5), factor, count)
        )


def test_indices_past_2_to_the_31():
    def far(x):
        position = torch.arange(x.numel())
        return (position * x).amax(), x.view(-1, 1 << 10)[-1].sum(), x[position[-3:]]

    x = torch.zeros((1 << 31) + (1 << 10), dtype=torch.uint8)
    x[-2] = 1
    highest, last_row, picked = strictly(far)(x)
    assert (highest, last_row, picked.tolist()) == (x.numel() - 2, 1, [0, 1, 0])


def test_special_values_survive_algebra():
    def identities(x):
        zeros = x * 0, x - x, x + 0, x + -0.0, 0 - x, x / x, -(-x), x.neg().relu() * 1  # noqa: B002
        return (
            *zeros,
            x == x,
            ~(x < 1),
            x.abs().sqrt(),
            x.clamp(-1, 1).abs(),
            x * torch.zeros_like(x),
        )

    assert_same(identities, torch.tensor([0.0, -0.0, 1.0, -4.0, INF, -INF, NAN] * 5), **EXACT)


def test_ties_nan_and_masked_rows_in_any_layout():
    def searches(x):
        views = x, x.T, x.T.contiguous().T, x.flip(1)
        return [
            (v.argmax(), v.argmin(0), *v.max(1), v.amin(0), v.softmax(1), v.logsumexp(1))
            for v in views
        ]

    x = torch.randint(3, (40, 37)).float()
    assert_same(searches, x)
    x[3], x[5, 20], x[7, 36], x[7, 2], x[9, 0] = -INF, INF, NAN, NAN, -INF
    assert_same(searches, x)


@pytest.mark.parametrize(("mean", "scale"), [(1e4, 1.0), (0.0, 1e15), (0.0, 1e-15)])
def test_variances_are_as_accurate_as_eagers(mean, scale):
    def moments(x):
        norms = (
            F.layer_norm(x, x.shape[1:], eps=0.0),
            F.batch_norm(x, None, None, training=True, eps=1e-35),
        )
        return x.var(), x.var(0), x.std(1), *norms

    x = torch.randn(3000, 70) * scale + mean
    for ours, eager, exact in zip(
        strictly(moments)(x), moments(x), moments(x.double()), strict=True
    ):
        assert (ours - exact).norm() <= 4 * (eager - exact).norm() + 1e-6 * exact.norm()


def test_a_variance_whose_sum_of_squares_overflows():
    x = torch.randn(4, 5000) * 1e18
    torch.testing.assert_close(
        strictly(lambda x: (x.var(1), x.std()))(x), (x.var(1), x.std()), rtol=1e-5, atol=0
    )


def test_integers_promote_wrap_and_round():
    def mixed(small, large, real):
        wrapped = small * small + 100, -small, small.abs(), large * large, (small + small).long()
        divided = large // small, large % small, real % small, real // -0.3, large / small
        return (
            *wrapped,
            *divided,
            small + 2.5,
            small.sum(),
            real.half().float(),
            real.bfloat16() + real,
        )

    small = torch.tensor([-128, 127, -1, 3, -7, 100], dtype=torch.int8)
    large = torch.tensor([2**62 + 1, -(2**40), 17, -17, 2**53 + 1, 0])
    assert_same(
        mixed, small, large, torch.tensor([0.1, -65519.0, 1e-8, 2049.0, -0.9, 257.5]), **EXACT
    )


def test_random_draws_are_neither_merged_nor_drawn_again():
    def draws(x):
        noise = torch.randn_like(x)
        return x * noise, F.dropout(x, 0.5), F.dropout(x, 0.5), torch.rand(3), torch.rand(3)

    x = torch.ones(5000, requires_grad=True)
    noisy, first, second, *pair = strictly(draws)(x)
    assert not torch.equal(first, second)
    assert not torch.equal(*pair)
    for result in (noisy, first, second):
        assert torch.equal(torch.autograd.grad(result.sum(), x, retain_graph=True)[0], result)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, at: x.index_put((at,), x),
        lambda x, at: x.index_add(0, at, x),
        lambda x, at: x.scatter(0, at[:, None].expand_as(x), 1.0),
        lambda x, at: x.index_fill(0, at, 1.0),
    ],
)
def test_a_write_out_of_range_is_an_error(compiled, write):
    x, at = torch.zeros(5000, 64), torch.arange(5000)
    run = graphopt.load(compiled(write, (x, at), "--no-fallback"))
    for outside in (5000, -5001, 2**40):
        at[4321] = outside
        with pytest.raises(IndexError, match=str(outside)):
            run(x, at)


def test_as_strided_counts_from_the_start_of_the_storage():
    x = torch.arange(20.0)[5:15]

    def inside(x):
        return x.as_strided((2, 2), (1, 2), 6) * 2, torch.as_strided_copy(
            (x + 1)[3:], (2,), (2,), 4
        )

    def outside(x):
        return x.as_strided((2, 2), (1, 2), 0) * 2

    torch.testing.assert_close(strictly(inside)(x), inside(x))
    with pytest.warns(UserWarning, match="only within the tensor"):
        torch.testing.assert_close(torch.compile(outside, backend="graphopt")(x), outside(x))


def test_a_failed_factorization_is_an_error():
    run = torch.compile(torch.linalg.cholesky, backend="graphopt")
    assert_same(torch.linalg.cholesky, 4 * torch.eye(3), run=run)
    with pytest.raises(RuntimeError, match="not positive-definite"):
        run(-torch.eye(3))


def test_a_later_stage_reads_one_element_of_what_an_earlier_one_wrote():
    def scaled_by_first(x):
        y = x * x[:, :1].squeeze(1).unsqueeze(1)
        z = x * x.select(1, 0).unsqueeze(1)
        return y.relu(), y.abs(), z.sin(), z.cos()

    assert_same(scaled_by_first, leaf(2, 5))


def test_scattered_sums_in_half_precision_round_once():
    def counts(ones, index):
        return ones.scatter_add(0, index, ones)

    assert_same(counts, torch.ones(2000).bfloat16(), torch.zeros(2000).long(), **EXACT)


def test_a_write_through_unfold_leaves_the_gaps_alone(tmp_path):
    def triple_even_places(x):
        x.unfold(0, 1, 2).mul_(3)
        return x + 1

    run = torch.compile(triple_even_places, backend="graphopt")
    with pytest.warns(UserWarning, match="write through unfold"):
        assert_same(triple_even_places, torch.ones(7), run=run)
    with pytest.raises(graphopt.UnsupportedError, match="write through unfold"):
        graphopt.export(triple_even_places, torch.ones(7), tmp_path / "in.json")


def test_the_first_of_many_pieces_does_not_lend_its_memory_to_the_whole(compiled):
    def sorted_first_row(x):
        return (x * 2).unbind(0)[0].sort(stable=True).values

    run = graphopt.load(compiled(sorted_first_row, (leaf(17, 8200),)))
    assert_same(sorted_first_row, leaf(17, 8200), run=run)


def test_an_update_of_a_rearranged_copy():
    def filled(x):
        y = x[..., 1::2].chunk(2, 2)[-1]
        y = y.reshape(y.shape[::-1]).movedim(0, 2)
        return y.masked_fill_(y > 0, 1) * 1

    x = torch.randn(32, 11, 3, 1).permute(3, 0, 2, 1).requires_grad_()
    torch.testing.assert_close(strictly(filled)(x), filled(x))

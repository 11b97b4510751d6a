"""The built-in rules that put a routine in the place of several ops."""

import math

import pytest
import torch
import torch.nn.functional as F

import graphopt
from agreement import leaf, observe


def routines_of(function, *args, dynamic=False, **options):
    """Checks the compiled function against eager, and returns the routines that it calls."""
    reports = []
    options = {"fallback": False, "on_report": reports.append, **options}
    compiled = torch.compile(function, backend="graphopt", dynamic=dynamic, options=options)
    (expected, expected_facts), (found, facts) = observe(function, args), observe(compiled, args)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5, equal_nan=True)
    assert facts == expected_facts
    return reports[-1]["routines"]


def heads(*batch):
    return leaf(*batch, 37, 8), leaf(*batch, 70, 8), leaf(*batch, 70, 5)


def hidden():
    """Causal, and all of row 3."""
    mask = torch.ones(37, 70, dtype=torch.bool).triu(1)
    mask[3] = True
    return mask


WEIGHTS = {
    "plain": lambda q, k, m: (q @ k.mT).softmax(-1),
    "scaled query": lambda q, k, m: ((q * 0.3) @ k.transpose(-1, -2)).softmax(-1),
    "divided": lambda q, k, m: (q @ k.mT / math.sqrt(8)).softmax(-1),
    "huge bias": lambda q, k, m: (q @ k.mT * 0.3 + m * torch.finfo(q.dtype).min).softmax(-1),
    "infinite bias": lambda q, k, m: (q @ k.mT + torch.where(m, -math.inf, 0.5)).softmax(-1),
    "huge fill": lambda q, k, m: (q @ k.mT * 0.3).masked_fill(m, -1e9).softmax(-1),
    "infinite fill": lambda q, k, m: (q @ k.mT).masked_fill(m, -math.inf).softmax(-1),
}


@pytest.mark.parametrize("form", WEIGHTS)
def test_written_out_attention(form):
    def attend(q, k, v, mask):
        return WEIGHTS[form](q, k, mask) @ v

    assert routines_of(attend, *heads(2, 3), hidden()) == {"attention": 1, "attention_gradient": 1}


def test_attention_without_heads_and_with_symbolic_sizes():
    def attend(q, k, v):
        return torch.bmm(torch.bmm(q, k.mT).softmax(-1), v)

    assert "attention_gradient" in routines_of(attend, *heads(4), dynamic=True)


@pytest.mark.parametrize("sizes", [(37, 70), (1, 3, 37, 70), (2, 1, 1, 70), (2, 3, 37, 70)])
def test_a_bias_may_be_learned(sizes):
    def attend(q, k, v, bias, mask):
        both = bias + torch.where(mask, -math.inf, 0)
        return (q @ k.mT * 0.3 + both).softmax(-1) @ v

    far = torch.arange(70) > torch.arange(37)[:, None] + 5
    found = routines_of(attend, *heads(2, 3), leaf(*sizes), far)
    assert (found["attention_gradient"], found.get("matmul")) == (1, None)


def test_layers_may_add_one_learned_bias_to_their_scores_in_place():
    def attend(q, k, v, bias):
        for _ in range(2):
            scores = torch.matmul(q, k.mT)
            scores *= 0.3
            scores += bias
            q = q + F.pad(scores.softmax(-1) @ v, (0, 3))
        return q

    assert routines_of(attend, *heads(2, 3), leaf(3, 37, 70))["attention_gradient"] == 2


def test_a_write_to_scores_reaches_their_views():
    def shift(q, k, bias):
        scores = q @ k.mT
        row = scores[0]
        scores += bias
        return row * 2, scores

    assert "matmul" in routines_of(shift, *heads(2, 3)[:2], leaf(37, 70))


UNDER_AUTOCAST = {
    "sdpa": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m == 0, dropout_p=1e-9),
    "in bf16": lambda q, k, v, m: (q @ k.mT * 0.3).softmax(-1) @ v,
    "an f32 mask": lambda q, k, v, m: (q @ k.mT * 0.3 + m).softmax(-1) @ v,
    "an f32 softmax": lambda q, k, v, m: (
        F.dropout((q @ k.mT * 0.3 + m).softmax(-1, torch.float32).to(q.dtype), 1e-9) @ v
    ),
}


def assert_fused_under_autocast(function, args, routine):
    """It must be about as close to f32 as eager is."""
    reports, narrow = [], torch.autocast("cpu", torch.bfloat16)
    options = {"fallback": False, "on_report": reports.append}
    compiled = narrow(torch.compile(function, backend="graphopt", options=options))
    results = (
        torch.utils._pytree.tree_leaves(observe(lambda *x, f=f: f(*x).float(), args)[0])
        for f in (compiled, narrow(function), function)
    )
    for found, eager, exact in zip(*results, strict=True):
        if exact is not None and exact.is_floating_point():
            assert (found - exact).norm() <= 1.5 * (eager - exact).norm() + 1e-4 * exact.norm()
    assert routine in reports[-1]["routines"]


@pytest.mark.parametrize("form", UNDER_AUTOCAST)
def test_attention_under_autocast(form):
    def attend(q, k, v, mask):
        return UNDER_AUTOCAST[form](*(x @ torch.eye(x.size(-1)) for x in (q, k, v)), mask)

    mask = (torch.arange(70) > torch.arange(37)[:, None] + 5) * -1e4
    assert_fused_under_autocast(attend, (*heads(2, 3), mask), "attention_gradient")


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_reads_only_the_filled_part_of_a_cache(dtype):
    def attend(q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)

    q, k, v = (torch.randn(2, *sizes, 24).to(dtype) for sizes in ((6, 1), (3, 900), (3, 900)))
    at = torch.arange(900)
    visible = torch.stack([at < 301, (at >= 40) & (at < 42)])[:, None, None]
    expected = attend(q.float(), k.float(), v.float(), visible).to(dtype)
    k, v = (x.masked_fill(~visible.mT, math.nan) for x in (k, v))
    torch.testing.assert_close(
        torch.compile(attend, backend="graphopt")(q, k, v, visible), expected
    )


def test_a_fill_hides_a_nan_that_a_bias_would_spread():
    q, k, v = heads(1, 2)
    k.data[..., -1, :] = math.nan
    mask = torch.arange(70) == 69
    assert "attention" in routines_of(
        lambda q, k, v, mask: WEIGHTS["infinite fill"](q, k, mask) @ v, q.detach(), k, v, mask
    )


def also_returning_weights(q, k, v, bias):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights.detach()


class HalvedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


NEAR_MISSES = {
    "another axis": lambda q, k, v, bias: (q @ k.mT).softmax(-2) @ v,
    "a subtracted bias": lambda q, k, v, bias: (
        (q @ k.mT).add(bias.detach(), alpha=-1).softmax(-1) @ v
    ),
    "detached scores": lambda q, k, v, bias: (q @ k.mT).detach().softmax(-1) @ v,
    "its own backward": lambda q, k, v, bias: HalvedGradient.apply((q @ k.mT).softmax(-1)) @ v,
    "a rounding": lambda q, k, v, bias: (q @ k.mT).double().softmax(-1).float() @ v,
    "weights that are returned": also_returning_weights,
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_what_is_not_quite_attention_stays(miss):
    assert "attention" not in routines_of(NEAR_MISSES[miss], *heads(2, 3), leaf(37, 70))


def test_a_hook_inside_attention_still_runs(compiled):
    def attend(q, k, v):
        weights = (q @ k.mT * 0.3).softmax(-1)
        if weights.requires_grad:
            weights.register_hook(lambda gradient: gradient * 2)
        return weights @ v

    args = heads(2, 3)
    run = graphopt.load(compiled(attend, args))
    torch.testing.assert_close(
        observe(run, args)[0], observe(attend, args)[0], rtol=1e-4, atol=2e-5
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_attention_drops_the_same_weights_in_both_directions(dtype):
    """Values that are an identity matrix show the weights after dropout."""
    rate, length = 0.3, 600
    q, k = (torch.randn(2, 2, length, 4, dtype=dtype, requires_grad=True) for _ in range(2))
    v = torch.eye(length, dtype=dtype).repeat(2, 2, 1, 1).requires_grad_()
    reports = []
    attend = torch.compile(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=rate),
        backend="graphopt",
        options={"fallback": False, "on_report": reports.append},
    )
    found = attend(q, k, v)
    assert reports[-1]["routines"] == {"attention": 1, "attention_gradient": 1}
    kept = found.detach() != 0
    expected = ((q @ k.mT / 2).softmax(-1) * kept / (1 - rate)) @ v
    tangent = torch.randn_like(found)
    torch.testing.assert_close(
        (found, torch.autograd.grad(found, (q, k, v), tangent)),
        (expected, torch.autograd.grad(expected, (q, k, v), tangent)),
        rtol=1e-4,
        atol=2e-5,
    )
    # Each bound is five standard deviations.
    centered = (kept.double() - (1 - rate)) / math.sqrt(rate * (1 - rate))
    assert centered.mean().abs() < 5 / math.sqrt(kept.numel())
    again = (attend(q, k, v) != 0).double() - (1 - rate)
    for other in [again, *(centered.roll(1, dim) for dim in range(4))]:
        assert (centered * other).mean().abs() < 5 / math.sqrt(kept.numel() / 2)


def test_repeated_key_heads_are_not_copied():
    def repeat(x):
        return x[:, :, None].expand(2, 2, 3, 20, 8).reshape(2, 6, 20, 8)

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), is_causal=True)

    reports = []
    routines_of(attend, leaf(2, 6, 20, 8), leaf(2, 2, 20, 8), leaf(2, 2, 20, 8))
    torch.compile(attend, backend="graphopt", options={"on_report": reports.append})(
        torch.randn(2, 6, 20, 8), torch.randn(2, 2, 20, 8), torch.randn(2, 2, 20, 8)
    )
    assert reports[-1]["arena_bytes"] < 4 * 2 * 6 * 20 * 8 * 2


def head(rows=(3, 200)):
    target = torch.randint(1030, rows)
    target.view(-1)[::7] = -100
    return leaf(*rows, 12), leaf(1030, 12), leaf(1030), target


@pytest.mark.parametrize(
    "settings", [{}, {"reduction": "sum"}, {"weight": torch.linspace(0, 2, 1030)}], ids=str
)
def test_a_projection_and_its_loss(settings):
    def loss(x, w, b, target):
        logits = F.linear(x, w, b).view(-1, 1030)
        return F.cross_entropy(logits, target.view(-1), **settings) / 16

    assert routines_of(loss, *head()) == {"projected_loss": 1}


def plain_loss(x, w, _, target):
    return F.cross_entropy(x @ w.T, target)


def test_a_projected_loss_computes_only_the_gradients_that_are_wanted():
    x, w, b, target = head((600,))
    for args in [(x, w.detach()), (x.detach(), w), (x.detach(), w.detach())]:
        assert "projected_loss" in routines_of(plain_loss, *args, b.detach(), target)


def test_a_projected_loss_at_other_sizes_and_at_the_edges(compiled):
    args = head((600,))
    run = graphopt.load(compiled(plain_loss, args, dynamic=({0: "n"}, None, None, {0: "n"})))
    x, w, b, target = head((5,))
    extreme = (x.detach() * 1e4).requires_grad_(), w, b, target
    ignored = x, w, b, torch.full_like(target, -100)
    for case in [head((2,)), head((257,)), extreme, ignored]:
        found, expected = observe(run, case)[0], observe(plain_loss, case)[0]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5, equal_nan=True)
    with pytest.raises(IndexError, match="index 1030 is out of range"):
        run(x, w, b, torch.full_like(target, 1030))


def test_logits_that_are_needed_anyway_are_computed_once():
    def loss_and_guesses(x, w, _, target):
        logits = x @ w.T
        return F.cross_entropy(logits, target), logits.argmax(-1)

    assert routines_of(loss_and_guesses, *head((600,))) == {"matmul": 1, "projected_loss": 1}


def loss_and_logits(x, w, b, target):
    logits = F.linear(x, w, b)
    return F.cross_entropy(logits.float().view(-1, 1030), target.view(-1)), logits


def test_returned_logits_may_get_a_gradient_or_be_overwritten():
    args = head()
    assert "projected_loss" in routines_of(loss_and_logits, *args)
    loss, logits = torch.compile(loss_and_logits, backend="graphopt")(*args)
    logits.detach().zero_()
    expected = torch.autograd.grad(loss_and_logits(*args)[0], args[:3])
    torch.testing.assert_close(torch.autograd.grad(loss, args[:3]), expected)


def test_an_output_without_a_gradient_is_left_out_of_backward():
    """Multiplying its zeros by the infinite weight would give NaN."""

    def two_heads(x, first, second):
        return (x @ first).sum(), x @ second

    x, first, second = leaf(40, 30), leaf(30, 20), torch.full((30, 50), math.inf)
    gradients = [
        torch.autograd.grad(f(x, first, second)[0], (x, first))
        for f in (torch.compile(two_heads, backend="graphopt"), two_heads)
    ]
    torch.testing.assert_close(*gradients)


def test_a_large_projections_gradient_stays_where_forward_computed_it():
    x, w, target = leaf(1400, 1024), leaf(1100, 1024), torch.randint(1100, (1400,))
    assert "projected_loss" in routines_of(plain_loss, x, w, None, target)
    loss = torch.compile(plain_loss, backend="graphopt")(x, w, None, target)
    again = [torch.autograd.grad(3 * loss, w, retain_graph=keeps) for keeps in (True, False)]
    torch.testing.assert_close(*again)


def shifted_loss(x, w, b, target):
    logits = F.linear(x, w, b)[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, 1030), target[..., 1:].reshape(-1))


def test_a_loss_that_drops_the_last_token():
    assert routines_of(shifted_loss, *head()) == {"projected_loss": 1}


@pytest.mark.parametrize(
    "function",
    [
        shifted_loss,
        lambda *args: loss_and_logits(*args)[0],
        lambda *args: sum(y.mean() for y in loss_and_logits(*args)),
    ],
    ids=["shifted", "upcast", "with logits"],
)
def test_a_projected_loss_under_autocast(function):
    assert_fused_under_autocast(function, head(), "projected_loss")


def test_a_kept_op_is_not_fused():
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    assert "attention" not in routines_of(
        attend, *heads(2, 3), keep=["aten._softmax"], fallback=True
    )


def two_attentions(q, k, v):
    first = (q @ k.mT).softmax(-1) @ v
    return first + F.dropout((q @ k.mT * 0.5).masked_fill(hidden(), -1e9).softmax(-1), 0.0) @ v


def fusions_of(**options):
    reports = []
    options["on_report"] = reports.append
    compiled = torch.compile(two_attentions, backend="graphopt", options=options)
    args = heads(2, 3)
    found, expected = (observe(f, args)[0] for f in (compiled, two_attentions))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
    return reports[0]["fusions"]


def test_an_extension_stops_only_the_fusions_at_its_own_sites(tmp_path):
    (target := tmp_path / "a.target").write_text("target a extends cpu\nnative gelu\n")
    for options in ({"keep": ["aten.gelu"]}, {"passes": [lambda graph: 0]}, {"target": target}):
        assert fusions_of(**options) == {"attention": {"hits": 2, "refusals": []}}
    outcome = fusions_of(keep=["aten.masked_fill"])["attention"]
    assert outcome["hits"] == 1
    (refusal,) = outcome["refusals"]
    assert "aten.masked_fill" in refusal
    assert refusal.endswith("is wanted whole")


@pytest.mark.parametrize("name", ["attention", "fusions"])
def test_a_fusion_can_be_disabled(name):
    assert fusions_of(disable=[name]) == {}


def test_an_unknown_name_cannot_be_disabled():
    with pytest.raises(RuntimeError, match="grouped_heads"):
        fusions_of(disable=["atention"])


def test_a_tied_embedding_has_one_gradient_buffer():
    def tied(table, tokens):
        return F.embedding(tokens, table, padding_idx=2).tanh() @ table.T

    args = leaf(500, 16), torch.randint(5, (2, 9))
    routines_of(tied, *args)
    reports = []
    torch.compile(tied, backend="graphopt", options={"on_report": reports.append})(*args)
    assert reports[-1]["arena_bytes"] < 4 * 500 * 16

"""Sizes that come from the data, and turn out to be 0."""

import pytest
import torch
import torch.nn.functional as F

import graphopt
from agreement import leaf, observe
from releases import RELEASE

MASKS = [torch.arange(7) < count for count in (0, 3, 7, 0)]


def reductions(x, mask):
    rows = x[mask]
    return {
        "softmax": (rows.softmax(0), rows.softmax(1), rows.T.log_softmax(1)),
        "sums": (rows.sum(), rows.sum(0), rows.T.contiguous().sum(1), rows.detach().cumsum(0)),
        "norms": (rows.norm(), rows.norm(1, dim=0), F.normalize(rows, dim=0)),
        "over the other dim": (rows.amax(1), rows.argmax(1)),
        "logic": [f(y) for f in (torch.all, torch.any) for y in (rows > 0, (rows > 0).byte())],
        "product": rows.detach().prod(0),
    }


def means(x, mask):
    rows, target = x[mask], torch.arange(7)[mask] % 5
    return {
        "moments": (rows.mean(), rows.mean(0), rows.detach().var(0), rows.detach().std()),
        "classes": [F.cross_entropy(rows, target, reduction=r) for r in ("mean", "sum", "none")],
        "distances": (F.mse_loss(rows, rows * 2), F.smooth_l1_loss(rows, rows * 2)),
        "probabilities": F.binary_cross_entropy(rows.sigmoid(), rows.detach().sigmoid()),
    }


def layers(x, mask):
    rows, weight, bias = x[mask], x[:5], x[0]
    return {
        "products": (F.linear(rows, weight, bias), rows @ bias),
        "movement": (torch.cat([rows, x]), torch.cat([x, rows]).amax(0), F.pad(rows, (0, 0, 1, 1))),
        "norms": (F.layer_norm(rows, (5,), bias, bias), F.rms_norm(rows, (5,), bias)),
        "dropout": F.dropout(rows * 0),
        "no queries": (rows @ x.T).softmax(-1) @ x,
        "no keys": (x.detach() @ rows.detach().T).softmax(-1) @ rows.detach(),
        "sum of outer products": rows.T @ rows,
        "scatter": x.index_add(0, mask.nonzero()[:, 0], rows),
    }


# These are errors, and not wrong results.
NOT_TRACED_WHEN_EMPTY = pytest.mark.xfail(
    RELEASE < (2, 14), reason="PyTorch cannot trace it for an empty selection", raises=RuntimeError
)


@pytest.mark.parametrize(
    "function", [pytest.param(reductions, marks=NOT_TRACED_WHEN_EMPTY), means, layers]
)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_results_and_gradients_are_eagers(compiled, function):
    x = leaf(7, 5)
    library = graphopt.load(compiled(function, (x, MASKS[1])))
    for mask in MASKS:
        found, expected = (observe(run, (x, mask))[0] for run in (library, function))
        torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize(
    "choose",
    [
        torch.max,
        torch.argmax,
        lambda rows: rows.amin(0),
        lambda rows: rows.max(0)[0],
        lambda rows: torch.linalg.vector_norm(rows, torch.inf, dim=0),
        pytest.param(lambda rows: torch.linalg.vector_norm(rows, -1), marks=NOT_TRACED_WHEN_EMPTY),
    ],
)
def test_choosing_among_nothing_raises(choose):
    def function(x, mask):
        return choose(x[mask])

    run, x = torch.compile(function, backend="graphopt", fullgraph=True), torch.randn(7, 5)
    for each in (function, run):
        with pytest.raises((RuntimeError, IndexError)):
            each(x, MASKS[0])
    torch.testing.assert_close(run(x, MASKS[1]), function(x, MASKS[1]))


def test_an_empty_batch_leaves_the_running_statistics(compiled):
    def function(x, mask, mean, variance):
        return torch.native_batch_norm(x[mask], x[0], x[1], mean, variance, True, 0.1, 1e-5)[0]

    x, mean, variance = leaf(7, 5), torch.ones(5), torch.ones(5)
    library = graphopt.load(compiled(function, (x, MASKS[1], mean.clone(), variance.clone())))
    library(x, MASKS[0], mean, variance).sum().backward()
    torch.testing.assert_close((mean, variance, x.grad), (torch.ones(5), torch.ones(5), x * 0))

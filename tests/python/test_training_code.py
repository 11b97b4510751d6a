"""Optimizers, clipping and the layers that PyTorch runs as one op need no libtorch."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from agreement import assert_agrees, leaf


def without_libtorch(function, dynamic=False):
    return torch.compile(function, backend="graphopt", dynamic=dynamic, options={"fallback": False})


OPTIMIZERS = {
    "AdamW": {},
    "Adam": {"amsgrad": True, "weight_decay": 0.1, "maximize": True},
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "RMSprop": {"centered": True, "momentum": 0.9},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_over_lists_follows_eager(name):
    first = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Flatten(), nn.Linear(20, 4))
    first.to(memory_format=torch.channels_last)
    batches = torch.randn(3, 2, 3, 4, 4)

    def train(wrap):
        model = copy.deepcopy(first)
        kind = getattr(torch.optim, name)
        optimizer = kind(model.parameters(), lr=0.01, foreach=True, **OPTIMIZERS[name])

        @wrap
        def update():
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)
            nn.utils.clip_grad_value_(model.parameters(), 0.05, foreach=True)
            optimizer.step()
            return norm

        norms = []
        for x in batches:
            optimizer.zero_grad()
            model(x).square().sum().backward()
            norms.append(update())
        return norms, model.state_dict()

    torch.testing.assert_close(train(without_libtorch), train(lambda f: f), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "sum"},
        {"mode": "mean", "padding_idx": 2},
        {"mode": "max"},
        {"mode": "max", "padding_idx": 2},
        {"mode": "mean", "include_last_offset": True},
        {"mode": "sum", "padding_idx": 2, "per_sample_weights": torch.arange(9.0)},
    ],
    ids=str,
)
def test_bags_of_embeddings(settings):
    def bags(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets, **settings)

    indices, offsets = torch.tensor([1, 2, 2, 2, 5, 1, 0, 5, 5]), torch.tensor([0, 2, 2, 4, 9])
    assert_agrees(bags, without_libtorch(bags), leaf(6, 19), indices, offsets)
    assert_agrees(bags, without_libtorch(bags), leaf(6, 19), indices.int(), offsets.int())
    fixed = torch.randn(6, 19), indices, offsets.clamp_max(8)
    torch.testing.assert_close(without_libtorch(bags)(*fixed), bags(*fixed))


@pytest.mark.parametrize(
    ("indices", "offsets"), [([6], [0]), ([-1], [0]), ([1, 2], [1]), ([1, 2], [0, 3])]
)
def test_a_bag_checks_its_indices(indices, offsets):
    args = torch.tensor(indices), torch.randn(6, 4), torch.tensor(offsets)
    for function in (F.embedding_bag, without_libtorch(F.embedding_bag)):
        with pytest.raises(RuntimeError):
            function(*args)


@pytest.mark.parametrize(("length", "k"), [(8, 2), (8, 8), (700, 5), (700, 90), (5, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_topk_breaks_ties_as_eager_does(length, k, dtype):
    def extremes(x):
        return *x.topk(k), *x.topk(k, largest=False), *x.topk(k, sorted=False)

    x = torch.randint(4, (3, 11, length)).to(dtype)
    x[0, :, 3] = math.nan
    torch.testing.assert_close(without_libtorch(extremes)(x), extremes(x), equal_nan=True)


def test_grouped_products():
    dtype = torch.bfloat16  # PyTorch traces no other.

    def experts(x, w, ends):
        return torch._grouped_mm(x, w.mT, ends)

    def by_hand(x, w, ends):
        return torch.cat(
            [a @ b.T for a, b in zip(x.tensor_split(ends[:-1].tolist()), w, strict=True)]
        )

    x, w = (torch.randn(sizes).to(dtype).requires_grad_() for sizes in ((48, 32), (4, 24, 32)))
    fast, tangent = without_libtorch(experts), torch.randn(48, 24).to(dtype)
    for ends in ([8, 8, 40, 48], [1, 30, 47, 48]):
        results = [f(x, w, torch.tensor(ends, dtype=torch.int32)) for f in (fast, by_hand)]
        found, expected = ((y, *torch.autograd.grad(y, (x, w), tangent)) for y in results)
        torch.testing.assert_close(found, expected)
    with pytest.raises(RuntimeError, match="offsets must rise"):
        fast(x, w, torch.tensor([8, 4, 40, 49], dtype=torch.int32))


@torch.no_grad()
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_encoders_fast_path(norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, batch_first=True, norm_first=norm_first, activation=activation
    ).eval()
    x, causal = torch.randn(3, 5, 16), torch.ones(5, 5, dtype=torch.bool).triu(1)
    padding = torch.arange(5) >= torch.tensor([[5], [2], [0]])

    def every_mask(x):
        masks = [(None, None), (causal, None), (None, padding), (causal, padding)]
        return [layer(x, *pair) for pair in masks]

    torch.testing.assert_close(without_libtorch(every_mask)(x), every_mask(x), equal_nan=True)

"""A symbolic size may be 1. There a library gives eager's result, or refuses."""

import copy
import itertools
import unittest.mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch._dynamo.decorators import mark_unbacked
from torch.export import Dim

import graphopt
from agreement import leaf
from cli import succeed
from graphopt._capture import document as capturing

BOTH = {0: "batch", 1: "length"}
SIZES = [*itertools.product((1, 4), (1, 5))]
REFUSAL = r"must be at least 2, since the model may behave differently at 1"


def least_sizes(document):
    return {symbol["name"]: symbol["min"] for symbol in document.get("symbols", ())}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def with_gradients(function, x, weights=()):
    results = torch.utils._pytree.tree_leaves(function(x))
    return results, torch.autograd.grad(sum(y.sin().sum() for y in results), (x, *weights))


def rearranges(x):
    scores = torch.einsum("bnd,bmd->bnm", x, x).softmax(-1)
    return (
        torch.cat([scores @ x, x], 1).transpose(0, 1).reshape(-1, 4).cumsum(0),
        x.transpose(0, 1).contiguous().sum(0),
        F.layer_norm(x.transpose(0, 1), [4]),
        x.transpose(1, 2) @ x - x[:, -1:].mean(0),
        x.unsqueeze(2).squeeze(2).flip(1).repeat(1, 2, 1) * x.shape[1],
    )


MODELS = {
    "rearranges": lambda: rearranges,
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
    "convolutions": lambda: nn.Sequential(
        nn.Unflatten(2, (1, 4)), Swap(), nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(1, 4)
    ),
}


class Swap(nn.Module):
    def forward(self, x):
        return x.permute(0, 3, 1, 2)


@pytest.mark.parametrize("name", MODELS)
def test_one_pair_serves_sizes_from_one(name, compiled, exported):
    model = MODELS[name]()
    document = exported(model, leaf(2, 3, 4), dynamic=[BOTH])
    assert least_sizes(document) == {"batch": 1, "length": 1}
    assert not {"guards", "cases"} & document.keys()
    module = model if isinstance(model, nn.Module) else None
    fast = graphopt.load(compiled(model, leaf(2, 3, 4), dynamic=[BOTH]), module)
    weights = [*module.parameters()] if module else []
    for sizes in SIZES:
        x = leaf(*sizes, 4)
        assert_close(with_gradients(fast, x, weights), with_gradients(model, x, weights))


def branches(x):
    return x.cos() if x.shape[0] > 1 else x.sin() if x.shape[1] != 1 else x.exp()


def writes_through_contiguous(x):
    y = x * 2
    y.t().contiguous().add_(1)  # At a size of 1 this is no copy.
    return y


def writes_through_reshape(x):
    y = x * 2
    y.t().reshape(-1)[0] = 7
    return y


DIFFERENT_AT_ONE = {
    "branch": branches,
    "squeeze": lambda x: x.squeeze().cumsum(0).flatten(),
    "squeeze of a dim": lambda x: x.squeeze(0).sum(0).flatten(),
    "rank alone": lambda x: x * torch.squeeze(x, dim=(-1,)).ndim,
    "contiguous": writes_through_contiguous,
    "reshape": writes_through_reshape,
    "is_contiguous": lambda x: x + (x * 2).t().is_contiguous(),
    "clamped slice": lambda x: x[:2].sum(0) / x[:2].shape[0],
    "empty slice": lambda x: (x[:, 1:] - x[:, :-1]).sum(1),
    "minimum": lambda x: x / min(2, x.shape[0]) + max(x.shape[1], 2),
    "count of pieces": lambda x: x * len((x * 2)[:2].unbind()),
}


@pytest.mark.parametrize("name", DIFFERENT_AT_ONE)
def test_a_model_that_differs_at_one_gets_cases(name, compiled):
    function = DIFFERENT_AT_ONE[name]
    fast = graphopt.load(compiled(function, torch.randn(3, 6), dynamic=[BOTH]))
    for sizes in SIZES:
        x = torch.randn(sizes)
        assert_close(fast(x), function(x))


def test_only_the_sizes_that_matter_get_cases(exported):
    document = exported(branches, torch.randn(3, 6), dynamic=True)
    assert [case["forward"]["inputs"][0]["type"]["sizes"] for case in document["cases"]] == [
        [1, "s0"],
        [1, 1],
    ]
    assert not any("metadata" in case for case in document["cases"])


def test_a_size_that_an_op_refuses_is_not_traced_again(monkeypatch, exported):
    traces = unittest.mock.Mock(wraps=capturing.trace)
    monkeypatch.setattr(capturing, "trace", traces)
    document = exported(nn.MaxPool2d(2), torch.randn(2, 3, 8, 8), dynamic=True)
    assert [size > 1 for size in least_sizes(document).values()] == [False, False, True, True]
    assert traces.call_count == 1


def raises_at_one(x):
    if x.shape[0] == 1:
        raise ValueError("a batch is needed")
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        raises_at_one,
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: x.squeeze(0),
        lambda x: x.double() if x.shape[0] == 1 else x + 1,
        lambda x: [x + 1] if x.shape[0] == 1 else (x + 1,),
        lambda x: x.add_(1) * 2 if x.shape[0] == 1 else x * 2,
    ],
    ids=["raises", "batch norm", "rank", "dtype", "structure", "write"],
)
def test_a_case_that_would_fail_or_look_different_is_refused(function, compiled):
    fast = graphopt.load(compiled(function, torch.randn(3, 4), dynamic=[{0: "batch"}]))
    x = torch.randn(2, 4)
    assert_close(fast(x), function(x))
    with pytest.raises(RuntimeError, match=f"batch.*{REFUSAL}"):
        fast(torch.randn(1, 4))


def test_a_pair_with_a_backward_says_that_the_model_differs(compiled):
    fast = graphopt.load(compiled(branches, leaf(3, 6), dynamic=[BOTH]))
    x = leaf(2, 1)
    assert_close(with_gradients(fast, x), with_gradients(branches, x))
    with pytest.raises(RuntimeError, match=f"batch.*{REFUSAL}"):
        fast(leaf(1, 6))
    captured = capturing.capture(branches, leaf(3, 6), {}, [BOTH], (), cases_with_backward=True)
    assert [len(case["backward"]["gradients"]) for case in captured.document["cases"]] == [1, 1]


def test_two_symbols_are_not_broadcast_by_mistake(compiled):
    fast = graphopt.load(compiled(torch.add, (torch.randn(3), torch.randn(3)), dynamic=True))
    assert fast(torch.ones(1), torch.ones(1)) == 2
    for sizes in ((1, 4), (4, 1)):
        with pytest.raises(RuntimeError, match="size"):
            fast(*map(torch.ones, sizes))


@pytest.mark.parametrize("dim", ["batch", Dim.DYNAMIC])
@pytest.mark.parametrize("function", [lambda x: x.softmax(0) @ x.mT, branches], ids=["same", "not"])
def test_the_example_may_have_size_one(function, dim, compiled):
    fast = graphopt.load(compiled(function, torch.randn(1, 1, 6), dynamic=[{0: dim}]))
    for batch in (1, 2, 5):
        x = torch.randn(batch, 1, 6)
        assert_close(fast(x), function(x))


def test_an_example_of_one_that_cannot_grow(exported):
    args = torch.randn(1, 4), torch.randn(5, 4)
    for dynamic in (True, [{0: Dim.AUTO}], [{0: Dim.DYNAMIC}]):
        document = exported(torch.add, args, dynamic=dynamic)
        assert document["forward"]["inputs"][0]["type"]["sizes"][0] == 1
    with pytest.raises(graphopt.UnsupportedError, match="'batch' is 1 in the example"):
        exported(torch.add, args, dynamic=[{0: "batch"}])
    with pytest.raises(graphopt.UnsupportedError, match="'batch' is 1 in the example"):
        exported(branches, leaf(1, 4), dynamic=[{0: "batch"}])


def test_an_attribute_that_only_a_case_reads_is_watched(compiled):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = 2.0

        def alone(self, x):
            return x * self.gain

        def forward(self, x):
            return self.alone(x) if x.shape[0] == 1 else x + 1

    model = Model()
    fast = graphopt.load(compiled(model, torch.randn(3), dynamic=True), model)
    assert fast(torch.ones(1)) == 2
    model.gain = 3.0
    with pytest.raises(graphopt.Error, match="'gain'"):
        fast(torch.ones(1))


@torch.no_grad()
@pytest.mark.parametrize("kind", ["Bert", "Llama"])
def test_transformers_models_take_one_token(kind, compiled):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = getattr(hf, f"{kind}Config")(vocab_size=50, num_hidden_layers=1, **sizes)
    config.use_cache = False
    model = {"Bert": hf.BertModel, "Llama": hf.LlamaForCausalLM}[kind](config).eval()

    def batch(*sizes):
        mask = torch.ones(sizes, dtype=torch.int64)
        mask[1:, 3:] = 0
        return torch.randint(50, sizes), mask

    fast = graphopt.load(compiled(model, batch(2, 7), dynamic=[BOTH, BOTH]), model)
    for args in itertools.starmap(batch, SIZES):
        assert_close(fast(*args), model(*args))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def from_pt2(model, example, dim, folder):
    """The library, and PyTorch's own module for the same file."""
    model = model if isinstance(model, nn.Module) else Function(model)
    program = torch.export.export(model, (example,), dynamic_shapes=({0: dim, 1: dim},))
    torch.export.save(program, folder / "model.pt2")
    succeed(folder / "model.pt2", "-o", folder / "model.so")
    return graphopt.load(folder / "model.so"), torch.export.load(folder / "model.pt2").module()


@torch.no_grad()
@pytest.mark.parametrize("dim", [Dim.AUTO, Dim.DYNAMIC], ids=["auto", "dynamic"])
@pytest.mark.parametrize("name", MODELS)
def test_a_pt2_takes_sizes_of_one(name, dim, tmp_path):
    model = MODELS[name]()
    fast, _ = from_pt2(copy.deepcopy(model), torch.randn(2, 3, 4), dim, tmp_path)
    for sizes in SIZES:
        x = torch.randn(*sizes, 4)
        assert_close(fast(x), model(x))


@pytest.mark.parametrize(
    ("name", "dims_refused"),
    [
        ("branch", []),
        ("squeeze", [0, 1]),
        ("squeeze of a dim", [0]),
        ("contiguous", [0, 1]),
        ("reshape", [0, 1]),
        ("clamped slice", []),
        ("sym_max", []),
        ("size of a slice", [0]),
    ],
)
def test_a_pt2_does_at_one_what_its_module_does_or_refuses(name, dims_refused, tmp_path):
    functions = {
        **DIFFERENT_AT_ONE,
        "sym_max": lambda x: x * torch.sym_max(x.shape[0], 2),
        "size of a slice": lambda x: x + x[2:].shape[0],
    }
    function = functions[name]
    fast, module = from_pt2(function, torch.randn(7, 6), Dim.AUTO, tmp_path)
    for sizes in SIZES:
        x = torch.randn(sizes)
        if 1 in [sizes[dim] for dim in dims_refused]:
            with pytest.raises(RuntimeError, match="must"):
                fast(x)
        else:
            assert_close(fast(x), module(x))


@torch.no_grad()
def test_a_pt2_refuses_the_statistics_of_one_value(tmp_path):
    model = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(4))
    fast, _ = from_pt2(copy.deepcopy(model), torch.randn(2, 3, 4), Dim.DYNAMIC, tmp_path)
    x = torch.randn(1, 5, 4)
    assert_close(fast(x), model(x))
    with pytest.raises(RuntimeError, match="more than one value for each channel"):
        fast(x[:, :1])


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("first", [1, 4])
def test_one_graph_serves_an_unbacked_size(first, trains):
    model, reports = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2)), []
    options = {"fallback": False, "on_report": reports.append}
    fast = torch.compile(model, backend="graphopt", fullgraph=True, options=options)
    for batch in (first, 1, 5, 0, 2):
        x = leaf(batch, 3, 4)
        mark_unbacked(x, 0)
        if trains:
            weights = [*model.parameters()]
            assert_close(with_gradients(fast, x, weights), with_gradients(model, x, weights))
        else:
            with torch.no_grad():
                assert_close(fast(x), model(x))
    assert len(reports) == 1


@torch.no_grad()
def test_two_unbacked_sizes():
    def model(x):
        mixed = (x @ x.mT).softmax(-1) @ x
        return F.layer_norm(mixed.transpose(0, 1), [4]).reshape(-1, 4).cumsum(0), x.mean(1)

    reports = []
    fast = torch.compile(model, backend="graphopt", options={"on_report": reports.append})
    for sizes in SIZES:
        x = torch.randn(*sizes, 4)
        mark_unbacked(x, 0)
        mark_unbacked(x, 1)
        assert_close(fast(x), model(x))
    assert len(reports) == 1


@pytest.mark.parametrize("name", ["squeeze of a dim", "rank alone", "contiguous", "reshape"])
def test_an_unbacked_size_at_which_eager_differs_is_refused(name):
    function = DIFFERENT_AT_ONE[name]
    fast = torch.compile(function, backend="graphopt", fullgraph=True)
    large, small = torch.randn(3, 4), torch.randn(1, 1)
    for x, dim in itertools.product((large, small), (0, 1)):
        mark_unbacked(x, dim)
    assert_close(fast(large), function(large))
    with pytest.raises(RuntimeError, match=r"x_size\d != 1"):
        fast(small)


@pytest.mark.parametrize("has_backward", [False, True])
@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (lambda x: x[..., 1:] * 2, (2, 3)),
        (lambda x: x[..., ::2].tanh().flatten(1), (1, 3)),
        (lambda x: F.conv1d(x, torch.ones(2, 2, 3), stride=4, padding=1).relu(), (2, 3, 4, 9)),
    ],
)
def test_a_size_that_follows_from_another_may_be_one(compiled, function, lengths, has_backward):
    def example(length):
        return torch.randn(3, 2, length, requires_grad=has_backward)

    loaded = graphopt.load(compiled(function, example(12), dynamic=({2: "n"},)))
    for x in map(example, lengths):
        results = [f(x) for f in (loaded, function)]
        torch.testing.assert_close(*results)
        if has_backward:
            torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))


@pytest.mark.parametrize(
    "function", [lambda x: x[1:].squeeze(0) + 1, lambda x: x + 1 if x[1:].size(0) > 1 else x - 1]
)
def test_a_size_that_follows_from_another_is_guarded_where_one_differs(compiled, function):
    loaded = graphopt.load(compiled(function, torch.ones(5, 3), dynamic=({0: "n"},)))
    with pytest.raises(RuntimeError, match="n = 2"):
        loaded(torch.ones(2, 3))

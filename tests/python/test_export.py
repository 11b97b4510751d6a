import base64
import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphopt
import workloads
from agreement import leaf


@torch.library.custom_op("export_test::scale_", mutates_args=["x"])
def scale_(x: torch.Tensor, factor: float) -> None:
    x.mul_(factor)


def ops(graph):
    return [node["op"] for node in graph["nodes"]]


def node_of(graph, op):
    (node,) = (node for node in graph["nodes"] if node["op"] == op)
    return node


def inputs_of(document):
    return {entry["label"]: entry for entry in document["forward"]["inputs"]}


def test_a_pair_is_linked_by_saved_values_tangents_and_gradients(exported):
    document = exported(lambda x, n: (n + 1, (x * n).sin()), (leaf(3), torch.arange(3)))
    forward, backward = document["forward"], document["backward"]
    assert ops(forward) == ["aten.add.Tensor", "aten.mul.Tensor", "aten.sin.default"]
    assert forward["saved"] == [entry["name"] for entry in backward["saved"]] == ["n", "mul"]
    assert [tangent["output"] for tangent in backward["tangents"]] == [1]
    assert [gradient["input"] for gradient in backward["gradients"]] == ["x"]


def test_there_is_no_backward_without_a_gradient(exported):
    assert "backward" not in exported(torch.sin, torch.randn(3))
    with torch.no_grad():
        assert "backward" not in exported(nn.Linear(3, 2), torch.randn(3))


def test_ops_stay_whole(exported):
    model = nn.Sequential(nn.LayerNorm(4), nn.GELU(), nn.Softmax(-1))
    backward = exported(model, torch.randn(2, 4))["backward"]
    whole = {"native_layer_norm_backward", "gelu_backward", "_softmax_backward_data"}
    assert {f"aten.{name}.default" for name in whole} <= set(ops(backward))


def test_an_lstm_is_captured_as_plain_ops(exported):
    forward = exported(nn.LSTM(2, 3), torch.randn(4, 2, 2))["forward"]
    assert ops(forward).count("aten.tanh.default") == 2 * 4


def test_a_model_that_dynamo_breaks_gives_one_pair(exported):
    model, args = workloads.gpt2()
    document = exported(model, args)
    assert len(document["backward"]["gradients"]) == len(list(model.parameters()))
    assert "model.lm_head.weight" not in inputs_of(document)  # it is tied to the embedding


def test_the_model_and_the_generator_are_untouched(exported):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)
            self.log = []

        def forward(self, x):
            self.last = F.dropout(self.norm(x))
            self.log.append(self.last)
            return self.last

    model, x = Stateful(), torch.randn(3, 4)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    document = exported(model, x)
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), generator)
    assert (model.log, hasattr(model, "last")) == ([], False)
    mutated = {mutation["input"] for mutation in document["forward"]["mutations"]}
    assert mutated == {"norm_running_mean", "norm_running_var", "norm_num_batches_tracked"}
    assert "aten.copy_.default" not in ops(document["forward"])


def test_each_call_of_a_module_is_recorded_in_both_graphs(exported):
    activation = nn.Tanh()
    document = exported(nn.Sequential(activation, nn.Sequential(activation)), leaf(2))
    modules = document["modules"]
    forward = [n for n in document["forward"]["nodes"] if n["op"] == "aten.tanh.default"]
    backward = [n for n in document["backward"]["nodes"] if "tanh" in n["op"]][::-1]
    assert [modules[node["module"]]["class"] for node in forward] == [
        "torch.nn.modules.activation.Tanh"
    ] * 2
    assert [modules[modules[node["module"]]["parent"]]["path"] for node in forward] == ["", "1"]
    assert [(n["module"], n["seq"]) for n in backward] == [(n["module"], n["seq"]) for n in forward]


def test_nodes_have_source_lines(exported):
    def function(x):
        y = x.sin()
        return F.gelu(y)

    document = exported(function, leaf(2))
    line = function.__code__.co_firstlineno
    sources = [node["source"] for node in document["forward"]["nodes"]]
    assert sources == [f"test_export.py:{line + 1}", f"test_export.py:{line + 2}"]
    assert node_of(document["backward"], "aten.cos.default")["source"] == sources[0]


def test_arguments_of_every_kind(exported):
    def function(x):
        y = F.gelu(x, approximate="tanh").masked_fill(x > 0, -torch.inf).to(torch.float64)
        return y.t().contiguous() * 2j, torch.ones(2)

    forward = exported(function, torch.randn(2, 3))["forward"]
    assert node_of(forward, "aten.gelu.default")["kwargs"] == {"approximate": {"string": "tanh"}}
    assert node_of(forward, "aten.masked_fill.Scalar")["args"][2] == {"float": "-inf"}
    assert node_of(forward, "aten._to_copy.default")["kwargs"] == {"dtype": {"dtype": "float64"}}
    assert node_of(forward, "aten.clone.default")["kwargs"] == {
        "memory_format": {"memory_format": "contiguous_format"}
    }
    assert node_of(forward, "aten.mul.Tensor")["args"][1] == {"complex": [0.0, 2.0]}
    assert node_of(forward, "aten.ones.default")["kwargs"]["device"] == {"device": "cpu"}


def test_constants_carry_their_bytes(exported):
    table = torch.arange(3, dtype=torch.uint8)
    (constant,) = exported(lambda x: x * table, leaf(3))["constants"]
    assert base64.b64decode(constant["data"]) == bytes([0, 1, 2])


def test_a_mutating_custom_op_has_its_schema(exported):
    document = exported(lambda x: scale_(x, 2.0), torch.randn(3))
    assert ops(document["forward"]) == ["higher_order.auto_functionalized_v2"]
    assert "Tensor(a0!) x" in document["schemas"]["export_test.scale_.default"]
    assert [mutation["input"] for mutation in document["forward"]["mutations"]] == ["x"]


def test_aliases_are_recorded_and_stay_differentiable(exported):
    x = leaf(2, 3)
    document = exported(lambda a, b: (a.t(), a + b, b), (x, x))
    assert inputs_of(document)["b"]["aliases"] == "a"
    assert [output.get("aliases") for output in document["forward"]["outputs"]] == ["a", None, "b"]
    assert [tangent["output"] for tangent in document["backward"]["tangents"]] == [0, 1, 2]


def test_autocast_is_captured(exported):
    with torch.autocast("cpu"):
        document = exported(nn.Linear(4, 4), torch.randn(2, 4))
    product = node_of(document["forward"], "aten.addmm.default")
    assert product["results"][0]["type"]["dtype"] == "bfloat16"


def test_checkpointing_recomputes_nothing(exported):
    def region(x):
        return F.dropout(x.sin()).cos()

    def function(x):
        return checkpoint(region, x, use_reentrant=False)

    document, plain = exported(function, leaf(8)), exported(region, leaf(8))
    for phase in ("forward", "backward"):
        assert ops(document[phase]) == ops(plain[phase])


def test_equal_example_sizes_are_not_tied(exported):
    document = exported(nn.Linear(4, 4), torch.randn(4, 4, 1, 4), dynamic=True)
    assert inputs_of(document)["input"]["type"]["sizes"] == ["s0", "s1", 1, 4]
    assert inputs_of(document)["weight"]["type"]["sizes"] == [4, 4]


def test_named_dims(exported):
    args = (torch.randn(3, 5).t(), {"mask": torch.randn(5), "other": torch.randn(5)})
    dims = ({0: "batch", -1: "length"}, {"mask": {0: "batch"}})
    inputs = inputs_of(exported(lambda x, more: x.sum(1) * more["mask"], args, dynamic=dims))
    assert inputs["x"]["type"]["sizes"] == ["batch", "length"]
    assert inputs["x"]["type"]["strides"] == [1, "batch"]
    assert inputs["more.mask"]["type"]["sizes"] == ["batch"]
    assert inputs["more.other"]["type"]["sizes"] == [5]


def test_ranges_and_guards(exported):
    def function(x):
        return x / x.shape[0] ** 0.5 if x.shape[0] < 100 and x.shape[0] % 3 == 1 else x

    document = exported(function, torch.randn(7), dynamic={"x": {0: "n"}})
    assert document["symbols"] == [{"name": "n", "min": 1, "max": 99, "example": 7}]
    assert document["guards"] == ["n%3 == 1"]
    assert node_of(document["forward"], "aten.div.Tensor")["args"][1] == {"float": "float(n)**0.5"}


def test_a_convolution_does_not_limit_the_batch(exported):
    document = exported(nn.Conv2d(3, 4, 1), torch.randn(2, 3, 5, 5), dynamic=[{0: "batch"}])
    assert document["symbols"] == [{"name": "batch", "min": 1, "example": 2}]
    assert "guards" not in document


@pytest.mark.parametrize(
    ("dynamic", "error", "message"),
    [
        ([{1: "width"}], graphopt.UnsupportedError, "'width' cannot be dynamic.* at 4"),
        ([{2: "depth"}], ValueError, "dim 2 of input, which has 2 dims"),
        ([{0: "n", 1: "n"}], ValueError, "'n' is 4 in input, but was 3"),
        ([{0: "a b"}], ValueError, "identifier"),
        ([{0: "max"}], ValueError, "cannot name a dim"),
        ([None, None], ValueError, "more entries"),
        ({"x": True}, ValueError, "the arguments are"),
    ],
)
def test_bad_dynamic_requests(exported, dynamic, error, message):
    with pytest.raises(error, match=message):
        exported(nn.Linear(4, 2), torch.randn(3, 4), dynamic=dynamic)


def test_keep(exported):
    assert exported(F.gelu, leaf(2), keep=["aten.gelu"])["keep"] == ["aten.gelu"]
    with pytest.raises(ValueError, match="no such op"):
        exported(F.gelu, leaf(2), keep=["aten.gleu"])
    with pytest.raises(graphopt.UnsupportedError, match="PyTorch decomposes it"):
        exported(F.gelu, leaf(2), keep=["aten.flatten"])


@pytest.mark.parametrize(("mode", "op"), [("nearest", "nearest2d"), ("bilinear", "bilinear2d")])
def test_kept_upsampling_stays_whole_for_that_export_only(exported, mode, op):
    model, x, name = nn.Upsample(scale_factor=2, mode=mode), leaf(2, 3, 4, 5), f"aten.upsample_{op}"
    document = exported(model, x, dynamic=True, keep=[name])
    assert ops(document["forward"]) == [f"{name}.default"]
    assert ops(document["backward"]) == [f"{name}_backward.default"]
    assert document["forward"]["nodes"][0]["args"][1] == [{"int": "2*s2"}, {"int": "2*s3"}]
    assert "aten._unsafe_index.Tensor" in ops(exported(model, x)["forward"])


@pytest.mark.parametrize(
    "update", [lambda m: m.total.add_(1), lambda m: setattr(m, "total", m.total + 1)]
)
def test_state_outside_buffers_is_refused_and_unchanged(exported, update):
    class Counting(nn.Module):
        def forward(self, x):
            update(self)
            return x * self.total

    model = Counting()
    model.total = torch.zeros(2)
    with pytest.raises(graphopt.UnsupportedError, match="register_buffer"):
        exported(model, leaf(2))
    assert model.total.tolist() == [0, 0]


CLOSED_OVER = leaf(3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "depends on the values"),
        (lambda x: x * x.sum().item(), "depends on the values"),
        (lambda x: x.unsqueeze_(0), "shape in place"),
        (lambda x: setattr(x, "data", x + 1), "assigns to a tensor's .data"),
        (lambda x: x * CLOSED_OVER, "neither an argument nor a parameter"),
        (lambda x: (x, object()), "result.1 has the type object"),
    ],
)
def test_what_cannot_be_expressed_leaves_the_file_alone(tmp_path, function, message):
    path = tmp_path / "in.json"
    path.write_text("earlier")
    with pytest.raises(graphopt.UnsupportedError, match=message):
        graphopt.export(function, torch.randn(3), path)
    assert path.read_text() == "earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_writing_to_aliased_arguments_is_refused(exported):
    x = torch.randn(4)
    with pytest.raises(graphopt.UnsupportedError, match="a and b share memory"):
        exported(lambda a, b: a.add_(1) * b, (x, x))


def test_the_same_model_gives_the_same_bytes_with_a_node_a_line(tmp_path):
    script = """
import sys, torch, graphopt
model = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
graphopt.export(model, torch.randn(3, 5, 8), sys.argv[1], dynamic=True)
"""
    paths = [tmp_path / "1", tmp_path / "2"]
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script, path], env={**os.environ, "PYTHONHASHSEED": path.name}
        )
        for path in paths
    ]
    assert [process.wait() for process in processes] == [0, 0]
    text = paths[0].read_text()
    assert text == paths[1].read_text()
    assert {line.count('"op": ') for line in text.splitlines()} == {0, 1}


def test_a_module_that_is_used_twice_keeps_its_own_parameters(exported):
    layer = nn.Linear(2, 2)
    weight = layer.weight
    assert len(exported(nn.Sequential(layer, layer), torch.randn(2))["backward"]["gradients"]) == 2
    assert layer.weight is weight


@pytest.mark.parametrize(
    ("dynamic", "names"),
    [(({0: "batch"}, {0: "other"}), "batch.*other"), (True, r"x\.size\(0\).*y\.size\(0\)")],
)
def test_pytorchs_errors_use_the_names_of_the_dims(exported, dynamic, names):
    with pytest.raises(RuntimeError, match=names):
        exported(lambda x, y: x + y, (leaf(3), leaf(4)), dynamic=dynamic)


def test_pytorchs_own_dims_may_name_sizes(exported):
    dim = torch.export.Dim
    dynamic = ({0: dim("batch"), 1: dim.AUTO, 2: dim.STATIC, 3: None},)
    sizes = exported(torch.sin, (leaf(2, 3, 4, 5),), dynamic=dynamic)["forward"]["inputs"][0][
        "type"
    ]["sizes"]
    assert (sizes[0], type(sizes[1]), sizes[2:]) == ("batch", str, [4, 5])

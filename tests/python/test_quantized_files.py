"""torchao's models go through export and through .pt2 as they are."""

import copy
import io
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim

import graphopt
from cli import refusal
from graphopt._capture.document import capture


def quantized(name, dtype=torch.float32):
    from torchao import quantization as q

    group = q.PerGroup(32)
    config = {
        "int8": q.Int8WeightOnlyConfig,
        "int8 in groups": lambda: q.Int8WeightOnlyConfig(granularity=group),
        "int4": lambda: q.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=group),
        "dynamic": q.Int8DynamicActivationInt8WeightConfig,
        "dynamic, asymmetric": lambda: q.Int8DynamicActivationInt8WeightConfig(
            act_mapping_type=q.MappingType.ASYMMETRIC
        ),
        "dynamic, int4": lambda: q.Int8DynamicActivationIntxWeightConfig(
            weight_dtype=torch.int4, weight_granularity=group
        ),
    }[name]()
    model = nn.Sequential(nn.Linear(96, 64), nn.ReLU()).to(dtype)
    q.quantize_(model, config)
    return model


ROUTINES = {
    "int8": "quantized_matmul",
    "int8 in groups": "quantized_matmul",
    "int4": "quantized_matmul",
    "dynamic": "matmul",
    "dynamic, asymmetric": "matmul",
    "dynamic, int4": "quantized_matmul",
}


def write(route, model, x, folder):
    path = folder / f"model.{route}"
    if route == "json":
        graphopt.export(model, x, path, [{0: "batch"}])
    else:
        program = torch.export.export(model, (x,), dynamic_shapes=({0: Dim.DYNAMIC},))
        torch.export.save(program, path)
    return path


@torch.no_grad()
@pytest.mark.parametrize("route", ["json", "pt2"])
@pytest.mark.parametrize("name", ROUTINES)
def test_a_quantized_model_needs_no_preparation(name, route, tmp_path):
    model = quantized(name)
    path = write(route, model, torch.randn(2, 3, 96), tmp_path)
    report = graphopt.compile(path, tmp_path / "out.so", flags=["--no-fallback"])
    assert [*report["routines"]] == [ROUTINES[name]]
    for owner in (model, None) if route == "pt2" else (model,):
        fast = graphopt.load(tmp_path / "out.so", owner)
        for x in (torch.randn(1, 3, 96), torch.randn(5, 3, 96)):
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("route", ["json", "pt2"])
@pytest.mark.parametrize("name", ["int4", "dynamic"])
def test_in_bfloat16(name, route, tmp_path):
    model, x = quantized(name, torch.bfloat16), torch.randn(2, 3, 96).bfloat16()
    graphopt.compile(write(route, model, x, tmp_path), tmp_path / "out.so")
    found = graphopt.load(tmp_path / "out.so", model)(x)
    torch.testing.assert_close(found, model(x), rtol=2e-2, atol=2e-2)


def test_the_state_is_the_inner_tensors():
    model = quantized("int4")
    state = capture(model, torch.randn(2, 96), {}, False, ()).state
    assert [*state] == ["0.weight.qdata", "0.weight.scale", "0.weight.zero_point", "0.bias"]
    assert state["0.weight.qdata"] is model[0].weight.qdata


def test_gradients_pass_through_a_quantized_weight(compiled):
    model, x = quantized("int8"), torch.randn(2, 96, requires_grad=True)
    found, expected = (
        torch.autograd.grad(function(x).square().sum(), (x, model[0].bias))
        for function in (graphopt.load(compiled(model, x), model), model)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_library_follows_the_weight_but_not_another_scheme(compiled):
    model, x = quantized("int8"), torch.randn(2, 96)
    fast = graphopt.load(compiled(model, x), model)
    fast(x)
    model[0].weight = quantized("int8")[0].weight
    torch.testing.assert_close(fast(x), model(x))
    model[0].weight.scale = model[0].weight.scale * 2
    torch.testing.assert_close(copy.copy(fast)(x), model(x))
    model[0].weight = quantized("dynamic")[0].weight  # Its inner tensors have the same names.
    with pytest.raises(graphopt.Error, match="'weight' of '0' was a Int8Tensor"):
        fast(x)


def edited(archive, suffix, edit):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(suffix) else old.read(name))
    return result.getvalue()


@pytest.mark.parametrize(
    ("record", "edit", "status", "message"),
    [
        ("data.pkl", lambda data: data[:200], 2, "pickle is malformed"),
        ("data.pkl", lambda data: data.replace(b"qdata", b"other"), 3, "no attribute 'qdata'"),
        ("data.pkl", lambda data: data.replace(b"_tensor_v2", b"_tensor_v9"), 3, "not a plain"),
        ("data/0", lambda data: data[:-1], 2, "reaches outside"),
    ],
)
def test_a_damaged_weight_is_named(record, edit, status, message, tmp_path):
    path = write("pt2", quantized("int8"), torch.randn(2, 3, 96), tmp_path)
    path.write_bytes(edited(path.read_bytes(), "weight_0", lambda old: edited(old, record, edit)))
    text = refusal(status, path, "-o", "-")
    assert message in text
    assert "'0.weight.qdata'" in text

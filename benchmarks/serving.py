"""Times inference on full-width models, beside ONNX Runtime and OpenVINO.

Each model is exported once. graphopt compiles that .pt2 file, and the peers its ONNX form.
"""

import copy
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import full_width
import graphopt
import inference
import measure
from measure import Figures, Settings, Step

SYSTEMS = ("ONNX Runtime", "OpenVINO", "graphopt")
CASES = (
    *("smollm2/1", "minilm/1", "minilm/16", "whisper/1", "resnet50/1", "resnet50/8"),
    *("mobilenetv2/1", "mobilenetv2/8", "convnext/1", "convnext/8"),
)
INT8_CASES = ("minilm/1", "minilm/16")

Run = Callable[[Tensor], Tensor]


def build(case: str) -> tuple[nn.Module, Tensor]:
    name, batch = case.split("/")
    torch.manual_seed(0)
    return inference.for_inference(full_width.BY_BATCH[name](int(batch)))


def library_of(program: torch.export.ExportedProgram, folder: Path) -> Callable[..., Tensor]:
    archive, library = folder / "model.pt2", folder / "model.so"
    torch.export.save(program, archive)
    graphopt.compile(archive, library, flags=["--no-fallback"])
    return graphopt.load(library)


def _onnx_of(program: torch.export.ExportedProgram, folder: Path) -> Path:
    torch.onnx.export(program, f=folder / "model.onnx", external_data=False, verbose=False)
    return folder / "model.onnx"


def _in_onnx_runtime(model: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda inputs: torch.from_numpy(session.run(None, {name: inputs.numpy()})[0])


def _openvino() -> Any:
    """Without its module for telemetry, it reports nothing to its makers."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def _in_openvino(model: Any) -> Run:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",  # By default it is bf16, where the CPU has that.
    }
    request = _openvino().Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: torch.from_numpy(
        request.infer([inputs.numpy()], share_inputs=True, share_outputs=True)[0]
    )


def _steps_of(runs: Mapping[str, Run], inputs: Tensor) -> dict[str, Step]:
    def step_of(run: Run) -> Step:
        return lambda: {"logits": [run(inputs)]}

    return {system: step_of(run) for system, run in runs.items()}


@torch.no_grad()
def own_step(case: str, is_int8: bool = False) -> Step:
    model, inputs = build(case)
    program = _int8_program(model, inputs) if is_int8 else torch.export.export(model, (inputs,))
    with tempfile.TemporaryDirectory() as folder:
        return _steps_of({"graphopt": library_of(program, Path(folder))}, inputs)["graphopt"]


@torch.no_grad()
def times(case: str, settings: Settings) -> Figures:
    model, inputs = build(case)
    program = torch.export.export(model, (inputs,))
    with tempfile.TemporaryDirectory() as folder:
        runs: dict[str, Run] = {"graphopt": library_of(program, Path(folder))}
        onnx = _onnx_of(program, Path(folder))
        runs |= {"ONNX Runtime": _in_onnx_runtime(onnx), "OpenVINO": _in_openvino(onnx)}
    steps, expected = _steps_of(runs, inputs), {"logits": [model(inputs)]}
    for system, step in steps.items():
        measure.check(system, step(), expected, {"logits": 1e-3})
    return measure.median_seconds(steps, settings.seconds, have_own_threads=True)


def _int8_program(model: nn.Module, inputs: Tensor) -> torch.export.ExportedProgram:
    """torchao's int8 weights, and activations that are quantized row by row on each call."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantized = copy.deepcopy(model)
    quantize_(quantized, Int8DynamicActivationInt8WeightConfig())
    return torch.export.export(quantized, (inputs,))


def _int8_in_onnx_runtime(model: Path) -> Run:
    from onnxruntime.quantization import quantize_dynamic

    quantized = model.with_name("int8.onnx")
    quantize_dynamic(model, quantized, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)
    return _in_onnx_runtime(quantized)


def _int8_in_openvino(model: Path, inputs: Tensor) -> Run:
    """Its activations have fixed scales, calibrated on other tokens."""
    read = _openvino().Core().read_model(model)
    import nncf

    samples = nncf.Dataset([torch.randint_like(inputs, 30000).numpy() for _ in range(8)])
    transformer = nncf.ModelType.TRANSFORMER
    return _in_openvino(nncf.quantize(read, samples, model_type=transformer, subset_size=8))


@torch.no_grad()
def int8_times(case: str, settings: Settings) -> Figures:
    """graphopt must be at least as close to f32 as the faster peer is."""
    model, inputs = build(case)
    with tempfile.TemporaryDirectory() as folder:
        onnx = _onnx_of(torch.export.export(model, (inputs,)), Path(folder))
        runs = {
            "ONNX Runtime": _int8_in_onnx_runtime(onnx),
            "OpenVINO": _int8_in_openvino(onnx, inputs),
            "graphopt": library_of(_int8_program(model, inputs), Path(folder)),
        }
    steps, expected = _steps_of(runs, inputs), {"logits": [model(inputs)]}
    errors = {
        s: measure.distance(step()["logits"], expected["logits"]) for s, step in steps.items()
    }
    print(f"<!-- errors: {', '.join(f'{s} {error:.2%}' for s, error in errors.items())} -->")
    figures = measure.median_seconds(steps, settings.seconds, have_own_threads=True)
    faster = min(SYSTEMS[:2], key=lambda system: figures.get(system, 0))
    measure.check("graphopt", steps["graphopt"](), expected, {"logits": errors[faster]})
    return figures

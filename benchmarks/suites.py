"""What each suite measures, and how its figures are compared."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import compilation
import custom_ops
import decoding
import full_width
import inference
import kernels
import many_cores
import memory
import serving
import shipping
import training
import whole_steps
from measure import Figures, Settings
from workloads import WORKLOADS

UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6, "MiB": 2**20, "GFLOP/s": 1e9}


def speed_up(figures: Figures) -> float:
    """Over the faster peer."""
    peers = [seconds for system, seconds in figures.items() if system != "graphopt"]
    return min(peers) / figures["graphopt"]


@dataclasses.dataclass(frozen=True)
class Suite:
    title: str
    measure: Callable[[str, Settings], Figures]
    cases: Sequence[str] = tuple(WORKLOADS)
    columns: Sequence[str] = training.SYSTEMS
    unit: str = "ms"
    ratio: Callable[[Figures], float] = speed_up
    ratio_name: str = "speed-up"
    ratio_format: str = "{:.2f}x"
    # Further columns, as percentages.
    shares: Mapping[str, Callable[[Figures], float]] = dataclasses.field(default_factory=dict)
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


SUITES = {
    "training": Suite("fp32 training step", training.times),
    "full-size": Suite(
        "Whole fp32 step at full width", training.whole_step_times, tuple(full_width.TRAINING)
    ),
    "full-size-bf16": Suite(
        "Whole bf16 autocast step at full width",
        training.whole_bf16_step_times,
        tuple(full_width.TRAINING),
    ),
    "serving": Suite("fp32 inference at full width", serving.times, serving.CASES, serving.SYSTEMS),
    "int8": Suite("int8 inference", serving.int8_times, serving.INT8_CASES, serving.SYSTEMS),
    "decoding": Suite(
        "One token of SmolLM2-135M",
        decoding.times,
        decoding.CASES,
        columns=("memory", "llama.cpp", "graphopt"),
        ratio=lambda figures: figures["llama.cpp"] / figures["graphopt"],
        shares={"of bandwidth": lambda figures: figures["memory"] / figures["graphopt"]},
    ),
    "opening": Suite(
        "From opening a library to its first answer",
        shipping.opening_times,
        cases=("smollm2",),
        columns=("reading the file", "first answer"),
        ratio=lambda figures: figures["first answer"] / figures["reading the file"],
        ratio_name="answer / reading",
    ),
    "resident": Suite(
        "Resident memory of a program that generates text",
        shipping.resident_bytes,
        cases=("smollm2",),
        columns=("weights and cache", "resident"),
        unit="MiB",
        ratio=lambda figures: figures["resident"] / figures["weights and cache"],
        ratio_name="resident / weights and cache",
    ),
    "shapes": Suite(
        "A sentence encoder's call after one of another shape",
        shipping.shape_times,
        tuple(shipping.SHAPES),
        columns=("kept", "changed"),
        ratio=lambda figures: figures["changed"] / figures["kept"],
        ratio_name="changed / kept",
    ),
    "many-cores": Suite(
        f"A step of 4,096 tokens, modelled for {many_cores.THREADS} threads",
        many_cores.times,
        tuple(many_cores.CASES),
        columns=("perfect division", "modelled"),
        ratio=lambda figures: figures["perfect division"] / figures["modelled"],
        ratio_name="efficiency",
        ratio_format="{:.0%}",
    ),
    "avx2": Suite(
        "fp32 training step, all held to AVX2",
        training.avx2_times,
        environment=training.AVX2_ENVIRONMENT,
    ),
    "bf16": Suite("bf16 autocast training step", training.bf16_times),
    "peak": Suite(
        "Share of the FMA peak",
        training.share_of_peak,
        cases=full_width.TRANSFORMERS,
        columns=("peak", "graphopt"),
        unit="GFLOP/s",
        ratio=lambda figures: figures["graphopt"] / figures["peak"],
        ratio_name="share",
        ratio_format="{:.0%}",
    ),
    "symbolic": Suite(
        "graphopt's training step with symbolic sizes",
        training.symbolic_times,
        columns=("static", "symbolic"),
        ratio=lambda figures: figures["symbolic"] / figures["static"],
        ratio_name="symbolic / static",
    ),
    "derived": Suite(
        "graphopt's training step from a .pt2 file with --train",
        training.derived_times,
        cases=("bert", "resnet18"),
        columns=("exported pair", ".pt2"),
        ratio=lambda figures: figures[".pt2"] / figures["exported pair"],
        ratio_name=".pt2 / pair",
    ),
    "inference": Suite("Inference with fixed weights", inference.times),
    "kernels": Suite(
        "Layers without products",
        kernels.times,
        kernels.CASES,
        columns=("Inductor", "graphopt"),
        environment=kernels.ENVIRONMENT,
    ),
    "dispatched": Suite(
        "A call of a dispatched op",
        custom_ops.dispatched_times,
        custom_ops.DISPATCHED_CASES,
        columns=("eager", "graphopt"),
        unit="us",
        ratio=lambda figures: figures["graphopt"] / figures["eager"],
        ratio_name="graphopt / eager",
    ),
    "native": Suite(
        "A call of a native kernel",
        custom_ops.native_times,
        cases=("2^6",),
        columns=("a loop in C", "graphopt"),
        unit="us",
        ratio=lambda figures: (figures["graphopt"] - figures["a loop in C"]) * 1e6,
        ratio_name="added us",
        ratio_format="{:.2f}",
    ),
    "c-kernels": Suite(
        "A training step with the kernels of examples/native_kernels",
        custom_ops.llama_times,
        cases=("llama",),
        columns=("generated", "C kernels"),
        ratio=lambda figures: figures["C kernels"] / figures["generated"],
        ratio_name="C kernels / generated",
    ),
    "memory": Suite(
        "Peak memory of a training step",
        memory.peak_bytes,
        unit="MiB",
        ratio=lambda figures: figures["graphopt"] / figures["Inductor"],
        ratio_name="graphopt / Inductor",
        environment=memory.ENVIRONMENT,
    ),
    "logits": Suite(
        "Peak memory of a language model's step, logits returned",
        memory.peak_bytes_with_logits,
        cases=("smollm2", "distilgpt2"),
        unit="MiB",
        ratio=lambda figures: figures["graphopt"] / figures["Inductor"],
        ratio_name="graphopt / Inductor",
        environment=memory.ENVIRONMENT,
    ),
    "step-memory": Suite(
        "Peak memory of an exported step, with its weights and AdamW's state",
        whole_steps.peak_bytes,
        cases=tuple(whole_steps.CASES),
        unit="MiB",
        ratio=lambda figures: figures["graphopt"] / figures["Inductor"],
        ratio_name="graphopt / Inductor",
        environment=memory.ENVIRONMENT,
    ),
    "step-time": Suite("An exported step with AdamW", whole_steps.times, tuple(whole_steps.CASES)),
    "compile": Suite(
        "Cold first step, and the cold command line",
        compilation.times,
        columns=("aot_eager", "Inductor", "graphopt", "command"),
        unit="s",
        ratio=lambda figures: (figures["Inductor"] - figures["aot_eager"]) / figures["command"],
        ratio_format="{:.1f}x",
    ),
    "depth": Suite(
        "The cold command line, by depth",
        compilation.times_by_depth,
        cases=("llama",),
        columns=("4 layers", "40 layers"),
        unit="s",
        ratio=lambda figures: figures["40 layers"] / figures["4 layers"],
        ratio_name="40 / 4",
    ),
}

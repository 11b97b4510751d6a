"""Times training steps: forward and backward, and at full width the optimizer too."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config as inductor_config
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import full_width
import graphopt
import measure
import roofline
from measure import Figures, Settings, Step
from workloads import WORKLOADS, Workload

SYSTEMS = ("eager", "Inductor", "graphopt")

AVX2_ARCH = "x86-64-v3"
# Each is read once, so these need a new process.
AVX2_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": AVX2_ARCH,
    "GRAPHOPT_MAX_ISA": "avx2",
}


def build(name: str) -> Workload:
    torch.manual_seed(0)
    torch.compiler.reset()
    return (WORKLOADS | full_width.TRAINING)[name]()


def make_step(workload: Workload, system: str, bf16: bool = False, **options: Any) -> Step:
    model, args = workload
    run = measure.compiled(model, system, **options)
    if bf16:
        run = torch.autocast("cpu", torch.bfloat16)(run)
    return step_of(run, args, [*model.parameters()])


def step_of(run: Any, args: Sequence[Tensor], parameters: Sequence[Tensor]) -> Step:
    def step() -> measure.Answer:
        loss = run(*args)
        loss.backward()
        gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        return {"losses": [loss], "gradients": gradients}

    return step


def mean_loss(step: Step, draws: int = 16) -> measure.Answer:
    return {"losses": [torch.stack([step()["losses"][0].detach() for _ in range(draws)]).mean()]}


def check(workload: Workload, steps: Mapping[str, Step], bf16: bool = False) -> None:
    """Dropout and bf16 move eager's own answer, so the tolerances grow by how far they do."""
    eager = make_step(workload, "eager")
    expected, again = eager(), make_step(workload, "eager", bf16)()
    # Rounding puts a few of a ReLU's inputs on the wrong side of 0, which moves the gradients.
    least = {"losses": 2e-2 if bf16 else 2e-3, "gradients": 3e-2}
    tolerances = {
        group: least[group] + 2 * measure.distance(again[group], expected[group]) for group in least
    }
    for system, step in steps.items():
        if system == "eager":
            continue
        found, wanted = step(), expected
        # A loss is one number, so dropout may put a single one far off. A fault moves the mean too.
        if measure.distance(found["losses"], wanted["losses"]) > tolerances["losses"]:
            found, wanted = {**found, **mean_loss(step)}, {**wanted, **mean_loss(eager)}
        measure.check(system, found, wanted, tolerances)


def times(name: str, settings: Settings, bf16: bool = False, **options: Any) -> Figures:
    workload = build(name)
    steps = {s: make_step(workload, s, bf16, **options) for s in settings.among(*SYSTEMS)}
    check(workload, steps, bf16)
    return measure.median_seconds(steps, settings.seconds)


def whole_step_times(name: str, settings: Settings, bf16: bool = False) -> Figures:
    """All systems update the same weights, with PyTorch's fused AdamW."""
    workload = build(name)
    steps = {s: make_step(workload, s, bf16) for s in settings.among(*SYSTEMS)}
    check(workload, steps, bf16)
    parameters = [*workload[0].parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=1e-7, fused=True)

    def whole(step: Step) -> Step:
        def run() -> measure.Answer:
            answer = step()
            for parameter, gradient in zip(parameters, answer["gradients"], strict=True):
                parameter.grad = gradient
            optimizer.step()
            optimizer.zero_grad()
            return answer

        return run

    return measure.median_seconds({s: whole(step) for s, step in steps.items()}, settings.seconds)


def whole_bf16_step_times(name: str, settings: Settings) -> Figures:
    return whole_step_times(name, settings, bf16=True)


def bf16_times(name: str, settings: Settings) -> Figures:
    return times(name, settings, bf16=True)


def avx2_times(name: str, settings: Settings) -> Figures:
    in_effect = [
        torch.backends.cpu.get_cpu_capability(),
        torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    ]
    expected = ["AVX2", False]
    if "Inductor" not in settings.skipped:
        in_effect += [str(pick_vec_isa()), inductor_config.cpp.march]
        expected += ["avx2", AVX2_ARCH]
    if in_effect != expected:
        raise SystemExit(f"error: PyTorch is not held to AVX2: {in_effect} is not {expected}")
    return times(name, settings, arch=AVX2_ARCH)


def symbolic_times(name: str, settings: Settings) -> Figures:
    workload = build(name)
    steps = {
        "static": make_step(workload, "graphopt"),
        "symbolic": make_step(workload, "graphopt", dynamic=True),
    }
    check(workload, steps)
    return measure.median_seconds(steps, settings.seconds)


def derived_times(name: str, settings: Settings) -> Figures:
    """Both libraries come from the command line, and hold no Python."""
    workload = model, args = build(name)
    names = [*dict(model.named_parameters())]
    with tempfile.TemporaryDirectory() as folder:
        pair, archive, library = (Path(folder, x) for x in ("pair.json", "model.pt2", "out.so"))
        graphopt.export(model, args, pair)
        graphopt.compile(pair, library, flags=["--no-fallback"])
        exported = graphopt.load(library, model)
        torch.export.save(torch.export.export(model, args), archive)
        graphopt.compile(archive, library, train=True, flags=["--no-fallback"])
        derived = graphopt.load(library)
    # Tied parameters may be stored under either name.
    first_names = {x: name for name, x in model.named_parameters()}
    every = dict(model.named_parameters(remove_duplicate=False))
    stored = {first_names[every[name]]: x for name, x in derived.weights.items() if name in every}
    steps = {
        "exported pair": step_of(exported, args, [*model.parameters()]),
        ".pt2": step_of(derived, args, [stored[name] for name in names]),
    }
    check(workload, steps)
    return measure.median_seconds(steps, settings.seconds)


def share_of_peak(name: str, settings: Settings) -> Figures:
    """PyTorch counts the FLOPs, so that nothing which graphopt recomputes adds to them."""
    workload = build(name)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        make_step(workload, "eager")()
    steps = {"graphopt": make_step(workload, "graphopt")}
    check(workload, steps)
    if not (found := measure.median_seconds(steps, settings.seconds)):
        return {}
    achieved = counter.get_total_flops() / found["graphopt"]
    return {"peak": roofline.measure_peaks().flops, "graphopt": achieved}

"""Times a training step of each workload in this folder on a GPU, beside eager and Inductor."""

import argparse
import functools
import re
import statistics
import sys
from pathlib import Path

import torch
from torch.export.passes import move_to_device_pass

import machines
import measure
from graphopt._runtime.callable import Loaded
from graphopt._runtime.library import LibraryFile, open_library

FOLDER = Path(__file__).resolve().parent
# A step is queued faster than it runs, so several are timed together.
STEPS_PER_SAMPLE = 10


def load(file, device):
    """The model as torch.export recorded it, so that its own Python is not needed."""
    program = torch.export.load(file)
    addresses = {name: tensor.data_ptr() for name, tensor in program.state_dict.items()}
    model, tied = move_to_device_pass(program, device).module(), {}
    # Loading makes two parameters of one that is tied.
    for name, parameter in [*model.named_parameters()]:
        path, _, key = name.rpartition(".")
        setattr(model.get_submodule(path), key, tied.setdefault(addresses[name], parameter))
    return model, [x.to(device) for x in program.example_inputs[0]]


def steps_for(file, machine, systems):
    model, arguments = load(file, machine.device)
    path = file.with_suffix(".so")
    library = open_library(path.read_bytes(), str(path))
    state = dict(model.named_parameters(remove_duplicate=False))
    state |= model.named_buffers(remove_duplicate=False)
    inputs = [state[port.name] for port in library.inputs if port.is_state]
    parameters = [inputs[port.of] for port in library.gradients]
    one = torch.ones((), device=machine.device)

    def step(run):
        loss = run(*arguments)
        return {"losses": [loss.detach()], "gradients": torch.autograd.grad(loss, parameters, one)}

    runs = {
        "eager": lambda: model,
        "Inductor": lambda: torch.compile(model, dynamic=False),
        "graphopt": lambda: functools.partial(
            Loaded(LibraryFile(library, str(path)), None), *inputs
        ),
    }
    return {system: functools.partial(step, runs[system]()) for system in systems}


def check(steps):
    """Dropout and TF32 move eager's own answer, so the tolerances grow by how far it moves."""
    expected, again = steps["eager"](), steps["eager"]()
    least = {"losses": 1e-2, "gradients": 0.1}
    limits = {key: least[key] + 2 * measure.distance(again[key], expected[key]) for key in least}
    for system, step in steps.items():
        measure.check(system, step(), expected, limits)


def seconds_per_step(steps, machine, seconds):
    def sample(step):
        for _ in range(STEPS_PER_SAMPLE):
            step()
        machine.wait()

    samples = {system: functools.partial(sample, step) for system, step in steps.items()}
    found = measure.median_seconds(samples, seconds)
    return {system: total / STEPS_PER_SAMPLE for system, total in found.items()}


def report(machine, files, systems, seconds):
    print(f"{machine}, PyTorch {torch.__version__}, fp32; milliseconds for a training step\n")
    print("| workload | launched |", " | ".join(systems), "| speed-up |")
    print("| --- " * (len(systems) + 3) + "|")
    ratios = {"one by one": [], "as a CUDA graph": []}
    for file in files:
        torch.compiler.reset()
        steps = steps_for(file, machine, systems)
        check(steps)
        for way, found in ratios.items():
            launches = steps  # `steps` must stay bound: it owns the tensors that replays read.
            if way == "as a CUDA graph":
                launches = {system: machine.capture(step)[1] for system, step in steps.items()}
            times = seconds_per_step(launches, machine, seconds)
            found.append(min(t for s, t in times.items() if s != "graphopt") / times["graphopt"])
            cells = " | ".join(f"{time * 1e3:.2f}" for time in times.values())
            print(
                f"| {file.stem.partition('-')[2]} | {way} | {cells} | {found[-1]:.2f}x |",
                flush=True,
            )
    for way, found in ratios.items():
        print(f"\nLaunched {way}, the geometric mean is {statistics.geometric_mean(found):.2f}x.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--seconds", type=float, default=1, help="of timing, for each system")
    options = parser.parse_args()
    machine = machines.gpu_or_exit()
    files = [f for f in sorted(FOLDER.glob("cases/*.pt2")) if re.search(options.pattern, f.stem)]
    if not files:
        sys.exit("error: there is nothing to time here; ./dev cuda FOLDER builds the libraries")
    report(machine, files, ("eager", "Inductor", "graphopt"), options.seconds)


if __name__ == "__main__":
    main()

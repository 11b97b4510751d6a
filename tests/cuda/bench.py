"""Times a training step of full-width models on a GPU, beside eager and Inductor.

Each model and precision has a process. All compile at once, and then take turns to be timed.
"""

import argparse
import collections
import multiprocessing
import os
import re
import statistics
import sys
import time
import traceback
import warnings

import torch
import transformers as hf

import measure
import workloads
from models import PRECISIONS, autocast

LAYERS = 4
# A step is queued faster than it runs, so several are timed together.
STEPS_PER_SAMPLE = 5


def on_tokens(model, batch, length):
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return workloads.Loss(model), (tokens, tokens.clone())


def gpt2():
    return on_tokens(hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=LAYERS, use_cache=False)), 4, 1024)


def llama():
    config = hf.LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=1024,
        intermediate_size=2816,
        num_attention_heads=16,
        use_cache=False,
    )
    return on_tokens(hf.LlamaForCausalLM(config), 4, 1024)


def bert():
    return on_tokens(hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=LAYERS)), 16, 512)


def vit():
    config = hf.ViTConfig(num_hidden_layers=LAYERS, num_labels=1000)
    return workloads.on_images(hf.ViTForImageClassification(config), 64, 224)


def resnet18():
    return workloads.on_images(workloads.resnet18()[0].model, 128, 224)


def small_gpt2():
    """The CPU's workload, whose launches take a GPU longer than its kernels."""
    return workloads.gpt2()


MODELS = {build.__name__: build for build in (gpt2, llama, bert, vit, resnet18)}


def systems_for(model, replays):
    def own(**options):
        return torch.compile(
            model, backend="graphopt", dynamic=False, options={"target": "cuda", **options}
        )

    return {
        "eager": model,
        "Inductor": torch.compile(
            model, dynamic=False, mode="reduce-overhead" if replays else None
        ),
        "graphopt": own(),
        "replayed": own(mode="reduce-overhead"),
    }


def steps_for(name, precision):
    torch.manual_seed(0)
    model, tensors = MODELS.get(name, small_gpt2)()
    model, tensors = model.cuda().train(), [x.cuda() for x in tensors]

    def step_of(run):
        def step():
            torch.compiler.cudagraph_mark_step_begin()
            with autocast(precision):
                loss = run(*tensors)
            return {
                "losses": [loss.detach()],
                "gradients": torch.autograd.grad(loss, [*model.parameters()]),
            }

        return step

    return {system: step_of(run) for system, run in systems_for(model, name not in MODELS).items()}


def check(steps):
    """Dropout and rounding move eager's own answer, so the tolerances grow by how far it moves."""
    expected, again = steps["eager"](), steps["eager"]()
    least = {"losses": 1e-2, "gradients": 0.3 if has_kinks(expected) else 0.05}
    limits = {key: least[key] + 2 * measure.distance(again[key], expected[key]) for key in least}
    for system, step in steps.items():
        measure.check(system, step(), expected, limits)


def has_kinks(answer):
    """In a convolutional network, ReLUs and pooling turn rounding into changes of the gradient."""
    return sum(x.ndim == 4 for x in answer["gradients"]) > 1


def milliseconds(steps, seconds):
    def sample(step):
        for _ in range(STEPS_PER_SAMPLE):
            step()
        torch.cuda.synchronize()

    samples = {system: lambda step=step: sample(step) for system, step in steps.items()}
    for each in samples.values():
        each()
    found = measure.median_seconds(samples, seconds)
    return {system: 1e3 * total / STEPS_PER_SAMPLE for system, total in found.items()}


def kernel_times(step):
    """A generated kernel goes by the origin of its first launch."""
    with torch.profiler.profile() as recording:
        step()
        torch.cuda.synchronize()
    times, labels = collections.defaultdict(list), {}
    for event in recording.events():
        for kernel in event.kernels:
            label = event.name if event.name.startswith("graphopt::kernel") else kernel.name
            times[labels.setdefault(kernel.name, label[:130])].append(kernel.duration)
    ranked = sorted(times.items(), key=lambda item: -sum(item[1]))
    lines = [f"{sum(each):9.0f} us {len(each):4} x {name}" for name, each in ranked]
    return "\n".join([f"{sum(map(sum, times.values())):9.0f} us in all", *lines])


def serve(name, precision, options, connection):
    warnings.simplefilter("ignore")
    try:
        steps = steps_for(name, precision)
        for system in [*steps][1:]:
            steps[system]()
            torch.cuda.empty_cache()
        torch._inductor.async_compile.shutdown_compile_workers()
        connection.send(None)
        connection.recv()
        check(steps)
        times = milliseconds(steps, options.seconds)
        for system in ("Inductor", "graphopt") if options.kernels else ():
            print(f"\n{name} {precision}, {system}\n{kernel_times(steps[system])}")
        torch.cuda.empty_cache()
        connection.send(times)
    except (Exception, SystemExit):
        connection.send(traceback.format_exc(limit=-4))
    connection.recv()  # A process that ends keeps the driver busy.


def answer_of(connection):
    try:
        return connection.recv()
    except (EOFError, ConnectionError):
        return "its process crashed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing, for each system")
    parser.add_argument("--kernels", action="store_true", help="also list each kernel's time")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("stopped: this needs a GPU, and PyTorch finds none")
    cases = [(name, precision) for precision in PRECISIONS[::-1] for name in MODELS]
    cases = [
        case
        for case in [*cases, ("small gpt2", "bf16")]
        if re.search(options.pattern, " ".join(case))
    ]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
    context, connections, start = multiprocessing.get_context("spawn"), {}, time.monotonic()
    for case in cases:
        connections[case], theirs = context.Pipe()
        context.Process(target=serve, args=(*case, options, theirs)).start()
        theirs.close()
    faults = {case: answer_of(connection) for case, connection in connections.items()}
    print(f"compiled in {time.monotonic() - start:.0f} s")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; milliseconds a step\n")
    print("| | eager | Inductor | graphopt | replayed | speed-up | speed-up, replayed |")
    print("| --- " * 7 + "|")
    ratios = collections.defaultdict(list)
    for (name, precision), connection in connections.items():
        if not faults[name, precision]:
            connection.send(None)
        times = faults[name, precision] or answer_of(connection)
        if isinstance(times, str):
            faults[name, precision] = times
            print(f"FAILED {name} {precision}\n{times}")
            continue
        gains = [times["Inductor"] / times[system] for system in ("graphopt", "replayed")]
        ratios[precision] += [gains] if name in MODELS else []
        cells = [*(f"{each:.2f}" for each in times.values()), *(f"{gain:.2f}x" for gain in gains)]
        print(f"| {name}, {precision} | {' | '.join(cells)} |")
    for precision, rows in ratios.items():
        means = [f"{statistics.geometric_mean(column):.2f}x" for column in zip(*rows, strict=True)]
        print(f"| geometric mean at full width, {precision} | | | | | {' | '.join(means)} |")
    for process in multiprocessing.active_children():
        process.kill()
    return any(faults.values())


if __name__ == "__main__":
    sys.exit(main())

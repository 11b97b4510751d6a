"""torch.compile and graphopt.load with the CUDA target, on a GPU or on the emulation."""

import contextlib
import copy
import tempfile
import threading

import torch
import torch.nn.functional as F
from torch import nn

import graphopt
import machines
from graphopt._cli import run_cli
from limits import assert_near, deterministic_algorithms, on_cpu, with_gradients
from traces import faked

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def arch_for(machine):
    return "native" if machine.is_real else "sm_90"


def compiled(function, machine, dynamic=None, **options):
    options |= {"target": "cuda", "arch": arch_for(machine), "fallback": False}
    return torch.compile(function, backend="graphopt", dynamic=dynamic, options=options)


def library_from(graph, machine, *flags):
    """Returns it, and the summary."""
    library = f"{len(flags)}-{graph}.so"
    summary = run_cli(
        [graph, "-o", library, "--target=cuda", f"--arch={arch_for(machine)}", *flags]
    )
    return graphopt.load(library), summary


def step(run, *tensors):
    loss = run(*tensors).square().mean()
    return [loss, *torch.autograd.grad(loss, [x for x in tensors if x.requires_grad])]


@check
def compiles_at_any_size(machine):
    def function(x, w, n):
        return (x @ w).softmax(-1) * n

    fast = compiled(function, machine, dynamic=True)
    w = torch.randn(8, 12, requires_grad=True, device=machine.device)
    for rows in (4, 7):
        x = torch.randn(rows, 8, device=machine.device)
        torch.testing.assert_close(
            step(fast, x, w, torch.tensor(rows)), step(function, x, w, torch.tensor(rows))
        )
        torch.testing.assert_close(fast(x, w.detach(), rows), function(x, w.detach(), rows))


@check
def goes_through_autograds_wrappers_for_a_write(machine):
    def function(x):
        return x.mul_(2).sin()

    fast = compiled(function, machine)
    x = torch.randn(5, requires_grad=True, device=machine.device)
    torch.testing.assert_close(
        *(step(lambda x, f=f: f(y := x * 1) + y, x) for f in (fast, function))
    )


def agrees_when_traced_on_a_gpu(function, tensors, machine, share=1e-4):
    """The CPU computes the reference, from its own ops. Returns the summary."""
    twin = copy.deepcopy(function)
    graphopt.export(twin, faked(twin, tensors), "in.json")
    run, summary = library_from("in.json", machine, "--no-fallback")
    moved = [x.detach().to(machine.device).requires_grad_(x.requires_grad) for x in tensors]
    expected = with_gradients(function, on_cpu(tensors, torch.float64))
    assert_near(with_gradients(run, moved), expected, share)
    return summary


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(sizes).to(dtype).requires_grad_() for sizes in shapes]


@check
def takes_the_ops_that_only_a_gpu_traces(machine):
    def function(x, kernel, w, mean):
        y = F.batch_norm(F.conv2d(x, kernel), None, None, training=True)
        y = F.batch_norm(y, mean.detach(), mean.detach().exp(), w)
        return F.logsigmoid(F.rms_norm(y, [4], w) + F.rms_norm(y, [4, 4])) + mean

    agrees_when_traced_on_a_gpu(function, leaves((2, 3, 6, 6), (4, 3, 3, 3), [4], [4]), machine)


@check
def takes_fused_recurrent_cells(machine):
    def function(x, h, w, b):
        hidden, cell = torch.lstm_cell(x, (h, h.sin()), w, w.cos(), b, b.sin())
        hidden = torch.lstm_cell(x, (hidden, cell), w, w)[0]
        hidden = torch.gru_cell(x, hidden, w[:15], w[5:], b[:15], b[5:])
        return torch.gru_cell(x, hidden, w[5:], w[:15])

    agrees_when_traced_on_a_gpu(function, leaves((3, 5), (3, 5), (20, 5), [20]), machine)


@check
def runs_a_gpus_attention_without_libtorch(machine):
    def function(x, bias):
        q, k, v = (part.unflatten(2, (2, 8)).transpose(1, 2) for part in x.chunk(3, 2))
        results = (
            F.scaled_dot_product_attention(q, k, v, is_causal=True),
            F.scaled_dot_product_attention(q, k, v, bias.detach() > -1),
            F.scaled_dot_product_attention(q, k, v, bias),
        )
        return sum(y.transpose(1, 2).reshape(2, 13, 16) for y in results)

    for dtype, share in ((torch.float32, 1e-4), (torch.bfloat16, 0.03)):
        tensors = leaves((2, 13, 48), (1, 2, 13, 13), dtype=dtype)
        assert "attention_gradient x2" in agrees_when_traced_on_a_gpu(
            function, tensors, machine, share
        )


@check
def brings_stored_weights_along_and_serves_threads(machine):
    model, x = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)).eval(), torch.randn(3, 4)
    torch.export.save(torch.export.export(copy.deepcopy(model), (x,)), "model.pt2")
    (loaded, _), results, moved = (
        library_from("model.pt2", machine, "--no-fallback"),
        [],
        x.to(machine.device),
    )
    threads = [
        threading.Thread(target=lambda: results.append(loaded(moved).cpu())) for _ in range(4)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    torch.testing.assert_close(results, [model(x).detach()] * 4)


@check
def freezes_weights_and_notices_a_change(machine):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval().to(machine.device)
    fast, x = compiled(model, machine, freeze=True), torch.randn(2, 3, 6, 6, device=machine.device)

    def launches():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recording:
            found = fast(x)
        torch.testing.assert_close(found, copy.deepcopy(model)(x), rtol=1e-4, atol=1e-4)
        return sum(event.name.startswith("graphopt::kernel") for event in recording.events())

    with torch.no_grad():
        fast(x)
        launches()
        when_frozen = launches()
        model[0].weight.data.mul_(2)
        assert launches() > when_frozen


@check
def follows_pytorchs_settings_for_determinism(machine):
    def function(x, kernel, at):
        return F.conv2d(x.index_add(0, at, x), kernel)

    reports = []
    fast = compiled(function, machine, on_report=reports.append)
    tensors = [
        x.to(machine.device)
        for x in (torch.randn(3, 2, 4, 4), torch.randn(2, 2, 3, 3), torch.tensor([1, 1, 0]))
    ]
    flags = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    for setting in (contextlib.nullcontext(), flags, deterministic_algorithms()):
        with setting:
            found = fast(*tensors)
        torch.testing.assert_close(found, function(*tensors), rtol=1e-4, atol=1e-4)
    assert len(reports) == 3


def run(name, machine):
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        CHECKS[name](machine)


if __name__ == "__main__":
    emulation = machines.Emulation()
    for each in CHECKS:
        run(each, emulation)
        print(f"passed {each}", flush=True)

"""What only a real GPU can show. Eager on the same GPU is the reference."""

import contextlib
import copy
import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

import c_abi
import graphopt
import limits
import machines
from models import MODELS, autocast

CHECKS = {}
ACTIVITIES = [ProfilerActivity.CPU, ProfilerActivity.CUDA]


def check(function):
    CHECKS[function.__name__] = function
    return function


def own(function, dynamic=None, **options):
    return torch.compile(
        function, backend="graphopt", dynamic=dynamic, options={"target": "cuda", **options}
    )


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(sizes, device="cuda", dtype=dtype, requires_grad=True) for sizes in shapes]


def assert_near(found, expected, share):
    limits.assert_near(found, [x.detach().cpu().double() for x in expected], share)


def names_in(action):
    with profile(activities=ACTIVITIES) as recording:
        action()
        torch.cuda.synchronize()
    return " ".join(event.name for event in recording.events())


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def block(x, mask=None, dropout=0.0):
    q, k, v = (part.unflatten(2, (4, 32)).transpose(1, 2) for part in x.sin().chunk(3, 2))
    y = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None)
    return y.transpose(1, 2).view(x.size(0), -1, 128).tanh()


def runs_whole(backend, name, dtype, masks):
    """With dropout too, since the same kernel draws from the same generator as in eager."""

    def function(x, bias):
        return sum(block(x, mask and mask(bias), 0.25) for mask in masks) + bias.sum()

    def seeded(run, tensors):
        torch.manual_seed(1)
        return limits.with_gradients(run, tensors)

    reports = []
    fast = own(function, dynamic=True, on_report=reports.append)
    with sdpa_kernel(backend):
        for length in (77, 130):
            tensors = leaves((2, length, 384), (1, 4, length, length), dtype=dtype)
            assert_near(
                seeded(fast, tensors),
                seeded(function, tensors),
                0.02 if dtype.itemsize == 2 else 1e-4,
            )
        with never_waiting():
            limits.with_gradients(fast, tensors)
        with torch.autograd.graph.save_on_cpu():
            assert_near(seeded(fast, tensors), seeded(function, tensors), 0.02)
        tensors = [x.detach().requires_grad_() for x in tensors]
        results, replay = machines.Gpu().capture(lambda: limits.with_gradients(fast, tensors))
    replay()
    first = results[0].clone()
    replay()
    assert results[1].isfinite().all()
    assert not torch.equal(first, results[0])
    op = f"aten._scaled_dot_product_{name}_attention"
    assert {x.removesuffix(".default") for x in reports[0]["fallbacks"]} == {op, f"{op}_backward"}


def hiding(bias):
    return bias[:, :1] > -1


@check
def flash_attention_runs_whole():
    runs_whole(SDPBackend.FLASH_ATTENTION, "flash", torch.bfloat16, [None])


@check
def efficient_attention_runs_whole():
    runs_whole(
        SDPBackend.EFFICIENT_ATTENTION, "efficient", torch.float32, [None, hiding, torch.tanh]
    )


@check
def cudnn_attention_runs_whole():
    runs_whole(SDPBackend.CUDNN_ATTENTION, "cudnn", torch.bfloat16, [None, hiding])


@check
def without_libtorch_attention_is_cudnns():
    def function(x, bias):
        return block(x) + block(x, hiding(bias.detach())) + bias.sum()

    for dtype in (torch.bfloat16, torch.float16):
        fast, tensors = (
            own(function, fallback=False),
            leaves((2, 200, 384), (1, 4, 200, 200), dtype=dtype),
        )
        assert_near(*(limits.with_gradients(run, tensors) for run in (fast, function)), 0.02)
        names = names_in(lambda fast=fast, tensors=tensors: limits.with_gradients(fast, tensors))
        assert "sdpa" in names
        assert "cuda::attention<" not in names


RULES = """
rule halve(x):
    match   tanh(x)
    replace sin(x) * 0.5
"""


@check
def by_default_inductor_gets_the_rewritten_graphs():
    def function(x, finish=torch.Tensor.tanh):
        q, k, v = (part.unflatten(2, (4, 32)).transpose(1, 2) for part in x.chunk(3, 2))
        return finish(F.scaled_dot_product_attention(q, k, v, is_causal=True))

    Path("halve.rules").write_text(RULES)
    options, tensors = (
        {"rules": ["halve.rules"], "expect": {"halve": 1}},
        leaves((2, 64, 384), dtype=torch.bfloat16),
    )
    expected = limits.with_gradients(lambda x: function(x, lambda y: y.sin() * 0.5), tensors)
    for mode, sign in ((None, "triton"), ("reduce-overhead", "cudaGraphLaunch")):
        torch.compiler.reset()
        fast = torch.compile(function, backend="graphopt", options=options | {"mode": mode})
        for _ in range(3):
            assert_near(limits.with_gradients(fast, tensors), expected, 0.02)
        names = names_in(lambda fast=fast: limits.with_gradients(fast, tensors))
        assert sign in names
        assert "graphopt::kernel" not in names


@check
def without_options_the_backend_is_inductors():
    fast, tensors = (
        torch.compile(limits.two_products, backend="graphopt", mode="reduce-overhead"),
        leaves((8, 4), (6, 4), [6], (2, 6, 3)),
    )
    for _ in range(3):
        assert_near(
            *(limits.with_gradients(run, tensors) for run in (fast, limits.two_products)), 1e-5
        )
    assert "cudaGraphLaunch" in names_in(lambda: limits.with_gradients(fast, tensors))


@check
def reduce_overhead_replays_and_trains_alike():
    def losses(model, run):
        optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(8):
            with autocast("bf16"):
                loss = run(*tensors)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return torch.tensor(found)

    model, tensors = MODELS["gpt2"]()
    twin, tensors = copy.deepcopy(model.cuda()), [x.cuda() for x in tensors]
    fast = own(twin, mode="reduce-overhead")
    torch.testing.assert_close(losses(twin, fast), losses(model, model), rtol=0.01, atol=0)
    # graphopt's own launches go step by step under a profiler that records the CPU.
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        losses(twin, fast)
    assert any(event.name.startswith("cudaGraphLaunch") for event in recording.events())


@check
def a_scalar_on_the_cpu_neither_waits_nor_stops_a_capture():
    def function(x, scale):
        return (x * scale).sin()

    tensors = [*leaves([100]), torch.tensor(1.5)]
    graphopt.export(function, tensors, "in.json")
    graphopt.compile("in.json", "out.so", flags=["--target=cuda"])
    run = graphopt.load("out.so")
    limits.with_gradients(run, tensors)
    with never_waiting():
        limits.with_gradients(run, tensors)
    results, replay = machines.Gpu().capture(lambda: limits.with_gradients(run, tensors))
    replay()
    assert_near(results, limits.with_gradients(function, tensors), 1e-5)


@check
def a_convolution_may_have_2_to_the_31_elements():
    x = torch.randn(33, 1024, 1024, 64, device="cuda", dtype=torch.bfloat16).permute(0, 3, 1, 2)
    (w,) = leaves((8, 64, 1, 1), dtype=torch.bfloat16)
    assert x.numel() > 2**31
    y = own(lambda x, w: F.conv2d(x, w))(x, w)
    assert_near([y[::32, :, :8]], [F.conv2d(x[::32, :, :8], w)], 0.01)
    pieces = zip(x.split(11), y.detach().split(11), strict=True)
    expected = sum(torch.autograd.grad(F.conv2d(part, w), w, of)[0].float() for part, of in pieces)
    assert_near(torch.autograd.grad(y, w, y.detach()), [expected], 0.01)


NO_ALGORITHMS = """#include <cublasLt.h>
#define cublasLtMatmulAlgoGetHeuristic(...) CUBLAS_STATUS_NOT_SUPPORTED
"""


@check
def a_product_runs_when_cublas_finds_nothing():
    Path("nothing.h").write_text(NO_ALGORITHMS)
    tensors = [x.detach().cuda().requires_grad_() for x in limits.product_operands()]
    graphopt.export(limits.two_products, tensors, "in.json")
    environment = os.environ | {"NVCC_APPEND_FLAGS": f"--pre-include={Path('nothing.h').resolve()}"}
    subprocess.run(
        ["graphopt", "in.json", "-o", "out.so", "--target=cuda", "--quiet"],
        env=environment,
        check=True,
    )
    run = graphopt.load("out.so")
    assert_near(*(limits.with_gradients(f, tensors) for f in (run, limits.two_products)), 1e-5)
    assert "multiply_tiles" in names_in(lambda: run(*tensors))


@check
def a_call_leaves_its_thread_without_a_context():
    """On one GPU, that is all that can be seen of the context that the first would have got."""
    graphopt.export(torch.sin, [torch.ones(4)], "in.json")
    graphopt.compile("in.json", "out.so", flags=["--target=cuda"])
    subprocess.run([sys.executable, __file__, Path("out.so").resolve()], check=True)


def prepare_in_a_process_without_cuda(path):
    entry = ctypes.CDLL(path).graphopt_entry
    entry.restype = ctypes.POINTER(c_abi.Library)
    library, plan, error = entry().contents, ctypes.c_void_p(), c_abi.Error()
    port = library.inputs[0]
    tensor = c_abi.Tensor(None, c_abi.CUDA, 0, 1, port.dtype, port.example_shape)
    assert library.prepare(ctypes.addressof(tensor), plan, error) == 0, error.value
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
    assert context.value is None


@check
def recurrent_modules_and_channels_last_are_exported():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.lstm, self.gru = nn.Conv2d(3, 8, 3), nn.LSTM(8, 8), nn.GRU(8, 8)

        def forward(self, x):
            rows = self.conv(x).permute(0, 2, 3, 1).view(2, -1, 8)
            return self.gru(self.lstm(rows)[0])[0]

    model = Model().cuda()
    x = (
        torch.randn(2, 3, 5, 5, device="cuda")
        .contiguous(memory_format=torch.channels_last)
        .requires_grad_()
    )
    graphopt.export(model, [x], "in.json")
    graphopt.compile("in.json", "out.so", flags=["--target=cuda", "--no-fallback"])
    assert_near(
        *(limits.with_gradients(run, [x]) for run in (graphopt.load("out.so", model), model)), 1e-3
    )


@check
def a_vocabulary_of_50257_is_fused_with_its_loss():
    def function(x, w, target):
        return F.cross_entropy(F.linear(x, w * 0.1).float(), target)

    tensors = [*leaves((6000, 128), (50257, 128)), torch.randint(50257, (6000,), device="cuda")]
    for precision, share in (("f32", 1e-4), ("bf16", 0.01)):
        reports = []
        with autocast(precision):
            fast = own(function, on_report=reports.append)
            assert_near(*(limits.with_gradients(run, tensors) for run in (fast, function)), share)
        assert reports[0]["routines"] == {"projected_loss": 1}
        torch.compiler.reset()
    torch.cuda.empty_cache()


def check_model(name, precision):
    """It must be about as close to eager in f64 as eager in the same precision is."""

    def gradients(model, run, tensors, precision):
        with autocast(precision):
            loss = run(*tensors)
        found = torch.autograd.grad(
            loss, [x for x in model.parameters() if x.requires_grad], materialize_grads=True
        )
        return loss.detach().double(), torch.cat([x.double().flatten() for x in found])

    start()
    model, tensors = MODELS[name]()
    model, tensors = model.cuda(), [x.cuda() for x in tensors]
    wide = torch.float64
    twin, exact_model = copy.deepcopy(model), copy.deepcopy(model).to(wide)
    exact = gradients(
        exact_model,
        exact_model,
        [x.to(wide) if x.is_floating_point() else x for x in tensors],
        "f32",
    )
    found = gradients(twin, own(twin), tensors, precision)
    least = 5e-3 if precision == "bf16" else 1e-4
    for ours, eager, truth in zip(
        found, gradients(model, model, tensors, precision), exact, strict=True
    ):
        error, allowed = (ours - truth).norm(), 3 * (eager - truth).norm() + least * truth.norm()
        assert error <= allowed, f"off by {error:.2g}, and may be by {allowed:.2g}"


def start():
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


def run(name):
    start()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        CHECKS[name]()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    prepare_in_a_process_without_cuda(sys.argv[1])

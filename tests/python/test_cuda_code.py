"""What nvcc makes of the CUDA target's source. None of it needs a GPU."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import graphopt
import kit
import workloads
from cli import refusal, run, succeed
from small_workloads import symbolic_dims

ROOT = Path(__file__).resolve().parents[2]
PAIR = ROOT / "examples/own_pass/scaled.ir"
NVCC = shutil.which("nvcc")
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="nvcc is not installed")


def machine_code(library):
    """For each generated kernel's fast form, by its hash."""
    if not shutil.which("cuobjdump"):
        pytest.skip("cuobjdump is not installed")
    listing = subprocess.check_output(["cuobjdump", "-sass", library], text=True)
    forms = [part.split("\n", 1) for part in listing.split("Function : ")[1:]]
    fast = ((re.search(r"kernel_(\w{16})_code3runIi", name), code) for name, code in forms)
    return {match[1]: code for match, code in fast if match}


@pytest.fixture(scope="module")
def verbose_nvcc(tmp_path_factory):
    """An environment in which ptxas reports on every kernel, and the file that it reports to."""
    script = tmp_path_factory.mktemp("nvcc") / "nvcc"
    log = script.with_name("log")
    script.write_text(f'#!/bin/bash\nset -o pipefail\n{NVCC} -Xptxas -v "$@" 2>&1 | tee -a {log}')
    script.chmod(0o755)
    return os.environ | {"GRAPHOPT_NVCC": str(script)}, log


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    @functools.cache
    def export(name, is_symbolic):
        graph = tmp_path_factory.mktemp(name) / "in.json"
        model, arguments = workloads.WORKLOADS[name]()
        graphopt.export(model.train(), arguments, graph, is_symbolic and symbolic_dims(arguments))
        return graph

    return export


def builds():
    quick = {("mlp", True, "sm_90"), ("vit", False, "sm_90")}
    return [
        pytest.param(*build, marks=() if build in quick else pytest.mark.slow)
        for name in workloads.WORKLOADS
        for build in ((name, s, arch) for s in (False, True) for arch in ("sm_80", "sm_90"))
    ]


@needs_nvcc
@pytest.mark.parametrize(("name", "is_symbolic", "arch"), builds())
def test_a_workload_has_no_spills_and_wide_loads(name, is_symbolic, arch, workload, verbose_nvcc):
    environment, log = verbose_nvcc
    graph = workload(name, is_symbolic)
    library, flags = graph.with_suffix(".so"), ["--target=cuda", f"--arch={arch}", "--no-fallback"]
    log.write_text("")
    result = run(graph, "-o", library, *flags, env=environment)
    assert result.returncode == 0, result.stderr
    spills = re.findall(r"for (\S+)\n.* (\d+) bytes spill stores", log.read_text())
    assert spills
    assert [(kernel, count) for kernel, count in spills if count != "0"] == []
    assert (
        "libgraphopt_torch.so" not in json.loads(run("inspect", library, "--json").stdout)["needs"]
    )

    source = succeed(graph, "--emit=source", "-o", "-", *flags)
    bodies = dict(re.findall(r"namespace kernel_(\w{16})_code \{(.*?)\}  //", source, re.DOTALL))
    code = machine_code(library)
    assert code.keys() == bodies.keys()
    packed = [
        key for key, body in bodies.items() if re.search(r"const Pack<f32.*<i32, 4>", body, re.S)
    ]
    assert len(packed) > len(bodies) / 3
    assert [key for key in packed if "LDG.E.128" not in code[key]] == []


@needs_nvcc
@pytest.mark.parametrize(
    ("dtype", "sizes"), [("f32", "64, 96"), ("bf16", "n, 96"), ("f16", "n, n")]
)
def test_a_contiguous_pointwise_kernel_moves_only_128_bits_at_a_time(dtype, sizes, tmp_path):
    arguments = "".join(f"argument %{name}: {dtype}[{sizes}]\n" for name in "xy")
    nodes = "%t = aten.tanh(%x)\n%z = aten.mul.Tensor(%t, %y)\noutput %z"
    text = f"symbol n = 64 min 2\n{arguments}{nodes}"
    libraries = tmp_path / "a.so", tmp_path / "b.so"
    for library in libraries[: 2 if dtype == "f32" else 1]:
        environment = os.environ | {"GRAPHOPT_CACHE_DIR": f"{library}.cache"}
        options = {"input": text, "env": environment if dtype == "f32" else None}
        assert run("-", "-o", library, "--target=cuda", "--arch=sm_90", **options).returncode == 0
    (code,) = machine_code(libraries[0]).values()
    assert sorted(re.findall(r"[LS][DT]G\.E\S*", code)) == ["LDG.E.128"] * 2 + ["STG.E.128"]
    assert dtype != "f32" or libraries[0].read_bytes() == libraries[1].read_bytes()


@needs_nvcc
@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_each_step_says_so(tmp_path):
    library = tmp_path / "out.so"
    assert "--arch sm_90" in refusal(2, PAIR, "-o", library, "--target=cuda")
    assert "sm_12" in refusal(2, PAIR, "-o", library, "--target=cuda", "--arch=sm_12")
    succeed(PAIR, "-o", library, "--target=cuda", "--arch=sm_90")
    with pytest.raises(graphopt.Error, match="runs on a GPU, but PyTorch has none"):
        graphopt.load(library)(torch.ones(8, 64))


def test_the_trials_folder_is_small_and_stands_alone(tmp_path):
    kit.gather(tmp_path / "trial")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 50e6
    assert not [path for path in files if path.is_symlink()]
    assert (tmp_path / "trial/packages/include/cudnn_frontend.h").exists()
    folders = [
        tmp_path / "trial/source" / name
        for name in ("tests/cuda", ".", "benchmarks", "tests/python", "python")
    ]
    environment = {"PYTHONPATH": ":".join(map(str, folders))}
    subprocess.run(
        [sys.executable, "-c", "import bench, on_gpu, warm_up"],
        env=environment,
        cwd="/",
        check=True,
    )
    early = subprocess.run(
        [sys.executable, tmp_path / "trial/trial.py", "check"], capture_output=True, text=True
    )
    assert "python trial.py build" in early.stderr
    with pytest.raises(SystemExit, match="neither empty"):
        kit.gather(tmp_path)


def pips_pytorch(folder):
    """The least that graphopt takes for a PyTorch that pip has installed, with its cuDNN."""
    files = {
        "torch/lib/libtorch_cpu.so": "",
        "torch/include/torch/headeronly/version.h": "#define TORCH_VERSION_MAJOR 2\n",
        "nvidia/cudnn/include/cudnn_version.h": "",
        "nvidia/cudnn/include/cudnn.h": "",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "torch"


def test_pips_cudnn_is_found(tmp_path):
    nvcc, log = tmp_path / "nvcc", tmp_path / "log"
    touch_output = 'while [ "$1" ]; do [ "$1" = -o ] && : >"$2"; shift; done; true'
    nvcc.write_text(f'#!/bin/sh\necho "$@" >>{log}\n{touch_output}')
    nvcc.chmod(0o755)
    graphopt.export(torch.conv1d, (torch.ones(1, 2, 3), torch.ones(2, 2, 1)), tmp_path / "in.json")
    arguments = tmp_path / "in.json", "-o", tmp_path / "out.so", "--target=cuda", "--arch=sm_90"
    environment = os.environ | {
        "GRAPHOPT_NVCC": str(nvcc),
        "GRAPHOPT_TORCH": str(pips_pytorch(tmp_path)),
    }
    assert run(*arguments, env=environment).returncode == 0
    home = tmp_path / "nvidia/cudnn"
    assert f"-I {home}/include" in log.read_text()
    assert f"-l:libcudnn.so.9 -L {home}/lib" in log.read_text()
    assert f"-rpath -Xlinker {home}/lib:" in log.read_text()
    result = run(*arguments, env=environment | {"GRAPHOPT_CUDNN": str(tmp_path)})
    assert (result.returncode, "GRAPHOPT_CUDNN is" in result.stderr) == (4, True)


def lowered(function, *tensors, tmp_path, flags=()):
    graphopt.export(function, tensors, tmp_path / "in.json")
    return succeed(
        tmp_path / "in.json", "--emit=ir", "--opset=lowered", "-o", "-", "--target=cuda", *flags
    )


@pytest.mark.parametrize(
    ("dtype", "flags", "classes"),
    [
        (torch.bfloat16, [], 50264),
        (torch.float32, ["--tf32-products"], 50260),
        (torch.float32, [], 50257),
    ],
)
def test_a_product_with_an_odd_size_is_padded_for_tensor_cores(dtype, flags, classes, tmp_path):
    x, w = (torch.empty(rows, 128, dtype=dtype, requires_grad=True) for rows in (128, 50257))
    text = lowered(torch.nn.functional.linear, x, w, tmp_path=tmp_path, flags=flags)
    products = re.findall(r": \w+\[(\d+), (\d+)\] = graphopt.matmul", text)
    assert sorted(products) == sorted(
        [("128", str(classes)), ("128", "128"), (str(classes), "128")]
    )


def test_a_weights_gradient_is_written_in_f32_and_pooling_gathers(tmp_path):
    def function(x, w):
        return torch.max_pool2d(x.bfloat16(), 3, 2) @ w.bfloat16()

    tensors = (torch.empty(sizes, requires_grad=True) for sizes in ((2, 3, 17, 17), (8, 8)))
    text = lowered(function, *tensors, tmp_path=tmp_path)
    assert re.search(r"f32\[8, 8\] = graphopt.mixed_matmul", text)
    assert re.search(r"i16\[2, 3, 8, 8\]", text)
    assert "scatter" not in text


def test_without_the_toolkit_only_the_source_is_made(tmp_path):
    environment = os.environ | {"GRAPHOPT_NVCC": str(tmp_path / "absent")}
    result = run(PAIR, "-o", tmp_path / "out.so", "--target=cuda", env=environment)
    assert (result.returncode, "the CUDA target needs nvcc" in result.stderr) == (4, True)
    assert (
        "__global__"
        in run(PAIR, "--emit=source", "-o", "-", "--target=cuda", env=environment).stdout
    )


@pytest.mark.parametrize(
    ("sizes", "forms"),
    [
        ("1000, 1024", "run<i32, 4>"),
        ("4000000, 1024", "run<i64, 4>"),
        ("n, 1024", "grid.suits() ? &run<i32, 4> : &run<i64, 1>"),
    ],
)
def test_indices_are_narrow_only_where_they_are_sure_to_fit(sizes, forms):
    text = f"symbol n = 8 min 2\nargument %n: int(n)\n%x = aten.ones([{sizes}])\n"
    text += "%y = aten.mm(%x, %w)\noutput %y"
    text = text.replace("%x =", "argument %w: f32[1024, 2]\n%x =")
    source = run("-", "--emit=source", "-o", "-", "--target=cuda", input=text).stdout
    assert f"return start({forms}, 256," in source


def test_what_needs_the_host_is_refused(tmp_path):
    graphopt.export(lambda x: x[x > 0] * 2, (torch.randn(8),), tmp_path / "in.json")
    flags = ["--emit=source", "-o", "-", "--target=cuda"]
    assert "from the data, which the CUDA target" in refusal(3, tmp_path / "in.json", *flags)
    assert "CPU can be verified" in refusal(3, PAIR, "--verify", *flags)
    integer = "symbol n = 4\nargument %n: int(n)\n%z = aten.neg(%n)\noutput %z"
    assert "stays on the host" in run("-", *flags, input=integer).stderr
    mixed = 'argument %x: f32[2]@"cuda"\nargument %y: f32[2]\n%z = aten.neg(%y)\noutput %z'
    assert "runs on one device" in run("-", *flags, input=mixed).stderr

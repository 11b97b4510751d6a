"""Ops whose kernels are C functions, linked into the library."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import graphopt
from agreement import assert_agrees, leaf
from cli import refusal, succeed

INCLUDE = f"-I{graphopt._cli.library_folder()}/graphopt/include"


def scaling(kernel, formula="return x * factor"):
    return f"""
op native::scale(Tensor x, float factor) -> Tensor:
    {formula}
    kernel {kernel}
rule scale(x):
    match   x * 3.0
    replace native::scale(x, 3.0)
"""


SCALE = scaling('scale from "k.c":\n        dtype f32')


def tripled(x):
    return (x.sin() * 3.0).cos()


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.graph, self.rules, self.library = (folder / x for x in ("g.json", "k.rules", "out.so"))
        self.command = [self.graph, "-o", self.library, "--rules", self.rules]
        shutil.copy(Path(__file__).with_name("native_kernels.c"), folder / "k.c")

    def write(self, rules, function, *args, **options):
        self.rules.write_text(rules)
        graphopt.export(function, args, self.graph, **options)

    def build(self, rules, function, *args, **options):
        self.write(rules, function, *args, **options)
        self.report = graphopt.compile(self.graph, self.library, rules=[self.rules])
        return graphopt.load(self.library)

    def gcc(self, *arguments):
        subprocess.run(["gcc", "-fPIC", INCLUDE, *arguments], cwd=self.folder, check=True)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_kernel_trains_at_any_size_without_libtorch(project):
    library = project.build(SCALE, tripled, leaf(5, 8), dynamic=True)
    assert project.report["native_kernels"] == {"scale": 1}
    assert "libtorch  none" in subprocess.check_output(
        ["graphopt", "inspect", project.library], text=True
    )
    for x in (leaf(5, 8), leaf(300, 70)):
        assert_agrees(tripled, library, x)


def test_the_formula_runs_where_no_kernel_takes_the_call(project):
    x = torch.randn(5, 8, dtype=torch.float64, requires_grad=True)
    assert_agrees(tripled, project.build(SCALE, tripled, x), x)
    assert project.report["native_kernels"] == {}


def test_a_site_that_no_kernel_takes_is_a_miss_where_there_is_no_formula(project):
    rules = scaling('scale from "k.c":\n        dtype f32', "-> x")
    x = torch.randn(5, 8, dtype=torch.float64)
    assert_agrees(tripled, project.build(rules, tripled, x), x)
    assert "must be f32" in succeed(*project.command, "--explain=scale")


@pytest.mark.parametrize(
    ("file", "flags"), [("k.o", ["-c"]), ("libk.so", ["-shared"]), ("libk.so.1", ["-shared"])]
)
def test_a_kernel_may_be_compiled_already(project, file, flags):
    project.gcc("k.c", *flags, "-o", file)
    library = project.build(scaling(f'scale from "{file}"'), tripled, leaf(5, 8))
    assert_agrees(tripled, library, leaf(5, 8))


def test_a_bundle_takes_a_kernels_shared_library(project):
    project.gcc("k.c", "-shared", "-o", "libk.so")
    project.build(scaling('scale from "libk.so"'), tripled, leaf(5, 8))
    subprocess.run(["graphopt", "bundle", "out.so", "-o", "made"], cwd=project.folder, check=True)
    (project.folder / "libk.so").unlink()
    needed = subprocess.check_output(["ldd", project.folder / "made/out.so"], text=True)
    assert "made/lib/libk.so" in needed
    assert "torch" not in needed


def test_a_function_of_tvm_ffi_is_called(project):
    library = project.build(scaling('tvm_ffi scale from "k.c"'), tripled, leaf(5, 8))
    assert project.report["native_kernels"] == {"__tvm_ffi_scale": 1}
    assert_agrees(tripled, library, leaf(5, 8))


def test_a_kernel_gets_every_kind_of_argument(project):
    rules = """
op native::describe(Tensor[] xs, int[] weights, Tensor? last,
                    str word, bool flag, ScalarType dtype) -> Tensor:
    -> float32[5]
    kernel describe from "k.c"
rule r(a, b):
    match   a + b
    replace native::describe([a, b], [10, 100], None, "four", True, float64)
"""
    a, b = torch.full((5,), 2.0), torch.full((5,), 3.0)
    assert project.build(rules, lambda a, b: a + b, a, b)(a, b).tolist() == [320, -1, 4, 1, 64]


@pytest.mark.parametrize(
    ("layout", "transposed", "strides"),
    [
        ("dtype f32", True, [3, 1]),
        ("layout x = any", True, [1, 2]),
        ("layout x = [1, 0]", False, [1, 3]),
    ],
)
def test_a_kernel_gets_the_layout_that_it_asks_for(project, layout, transposed, strides):
    rules = f"""
op native::strides(Tensor x) -> Tensor:
    -> int64[2]
    kernel strides from "k.c":
        {layout}
rule r(x):
    match   x.argmax(_)
    replace native::strides(x)
"""
    function = (lambda x: x.t().argmax(1)) if transposed else (lambda x: x.argmax(0))
    x = torch.randn(3, 2)
    assert project.build(rules, function, x)(x).tolist() == strides


def test_a_kernel_is_prepared_once_for_each_set_of_sizes(project):
    rules = """
op native::numbering(Tensor x) -> Tensor:
    -> x
    kernel numbering from "k.c":
        prepare prepare_numbering
rule r(x):
    match   sin(x)
    replace native::numbering(x)
"""
    library = project.build(rules, lambda x: x.sin(), torch.ones(4), dynamic=True)
    numbers = [library(torch.ones(size)).unique().item() for size in (4, 900, 4, 900)]
    assert numbers[:2] == numbers[2:]
    assert numbers[0] + 1 == numbers[1]


@torch.library.custom_op("native::add_to", mutates_args=["total"])
def add_to(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


def test_a_kernel_writes_in_place(project):
    def accumulate(total, x):
        add_to(total, x * 2)
        return total + 1

    rules = 'op native::add_to(Tensor(a0!) total, Tensor x) -> ():\n  kernel add_to from "k.c"'
    args = torch.randn(4, 6), torch.randn(4, 6)
    assert_agrees(accumulate, project.build(rules, accumulate, *args), *args)
    assert project.report["native_kernels"] == {"add_to": 1}


def test_a_targets_kernel_may_be_a_c_function(project):
    target = project.folder / "k.target"
    target.write_text('target t extends cpu\nnative mul.Scalar:\n  kernel scale from "k.c"')

    def function(x):
        return torch.ops.aten.mul.Scalar(x, 2.5).sin()

    graphopt.export(function, (leaf(4, 8),), project.graph)
    report = graphopt.compile(project.graph, project.library, flags=[f"--target={target}"])
    assert report["native_kernels"]["scale"] >= 1
    assert_agrees(function, graphopt.load(project.library), leaf(4, 8))


def test_a_kernels_failure_reaches_the_caller(project):
    library = project.build(scaling('refuse from "k.c"'), tripled, torch.ones(3))
    with pytest.raises(RuntimeError, match="the kernel refuse failed: not today"):
        library(torch.ones(3))


def test_verify_holds_a_kernel_against_its_formula(project):
    project.write(SCALE, tripled, leaf(5, 8))
    succeed(*project.command, "--verify")
    project.rules.write_text(scaling('wrong_scale from "k.c"'))
    assert "the kernel of native.scale" in refusal(1, *project.command, "--verify")


@pytest.mark.parametrize(
    ("kernel", "source", "message"),
    [
        ('scale from "absent.c"', "", "k.rules:4:23: error: there is no file"),
        ('sin from "k.c"', "", "has no function 'sin'"),
        ('scale from "own.cpp"', "int scale(void*) { return 0; }", 'extern "C"'),
        ('scale from "own.cpp"', "int scale(void*) { return }", "own.cpp:1:"),
        ('scale from "own.cpp"', 'int f(); extern "C" int scale() { return f(); }', "do not link"),
        ('scale from "k.rules"', "", "is neither source"),
    ],
)
def test_a_kernel_that_cannot_be_linked_is_bad_input(project, kernel, source, message):
    (project.folder / "own.cpp").write_text(source)
    project.write(scaling(kernel), tripled, torch.ones(3))
    assert message in refusal(2, *project.command)
    assert not project.library.exists()


def test_an_edited_header_is_seen_by_the_depfile_and_every_cache(project):
    (project.folder / "own.c").write_text(
        '#include "graphopt/kernel.h"\n#include "value.h"\n'
        "int f(graphopt_kernel_call* c) { *(float*)c->results->data = VALUE; return 0; }"
    )
    project.rules.write_text(scaling('f from "own.c"'))
    for value in (1, 2):
        (project.folder / "value.h").write_text(f"#define VALUE {value}")
        torch.compiler.reset()
        options = {"rules": [project.rules]}
        compiled = torch.compile(lambda x: x * 3.0, backend="graphopt", options=options)
        assert compiled(torch.ones(1)).item() == value
    graphopt.export(tripled, (torch.ones(1),), project.graph)
    succeed(*project.command, "--depfile", project.folder / "out.d")
    listed = (project.folder / "out.d").read_text()
    assert "own.c" in listed
    assert "value.h" in listed


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not installed")
def test_a_cuda_kernel_is_linked_for_the_cuda_target(project):
    (project.folder / "k.cu").write_text("""
#include "graphopt/kernel.h"
__global__ void scale_all(const float* x, float* y, float factor) {
  y[threadIdx.x] = x[threadIdx.x] * factor;
}
extern "C" int scale_on_gpu(graphopt_kernel_call* call) {
  scale_all<<<1, call->results[0].shape[0], 0, static_cast<cudaStream_t>(call->stream)>>>(
      static_cast<float*>(call->args[0].tensor->data), static_cast<float*>(call->results[0].data),
      call->args[1].real);
  return cudaGetLastError();
}""")
    project.write(
        scaling('scale from "k.c"\n    kernel scale_on_gpu from "k.cu"'), tripled, leaf(8)
    )
    options = {"rules": [project.rules], "flags": ["--arch=sm_90", "--target=cuda"]}
    report = graphopt.compile(project.graph, project.library, **options)
    assert report["native_kernels"] == {"scale_on_gpu": 1}
    assert b"scale_all" in project.library.read_bytes()


def constant_kernel(project, name, value, file, *flags):
    (project.folder / "own.c").write_text(
        f'#include "graphopt/kernel.h"\nint {name}(graphopt_kernel_call* call) '
        f"{{ *(float*)call->results->data = {value}; return 0; }}"
    )
    (project.folder / file).parent.mkdir(exist_ok=True)
    project.gcc("own.c", "-shared", "-o", file, *flags)
    return scaling(f'{name} from "{file}"')


def test_a_shared_kernel_is_the_one_in_the_named_file_as_that_is_now(project):
    builds = [("f", "a/libk.so"), ("f", "b/libk.so"), ("f", "b/libk.so"), ("step", "libs.so")]
    libraries = [
        project.build(constant_kernel(project, name, n, file), lambda x: x * 3.0, torch.ones(1))
        for n, (name, file) in enumerate(builds)
    ]
    assert [library(torch.ones(1)).item() for library in libraries] == [0, 1, 2, 3]


def test_a_bundled_kernel_is_found_by_its_soname(project):
    rules = constant_kernel(project, "f", 7, "libv.so", "-Wl,-soname,libv.so.1")
    project.write(rules, lambda x: x * 3.0, torch.ones(1))
    assert "would be loaded as libv.so.1" in refusal(2, *project.command)
    (project.folder / "libv.so.1").symlink_to("libv.so")
    succeed(*project.command)
    subprocess.run(["graphopt", "bundle", "out.so", "-o", "made"], cwd=project.folder, check=True)
    (project.folder / "libv.so").unlink()
    assert graphopt.load(project.folder / "made/out.so")(torch.ones(1)).item() == 7

"""Writes to inputs and intermediates: eager's results, with no more copies than they need."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import graphopt
from agreement import assert_agrees, leaf, observe

addresses = []


@torch.library.custom_op("custom::foo_", mutates_args=["dst"])
def foo_(dst: torch.Tensor, index: torch.Tensor, src: torch.Tensor, dim: int) -> None:
    addresses.append(dst.data_ptr())
    dst.index_add_(dim, index, src)


@torch.library.custom_op("custom::bump_both_", mutates_args=["a", "b"])
def bump_both_(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a.add_(1)
    b.mul_(2)
    return a.sum()


bump_both_.register_fake(lambda a, b: a.new_empty(()))


@pytest.fixture(params=["python", "c++"])
def in_place(request):
    """The op, and a function that says where it last wrote."""
    if request.param == "python":
        return foo_, lambda: addresses[-1]
    torch.ops.load_library(Path(shutil.which("graphopt")).parents[1] / "lib/libin_place_op.so")
    return torch.ops.native.foo_, torch.ops.native.last_address


@pytest.fixture
def build(compiled, tmp_path):
    def run(function, *args, flags=(), **options):
        report = tmp_path / "report.json"
        library = compiled(function, args, "--no-fallback", "--report", report, *flags, **options)
        return graphopt.load(library), json.loads(report.read_text())

    return run


VIEWS = {"whole": lambda x: x, "slice": lambda x: x[2:5], "stepped": lambda x: x.T[1::2, 1::3]}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("taken", ["inside", "outside"])
def test_the_op_receives_the_callers_memory(build, in_place, view, taken):
    op, last_address = in_place
    inside, outside = (VIEWS[view if taken == side else "whole"] for side in ("inside", "outside"))

    def function(dst, index, src):
        op(inside(dst), index, src, 0)
        return dst + 100

    start = torch.randn(8, 6)
    rest = (torch.tensor([2, 0]), torch.randn(2, VIEWS[view](start).shape[1]))
    library, report = build(function, outside(start), *rest)
    ours, eagers, dynamos = start.clone(), start.clone(), start.clone()
    expected = function(outside(eagers), *rest)
    for run, dst in ((library, ours), (torch.compile(function, backend="graphopt"), dynamos)):
        torch.testing.assert_close(run(outside(dst), *rest), expected)
        assert last_address() == VIEWS[view](dst).data_ptr()
        assert torch.equal(dst, eagers)
        assert dst._version > 0
    assert (report["arena_bytes"], report["forward_kernels"]) == (0, 1)


def test_an_intermediate_is_updated_in_place_in_training(build, in_place):
    op, _ = in_place

    def function(x, table, index, src):
        scale = table @ table
        op(scale[1:], index, src, 1)
        return x * scale

    args = (leaf(32, 32), torch.randn(32, 32), torch.tensor([3]), torch.randn(31, 1))
    library, report = build(function, *args)
    assert_agrees(function, library, *args)
    assert (report["arena_bytes"], report["forward_kernels"]) == (32 * 32 * 4, 1)


def test_the_ir_shows_the_mutation(tmp_path):
    def function(dst, index, src):
        foo_(dst, index, src, 0)
        return dst + 100

    graphopt.export(function, (torch.ones(4), torch.tensor([1]), torch.ones(1)), tmp_path / "a")
    subprocess.run(["graphopt", "a", "--emit", "json", "-o", "b"], cwd=tmp_path, check=True)
    text = subprocess.check_output(["graphopt", "b", "--emit", "ir", "-o", "-"], cwd=tmp_path)
    line = next(line for line in text.decode().splitlines() if "= custom.foo_(%dst" in line)
    assert f"mutate %dst = {line.split(':')[0].strip()}" in text.decode()


def test_a_decode_step_copies_no_cache(build):
    def decode(keys, values, new, position):
        keys.index_copy_(2, position, new)
        values[:, :, 7:8] = new * 2
        return torch.nn.functional.scaled_dot_product_attention(new, keys, values)

    args = (*torch.randn(2, 2, 4, 512, 16), torch.randn(2, 4, 1, 16), torch.tensor([7]))
    args = tuple(x.clone() for x in args)
    library, report = build(decode, *args)
    assert_agrees(decode, library, *args)
    assert report["arena_bytes"] <= 2 * args[2].nbytes


def test_an_adamw_step_is_one_kernel_per_parameter_and_allocates_nothing(build):
    def step(parameters, gradients, means, squares):
        for p, g, m, v in zip(parameters, gradients, means, squares, strict=True):
            p.mul_(1 - 1e-3)
            m.lerp_(g, 0.1)
            v.mul_(0.999).addcmul_(g, g, value=0.001)
            p.addcdiv_(m, (v.sqrt() / 0.3).add_(1e-8), value=-0.01)

    args = [[torch.rand(300, 200), torch.rand(70_001)] for _ in range(4)]
    library, report = build(step, *args)
    assert_agrees(step, library, *args)
    assert (report["arena_bytes"], report["forward_kernels"]) == (0, 2)


def read_later(dst, index, x):
    old = dst.clone()
    foo_(dst, index, x.detach(), 0)
    return old @ dst


def saved_for_backward(dst, index, x):
    product = x * dst.clone()
    foo_(dst, index, x.detach(), 0)
    return product


def passed_twice(dst, index, x):
    foo_(dst, index, dst.clone(), 0)


@pytest.mark.parametrize("function", [read_later, saved_for_backward, passed_twice])
def test_an_old_value_that_is_still_needed_costs_one_copy(build, function):
    args = (torch.randn(64, 64), torch.randperm(64), leaf(64, 64))
    library, report = build(function, *args)
    assert_agrees(function, library, *args)
    assert report["arena_bytes"] == args[0].nbytes
    library(*args)
    assert addresses[-1] == args[0].data_ptr()


@pytest.mark.parametrize("v2", [True, False])
def test_an_op_with_a_result_and_two_written_views(build, v2):
    def function(x, y):
        return bump_both_(x[:5], x[3:] if v2 else y) + x

    args = (torch.randn(8), torch.randn(3))
    with torch._inductor.config.patch(enable_auto_functionalized_v2=v2):
        library, _ = build(function, *args, dynamic=v2)
    assert_agrees(function, library, *args)


def test_a_rule_may_write_or_name_a_functional_twin(build, tmp_path):
    (tmp_path / "add.rules").write_text("""
op custom::foo_(Tensor(a!) dst, Tensor index, Tensor src, int dim) -> ()
op custom::foo(Tensor dst, Tensor index, Tensor src, int dim) -> Tensor:
    in_place custom::foo_

rule rows(dst, index, src):
    match   dst.index_add_(0, index, src)
    replace custom::foo_(dst, index, src, 0)

rule columns(dst, index, src):
    match   index_add(dst, 1, index, src)
    replace custom::foo(dst, index, src, 1)
""")

    def function(dst, index, src):
        return dst.index_add_(0, index, src).index_add_(1, index, src) + 100

    args = (torch.randn(4, 4), torch.randperm(4), torch.randn(4, 4))
    library, report = build(function, *args, flags=["--rules", tmp_path / "add.rules"])
    assert_agrees(function, library, *args)
    library(*args)
    assert addresses[-2:] == [args[0].data_ptr()] * 2
    assert report["arena_bytes"] == 0


def test_a_graph_that_still_holds_in_place_ops(tmp_path):
    def tensor(name, sizes, strides, offset=0):
        kind = {"dtype": "float32", "sizes": sizes, "strides": strides, "offset": offset}
        return {"name": name, "type": kind}

    def node(op, args, *result):
        return {"op": op, "args": args, "results": [tensor(*result)]}

    nodes = [
        node("aten.select.int", ["%x", 0, 1], "row", [3], [1], 3),
        node("aten.select.int", ["%x", 1, 2], "column", [2], [3], 2),
        node("aten.neg.default", ["%row"], "before", [3], [1]),
        node("aten.add_.Tensor", ["%column", 10], "added", [2], [3], 2),
        node("aten.lgamma_.default", ["%row"], "logged", [3], [1], 3),
        node("aten.mul.Tensor", ["%added", 2], "after", [2], [1]),
    ]
    outputs = [{"value": name} for name in ("before", "after", "logged")]
    forward = {"inputs": [tensor("x", [2, 3], [3, 1])], "nodes": nodes, "outputs": outputs}
    document = json.dumps({"format": "graphopt", "version": 1, "forward": forward})
    subprocess.run(["graphopt", "-", "-o", tmp_path / "a.so"], input=document.encode(), check=True)

    def function(x):
        before, added, logged = -x[1], x[:, 2].add_(10), x[1].lgamma_()
        return before, added * 2, logged

    library = graphopt.load(tmp_path / "a.so")
    assert_agrees(function, lambda x: tuple(library(x)), torch.rand(2, 3))


def test_inputs_that_overlap_only_at_run_time_are_refused(build):
    library, _ = build(lambda a, b: a.add_(b) * 2, torch.ones(4), torch.ones(4))
    x = torch.ones(5)
    with pytest.raises(RuntimeError, match="share memory"):
        library(x[1:], x[:-1])
    assert x.tolist() == [1] * 5


def random_program(seed):
    """Views of, and writes to, two 6 x 6 inputs and what is computed from them."""
    choose = random.Random(seed).choice
    names, lines = ["a", "b"], []
    for step in range(9):
        x, y = choose(names), choose(names)
        part = choose(["[1:4]", "[::2]", ".T[3:]", "[:, 1::2].T"])
        lines.append(
            choose(
                [
                    *(f"v{step} = {x}.T", f"v{step} = {x}.clone()", f"v{step} = {x} * 0.5 - {y}"),
                    *(f"v{step} = {x}.softmax(0) @ {y}", f"v{step} = {x}.add_({y}.sum(0).sin())"),
                    *(f"{x}{part}.mul_(-2)", f"{x}{part}.copy_({y}[3:].clone())", f"{x}[2] = 1"),
                    *(f"{x}.copy_({y}.flip(1))", f"{x}.index_add_(1, index, {y}[:, :2].clone())"),
                    f"foo_({x}{part}, index, {y}[:2].clone(), 0)",
                ]
            )
        )
        if lines[-1].startswith(f"v{step} ="):
            names.append(f"v{step}")
    results = f"{choose(names)}, {choose(names)}[1:], {names[-1]} + {choose(names)}"
    return "\n    ".join(["def program(a, b, index):", *lines, f"return {results}"])


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_of_views_and_writes(build, seed):
    scope = {"foo_": foo_}
    exec(random_program(seed), scope)
    args = (torch.randn(6, 6), torch.randn(6, 6), torch.tensor([2, 0]))
    expected, expected_facts = observe(scope["program"], args)
    found, facts = observe(build(scope["program"], *args)[0], args)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    # PyTorch's own functionalization does not keep the strides of an updated intermediate.
    assert facts | {"result": None} == expected_facts | {"result": None}

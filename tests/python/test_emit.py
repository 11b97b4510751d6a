"""The optimized graph as output: for the CLI again, for FX, and for other compilers."""

import copy
import json
import operator

import pytest
import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

import graphopt
import workloads
from agreement import assert_agrees, leaf
from cli import refusal, succeed
from conftest import SCHEMA
from test_examples import EXAMPLES, example


class Checked(torch.fx.Interpreter):
    """Compares each node's meta["val"] with what it gives at the example sizes."""

    def run_node(self, node):
        result = super().run_node(node)
        if isinstance(result, Tensor):
            fake = node.meta["val"]

            def hinted(values):
                return [x.node.hint if isinstance(x, torch.SymInt) else x for x in values]

            def steps(tensor):
                return [
                    step
                    for step, n in zip(hinted(tensor.stride()), result.shape, strict=True)
                    if n > 1
                ]

            assert (fake.dtype, hinted(fake.shape)) == (result.dtype, [*result.shape]), node
            assert result.numel() == 0 or steps(fake) == steps(result), node
        return result


def run_pair(graphs, inputs, runner=lambda module: module):
    """The outputs, and the gradients of the sum of their squares' halves."""
    with torch.no_grad():
        results = runner(graphs.forward)(*inputs)
        outputs, saved = results[: graphs.output_count], results[graphs.output_count :]
        if graphs.backward is None:
            return outputs, ()
        return outputs, runner(graphs.backward)(
            *saved, *(outputs[n].clone() for n in graphs.tangents)
        )


def eager_pair(function, args, inputs):
    outputs = torch.utils._pytree.tree_leaves(function(*args))
    if ends := [y for y in outputs if y.requires_grad]:
        torch.autograd.backward(ends, [y.detach() for y in ends])
    return outputs, [x.grad for x in inputs] if ends else ()


def ops_in(path):
    document = json.loads(path.read_text())
    SCHEMA.validate(document)
    phases = [document["forward"], document.get("backward", {"nodes": []})]
    return {node["op"] for phase in phases for node in phase["nodes"]}


def is_core(name):
    return torch.Tag.core in operator.attrgetter(name)(torch.ops).tags


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_a_workload_is_emitted_stably_and_rebuilt_as_fx(name, tmp_path):
    model, args = workloads.bert(dropout=0) if name == "bert" else workloads.WORKLOADS[name]()
    # In double precision, no ReLU flips by rounding.
    model, args = model.double(), [x[:2].double() if x.is_floating_point() else x[:2] for x in args]
    graphopt.export(model, args, tmp_path / "in.json")
    for form in ("ir", "json"):
        first, second = tmp_path / f"first.{form}", tmp_path / f"second.{form}"
        succeed(tmp_path / "in.json", "-o", first, "--emit", form)
        succeed(first, "-o", second, "--emit", form)
        assert first.read_bytes() == second.read_bytes()
    assert all(op.startswith("aten.") for op in ops_in(first))
    succeed(tmp_path / "in.json", "-o", second, "--emit=json", "--opset=core")
    assert all(map(is_core, ops_in(second)))

    eager = copy.deepcopy(model)
    expected = eager_pair(eager, args, [*eager.parameters(), *eager.buffers(), *args])
    for path in (first, second):
        ours = copy.deepcopy(model)
        inputs = [*ours.parameters(), *ours.buffers(), *args]
        found = run_pair(graphopt.to_fx(path), inputs, lambda module: Checked(module).run)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close([*ours.buffers()], [*eager.buffers()])


def slices(x, y):
    z = x.clone()
    z[:, 1::2] *= y[:, 1::2].tanh()
    y[0] = 1
    return F.pad(z, (1, 2)).roll(1, 1).tril(), F.hardswish(x)[0] + x.max()


def attention(x, y):
    q = x.unsqueeze(0).unsqueeze(0).repeat(1, 4, 1, 1)
    k = (x * y).expand(1, 2, -1, -1).contiguous()
    return F.scaled_dot_product_attention(q, k, k.sin(), is_causal=True, enable_gqa=True)


def on_data(x, y):
    return torch.cond(y.sum() > 0, lambda t: t.sin().t(), lambda t: t.t() * t.shape[0], (x,)), x[
        y > 0
    ]


@pytest.mark.parametrize("opset", ["whole", "aten", "core"])
@pytest.mark.parametrize("function", [slices, attention, on_data])
def test_a_symbolic_pair_is_rebuilt_for_other_sizes(function, opset, tmp_path):
    source, path = tmp_path / "in.json", tmp_path / "out.json"
    graphopt.export(function, (leaf(3, 6), torch.randn(3, 6)), source, dynamic=({0: "n"}, {0: "n"}))
    succeed(source, "-o", path, "--emit=json", f"--opset={opset}")
    ops = {op for op in ops_in(path) if "bind_size" not in op and "higher_order" not in op}
    assert all(is_core(op) if opset == "core" else op.startswith("aten.") for op in ops)
    graphs = graphopt.to_fx(path)
    assert isinstance(next(iter(graphs.forward.graph.nodes)).meta["val"].shape[0], torch.SymInt)
    least = 1 if function is attention else 2
    for rows in (5, 1) if least == 1 else (5,):
        x = torch.arange(rows * 6.0).view(rows, 6)
        ours, theirs = ([x.sin().requires_grad_(), x.cos()] for _ in range(2))
        torch.testing.assert_close(
            (run_pair(graphs, ours), ours), (eager_pair(function, theirs, theirs), theirs)
        )
    with pytest.raises(RuntimeError, match=f"n >= {least}"):
        graphs.forward(torch.randn(least - 1, 6), torch.randn(least - 1, 6))


def test_an_op_outside_core_aten_is_named(tmp_path):
    graphopt.export(lambda x: x.cumprod(0), (torch.randn(3),), tmp_path / "in.json")
    error = refusal(3, tmp_path / "in.json", "-o", "-", "--emit=json", "--opset=core")
    assert "'Core ATen' has no way down" in error
    assert "aten.cumprod" in error


def step(model, run, x):
    y = run(x)
    return y, torch.autograd.grad(y.square().mean(), list(model.parameters()))


def train_with_inductor(model, width, rules, dynamic):
    """Yields each batch's sizes, and those of the tensors that are saved for it."""
    reports = []
    options = {"rules": [EXAMPLES / rules], "compiler": "inductor", "on_report": reports.append}
    compiled = torch.compile(model, backend="graphopt", dynamic=dynamic, options=options)
    for sizes in ((3, 8), (5, 14)) if dynamic else ((3, 8),):
        x = torch.randn(*sizes, width)
        y = compiled(x)
        saved = [tensor.shape for tensor in y.grad_fn.saved_tensors]
        torch.testing.assert_close(step(model, compiled, x), step(model, model, x))
        yield sizes, saved
    (report,) = reports
    assert len(report["custom_ops"]) == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_packed_tensor_trains_with_inductor(dynamic):
    model = example("pack_attention/run.py").SelfAttention()
    for (b, s), saved in train_with_inductor(model, 64, "pack_attention/pack.rules", dynamic):
        assert (b, s // 2, 2, 64) in saved


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_replaced_module_trains_with_inductor(dynamic):
    model = example("replace_attention/run.py").Block()
    for (b, s), saved in train_with_inductor(
        model, 48, "replace_attention/by_class.rules", dynamic
    ):
        assert (b, 3, s, s) not in saved


def test_inductors_cache_notices_a_changed_rule(tmp_path):
    rules, x = tmp_path / "swap.rules", torch.randn(8)
    hits = []
    for function in (torch.cos, torch.tanh, torch.cos):
        torch.compiler.reset()
        counters.clear()
        rules.write_text(f"rule swap(x):\n    match sin(x)\n    replace {function.__name__}(x)\n")
        compiled = torch.compile(
            lambda x: x.sin(),
            backend="graphopt",
            options={"rules": [rules], "compiler": "inductor"},
        )
        torch.testing.assert_close(compiled(x), function(x))
        hits.append(counters["inductor"]["fxgraph_cache_hit"])
    assert hits[2] == 1


def test_any_pair_of_compilers_gets_the_graphs():
    seen = {}

    def compiler(phase):
        def compile_module(module, example_inputs):
            seen[phase] = {node.target for node in module.graph.nodes}
            return module.forward

        return compile_module

    def function(x, total):
        total.add_(x.detach())
        return F.silu(x), x.shape[0] * 2

    options = {"compiler": (compiler("forward"), compiler("backward")), "opset": "core"}
    compiled = torch.compile(function, backend="graphopt", dynamic=True, options=options)
    for size in (3, 4):
        assert_agrees(function, compiled, leaf(size, 5), torch.randn(size, 5))
    assert torch.ops.aten.sigmoid.default in seen["forward"]
    assert torch.ops.aten.silu_backward.default not in seen["backward"]
    with torch.no_grad():
        assert_agrees(function, compiled, torch.randn(6, 5), torch.randn(6, 5))


@pytest.mark.parametrize("opset", ["whole", "aten"])
def test_a_pair_on_fake_cuda_tensors_is_rewritten(opset, tmp_path):
    example("pack_attention/run.py")
    rules = tmp_path / "pack.rules"
    declarations = (EXAMPLES / "pack_attention/pack.rules").read_text().partition("rule ")[0]
    rules.write_text(
        declarations
        + "rule pack(x):\n    match y = tanh(x)\n"
        + "    pack p = patches::pack(y)\n    unpack patches::unpack(p)\n"
        + "rule shift(x):\n    match sin(x)\n    replace x + ones([4])\n"
    )
    with FakeTensorMode():
        x = torch.randn(2, 8, 6, 4, device="cuda", requires_grad=True)
    graphopt.export(
        lambda x: x.tanh().sin().softmax(-1), (x,), tmp_path / "in.json", dynamic=({1: "s"},)
    )
    flags = [
        "--emit=json",
        f"--opset={opset}",
        "--rules",
        rules,
        "--expect=pack=1",
        "--expect=shift=1",
    ]
    succeed(tmp_path / "in.json", "-o", tmp_path / "out.json", *flags)
    graphs = graphopt.to_fx(tmp_path / "out.json")
    for module in (graphs.forward, graphs.backward):
        values = [node.meta.get("val") for node in module.graph.nodes]
        assert {value.device.type for value in values if isinstance(value, Tensor)} == {"cuda"}
    (packed,) = graphs.forward.graph.find_nodes(
        op="call_function", target=torch.ops.patches.pack.default
    )
    b, s, n, d = packed.meta["val"].shape
    assert (b, s.node.hint, n, d) == (2, 4, 3, 16)
    (unpack,) = graphs.backward.graph.find_nodes(
        op="call_function", target=torch.ops.patches.unpack.default
    )
    assert str(unpack.args[0].meta["val"].shape) == str(packed.meta["val"].shape)
    assert "on device cuda" in refusal(3, tmp_path / "in.json", "-o", tmp_path / "out.so")


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x):
        ctx.factor = factor
        return x * factor

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient * ctx.factor


def test_backward_without_the_gpu_is_autograds_own(exported):
    def function(x, w, bias):
        y = Doubled.apply(2, x @ w + bias.double())
        first, second = y.chunk(2, -1)
        return (first * second.sum(0)).float() + x[:, :2], y.exp()

    def nodes(device):
        with FakeTensorMode():
            args = [
                torch.randn(sizes, device=device, requires_grad=True)
                for sizes in ((3, 5), (5, 4), (4,))
            ]
        document = exported(function, args, dynamic=({0: "n"},))
        return [(node["op"], node["args"]) for node in document["backward"]["nodes"]]

    assert nodes("cuda") == nodes("cpu")


def test_a_triton_op_comes_back_with_its_types(tmp_path):
    triton = pytest.importorskip("triton")
    tl = triton.language

    @triton.jit
    def swiglu_kernel(gate, up, out, count, block: tl.constexpr):
        at = tl.program_id(0) * block + tl.arange(0, block)
        x = tl.load(gate + at, at < count).to(tl.float32)
        tl.store(out + at, x * tl.sigmoid(x) * tl.load(up + at, at < count), at < count)

    @torch.library.triton_op("on_gpu::swiglu", mutates_args=())
    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        out, blocks = torch.empty_like(gate), ((gate.numel() + 255) // 256,)
        torch.library.wrap_triton(swiglu_kernel)[blocks](gate, up, out, gate.numel(), 256)
        return out

    graph, rules, rewritten = (tmp_path / name for name in ("in.json", "r.rules", "out.json"))
    rules.write_text("""
op on_gpu::swiglu(Tensor gate, Tensor up) -> Tensor:
    return std::swiglu(gate, up)
rule swiglu(gate, up):
    match   std::swiglu(gate, up)
    replace on_gpu::swiglu(gate.contiguous(), up.contiguous())
""")
    with FakeTensorMode():
        x = torch.randn(6, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def gated(x):
        gate, up = x.chunk(2, -1)
        return (torch.nn.functional.silu(gate) * up).float().sum(-1)

    graphopt.export(gated, (x,), graph, dynamic=({0: "rows"},))
    graphopt.compile(graph, rewritten, rules=[rules], flags=["--emit=json"], expect={"swiglu": 1})
    graphs = graphopt.to_fx(rewritten)
    target = torch.ops.on_gpu.swiglu.default
    (call,) = graphs.forward.graph.find_nodes(op="call_function", target=target)
    found, rows = call.meta["val"], call.args[0].meta["val"].shape[0]
    assert (found.device.type, found.dtype, found.stride()) == ("cuda", torch.bfloat16, (8, 1))
    assert isinstance(rows, torch.SymInt)
    assert str(found.shape) == str(torch.Size([rows, 8]))
    *_, gradient = graphs.backward.graph.output_node().args[0]
    assert (gradient.meta["val"].dtype, gradient.meta["val"].shape[1]) == (torch.bfloat16, 16)

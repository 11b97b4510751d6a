"""Each effect of a .pt2 or TorchScript model is in its graph, or the model is refused."""

import copy
import math

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import graphopt
from cli import refusal, succeed
from releases import traces_group_norm_rightly

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

X = torch.tensor([1.0, 2.0])


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(kind, model, *args):
    """Returns the CLI's arguments that read the file."""
    if kind == "exported":
        torch.export.save(torch.export.export(model, args), "model.pt2")
        return ["model.pt2"]
    if kind == "traced":
        torch.jit._trace.trace(model, args, check_trace=False).save("model.pt")
    else:
        torch.jit._script.script(model).save("model.pt")
    hints = []
    for position, x in enumerate(args):
        layout = "" if x.is_contiguous() else ":channels_last"
        hints.append(f"--shape={position}={'x'.join(map(str, x.shape))}{layout}")
    return ["model.pt", *hints]


def as_pytorch_loads(kind):
    """Capture runs the model, so the state in the file need not be the initial one."""
    if kind == "exported":
        return torch.export.load("model.pt2").module()
    return torch.jit._serialization.load("model.pt")


def compiled(*arguments):
    succeed(*arguments, "-o", "out.so")
    return graphopt.load("./out.so")


def refused(*arguments):
    return refusal(3, *arguments, "-o", "-", "--emit=ir")


def assert_same_calls(library, model, *args):
    for _ in range(3):
        with torch.no_grad():
            expected = model(*copy.deepcopy(args))
        torch.testing.assert_close(library(*copy.deepcopy(args)), expected, rtol=1e-5, atol=1e-5)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.held = [torch.zeros(2)]
        self.register_buffer("total", torch.ones(2))

    def forward(self, x):
        return self.function(self, x)


class Constants(nn.Module):
    """State that is no buffer."""

    def __init__(self):
        super().__init__()
        self.small, self.large = [torch.zeros(2)], {"rows": torch.zeros(600, 2)}
        self.count = torch.tensor(7)
        grid = torch.arange(6.0).view(3, 2)
        self.views = [grid, grid[1], grid[:, 0]]

    def forward(self, x):
        before = x * self.count
        self.count.add_(2)
        self.large["rows"][5] += self.small[0].add_(x)
        self.views[1].mul_(x)
        return before, self.large["rows"].sum(0), self.views[0] * 1, self.views[2].cumsum(0)


@pytest.mark.parametrize("kind", ["exported", "traced", "scripted"])
def test_a_written_constant_is_state(kind):
    class Scriptable(Constants):
        def forward(self, x):
            self.large["rows"][5].add_(self.small[0].add_(x))
            self.views[-2] *= x
            return self.large["rows"].sum(0), self.views[0] * 1, self.views[2].cumsum(0)

    model = Scriptable() if kind == "scripted" else Constants()
    assert_same_calls(compiled(*save(kind, model, X)), as_pytorch_loads(kind), X)


class Overlapping(nn.Module):
    def __init__(self):
        super().__init__()
        memory = torch.frombuffer(bytearray(b"HUSH" * 16), dtype=torch.float32)
        memory[2:5], memory[8:12] = torch.arange(3.0), 1
        self.register_buffer("left", memory[2:4])
        self.register_buffer("right", memory[3:5])
        self.register_buffer("apart", memory[8:12:2])
        pair = torch.zeros(2, 2)
        self.register_buffer("keys", pair[:, 0])
        self.register_buffer("values", pair[:, 1])

    def forward(self, x):
        self.left.add_(x)
        self.right.mul_(2)
        self.keys.add_(self.left)
        self.values.sub_(x)
        return self.left + self.apart, self.right * 1, self.keys * self.values


@pytest.mark.parametrize("kind", ["exported", "scripted"])
def test_buffers_that_share_a_storage_see_each_others_writes(kind, tmp_path):
    arguments = save(kind, Overlapping(), X)
    library, model = compiled(*arguments), Overlapping()
    assert_same_calls(library, model, X)
    torch.testing.assert_close(library.weights["values"], model.values)
    succeed(*arguments, "--emit=json", "-o", "out.json")
    for name in ("out.so", "out.json", "out.safetensors"):
        assert b"HUSH" not in (tmp_path / name).read_bytes()


@pytest.mark.parametrize("kind", ["exported", "traced"])
def test_outputs_hold_neither_neighbours_nor_folders(kind, tmp_path):
    table = torch.frombuffer(bytearray(b"HUSH" * 4000), dtype=torch.float32).view(-1, 2)
    table[5], table[100:1300:2] = 1, 2
    source = tmp_path / "payroll (folder)" / "layers.py"
    scope = {"row": table[5], "rows": table[100:1300:2]}
    exec(compile("def f(_, x): return x * row + rows", source, "exec"), scope)
    arguments = save(kind, Calling(scope["f"]), X)
    for form in ("json", "source"):
        succeed(*arguments, f"--emit={form}", "-o", f"out.{form}", "--report=out.html")
    for path in tmp_path.glob("out.*"):
        for secret in (b"HUSH", b"payroll", b"folder)", bytes(tmp_path.parent), b"tests/python"):
            assert secret not in path.read_bytes(), path


def test_a_constant_gets_the_name_of_the_buffer_that_it_is():
    model = Calling(lambda self, x: self.held[0].add_(x) * 1)
    model.register_buffer("cache", model.held[0], persistent=False)
    library = compiled(*save("exported", model, X))
    library(X)
    library.weights["cache"].mul_(10)
    torch.testing.assert_close(library(X), 11 * X)


def test_sharing_that_the_file_forgot_is_refused():
    model = Calling(lambda self, x: self.held[0].add_(x) + self.total)
    model.held = [model.total]
    assert "seem to have shared memory" in refused(*save("exported", model, X))
    model.held = [model.total[:1]]
    model.function = lambda self, x: self.total.add_(x) + self.held[0]
    assert "seem to have shared memory" in refused(*save("traced", model, X))


def reshapes_its_own(_, x):
    y, grown = x * 2, torch.empty(0)
    same, view = y, y[:1]
    y.unsqueeze_(0).t_()
    grown.resize_as_(y).copy_(y)
    first = same * 1
    y.set_(grown)
    grown.add_(1)
    return first, same * 1, view * 1, grown


@pytest.mark.parametrize("kind", ["exported", "traced"])
def test_an_intermediate_may_change_its_shape_and_storage(kind):
    model = Calling(reshapes_its_own)
    assert_same_calls(compiled(*save(kind, model, X)), model, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.total.unsqueeze_(0) + x,
        lambda self, x: self.total.set_(x * 2) * 1,
        lambda _, x: x.swapaxes_(0, 0) * 1,
    ],
)
def test_an_exported_change_of_lasting_metadata_is_refused(function):
    assert "the strides or the storage" in refused(*save("exported", Calling(function), X.clone()))


def script_with(body):
    module = type("Fresh", (Holder,), {})()  # Instances of one class share their methods.
    module.define("def forward(self, x):\n  " + body.replace("; ", "\n  ") + "\n")
    module.save("model.pt")
    return "model.pt"


class Holder(torch.jit.ScriptModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.register_buffer("count", torch.zeros(1, dtype=torch.long))
        self.register_buffer("gaps", torch.arange(8.0)[2::2])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return self.count.resize_(3) + 1", "the strides or the storage"),
        ("return (x * 2).resize_(1)", "resized in place"),
        ("y = x * 2; torch.add(x, 1, out=y[:0]); return y", "shares its storage"),
        ("return (x * 2).set_()", "the strides or the storage"),
        ("return x.requires_grad_() * 1", "require a gradient"),
        ("x.retain_grad(); return x", "a graph cannot hold"),
        ("self.weight.grad.add_(x); return x", "prim::grad"),
        ("(self.weight * x).sum().backward(); return x", "backward"),
        ("torch.manual_seed(1); return x + torch.rand(2)", "torch.manual_seed"),
        ("return torch.rand([2], generator=torch.Generator())", "torch.manual_seed"),
        ("torch.set_grad_enabled(False); return x", "no_grad"),
        ("return x if torch.is_grad_enabled() else -x", "depends on its caller"),
        ("return x if x.requires_grad else -x", "depends on its caller"),
        ("torch.save(self.count, 'state.pt'); return x", "aten::save"),
        ("return x * int(self.count)", "depends on the values"),
        ("return x * self.count.item()", "depends on the values"),
        ("return x if bool(self.count) else -x", "depends on the values"),
        ("n: List[int] = self.count.tolist(); return x * n[0]", "depends on the values"),
        ("return x * len(str(self.count))", "aten::str"),
        ("return x * x.storage_offset()", "not known before the call"),
        ("return self.gaps.as_strided([2], [1]) + x", "lies in memory"),
        ("self.gaps.contiguous().add_(1); return x", "lies in memory"),
    ],
)
def test_a_scripts_effect_that_no_graph_holds_is_refused(body, message, tmp_path):
    assert message in refused(script_with(body), "--shape=0=2")
    assert not (tmp_path / "state.pt").exists()


def test_a_script_cannot_replace_a_tensor_in_its_list():
    class Replacing(Constants):
        def forward(self, x):
            self.small[0] = self.small[0] + x
            return x

    assert "changes its attribute 'small'" in refused(*save("scripted", Replacing(), X))


def test_a_write_that_eager_would_not_cast_is_an_error():
    path = script_with("return self.count.add_(0.5) + x")
    assert "does not store" in refusal(2, path, "--shape=0=2", "-o", "-")


def test_equal_zeros_are_not_taken_for_shared_memory():
    model = Calling(lambda self, x: self.norms(x[None]) + self.held[0].add_(x))
    model.norms = nn.Sequential(nn.LayerNorm(2), nn.BatchNorm1d(2)).eval()
    succeed(*save("exported", model, X), "-o", "-", "--emit=ir")


def test_a_norm_keeps_its_running_statistics():
    model = nn.InstanceNorm1d(2, track_running_stats=True)
    x = torch.randn(3, 2, 4)
    library = compiled(*save("scripted", model, x))
    assert_same_calls(library, model, x)
    torch.testing.assert_close(library.weights["running_mean"], model.running_mean)


def doubled(module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (args[0] * 2,)


def shifted(module, args: tuple[Tensor]) -> Tensor:
    return args[0] + 1


def counted(module, args: tuple[Tensor], out: Tensor) -> None:
    module.calls.add_(1)


def with_input(module, args: tuple[Tensor], out: Tensor) -> Tensor:
    return out * module.calls + args[0]


class Hooked(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("calls", torch.zeros(()))
        for hook in (doubled, shifted):
            self.register_forward_pre_hook(hook)
        for hook in (with_input, counted):
            self.register_forward_hook(hook)

    def forward(self, x):
        with torch.no_grad():
            sizes: list[int] = torch.tensor([3, 1]).tolist()
            x.data.unsqueeze_(0)
            return self.inner(x) * (sizes[1] if torch.is_grad_enabled() else sizes[0])


def test_a_scripts_hooks_run_in_their_order():
    model = Hooked(Hooked(nn.Tanh()))
    assert_same_calls(compiled(*save("scripted", model, X)), model, X)


def test_pytorchs_own_scripted_modules_may_ask_about_gradients():
    model, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(2, 3, 8)
    assert "aten.native_layer_norm" in succeed(
        *save("scripted", model, x), "-o", "-", "--emit=ir", "--opset=whole"
    )


@pytest.mark.parametrize("sizes", ["L", "10"])
def test_traced_sizes_round_as_in_the_file(sizes):
    def function(_, x):
        n = x.shape[-1]
        once = F.interpolate(x, scale_factor=0.7, recompute_scale_factor=True)
        twice = F.interpolate(once, scale_factor=1.3, recompute_scale_factor=True)
        thirds, in_double = (n / 3 * 0.9).long(), (n * 0.7).long()
        return once, twice, x[..., :thirds], x[..., :in_double], x * n**-0.5

    torch.jit._trace.trace(Calling(function), torch.ones(1, 1, 16), check_trace=False).save(
        "model.pt"
    )
    library, trace = (
        compiled("model.pt", f"--shape=0=1x1x{sizes}"),
        torch.jit._serialization.load("model.pt"),
    )
    with torch.jit.optimized_execution(False):
        for length in range(4, 400) if sizes == "L" else [10]:
            x = torch.randn(1, 1, length)
            torch.testing.assert_close(library(x), trace(x))


class Normalized(nn.Module):
    def forward(self, x):
        y = F.group_norm(x, 2)
        y.reshape(2, -1).zero_()
        y.flatten(2).add_(1)
        y.to(memory_format=torch.channels_last).mul_(2)
        return y


@pytest.mark.parametrize("kind", ["exported", "scripted"])
def test_a_write_through_a_reshape_follows_eagers_strides(kind):
    x = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    assert_same_calls(compiled(*save(kind, Normalized(), x)), Normalized(), x)


def test_strides_that_export_got_wrong_are_refused():
    def function(_, x):
        y = F.group_norm(x, 2)
        return y.as_strided(y.shape, y.stride()) * 1

    x = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    if not traces_group_norm_rightly():
        assert "lies in memory" in refused(*save("exported", Calling(function), x))
        x = x.contiguous()
    assert_same_calls(compiled(*save("exported", Calling(function), x)), Calling(function), x)


def test_a_hint_cannot_move_what_a_view_writes_to():
    def function(_, x):
        y = x * 2
        y[:, 0] += 1
        return y

    arguments = save("exported", Calling(function), torch.randn(2, 4, 3, 3))
    assert "lies in memory" in refused(*arguments, "--shape=0=2x4x3x3:channels_last")


def test_a_script_sees_eagers_strides():
    body = "y = torch.group_norm(x, 2); return y.stride(), y.is_contiguous(), self.gaps.stride(0)"
    library = compiled(script_with(body), "--shape=0=2x4x3x3:channels_last")
    x = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    assert library(x) == ([36, 1, 12, 4], False, 2)


def test_a_copy_that_is_a_view_at_size_one_is_guarded():
    body = "y = x * 2; y.transpose(1, 2).contiguous().zero_(); return y"
    library = compiled(script_with(body), "--shape=0=BxTx3")
    torch.testing.assert_close(library(torch.ones(1, 2, 3)), torch.full((1, 2, 3), 2.0))
    with pytest.raises(RuntimeError, match="copies only for some sizes"):
        library(torch.ones(2, 1, 3))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_an_exported_program_keeps_its_default_dtype(dtype):
    model = Calling(lambda _, i: (torch.ones(1) + i, i / 7, i * math.pi, F.sigmoid(i)))
    i = torch.tensor([2**24 + 1])
    torch.set_default_dtype(dtype)
    try:
        arguments, expected = save("exported", model, i), model(i)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(compiled(*arguments)(i), expected)

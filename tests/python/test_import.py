"""TorchScript and .pt2 files as input, and hints for the sizes of any input."""

import json
import re
import shutil
import subprocess
import zipfile
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional as F

import graphopt
import workloads
from cli import refusal, succeed
from releases import RELEASE

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


@pytest.fixture
def saved(tmp_path):
    """Saves a model in one of the formats, under a name that does not say which."""

    def save(kind, model, *args, decompose=False, **options):
        path = tmp_path / f"{kind}.model"
        if kind == "exported":
            program = torch.export.export(model, args, **options)
            with path.open("wb") as file:
                torch.export.save(program.run_decompositions() if decompose else program, file)
        elif kind == "traced":
            torch.jit._trace.trace(model, args, strict=False, check_trace=False).save(path)
        else:
            torch.jit._script.script(model).save(path)
        return path

    return save


def hints(*shapes):
    return [f"--shape={shape}" for shape in shapes]


def loaded(path, *shapes):
    succeed(path, "-o", path.with_suffix(".so"), *hints(*shapes))
    return graphopt.load(path.with_suffix(".so"))


def emitted(path, *shapes, flags=()):
    return succeed(path, "-o", "-", "--emit=ir", *hints(*shapes), *flags)


def nodes(text):
    return re.findall(r"^  %\w+: (\w+\[.*?\]).*? = (\S+?)\(", text, re.MULTILINE)


def assert_same(model, compiled, *args, **kwargs):
    with torch.no_grad():
        expected = model(*args, **kwargs)
    torch.testing.assert_close(compiled(*args, **kwargs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("hint", "result"),
    [("0=1x3x224x224", "f32[1, 8, 222, 222]"), ("0=Nx3xHxW", "f32[N, 8, H - 2, W - 2]")],
)
def test_a_traced_convolution_is_one_typed_node(hint, result, saved):
    path = saved("traced", nn.Conv2d(3, 8, 3), torch.randn(1, 3, 9, 9))
    assert nodes(emitted(path, hint)) == [(result, "aten.convolution")]


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return self.model(pixels).logits


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        config = hf.BertConfig(
            num_hidden_layers=2,
            hidden_size=64,
            intermediate_size=96,
            num_attention_heads=4,
            vocab_size=99,
        )
        self.bert = hf.BertModel(config)

    def forward(self, ids, mask):
        result = self.bert(ids, attention_mask=mask)
        return result.last_hidden_state, result.pooler_output


@pytest.mark.parametrize("kind", ["traced", "exported"])
def test_resnet18_matches_eager_at_several_batch_sizes(kind, saved):
    model = Logits(workloads.resnet18()[0].model)
    model(torch.randn(4, 3, 64, 64))  # so that the running statistics are not trivial
    options = {"dynamic_shapes": ({0: Dim("batch", max=64)},)} if kind == "exported" else {}
    path = saved(kind, model.eval(), torch.randn(2, 3, 64, 64), **options)
    compiled = loaded(path, "0=Nx3x64x64")
    for batch in (1, 3):
        assert_same(model, compiled, torch.randn(batch, 3, 64, 64))


@pytest.mark.parametrize("kind", ["traced", "exported"])
def test_bert_matches_eager_at_several_lengths(kind, saved):
    def batch(count, length):
        mask = torch.arange(length) < torch.randint(2, length, (count, 1))
        return torch.randint(99, (count, length)), mask.long()

    model = Encoder().eval()
    sizes = {0: Dim("batch"), 1: Dim("length", max=512)}
    options = {"dynamic_shapes": (sizes, sizes)} if kind == "exported" else {}
    compiled = loaded(saved(kind, model, *batch(2, 9), **options), "ids=BxS", "mask=BxS")
    for sizes in ((1, 5), (3, 17)):
        assert_same(model, compiled, *batch(*sizes))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])

    def forward(self, x: Tensor, scale: Tensor | None = None, repeats: int = 2):
        assert x.size(0) < 100 and x.size(1) == 6  # noqa: PT018
        for layer in self.layers:
            x = F.dropout(layer(x), 0.5, self.training).relu_()
        if x.size(0) > 4:
            x = x[: x.size(0) // 2] * (x.size(0) ** -0.5)
        for step in range(repeats):
            x[:, step] += 1
        return x if scale is None else x * scale


def test_hints_resolve_a_branch_on_sizes(saved):
    model = Branching().eval()
    path = saved("scripted", model)
    for rows in (3, 8):
        assert_same(model, loaded(path, f"x={rows}x6"), torch.randn(rows, 6))
    compiled = loaded(path, "x=N~8x6", "scale=6", "repeats=3")
    assert_same(model, compiled, torch.randn(11, 6), torch.randn(6), 3)
    with pytest.raises(RuntimeError, match=r"branches at test_import\.py:\d+"):
        compiled(torch.randn(4, 6), torch.randn(6))
    with pytest.raises(RuntimeError, match="checks its sizes"):
        compiled(torch.randn(100, 6), torch.randn(6))
    assert re.search(
        r"test_import\.py:\d+: .*4 < N.*\n.*N~", refusal(3, path, "-o", "-", "--shape=0=Nx6")
    )
    assert "raises an exception" in refusal(2, path, "-o", "-", "--shape=0=3x7")


class OnData(nn.Module):
    def forward(self, x):
        if bool(x.sum() > 0):
            return x
        return -x


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("model", "message"), [(OnData, "depends on the values"), (Forgetful, "attribute 'calls'")]
)
def test_what_no_graph_can_hold_is_refused_at_its_line(model, message, saved):
    line = model.forward.__code__.co_firstlineno + 1
    error = refusal(3, saved("scripted", model()), "-o", "-", "--shape=0=3")
    assert f"test_import.py:{line}:" in error
    assert message in error


def test_a_missing_hint_lists_the_inputs_and_the_flag(saved):
    class Two(nn.Module):
        def forward(self, image, ids):
            return image.sum() + ids

    path = saved("traced", Two(), torch.randn(2, 5), torch.arange(7))
    error = refusal(2, path, "-o", "-", "--shape=image=2x5")
    assert "0: image" in error
    assert "1: ids (Tensor) has none" in error
    assert "add --shape ids=7:i64" in error


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("total", torch.zeros(2, 4), persistent=False)
        self.table = torch.arange(8.0).view(2, 4).t()

    def forward(self, x: Tensor, extra: dict[str, Tensor]):
        y = self.second(self.norm(self.first(x)))
        self.total[1] += y.detach().sum(0)
        x[0].mul_(extra["gain"])
        fresh = torch.tensor([1.0, 2.0])
        if torch.jit.is_tracing():  # A trace would store the literal as it ends up.
            fresh = fresh.clone()
        fresh += (y.detach() @ self.table).sum(0)
        return Pair(y + self.total[1], fresh)


class Traceable(Stateful):
    def forward(self, x, extra):
        return tuple(super().forward(x, extra))  # PyTorch cannot load a traced named tuple


@pytest.mark.parametrize("kind", ["traced", "scripted", "exported", "decomposed"])
def test_buffers_and_inputs_are_updated_as_in_eager(kind, saved):
    def arguments():
        return torch.arange(12.0).view(3, 4).sin(), {"gain": torch.tensor([2.0, 3, 4, 5])}

    model = Traceable() if kind == "traced" else Stateful()
    form = "exported" if kind == "decomposed" else kind
    path = saved(form, model, *arguments(), decompose=kind == "decomposed")
    compiled = loaded(path, "x=3x4", "extra.gain=4")
    assert ("first.weight" in compiled.weights) != ("second.weight" in compiled.weights)
    for _ in range(2):
        ours, theirs = arguments(), arguments()
        found = compiled(*ours)
        torch.testing.assert_close((*found, ours), (*model(*theirs), theirs), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(compiled.weights["norm.running_var"], model.norm.running_var)
    assert kind == "traced" or found.high is found[1]


class Dynamic(nn.Module):
    def forward(self, x, y, count=3, *, shift):
        with torch.no_grad():
            top = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t * t.shape[0], (x,))
        chosen = y[y > 0]
        return {
            "top": top + shift,
            "rest": (chosen * count, None, y.shape[0]),
            "area": x * x.shape[0] ** 0.5,
        }


def test_an_exported_program_keeps_its_structure_and_its_constraints(saved):
    rows = Dim("rows", min=3, max=20)
    path = saved(
        "exported", Dynamic(), torch.randn(4, 2), torch.randn(9), 3,
        kwargs={"shift": torch.ones(2)}, dynamic_shapes=({0: rows}, {0: 2 * rows + 1}, None, None),
    )  # fmt: skip
    for compiled, size in ((loaded(path), 7), (loaded(path, "y=11"), 5)):
        for sign in (1, -1):
            x = sign * torch.rand(size, 2)
            assert_same(Dynamic(), compiled, x, torch.randn(2 * size + 1), shift=torch.randn(2))
    assert "f32[2*N + 1]" in emitted(path, "x=Nx2")
    for hint, message in [
        ("x=21x2", "dim 0 of 'x' to be at most 20"),
        ("y=10", "dim 0 of 'y' was captured as 2*"),
        ("x=4x3", "dim 1 of 'x' was fixed at 2"),
        ("x=4xK", "dim 1 of 'x' was fixed at 2"),
        ("x=4", "has 2 sizes"),
        ("x=4x2:f64", "captured as f32"),
        ("z=4", "0: x\n  1: y\n  2: shift"),
    ]:
        assert message in refusal(2, path, "-o", "-", f"--shape={hint}")


def test_an_exported_guard_is_checked(saved):
    class Halves(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 3 == 1 else x - 1

    path = saved("exported", Halves(), torch.randn(4), dynamic_shapes=({0: Dim.AUTO},))
    compiled = loaded(path)
    assert_same(Halves(), compiled, torch.randn(7))
    with pytest.raises(RuntimeError, match="exported for certain sizes"):
        compiled(torch.randn(6))
    assert "exported for certain sizes" in refusal(2, path, "-o", "-", "--shape=0=6")


def test_nothing_in_an_exported_program_is_unpickled(saved, tmp_path):
    model = nn.Linear(3, 2)
    original = zipfile.ZipFile(saved("exported", model, torch.randn(1, 3)))

    def rewritten(edit):
        with zipfile.ZipFile(tmp_path / "edited.pt2", "w") as archive:
            for name in original.namelist():
                archive.writestr(name, edit(name, original.read(name)))
        return tmp_path / "edited.pt2"

    without_samples = rewritten(lambda name, data: b"junk" if "sample_inputs" in name else data)
    assert_same(model, loaded(without_samples), torch.randn(1, 3))
    pickled = rewritten(lambda _, data: data.replace(b'"use_pickle": false', b'"use_pickle": true'))
    assert "stored as a pickle" in refusal(3, pickled, "-o", "-")
    short = rewritten(lambda name, data: data[:-4] if name.endswith("weight_0") else data)
    assert "reaches outside" in refusal(2, short, "-o", "-")


def test_other_files_of_pytorchs_get_advice(saved, tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "state.pt")
    assert "no graph" in refusal(2, tmp_path / "state.pt", "-o", "-")
    whole = saved("traced", nn.ReLU(), torch.ones(2)).read_bytes()
    (tmp_path / "cut.pt").write_bytes(whole[: len(whole) // 2])
    assert "damaged" in refusal(2, tmp_path / "cut.pt", "-o", "-")
    command = ["graphopt", "-", "-o", "-", "--emit=ir", "--shape=0=2", "-q"]
    assert (
        b"aten.relu" in subprocess.run(command, input=whole, capture_output=True, check=True).stdout
    )


@pytest.mark.parametrize("form", ["json", "ir"])
def test_weights_travel_as_safetensors(form, saved, tmp_path):
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    path, graph = saved("traced", model, torch.randn(1, 3, 5, 5)), tmp_path / f"out.{form}"
    succeed(path, "-o", graph, f"--emit={form}", "--shape=0=Nx3x5x5")
    weights = graph.with_suffix(".safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(weights), dict(model.state_dict()))
    x = torch.randn(2, 3, 5, 5)
    assert_same(model, lambda x: graphopt.to_fx(graph).forward(x)[0], x)

    library = tmp_path / "elsewhere" / "renamed.so"
    library.parent.mkdir()
    succeed(graph, "-o", tmp_path / "out.so")
    shutil.move(tmp_path / "out.so", library)
    assert_same(model, graphopt.load(library), x)

    safetensors.torch.save_file({"mine": torch.ones(1)}, weights)
    assert "did not write" in refusal(2, path, "-o", graph, f"--emit={form}", "--shape=0=1x3x5x5")
    assert [*safetensors.torch.load_file(weights)] == ["mine"]
    weights.unlink()
    assert "is missing" in refusal(2, graph, "-o", "-")


@pytest.mark.parametrize("kind", ["traced", "scripted", "exported"])
def test_rules_and_keep_see_modules_and_whole_ops(kind, saved, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Softplus(), nn.LayerNorm(4))
    path, rules = saved(kind, model, torch.randn(2, 3, 4)), tmp_path / "swap.rules"
    rules.write_text(
        'rule swap(x):\n    match module(x)\n    in class "Softplus"\n    replace sin(x)\n'
    )
    flags = ["--rules", rules, "--expect=swap=1", "--keep=aten.linear", "--keep=aten.layer_norm"]
    ops = [op for _, op in nodes(emitted(path, "0=2x3x4", flags=flags))]
    assert ops == ["aten.linear", "aten.sin", "aten.layer_norm"]


def test_a_traced_size_computation_is_folded(saved):
    class Regroup(nn.Module):
        def forward(self, x, ids):
            b, s, d = x.shape
            return x.view(b * s // 2, 2 * d)[:, : d - 1] / d, ids * 0.5

    args = torch.randn(2, 3, 4), torch.arange(3)
    path = saved("traced", Regroup(), *args)
    ops = [op for _, op in nodes(emitted(path, "x=BxSx8", "ids=K"))]
    assert ops == ["aten.view", "aten.slice.Tensor", "aten.div.Tensor", "aten.mul.Tensor"]
    assert_same(Regroup(), loaded(path, "x=BxSx8", "ids=K"), torch.randn(1, 6, 8), torch.arange(5))


def test_hints_specialize_a_captured_pair(tmp_path):
    model, graph = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()), tmp_path / "in.json"
    graphopt.export(model, (torch.randn(2, 3, 7, 9),), graph, dynamic=({0: "n", 2: "h", 3: "w"},))
    text = emitted(graph, "0=5x3xSxS:channels_last")
    assert "symbol S" in text
    assert "symbol h" not in text
    # Earlier releases trace each factor of a stride as max(1, size).
    strides = "{4*S*S - 16*S + 16, 1, 4*S - 8, 4}" if RELEASE >= (2, 14) else "{"
    assert f"f32[5, 4, S - 2, S - 2]{strides}" in text
    succeed(graph, "-o", tmp_path / "out.so", "--shape=input=[5, 3, 6, 8]:float32:channels_last")
    x = torch.randn(5, 3, 6, 8).contiguous(memory_format=torch.channels_last)
    found, expected = (
        (y, torch.autograd.grad(y.square().sum(), model[0].weight))
        for y in (graphopt.load(tmp_path / "out.so", model)(x), model(x))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert "symbols" not in json.loads(
        succeed(graph, "-o", "-", "--emit=json", "--shape=0=5x3x6x8")
    )
    assert "f32[1, 4, 4, 6]" in emitted(graph, "0=1x3x6x8")
    assert "at least 1" in refusal(2, graph, "-o", "-", "--shape=0=0x3x6x8")


@pytest.mark.parametrize(
    "hint", ["3x4", "0=3x-1", "0=3xx4", "0=3:f33", "0=3:channels_last", "0=N~1"]
)
def test_a_malformed_hint_shows_the_syntax(hint):
    assert "INPUT=SIZES[:DTYPE][:FORMAT]" in refusal(2, "in.json", "-o", "-", f"--shape={hint}")


class Assorted(nn.Module):
    """Ops that need a synonym, libtorch's formula, or a trial run for their types."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular")
        self.rnn = nn.GRU(3, 2, batch_first=True)

    def forward(self, x):
        y = F.max_pool1d(self.conv(x), 2)
        y[y > 0.3] = 0.0
        window = int(torch.tensor([3, 5]).min())
        turned = torch.view_as_real(torch.view_as_complex(x.reshape(-1, window, 2)) * 1j)
        mixed = torch.einsum("nct,ncu->ntu", y, x).abs().add(1).lgamma().cummax(1)[0]
        return self.rnn(y)[0], F.interpolate(mixed, scale_factor=2.0), turned


@pytest.mark.parametrize("kind", ["traced", "scripted"])
def test_ops_without_a_definition_take_symbolic_sizes(kind, saved):
    model = Assorted().eval()
    compiled = loaded(saved(kind, model, torch.randn(2, 4, 6)), "0=Nx4x6")
    for batch in (1, 5):
        assert_same(model, compiled, torch.randn(batch, 4, 6))

"""Several graphs in one library, and the instances that hold its weights and its state."""

import copy
import json
import os
import pickle
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import graphopt
from cli import refusal, run, succeed

WIDTH = 8


class Accumulator(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.fc = nn.Linear(width, width)
        self.register_buffer("total", torch.zeros(width))

    def add(self, x):
        return self.total.add_(self.fc(x).sum(0)).clone()

    def peek(self, x):
        # Its first factor reads only a buffer, which another entry point writes.
        return self.total.tanh() * self.fc(x)


@torch.no_grad()
def export_both(model, folder, weights=True):
    x = torch.ones(3, model.fc.in_features)
    for name in ("add", "peek"):
        stored = weights and name == "add"
        graphopt.export(model, x, folder / f"{name}.json", ({0: "n"},), method=name, weights=stored)
    return folder / "add.json", folder / "peek.json"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entry_points")
    succeed(*export_both(model := Accumulator(), folder), "-o", folder / "out.so")
    return model, folder / "out.so"


@pytest.fixture
def model(built):
    return copy.deepcopy(built[0]).requires_grad_(False)


@pytest.fixture
def library(built):
    return built[1]


def drive(library, *commands):
    """Gives each command's numbers, or its error."""
    text = "\n".join(commands)
    lines = subprocess.check_output(["drive_instances", library], input=text, text=True)
    return [
        line if line.startswith("error") else torch.tensor([*map(float, line.split())])
        for line in lines.splitlines()
    ]


def call(number, entry, rows, value=1, width=WIDTH):
    return f"{number} call {entry} 2 {rows} {width} {value}"


def full(rows, value=1.0):
    return torch.full((rows, WIDTH), value)


def test_entry_points_share_their_state_in_python(library, model):
    loaded = graphopt.load(library)
    assert [*loaded.entries] == ["add", "peek"]
    for rows in (2, 9, 4):
        x = torch.randn(rows, WIDTH)
        torch.testing.assert_close(loaded(x), model.add(x))
        torch.testing.assert_close(loaded.entries["peek"](x), model.peek(x))
    twins = copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))
    loaded.reset()
    assert not loaded.entries["peek"](x).any()
    for twin in twins:
        torch.testing.assert_close(twin.entries["peek"](x), model.peek(x))


def test_a_changed_weight_reaches_every_entry_point(library, model):
    loaded, x = graphopt.load(library, model), torch.randn(9, WIDTH)
    for entry in ("add", "peek", "add", "add", "peek"):
        expected = getattr(copy.deepcopy(model), entry)(x)
        torch.testing.assert_close(loaded.entries[entry](x), expected)
        model.fc.weight.mul_(0.5)


def test_each_instance_has_its_own_state(library, model):
    *_, first, copied, fresh, _, reset = drive(
        library,
        *(call(0, "add", 2), "0 copy", f"0 open {library}", call(0, "add", 9)),
        *(call(number, "peek", 2) for number in range(3)),
        *("0 reset", "0 get total"),
    )
    model.add(full(2))
    torch.testing.assert_close(copied, model.peek(full(2)).flatten())
    model.add(full(9))
    torch.testing.assert_close(first, model.peek(full(2)).flatten())
    assert not fresh.any()
    assert not reset.any()


def test_replacing_a_weight_leaves_other_instances_alone(library, model):
    commands = [call(0, "add", 2), "0 copy", f"1 set fc.weight 2 {WIDTH} {WIDTH} 0.25"]
    *_, old, new = drive(library, *commands, call(0, "peek", 2), call(1, "peek", 2))
    model.add(full(2))
    torch.testing.assert_close(old, model.peek(full(2)).flatten())
    model.fc.weight.fill_(0.25)
    torch.testing.assert_close(new, model.peek(full(2)).flatten())


def test_an_instance_is_saved_and_loaded(library, model, tmp_path):
    everything, state, other = (tmp_path / f"{name}.safetensors" for name in "abc")
    drive(library, call(0, "add", 2), f"0 save {everything}", f"0 save_state {state}")
    model.add(full(2))
    torch.testing.assert_close(safetensors.torch.load_file(everything), dict(model.state_dict()))
    assert [*safetensors.torch.load_file(state)] == ["total"]

    safetensors.torch.save_file(dict((second := Accumulator()).fc.named_parameters("fc")), other)
    commands = [f"0 load {state}", f"0 load {other}", f"0 save {other}", call(0, "peek", 2)]
    *_, result, _, reset = drive(library, *commands, "0 reset", "0 get total")
    model.fc = second.fc
    torch.testing.assert_close(result, model.peek(full(2)).flatten())
    assert not reset.any()


def test_a_file_that_does_not_fit_changes_nothing(library, model, tmp_path):
    good = {name: x + 1 for name, x in model.state_dict().items()}
    whole = safetensors.torch.save(good)
    files = {
        "must be float32[8], but is float64[8]": good | {"total": good["total"].double()},
        "must be float32[8], but is float32[2]": good | {"total": torch.ones(2)},
        "it lacks 'fc.weight', and has names such as 'm.fc.bias'": {
            f"m.{k}": good[k] for k in good
        },
        "truncated": whole[:-3],
        "exactly one tensor": whole + b"\n",
        "not a safetensors file": b"version https://example.invalid/lfs\n",
        "header is damaged": whole.replace(b"shape", b"shope"),
    }
    for n, contents in enumerate(files.values()):
        data = contents if isinstance(contents, bytes) else safetensors.torch.save(contents)
        (tmp_path / str(n)).write_bytes(data)
    loads = [f"0 load {tmp_path / str(n)}" for n in range(len(files) + 1)]
    *errors, bias = drive(library, *loads, "0 get fc.bias")
    for words, error in zip([*files, "No such file"], errors, strict=True):
        assert words in error
    torch.testing.assert_close(bias, model.fc.bias)


def test_wrong_names_are_refused(library, tmp_path):
    errors = drive(
        library, call(0, "other", 2), "0 get fc", f"0 save {tmp_path}/no/a", f"0 save {tmp_path}"
    )
    assert "only add, peek" in errors[0]
    assert "no parameter or buffer named 'fc'" in errors[1]
    assert "No such file" in errors[2]
    assert "not a regular file" in errors[3]
    assert os.listdir(tmp_path) == []


def test_saved_weights_are_no_more_readable_than_the_library(library, tmp_path):
    (private := tmp_path / "private.so").write_bytes(library.read_bytes())
    private.chmod(0o700)
    (kept := tmp_path / "kept").touch()
    kept.chmod(0o640)
    drive(private, f"0 save {tmp_path / 'new'}", f"0 save {kept}")
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("new", "kept")] == [0o600, 0o640]


def test_a_library_without_weights_is_given_them(model, tmp_path):
    succeed(*export_both(model, tmp_path, weights=False), "-o", tmp_path / "out.so", "--freeze")
    safetensors.torch.save_file(model.state_dict(), file := tmp_path / "weights")
    error, _, result = drive(
        tmp_path / "out.so", call(0, "add", 2), f"0 load {file}", call(0, "add", 2)
    )
    assert "'fc.weight' has no value" in error
    torch.testing.assert_close(result, model.add(full(2)))


def test_weights_may_lie_beside_the_library(model, tmp_path):
    succeed(*export_both(model, tmp_path), "-o", tmp_path / "out.so", "--weights-beside")
    assert model.fc.weight.numpy().tobytes() not in (tmp_path / "out.so").read_bytes()
    assert run("bundle", tmp_path / "out.so", "-o", tmp_path / "shipped").returncode == 0
    library = tmp_path / "shipped/out.so"
    for _ in range(2):
        expected = copy.deepcopy(model).add(full(2))
        torch.testing.assert_close(drive(library, call(0, "add", 2))[0], expected)
        loaded = graphopt.load(library)
        model = Accumulator().requires_grad_(False)
        safetensors.torch.save_file(model.state_dict(), library.with_suffix(".safetensors"))
        torch.testing.assert_close(pickle.loads(pickle.dumps(loaded))(full(2)), expected)
    library.with_suffix(".safetensors").unlink()
    assert "out.safetensors: No such file" in drive(library)[0]
    with pytest.raises(graphopt.Error, match="which is missing"):
        graphopt.load(library)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_is_resident_once_for_all_sizes_entry_points_and_instances(tmp_path, dtype):
    class Wide(Accumulator):
        def __init__(self):
            super().__init__(4096)
            self.fc.to(dtype).register_forward_pre_hook(lambda _, x: x[0].to(dtype))

    model = Wide()
    succeed(*export_both(model, tmp_path), "-o", tmp_path / "out.so")
    weight = model.fc.weight.nbytes
    assert (tmp_path / "out.so").stat().st_size < 1.2 * weight
    calls = [
        call(n, e, rows, width=4096) for n in (0, 1) for e in ("add", "peek") for rows in (2, 9)
    ]
    before, *_, after = drive(
        tmp_path / "out.so", "0 status VmRSS", "0 copy", *calls, "0 status VmRSS"
    )
    if "amx_bf16" not in Path("/proc/cpuinfo").read_text() or dtype is torch.float32:
        assert 0.9 * weight < after - before < 1.3 * weight


def test_graphs_that_disagree_are_refused(model, tmp_path):
    first, second = export_both(model, tmp_path)
    output = "-o", tmp_path / "out.so"
    graphopt.export(Accumulator().fc, full(2), tmp_path / "a.json", weights=True)
    graphopt.export(Accumulator().fc, full(2), tmp_path / "b.json", weights=True)
    graphopt.export(nn.Linear(WIDTH, 2), full(2), tmp_path / "c.json")
    assert "different values in 'a' and 'b'" in refusal(
        2, "a.json", "b.json", *output, cwd=tmp_path
    )
    assert "but f32[2, 8] in 'c'" in refusal(2, "a.json", "c.json", *output, cwd=tmp_path)
    assert "two entry points are named 'add'" in refusal(2, first, f"add={second}", *output)
    assert "one entry point" in refusal(2, first, second, *output, "--emit=json")
    assert not (tmp_path / "out.so").exists()


def test_named_entry_points_are_verified_and_described(model, tmp_path):
    first, second = export_both(model, tmp_path)
    succeed(f"one={first}", f"two={second}", "-o", tmp_path / "out.so", "--verify")
    assert "entry     two" in run("inspect", tmp_path / "out.so").stdout
    report = graphopt.compile({"p": second, "q": first}, tmp_path / "out.so", verify=True)
    assert report["routines"]["matmul"] == 2
    assert report["weight_bytes"] == sum(x.nbytes for x in model.state_dict().values())
    described = json.loads(run("inspect", tmp_path / "out.so", "--json").stdout)
    assert [described["name"], described["more_entries"][0]["name"]] == ["p", "q"]


def test_a_file_that_knows_a_tied_weight_by_another_name_follows_its_training(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
            self.head.weight, self.scale = self.table.weight, torch.rand(5)

        def forward(self, ids):
            return (self.head(self.table(ids)) * self.scale).square().mean()

    model, ids = Tied(), torch.arange(5)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    graphopt.export(model, ids, tmp_path / "step.json", optimizer=optimizer)
    torch.export.save(torch.export.export(model, (ids,)), tmp_path / "score.pt2")
    succeed(tmp_path / "step.json", tmp_path / "score.pt2", "-o", tmp_path / "out.so")
    loaded = graphopt.load(tmp_path / "out.so")
    for _ in range(2):
        before = loaded(ids)
        graphopt.restore(loaded.weights, model, optimizer)
        torch.testing.assert_close(loaded.entries["score"](ids), model(ids))
        assert model(ids) < before


def test_a_view_of_state_that_was_taken_ahead_is_refused(tmp_path):
    class Viewing(Accumulator):
        def peek(self, x):
            return x + self.first

    model = Viewing()
    model.first = model.total[:1]
    first, second = export_both(model, tmp_path)
    assert "shares memory with 'total'" in refusal(3, first, second, "-o", tmp_path / "out.so")
    succeed(second, "-o", tmp_path / "out.so")


def test_two_optimizers_are_refused(model, tmp_path):
    summed = model.fc.requires_grad_()
    summed.register_forward_hook(lambda _, __, y: y.sum())
    for name, parameter in summed.named_parameters():
        optimizer = torch.optim.SGD([parameter], 0.1)
        graphopt.export(summed, full(2), tmp_path / f"{name}.json", optimizer=optimizer)
    files = tmp_path / "weight.json", tmp_path / "bias.json"
    assert "different optimizers" in refusal(3, *files, "-o", tmp_path / "out.so")


@pytest.mark.parametrize("flags", [[], ["--weights-beside"]])
def test_a_new_instance_gets_the_files_that_have_replaced_the_old(model, tmp_path, flags):
    output = "-o", tmp_path / "out.so", *flags
    succeed(*export_both(model, tmp_path), *output)
    command = ["drive_instances", tmp_path / "out.so"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as old:
        print("0 reset", file=old.stdin, flush=True)
        old.stdout.readline()
        other = Accumulator().requires_grad_(False)
        if flags:
            safetensors.torch.save_file(other.state_dict(), tmp_path / "new")
            (tmp_path / "new").replace(tmp_path / "out.safetensors")
        else:
            succeed(*export_both(other, tmp_path), *output)
        lines = old.communicate(f"0 open {output[1]}\n0 get fc.bias\n1 get fc.bias")[0].splitlines()
    for line, each in zip(lines[1:], (model, other), strict=True):
        torch.testing.assert_close(torch.tensor([*map(float, line.split())]), each.fc.bias)

"""Files that are damaged, or of the wrong kind, are refused as what they are."""

import gzip
import io
import json
import pickle
import shutil
import struct
import subprocess
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import graphopt
from cli import refusal, succeed

PAIR = Path(__file__).resolve().parents[2] / "examples/own_pass/scaled.ir"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("originals"), nn.Linear(4, 4)
    with torch.no_grad():
        model.weight.view(torch.uint8)[:, :2] = torch.tensor([*b"\r\n"])
    torch.export.save(torch.export.export(model, (torch.ones(4),)), folder / "m.pt2")
    torch.jit._trace.trace(model, torch.ones(4)).save(folder / "m.pt")
    succeed(folder / "m.pt2", "--emit=json", "-o", folder / "g.json")
    return folder


@pytest.fixture(autouse=True)
def folder(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def with_offsets(bias, weight, size=80):
    def damage(file):
        length = struct.unpack_from("<Q", file)[0]
        header = json.loads(file[8 : 8 + length])
        header["bias"]["data_offsets"], header["weight"]["data_offsets"] = bias, weight
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + file[8 + length :].ljust(size)[:size]

    return damage


DAMAGED_WEIGHTS = {
    "line ends for Windows": (lambda file: file.replace(b"\n", b"\r\n"), "converts line ends"),
    "line ends for Unix": (lambda file: file.replace(b"\r\n", b"\n"), "converts line ends"),
    "a final newline": (lambda file: file + b"\n", "80 bytes of tensors, but 81 follow"),
    "cut in the data": (lambda file: file[:-1], "truncated"),
    "cut in the header": (lambda file: file[:40], "truncated"),
    "cut in the length": (lambda file: file[:5], "not a safetensors file"),
    "a hole": (with_offsets([0, 16], [24, 88], 88), "8 bytes before 'weight'"),
    "an overlap": (with_offsets([0, 16], [8, 72], 72), "'weight' overlaps 'bias'"),
    "one in another": (with_offsets([8, 24], [0, 64], 64), "'bias' overlaps 'weight'"),
    "backwards": (with_offsets([16, 0], [16, 80]), "not a range"),
    "no end": (with_offsets([0], [16, 80]), "a start and an end"),
    "lengths that do not fit": (with_offsets([0, 24], [24, 80]), "bytes, but f32"),
}


@pytest.mark.parametrize("fault", DAMAGED_WEIGHTS)
def test_damaged_weights_are_refused(fault):
    damage, message = DAMAGED_WEIGHTS[fault]
    weights = Path("g.safetensors")
    weights.write_bytes(damage(weights.read_bytes()))
    complaint = refusal(2, "g.json", "--emit=ir", "-o", "out.ir")
    assert complaint.startswith("g.safetensors: error: ")
    assert message in complaint
    with pytest.raises(graphopt.Error, match=r"g\.safetensors is damaged"):
        graphopt.to_fx("g.json")


def test_weights_may_have_any_order_and_further_tensors():
    mine = {"weight": torch.randn(4, 4), "bias": torch.randn(4)}
    more = {"none": torch.ones(0), "step": torch.tensor(3), "flag": torch.tensor([True])}
    safetensors.torch.save_file(mine | more, "g.safetensors")
    succeed("g.json", "--emit=ir", "-o", "out.ir")
    torch.testing.assert_close(safetensors.torch.load_file("out.safetensors"), mine)
    x = torch.randn(4)
    torch.testing.assert_close(
        graphopt.to_fx("g.json").forward(x)[0], mine["weight"] @ x + mine["bias"]
    )


def flip_a_bit(archive, part):
    """In the middle of the first record whose name has `part`."""
    record = next(r for r in zipfile.ZipFile(archive).infolist() if part in r.filename)
    file = bytearray(Path(archive).read_bytes())
    start = (
        record.header_offset + 30 + sum(struct.unpack_from("<HH", file, record.header_offset + 26))
    )
    file[start + record.compress_size // 2] ^= 1
    Path(archive).write_bytes(file)
    return record.filename.partition("/")[2]


@pytest.mark.parametrize(
    ("archive", "part"),
    [("m.pt2", "weights/weight_"), ("m.pt2", "model.json"), ("m.pt", "data/0"), ("m.pt", "code/")],
)
def test_an_archive_with_one_wrong_bit_is_refused(archive, part):
    name = flip_a_bit(archive, part)
    assert f"the archive is damaged: {name}" in refusal(2, archive, "--emit=ir", "-o", "-")


def test_an_archive_may_be_zipped_again():
    with zipfile.ZipFile("m.pt2") as old, zipfile.ZipFile("new", "w", zipfile.ZIP_DEFLATED) as new:
        new.comment = b"packed again"
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    succeed("new", "--emit=json", "-o", "new.json")
    assert Path("new.safetensors").read_bytes() == Path("g.safetensors").read_bytes()
    flip_a_bit("new", "weights/weight_")
    assert "the archive is damaged" in refusal(2, "new", "--emit=ir", "-o", "-")


def saved_by_torch():
    file = io.BytesIO()
    torch.save({"w": torch.ones(2)}, file)
    return file.getvalue()


KINDS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "ONNX": b"\x08\x0a\x12\x07pytorch\x1a\x062.14.1:\x00",
    "bare weights": safetensors.torch.save({"w": torch.ones(2)}),
    "GGUF": b"GGUF\x03\0\0\0",
    "torch.save": saved_by_torch(),
    "pickle": pickle.dumps({"w": [1.0]}),
    "compiled library": b"\x7fELF\x02\x01\x01" + bytes(57),
    "compressed": gzip.compress(PAIR.read_bytes()),
    "web page": b"<!DOCTYPE html>\n<title>Sign in</title>",
    "JSON": b'{"format": "graphopt"}',
    "empty": b"",
    "folder": None,
}
# The file's name, the command that reads it, and the kinds that it may be.
ROLES = {
    "graph": ("file", ["file", "-o", "out"], ["JSON"]),
    "weights": ("g.safetensors", ["g.json", "-o", "out"], ["bare weights"]),
    "rules": ("file", [PAIR, "-o", "out", "--rules=file"], ["empty"]),
    "target": ("file", [PAIR, "-o", "out", "--target=file"], ["compiled library", "empty"]),
    "plugin": ("file", [PAIR, "-o", "out", "--plugin=file"], ["compiled library"]),
    "bundled": ("file", ["bundle", "file", "-o", "out"], ["compiled library"]),
}


def make(name, kind):
    path = Path(name)
    path.unlink(missing_ok=True)
    if KINDS[kind] is None:
        path.mkdir()
    else:
        path.write_bytes(KINDS[kind])


@pytest.mark.parametrize("role", ROLES)
def test_the_wrong_kind_of_file_is_named(role):
    name, arguments, accepted = ROLES[role]
    for kind in [kind for kind in KINDS if kind not in accepted]:
        make(name, kind)
        first, second = refusal(2, *arguments).splitlines()
        assert first.startswith(f"{name}: error: ")
        assert kind in first
        assert second.startswith("  help: ")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "compiled library"])
def test_load_names_the_wrong_kind_of_file(kind):
    make("file", kind)
    with pytest.raises(graphopt.Error, match=f"cannot load file: it is .*{kind}"):
        graphopt.load("file")


def test_the_kind_is_named_in_a_pipe_and_in_a_file_too_large_to_read():
    command = ["graphopt", "-", "-o", "out"]
    assert b"ONNX" in subprocess.run(command, input=KINDS["ONNX"], capture_output=True).stderr
    with open("large", "wb") as sparse:
        sparse.write(KINDS["bare weights"])
        sparse.truncate(3 << 30)
    assert "bare weights" in refusal(2, "large", "-o", "out")

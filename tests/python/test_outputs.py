"""What graphopt writes: nothing of the user's is lost or opened up, and outputs change together."""

import os
import re
import shutil
import stat
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import graphopt
from cli import refusal, run, succeed
from mounts import run_with_mount

PAIR = Path(__file__).resolve().parents[2] / "examples/own_pass/scaled.ir"
RULE = "rule r(x):\n    match tanh(x)\n    replace sigmoid(x * 2) * 2 - 1\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Three graphs with their weights, of which the first two differ only in those."""
    folder = tmp_path_factory.mktemp("originals")
    for name, width in (("g", 2), ("retrained", 2), ("wider", 3)):
        archive = folder / f"{name}.pt2"
        torch.export.save(torch.export.export(nn.Linear(2, width), (torch.ones(2),)), archive)
        succeed(archive, "--emit=json", "-o", folder / f"{name}.json")
    for file in folder.iterdir():
        file.chmod(0o644)
    return folder


@pytest.fixture(autouse=True)
def folder(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("my.rules").write_text(RULE)
    umask = os.umask(0o022)
    yield
    os.umask(umask)


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def resave(path, change):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors, metadata)
    save_file(tensors, path, metadata)


def assert_same_weights(first, second):
    torch.testing.assert_close(load_file(first), load_file(second), atol=0, rtol=0)


EDITS = {
    "a value": lambda tensors, metadata: tensors["bias"].add_(1),
    "one more tensor": lambda tensors, metadata: tensors.update(mine=torch.ones(1)),
    "a note": lambda tensors, metadata: metadata.update(tuned="by me"),
    "no metadata": lambda tensors, metadata: metadata.clear(),
    "a value, without a checksum": lambda tensors, metadata: (
        tensors["bias"].add_(1),
        metadata.pop("graphopt_checksum"),
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_weights_are_not_overwritten(edit):
    resave("g.safetensors", EDITS[edit])
    before = contents()
    assert "changed since" in refusal(2, "retrained.json", "--emit=ir", "-o", "g.ir")
    assert contents() == before


@pytest.mark.parametrize("edit", EDITS)
def test_edited_weights_serve_another_form_of_their_graph(edit):
    resave("g.safetensors", EDITS[edit])
    edited = Path("g.safetensors").read_bytes()
    succeed("g.json", "--emit=ir", "-o", "g.ir")
    assert Path("g.safetensors").read_bytes() == edited
    for graph in ("g.json", "g.ir"):
        succeed(graph, "--emit=json", "-o", "copy.json")
        assert torch.equal(*(load_file(f"{name}.safetensors")["bias"] for name in ("g", "copy")))


@pytest.mark.parametrize("successor", ["retrained", "wider"])
def test_weights_that_nobody_edited_are_replaced(successor):
    succeed(f"{successor}.json", "--emit=json", "-o", "g.json")
    assert_same_weights("g.safetensors", f"{successor}.safetensors")


def test_unedited_weights_without_a_checksum_are_known_by_their_id():
    resave("g.safetensors", lambda tensors, metadata: metadata.pop("graphopt_checksum"))
    succeed("retrained.json", "--emit=json", "-o", "g.json")
    assert_same_weights("g.safetensors", "retrained.safetensors")


@pytest.mark.parametrize("permissions", [0o600, 0o640, 0o400, 0o666])
def test_every_replaced_file_keeps_its_permissions(permissions):
    flags = ["--emit=json", "-o", "a.json", "--report=r.json", "--depfile=a.d"]
    files = ["a.json", "a.safetensors", "r.json", "a.d", "in.json", "saved.rules"]
    succeed("g.json", *flags)
    for file in files:
        Path(file).touch()
        os.chmod(file, permissions)
    succeed("wider.json", *flags)
    graphopt.export(torch.sin, (torch.ones(2),), "in.json")
    graphopt.Rule("r", RULE).save("saved.rules")
    assert_same_weights("a.safetensors", "wider.safetensors")
    assert {file: mode(file) for file in files} == dict.fromkeys(files, permissions)


WRITERS = {
    "command": lambda path: succeed(PAIR, "--emit=ir", "-o", path),
    "python": lambda path: graphopt.Rule("r", RULE).save(path),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_replaced_file_keeps_its_access_list(writer):
    # The owner and user 1234 may read. The mode's group bits are then a mask, not the group's.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    Path("out").touch()
    try:
        os.setxattr("out", "system.posix_acl_access", access)
    except OSError:
        pytest.skip("this file system has no access lists")
    WRITERS[writer]("out")
    assert os.getxattr("out", "system.posix_acl_access") == access


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("writer", WRITERS)
def test_a_replaced_file_keeps_its_owner_and_group(writer):
    Path("out").touch(0o640)
    os.chown("out", 1234, 5678)
    WRITERS[writer]("out")
    assert (os.stat("out").st_uid, os.stat("out").st_gid, mode("out")) == (1234, 5678, 0o640)


def test_new_weights_are_as_private_as_their_graph_and_their_source():
    succeed("g.json", "--emit=json", "-o", "open.json")
    assert (mode("open.json"), mode("open.safetensors")) == (0o644, 0o644)
    Path("closed.json").touch(0o600)
    succeed("g.json", "--emit=json", "-o", "closed.json")
    assert mode("closed.safetensors") == 0o600
    os.chmod("g.safetensors", 0o640)
    succeed("g.json", "--emit=json", "-o", "shared.json")
    assert mode("shared.safetensors") == 0o640


def test_a_private_model_stays_private_as_a_library_and_in_a_bundle():
    os.chmod("g.pt2", 0o600)
    succeed("g.pt2", "-o", "g.so")
    os.mkdir("shipped", 0o750)
    assert run("bundle", "g.so", "-o", "shipped").returncode == 0
    assert [mode(path) for path in ("g.so", "shipped/g.so", "shipped")] == [0o700, 0o700, 0o750]


def test_a_bundle_names_no_folder_of_the_machine_that_made_it():
    succeed(Path("g.json").absolute(), "-o", Path("g.so").absolute())
    assert run("bundle", Path("g.so").absolute(), "-o", "shipped/").returncode == 0
    installed = graphopt._cli.library_folder()
    folders = [os.fsencode(path) for path in (Path.cwd(), installed, Path(torch.__file__).parent)]
    folders += [os.fsencode(f"{sys.prefix}/{name}") for name in ("lib", "include/c10")]
    for name in ("g.so", "graphopt-bundle.json"):
        shipped = Path("shipped", name).read_bytes()
        assert not [folder for folder in folders if folder in shipped]
    # A bundle with libtorch is too large to make here. Of its files, the bridge is graphopt's.
    built = [*installed.glob("graphopt/prebuilt/*bridge*"), *installed.glob("../../../*.parts/*")]
    bridges = [
        image for file in built if b"\0graphopt_torch_infer\0" in (image := file.read_bytes())
    ]
    assert bridges
    assert not any(re.search(rb'["\0]/[^\0"]*\.(h|cpp)["\0]', image) for image in bridges)


RULES_WITH_PLACES = """
op mine::f(Tensor x) -> Tensor:
    x: [rows, columns] -> x
    where rows < 90
rule guarded(x):
    match tanh(x)
    where x.size(0) < 100
    replace mine::f(x)
rule false_condition(x):
    match sin(x)
    where x.size(0) > 100
    replace cos(x)
rule other_pattern(x):
    match sin(exp(x))
    replace cos(x)
"""


@pytest.mark.parametrize("form", ["so", "json", "ir", "source"])
def test_guards_and_reports_name_a_rule_file_without_its_folders(form):
    Path("my.rules").write_text(RULES_WITH_PLACES)
    Path("in.ir").write_text(
        "symbol n = 8\nargument %x: f32[n, 4]\n%y = aten.tanh(%x)\n%z = aten.sin(%y)\noutput %z"
    )
    here = Path.cwd()
    flags = ["--explain=false_condition", "--explain=other_pattern", "--rules", here / "my.rules"]
    reports = [f"--report={here / name}" for name in ("r.json", "r.html")]
    succeed(here / "in.ir", f"--emit={form}", "-o", here / "out", *flags, *reports)
    assert Path("r.json").read_text().count("my.rules:") == 3  # two misses and a hit
    for name in ("out", "r.json", "r.html"):
        assert os.fsencode(here) not in Path(name).read_bytes()


def test_a_bundle_refuses_two_files_for_one_place():
    succeed(PAIR, "-o", "g.so")
    for name in ("a/ops.so", "b/ops.so", "c/lib"):
        Path(name).parent.mkdir()
        shutil.copy("g.so", name)
    extras = ["--with=a/ops.so", "--with=b/ops.so"]
    assert "both be lib/ops.so" in refusal(2, "bundle", "g.so", "-o", "new", *extras)
    assert "another name" in refusal(2, "bundle", "c/lib", "-o", "new")
    assert not Path("new").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o y --depfile ./y", "two things"),
        ("-o y --report here/y", "two things"),
        ("-o y --report to_y", "two things"),
        ("-o y --report r --report ./r", "two things"),
        ("-o old --depfile hard_old", "two things"),
        ("-o y.safetensors", "two things"),
        ("-o y.json --report here/y.safetensors", "two things"),
        ("-o g.ir --report g.safetensors", "two things"),
        ("-o here/g.json", "both an input and the output"),
        ("-o hard_graph", "both an input and the output"),
        ("-o y --report here/g.safetensors", "both an input and the output"),
        ("-o y --rules my.rules --depfile ./my.rules", "both an input and the output"),
        ("-o my.target --target here/my.target", "both an input and the output"),
    ],
)
def test_one_file_under_two_names_is_refused_before_the_work(flags, message):
    Path("old").write_text("old")
    Path("my.target").write_text("target mine extends cpu")
    os.link("old", "hard_old")
    os.link("g.json", "hard_graph")
    os.symlink(".", "here")
    os.symlink("y", "to_y")
    before = contents()
    complaint = refusal(2, "g.json", "--emit=json", "--dump-after=read", *flags.split())
    assert message in complaint
    assert "# after" not in complaint
    assert contents() == before


def test_a_redirected_stream_is_known_as_its_file():
    before = contents()
    with open("g.json") as graph:
        assert run("-", "--emit=json", "-o", "g.json", stdin=graph).returncode == 2
    with open("g.json", "a") as graph:
        command = ["graphopt", "g.json", "--emit=ir", "-o", "-"]
        assert subprocess.run(command, stdout=graph).returncode == 2
    assert contents() == before


def test_standard_output_by_name_is_written_in_place():
    with open("log", "w") as log:
        print("earlier", file=log, flush=True)
        command = ["graphopt", "g.json", "--emit=ir", "-q", "-o", "/dev/fd/1"]
        subprocess.run(command, stdout=log, check=True)
    assert Path("log").read_text() == "earlier\n" + succeed("g.json", "--emit=ir", "-o", "-")


def test_a_link_is_followed_even_to_a_new_file():
    os.symlink("real.ir", "link.ir")
    succeed(PAIR, "--emit=ir", "-o", "link.ir")
    assert Path("link.ir").is_symlink()
    assert "aten.tanh" in Path("real.ir").read_text()


@pytest.mark.parametrize("option", ["--report", "--depfile"])
@pytest.mark.parametrize("place", ["absent/x", ".", "g.json/x", "x" * 300])
def test_an_output_that_cannot_be_written_is_refused_before_the_work(option, place):
    before = contents()
    complaint = refusal(4, "wider.json", "--emit=ir", "-og.ir", "--dump-after=read", option, place)
    assert complaint.startswith(f"error: cannot write {place}")
    assert contents() == before


def test_an_output_that_fails_at_the_end_leaves_all_the_others():
    flags = ["wider.json", "--emit=json", "-o", "g.json", "--report=r.json"]
    os.mkdir("full")
    before = contents()
    assert "No space" in refusal(4, *flags, "--depfile=/dev/full")
    late = run_with_mount(
        "-t tmpfs -o size=4k none full", ["graphopt", *flags, "--report=full/r.html"]
    )
    assert (late.returncode, "cannot write full/r.html" in late.stderr) == (4, True)
    # A file that is mounted, as into a container, cannot be renamed over.
    last = run_with_mount("--bind g.json g.json", ["graphopt", *flags])
    assert (last.returncode, "busy" in last.stderr) == (4, True)
    assert contents() == before


def test_a_failed_budget_writes_the_reports_and_nothing_else():
    before = contents()
    flags = ["--emit=json", "-o", "g.json", "--depfile=g.d", "--report=r.json"]
    assert "over its budget" in refusal(1, "wider.json", *flags, "--budget=seconds=0")
    after = contents()
    assert b"stage_seconds" in after.pop(Path("r.json"))
    assert after == before


def is_up_to_date(tool, output):
    """Whether the build tool, given out.d, would leave `output` as it is."""
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    if tool == "make":
        Path("Makefile").write_text("include out.d\n%.out:\n\tfalse\n")
        goals = [output] if "%" in output else []  # The default goal is never one with that.
        result = subprocess.run(["make", "-rq", *goals], capture_output=True, text=True)
        assert result.returncode in (0, 1), result.stderr
        return result.returncode == 0
    name = "".join(f"${letter}" if letter in "$ :" else letter for letter in output)
    rule = "rule again\n  command = false\n  depfile = out.d\n  generator = 1\n"
    Path("build.ninja").write_text(f"{rule}build {name}: again\n")
    return "no work to do" in subprocess.check_output(["ninja", "-n"], text=True)


def assert_depends(tool, graph, output, *flags):
    shutil.copy(PAIR, graph)
    succeed(graph, "--emit=ir", "-o", output, "--depfile=out.d", *flags)
    assert is_up_to_date(tool, output)
    later = os.stat(output).st_mtime + 5
    os.utime(graph, (later, later))
    assert not is_up_to_date(tool, output)


@pytest.mark.parametrize("tool", ["make", "ninja"])
@pytest.mark.parametrize("name", ["12:30", "a b", "#1", "$HOME", "a\\b", "a\\ b", "é(1)[2],'\"&!"])
def test_a_depfile_survives_odd_names(tool, name):
    assert_depends(tool, f"{name}.ir", f"{name}.out")


@pytest.mark.parametrize("tool", ["make", "ninja"])
@pytest.mark.parametrize("name", ["lr=0.1", "a += b:=c", "100%"])
def test_a_depfile_survives_more_in_an_inputs_name(tool, name):
    assert_depends(tool, f"{name}.ir", "plain.out")


@pytest.mark.parametrize(
    ("tool", "name"),
    [("make", name) for name in ("lr=0.1", "a;b", "a|b", "100%", "a^b", "a=b;c|d:e")]
    + [("ninja", "lr=0.1"), ("ninja", "100%")],
)
def test_a_name_that_the_tools_spell_differently_needs_one_chosen(tool, name):
    message = refusal(2, PAIR, "--emit=ir", "-o", f"{name}.out", "--depfile=out.d")
    assert f"add --depfile-for {tool}" in message
    assert_depends(tool, f"{name}.ir", f"{name}.out", f"--depfile-for={tool}")


@pytest.mark.parametrize("name", ["a;b", "a|b", "a\nb", "a\tb", "a*b", "a\\", "a\\#b", "lib(a)"])
def test_a_name_that_a_depfile_cannot_hold_is_refused(name):
    shutil.copy(PAIR, name)
    before = contents()
    for graph, output in ((name, "out"), (PAIR, f"new{name}")):
        message = refusal(2, graph, "--emit=ir", "-o", output, "--depfile=out.d")
        assert "a depfile cannot name" in message
    assert contents() == before


def test_a_depfile_leaves_out_a_working_folder_that_it_cannot_hold(monkeypatch):
    os.mkdir("a;b")
    monkeypatch.chdir("a;b")
    shutil.copy(PAIR, "in.ir")
    succeed("in.ir", "--emit=ir", "-o", "in.out", "--depfile=out.d")
    assert is_up_to_date("ninja", "in.out")
    assert Path("out.d").read_text().endswith("\n  in.ir\n")


def test_a_depfile_lists_weights_only_if_they_were_read():
    assert "g.safetensors" in succeed("g.json", "--emit=dot", "-o", "out", "--depfile=-")
    shutil.copy(PAIR, "g.ir")
    assert "g.safetensors" not in succeed("g.ir", "--emit=dot", "-o", "out", "--depfile=-")

"""Graphs, rules and targets as editors save them, and as people type or paste them."""

import base64
import json
from pathlib import Path

import pytest
import torch

import graphopt
from cli import refusal, run, succeed

GRAPH = "argument %x: f32[3]\nforward:\n  %y = aten.exp(%x)\n  output %y\n"
RULE = "rule r(x):\n    match exp(x)\n    replace expm1(x) + 1\n"
TARGET = "target t extends cpu\nforbid tanh, sin\n"
# Each kind of file: a sample, and the arguments that read it from "file" and print a result.
FILES = {
    "graph": (GRAPH, ["file", "--emit=ir", "-o", "-"]),
    "rules": (RULE, ["in.ir", "--rules=file", "--expect=r=1", "--emit=ir", "-o", "-"]),
    "target": (TARGET, ["--describe-target", "file"]),
}
MARK = "\N{BYTE ORDER MARK}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.ir").write_text(GRAPH)


def save(content):
    Path("file").write_bytes(content.encode() if isinstance(content, str) else content)


def result_of(kind, content):
    save(content)
    result = run(*FILES[kind][1])
    assert result.returncode == 0, result.stderr
    return result.stdout


def complaint_about(kind, content):
    save(content)
    return refusal(2, *FILES[kind][1])


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_gives_the_encoding(kind, encoding):
    text = FILES[kind][0]
    saved = f"{MARK}# größe \N{GRINNING FACE}\n{text}".replace("\n", "\r\n").encode(encoding)
    assert result_of(kind, saved) == result_of(kind, text)


def test_characters_beyond_ascii_survive_utf16():
    label = "größe 重み \N{GRINNING FACE}"
    saved = GRAPH.replace("[3]", f'[3] label "{label}"').encode("utf-16")
    assert f'label "{label}"' in result_of("graph", saved)


BAD_ENCODINGS = {
    "Latin-1": (lambda text: f"\n# größe\n{text}".encode("latin-1"), "2:5", "0xf6 is not UTF-8"),
    "cut UTF-8": (lambda text: "# éé".encode()[:-1], "1:4", "0xc3 is not UTF-8"),
    "UTF-16 without a mark": (lambda text: text.encode("utf-16-le"), "1:2", "a NUL"),
    "big-endian without a mark": (lambda text: text.encode("utf-16-be"), "1:1", "a NUL"),
    "UTF-32": (lambda text: (MARK + text).encode("utf-32-le"), "1:1", "a NUL"),
    "cut UTF-16": (lambda text: "# ab".encode("utf-16")[:-1], "1:4", "is not UTF-16"),
    "half a pair": (lambda text: "#\ud83d.".encode("utf-16", "surrogatepass"), "1:2", "UTF-16"),
}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("fault", BAD_ENCODINGS)
def test_no_other_encoding_is_guessed(kind, fault):
    encode, place, cause = BAD_ENCODINGS[fault]
    first, second = complaint_about(kind, encode(FILES[kind][0])).splitlines()
    assert first.startswith(f"file:{place}: error: ")
    assert cause in first
    assert second.startswith("  help: save the file as UTF-8")


def test_a_string_that_is_not_utf8_is_written_so_that_it_can_be_read():
    written = result_of("graph", GRAPH.replace("[3]", r'[3] label "gr\366\337e"'))
    assert r'label "gr\366\337e"' in written
    assert result_of("graph", written) == written


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("end", ["\\\n", "\\\r\n", "\\ \t\n", "\\ \r\n        "])
def test_a_backslash_continues_a_line_between_any_two_words(kind, end):
    text = FILES[kind][0]
    lines = []
    for line in text.splitlines():
        words = line.lstrip()
        lines.append(line.removesuffix(words) + words.replace(" ", f" {end}"))
    assert result_of(kind, "\n".join(lines)) == result_of(kind, text)


def test_a_backslash_continues_a_string_but_not_a_comment():
    text = "# C:\\\n" + GRAPH.replace("[3]", '[3] label "one \\\r\nline"')
    assert 'label "one line"' in result_of("graph", text)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("+ \\ # why\n 1\n", "3:24: error: a backslash continues its line, so nothing may follow"),
        ("+ 1 \\", "3:26: error: the backslash has no next line"),
        ("+ 1 \\\n", "3:26: error: the backslash has no next line"),
        ("+ \\\N{NO-BREAK SPACE}\n 1\n", "3:25: error: a no-break space"),
        ("+ \\\n\n 1\n", "5:2: error: the line before this ends too early"),
        ("+ \\\r\n  ghost\n", "4:3: error: 'ghost' is not defined"),
    ],
)
def test_errors_around_a_backslash_have_their_place(ending, message):
    assert f"file:{message}" in complaint_about("rules", RULE.replace("+ 1\n", ending))


LOOKALIKES = {
    "\N{NO-BREAK SPACE}": ("a no-break space (U+00A0)", "write an ordinary space"),
    "\N{THIN SPACE}": ("a thin space (U+2009)", "write an ordinary space"),
    "\N{ZERO WIDTH SPACE}": ("a zero width space (U+200B)", "it is invisible; delete it"),
    MARK: ("a byte-order mark (U+FEFF)", "it is invisible; delete it"),
    "\N{LEFT DOUBLE QUOTATION MARK}": ("a curly quote (U+201C)", 'write "'),
    "\N{MINUS SIGN}": ("a typographic minus sign (U+2212)", "write -"),
    "\N{EN DASH}": ("an en dash (U+2013)", "write -"),
}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("character", LOOKALIKES)
def test_a_character_that_looks_like_ascii_is_named(kind, character):
    name, cure = LOOKALIKES[character]
    text = FILES[kind][0]
    complaint = complaint_about(kind, text.replace(" ", character, 1))
    assert complaint.startswith(f"file:1:{text.index(' ') + 1}: error: {name}")
    assert f"help: {cure}" in complaint


@pytest.mark.parametrize("character", LOOKALIKES)
def test_such_a_character_is_named_in_json(character):
    name, cure = LOOKALIKES[character]
    complaint = complaint_about("graph", f'{{"format": "graphopt",\n"version":{character}1}}')
    assert complaint.startswith("file:2: error: ")
    assert f"column 11: {name}" in complaint
    assert f"help: {cure}" in complaint


def test_such_characters_are_text_in_strings_and_comments():
    text = "".join(LOOKALIKES)
    graph = GRAPH.replace("[3]", f'[3] label "{text}" # {text}')
    assert f'label "{text}"' in result_of("graph", graph)
    assert result_of("rules", f"# {text}\n{RULE}") == result_of("rules", RULE)


def test_a_curly_quote_does_not_close_a_string():
    rule = RULE + '    in "layers\N{RIGHT DOUBLE QUOTATION MARK}\n'
    message = "file:4:8: error: the string is not closed by a curly quote (U+201D)"
    assert message in complaint_about("rules", rule)


def test_names_may_have_other_letters_and_columns_count_characters():
    rule = RULE.replace("(x)", "(größe)")
    assert result_of("rules", rule) == result_of("rules", RULE)
    assert "file:3:28: error: 'y'" in complaint_about("rules", rule.replace("+ 1", "+ y"))


BLANK = ["", " \r\n", MARK, "# nothing yet\n"]


@pytest.mark.parametrize("text", BLANK)
def test_an_empty_rule_file_is_a_warning(text):
    save(text)
    result = run("in.ir", "--rules=file", "--emit=ir", "-o", "-", "--quiet")
    assert (result.returncode, "aten.exp" in result.stdout) == (0, True)
    assert result.stderr.startswith("file: warning: the file is empty")


def test_a_rule_file_that_only_declares_ops_is_not_empty():
    save("op mylib::f(Tensor x) -> Tensor\n")
    assert run("in.ir", "--rules=file", "--emit=ir", "-o", "-", "--quiet").stderr == ""


def test_the_backend_warns_of_an_empty_rule_file_even_from_its_cache():
    save("")
    x = torch.randn(3)
    for _ in range(2):
        torch.compiler.reset()
        fast = torch.compile(lambda x: x.exp(), backend="graphopt", options={"rules": ["file"]})
        with pytest.warns(UserWarning, match="file: warning: the file is empty"):
            torch.testing.assert_close(fast(x), x.exp())


@pytest.mark.parametrize("kind", ["graph", "target"])
@pytest.mark.parametrize("text", BLANK)
def test_an_empty_graph_or_target_is_an_error(kind, text):
    first, second = complaint_about(kind, text).splitlines()
    assert "is empty" in first
    assert second.startswith("  help: ")


def with_constant(size, data):
    return f'constant %c: u8[{size}] = "{data}"\nforward:\n  output %c\n'


@pytest.mark.parametrize("size", [1, 2, 3, 4, 100_001])
def test_a_constant_keeps_its_bytes(size):
    elements = torch.randint(256, (size,), dtype=torch.uint8)
    data = base64.b64encode(bytes(elements.tolist())).decode()
    save(with_constant(size, data))
    succeed("file", "--emit=json", "-o", "out.json")
    assert json.loads(Path("out.json").read_text())["constants"][0]["data"] == data
    assert torch.equal(graphopt.to_fx("out.json").forward()[0], elements)


@pytest.mark.parametrize("data", ["AA*A", "AA=A", "AAA", r"AAAA\000AAAA", "AA-_"])
def test_a_constant_must_be_base64(data):
    assert "file:1:1: error: the data is not base64" in complaint_about(
        "graph", with_constant(3, data)
    )

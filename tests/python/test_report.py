"""The HTML report, in a real browser."""

import itertools
import json
import re
from pathlib import Path

import pytest
import torch

import graphopt
import workloads
from browser import CHROMIUM, evaluate
from cli import succeed

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")

RULES = Path(__file__).resolve().parents[2] / "examples/rms_norm/rms_norm.rules"
NEAR_MISS = "rule by_rows(x):\n    match rsqrt(x.pow(2).mean(0, keepdim=True) + _)\n    replace x\n"


def report_of(graph, *flags):
    page = graph.with_suffix(".html")
    succeed(graph, "--emit=source", "-o", graph.with_suffix(".cpp"), "--report", page, *flags)
    return page


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    graphopt.export(*workloads.llama(), folder / "llama.json")
    (folder / "miss.rules").write_text(NEAR_MISS)
    return report_of(folder / "llama.json", "--rules", folder / "miss.rules", "--rules", RULES)


def test_a_group_opens_and_closes(llama):
    script = """
        const boxes = () => all("#forward .box").length;
        const isLayer = box => box.parentNode.textContent.includes("layers.1");
        const layer = all("#forward .group").find(isLayer);
        const counts = [boxes()];
        click(layer);
        counts.push(boxes());
        const shown = textOf("#forward svg");
        click(all(`#forward [data-scope="${layer.dataset.scope}"]`)[0]);
        return [...counts, boxes(), shown];"""
    before, opened, closed, shown = evaluate(llama, script)
    assert before == closed < opened
    assert "self_attn" in shown


def test_no_box_covers_another(llama):
    script = """
        type("silu layers.1 forward");
        click(all("#matches .row")[0]);
        return all("#forward .box").map(box => box.getBoundingClientRect());"""
    boxes = evaluate(llama, script)
    assert len(boxes) > 20
    for a, b in itertools.combinations(boxes, 2):
        ends = (("left", "right"), ("top", "bottom"))
        assert any(a[high] <= b[low] + 1 or b[high] <= a[low] + 1 for low, high in ends)


def test_search_leads_to_a_node_and_on_to_its_kernel(llama):
    script = """
        type("silu_backward layers.2");
        const count = textOf("#matches p");
        click(all("#matches .row")[0]);
        const [details, selected] = [textOf("#details"), all("#backward .selected").length];
        click(all("#details .link").at(-1));
        return [count, details, selected, all("#kernels")[0].hidden, textOf("#kernels pre")];"""
    count, details, selected, is_hidden, source = evaluate(llama, script)
    assert (count, selected, is_hidden) == ("1 node", 1, False)
    assert "aten.silu_backward" in details
    assert "layers.2.mlp" in details
    assert "for (" in source


def test_a_saved_tensor_shows_both_of_its_ends(llama):
    script = """
        click(all("#saved .row")[3]);
        return [all("#forward .selected").length, all("#backward .match").length];"""
    producers, readers = evaluate(llama, script)
    assert producers == 1
    assert readers >= 1


def test_rewrites_misses_and_memory_are_shown(llama):
    script = """
        const rows = all("#rewrites .row");
        click(rows[rows.findIndex(row => row.textContent.startsWith("rms_norm")) + 1]);
        const rewrite = [textOf("pre.before"), textOf("pre.after")];
        click(rows.find(row => row.textContent.startsWith("by_rows")));
        return [...rewrite, textOf("pre.miss"), textOf("#memory")];"""
    before, after, miss, memory = evaluate(llama, script)
    assert ("aten.rsqrt" in before, "demo.rms_norm" in after) == (True, True)
    assert "but the pattern has 0" in miss
    assert re.search(r"The peak: Step \d+.* MB", memory)


def test_the_page_is_one_file(llama):
    assert not re.search(r"""(src|href)=["'](?!data:)|url\((?!#)""", llama.read_text())


def test_names_stay_text(tmp_path):
    name = "</script><!--<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>\"é"
    graph = tmp_path / "in.json"
    graphopt.export(torch.nn.Sequential(torch.nn.Tanh()), (torch.ones(3),), graph)
    document = json.loads(graph.read_text())
    node = document["forward"]["nodes"][0]
    node["results"][0]["name"] = document["forward"]["outputs"][0]["value"] = "<script>"
    node["source"] = document["forward"]["inputs"][0]["label"] = name
    for module in document["modules"]:
        module["path"] = module["class"] = name
    graph.write_text(json.dumps(document))
    script = """
        type("<script>");
        click(all("#matches .row")[0]);
        return [textOf("#details"), all("img").length, "ran" in window];"""
    details, images, ran = evaluate(report_of(graph), script)
    assert (name in details, images, ran) == (True, 0, False)


def test_a_long_graph_without_modules_starts_with_few_boxes(tmp_path):
    lines = [f"%x{n + 1} = aten.{'sin' if n % 2 else 'cos'}(%x{n})" for n in range(5000)]
    (tmp_path / "in.ir").write_text("\n".join(["argument %x0: f32[4]", *lines, "output %x5000"]))
    script = """
        type("x4321 cos");
        click(all("#matches .row")[0]);
        return [all(".box").length, textOf("#details")];"""
    boxes, details = evaluate(report_of(tmp_path / "in.ir"), script)
    assert boxes < 300
    assert "aten.cos(%x4320)" in details

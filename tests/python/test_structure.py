"""The shape of the source tree."""

import graphlib
import re
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2] / "src"


def folders_included_by(folder):
    texts = [file.read_text() for file in folder.rglob("*") if file.suffix in (".h", ".cpp")]
    names = {name for text in texts for name in re.findall(r'#include "(\w+)/', text)}
    return {name for name in names - {folder.name} if (SOURCE / name).is_dir()}


def test_the_folders_include_each_other_without_a_cycle():
    graph = {folder.name: folders_included_by(folder) for folder in SOURCE.iterdir()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("ir") < order.index("passes") < order.index("driver")


def test_the_graph_and_its_passes_know_no_code_generator():
    for name in ("ir", "passes", "rules"):
        assert not folders_included_by(SOURCE / name) & {"codegen", "driver"}

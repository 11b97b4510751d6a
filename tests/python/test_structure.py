"""The shape of the source tree."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2] / "src"
PACKAGE = SOURCE.parent / "python/graphopt"
MODULES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(file.read_bytes())
    )
    for file in PACKAGE.rglob("*.py")
}
# Documented parts of Python itself, despite their underscores.
PYTHONS_OWN = {"_fields", "_getframe", "_make", "_replace"}


def includes_between_folders(depth):
    """For each folder of src/, cut to that depth, the others whose headers it includes."""

    def folder_of(file):
        return "/".join(file.relative_to(SOURCE).parent.parts[:depth])

    graph = {}
    for file in (*SOURCE.rglob("*.h"), *SOURCE.rglob("*.cpp")):
        headers = [SOURCE / name for name in re.findall(r'#include "(.*)"', file.read_text())]
        others = {folder_of(header) for header in headers if header.exists()} - {folder_of(file)}
        graph.setdefault(folder_of(file), set()).update(others)
    return graph


@pytest.mark.parametrize("depth", [1, None], ids=["stages", "subfolders"])
def test_the_folders_include_each_other_without_a_cycle(depth):
    order = list(graphlib.TopologicalSorter(includes_between_folders(depth)).static_order())
    assert order.index("ir") < order.index("passes") < order.index("driver")


def test_the_graph_and_its_passes_know_no_code_generator():
    graph = includes_between_folders(1)
    for name in ("ir", "passes", "rules"):
        assert not graph[name] & {"codegen", "driver"}


def test_only_the_parts_include_libtorch():
    sources = [file for file in SOURCE.rglob("*") if file.suffix in (".h", ".cpp")]
    users = [
        file for file in sources if re.search("(?m)^#include <(ATen|c10|torch)/", file.read_text())
    ]
    assert {str(file.parent.relative_to(SOURCE)) for file in users} == {"bridge", "frontend/torch"}


def imports(tree):
    """The full name of all that a module imports, inside functions and for type checking too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_private_names(tree):
    """An ATen op's name is not private: it is part of the graph format."""
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    own |= {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    paths = [path.split(".") for path in imports(tree)]
    return [
        ".".join(path) for path in paths if path[0] == "torch" and any(map(is_private, path))
    ] + [
        ast.unparse(node)
        for node in attributes
        if is_private(node.attr)
        and node.attr not in own | PYTHONS_OWN
        and not ast.unparse(node.value).endswith("aten")
    ]


def test_one_module_has_all_of_pytorchs_private_names():
    found = {name: foreign_private_names(tree) for name, tree in MODULES.items()}
    assert {"torch._ops.OpOverload", "op._schema"} <= {*found.pop("graphopt._torch")}
    assert {name: names for name, names in found.items() if names} == {}


def test_the_package_does_not_import_unittest():
    paths = [path for tree in MODULES.values() for path in imports(tree)]
    assert "unittest" not in {path.split(".")[0] for path in paths}


@pytest.mark.parametrize("depth", [None, 2], ids=["modules", "subpackages"])
def test_the_package_has_no_import_cycle(depth):
    def unit(path):
        module = path if path in MODULES else path.rpartition(".")[0]
        return ".".join(module.split(".")[:depth])

    sorter = graphlib.TopologicalSorter()
    for name, tree in MODULES.items():
        used = {unit(path) for path in imports(tree) if path.split(".")[0] == "graphopt"}
        sorter.add(unit(name), *used - {unit(name)})
    order = list(sorter.static_order())
    assert order.index("graphopt._patching") < order.index("graphopt._torch")

import itertools
import json
import os
import subprocess
from pathlib import Path

import jsonschema
import pytest
import torch

import graphopt

ROOT = Path(__file__).resolve().parents[2]
SCHEMA = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/graph.schema.json").read_text()))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["GRAPHOPT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def exported(tmp_path):
    """Exports a model, checks the file against the schema, and returns its contents."""

    def export(model, args, **options):
        graphopt.export(model, args, tmp_path / "in.json", **options)
        document = json.loads((tmp_path / "in.json").read_text())
        SCHEMA.validate(document)
        return document

    return export


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Exports a model, compiles it with the CLI, and returns the library's path."""
    folder = tmp_path_factory.mktemp("libraries")
    numbers = itertools.count()

    def compile_model(model, args, *flags, **options):
        graph = folder / f"{next(numbers)}.json"
        graphopt.export(model, args, graph, **options)
        library = graph.with_suffix(".so")
        subprocess.run(["graphopt", graph, "-o", library, "--quiet", *flags], check=True)
        return library

    return compile_model

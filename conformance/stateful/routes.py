"""The four ways from a model to compiled code. Each compiles once, for many sequences."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import graphopt
from conformance.stateful.models import Model, arguments
from graphopt._cli import run_cli


class Subject:
    """One sequence's model, as eager runs it."""

    def __init__(self, model: Model) -> None:
        self.model: Model | None = model
        self.call: Callable[..., Any] = model

    def state(self) -> dict[str, Tensor]:
        assert self.model is not None
        return dict(self.model.state_dict(keep_vars=True))


class Stored(Subject):
    """A library that holds its weights, and has no backward."""

    def __init__(self, library: Path) -> None:
        loaded: Any = graphopt.load(library)
        self.model, self.call = None, loaded
        self._weights: dict[str, Tensor] = loaded.weights

    def state(self) -> dict[str, Tensor]:
        return self._weights


class Route:
    may_checkpoint = True

    def __init__(self, seed: int, folder: Path) -> None:
        self.seed, self.folder = seed, folder

    def new_model(self) -> Model:
        torch.manual_seed(self.seed)
        return Model(self.seed, self.may_checkpoint).train(self.seed % 3 > 0)

    def subject(self) -> Subject:
        raise NotImplementedError


class Backend(Route):
    def subject(self) -> Subject:
        model = self.new_model()
        subject = Subject(model)
        subject.call = torch.compile(model, backend="graphopt", options={"freeze": True})
        return subject


class Export(Route):
    """A library for each of the model's modes, with gradients and without."""

    def _library(self, is_training: bool) -> Path:
        library = self.folder / f"{is_training}-{torch.is_grad_enabled()}.so"
        if not library.exists():
            graph = library.with_suffix(".json")
            with torch.inference_mode(False), torch.set_grad_enabled("-True" in library.stem):
                graphopt.export(self.new_model().train(is_training), arguments(0), graph)
            run_cli([graph, "-o", library, "--freeze", "--quiet"])
        return library

    def subject(self) -> Subject:
        model = self.new_model()
        loaded: dict[Path, Callable[..., Any]] = {}

        def call(*args: Tensor) -> Any:
            if (library := self._library(model.training)) not in loaded:
                loaded[library] = graphopt.load(library, model)
            return loaded[library](*args)

        subject = Subject(model)
        subject.call = call
        return subject


class ExportedProgram(Route):
    may_checkpoint = False

    def save(self, path: Path) -> list[str]:
        """Returns the options that the file needs."""
        torch.export.save(torch.export.export(self.new_model(), arguments(0)), path)
        return []

    def subject(self) -> Subject:
        library = self.folder / "out.so"
        if not library.exists():
            path = self.folder / "model.pt2"
            run_cli([path, "-o", library, "--quiet", *self.save(path)])
        return Stored(library)


class TorchScript(ExportedProgram):
    def save(self, path: Path) -> list[str]:
        model = self.new_model()
        if self.seed % 8 < 4:
            script = torch.jit._script.script(model)
        else:
            script = torch.jit._trace.trace(model, arguments(0), check_trace=False)
            script.load_state_dict(self.new_model().state_dict())  # Tracing was a call.
        script.save(path)
        return [
            f"--shape={n}={'x'.join(map(str, x.shape))}:{str(x.dtype).removeprefix('torch.')}"
            for n, x in enumerate(arguments(0))
        ]


ROUTES = (Backend, Export, ExportedProgram, TorchScript)

"""The torch.compile backend's options, and the way from AOTAutograd's graph to the CLI."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphopt._backend.dynamo_calls import DynamoCalls
from graphopt._backend.target import target_file
from graphopt._capture import writer
from graphopt._capture.keep import checked_keep
from graphopt._capture.layouts import calls_in
from graphopt._capture.origins import attribute_path
from graphopt._capture.pair import Pair, split
from graphopt._capture.size_names import name_size_inputs, showing_sizes_as
from graphopt._compiler.compilation import Job, Report, Rewriting, compile_job
from graphopt._declarations import check_declarations
from graphopt._errors import Error, MistracedError, UnsupportedError
from graphopt._files import temporary_folder
from graphopt._fx.expressions import Evaluator, symbols_in
from graphopt._torch import descriptors, detect_fake_mode

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

# torch.compile's modes, each with whether it asks for CUDA graphs.
_MODES = {
    "default": False,
    "lite": False,
    "reduce-overhead": True,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": False,
}


@dataclasses.dataclass(frozen=True)
class Options(Rewriting):
    keep: Sequence[str] = ()
    fallback: bool = True
    target: str | os.PathLike[str] | None = None
    arch: str = "native"
    freeze: bool = False
    compiler: str | Compiler | Sequence[str | Compiler] | None = None
    opset: str | None = None
    mode: str | None = None
    on_report: Callable[[dict[str, Any]], object] | None = None

    @property
    def replays(self) -> bool:
        return _MODES[self.mode or "default"]


def parse_options(given: Mapping[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"graphopt has no option '{unknown[0]}'; it has {', '.join(known)}")
    options = Options(**given)
    for name, flag in (("fallback", options.fallback), ("freeze", options.freeze)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} takes True or False, not {flag!r}")
    if options.mode not in (None, *_MODES):
        raise ValueError(f"mode is {options.mode!r}, but must be one of {', '.join(_MODES)}")
    if options.opset and not options.compiler:
        raise ValueError("opset says what another compiler gets, so it needs the compiler option")
    if options.compiler and (options.freeze or options.arch != "native"):
        raise ValueError("freeze and arch are for graphopt's own kernels, not another compiler's")
    return dataclasses.replace(options, keep=checked_keep(options.keep))


@dataclasses.dataclass(frozen=True)
class Output:
    pair: Pair
    written: writer.Written
    image: bytes


def _guard_sizes(conditions: Sequence[str], symbols: Mapping[str, Any], env: ShapeEnv) -> None:
    """Asking makes a condition Dynamo's guard, so that other sizes are compiled anew."""
    hints = env.backed_var_to_val
    known = {name: symbol for name, symbol in symbols.items() if symbol in hints}
    value = Evaluator(lambda name: env.create_symintnode(known[name], hint=int(hints[known[name]])))
    for condition in conditions:
        if symbols_in(condition) <= known.keys():
            bool(value(condition))


class Driver:
    """Compiles what AOTAutograd makes of one of Dynamo's graphs."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self.placeholders = module.graph.find_nodes(op="placeholder")
        self.calls = calls_in(module)
        self.options = options
        self._module_calls = DynamoCalls(module) if options.rules or options.plugins else None

    def marking_operands(self) -> AbstractContextManager[None]:
        return self._module_calls.marking_operands() if self._module_calls else nullcontext()

    def compile(self, module: fx.GraphModule, flags: list[str]) -> Output | None:
        """None if the graph is left to PyTorch."""
        options = self.options
        try:
            pair = split(module, self.calls)
            inputs = [self._describe_input(node) for node in pair.inputs]
            sizes, shown = name_size_inputs(pair.inputs, [about.label for about in inputs])
            fake_mode = detect_fake_mode()
            env = fake_mode.shape_env if fake_mode else None
            with showing_sizes_as(shown):
                written = writer.write(
                    pair,
                    inputs,
                    env,
                    keep=options.keep,
                    guarded=False,
                    size_names=sizes,
                    module_calls=self._module_calls.calls if self._module_calls else {},
                )
                if pair.backward and options.rules:
                    written.document["metadata"] = {"python": {"frozen": self._frozen(pair.inputs)}}
                image, report = self._compile_text(writer.to_text(written.document), flags)
        except MistracedError:
            raise
        except UnsupportedError as error:
            self.leave_to_pytorch(error)
            return None
        check_declarations(report["custom_schemas"])
        if env:
            _guard_sizes(report["size_conditions"], written.symbols, env)
        if self._module_calls:
            self._module_calls.guard_attributes(report["read_attributes"])
        if options.on_report:
            options.on_report(report)
        return Output(pair, written, image)

    def _compile_text(self, graph: str, flags: list[str]) -> tuple[bytes, Report]:
        if self.options.verify and "--target=cuda" in flags:
            raise Error("only a library for the CPU can be verified; verify the rules on the CPU")
        with temporary_folder() as folder:
            source, library = Path(folder, "in.json"), Path(folder, "out.so")
            source.write_text(graph, encoding="utf-8")
            job = Job({"": source}, self.options, target_file(self.options.target), reuses=True)
            report = compile_job(job, library, flags)
            return library.read_bytes(), report

    def leave_to_pytorch(self, error: UnsupportedError) -> None:
        # PyTorch knows nothing of a target's kernels, or of what it forbids.
        options = self.options
        if not options.fallback or target_file(options.target) or options.opset == "core":
            raise error
        warnings.warn(f"graphopt leaves a graph to PyTorch: {error}", stacklevel=1)

    def _frozen(self, inputs: Sequence[fx.Node]) -> list[int]:
        """A replacement may give a gradient to an input that gets none from the model."""
        examples = [node.meta.get("example_value") for node in self.placeholders]
        wanted = {n for n, x in enumerate(examples) if getattr(x, "requires_grad", False)}
        places = (getattr(node.meta["desc"], "idx", None) for node in inputs)
        return [n for n, place in enumerate(places) if place not in wanted]

    def _describe_input(self, node: fx.Node) -> writer.Input:
        role = node.meta["desc"]
        if isinstance(role, descriptors.PlainAOTInput) and role.idx < len(self.placeholders):
            argument = self.placeholders[role.idx].meta.get("grapharg")
            if source := argument and argument.source and argument.source.name:
                owner = source.rpartition("[")[0].rpartition(".")[2]
                kind = {"_parameters": "parameter", "_buffers": "buffer"}.get(owner, "argument")
                return writer.Input(attribute_path(source) or node.name, kind)
        return writer.Input(node.name)

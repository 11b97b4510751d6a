"""The torch.compile backend's options, and the way from AOTAutograd's graph to the CLI."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from graphopt._backend.compilation import compile_text
from graphopt._backend.target import target_file
from graphopt._capture import writer
from graphopt._capture.keep import checked_keep
from graphopt._capture.layouts import calls_in
from graphopt._capture.origins import attribute_path
from graphopt._capture.pair import Pair, split
from graphopt._capture.size_names import name_size_inputs, showing_sizes_as
from graphopt._declarations import check_declarations
from graphopt._errors import MistracedError, UnsupportedError
from graphopt._rules.rule import Rule
from graphopt._torch import descriptors, detect_fake_mode

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


@dataclasses.dataclass(frozen=True)
class Options:
    rules: Sequence[str | os.PathLike[str] | Rule] = ()
    plugins: Sequence[str | os.PathLike[str]] = ()
    memory_budget: float = 1.0
    keep: Sequence[str] = ()
    fallback: bool = True
    target: str | os.PathLike[str] | None = None
    arch: str = "native"
    freeze: bool = False
    compiler: str | Compiler | Sequence[str | Compiler] | None = None
    opset: str | None = None
    on_report: Callable[[dict[str, Any]], object] | None = None


def parse_options(given: Mapping[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"graphopt has no option '{unknown[0]}'; it has {', '.join(known)}")
    options = Options(**given)
    for name, value in (("rules", options.rules), ("plugins", options.plugins)):
        if isinstance(value, (str, os.PathLike, Rule)):
            raise TypeError(f"{name} takes a list; put brackets around the one that it is given")
    for name, flag in (("fallback", options.fallback), ("freeze", options.freeze)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} takes True or False, not {flag!r}")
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


class Driver:
    """Compiles what AOTAutograd makes of one of Dynamo's graphs."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self.placeholders = module.graph.find_nodes(op="placeholder")
        self.calls = calls_in(module)
        self.options = options

    def compile(self, module: fx.GraphModule, flags: list[str]) -> Output | None:
        """None if the graph is left to PyTorch."""
        options = self.options
        try:
            pair = split(module, self.calls)
            inputs = [self._describe_input(node) for node in pair.inputs]
            sizes, shown = name_size_inputs(pair.inputs, [about.label for about in inputs])
            fake_mode = detect_fake_mode()
            env = fake_mode.shape_env if fake_mode else None
            files = [("--plugin", Path(plugin)) for plugin in options.plugins]
            if target := target_file(options.target):
                files.append(("--target", target))
            with showing_sizes_as(shown):
                written = writer.write(
                    pair, inputs, env, keep=options.keep, guarded=False, size_names=sizes
                )
                compiled = compile_text(
                    writer.to_text(written.document),
                    [rule if isinstance(rule, Rule) else Path(rule) for rule in options.rules],
                    files,
                    [f"--memory-budget={options.memory_budget}", *flags],
                )
        except MistracedError:
            raise
        except UnsupportedError as error:
            self.leave_to_pytorch(error)
            return None
        check_declarations(compiled.report["custom_schemas"])
        if options.on_report:
            options.on_report(compiled.report)
        return Output(pair, written, compiled.image)

    def leave_to_pytorch(self, error: UnsupportedError) -> None:
        # PyTorch knows nothing of a target's kernels, or of what it forbids.
        options = self.options
        if not options.fallback or target_file(options.target) or options.opset == "core":
            raise error
        warnings.warn(f"graphopt leaves a graph to PyTorch: {error}", stacklevel=1)

    def _describe_input(self, node: fx.Node) -> writer.Input:
        role = node.meta["desc"]
        if isinstance(role, descriptors.PlainAOTInput) and role.idx < len(self.placeholders):
            argument = self.placeholders[role.idx].meta.get("grapharg")
            if source := argument and argument.source and argument.source.name:
                owner = source.rpartition("[")[0].rpartition(".")[2]
                kind = {"_parameters": "parameter", "_buffers": "buffer"}.get(owner, "argument")
                return writer.Input(attribute_path(source) or node.name, kind)
        return writer.Input(node.name)

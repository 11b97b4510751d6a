"""The torch.compile backend."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch._aot_autograd import descriptors
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext, detect_fake_mode

import _graphopt
from graphopt import _stand_ins, _writer
from graphopt._checks import tracing_checks_plainly
from graphopt._compiler import compile_text
from graphopt._errors import MistracedError, UnsupportedError
from graphopt._keep import checked_keep, tracing_whole
from graphopt._load import open_library
from graphopt._objects import Objects
from graphopt._origins import attribute_path
from graphopt._pair import Pair, split
from graphopt._rule import Rule
from graphopt._structure import Description
from graphopt._target import ops_to_trace_whole, target_file


@dataclasses.dataclass(frozen=True)
class _Options:
    rules: Sequence[str | os.PathLike[str] | Rule] = ()
    plugins: Sequence[str | os.PathLike[str]] = ()
    memory_budget: float = 1.0
    keep: Sequence[str] = ()
    fallback: bool = True
    target: str | os.PathLike[str] = "cpu"
    arch: str = "native"
    freeze: bool = False
    on_report: Callable[[dict[str, Any]], object] | None = None


def _parse_options(given: Mapping[str, Any]) -> _Options:
    known = [field.name for field in dataclasses.fields(_Options)]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"graphopt has no option '{unknown[0]}'; it has {', '.join(known)}")
    options = _Options(**given)
    for name, value in (("rules", options.rules), ("plugins", options.plugins)):
        if isinstance(value, (str, os.PathLike, Rule)):
            raise TypeError(f"{name} takes a list; put brackets around the one that it is given")
    for name, flag in (("fallback", options.fallback), ("freeze", options.freeze)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} takes True or False, not {flag!r}")
    return dataclasses.replace(options, keep=checked_keep(options.keep))


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The entry point that `torch.compile(backend="graphopt")` calls for each graph."""
    if mode is not None:
        raise ValueError(f"graphopt has no mode '{mode}'; it is configured through options")
    settings = _parse_options(options or {})
    if settings.rules:
        _fix_float_attributes(module)
    compilation = _Compilation(module, settings)
    through_aot_autograd = aot_autograd(
        partition_fn=compilation.partition,
        fw_compiler=compilation.compile_forward,
        bw_compiler=_run_as_is,
        inference_compiler=compilation.compile_inference,
        keep_inference_input_mutations=True,
    )
    whole = [*settings.keep, *ops_to_trace_whole(target_file(settings.target))]
    try:
        with tracing_whole(whole), tracing_checks_plainly():
            wrapped: Callable[..., Any] = through_aot_autograd(module, example_inputs)
    except MistracedError as error:
        _leave_to_pytorch(error, settings)
        return module.forward
    return compilation.direct_call or wrapped


def _leave_to_pytorch(error: UnsupportedError, options: _Options) -> None:
    # PyTorch knows nothing of a target's kernels, or of what it forbids.
    if not options.fallback or target_file(options.target):
        raise error
    warnings.warn(f"graphopt leaves a graph to PyTorch: {error}", stacklevel=1)


def _fix_float_attributes(module: fx.GraphModule) -> None:
    """With dynamic=True, Dynamo passes a float such as self.eps as a tensor, which no rule that
    captures a number would match. This has it start again, with those floats as constants."""
    symbols = []
    for node in module.graph.find_nodes(op="placeholder"):
        argument = node.meta.get("grapharg")
        number = getattr(node.meta.get("example_value"), "item_memo", None)
        if argument and isinstance(number, torch.SymFloat) and "." in argument.source.name:
            symbols.append(str(number.node._expr))
    if symbols := [symbol for symbol in symbols if not TensorifyState.should_specialize(symbol)]:
        for symbol in symbols:
            TensorifyState.specialize(symbol)
        raise TensorifyScalarRestartAnalysis


def _run_as_is(module: fx.GraphModule, _example_inputs: object) -> Any:
    return make_boxed_func(module.forward)


def _metadata() -> ViewAndMutationMeta:
    metadata = TracingContext.get().fw_metadata
    assert metadata is not None
    return metadata


@dataclasses.dataclass(frozen=True)
class _Built:
    pair: Pair
    library: _graphopt.Library
    results: list[Description]


class _Compilation:
    """AOTAutograd's hooks for one graph. Only `partition` sees forward and backward together."""

    def __init__(self, module: fx.GraphModule, options: _Options) -> None:
        # Set if the library can be called without AOTAutograd's wrappers, which cost more than a
        # small model's whole step.
        self.direct_call: Callable[..., Any] | None = None
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._options = options
        self._grad_enabled = torch.is_grad_enabled()
        self._built: _Built | None = None

    def partition(self, joint: fx.GraphModule, inputs: Any, **settings: Any) -> Any:
        objects = Objects(joint, is_joint=True)
        if not (built := self._build(objects.rest)):
            return default_partition(joint, inputs, **settings)
        modules = _stand_ins.training_modules(built.library, built.pair, built.results)
        objects.restore(*modules)
        return modules

    def compile_forward(self, module: fx.GraphModule, example_inputs: object) -> Any:
        # Nothing here reuses a saved tensor's memory, and saying so keeps retain_graph allowed.
        _metadata().bw_donated_idxs = []
        self._try_direct_call()
        return _run_as_is(module, example_inputs)

    def compile_inference(self, module: fx.GraphModule, example_inputs: object) -> Any:
        objects = Objects(module, is_joint=False)
        if not (built := self._build(objects.rest)):
            return _run_as_is(module, example_inputs)
        self._try_direct_call()
        function = _stand_ins.inference_function(built.library, built.results)
        return make_boxed_func(objects.around_inference(function))

    def _build(self, module: fx.GraphModule) -> _Built | None:
        options = self._options
        try:
            pair = split(module)
            fake_mode = detect_fake_mode()
            written = _writer.write(
                pair,
                [self._describe_input(node) for node in pair.inputs],
                fake_mode.shape_env if fake_mode else None,
                keep=options.keep,
                guarded=False,
                size_names={},
            )
            flags = [f"--memory-budget={options.memory_budget}", f"--arch={options.arch}"]
            if options.freeze:
                flags.append("--freeze")
            files = [("--plugin", Path(plugin)) for plugin in options.plugins]
            if target := target_file(options.target):
                files.append(("--target", target))
            compiled = compile_text(
                _writer.to_text(written.document),
                [rule if isinstance(rule, Rule) else Path(rule) for rule in options.rules],
                files,
                flags if options.fallback else [*flags, "--no-fallback"],
            )
        except MistracedError:
            raise
        except UnsupportedError as error:
            _leave_to_pytorch(error, options)
            return None
        if options.on_report:
            options.on_report(compiled.report)
        self._built = _Built(pair, open_library(compiled.image, "graph.so"), written.results)
        return self._built

    def _describe_input(self, node: fx.Node) -> _writer.Input:
        role = node.meta["desc"]
        if isinstance(role, descriptors.PlainAOTInput) and role.idx < len(self._placeholders):
            argument = self._placeholders[role.idx].meta.get("grapharg")
            if source := argument and argument.source and argument.source.name:
                owner = source.rpartition("[")[0].rpartition(".")[2]
                kind = {"_parameters": "parameter", "_buffers": "buffer"}.get(owner, "argument")
                return _writer.Input(attribute_path(source) or node.name, kind)
        return _writer.Input(node.name)

    def _try_direct_call(self) -> None:
        if not (built := self._built):
            return
        pair, metadata = built.pair, _metadata()
        # Any other role means a tensor subclass, merged inputs, or a mutation that autograd sees.
        inputs = [descriptors.PlainAOTInput(n) for n in range(len(self._placeholders))]
        outputs = [descriptors.PlainAOTOutput(n) for n in range(len(pair.outputs))]
        unaliased = (OutputType.non_alias, OutputType.unsafe_view_alias)
        mutated = [info for info in metadata.input_info if info.mutates_data]
        if (
            [node.meta["desc"] for node in pair.inputs] == inputs
            and pair.output_roles == outputs
            and all("tensor" in result for result in built.results)
            and all(info.output_type in unaliased for info in metadata.output_info)
            and metadata.grad_enabled_mutation is None
            # The wrappers wait for collectives, and answer DDP's first call, which is on fakes.
            and not metadata.act_input_paths
            and not TracingContext.get().fakify_first_call
            and not any(info.mutations_hidden_from_autograd for info in mutated)
            and (pair.backward is None or (self._grad_enabled and built.library.gradients))
        ):
            self.direct_call = built.library.call

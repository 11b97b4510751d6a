"""The torch.compile backend."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from graphopt._backend import stand_ins
from graphopt._backend.driver import Driver, parse_options
from graphopt._backend.fresh_products import spare_products_from_writes
from graphopt._backend.gpu_guards import guard_numerics
from graphopt._backend.handoff import Handoff
from graphopt._backend.hook_guards import guard_against_new_hooks
from graphopt._backend.objects import Objects
from graphopt._backend.target import ops_to_trace_whole, target_file
from graphopt._backend.unbacked import exclude_ones
from graphopt._capture.checkpoints import eagerly
from graphopt._capture.checks import tracing_checks_plainly
from graphopt._capture.effects import check_no_setters
from graphopt._capture.gpu import arch_of, gpu_among, numerics_flags, tracing_for_gpu
from graphopt._capture.keep import tracing_whole
from graphopt._capture.layouts import check_observed_layouts
from graphopt._capture.pair import Pair
from graphopt._errors import MistracedError, UnsupportedError
from graphopt._native import extension
from graphopt._runtime.library import open_library
from graphopt._runtime.structure import Description
from graphopt._torch import (
    OutputType,
    TensorifyScalarRestartAnalysis,
    TensorifyState,
    TracingContext,
    ViewAndMutationMeta,
    aot_autograd,
    default_partition,
    descriptors,
    inductor_compile,
    make_boxed_func,
    original_symbol,
    tagging_functions_in_checkpoints,
    waits_for_collectives,
    would_lose_a_write,
)


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """The entry point that `torch.compile(backend="graphopt")` calls for each graph.

    `mode` and `name` are torch.compile's own arguments, which libraries pass whatever the backend.
    The mode matters only on a GPU, and the name not at all.
    """
    gpu = gpu_among(example_inputs)
    settings = parse_options({"mode": mode if gpu else None, **(options or {})})
    guard_against_new_hooks()
    if gpu and settings.target is None and not settings.compiler:
        # Inductor generates a GPU's code, unless graphopt's own is asked for.
        if not (options or {}).keys() - {"mode", "arch", "freeze"}:
            compiled: Callable[..., Any] = inductor_compile(
                module, list(example_inputs), settings.mode
            )
            return compiled
        settings = dataclasses.replace(settings, compiler="inductor")
    spare_products_from_writes(module)
    driver = Driver(module, settings)
    if would_lose_a_write(module):
        reason = "this PyTorch would lose a write to a 0-dim float64 tensor; 2.14 does not"
        driver.leave_to_pytorch(UnsupportedError(reason))
        return eagerly(module)
    if settings.rules or settings.passes:
        _fix_float_attributes(module)
    compilation = Handoff(driver) if settings.compiler else _Compilation(driver, gpu)
    through_aot_autograd = aot_autograd(
        partition_fn=compilation.partition,
        fw_compiler=compilation.compile_forward,
        bw_compiler=compilation.compile_backward,
        inference_compiler=compilation.compile_inference,
        keep_inference_input_mutations=True,
    )
    whole = [*settings.keep, *ops_to_trace_whole(target_file(settings.target))]
    try:
        check_no_setters(driver.calls)
        check_observed_layouts(driver.calls)
        differs_at_one = bool(driver.unbacked) and exclude_ones(driver.calls, [*driver.unbacked])
        with (
            tracing_whole(whole),
            tracing_checks_plainly(),
            tracing_for_gpu(None if settings.compiler else gpu),
            tagging_functions_in_checkpoints(),
            driver.marking_operands(),
        ):
            wrapped: Callable[..., Any] = through_aot_autograd(module, example_inputs)
    except MistracedError as error:
        driver.leave_to_pytorch(error)
        return eagerly(module)
    call = compilation.direct_call or wrapped
    views_storage = any(each.name == "as_strided" for each in driver.calls)
    # Dynamo's graph cannot stand in for eager at 1, since it has fixed each result's ndim.
    if (compilation.writes_inputs or views_storage or driver.unbacked) and not differs_at_one:
        return _eagerly_if_refused(call, module, driver)
    return _eagerly_if_failed(call, module) if compilation.has_deferred_writes else call


def _eagerly_if_failed(call: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """A write that autograd sees is made after the call, so one that fails has made none.

    Eager then fails at the same op, with the writes before it made.
    """

    def run(*inputs: Any) -> Any:
        try:
            return call(*inputs)
        except (IndexError, RuntimeError):
            eagerly(module)(*inputs)
            raise

    return run


def _eagerly_if_refused(
    call: Callable[..., Any], module: fx.GraphModule, driver: Driver
) -> Callable[..., Any]:
    """Dynamo does not guard a storage offset, an unbacked size, or that inputs share no memory."""

    def run(*inputs: Any) -> Any:
        try:
            return call(*inputs)
        except extension.Refused as refusal:
            driver.leave_to_pytorch(UnsupportedError(str(refusal)))
        return eagerly(module)(*inputs)

    return run


def _fix_float_attributes(module: fx.GraphModule) -> None:
    """With dynamic=True, Dynamo passes a float such as self.eps as a tensor, which no rule that
    captures a number would match. This has it start again, with those floats as constants."""
    symbols = []
    for node in module.graph.find_nodes(op="placeholder"):
        argument = node.meta.get("grapharg")
        number = getattr(node.meta.get("example_value"), "item_memo", None)
        if argument and isinstance(number, torch.SymFloat) and "." in argument.source.name:
            symbols.append(original_symbol(number))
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
    library: "extension.Library"
    results: list[Description]


class _Compilation:
    """AOTAutograd's hooks for one graph. Only `partition` sees forward and backward together."""

    def __init__(self, driver: Driver, gpu: torch.device | None) -> None:
        # Set if the library can be called without AOTAutograd's wrappers, which cost more than a
        # small model's whole step.
        self.direct_call: Callable[..., Any] | None = None
        self._driver = driver
        self._gpu = gpu
        self._grad_enabled = torch.is_grad_enabled()
        self._built: _Built | None = None

    @property
    def writes_inputs(self) -> bool:
        return bool(self._built and self._built.pair.forward.mutations)

    @property
    def has_deferred_writes(self) -> bool:
        roles = self._built.pair.output_roles if self._built else ()
        return any(isinstance(role, descriptors.InputMutationAOTOutput) for role in roles)

    def partition(self, joint: fx.GraphModule, inputs: Any, **settings: Any) -> Any:
        objects = Objects(joint, is_joint=True)
        if not (built := self._build(objects.rest)):
            return default_partition(joint, inputs, **settings)
        modules = stand_ins.training_modules(built.library, built.pair, built.results)
        objects.restore(*modules)
        return modules

    def compile_forward(self, module: fx.GraphModule, example_inputs: object) -> Any:
        # Nothing here reuses a saved tensor's memory, and saying so keeps retain_graph allowed.
        _metadata().bw_donated_idxs = []
        self._try_direct_call()
        return _run_as_is(module, example_inputs)

    def compile_backward(self, module: fx.GraphModule, example_inputs: object) -> Any:
        return _run_as_is(module, example_inputs)

    def compile_inference(self, module: fx.GraphModule, example_inputs: object) -> Any:
        objects = Objects(module, is_joint=False)
        if not (built := self._build(objects.rest)):
            return _run_as_is(module, example_inputs)
        self._try_direct_call()
        function = stand_ins.inference_function(built.library, built.results)
        return make_boxed_func(objects.around_inference(function))

    def _build(self, module: fx.GraphModule) -> _Built | None:
        options = self._driver.options
        flags = [f"--arch={options.arch}"]
        if self._gpu or options.target == "cuda":
            guard_numerics()
            flags = [f"--arch={arch_of(self._gpu, options.arch)}", *numerics_flags()]
            flags += ["--target=cuda"] if options.target == "cuda" else []
            flags += ["--cuda-graphs"] if options.replays else []
        flags += ["--freeze"] if options.freeze else []
        flags += [] if options.fallback else ["--no-fallback"]
        if compiled := self._driver.compile(module, flags):
            library = open_library(compiled.image, "graph.so")
            self._built = _Built(compiled.pair, library, compiled.written.results)
        return self._built

    def _try_direct_call(self) -> None:
        if not (built := self._built):
            return
        pair, metadata = built.pair, _metadata()
        # Any other role means a tensor subclass, merged inputs, or a mutation that autograd sees.
        inputs = [descriptors.PlainAOTInput(n) for n in range(len(self._driver.placeholders))]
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
            and not waits_for_collectives(metadata)
            and not TracingContext.get().fakify_first_call
            and not any(info.mutations_hidden_from_autograd for info in mutated)
            and (pair.backward is None or (self._grad_enabled and built.library.gradients))
        ):
            self.direct_call = built.library.call

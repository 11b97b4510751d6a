"""Every private name of PyTorch that the package uses, and every difference between its releases.

A difference is found by testing for the feature, where there is one to test. Each test says which
releases take its branch, so that the branch can go when they do.
"""

import contextlib
import functools
import importlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._C import DisableTorchFunction, DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dynamo import OptimizedModule
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource, ConstantSource, GlobalStateSource, LocalSource
from torch._dynamo.symbolic_convert import (
    InliningInstructionTranslator,
    InstructionTranslator,
    TensorifyState,
)
from torch._dynamo.variables import (
    BaseListVariable,
    ConstantVariable,
    ConstDictVariable,
    TensorVariable,
    nn_module,
)
from torch._export.utils import _compiling_state_context
from torch._functorch._aot_autograd import descriptors, graph_compile
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch._functorch.partitioners import default_partition
from torch._guards import ChainedSource, Guard, Source, TracingContext, detect_fake_mode, tracing
from torch._higher_order_ops.auto_functionalize import auto_functionalized, can_auto_functionalize
from torch._higher_order_ops.effects import _get_effect, _register_effectful_op
from torch._higher_order_ops.wrap import TagActivationCheckpoint
from torch._library import opaque_object
from torch._library.custom_ops import OPDEFS
from torch._library.fake_class_registry import FakeScriptObject
from torch._library.utils import zip_schema
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import (
    clone_preserve_strides,
    compute_required_storage_length,
    make_contiguous_strides_for,
    suggest_memory_format,
)
from torch._subclasses.fake_impls import op_implementations_dict
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.node import _side_effectful_functions
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _pytree as pytree
from torch.utils import checkpoint
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from graphopt._patching import replaced, replaced_entries
from graphopt._version import RELEASE

# The imports above that other modules use as they are.
__all__ = [
    "AttrSource",
    "ChainedSource",
    "ConstantSource",
    "DataDependentOutputException",
    "DisableTorchFunction",
    "DispatchKey",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensor",
    "GlobalStateSource",
    "Guard",
    "GuardBuilder",
    "HigherOrderOperator",
    "LocalSource",
    "OpOverload",
    "OpOverloadPacket",
    "OutputType",
    "Source",
    "TensorifyScalarRestartAnalysis",
    "TensorifyState",
    "TorchDispatchMode",
    "TracingContext",
    "ViewAndMutationMeta",
    "aot_autograd",
    "aot_export_joint_with_descriptors",
    "auto_functionalized",
    "bound_sympy",
    "can_auto_functionalize",
    "clone_preserve_strides",
    "compute_required_storage_length",
    "default_partition",
    "descriptors",
    "detect_fake_mode",
    "install_guard",
    "is_traceable_wrapper_subclass",
    "make_boxed_func",
    "make_contiguous_strides_for",
    "pytree",
    "suggest_memory_format",
    "tracing",
    "unset_fake_temporarily",
    "upsample_compute_output_size",
    "zip_schema",
]

Kernel = Callable[..., Any]

# Settings and modes

disable_autocast = torch._C._DisableAutocast
disable_current_modes = _disable_current_modes
dispatch_below_autograd = torch._C._AutoDispatchBelowAutograd
fp32_precision = torch._C._get_fp32_precision_getter
is_cudnn_enabled, set_cudnn_enabled = torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled
is_mkldnn_enabled, set_mkldnn_enabled = torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled
is_forward_mode_enabled = torch._C._is_fwd_grad_enabled


# Tensors and modules

MODULE_CALL_CODE = nn.Module._call_impl.__code__
# The dicts among a module's attributes. Graph files describe a model under these names too.
CHILD_TABLE = "_modules"
STATE_TABLES = ("_parameters", "_buffers")
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def has_global_module_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES)


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A replaced `step` counts, but not the wrapper by which a scheduler notices a step."""
    module = importlib.import_module("torch.optim.optimizer")
    step = vars(optimizer).get("step")
    return bool(
        (step is not None and not hasattr(step, "_wrapped_by_lr_sched"))
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or module._global_optimizer_pre_hooks
        or module._global_optimizer_post_hooks
    )


def base_of(tensor: Tensor) -> Tensor | None:
    """None unless it is a view."""
    return tensor._base


def version_of(tensor: Tensor) -> int:
    return tensor._version


def state_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold the module's own parameters and buffers."""
    return module._parameters, module._buffers


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """The module behind what torch.compile returned, and any other model as it is."""
    return model._orig_mod if isinstance(model, OptimizedModule) else model


def derived_attributes(module: nn.Module) -> set[str]:
    """Those that PyTorch computes from a module's parameters before each use."""
    names = {"_flat_weights", "_flat_weight_refs"} if isinstance(module, nn.RNNBase) else set()
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, (WeightNorm, SpectralNorm)):
            names.add(hook.name)
        elif isinstance(hook, BasePruningMethod):
            names.add(hook._tensor_name)
    return names


# Ops

parse_schema = torch._C.parse_schema
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention.default
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention.default
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention.default
lstm_cell = torch.ops.aten._thnn_fused_lstm_cell.default
gru_cell = torch.ops.aten._thnn_fused_gru_cell.default
gru_cell_backward = torch.ops.aten._thnn_fused_gru_cell_backward.default
has_kernel = torch._C._dispatch_has_kernel
has_kernel_for = torch._C._dispatch_has_kernel_for_dispatch_key


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def custom_ops() -> list[str]:
    names = torch._C._dispatch_get_all_op_names()
    return sorted(name for name in names if not name.startswith(("aten::", "prims::")))


def custom_ops_with_derivatives() -> list[str]:
    """torch.library.custom_op gives every op an autograd kernel, even without a formula."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("Autograd")
    lacking = {name for name, op in OPDEFS.items() if op._backward_fn is None}
    return sorted(name for name in {*names} - lacking if not name.startswith(("aten::", "prims::")))


def native_kernel(op: OpOverload, key: DispatchKey) -> Kernel:
    return functools.partial(op._op_dk, key)


@contextlib.contextmanager
def python_kernels(op: OpOverload, kernels: Mapping[DispatchKey, Kernel | None]) -> Iterator[None]:
    """None takes a kernel away."""
    try:
        with replaced_entries(op.py_kernels, kernels):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


def fake_kernel(op: OpOverload, kernel: Kernel) -> AbstractContextManager[None]:
    """`kernel` takes the fake mode and the op before the op's arguments."""
    return replaced_entries(op_implementations_dict, {op: kernel})


@contextlib.contextmanager
def traced_without_token(op: OpOverload) -> Iterator[None]:
    """Tracing threads no effect token through `op`, and still keeps it as a side effect."""
    with contextlib.ExitStack() as stack:
        stack.callback(_register_effectful_op, op, _get_effect(op))
        _register_effectful_op(op, None)
        if op not in _side_effectful_functions:
            stack.callback(_side_effectful_functions.discard, op)
            _side_effectful_functions.add(op)
        yield


def wrapping_convolution_choice(wrap: Callable[[Kernel], Kernel]) -> AbstractContextManager[None]:
    """Wraps the function that tracing asks which kernel would run a convolution."""
    return replaced(torch._C, "_select_conv_backend", wrap(torch._C._select_conv_backend))


def checking_one_hot() -> AbstractContextManager[None]:
    """Before 2.14, a traced one_hot gives a row of zeros for a class that is out of range."""
    if RELEASE >= (2, 14):
        return contextlib.nullcontext()
    op, key = torch.ops.aten.one_hot.default, DispatchKey.CompositeImplicitAutograd
    pieces = op.py_kernels.get(key) or native_kernel(op, key)

    def checked(classes: Tensor, num_classes: int = -1) -> Any:
        result = pieces(classes, num_classes)
        is_valid = (classes >= 0) & (classes < result.shape[-1])
        torch._assert_async(
            is_valid.all(), "one_hot: a class is negative, or not below num_classes"
        )
        return result

    return python_kernels(op, {key: checked})


def correct_logsumexp_types(graph: fx.Graph) -> None:
    """2.11 and 2.12 trace the logsumexp of float64 attention as float32."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    for node in graph.find_nodes(op="call_function", target=attention):
        output, traced = node.meta["val"]
        if output.dtype != torch.float64 or traced.dtype == torch.float64:
            continue
        with traced.fake_mode:
            right = traced.double()
        node.meta["val"] = (output, right)
        holders = [user for user in node.users if user.args[1] == 1]
        for holder in holders:
            holder.meta["val"] = right
            holders += [
                user for user in holder.users if user.target is torch.ops.aten.detach.default
            ]


# Symbolic sizes

assume = torch._check  # Tracing records the condition, for a check at run time.
sym_sqrt = torch._sym_sqrt  # type: ignore[attr-defined]

# The files through which a question about a symbolic number reaches its ShapeEnv.
SYMBOLIC_NUMBER_CODE = (
    "__init__.py",
    "fx/experimental/sym_node.py",
    "fx/experimental/symbolic_shapes.py",
)
# The functions and classes that ask about sizes only to choose strides. One that a release has
# renamed costs a needless guard, and never a wrong result.
LAYOUT_CODE = {
    *("K", "_is_non_overlapping_and_dense_or_false", "is_non_overlapping_and_dense"),
    *("_collapse_view_helper", "_reshape_view_helper_core_alg", "_compute_stride"),
    *("_maybe_broadcast", "compute_elementwise_output_logical_to_physical_perm"),
    *("are_strides_like_channels_last_or_false", "conv", "check_contiguous_sizes_strides"),
    *("is_contiguous", "is_channels_last_contiguous_2d", "is_channels_last_contiguous_3d"),
    *("coerce_tangent_and_suggest_memory_format", "meta_copy_"),
}


def quiet_fake_kernels() -> AbstractContextManager[None]:
    """Tracing would log the traceback of each kernel that refuses its arguments."""
    return replaced(logging.getLogger(FakeTensorMode.__module__), "disabled", True)


def range_from(lower: int, bounds: Any) -> Any:
    return ValueRanges(lower, bounds.upper)


def static_value(
    env: symbolic_shapes.ShapeEnv, expr: Any, ranges: Mapping[Any, Any] | None = None
) -> Any:
    """The value that follows from the symbols' ranges and the guards so far, or None."""
    return env._maybe_evaluate_static(expr, var_to_range=ranges and tuple(ranges.items()))


def original_symbol(number: torch.SymFloat) -> str:
    """Its name, even if tracing has since replaced it with a value."""
    return str(number.node._expr)


def estimate(size: int | torch.SymInt) -> int:
    """The example's value, or a guess for a size that comes from the data. It adds no guard."""
    shapes: Any = symbolic_shapes
    if hasattr(shapes, "optimization_hint"):
        return int(shapes.optimization_hint(size))
    return int(shapes.size_hint(size, fallback=8192))  # 2.11; the guess is that of later releases


# Autograd


def gradient_types(node: Any) -> Sequence[Any]:
    """The `shape` and `dtype` of each gradient that an autograd node takes."""
    return list(node._input_metadata)


def running_derivative() -> str | None:
    """The name of the autograd node that is running, such as MmBackward0."""
    node = torch._C._current_autograd_node()
    return None if node is None else str(node.name())


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def replacing_autograd_engine(run: Callable[..., Any]) -> AbstractContextManager[None]:
    return replaced(torch.autograd, "_engine_run_backward", run)


def tracing_as_accumulation() -> AbstractContextManager[None]:
    """Marks the traced nodes as the engine's own sums of gradients, and no op's derivative."""
    mark = {"stack_trace": fx.traceback.GRADIENT_ACC_SPECIAL_STACK}
    return replaced_entries(fx.traceback.get_current_meta(), mark)


def checking_saved_tensor_hooks(check: Callable[[object], None]) -> AbstractContextManager[None]:
    """`check` gets the pack hook of each pair that is about to be set."""
    push = torch._C._autograd._push_saved_tensors_default_hooks

    def checked_push(pack: Any, unpack: Any) -> None:
        check(pack)
        push(pack, unpack)

    return replaced(torch._C._autograd, push.__name__, checked_push)


# Checkpoints


def replacing_checkpoint(run: Callable[..., Any]) -> AbstractContextManager[None]:
    """Each checkpoint calls `run(function, args, kwargs, use_reentrant, context_fn)` instead.

    Models hold torch.utils.checkpoint.checkpoint itself, so this replaces what that calls.
    """

    def implementation(
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        use_reentrant: bool | None = None,
        context_fn: Callable[[], Any] = checkpoint.noop_context_fn,
        **_settings: object,
    ) -> Any:
        return run(function, args, kwargs, use_reentrant is not False, context_fn)

    if hasattr(checkpoint, "_checkpoint_impl"):
        return replaced(checkpoint, "_checkpoint_impl", implementation)

    # Up to 2.13 it is a wrapper that hides its body from Dynamo, and caches that hidden form.
    own = "use_reentrant context_fn preserve_rng_state determinism_check debug early_stop".split()  # noqa: SIM905

    def body(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        settings = {name: kwargs.pop(name) for name in own if name in kwargs}
        return implementation(function, args, kwargs, **settings)

    cache = vars(vars(checkpoint.checkpoint)["__wrapped__"])
    return replaced_entries(cache, {"__dynamo_disable": body})


def number_selective_checkpoint(context: object, number: int) -> None:
    """A selective policy's context marks the traced nodes itself, with this checkpoint number."""
    if isinstance(context, checkpoint._CachingTorchDispatchMode):
        context.ac_graph_id = number


def tagging_functions_in_checkpoints() -> AbstractContextManager[None]:
    """In 2.11, Dynamo's checkpoint does not mark the nodes of an autograd.Function inside it."""
    if not (tag_nodes := getattr(TagActivationCheckpoint, "tag_nodes", None)):
        return contextlib.nullcontext()

    def tag_inside(region: fx.GraphModule) -> None:
        for node in region.graph.nodes:
            if node.target is torch.ops.higher_order.autograd_function_apply:
                forward = getattr(region, node.args[0].target)
                for inner in forward.graph.nodes:
                    inner.meta |= {key: node.meta[key] for key in ("ac_graph_id", "recompute")}
                tag_inside(forward)

    def tag_all(region: fx.GraphModule, is_sac: bool) -> fx.GraphModule:
        tag_inside(tag_nodes(region, is_sac))
        return region

    return replaced(TagActivationCheckpoint, "tag_nodes", staticmethod(tag_all))


def checkpoint_context_fn(region: fx.GraphModule) -> Callable[[], Any] | None:
    """The `context_fn` that the model gave to a checkpoint that Dynamo has traced."""
    return region.meta.get("_checkpoint_context_fn")


# FX, Dynamo and AOTAutograd

guard_globals = _get_closure_vars


def traced_node(tensor: Tensor) -> fx.Node | None:
    """The node that stands for the tensor's present value in the graph that is being traced."""
    if not (mode := proxy_tensor.get_proxy_mode()) or not isinstance(tensor, FunctionalTensor):
        return None
    with DisableTorchFunction():
        inner: Any = from_fun(tensor)
        slot = proxy_tensor.get_proxy_slot(inner, mode.tracer, None)
    return slot.proxy.node if slot else None


def tracing_without_running_constants() -> AbstractContextManager[None]:
    """Tracing would compute with each constant of one element, on the device that it moves to."""
    return replaced(proxy_tensor, "CONSTANT_NUMEL_LIMIT", -1)


def observe_dynamo(
    on_module_call: Callable[[Any, Source, nn.Module], None], on_frame: Callable[[Any, bool], None]
) -> None:
    """From now on, tells of each module call and each frame that Dynamo starts to trace.

    Both get Dynamo's translator. `on_frame` is also told whether the frame is the outermost.
    """
    record = nn_module.record_nn_module_stack

    @contextlib.contextmanager
    def recording(module_key: str, source: Source, tx: Any, mod: nn.Module) -> Iterator[None]:
        with record(module_key, source, tx, mod):
            on_module_call(tx, source, mod)
            yield

    def observe(kind: Any) -> None:
        start = kind.__init__

        @functools.wraps(start)
        def starting(translator: Any, *args: Any, **kwargs: Any) -> None:
            start(translator, *args, **kwargs)
            on_frame(translator, kind is InstructionTranslator)

        kind.__init__ = starting

    nn_module.record_nn_module_stack = recording
    observe(InstructionTranslator)
    observe(InliningInstructionTranslator)


def current_translator() -> Any:
    """That of the frame that Dynamo is compiling, or None."""
    with contextlib.suppress(AttributeError):
        return InstructionTranslator.current_tx()
    return None


UNKNOWN = object()


def tracked_value(tracker: Any) -> Any:
    """A node of Dynamo's graph, a constant, a list or a dict of those, or UNKNOWN.

    What the traced code has not looked at is unknown, since nothing guards it.
    """
    if tracker is None or not tracker.is_realized():
        return UNKNOWN
    tracker = tracker.unwrap()
    if isinstance(tracker, TensorVariable):
        return tracker.as_proxy().node
    if isinstance(tracker, BaseListVariable):
        return [*map(tracked_value, tracker.items)]
    if isinstance(tracker, ConstDictVariable):
        items = ((tracked_value(key.vt), value) for key, value in tracker.items.items())
        return {key: tracked_value(value) for key, value in items if isinstance(key, str)}
    return tracker.value if isinstance(tracker, ConstantVariable) else UNKNOWN


def assigned_attributes(translator: Any, module: nn.Module) -> dict[str, Any]:
    """What the traced code has assigned so far, which the module itself does not show yet."""
    effects = translator.output.side_effects
    trackers = effects.store_attr_mutations.get(effects.id_to_variable.get(id(module)), {})
    return {name: tracked_value(tracker) for name, tracker in trackers.items()}


def rename(node: fx.Node, name: str) -> None:
    node._rename(name)


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """torch.compiler.is_exporting() holds, and backward is traced outside autocast, as it runs."""
    with _compiling_state_context(), torch._functorch.config.patch(backward_pass_autocast="off"):
        yield


def would_lose_a_write(module: fx.GraphModule) -> bool:
    """Before 2.14, Dynamo may take a 0-dim float64 tensor for a number, and drop writes to it."""
    if RELEASE >= (2, 14):
        return False
    unused = [node for node in module.graph.nodes if node.op.startswith("call") and not node.users]
    numbers = [getattr(node.meta.get("example_value"), "item_memo", None) for node in unused]
    return any(isinstance(number, torch.SymFloat) for number in numbers)


def is_marked_boxed(function: object) -> bool:
    """Whether it says that it takes its arguments as one list."""
    return getattr(function, "_boxed_call", False)


def inductor_compile(module: fx.GraphModule, example_inputs: list[Any], mode: str | None) -> Any:
    from torch._inductor import list_mode_options  # It takes a second to import.
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, example_inputs, config_patches=list_mode_options(mode or "default"))


def waits_for_collectives(metadata: Any) -> bool:
    """Whether AOTAutograd's wrappers wait for an input that is a pending collective's result."""
    if hasattr(metadata, "act_input_paths"):
        return bool(metadata.act_input_paths)
    # 2.12 and 2.13. In 2.11 such an input is a tensor subclass, which the input's role shows.
    return bool(getattr(metadata, "act_input_indices", None))


# Opaque objects: Python objects that a graph hands on without looking inside

_opaque: Any = opaque_object
_HAS_CUSTOM_CLASSES = hasattr(opaque_object, "register_custom_class")  # from 2.14
_HAS_OPAQUE_NODES = hasattr(graph_compile, "is_opaque_node")  # from 2.12
_OpaqueBase: Any = (
    importlib.import_module("torch._custom_class_base").CustomClassBase
    if _HAS_CUSTOM_CLASSES
    else importlib.import_module("torch._opaque_base").OpaqueBase
)


class Carried(_OpaqueBase):  # type: ignore[misc]
    """AOTAutograd hands this from forward to backward as it is, past saved-tensor hooks."""

    def __init__(self, value: object) -> None:
        self.value = value


class _FakeCarried(FakeScriptObject, _OpaqueBase):  # type: ignore[misc]
    """2.11 wants a FakeScriptObject in the graph, and then returns it from DDP's first call."""


if _HAS_CUSTOM_CLASSES:
    _opaque.register_custom_class(Carried, typ="symbolic")
else:
    _opaque.register_opaque_type(Carried, typ="reference")
if not _HAS_OPAQUE_NODES:
    _opaque.register_opaque_type(_FakeCarried, typ="reference")


def fake_carried() -> object:
    """The meta["val"] of a node whose value is a Carried."""
    return Carried(None) if _HAS_OPAQUE_NODES else _FakeCarried(None, Carried.__name__, None)


def is_opaque(node: fx.Node) -> bool:
    if _HAS_OPAQUE_NODES:
        return graph_compile.is_opaque_node(node)
    return isinstance(node.meta.get("val"), (FakeScriptObject, torch.ScriptObject, _OpaqueBase))

"""Where a program's result depends on a tensor's strides, checks those of PyTorch's trace.

The trace has the strides of fake kernels, which are not always the real kernels'. That is harmless
until a program looks at them, or writes through something that is a view for only some strides.
"""

import contextlib
import operator
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from graphopt._capture.symbols import SYMBOLIC
from graphopt._errors import MistracedError
from graphopt._torch import (
    OpOverloadPacket,
    base_of,
    compute_required_storage_length,
    disable_current_modes,
    make_contiguous_strides_for,
    pytree,
    version_of,
)

READS_STRIDES = {"as_strided", "as_strided_", "as_strided_scatter", "stride", "is_contiguous"}
_EXPANDS = {"expand", "expand_as", "broadcast_to", "broadcast_tensors"}
# As a method, as Python's operator, and as the function for that in Dynamo's graphs.
_IN_PLACE = re.compile(
    r"\w*[^_]_|(__)?(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))(__)?"
)
ALWAYS_ROW_MAJOR = {"linear", "mm", "addmm", "bmm", "baddbmm", "embedding"}
MAY_BE_VIEW = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to", "rearrange"}


class Call(NamedTuple):
    """A call of PyTorch's Python interface, on traced tensors."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "").partition(".")[0]

    @property
    def operands(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def updated(self) -> list[Tensor]:
        """The tensors that it writes to, as far as its name and its keywords say."""
        if _IN_PLACE.fullmatch(self.name) or self.kwargs.get("inplace"):
            return [x for x in self.operands[:1] if _is_written(x)]
        return tensors_in(self.kwargs.get("out"))


def calls_in(module: fx.GraphModule) -> list[Call]:
    """Those of one of Dynamo's graphs."""
    calls = []
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        function = getattr(Tensor, node.target, None) if node.op == "call_method" else node.target
        if callable(function):
            args, kwargs, result = fx.map_arg(
                (node.args, node.kwargs, node), lambda x: x.meta.get("example_value")
            )
            calls.append(Call(function, tuple(args), dict(kwargs), result))
    return calls


def check_observed_layouts(calls: Sequence[Call]) -> None:
    """Runs the real kernel of each op whose result's strides can matter."""
    _check_no_write_through_expand(calls)
    if any(call.name.startswith("as_strided") and _is_written(call.operands[0]) for call in calls):
        _check_updates_keep_strides(calls)
    observed: set[int] = set()
    for call in reversed(calls):
        if not observed and call.name not in READS_STRIDES | MAY_BE_VIEW:
            continue
        results = tensors_in(call.result)
        is_written = call.name in MAY_BE_VIEW and any(map(_is_written, call.operands + results))
        decides = any(id(result) in observed for result in results)
        if decides:
            _check_strides(call)
        if call.name in ALWAYS_ROW_MAJOR:
            continue
        if decides or is_written or call.name in READS_STRIDES:
            observed.update(map(id, call.operands))


def layout_may_matter(call: Call) -> bool:
    """Whether it reads its operand's strides, or may view an operand that is ever written."""
    if call.name in MAY_BE_VIEW and (call.name != "to" or "memory_format" in call.kwargs):
        return any(map(_is_written, call.operands + tensors_in(call.result)))
    return call.name in READS_STRIDES


def _check_no_write_through_expand(calls: Sequence[Call]) -> None:
    """PyTorch traces one by adding a difference, which rounds, makes NaNs and promotes integers."""
    expanded: set[int] = set()
    for call in calls:
        if not expanded and call.name not in _EXPANDS:
            continue
        if not expanded.isdisjoint(map(id, call.updated)):
            raise MistracedError(
                "PyTorch traces a write through expand inexactly; use unsqueeze or view in its "
                "place, or use torch.compile, which runs it eagerly"
            )
        if call.name in _EXPANDS or not expanded.isdisjoint(map(id, call.operands[:1])):
            bases = {id(x if base_of(x) is None else base_of(x)) for x in call.operands}
            expanded.update(id(x) for x in tensors_in(call.result) if id(base_of(x)) in bases)


def _check_updates_keep_strides(calls: Sequence[Call]) -> None:
    """An update is traced as an op with a new result, which may be laid out otherwise."""
    for call in calls:
        if not all(map(is_row_major, call.updated)):
            raise MistracedError(
                f"the model calls as_strided after {call.name}, whose trace may not keep the "
                "strides of the tensor that it updates; use ordinary views"
            )


def check_written_slices(nodes: Sequence[fx.Node], calls: Sequence[Call]) -> None:
    """PyTorch compares strides to find which slice of its base a custom op writes to.

    It uses the strides that the base had at first, and an update may have changed those since.
    """
    for node in nodes:
        if node.target is not torch.ops.higher_order.auto_functionalized_v2:
            continue
        name = node.args[0].overloadpacket.__name__  # type: ignore[union-attr]
        views = (x for call in calls if call.name == name for x in call.operands)
        originals = [_layout(base) for base in map(base_of, views) if base is not None]
        settings: Any = node.kwargs
        for prefix in (key.removesuffix("dim") for key in settings if key.endswith("_slice_dim")):
            base = settings["_all_bases"][settings[prefix.replace("_slice_", "_base_index")]]
            if originals and _layout(base.meta["val"]) not in originals:
                raise MistracedError(
                    f"PyTorch traces the wrong view for {name}, since an earlier write through a "
                    "transpose changed its base's strides; make that write without the transpose"
                )


def tensors_in(values: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]


def _is_written(tensor: Tensor) -> bool:
    return tensor.is_inference() or version_of(tensor) > 0


def _example(value: Any) -> Any:
    return value.node.hint if isinstance(value, SYMBOLIC) else value


def _layout(tensor: Tensor) -> tuple[list[int], list[int]]:
    return [*map(_example, tensor.shape)], [*map(_example, tensor.stride())]


def _steps(sizes: list[int], strides: list[int]) -> list[int]:
    return [stride for size, stride in zip(sizes, strides, strict=True) if size > 1]


def is_row_major(tensor: Tensor) -> bool:
    sizes, strides = _layout(tensor)
    dense = make_contiguous_strides_for(sizes)
    return _steps(sizes, strides) == _steps(sizes, [*dense])


def _zeros(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return _example(value)
    sizes, strides = _layout(value)
    elements = compute_required_storage_length(sizes, strides, 0)
    # Which kernel runs may depend on which operands need a gradient.
    storage = torch.zeros(elements, dtype=value.dtype, device=value.device)
    return storage.requires_grad_(value.requires_grad).clone().as_strided(sizes, strides)


def _check_strides(call: Call) -> None:
    traced = tensors_in(call.result)
    tensors = call.operands + traced
    package = (getattr(call.function, "__module__", None) or "torch").partition(".")[0]
    is_pytorchs = package in ("torch", operator.add.__module__) and (
        getattr(call.function, "namespace", "aten") == "aten"
        and not isinstance(call.function, OpOverloadPacket)
    )
    if not is_pytorchs or any(
        x.layout is not torch.strided or None in _layout(x)[0] for x in tensors
    ):
        return
    if all(map(is_row_major, tensors)):
        return
    real: list[Tensor] = []
    with (
        contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError),  # zeros may not suit
        disable_current_modes(),
        torch.random.fork_rng(devices=[]),
        torch.set_grad_enabled(any(result.requires_grad for result in traced)),
        warnings.catch_warnings(action="ignore"),
    ):
        args, kwargs = pytree.tree_map(_zeros, (call.args, call.kwargs))
        real = tensors_in(call.function(*args, **kwargs))
    for found, expected in zip(map(_layout, traced), map(_layout, real), strict=False):
        if found[0] == expected[0] and 0 not in found[0] and _steps(*found) != _steps(*expected):
            raise MistracedError(
                f"the model depends on the strides of {call.name}'s result, which are "
                f"{expected[1]} but are traced as {found[1]}; give it a memory_format with clone"
            )

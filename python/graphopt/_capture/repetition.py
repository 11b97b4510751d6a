"""One graph serves every call only if no call depends on what an earlier one assigned.

This traces two calls in a row, each on inputs of its own, and compares what they compute.
"""

import collections
import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from graphopt._capture.assignments import Assignment, refuse
from graphopt._capture.examples import Examples
from graphopt._capture.flat_call import FlatCall
from graphopt._capture.pair import is_scalar, split
from graphopt._capture.symbols import SYMBOLIC
from graphopt._capture.tracing import trace
from graphopt._runtime.binding import checksum
from graphopt._runtime.snapshot import Change, Snapshot, undo
from graphopt._torch import (
    HigherOrderOperator,
    OpOverload,
    disable_current_modes,
    pytree,
    schema_of,
)

_RESULT = ""  # in the place of a path


class _AppendOnly(list[Any]):
    """Its length differs in every call, even where two calls happen to go the same way."""

    path = ""

    def _refuse(self, *_: object) -> NoReturn:
        refuse(self.path, "and reads that list")

    __len__ = __iter__ = __getitem__ = __contains__ = __reversed__ = __add__ = _refuse
    count = index = copy = _refuse


@contextlib.contextmanager
def _made_again(model: object, assignments: Sequence[Assignment]) -> Iterator[None]:
    changes = [each.change for each in assignments]
    for change in changes:
        change.put(change.new)
    try:
        for each in {(a.module, a.name): a for a in assignments if a.appends}.values():
            assert isinstance(model, nn.Module)
            guarded = _AppendOnly(each.change.holder)
            guarded.path = each.change.path.rpartition(".")[0]
            attributes = vars(model.get_submodule(each.module or ""))
            changes.append(Change(guarded.path, attributes, each.name, each.change.holder, guarded))
            changes[-1].put(guarded)
        yield
    finally:
        undo(changes[::-1])


def _assigned(assignments: Sequence[Assignment]) -> dict[str, Any]:
    """By path. What is appended to a list has the list's."""
    values = {each.change.path: each.change.new for each in assignments if not each.appends}
    appended = collections.defaultdict(list)
    for each in assignments:
        if each.appends:
            appended[each.change.path.rpartition(".")[0]].append(each.change.new)
    return values | appended


def _outline(value: Any) -> str:
    """All of a value but its tensors."""
    leaves, structure = pytree.tree_flatten(value)
    plain = (bool, int, float, str, torch.dtype, *SYMBOLIC)
    return f"{structure} {[x if isinstance(x, plain) else type(x) for x in leaves]}"


class _Expressions:
    """Gives equal numbers to nodes that compute the same from their own call's inputs."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._table: dict[str, int] = {}
        self._numbers: dict[fx.Node, int] = {}
        self._constants: dict[fx.Node, Any] = {}  # the values that follow from no input
        inputs = module.graph.find_nodes(op="placeholder")
        for position, node in enumerate(inputs):
            self._numbers[node] = self._number_of(f"input {position % (len(inputs) // 2)}")
        with disable_current_modes():
            for node in module.graph.nodes:
                if node.op in ("get_attr", "call_function") and not is_scalar(node):
                    self._numbers[node] = self._number_of(self._describe(node))

    def number(self, value: Any) -> Any:
        if isinstance(value, fx.Node) and is_scalar(value):
            return re.sub(r"\bu\d+", "u", str(value.meta["val"]))  # Each call has its own u0.
        return self._numbers[value] if isinstance(value, fx.Node) else value

    def sources(self, values: Sequence[Any]) -> set[fx.Node]:
        """The inputs and the random draws that the values follow from."""
        seen: set[fx.Node] = set()
        pending = [value for value in values if isinstance(value, fx.Node)]
        while pending:
            if (node := pending.pop()) not in seen and not is_scalar(node):
                seen.add(node)
                pending += node.all_input_nodes
        return {node for node in seen if node.op == "placeholder" or _is_impure(node)}

    def _number_of(self, text: str) -> int:
        return self._table.setdefault(text, len(self._table))

    def _describe(self, node: fx.Node) -> str:
        """A cache and the nodes that would fill it are told to be equal by their values."""
        if node.op == "get_attr":
            value = self._constants[node] = getattr(self._module, str(node.target))
            return value.code if isinstance(value, fx.GraphModule) else _text_of(value)
        if not _is_impure(node):
            # It fails for a node that needs an input, or a GPU that this machine lacks.
            with contextlib.suppress(KeyError, RuntimeError, AssertionError, TypeError):
                args, kwargs = fx.map_arg((node.args, node.kwargs), self._value)
                self._constants[node] = node.target(*args, **kwargs)  # type: ignore[operator]
                return _text_of(self._constants[node])
        return f"{node.target} {fx.map_arg((node.args, node.kwargs), self.number)}"

    def _value(self, node: fx.Node) -> Any:
        if not is_scalar(node):
            return self._constants[node]
        number = node.meta["val"]
        return number.node.hint if isinstance(number, SYMBOLIC) else number


def _text_of(value: Any) -> str:
    tensors = [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor)]
    return str([(x.dtype, x.shape, checksum(x)) for x in tensors])


def _is_impure(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return isinstance(op, HigherOrderOperator)
    is_custom = op.namespace not in ("aten", "prims")
    return is_custom or schema_of(op).is_mutable or torch.Tag.nondeterministic_seeded in op.tags


def check_calls_repeat(call: FlatCall, examples: Examples, dynamic: Any, suspect: str) -> None:
    """`call` and `examples` are new. `suspect` is the path to blame if the results differ."""

    def refuse_difference(path: str) -> NoReturn:
        why = "so that its next call differs (if only once, call it before export)"
        refuse(suspect if path == _RESULT else path, why)

    paths: list[str] = []  # of the first call's outputs, and so of the second's

    def twice(inputs: Sequence[Tensor]) -> list[Any]:
        half = len(inputs) // 2
        outputs: list[Any] = []

        def observe(values: dict[str, Any]) -> dict[str, str]:
            paths.clear()
            for path, value in values.items():
                tensors = Snapshot({"": value}).tensors
                outputs.extend(x.detach().clone() for x in tensors)
                paths.extend([path] * len(tensors))
            return {path: _outline(value) for path, value in values.items()}

        result, first = call.run(inputs[:half]), call.assignments.all
        before = observe({_RESULT: result, **_assigned(first)})
        with _made_again(call.model, first):
            result = call.run(inputs[half:])
        kept = _assigned([each for each in first if not each.appends])
        after = observe({_RESULT: result, **kept, **_assigned(call.assignments.all)})
        for path in before | after:
            if before.get(path) != after.get(path):
                refuse_difference(path)
        return outputs

    fakes = call.fake_inputs(examples, dynamic)
    with examples.mode:
        twins = [
            x.new_empty_strided(x.shape, x.stride()).requires_grad_(x.requires_grad) for x in fakes
        ]
    pair = split(trace(twice, [*fakes, *twins], call.model, examples), call.torch_calls)

    # Each input ends with its mutation, or else as it was.
    finals = [pair.forward.mutations.get(node, node) for node in pair.inputs]
    ones = [*pair.outputs[: len(paths)], *finals[: len(fakes)]]
    others = [*pair.outputs[len(paths) :], *finals[len(fakes) :]]
    paths += [_RESULT] * len(fakes)
    expressions = _Expressions(pair.module)
    of_first_call = expressions.sources(ones)
    for path, one, other in zip(paths, ones, others, strict=True):
        is_same = expressions.number(one) == expressions.number(other)
        if not is_same or of_first_call & expressions.sources([other]):
            refuse_difference(path)

"""Where a functional graph's writes to its inputs stood in the program.

A call that fails must have made the writes that come before the failing op, and no others.
"""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import fx

from graphopt._errors import MistracedError
from graphopt._torch import HigherOrderOperator, OpOverload

Mutations = Mapping[fx.Node, fx.Node]  # an input, and the value that it ends with

_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_functional.default


def _op(node: fx.Node) -> OpOverload | None:
    return node.target if isinstance(node.target, OpOverload) else None


def _is_view(node: fx.Node) -> bool:
    return bool((op := _op(node)) and op.is_view)


def _is_scatter(node: fx.Node) -> bool:
    return bool((op := _op(node)) and op.overloadpacket.__name__.endswith("_scatter"))


def _write_backs(values: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes that may carry a write through a view back to its base."""
    found: set[fx.Node] = set()
    pending = list(values)
    while pending:
        if (node := pending.pop()) not in found and (_is_view(node) or _is_scatter(node)):
            found.add(node)
            pending += node.all_input_nodes
    return found


def in_program_order(nodes: list[fx.Node], mutations: Mutations) -> list[fx.Node]:
    """PyTorch defers a write-back until the base is next read. This moves it up to the write."""
    if not (movable := _write_backs(mutations.values())):
        return nodes
    places: dict[fx.Node, tuple[int, int]] = {}
    for index, node in enumerate(nodes[0].graph.nodes):
        earliest = max((places[x][0] for x in node.all_input_nodes), default=index)
        places[node] = earliest if node in movable else index, index
    return sorted(nodes, key=places.__getitem__)


def _overwritten(value: fx.Node) -> object:
    """The operand that the op's in-place form would have turned into `value`."""
    if value.target is not operator.getitem:
        return value.args[0] if _op(value) and value.args else None
    source, index = value.all_input_nodes[0], value.args[1]
    assert isinstance(index, int)
    if source.target is _BATCH_NORM:  # Its running statistics are both argument and result 3 and 4.
        return source.args[index]
    is_foreach = "_foreach_" in str(source.target) and isinstance(source.args[0], Sequence)
    return source.args[0][index] if is_foreach else None  # type: ignore[index]


def _versions(input: fx.Node, last: fx.Node) -> list[fx.Node]:
    """The values that the input has in turn, as far as they can be told."""

    def kind(node: fx.Node) -> str:
        value = node.meta["val"]
        return f"{value.dtype} {value.shape}"

    versions: list[fx.Node] = []
    node: object = last
    views = 0  # Between a view and its inverse, the values are in another arrangement.
    while isinstance(node, fx.Node) and node is not input:
        if views == 0 and isinstance(node.meta.get("val"), torch.Tensor):
            versions += [node] if kind(node) == kind(input) else []
        views += _is_view(node)
        node = _overwritten(node)
    return versions[::-1] if node is input else []


def _may_fail(node: fx.Node) -> bool:
    """Only the compiler knows. This spares it the writes with nothing but arithmetic between."""
    if (op := _op(node)) is None:
        return isinstance(node.target, HigherOrderOperator)
    if op.is_view or _is_scatter(node) or op is torch.ops.aten.copy.default:
        return False
    result = node.meta.get("val")
    is_real = isinstance(result, torch.Tensor) and result.is_floating_point()
    return "_foreach_" not in str(op) and not (is_real and torch.Tag.pointwise in op.tags)


def _stays_in_place(node: fx.Node) -> bool:
    """The compiler updates the input where it lies for these, unless it must write it twice."""
    return _is_scatter(node) or any(word in str(node.target) for word in (".index_", ".scatter"))


def earlier(nodes: list[fx.Node], mutations: Mutations) -> list[tuple[fx.Node, fx.Node]]:
    """The values, before their last, that inputs hold while an op runs that may fail."""
    counts = itertools.accumulate(map(_may_fail, nodes)) if mutations else ()
    failures_so_far = dict(zip(nodes, counts, strict=False))
    writes = []
    for input, last in mutations.items():
        versions = _versions(input, last)
        if not all(map(_stays_in_place, versions)):
            pairs = itertools.pairwise(versions)
            writes += [(input, a) for a, b in pairs if failures_so_far[a] < failures_so_far[b]]
    return writes


def check_none_is_checkpointed(mutations: Mutations) -> None:
    chain = _write_backs(mutations.values())
    values = {*mutations.values(), *(x for node in chain for x in node.all_input_nodes)} - chain
    # A buffer that is replaced is written afterwards, with a copy of the value that was assigned.
    copies = [value for value in values if value.target is torch.ops.aten.copy.default]
    values |= {copy.all_input_nodes[-1] for copy in copies}
    if any("recompute" in value.meta for value in values if value.op != "placeholder"):
        raise MistracedError(
            "a checkpointed function updates a buffer or an input, which eager does again in "
            "backward; checkpoint around that layer, or use torch.compile, which runs it eagerly"
        )

"""Splits AOTAutograd's joint graph into forward and backward, recomputing nothing."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphopt._capture import writes
from graphopt._capture.layouts import Call, check_written_slices
from graphopt._capture.symbols import SYMBOLIC
from graphopt._errors import MistracedError, UnsupportedError
from graphopt._torch import OpOverload, correct_logsumexp_types, descriptors, pytree, schema_of

aten = torch.ops.aten

_WAIT = "_c10d_functional.wait_tensor.default"

# These check what the graph's types and guards already say.
_TYPE_CHECKS = (
    aten._assert_scalar.default,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


@dataclass
class Phase:
    nodes: list[fx.Node]
    mutations: dict[fx.Node, fx.Node]  # an input, and the value that it ends with
    # An input, and a value that it has if the call fails before its next write.
    earlier_writes: list[tuple[fx.Node, fx.Node]]


@dataclass
class Pair:
    module: fx.GraphModule
    inputs: list[fx.Node]
    outputs: list[Any]  # nodes, and Python constants
    output_roles: list[descriptors.AOTOutput]
    tangents: dict[fx.Node, int]  # the index of the output that each is the gradient of
    gradients: dict[fx.Node, fx.Node]  # by input
    saved: list[fx.Node]
    forward: Phase
    backward: Phase | None


def is_scalar(node: fx.Node) -> bool:
    """Whether the node computes a number, which is written as an expression where it is used."""
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def reads_integer(node: fx.Node) -> bool:
    """Whether the node takes an integer out of a tensor."""
    is_item = node.target is aten._local_scalar_dense.default
    return is_item and isinstance(node.meta.get("val"), torch.SymInt)


def is_input_write(node: fx.Node) -> bool:
    if node.target is not aten.copy_.default:
        return False
    target = node.args[0]
    return isinstance(target, fx.Node) and (target.op == "placeholder" or is_input_write(target))


def _written_input(node: fx.Node) -> fx.Node:
    while node.op != "placeholder":
        node = node.all_input_nodes[0]
    return node


def _has_effect(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or op in _TYPE_CHECKS:
        return False
    if reads_integer(node) or node.meta.get("unbacked_bindings"):
        return not is_scalar(node) or reads_integer(node)  # other nodes may use only the size
    if torch.Tag.nondeterministic_seeded in op.tags:
        return True  # so that the later draws are the same whether or not a gradient needs this one
    if op.namespace.startswith("_c10d_functional"):
        return True  # other ranks take part in a collective, even if this one drops the result
    return op.namespace != "profiler" and (schema_of(op).is_mutable or not schema_of(op).returns)


def _check_effect(node: fx.Node) -> None:
    """A functional graph's only writes are the copies into its inputs."""
    op = node.target
    if op is torch.ops.higher_order.with_effects:
        raise UnsupportedError(f"{node.args[1]} has a side effect that must stay in order")
    if not isinstance(op, OpOverload) or is_input_write(node):
        return
    is_hidden = not schema_of(op).returns and op.namespace in ("inductor", "fsdp", "streams")
    if schema_of(op).is_mutable or is_hidden:
        raise MistracedError(f"{op} changes more than the elements of the graph's inputs")


def _zeroes_between_windows(node: fx.Node) -> bool:
    if node.target is not aten.unfold_backward.default:
        return False
    windows, whole = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return not statically_known_true(windows.numel() >= whole.numel())


def _ancestors(roots: Iterable[object], known: set[fx.Node]) -> set[fx.Node]:
    """The nodes that compute `roots`, down to and including those of `known`."""
    found: set[fx.Node] = set()
    pending = [root for root in roots if isinstance(root, fx.Node)]
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            if node not in known:
                pending += [x for x in node.all_input_nodes if not is_scalar(x)]
    return found


def _phase(nodes: Iterable[fx.Node], inputs: list[fx.Node]) -> Phase:
    phase = Phase([], {}, [])
    for node in nodes:
        if is_input_write(node):
            value = node.args[1]
            assert isinstance(value, fx.Node)
            # A write to a tangent is dropped: the library reads tangents but does not own them.
            if (target := _written_input(node)) in inputs:
                phase.mutations[target] = value
        if node.op != "placeholder":
            phase.nodes.append(node)
    return phase


def split(module: fx.GraphModule, calls: Sequence[Call]) -> Pair:
    """`calls` are those that were traced."""
    correct_logsumexp_types(module.graph)
    nodes = list(module.graph.nodes)
    placeholders = [node for node in nodes if node.op == "placeholder"]
    for node in nodes:
        _check_effect(node)
        # torch.distributed knows pending work by its tensor, and a library gets only the memory.
        if str(node.target) == _WAIT and node.args[0] in placeholders:
            raise UnsupportedError("the graph waits for a collective that started outside it")
    check_written_slices(nodes, calls)
    inputs = [node for node in placeholders if not node.meta["desc"].is_tangent()]
    tangents = [node for node in placeholders if node.meta["desc"].is_tangent()]

    results, roles = nodes[-1].args[0], pytree.tree_leaves(nodes[-1].meta["desc"])
    results = pytree.tree_leaves(results)
    # A joint graph ends with a gradient or None for each input.
    is_joint = any(node.meta.get("partitioner_tag") == "is_forward" for node in nodes)
    count = len(results) - len(inputs) if is_joint else len(results)
    outputs, roles = results[:count], roles[:count]
    gradients = {x: dx for x, dx in zip(inputs, results[count:], strict=False) if dx is not None}

    # Nodes that later passes inserted have no tag, so the phases are told apart by position.
    tags = [node.meta.get("partitioner_tag") for node in nodes]
    end = len(nodes) - tags[::-1].index("is_forward") if is_joint else len(nodes)
    early = set(nodes[:end]) - set(tangents)
    early |= {node for node, tag in zip(nodes, tags, strict=True) if tag == "must_be_in_forward"}
    effects = [node for node in nodes if _has_effect(node)]

    tensors = [node for node in outputs if isinstance(node, fx.Node) and not is_scalar(node)]
    forward = _ancestors([*tensors, *(node for node in effects if node in early)], set())
    early |= forward
    # Only tensors can be saved, so a tuple is unpacked in the phase that made it.
    early |= {n for n in nodes if n.target is operator.getitem and n.args[0] in early}
    backward = _ancestors([*gradients.values(), *(e for e in effects if e not in early)], early)
    saved = {node for node in backward & early if node.op != "get_attr"}
    forward |= _ancestors(saved, set())
    backward -= saved
    if any(map(_zeroes_between_windows, forward)):
        raise MistracedError(
            "PyTorch traces a write through unfold wrongly, unless the windows cover the dim; "
            "write through slices, or use torch.compile, which runs it eagerly"
        )

    forward_phase = _phase((n for n in nodes if n in forward), inputs)
    if is_joint:
        writes.check_none_is_checkpointed(forward_phase.mutations)
    forward_phase.nodes = writes.in_program_order(forward_phase.nodes, forward_phase.mutations)
    # An op with out= leaves no trace of which of its operands it overwrote, if any.
    if not any("out" in call.kwargs for call in calls):
        forward_phase.earlier_writes = writes.earlier(forward_phase.nodes, forward_phase.mutations)
    return Pair(
        module=module,
        inputs=inputs,
        outputs=outputs,
        output_roles=roles,
        tangents={node: _output_of(node, roles) for node in tangents},
        gradients=gradients,
        saved=[node for node in nodes if node in saved],
        forward=forward_phase,
        backward=_phase((n for n in nodes if n in backward), inputs) if is_joint else None,
    )


def branch(module: fx.GraphModule) -> Pair:
    """A graph that cond or while_loop runs."""
    inputs = module.graph.find_nodes(op="placeholder")
    outputs = pytree.tree_leaves(module.graph.output_node().args[0])
    if not all(isinstance(node, fx.Node) and not is_scalar(node) for node in outputs):
        raise UnsupportedError("a branch or a loop gives a result that is not a tensor")
    needed = _ancestors([*outputs, *filter(_has_effect, module.graph.nodes)], set())
    forward = _phase((node for node in module.graph.nodes if node in needed), inputs)
    return Pair(module, list(inputs), outputs, [], {}, {}, [], forward, None)


def _output_of(tangent: fx.Node, roles: list[descriptors.AOTOutput]) -> int:
    def role_of_output(role: descriptors.AOTInput) -> descriptors.AOTOutput:
        if isinstance(role, descriptors.SubclassGetAttrAOTInput):
            return descriptors.SubclassGetAttrAOTOutput(role_of_output(role.base), role.attr)
        if not isinstance(role, descriptors.TangentAOTInput):
            raise UnsupportedError("a tensor subclass with symbolic sizes needs a gradient")
        return role.output

    role = role_of_output(tangent.meta["desc"])
    if role not in roles:
        raise UnsupportedError(f"the tangent {tangent.meta['desc'].expr()} matches no output")
    return roles.index(role)

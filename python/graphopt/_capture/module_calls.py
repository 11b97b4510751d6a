"""What each call of a module was given, and what the module holds, for rules to ask for by name."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from graphopt._torch import HOOK_TABLES, has_global_module_hooks, traced_node

# In a node's meta: the Operands that it is.
OPERANDS = "graphopt_operands"
# The key of the call that the whole graph is in, where nodes' module stacks leave that out.
ROOT = "root"

# Longer text is no setting, and may be a path or a secret.
_LONGEST_WORD = 24


class Operand:
    """A tensor among a call's arguments."""

    def mark(self, tensor: Tensor) -> None:
        """Does nothing unless a graph is being traced."""
        if node := traced_node(tensor):
            node.meta[OPERANDS] = (*node.meta.get(OPERANDS, ()), id(self))


@dataclasses.dataclass
class ModuleCall:
    kind: type
    attributes: dict[str, Any]
    has_hooks: bool
    # In the signature's order: plain values, Operands, and lists of those.
    arguments: dict[str, Any] | None = None
    is_partial: bool = False


def is_plain(value: object) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_WORD and value.replace("-", "_").isidentifier()
    if isinstance(value, (tuple, list)):
        return len(value) <= _LONGEST_WORD and all(type(x) in (int, float, bool) for x in value)
    if type(value) is int:
        return abs(value) < 2**63
    return value is None or type(value) in (bool, float)


def describe_call(module: nn.Module) -> ModuleCall:
    own = vars(module)
    # A list may be watched for reads by the model, and this is none.
    held = {k: list.copy(v) if isinstance(v, list) else v for k, v in own.items()}
    attributes = {k: v for k, v in held.items() if not k.startswith("_") and is_plain(v)}
    has_hooks = "forward" in own or any(own.get(table) for table in HOOK_TABLES)
    return ModuleCall(type(module), attributes, has_hooks or has_global_module_hooks())


def record_arguments(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Marks the tensors' nodes. Arguments that are neither tensors nor plain are left out."""
    try:
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
    except (TypeError, ValueError):  # A hook changes the arguments, or there is no signature.
        return None
    bound.apply_defaults()
    given: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        is_open = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        given |= value if is_open else {name: value}

    def is_known(value: Any) -> bool:
        if isinstance(value, (tuple, list)):
            return all(map(is_known, value))
        return isinstance(value, Tensor) or is_plain(value)

    def recorded(value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return [*map(recorded, value)]
        if not isinstance(value, Tensor):
            return value
        operand = Operand()
        operand.mark(value)
        return operand

    return {name: recorded(value) for name, value in given.items() if is_known(value)}

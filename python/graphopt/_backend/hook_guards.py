"""By default, Dynamo goes on using a graph after one of its modules has got a hook."""

import collections
import functools
from typing import Any

from torch.utils.hooks import RemovableHandle

from graphopt._torch import (
    ChainedSource,
    Guard,
    GuardBuilder,
    Source,
    TracingContext,
    guard_globals,
    install_guard,
)

_MOST_ROOTS = 1024  # Each layer of a model may be the root of one shared graph.


def guard_against_new_hooks() -> None:
    if not (context := TracingContext.try_get()):
        return
    tables: dict[Source, list[str]] = collections.defaultdict(list)
    for guard in context.guards_context.dynamo_guards:
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            table = guard.originating_source
            root = table.get_base() if isinstance(table, ChainedSource) else table
            tables[root].append(table.name.replace(root.name, "root"))
    for root, expressions in tables.items():
        install_guard(root.make_guard(functools.partial(no_new_hooks, expressions=expressions)))


def no_new_hooks(builder: GuardBuilder, guard: Guard, expressions: list[str]) -> None:
    """Looking at every table in each call would slow a small model by a tenth.

    So a root's tables are looked at again only once a hook of any kind has been registered.
    """
    scope = {"G": builder.scope["G"], **guard_globals()}
    tables_of = eval(f"lambda root: [{', '.join(expressions)}]", scope)  # as Dynamo's guards are
    checked_at: dict[int, int] = {}

    def holds(root: Any) -> bool:
        if checked_at.get(id(root)) == (handles := RemovableHandle.next_id):
            return True
        try:
            if any(tables_of(root)):
                return False
        except (AttributeError, LookupError, TypeError):  # It is not the model that was traced.
            return False
        if len(checked_at) >= _MOST_ROOTS:
            checked_at.clear()
        checked_at[id(root)] = handles
        return True

    reason = [f"no module in {guard.name} has a new hook"]
    builder.get_guard_manager(guard).add_lambda_guard(holds, reason, guard.user_stack)

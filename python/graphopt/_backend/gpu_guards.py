"""Dynamo guards only some of the settings on which a GPU's library depends."""

from graphopt._capture.gpu import numerics_flags
from graphopt._torch import GlobalStateSource, Guard, GuardBuilder, TracingContext, install_guard


def guard_numerics() -> None:
    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(_same_numerics))


def _same_numerics(builder: GuardBuilder, guard: Guard) -> None:
    flags, reason = numerics_flags(), ["the settings for TF32 and determinism are the same"]
    builder.guard_manager.root.add_lambda_guard(
        lambda _frame: numerics_flags() == flags, reason, guard.user_stack
    )

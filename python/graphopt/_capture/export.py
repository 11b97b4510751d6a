"""graphopt.export: writes a model's graph file."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from graphopt._capture import writer
from graphopt._capture.document import capture
from graphopt._capture.optimizer import WholeStep, loss_in
from graphopt._capture.purpose import Purpose
from graphopt._capture.weights import check_weights_can_go_beside, write_with_weights
from graphopt._files import write_atomically


def export(
    model: Callable[..., Any],
    args: Sequence[Any] | Tensor,
    path: str | os.PathLike[str],
    dynamic: bool | Sequence[Any] | Mapping[str, Any] = False,
    keep: Iterable[str] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    method: str | None = None,
    weights: bool = False,
    optimizer: Optimizer | None = None,
    max_grad_norm: float | None = None,
) -> None:
    """Writes the forward and backward graphs of `model(*args, **kwargs)` to `path`.

    There is no backward graph if no output needs a gradient. The model is left as it was.

    `dynamic=True` makes every size of the arguments symbolic. A sequence with an entry for each
    argument, or a mapping by argument name, names the symbolic dims: `({0: "batch"}, None)`.
    `keep` names ops that the compiler must not decompose, such as `"aten.gelu"`.
    `method` names what to trace in place of `forward`.

    `weights=True` also writes the parameters and buffers, as in.safetensors for in.json.

    With `optimizer`, the model returns a loss, and each call of the library is a whole training
    step. That implies `weights=True`. `max_grad_norm` clips as `clip_grad_norm_` does.
    """
    if max_grad_norm is not None and optimizer is None:
        raise ValueError("max_grad_norm needs an optimizer")
    step = None if optimizer is None else WholeStep(model, optimizer, max_grad_norm)
    path, stores_state = Path(path), weights or step is not None
    if stores_state:
        check_weights_can_go_beside(path)  # before the trace, which may take minutes
    captured = capture(
        model,
        args,
        kwargs,
        dynamic,
        keep,
        method=method,
        cases_with_backward=step is not None,
        purpose=Purpose(stores_state, loss_in if step else None),
    )
    if step:
        step.add_to(captured)
    if stores_state and captured.state:
        write_with_weights(path, captured.document, captured.state)
    else:
        write_atomically(path, writer.to_text(captured.document).encode())

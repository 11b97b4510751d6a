"""graphopt.export: writes a model's graph file."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from graphopt._capture import writer
from graphopt._capture.document import capture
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
) -> None:
    """Writes the forward and backward graphs of `model(*args, **kwargs)` to `path`.

    There is no backward graph if no output needs a gradient. The model is left as it was.

    `dynamic=True` makes every size of the arguments symbolic. A sequence with an entry for each
    argument, or a mapping by argument name, names the symbolic dims: `({0: "batch"}, None)`.
    `keep` names ops that the compiler must not decompose, such as `"aten.gelu"`.
    `method` names what to trace in place of `forward`.

    `weights=True` also writes the parameters and buffers, as in.safetensors for in.json.
    """
    path = Path(path)
    if weights:
        check_weights_can_go_beside(path)  # before the trace, which may take minutes
    captured = capture(model, args, kwargs, dynamic, keep, method=method, stores_state=weights)
    if weights and captured.state:
        write_with_weights(path, captured.document, captured.state)
    else:
        write_atomically(path, writer.to_text(captured.document).encode())

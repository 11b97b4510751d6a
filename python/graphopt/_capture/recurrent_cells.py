"""Types of a GPU's fused recurrent cells. PyTorch has none for a GRU, or an LSTM without biases."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from graphopt._torch import fake_kernel, gru_cell, gru_cell_backward, lstm_cell

_GRU_GATES, _GRU_SAVED = 3, 5  # times the hidden size


def _lstm(mode: Any, _op: object, gates: Tensor, _hidden: Tensor, cell: Tensor, *_: Any) -> Any:
    with mode:
        return cell.new_empty(cell.shape), cell.new_empty(cell.shape), gates.new_empty(gates.shape)


def _gru(mode: Any, _op: object, _gates: Tensor, _hidden: Tensor, state: Tensor, *_: Any) -> Any:
    rows, width = state.shape
    with mode:
        return state.new_empty(rows, width), state.new_empty(rows, _GRU_SAVED * width)


def _gru_backward(mode: Any, _op: object, gradient: Tensor, _saved: Tensor, has_bias: bool) -> Any:
    rows, width = gradient.shape
    with mode:
        gates = [gradient.new_empty(rows, _GRU_GATES * width) for _ in range(2)]
        biases = [gradient.new_empty(_GRU_GATES * width) if has_bias else None for _ in range(2)]
        return *gates, gradient.new_empty(rows, width), *biases


@contextlib.contextmanager
def typing_recurrent_cells() -> Iterator[None]:
    with (
        fake_kernel(lstm_cell, _lstm),
        fake_kernel(gru_cell, _gru),
        fake_kernel(gru_cell_backward, _gru_backward),
    ):
        yield

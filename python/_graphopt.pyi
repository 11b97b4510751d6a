from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

def allow_fake_cuda_tensors() -> None:
    """Lets autograd trace them, even if PyTorch was built without CUDA."""

def trim_pool() -> None:
    """Returns the memory that is kept for later steps to the system."""

class Port(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def of(self) -> int: ...
    @property
    def is_saved(self) -> bool: ...
    @property
    def is_state(self) -> bool: ...

class Library:
    description: str
    state_count: int  # of the tensors that forward returns after the outputs
    inputs: list[Port]
    outputs: list[Port]
    tangents: list[Port]
    gradients: list[Port]

    def __init__(self, path: str) -> None: ...
    def stored_weight(self, input: int) -> Tensor | None:
        """A copy of the value that the library holds for this input."""

    def call(self, *inputs: Tensor | int) -> tuple[Tensor, ...]:
        """Returns the outputs, with history."""

    def forward(self, *inputs: Tensor | int) -> tuple[Tensor, ...]:
        """Returns the outputs and then the arena, without history."""

    def backward(
        self, saved: Sequence[Tensor], tangents: Sequence[Tensor | None]
    ) -> tuple[Tensor, ...]:
        """Takes the arena, the saved inputs and the saved outputs, and returns the gradients."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

def allow_fake_cuda_tensors() -> None:
    """Lets autograd trace them, even if PyTorch was built without CUDA."""

def emulate_gpu(stream: int, allocate: Callable[[int], Tensor]) -> None:
    """For tests: from now on, CPU tensors count as a GPU's. `allocate` returns that many bytes."""

def trim_pool() -> None:
    """Returns the memory that is kept for later steps to the system."""

def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two views of one storage could share an element."""

class Refused(RuntimeError):
    """A library did not accept its arguments, and has written nothing."""

class Port(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def of(self) -> int: ...
    @property
    def is_saved(self) -> bool: ...
    @property
    def is_state(self) -> bool: ...
    @property
    def is_written(self) -> bool: ...

class Library:
    name: str
    description: str
    inputs: list[Port]
    outputs: list[Port]
    tangents: list[Port]
    gradients: list[Port]
    held_count: int

    def __init__(self, path: str) -> None: ...
    def entry_points(self) -> list[Library]:
        """This one, which must be the first, and the others. They share their packed weights."""

    def open_weights_beside(self) -> None:
        """Maps the safetensors file beside the library, whose tensors then count as stored."""

    def copy(self) -> Library:
        """Shares the code, but has frozen weights of its own."""

    def image(self) -> bytes:
        """The file as it was when it was opened."""

    def synchronize(self) -> None:
        """Waits for the work that calls have queued on a GPU, and raises if any of it failed."""

    def reads_in_place(self, input: int) -> bool: ...
    def stored_weight(self, input: int) -> Tensor | None:
        """A copy of the value that the library holds for this input."""

    def call(self, *inputs: Tensor | int) -> tuple[Tensor, ...]:
        """Returns the outputs, with history."""

    def infer(self, *inputs: Tensor | int) -> tuple[Tensor, ...]:
        """Returns the outputs, without history."""

    def forward(self, *inputs: Tensor | int) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], Any]:
        """Returns those, the tensors for autograd to save, and whatever else backward needs."""

    def backward(
        self, saved: Sequence[Tensor], rest: Any, tangents: Sequence[Tensor | None]
    ) -> tuple[Tensor, ...]:
        """Returns the gradients."""

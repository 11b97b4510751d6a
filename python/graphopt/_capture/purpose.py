"""How what a graph is exported for changes the inputs and the outputs that are traced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Purpose:
    stores_state: bool = False  # The library holds the parameters and buffers.
    loss_in: Callable[[Any], Tensor] | None = None  # For a whole step, finds the result's loss.

    def state_as_held(self, fake: Tensor) -> Tensor:
        """A stored parameter or buffer has no gaps, and starts its own storage."""
        if not self.stores_state:
            return fake
        order = sorted(range(fake.ndim), key=fake.stride, reverse=True)
        if fake.permute(order).is_contiguous():  # empty_like may change a stride along a size of 1.
            held = fake.new_empty_strided(fake.shape, fake.stride())
        else:
            held = torch.empty_like(fake)
        return held.requires_grad_(fake.requires_grad)

    def detach_outputs(self, outputs: list[Any], result: Any) -> list[Any]:
        """A whole step differentiates only its loss."""
        if self.loss_in is None:
            return outputs
        loss = self.loss_in(result)
        place = next(n for n, output in enumerate(outputs) if output is loss)
        return [
            x.detach() if n != place and isinstance(x, Tensor) and x.requires_grad else x
            for n, x in enumerate(outputs)
        ]

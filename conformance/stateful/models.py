"""Small random models that keep state, and that an index out of range makes fail."""

import random

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH, SLOTS = 5, 8, 7


class Dense(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        return torch.tanh(self.fc(x))


class Tied(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        return x + torch.sin(self.second(torch.sigmoid(self.first(x))))


class Checkpointed(Dense):
    def _inner(self, x: Tensor) -> Tensor:
        return torch.cos(self.fc(torch.softmax(self.fc(x), 1)))

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        y: Tensor = checkpoint(self._inner, x, use_reentrant=False)
        return y


class Lookup(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(SLOTS, WIDTH)

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        y: Tensor = x + self.table(index)
        return y


class Modal(nn.Module):
    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        return x * 0.5 if self.training else x.flip(1)


class Normalized(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, eps=1e-2)

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        y: Tensor = self.norm(x)
        return y


class Average(nn.Module):
    mean: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.randn(WIDTH))

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        before = self.mean.clone()
        self.mean.mul_(0.5).add_(x.detach().mean(0))
        return x * torch.cos(before) + self.mean


class Rows(nn.Module):
    """Writes through views."""

    rows: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rows", torch.randn(3, WIDTH))

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        self.rows[1].copy_(x.detach()[0])
        self.rows.t()[::2].mul_(-0.5)
        return x + self.rows.sum(0)


class Counter(Lookup):
    """Counts both the calls that start and those that end."""

    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        self.count.add_(1)
        y: Tensor = x + self.table(index) * torch.sin(self.count)
        self.count.add_(0.25)
        return y


class Cache(nn.Module):
    cache: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("cache", torch.zeros(SLOTS, WIDTH))

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        self.cache.index_copy_(0, index[:1], x.detach()[:1])
        return x + self.cache.mean(0)


_STATELESS = (Dense, Dense, Tied, Lookup, Modal)
_STATEFUL = (Normalized, Average, Rows, Counter, Cache)


class Model(nn.Module):
    def __init__(self, seed: int, may_checkpoint: bool) -> None:
        super().__init__()
        chance = random.Random(seed)
        self.is_stateful = chance.random() < 0.75
        kinds = _STATELESS + _STATEFUL * self.is_stateful + (Checkpointed,) * 2 * may_checkpoint
        chosen = [Dense, *chance.choices(kinds, k=chance.randint(2, 4))]
        self.blocks = nn.ModuleList(kind() for kind in chosen)
        self.ending = chance.randrange(3)
        self.double()

    def forward(self, x: Tensor, index: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        for block in self.blocks:
            x = block(x, index)
        if self.is_stateful:
            total.add_(x.detach().sum(0))
        if self.ending == 0:
            return x + 1, torch.sin(x + 1).sum(1)
        if self.ending == 1:
            x = torch.exp(x * 0.1)
            return x[-1], x.mean(0)
        return torch.tanh(x), x.square().mean(1)


def arguments(seed: int) -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(ROWS, WIDTH, generator=generator, dtype=torch.float64)
    return x, torch.randint(SLOTS, [ROWS], generator=generator), x[0] * 2

"""PyTorch's OpInfo entries, and their samples as functions of flat tensors."""

import functools
import importlib
import importlib.util
import random
import sys
import types
import unittest
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int64": torch.int64}

# These return memory that nothing has written.
_UNINITIALIZED = ("empty", "new_empty", "resize_")

Function = Callable[..., tuple[Tensor, ...]]


@dataclass(frozen=True, order=True)
class Case:
    """One entry in one dtype."""

    entry: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.entry}/{self.dtype}"


@dataclass(frozen=True)
class Sample:
    case: Case
    number: int  # among all that the entry offers
    function: Function
    tensors: Sequence[Tensor]

    @property
    def is_uninitialized(self) -> bool:
        return self.case.entry.startswith(_UNINITIALIZED)


@functools.cache
def _entries() -> dict[str, Any]:
    # PyTorch's test utilities take only a base class from expecttest, which conda-forge lacks.
    if importlib.util.find_spec("expecttest") is None:
        sys.modules["expecttest"] = types.ModuleType("expecttest")
        vars(sys.modules["expecttest"])["TestCase"] = unittest.TestCase
    # Importing them would forbid changes to torch.backends, which capture and Inductor make.
    with mock.patch("torch.backends.disable_global_flags"):
        module = importlib.import_module("torch.testing._internal.common_methods_invocations")
    # It reseeds around a random op, which cannot be traced and hides that the op is random.
    vars(module)["wrapper_set_seed"] = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {entry.full_name: entry for entry in module.op_db}


def all_cases() -> list[Case]:
    return [
        Case(name, label)
        for name, entry in _entries().items()
        for label, dtype in DTYPES.items()
        if dtype in entry.supported_dtypes("cpu")
    ]


def samples_of(case: Case, most: int, seed: int) -> list[Sample]:
    """A seeded choice of the entry's samples, or with `most` = 0 all of them."""
    entry, dtype = _entries()[case.entry], DTYPES[case.dtype]
    differentiable = (
        entry.supports_autograd
        and dtype.is_floating_point
        and dtype in entry.supported_backward_dtypes("cpu")
    )
    given = list(enumerate(entry.sample_inputs("cpu", dtype, requires_grad=differentiable)))
    if 0 < most < len(given):
        given = random.Random(f"{seed} {case}").sample(given, most)
    return [_flattened(case, number, entry, sample) for number, sample in given]


def _flattened(case: Case, number: int, entry: Any, sample: Any) -> Sample:
    leaves, structure = pytree.tree_flatten(
        ((sample.input, *sample.args), sample.kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
    )

    def function(*tensors: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(tensors)
        args, kwargs = pytree.tree_unflatten(
            [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure
        )
        results = pytree.tree_leaves(entry.op(*args, **kwargs))
        return tuple(
            result if isinstance(result, Tensor) else torch.full((), result)
            for result in results
            if result is not None
        )

    return Sample(case, number, function, [leaf for leaf in leaves if isinstance(leaf, Tensor)])

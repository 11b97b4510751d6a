"""Imported first, since an older PyTorch would fail obscurely on the package's other imports."""

import warnings

import torch

# src/libtorch/installation.h has the same two.
OLDEST_SUPPORTED = (2, 11)
NEWEST_TRIED = (2, 16)

RELEASE = tuple(map(int, str(torch.__version__).split(".")[:2]))
if RELEASE < OLDEST_SUPPORTED:
    raise ImportError(
        "graphopt needs PyTorch {}.{} or later, ".format(*OLDEST_SUPPORTED)
        + f"but {torch.__version__} is installed"
    )
if RELEASE > NEWEST_TRIED:
    warnings.warn(
        "graphopt has been tried with PyTorch up to {}.{}, ".format(*NEWEST_TRIED)
        + f"and will attempt {torch.__version__}",
        stacklevel=1,
    )

"""Imported first: the extension would crash, or fail obscurely, with another PyTorch."""

import torch

SUPPORTED_TORCH = "2.14"

if not str(torch.__version__).startswith(f"{SUPPORTED_TORCH}."):
    raise ImportError(
        f"graphopt was built for PyTorch {SUPPORTED_TORCH}, but {torch.__version__} is installed; "
        f"run: pip install 'torch=={SUPPORTED_TORCH}.*'"
    )

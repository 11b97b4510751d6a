"""What the tests must know of the PyTorch that they run under.

They also call TorchScript by its private names, such as torch.jit._trace.trace, since 2.16 has
dropped the public ones.
"""

from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from graphopt._version import RELEASE

__all__ = ["IS_PINNED", "RELEASE", "traces_group_norm_rightly"]

ENVIRONMENT = Path(__file__).resolve().parents[2] / "environment.yml"
IS_PINNED = f"pytorch={torch.__version__}=" in ENVIRONMENT.read_text()


def traces_group_norm_rightly():
    """Whether tracing keeps a channels-last layout, as eager does."""
    with FakeTensorMode(), torch._dispatch.python.enable_python_dispatcher():
        x = torch.empty(2, 4, 3, 3, memory_format=torch.channels_last)
        return not torch.nn.functional.group_norm(x, 2).is_contiguous()

"""A seeded slice of PyTorch's op suite, and a few random programs."""

import subprocess
import sys

import pytest
import torch

from conformance.database import Case, Sample
from conformance.observation import observe
from conformance.reference import Reference
from conftest import ROOT
from releases import IS_PINNED

# Entries that have been wrong, or crashed.
TROUBLESOME = (
    "__rmatmul__/fp32|_batch_norm_with_update/bf16|empty_strided|fft.ifft/|linalg.inv/|masked_select"
    "|native_dropout_backward|embedding_bag/bf16|^nonzero/|scaled_dot_product_attention/bf16"
)


@pytest.mark.parametrize("selection", ["--slice=150", "--programs=160", TROUBLESOME])
def test_each_outcome_is_the_pinned_one(selection):
    """Under another release than the pinned one, it is enough that none is wrong or crashes."""
    command = [sys.executable, "-m", "conformance", selection]
    command += ["--pins=check"] if IS_PINNED else []
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("scale", [1, 1e-3, 1e-9])
@pytest.mark.parametrize("tolerance", [0, 2e-4])
def test_an_error_is_seen_at_any_scale(scale, tolerance):
    sample = Sample(Case("scaled", "fp32"), 0, lambda x: (x * scale,), [torch.randn(9)])
    reference = Reference(sample, tolerance)
    assert reference.value_fault(observe(sample.function, sample.tensors)) is None
    assert reference.value_fault(observe(lambda x: (x * scale * 1.001,), sample.tensors))

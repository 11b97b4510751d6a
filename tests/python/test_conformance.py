"""A seeded slice of PyTorch's op suite, and a few random programs."""

import subprocess
import sys

import pytest

from conftest import ROOT

# Entries that have been wrong, or crashed.
TROUBLESOME = (
    "__rmatmul__/fp32|_batch_norm_with_update/bf16|empty_strided|fft.ifft/|linalg.inv/|masked_select"
    "|native_dropout_backward|embedding_bag/bf16|^nonzero/|scaled_dot_product_attention/bf16"
)


@pytest.mark.parametrize("selection", ["--slice=150", "--programs=160", TROUBLESOME])
def test_nothing_is_wrong_or_crashes(selection):
    command = [sys.executable, "-m", "conformance", selection]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    share = float(run.stdout.splitlines()[-1].split("|")[-3].strip(" %"))
    assert share >= 95, run.stdout

"""Long-lived use of a compiled model: random sequences of actions, and Hugging Face's Trainer."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers

from conftest import ROOT


def test_random_sequences_agree_with_eager():
    command = [sys.executable, "-m", "conformance.stateful", "48", "--per-model=6"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    rows = [line.split(" | ")[1:4] for line in run.stdout.splitlines()[-4:]]
    assert rows == [["12", "0", "0"]] * 4, run.stdout


def test_the_trainer_follows_eager(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from conformance.fine_tuning import fine_tune

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)
    model, rows = transformers.LlamaForCausalLM(config), torch.randint(50, [10, 12])
    expected = fine_tune(copy.deepcopy(model), rows, batch=2, steps=4, options=None)
    assert len(set(expected[1::2])) == 4  # Each step changes the evaluation's loss.
    found = fine_tune(model, rows, batch=2, steps=4, options={"freeze": True})
    assert found == pytest.approx(expected, 1e-5)

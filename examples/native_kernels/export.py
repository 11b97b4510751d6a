"""Writes the graphs of a small Llama from transformers to the path given."""

import sys
from pathlib import Path

import graphopt

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))
import workloads

model, (tokens, labels) = workloads.llama(layers=2)
graphopt.export(model, (tokens[:1, :16], labels[:1, :16]), sys.argv[1])

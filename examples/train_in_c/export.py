"""Writes the mlp workload's graphs to the path given."""

import sys
from pathlib import Path

import graphopt

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))
import workloads

model, args = workloads.mlp()
graphopt.export(model, args, sys.argv[1])

"""Runs the scenarios of ranks.py in two processes, which talk over the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed._functional_collectives import wait_tensor

import graphopt


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    paths = [folder / f"{rank}.log" for rank in range(2)]
    ranks = []
    for rank, path in enumerate(paths):
        command = [sys.executable, Path(__file__).with_name("ranks.py"), str(rank), folder]
        with path.open("w") as log:
            ranks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    for process in ranks:
        process.wait()
    return [path.read_text() for path in paths]


@pytest.mark.parametrize(
    "scenario",
    [
        "data_parallel",
        "fully_sharded",
        "tensor_parallel",
        "distributed_tensors",
        "in_place",
        "order",
        "overlap",
        "rule",
    ],
)
def test_two_ranks_match_eager(logs, scenario):
    assert all(scenario in log.splitlines() for log in logs), "\n".join(logs)


def compile_text(tmp_path, nodes, rules=""):
    (tmp_path / "in.rules").write_text(rules)
    command = ["graphopt", "-", "-o", "-", "--emit", "ir", "--rules", tmp_path / "in.rules"]
    graph = f"argument %x: f32[4]\nforward:\n{nodes}"
    return subprocess.run(command, input=graph, capture_output=True, text=True)


def test_a_rule_may_not_swap_collectives(tmp_path):
    nodes = """
      %a = aten.relu(%x)
      %first = _c10d_functional.all_reduce(%a, "sum", "0")
      %second = _c10d_functional.all_reduce(%x, "sum", "0")
      %b = aten.sigmoid(%x)
      output %b
    """
    rules = "rule both(x):\n  match relu(x), sigmoid(x)\n  replace abs(x), tanh(x)"
    assert compile_text(tmp_path, nodes).stdout.count("= _c10d_functional.all_reduce(") == 2
    assert "would move forward node first" in compile_text(tmp_path, nodes, rules).stderr


@pytest.mark.skipif(not hasattr(torch.ops._c10d_functional, "isend"), reason="PyTorch has none")
def test_point_to_point_ops_are_refused(tmp_path):
    refused = compile_text(tmp_path, '%y = _c10d_functional.isend(%x, 1, 0, "0")\noutput %y')
    assert refused.returncode == 3
    assert "point-to-point" in refused.stderr


def test_waiting_for_an_input_is_refused(exported):
    with pytest.raises(graphopt.UnsupportedError, match="started outside"):
        exported(lambda x: wait_tensor(x) + 1, torch.ones(3))

"""Runs the scenarios of ranks.py in two processes, which talk over the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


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


@pytest.mark.parametrize("scenario", ["data_parallel", "tensor_parallel", "order", "rule"])
def test_two_ranks_match_eager(logs, scenario):
    assert all(scenario in log.splitlines() for log in logs), "\n".join(logs)

"""Answers what the compiler asks of this process. Its side is src/driver/host.cpp."""

import contextlib
import json
import socket
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graphopt._compiler.derivatives import trace_derivative
from graphopt._compiler.passes import Pass, run_pass
from graphopt._compiler.weights import run_on_stored_weights
from graphopt._errors import Error


@contextlib.contextmanager
def serving(passes: Mapping[str, Pass], is_needed: bool) -> Iterator[list[int]]:
    """Gives the socket that the compiler must inherit, if any. What a pass raises is raised here.

    The answers come from another thread, which is free of the modes that torch.compile has set.
    """
    if not is_needed:
        yield []
        return
    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(_serve, ours, passes)
        try:
            with theirs:
                yield [theirs.fileno()]
        except Error:
            server.result()
            raise


def _serve(connection: socket.socket, passes: Mapping[str, Pass]) -> None:
    with connection, connection.makefile("rb") as questions:
        for question in map(json.loads, questions):
            if "pass" in question:
                answer = run_pass(question["pass"], passes[question["pass"]], question["graph"])
            elif "run" in question:
                answer = run_on_stored_weights(Path(question["run"]))
            else:
                answer = trace_derivative(question["derive"], question["wanted"])
            connection.sendall(json.dumps(answer).encode() + b"\n")

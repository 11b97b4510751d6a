"""Runs jobs in processes of their own, one for each core, and tells of each as it ends."""

import importlib
import logging
import multiprocessing
import os
import time
import traceback
import warnings
from multiprocessing.connection import wait

MOST_WORKERS = 16  # Each takes a gigabyte or two of the GPU's memory.


def serve(connection):
    """A failure may leave CUDA unusable, so it ends the process."""
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "graphopt leaves")
    logging.disable(logging.ERROR)  # PyTorch logs what it cannot trace.
    for module, function, arguments in iter(connection.recv, None):
        try:
            getattr(importlib.import_module(module), function)(*arguments)
        except Exception:
            return connection.send(traceback.format_exc(limit=-4)[-3000:])
        connection.send("")
    return None


def run_all(jobs):
    """`jobs` has a module's name, a function's and arguments, by title. Returns those that fail."""
    context, pending = multiprocessing.get_context("spawn"), [*jobs][::-1]
    running, failed = {}, []

    def hand_out(connection=None):
        if not pending:
            return connection and connection.send(None)
        if connection is None:
            connection, theirs = context.Pipe()
            context.Process(target=serve, args=(theirs,)).start()
            theirs.close()
        connection.send(jobs[pending[-1]])
        running[connection] = pending.pop(), time.monotonic()
        return None

    os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    for _ in range(min(len(os.sched_getaffinity(0)), MOST_WORKERS)):
        hand_out()
    while running:
        for connection in wait([*running]):
            title, start = running.pop(connection)
            try:
                fault = connection.recv()
            except (EOFError, ConnectionError):
                fault = "its process crashed\n"
            failed += [title] if fault else []
            outcome = "FAILED" if fault else "passed"
            print(f"{outcome} {title} ({time.monotonic() - start:.0f} s)\n{fault}", end="")
            hand_out(None if fault else connection)
    return failed

"""Runs work in a forked process, so that a crash or an endless loop ends only that."""

import multiprocessing
import resource
from collections.abc import Callable
from typing import TypeVar

_MOST_CPU_SECONDS = 300

Result = TypeVar("Result")


class Crash(Exception):
    pass


def isolated(work: Callable[[], Result]) -> Result:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (_MOST_CPU_SECONDS, _MOST_CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sender.send(work())

    process = context.Process(target=child)
    process.start()
    sender.close()
    try:
        result: Result = receiver.recv()
    except EOFError:
        process.join()
        raise Crash(f"the process ended with status {process.exitcode}") from None
    process.join()
    return result

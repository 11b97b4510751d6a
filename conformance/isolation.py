"""Runs work in forked processes, so that a crash or an endless loop ends only that."""

import multiprocessing
import os
import resource
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

_MOST_CPU_SECONDS = 300

Item = TypeVar("Item")
Result = TypeVar("Result")


def isolated(
    work: Callable[[Sequence[Item]], dict[Item, Result]],
    batches: Iterable[Sequence[Item]],
    crashed: Callable[[str], Result],
) -> Iterator[dict[Item, Result]]:
    """Runs a batch on each core. One that crashes is halved, until the item at fault is alone."""
    context = multiprocessing.get_context("fork")
    pending = list(batches)[::-1]
    running: dict[Any, tuple[BaseProcess, Sequence[Item]]] = {}

    def child(batch: Sequence[Item], sender: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (_MOST_CPU_SECONDS, _MOST_CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sender.send(work(batch))

    while pending or running:
        while pending and len(running) < len(os.sched_getaffinity(0)):
            receiver, sender = context.Pipe(duplex=False)
            started = context.Process(target=child, args=(pending[-1], sender))
            started.start()
            sender.close()
            running[receiver] = started, pending.pop()
        for ready in wait(list(running)):
            assert isinstance(ready, Connection)
            process, batch = running.pop(ready)
            try:
                yield ready.recv()
            except EOFError:
                process.join()
                if half := len(batch) // 2:
                    pending += [batch[half:], batch[:half]]
                else:
                    yield {batch[0]: crashed(f"the process ended with status {process.exitcode}")}
            process.join()

"""File operations that leave nothing half done."""

import contextlib
import ctypes
import errno
import functools
import os
import signal
import stat
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from graphopt._errors import Error

_ACCESS_LIST = "system.posix_acl_access"


@dataclass(frozen=True)
class Output:
    path: Path
    write: Callable[[BinaryIO], object]
    as_private_as: Path | None = None  # If the file is new, it is no more readable than this one.


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, which must not be replaced."""
    return path.exists() and not path.is_file()


def write_atomically(path: Path, data: bytes) -> None:
    """A file that exists keeps its owner and its permissions."""
    replace_files([Output(path, lambda file: file.write(data))])


def replace_files(outputs: Sequence[Output]) -> None:
    """Replaces all of them, or none. As replace_files in src/support/outputs.cpp."""
    drafts = []
    for output in outputs:
        if is_stream(output.path):
            with output.path.open("wb") as file:
                output.write(file)
        else:
            drafts.append(_Draft(output))
    with _unwinding_on_signals(), contextlib.ExitStack() as leftovers:
        for draft in drafts:
            leftovers.callback(draft.remove_leftovers)
            draft.write()
        with contextlib.ExitStack() as undoing:
            for draft in drafts:
                if draft is not drafts[-1]:
                    draft.keep_old_file()
                    undoing.callback(draft.undo)
                draft.put_in_place()
            undoing.pop_all()


class _Draft:
    """An output's new contents, in a hidden file beside it."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._place = output.path.resolve()
        self._path = self._place.with_name(f".graphopt-{uuid.uuid4().hex}")
        self._backup = self._path.with_name(f"{self._path.name}.old")
        self._replaces = self._place.exists()

    def write(self) -> None:
        mode = 0o666
        if self._replaces:
            mode = 0o600
        elif original := self._output.as_private_as:
            mode &= _permissions_within(original, self._place.parent)
        with self._naming_the_output():
            with open(self._path, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                self._output.write(file)
            if self._replaces:
                _copy_access(self._place, self._path)

    def keep_old_file(self) -> None:
        if self._replaces:
            with self._naming_the_output():
                try:
                    self._backup.hardlink_to(self._place)
                except OSError:  # on a file system without links
                    self._place.replace(self._backup)

    def put_in_place(self) -> None:
        with self._naming_the_output():
            self._path.replace(self._place)

    def undo(self) -> None:
        if self._replaces:
            self._backup.replace(self._place)
        else:
            self._place.unlink(missing_ok=True)

    def remove_leftovers(self) -> None:
        for path in (self._path, self._backup):
            with contextlib.suppress(OSError):
                path.unlink()

    @contextlib.contextmanager
    def _naming_the_output(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._place)) from None


def _permissions_within(original: Path, folder: Path) -> int:
    """Those that let no one into a new file in `folder` who cannot read `original`."""
    if not original.exists() or (status := original.stat()).st_mode & stat.S_IROTH:
        return 0o777
    parent = folder.stat()
    group = parent.st_gid if parent.st_mode & stat.S_ISGID else os.getegid()
    return 0o770 if status.st_gid == group and status.st_mode & stat.S_IRGRP else 0o700


def _copy_access(original: Path, heir: Path) -> None:
    """As copy_access in src/support/outputs.cpp."""
    status = original.stat()
    # Only root can give a file away, and only a member can give it to a group.
    with contextlib.suppress(OSError):
        os.chown(heir, -1, status.st_gid)
        os.chown(heir, status.st_uid, -1)
    try:
        access_list = os.getxattr(original, _ACCESS_LIST)
    except OSError:
        with contextlib.suppress(OSError):
            os.removexattr(heir, _ACCESS_LIST)  # one that the folder handed down
    else:
        os.setxattr(heir, _ACCESS_LIST, access_list)
    mode = status.st_mode & 0o777
    if heir.stat().st_gid != status.st_gid:  # Another group gets no more than everyone had.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(PermissionError):  # on a file system without permissions
        heir.chmod(mode)


def memory_file(name: str) -> int:
    """A file descriptor that needs no file system. conda's Python lacks os.memfd_create."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """A private folder, which goes even if a signal ends the process."""
    try:
        with _unwinding_on_signals(), tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
            yield Path(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise temporary_folder_error(f"is full ({error.strerror})") from None


def temporary_folder_error(fault: str) -> Error:
    folder = tempfile.gettempdir()
    return Error(f"the temporary folder {folder} {fault}\n  help: name another in TMPDIR")


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """A signal that would end the process at once ends it after the block has cleaned up."""
    caught: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        caught.append(number)
        if len(caught) == 1:
            raise SystemExit(128 + number)

    fatal = [
        number
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if threading.current_thread() is threading.main_thread()
        and signal.getsignal(number) == signal.SIG_DFL
    ]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if caught:
            signal.raise_signal(caught[0])

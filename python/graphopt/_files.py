"""File operations that leave nothing half done."""

import contextlib
import ctypes
import errno
import os
import signal
import stat
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from graphopt._errors import Error

_ACCESS_LIST = "system.posix_acl_access"


def write_atomically(path: Path, data: bytes) -> None:
    """A file that exists keeps its owner and its permissions."""
    if path.exists() and not path.is_file():  # a pipe or a device, which must not be replaced
        path.write_bytes(data)
        return
    path = path.resolve()
    draft = path.with_name(f".graphopt-{uuid.uuid4().hex}")
    replaces = path.exists()
    with _unwinding_on_signals():
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(draft, flags, 0o600 if replaces else 0o666), "wb") as file:
                file.write(data)
            if replaces:
                _copy_access(path, draft)
            draft.replace(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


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

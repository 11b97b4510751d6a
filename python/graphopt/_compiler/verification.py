"""--verify in this process, where libtorch knows the ops that Python has registered."""

import ctypes
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graphopt._cli import error_for_status, library_folder

_Compile = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)


def verify(
    source: Path,
    shapes: Sequence[str],
    train: bool,
    rewrites: list[str],
    library_after: Callable[[int], Path],
) -> float:
    """Returns the largest relative error. The entry is in src/verify/from_python.cpp."""
    entry = ctypes.CDLL(str(library_folder() / "libgraphopt.so")).graphopt_verify
    entry.argtypes, entry.restype = [ctypes.c_char_p, _Compile], ctypes.c_char_p
    paths, failures = [], []

    def compile_for_c(count: int) -> int | None:
        try:
            paths.append(ctypes.create_string_buffer(bytes(library_after(count))))
        except Exception as failure:  # It cannot pass through the C++ that called this.
            failures.append(failure)
            return None
        return ctypes.addressof(paths[-1])

    request = {"input": str(source), "shapes": shapes, "train": train, "rewrites": rewrites}
    # Another thread is free of the modes that torch.compile has set.
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(entry, json.dumps(request).encode(), _Compile(compile_for_c))
        answer = json.loads(call.result())
    if failures:
        raise failures[0]
    if "status" in answer:
        raise error_for_status(answer["status"], answer["message"])
    return float(answer["error"])

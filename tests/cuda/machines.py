"""Where the checks run: on a GPU, or on the emulation of one."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import weakref
from pathlib import Path

import torch

from graphopt._native import extension

EMULATED_NVCC = Path(__file__).resolve().parent / "emulation/nvcc"


class Gpu:
    device = torch.device("cuda")
    is_real = True

    def __str__(self):
        return torch.cuda.get_device_name()

    def wait(self):
        torch.cuda.synchronize()

    def setting(self, _name, _value):
        """Only the emulation's libraries can be made to refuse work."""
        return contextlib.nullcontext()

    def reusing_memory(self):
        return contextlib.nullcontext()

    def capture(self, step):
        """Returns what the step does, and a function that replays it into those tensors."""
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            results = step()
        return results, graph.replay


class Emulation:
    """Has the package take the CPU's tensors for a GPU's. It needs `emulation_environment`."""

    device = torch.device("cpu")
    is_real = False

    def __init__(self):
        # The compilers that this process starts have no need of its sanitizer.
        del os.environ["LD_PRELOAD"]
        self._library = ctypes.CDLL(_library_folder() / "libcuda_emulation.so")
        self._library.emulation_stream.restype = ctypes.c_void_p
        self._library.emulation_number.restype = ctypes.POINTER(ctypes.c_int64)
        self._captured = self._pool = None
        extension.emulate_gpu(self._library.emulation_stream(), self._allocate)

    def __str__(self):
        return "the emulation"

    def wait(self):
        """Its launches end before they return."""

    def number(self, name):
        """A count or a limit of the emulation's, as a ctypes integer."""
        return self._library.emulation_number(name.encode()).contents

    @contextlib.contextmanager
    def setting(self, name, value):
        self.number(name).value = value
        try:
            yield
        finally:
            self.number(name).value = 0

    @contextlib.contextmanager
    def reusing_memory(self):
        """As PyTorch's allocator does for a GPU, and ASan's does not."""
        self._pool = []
        try:
            yield
        finally:
            self._pool = None

    def _from_pool(self, count):
        for index, (array, lent) in enumerate(self._pool):
            if array.size == count and lent() is None:
                del self._pool[index]
                break
        else:
            index, array = len(self._pool), torch.empty(count, dtype=torch.uint8).numpy()
        view = array[:]
        self._pool.insert(index, (array, weakref.ref(view)))
        return torch.from_numpy(view)

    def _allocate(self, count):
        if self._pool is not None:
            return self._from_pool(count)
        # What is read before it is written is NaN.
        memory = torch.full([count], 255, dtype=torch.uint8)
        if self._captured is None:
            return memory
        # As a CUDA graph's pool does, keep the memory for replays without referring to the storage.
        self._captured.append(memory)
        return torch.from_numpy(memory.numpy())

    def capture(self, step):
        step()
        self._captured = memory = []
        self._library.emulation_capture(True)
        try:
            results = step()
        finally:
            self._library.emulation_capture(False)
            self._captured = None
        return results, lambda _kept=memory: self._library.emulation_replay()


def _library_folder():
    return Path(shutil.which("graphopt")).resolve().parents[1] / "lib"


def emulation_environment():
    """For a process that loads emulated libraries, which are built with ASan."""
    ask = [
        [os.environ["CXX"], f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {
        "LD_PRELOAD": " ".join(subprocess.check_output(line, text=True).strip() for line in ask),
        # libtorch keeps what it registers, and the emulation's threads have stacks of their own.
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:detect_container_overflow=0"
        ":detect_stack_use_after_return=0:malloc_context_size=0:quarantine_size_mb=16",
        "GRAPHOPT_NVCC": str(EMULATED_NVCC),
        "OMP_NUM_THREADS": "1",
    }

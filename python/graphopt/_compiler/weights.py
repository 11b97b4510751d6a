"""Transforms a model's stored weights for the compiler, with the ops of this process."""

from pathlib import Path

import torch

from graphopt._fx.sizes import Json
from graphopt._runtime.library import open_library


@torch.no_grad()
def run_on_stored_weights(path: Path) -> Json:
    """Writes the storage of each output into a file beside the library."""
    library = open_library(path.read_bytes(), str(path))
    weights = map(library.stored_weight, range(len(library.inputs)))
    outputs = library.call(*(weight for weight in weights if weight is not None))
    files = [path.with_name(f"output_{index}") for index in range(len(outputs))]
    for file, output in zip(files, outputs, strict=True):
        file.touch()
        if output.numel() > 0:
            mapped = torch.from_file(str(file), True, output.numel(), dtype=output.dtype)
            mapped.as_strided(output.shape, output.stride()).copy_(output)
    return {"outputs": [*map(str, files)]}

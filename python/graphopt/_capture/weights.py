"""Writes a graph's file together with the safetensors file that holds its weights."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from graphopt._capture import writer
from graphopt._capture.spelling import Json
from graphopt._cli import run_cli
from graphopt._errors import Error
from graphopt._files import Output, is_stream, replace_files
from graphopt._fx.safetensors import contents_of, header_of, read_metadata

# Keys of the metadata, as in src/format/weights.cpp. Each value is 16 hexadecimal digits.
_ID = "graphopt"
_CHECKSUM = "graphopt_checksum"
_UNKNOWN = "0" * 16


def check_weights_can_go_beside(path: Path) -> None:
    if is_stream(path):
        raise Error(f"{path} is not a regular file, so the weights have no place beside it")
    file = _weights_path(path)
    if file.resolve() == path.resolve():
        raise Error(f"both the graph and its weights would be written to {path}")
    if file.exists() and not _is_unedited(file):
        raise Error(
            f"the weights would replace {file}, which graphopt did not write, or which was changed "
            "since\n  help: give the output another name, or remove that file"
        )


def write_with_weights(path: Path, document: Json, weights: Mapping[str, Tensor]) -> None:
    metadata = {"format": "pt", _ID: _UNKNOWN, _CHECKSUM: _UNKNOWN}

    def write_header(file: BinaryIO) -> None:
        file.seek(0)
        file.write(header_of(weights, metadata))
        file.flush()

    def write_weights(file: BinaryIO) -> None:
        digest = hashlib.sha256(header_of(weights, {}))
        write_header(file)
        for data in contents_of(weights):
            digest.update(data)
            file.write(data)
        # The checksum covers the id.
        metadata[_ID] = digest.hexdigest()[: len(_UNKNOWN)]
        write_header(file)
        metadata[_CHECKSUM] = _checksums(Path(file.name))[0]
        write_header(file)

    def write_graph(file: BinaryIO) -> None:
        head = {key: document[key] for key in ("format", "version")} | {"weights": metadata[_ID]}
        file.write(writer.to_text(head | document).encode())

    check_weights_can_go_beside(path)
    replace_files([Output(_weights_path(path), write_weights, path), Output(path, write_graph)])


def _weights_path(graph: Path) -> Path:
    return graph.with_suffix(".safetensors")


def _checksums(file: Path) -> list[str]:
    """Python has no XXH3, so the command computes them."""
    return run_cli(["identify", "--checksums", file.absolute()]).split()


def _is_unedited(file: Path) -> bool:
    recorded = read_metadata(file).get(_CHECKSUM) if file.is_file() else None
    return recorded is not None and recorded in _checksums(file)

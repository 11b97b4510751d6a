"""Gives symbolic sizes names that the user knows, in the place of PyTorch's s77."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import fx

from graphopt._capture.symbols import RESERVED_WORDS


def name_size_inputs(
    inputs: Sequence[fx.Node], labels: Sequence[str]
) -> tuple[dict[str, torch.SymInt], dict[str, str]]:
    """Dynamo passes each symbol as an input, with a label such as `n` or `x.size()[0]`.

    Returns the symbols by an identifier such as `x_size0`, and how an error should show each.
    """
    sizes: dict[str, torch.SymInt] = {}
    shown: dict[str, str] = {}
    for node, label in zip(inputs, labels, strict=True):
        size = node.meta.get("val")
        if not isinstance(size, torch.SymInt) or not size.node.expr.is_Symbol:
            continue
        name = "_".join(re.findall(r"\w+", label.replace("()[", "")))
        if name.isidentifier() and name.isascii() and name not in RESERVED_WORDS | sizes.keys():
            sizes[name] = size
            shown[name] = re.sub(r"\(\)\[(\d+)\]$", r"(\1)", label)
            shown.setdefault(str(size), shown[name])
    return sizes, shown


@contextlib.contextmanager
def showing_sizes_as(names: Mapping[str, str]) -> Iterator[None]:
    """Replaces those symbols in the message of any error, be it PyTorch's or graphopt's."""

    def respelled(part: object) -> object:
        if not isinstance(part, str):
            return part
        return re.sub(r"(?<![\w%'/.])\w+", lambda word: names.get(word[0], word[0]), part)

    try:
        yield
    except Exception as error:
        for each in filter(None, (error, error.__cause__)):
            each.args = tuple(map(respelled, each.args))
        raise

"""Tells from the call stack why a question about a symbolic size is asked."""

import enum
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from graphopt._torch import LAYOUT_CODE, SYMBOLIC_NUMBER_CODE, running_derivative

_TORCH = f"{Path(torch.__file__).parent}/"

# The C++ of these functions and their derivatives asks whether a size is 1 only to choose strides
# or to save work, most often in is_contiguous(). What it does for larger sizes is right at 1 too.
_SAME_AT_ONE = re.compile(
    r"(native|unsafe)?("
    r"linear|r?matmul|(add|b|badd|baddb)?mm|einsum|tensordot|bilinear|embedding"
    r"|(is)?contiguous|(reshape|view)(as|alias)?|(un)?flatten|ravel|clone|to(copy)?|getitem|setitem"
    r"|(layer|group|rms|batch|instance)norm|conv(olution|(transpose)?\dd)|(log)?softmax"
    r"|crossentropy|nllloss(2d)?|dropout|repeat(interleave)?|tile|pixel(un)?shuffle|interpolate"
    r"|(adaptive)?(avg|max)pool\dd|scaleddotproductattention|multiheadattentionforward"
    r"|lstm|gru|rnn(tanh|relu)|asstrided|torch::autograd::copyslices"
    r")(backward\d)?"
)


class Purpose(enum.Enum):
    BRANCH = enum.auto()  # Either answer may give a result of its own.
    CHECK = enum.auto()  # The other answer is an error.
    SHORTCUT = enum.auto()  # The answer for larger sizes gives the right elements at 1 too.


def purpose_of_question() -> Purpose:
    """For a ShapeEnv's method to call."""
    frames = _callers(sys._getframe(2))
    is_from_cpp = False
    for frame in frames:
        code = frame.f_code
        if code.co_filename.removeprefix(_TORCH) not in SYMBOLIC_NUMBER_CODE:
            break
        if code.co_name == "expect_true":
            return Purpose.CHECK
        # libtorch compares integers with the operators of this header.
        is_from_cpp |= str(frame.f_locals.get("file")).endswith("SymInt.h")
    asker = code.co_qualname.partition(".")[0]
    if code.co_filename.startswith(_TORCH) and asker in LAYOUT_CODE:
        return Purpose.SHORTCUT
    if is_from_cpp and _SAME_AT_ONE.fullmatch(_running_op(frame).replace("_", "").lower()):
        return Purpose.SHORTCUT
    return Purpose.BRANCH


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _running_op(innermost: FrameType) -> str:
    if derivative := running_derivative():
        return derivative
    for frame in _callers(innermost):
        if frame.f_code.co_name == "__torch_function__":
            return getattr(frame.f_locals.get("func"), "__name__", "").partition(".")[0]
    return ""

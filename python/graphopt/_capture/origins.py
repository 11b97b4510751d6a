"""Which module call and which source line each node came from."""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointPolicy

from graphopt._capture.module_calls import ROOT, ModuleCall, describe_call, record_arguments
from graphopt._torch import MODULE_CALL_CODE, base_of, is_forward_mode_enabled

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
# How Dynamo marks the nodes of a torch.autograd.Function, in their source_fn_stack.
_IN_FUNCTION = ("autograd.function", "autograd.Function")
# Also in source_fn_stack, which is among the few keys that tracing copies to a node.
_TRACKING = "graphopt.autograd"
_NO_GRAD_STEPS = {torch.no_grad.__enter__.__code__: 1, torch.no_grad.__exit__.__code__: -1}
_WRITING_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")
_DATA: object = Tensor.data
_RECOMPUTES = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def attribute_path(source: str) -> str:
    """Spells Dynamo's L['self']._modules['fc']._parameters['weight'] as fc.weight."""
    source = re.sub(r"\._(modules|parameters|buffers)\['([^']*)'\]", r".\2", source)
    source = re.sub(r"^[LG]\['([^']*)'\]", r"\1", source)
    return re.sub(r"^(self|fn)(\.|$)", "", source)


@functools.cache
def _package_relative(file: str) -> str:
    """Leaves out where a package is installed, so that a graph is the same on every machine."""
    root = Path(file).parent
    while root != root.parent and (root / "__init__.py").exists():
        root = root.parent
    return str(Path(file).relative_to(root))


class OriginRecorder(TorchFunctionMode):
    """Gives nodes that are traced without Dynamo the metadata that Dynamo would."""

    def __init__(self, model: object) -> None:
        super().__init__()
        modules = model.named_modules() if isinstance(model, nn.Module) else ()
        self._paths = {id(module): path for path, module in modules}
        self._calls: dict[FrameType, str] = {}
        self.module_calls: dict[str, ModuleCall] = {}
        self._outermost = sys._getframe(1)
        self._open_no_grad_blocks = 0
        self._detached: list[Tensor] = []
        self.code: set[CodeType] = set()  # of the functions that ran ops, or called such ones

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # torch.cond and its kin run Dynamo, which traces this method but cannot look at frames.
        if not torch.compiler.is_dynamo_compiling():
            name = getattr(func, "__name__", "")
            self._record(name, args[0] if args else None)
            if name == "detach" or getattr(func, "__self__", None) is _DATA:
                self._detached.append(func(*args, **(kwargs or {})))
                return self._detached[-1]
        return func(*args, **(kwargs or {}))

    def _enter(self, frame: FrameType) -> str:
        if frame not in self._calls:
            key = self._calls[frame] = str(len(self._calls))
            module, args, kwargs = (frame.f_locals[name] for name in ("self", "args", "kwargs"))
            self.module_calls[key] = describe_call(module)
            self.module_calls[key].arguments = record_arguments(module, args, kwargs)
        return self._calls[frame]

    def _count_no_grad_blocks(self) -> None:
        """Inside an outer no_grad, the grad mode does not show an inner one."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
            self._open_no_grad_blocks += _NO_GRAD_STEPS.get(frame.f_code, 0)
            frame = frame.f_back

    def _tracking(self, function: str, subject: object) -> str | None:
        """How autograd would treat the call, for --train."""
        is_in_place = function.endswith("_") and not function.endswith("__")
        writes = is_in_place or function in _WRITING_OPERATORS
        if not is_forward_mode_enabled() and not torch.is_inference_mode_enabled():
            return "custom"
        if writes and self._is_detached(subject):
            return "custom"
        return None if self._open_no_grad_blocks <= 0 else "custom" if writes else "off"

    def _is_detached(self, subject: object) -> bool:
        base = base_of(subject) if isinstance(subject, Tensor) else None
        return any(x is subject or x is base for x in self._detached)

    def _record(self, function: str, subject: object) -> None:
        if function == "_set_grad_enabled":
            self._count_no_grad_blocks()
        stack = []
        line = ""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self._outermost:
            self.code.add(frame.f_code)
            if frame.f_code is MODULE_CALL_CODE:
                module = frame.f_locals["self"]
                if id(module) in self._paths:
                    stack.append((self._enter(frame), (self._paths[id(module)], type(module))))
            elif not line and not frame.f_code.co_filename.startswith(_LIBRARIES):
                line = f'File "{frame.f_code.co_filename}", line {frame.f_lineno}'
            frame = frame.f_back
        meta = fx_traceback.get_current_meta()
        meta.update(nn_module_stack=dict(reversed(stack)), stack_trace=line)
        # A Function's forward runs without forward-mode differentiation, which no_grad leaves on.
        marks = [] if is_forward_mode_enabled() else [_IN_FUNCTION]
        if tracking := self._tracking(function, subject):
            marks.append((_TRACKING, tracking))
        meta.update(source_fn_stack=marks)


def _is_in_function(node: fx.Node) -> bool:
    """Such a node has no `seq`, because its Function's backward need not be its derivative."""
    return _IN_FUNCTION in (node.meta.get("source_fn_stack") or ())


class Origins:
    """The `modules` table, and each node's `module`, `source`, `seq` and `checkpoint`."""

    def __init__(self, module_calls: Mapping[str, ModuleCall], has_backward: bool) -> None:
        self.modules: list[dict[str, Any]] = []
        self.module_calls: list[ModuleCall | None] = []  # for each of those
        self._known_calls, self._has_backward = module_calls, has_backward
        self._calls: dict[tuple[int | None, str], int] = {}
        self._differentiated: dict[int, dict[str, Any]] = {}
        self._checkpoints: dict[object, int] = {}

    def of_forward(self, node: fx.Node) -> dict[str, Any]:
        origin: dict[str, Any] = {}
        stack = node.meta.get("nn_module_stack") or {}
        if root := self._known_calls.get(ROOT):
            stack = {ROOT: ("", root.kind), **stack}
        if stack:
            origin["module"] = self._enter(stack.items())
        marks = () if self._has_backward else node.meta.get("source_fn_stack") or ()
        if tracking := dict(marks).get(_TRACKING):
            origin["autograd"] = tracking
        elif node.target is torch.ops.aten.as_strided_scatter.default:
            origin["autograd"] = "custom"  # Autograd's formula for it is not its derivative.
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        if frames := [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]:
            file, line = frames[-1]
            origin["source"] = f"{_package_relative(file)}:{line}"
        origin |= self._checkpoint(node)
        if (number := node.meta.get("seq_nr")) is not None:
            # An op without a gradient repeats the number of the last op with one.
            numbered = (
                origin if _is_in_function(node) else origin | {"seq": len(self._differentiated)}
            )
            first = self._differentiated.setdefault(number, numbered)
            if "seq" in first and "seq" in numbered:
                return origin | {"seq": first["seq"]}
        return origin

    def of_backward(self, node: fx.Node) -> dict[str, Any]:
        if node.meta.get("is_gradient_acc"):
            return {}
        if _is_in_function(node):
            # Only a tensor that the Function's forward read or made says where that ran.
            near = (each for saved in node.all_input_nodes for each in (saved, *saved.users))
            found = (self._checkpoint(each) for each in near if _is_in_function(each))
            origin = next(filter(None, found), {})
        else:
            origin = self._differentiated.get(node.meta.get("seq_nr", -1), {})
        return {key: value for key, value in origin.items() if key != "saves"}

    def _checkpoint(self, node: fx.Node) -> dict[str, Any]:
        if (policy := node.meta.get("recompute")) is None:
            return {}
        # PyTorch counts checkpoints across all graphs, and the same model must give the same bytes.
        number = self._checkpoints.setdefault(node.meta.get("ac_graph_id"), len(self._checkpoints))
        return {"checkpoint": number} | ({} if policy in _RECOMPUTES else {"saves": True})

    def _enter(self, stack: Iterable[tuple[str, tuple[str, type | str]]]) -> int | None:
        parent = None
        for call, (path, kind) in stack:
            if (parent, call) not in self._calls:
                self._calls[parent, call] = len(self.modules)
                name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"
                entry = {"path": attribute_path(path), "class": name}
                self.modules.append(entry if parent is None else {**entry, "parent": parent})
                self.module_calls.append(self._known_calls.get(call))
            parent = self._calls[parent, call]
        return parent

"""Applies graphopt's rules inside torch.compile, and hands the graphs to another compiler."""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from graphopt._backend.driver import Compiler, Driver, Output
from graphopt._backend.inductor import compile_with_inductor, with_fake_kernels
from graphopt._backend.objects import Objects
from graphopt._backend.target import target_file
from graphopt._fx import graphs as fx_graphs
from graphopt._fx.builder import Builder
from graphopt._fx.expressions import symbols_in
from graphopt._fx.sizes import Json
from graphopt._torch import default_partition, detect_fake_mode, is_marked_boxed, make_boxed_func

_NAMED: dict[str, Compiler] = {
    "inductor": compile_with_inductor,
    "eager": lambda module, _inputs: module.forward,
}


def _compilers(given: Any) -> list[Compiler]:
    """For forward and inference, and for backward."""
    pair = list(given) if isinstance(given, (tuple, list)) else [given, given]
    found: list[Any] = [_NAMED.get(each, each) if isinstance(each, str) else each for each in pair]
    if len(found) != 2 or not all(map(callable, found)):
        raise ValueError(
            f"compiler is {given!r}, but must be 'inductor', 'eager', a function of a GraphModule "
            "and its example inputs, or a pair of those for forward and backward"
        )
    return found


def _boxed(function: Callable[..., Any]) -> Any:
    """What AOTAutograd itself returns says that it takes a list, but takes *args."""
    is_variadic = inspect.isfunction(function) and function.__code__.co_flags & inspect.CO_VARARGS
    is_boxed = is_marked_boxed(function) and not is_variadic
    return function if is_boxed else make_boxed_func(function)


class Handoff:
    """AOTAutograd's hooks for one graph."""

    direct_call = None
    writes_inputs = has_deferred_writes = False

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._compilers = _compilers(driver.options.compiler)
        inductor = functools.partial(compile_with_inductor, mode=driver.options.mode)
        self._forward, self._backward = (
            inductor if each is compile_with_inductor else each for each in self._compilers
        )

    def partition(self, joint: fx.GraphModule, inputs: Any, **settings: Any) -> Any:
        objects = Objects(joint, is_joint=True)
        if not (modules := self._rewrite(objects.rest)):
            return default_partition(joint, inputs, **settings)
        objects.restore(*modules)
        return modules

    def compile_forward(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        return _boxed(self._forward(module, example_inputs))

    def compile_backward(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        return _boxed(self._backward(module, example_inputs))

    def compile_inference(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        objects = Objects(module, is_joint=False)
        if not (modules := self._rewrite(objects.rest)):
            return self.compile_forward(module, example_inputs)
        compiled = self.compile_forward(modules[0], objects.rest_of(example_inputs))
        return make_boxed_func(objects.around_inference(lambda *inputs: [*compiled([*inputs])]))

    def _rewrite(self, module: fx.GraphModule) -> Any:
        options = self._driver.options
        opset = options.opset or ("aten" if target_file(options.target) else "whole")
        output = self._driver.compile(module, ["--emit=json", f"--opset={opset}"])
        if output is None:
            return None
        modules = _modules(json.loads(output.image), output)
        return tuple(
            with_fake_kernels(half) if half and compiler is compile_with_inductor else half
            for half, compiler in zip(modules, self._compilers, strict=True)
        )


def _modules(document: Json, output: Output) -> Any:
    values = [node.meta["val"] for node in output.pair.inputs]
    mode = detect_fake_mode(values)
    assert mode is not None
    env = mode.shape_env
    assert env is not None
    hints = env.backed_var_to_val
    symbols = {
        name: env.create_symintnode(symbol, hint=int(hints[symbol]) if symbol in hints else None)
        for name, symbol in output.written.symbols.items()
    }
    builder = Builder(document, symbols, mode)
    builder.add_inputs(values)
    late = fx_graphs.late_symbols(document)
    for guard in document.get("guards", []):
        # Asking makes it Dynamo's guard, so that other sizes are compiled anew.
        if not symbols_in(guard) & late and not builder.sizes.value(guard):
            raise AssertionError(f"{guard} does not hold for the sizes that it came from")
    on_data = [
        condition for condition in fx_graphs.conditions(document) if symbols_in(condition) & late
    ]
    builder.add_nodes(document["forward"]["nodes"], on_data)

    def result(described: Json) -> Any:
        if "constant" in described:
            return described["constant"]
        if "tensor" in described:
            return builder.result(document["forward"]["outputs"][described["tensor"]]["value"])
        # A graph gives a number as a tensor, whose node had it as its argument.
        given = output.written.document["forward"]
        name = given["outputs"][described["number"]]["value"]
        maker = next(
            n
            for n in given["nodes"]
            if n["results"] and n["results"][0] and n["results"][0]["name"] == name
        )
        return builder.argument(maker["args"][0])

    outputs = [*map(result, output.written.results)]
    return fx_graphs.finish_pair(document, builder, outputs, mode, sizes_first=True)

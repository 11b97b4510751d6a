"""Forward and backward of layers that have no matrix product, and an optimizer's update."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import measure

# malloc then reuses freed memory, as graphopt's pool does. Otherwise page faults would take most of
# Inductor's time on the large cases.
ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(8 << 30)}

WIDTH = 1024
ROWS = {"2MiB": 512, "64MiB": 16384}  # by the size of one activation

Layer = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


def leaf(*sizes: int) -> Tensor:
    return torch.randn(sizes, requires_grad=True)


def layer_norm(rows: int) -> Layer:
    def run(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, [WIDTH], weight, bias)

    return run, (leaf(rows, WIDTH), leaf(WIDTH), leaf(WIDTH))


def rms_norm(rows: int) -> Layer:
    def run(x: Tensor, weight: Tensor) -> Tensor:
        return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    return run, (leaf(rows, WIDTH), leaf(WIDTH))


def softmax(rows: int) -> Layer:
    return (lambda x: x.softmax(-1)), (leaf(rows, WIDTH),)


def cross_entropy(rows: int) -> Layer:
    def run(logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels)

    return run, (leaf(rows // 8, 8 * WIDTH), torch.randint(8 * WIDTH, (rows // 8,)))


def swiglu(rows: int) -> Layer:
    return (lambda gate, up: functional.silu(gate) * up), (leaf(rows, WIDTH), leaf(rows, WIDTH))


def rope(rows: int) -> Layer:
    def run(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    length, depth = 256, 64
    angles = torch.randn(length, depth // 2).repeat(1, 2)
    return run, (leaf(rows // length, WIDTH // depth, length, depth), angles.cos(), angles.sin())


def batch_norm_relu(rows: int) -> Layer:
    def run(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.batch_norm(x, mean, variance, weight, bias, training=True).relu()

    channels, side = 64, 32
    images = leaf(rows * WIDTH // (channels * side * side), channels, side, side)
    statistics = torch.zeros(channels), torch.ones(channels)
    return run, (images, *statistics, leaf(channels), leaf(channels))


LAYERS = {
    build.__name__: build
    for build in (layer_norm, rms_norm, softmax, cross_entropy, swiglu, rope, batch_norm_relu)
}
CASES = [f"{name}/{size}" for size in ROWS for name in (*LAYERS, "adamw")]


def layer_step(layer: Layer, system: str) -> measure.Step:
    function, args = layer
    leaves = [x for x in args if x.requires_grad]
    tangent = torch.randn_like(function(*args))
    run = measure.compiled(function, system)

    def step() -> measure.Answer:
        output = run(*args)
        return {"results": [output], "gradients": torch.autograd.grad(output, leaves, tangent)}

    return step


def adamw(count: Tensor, tensors: list[list[Tensor]]) -> None:
    rate, decay, beta1, beta2 = 1e-3, 1e-2, 0.9, 0.999
    count += 1
    for parameter, gradient, mean, square in tensors:
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = square.sqrt() / (1 - beta2**count).sqrt() + 1e-8
        parameter.mul_(1 - rate * decay).sub_(rate / (1 - beta1**count) * mean / spread)


def adamw_step(rows: int, system: str) -> measure.Step:
    parameters = 4
    count = torch.zeros(())
    tensors = [
        [torch.rand(rows // parameters, WIDTH) / 100 for _ in range(4)] for _ in range(parameters)
    ]
    answer = {"results": [x for parameter, _, *moments in tensors for x in (parameter, *moments)]}
    run = measure.compiled(adamw, system)

    def step() -> measure.Answer:
        run(count, tensors)
        return answer

    return step


def make_step(case: str, system: str) -> measure.Step:
    """Each system gets its own copy of the same numbers."""
    name, size = case.split("/")
    torch.manual_seed(0)
    if name == "adamw":
        return adamw_step(ROWS[size], system)
    return layer_step(LAYERS[name](ROWS[size]), system)


def times(case: str, settings: measure.Settings) -> measure.Figures:
    torch.compiler.reset()
    expected = make_step(case, "eager")()
    steps = {system: make_step(case, system) for system in settings.among("Inductor", "graphopt")}
    # Rounding may put one of a ReLU's inputs on the other side of 0.
    tolerances = {"results": 1e-4, "gradients": 5e-3}
    for system, step in steps.items():
        measure.check(system, step(), expected, {group: tolerances[group] for group in expected})
    return measure.median_seconds(steps, settings.seconds)

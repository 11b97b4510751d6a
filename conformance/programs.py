"""Seeded random programs, as Python source.

Inputs are small multiples of 1/2, so most values are exact however a sum is ordered. Only exact
values are compared, rounded or searched, since rounding could otherwise change the outcome.
"""

import dataclasses
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.database import Function

# Around the vector widths. The long ones are around the tiles and the threading threshold.
_SIZES = (0, *(1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33) * 2)
_LONG_SIZES = (64, 255, 513, 2048, 4097, 8200)
_MOST_ELEMENTS = 150_000
_DTYPES = (*["float32"] * 6, "float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool")

# In each, {x} and {y} are earlier values, {d} and {e} are dims of {x}, and {n} is 1, 2 or 3.
_MOVES = (
    "{x}.transpose({d}, {e})", "{x}.movedim({d}, {e})", "{x}.unsqueeze({d})", "{x}.flip({d})",
    "{x}.flatten({d})", "{x}.flatten().view({x}.shape[::-1])", "{x}.transpose({d}, {e}).flatten()",
    "{x}[..., ::{n}]", "{x}[{n}:]", "{x}[..., :-{n}]", "{x}.select({d}, -1)", "{x}.roll({n}, {d})",
    "{x}.narrow({d}, 1, {n})", "{x}.chunk(2, {d})[-1]", "{x}.unfold({d}, {n}, 2)", "{x}.clone()",
    "{x}.diagonal(1, {d}, {e})", "{x}.expand({n}, *{x}.shape)", "{x}.contiguous()", "{x}.tril({n})",
    "torch.cat([{x}, {y}], {d})", "torch.cat([{x}, {x}.flip({e})], {d})",
    "torch.stack([{x}, {y}], {d})", "F.pad({x}, ({n}, 1), value=1)", "F.pad({x}, (-1, 0, 2, {n}))",
    "{x}.unflatten({d}, (2, -1))", "{x}.index_select({d}, torch.arange({n}).flip(0))",
    "{x}.repeat_interleave(2, {d})", "{x}.repeat(*[{n}] * {x}.ndim)", "{x}.unbind({d})[0]",
    "F.pad({x}, (1, {n}), mode='reflect')", "F.pad({x}, ({n}, 0), mode='circular')",
    "F.interpolate({x}, scale_factor={n})", "{x}[..., [0, -1, 0]]", "{x}.triu(-{n})",
    "{x}.slice_scatter({x}.narrow({d}, 0, 1), {d}, -1)", "{x}.detach()",
    "torch.cat([{x}, {y}] * 3, {d})", "torch.stack([{x} * k for k in range(5)], {d})",
)  # fmt: skip
_ARITHMETIC = (
    "{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} * {n}", "{x} + 0.5", "{n} - {x}", "{x} + 0", "-{x}",
    "{x} * 1", "{x} * {x}.select({d}, 0).unsqueeze({d})", "{x} + {x}.transpose({d}, {e})",
    "{x}.sum({d})", "{x}.sum()", "{x}.sum(({d}, {e}), keepdim=True)", "{x}.cumsum({d})",
    "{x} - {x}.sum({d}, keepdim=True)", "{x} @ {x}.mT", "{x}.mT @ {y}",
    "{x} + torch.arange({x}.shape[-1])", "{x}.diff(dim={d})", "{x} * {x}.narrow({d}, -1, 1)",
    "F.conv1d({x}, {x}.new_ones(3, {x}.shape[-2], {n}), padding=1, stride={n})",
    "F.conv2d({x}, {x}.new_ones({x}.shape[-3], 1, 3, 3), padding=1, groups={x}.shape[-3])",
    "F.conv2d({x}, {x}[..., :2, :{n}], padding=1)", "F.linear({x}, {x}.flatten(0, -2)[:{n}])",
    "{x}.index_add({d}, torch.zeros({x}.shape[{d}], dtype=torch.int64), {x})",
)  # fmt: skip
_STEPS = (
    "{x} > {y}", "{x} == {n}", "torch.where({x} > 0, {x}, {y})", "torch.maximum({x}, {y})",
    "{x}.relu()", "{x}.abs()", "{x}.floor()", "{x}.clamp(-1, {n})", "{x} // {n}", "{x} % -{n}",
    "{x}.amax({d})", "{x} - {x}.amin({d}, keepdim=True)", "{x}.argmax({d})", "{x}.argmin()",
    "{x}.max({d}).values", "{x}.any({d})", "{x}.masked_fill({y} < 0, {n})", "{x}.to(torch.{dtype})",
    "{x}.abs().to(torch.uint8)", "{x}.gather({d}, {x}.long() % {x}.shape[{d}])",
    "{x}.scatter_add({d}, {x}.long() % {x}.shape[{d}], {x})", "{x}.long() & {y}.long()",
    "F.max_pool1d({x}, 2, {n})", "F.max_pool2d({x}, 3, 2, 1)", "{x}.sign()", "{x}.round()",
    "F.embedding({y}.long() % len({x}), {x})", "{x}.sort(dim={d}, stable=True).values",
)  # fmt: skip
_SMOOTH = (
    "{x}.tanh()", "{x}.sigmoid()", "{x}.sin()", "F.gelu({x})", "{x} / 3", "{x} / ({y} * {y} + 1)",
    "{x}.softmax({d})", "{x}.log_softmax({d})", "{x}.mean({d})", "{x}.var({d}, correction=0)",
    "F.layer_norm({x}, {x}.shape[-1:], eps=0.1)", "{x}.logsumexp({d})",
    "F.batch_norm({x}, None, None, training=True, eps=0.1)", "F.group_norm({x}, 1, eps=0.1)",
    "F.rms_norm({x}, {x}.shape[-1:], eps=0.1)", "F.silu({x}) * {y}", "F.avg_pool1d({x}, 3, {n}, 1)",
    "F.adaptive_avg_pool2d({x}, {n})", "F.interpolate({x}, scale_factor=1.5, mode='linear')",
    "F.scaled_dot_product_attention({x}, {x}, {x}, is_causal={n} == 1, scale=0.1)",
    "F.cross_entropy({x}, torch.arange(len({x})) % {x}.shape[1])",
)  # fmt: skip
_WRITES = (
    "{x}.add_({y}.clone())", "{x}.mul_({n})", "{x}[..., ::2].zero_()",
    "{x}[1:].copy_({x}[:-1].clone())", "{x}.copy_({x}.flip({d}))",
    "{x}.select({d}, 0).sub_({x}.sum({d}))", "{x}.clamp_(-1, {n})", "{x}.masked_fill_({y} > 0, 1)",
    "{x}.index_fill_({d}, torch.tensor([0]), {n})", "{x}.diagonal(0, {d}, {e}).add_(1)",
    "{x}.transpose({d}, {e})[..., :{n}].fill_({n})",
)  # fmt: skip
# The links of a chain. Most keep the shape, so that a chain can repeat them many times.
_LINKS = (
    "{x}.transpose({d}, {e}).reshape({x}.shape)", "{x}.transpose({d}, {e}).reshape({x}.shape)",
    "{x}.reshape({x}.shape[::-1]).movedim({d}, {e})", "{x}.transpose({d}, {e})", "{x}.flip({d})",
    "{x}.roll({n}, {d})", "{x}.roll(-{n})", "{x}[..., {n}:]", "{x}[:-1]", "{x}[..., 1::2]",
    "{x}[..., 1:] - {x}[..., :-1]", "torch.cat([{x}[{n}:], {x}[:{n}]])", "{x}.chunk(2, {d})[-1]",
    "torch.cat([{x}[..., ::2], {x}[..., 1::2]], -1)", "F.pad({x}, ({n}, -1))", "{x}.tril({n})",
    "F.pad({x}, (1, {n}), mode='reflect')[..., 2:]", "F.pad({x}, ({n}, 0), mode='replicate')",
    "{x}.repeat_interleave(2, -1)[..., 1:-1:2]", "{x}.unfold(-1, 2, 2).mT.flatten(-2)",
    "{x}.tile(2)[..., {n}:-{n}:2]", "F.max_pool1d({x}, 3, {n}, 1)",
)  # fmt: skip
_ONE_SYMBOLIC_IN = 20
_REJECTIONS = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError)
_LONGEST_CHAIN = 24
# PyTorch's tracer takes time exponential in the links that divide a symbolic size.
_DIVIDES = re.compile(r":2]|chunk|unfold|pool")
_MOST_SYMBOLIC_DIVISIONS = 4
_KINDS = (_MOVES, _MOVES, _ARITHMETIC, _ARITHMETIC, _ARITHMETIC, _STEPS, _STEPS, _SMOOTH, _WRITES)


@dataclasses.dataclass(frozen=True)
class Input:
    sizes: tuple[int, ...]
    order: tuple[int, ...]  # of the dims in memory
    dtype: str
    requires_grad: bool

    def make(self, generator: torch.Generator, resized: Mapping[int, int]) -> Tensor:
        sizes = [resized.get(self.sizes[dim], self.sizes[dim]) for dim in self.order]
        lowest = 0 if self.dtype in ("uint8", "bool") else -6
        values = torch.randint(lowest, 7, sizes, generator=generator) / 2
        back = sorted(range(len(sizes)), key=self.order.__getitem__)
        tensor = values.to(getattr(torch, self.dtype)).permute(back).detach()
        return tensor.requires_grad_(self.requires_grad)


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    inputs: Sequence[Input]
    lines: Sequence[str]  # each `name = expression`, or a chain of those for one name

    def tensors(self, resized: Mapping[int, int] | None = None) -> list[Tensor]:
        generator = torch.Generator().manual_seed(self.seed)
        return [each.make(generator, resized or {}) for each in self.inputs]

    def source(self) -> str:
        """It returns the values that no line uses, and every third of the others."""
        names = [line.split()[0] for line in self.lines]
        uses = {
            used
            for name, line in zip(names, self.lines, strict=True)
            for used in re.findall(r"v\d+", line)
            if used != name
        }
        results = [name for name in names if name not in uses or int(name[1:]) % 3 == 0]
        head = f"def program({', '.join(f'v{n}' for n in range(len(self.inputs)))}):"
        return "\n    ".join([head, *self.lines, f"return {', '.join(results)},"])

    def function(self) -> Function:
        scope = _scope()
        exec(self.source(), scope)
        function: Function = scope["program"]
        return function

    def largest_value(self, resized: Mapping[int, int]) -> int:
        """In elements. Raises whatever eager does."""
        values = {f"v{n}": tensor.detach() for n, tensor in enumerate(self.tensors(resized))}
        largest = max(value.numel() for value in values.values())
        for statement in "; ".join(self.lines).split("; "):
            exec(statement, _scope(), values)
            largest = max(largest, values[statement.split()[0]].numel())
        return largest

    def without_link(self, line: int, link: int) -> "Program":
        links = self.lines[line].split("; ")
        shorter = "; ".join(links[:link] + links[link + 1 :])
        return dataclasses.replace(
            self, lines=[*self.lines[:line], shorter, *self.lines[line + 1 :]]
        )

    def without(self, line: int) -> "Program":
        """And without the lines that need it."""
        gone, lines = {self.lines[line].split()[0]}, []
        for other in self.lines:
            if gone & set(re.findall(r"v\d+", other)):
                gone.add(other.split()[0])
            else:
                lines.append(other)
        return dataclasses.replace(self, lines=lines)


def is_symbolic(seed: int) -> bool:
    """Whether the program is meant to be compiled for any sizes."""
    return seed % _ONE_SYMBOLIC_IN == 0


def _scope() -> dict[str, Any]:
    return {"torch": torch, "F": torch.nn.functional}


def _random_inputs(chance: random.Random) -> list[Input]:
    sizes = chance.choices(_SIZES, k=chance.choice((1, 2, 2, 2, 3, 3, 4)))
    if chance.random() < 0.25:
        sizes[chance.randrange(len(sizes))] = chance.choice(_LONG_SIZES)
    while torch.Size(sizes).numel() > _MOST_ELEMENTS:
        sizes.pop(sizes.index(min(sizes)))
    inputs: list[Input] = []
    for _ in range(chance.randint(1, 3)):
        own = sizes
        if inputs and chance.random() < 0.6:
            own = [chance.choice((1, size, size)) for size in sizes][
                chance.randint(0, len(sizes)) :
            ]
        order = list(range(len(own)))
        if chance.random() < 0.3:
            chance.shuffle(order)
        dtype = chance.choice(_DTYPES)
        inputs.append(
            Input(tuple(own), tuple(order), dtype, "float" in dtype and chance.random() < 0.6)
        )
    return inputs


def _is_exact(value: Tensor) -> bool:
    if not value.is_floating_point():
        return True
    return bool(((value.abs() <= 256) & (value * 4 == (value * 4).round())).all())


def _filled(template: str, chance: random.Random, x: str, y: str, rank: int) -> str:
    return template.format(
        x=x,
        y=y,
        d=chance.randrange(-rank, rank),
        e=chance.randrange(rank),
        n=chance.randint(1, 3),
        dtype=chance.choice([name for name in _DTYPES if name != "uint8"]),
    )


def _chain(
    chance: random.Random, name: str, value: Tensor, most_divisions: int
) -> tuple[str, Tensor]:
    """A few kinds of link, again and again: repetition is what makes indices and sizes grow."""
    statements, length = [f"{name} = v0"], chance.randint(6, _LONGEST_CHAIN)
    kinds = chance.sample(_LINKS, chance.randint(1, 4))
    for _ in range(4 * length):
        link = _filled(chance.choice(kinds), chance, name, name, max(value.ndim, 1))
        divisions = len(_DIVIDES.findall("".join([*statements, link])))
        try:
            longer = eval(link, _scope(), {name: value}) if divisions <= most_divisions else None
        except _REJECTIONS:
            longer = None
        # A chain that shrank to nothing would test nothing.
        if longer is None or not min(value.numel(), 4) <= longer.numel() <= _MOST_ELEMENTS:
            kinds.append(chance.choice(_LINKS))
            continue
        value = longer
        statements.append(f"{name} = {link}")
        if len(statements) > length:
            break
    return "; ".join(statements), value


def generate(seed: int) -> Program:
    chance = random.Random(seed)
    program = Program(seed, _random_inputs(chance), [])
    values = {f"v{n}": tensor for n, tensor in enumerate(program.tensors())}
    exact, lines, length = set(values), list[str](), chance.randint(2, 9)
    if chance.random() < (0.4 if is_symbolic(seed) else 0.08):
        name, length = f"v{len(values)}", chance.randint(2, 3)
        most_divisions = _MOST_SYMBOLIC_DIVISIONS if is_symbolic(seed) else 2 * _LONGEST_CHAIN
        line, values[name] = _chain(chance, name, values["v0"], most_divisions)
        lines.append(line)
        if _is_exact(values[name].detach()):
            exact.add(name)
    for _ in range(20 * length):
        kind = chance.choice(_KINDS)
        x, y = chance.choice([*values][-3:]), chance.choice([*values])
        expression = _filled(chance.choice(kind), chance, x, y, max(values[x].ndim, 1))
        has_exact_operands = exact.issuperset(re.findall(r"v\d+", expression))
        if (kind in (_STEPS, _WRITES) and not has_exact_operands) or (
            kind is _WRITES and 0 in values[x].stride()
        ):
            continue
        try:
            # Some releases trace an invalid graph for this, which eager accepts only when empty.
            if "attention" in expression and not values[x].is_floating_point():
                continue
            if (
                re.search("@|attention|linear|embedding", expression)
                and values[x].shape[-2:].numel() > 2000
            ):
                continue
            value = eval(expression, _scope() | values)
        except _REJECTIONS:
            continue
        if value.numel() > _MOST_ELEMENTS or value.ndim > 6:
            continue
        name = f"v{len(values)}"
        values[name] = value
        lines.append(f"{name} = {expression}")
        if has_exact_operands and kind is not _SMOOTH:
            exact.add(name)
        exact = {each for each in exact if _is_exact(values[each].detach())}
        if len(lines) == length:
            break
    return dataclasses.replace(program, lines=lines)

"""Random rewrites that keep the function, of random programs. Each must keep eager's gradients."""

import argparse
import random
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import graphopt
from conformance.isolation import isolated
from conformance.observation import observe

_PROGRAMS_PER_LIBRARY = 25
_WIDTH = 4

_UNARY = ("{}.sin()", "{}.tanh()", "{}.sigmoid()", "-{}", "{} * 1.5", "{}.clone()", "{}.abs()")
_BINARY = ("{} + {}", "{} * {}", "{} - {}", "torch.maximum({}, {} + 0.25)")
_ACROSS = ("{}.softmax(-1)", "{} @ w", "{0} - {0}.mean(0, keepdim=True)", "{}.flip(1)")
# These make the model's backward differ from the derivative of its forward.
_UNUSUAL = ("hooked({} + 1)", "Reversed.apply({})", "scaled_in_place({})")

# The steps of a program, its pattern, and another formula for that.
_FORMULAS = (
    (("{a} + {b}", "{0} + {c}"), "a + b + c", "a - (neg(b) - c)"),
    (("{a} * {b}", "{0} * {c}"), "a * b * c", "stack([c, a, b]).prod(0)"),
    (("{b} + {c}", "{a} * {0}"), "a * (b + c)", "addcmul(a * b, a, c)"),
    (("{a} @ w", "{0} @ w"), "(a @ b) @ c", "a @ (b @ c)"),
    (("{a}.sigmoid()", "{a} * {0}"), "a * sigmoid(a)", "silu(a)"),
    (("{a}.clone()", "{0}.sigmoid()", "{a} * {1}"), "a * sigmoid(a)", "a / (1 + exp(-a))"),
    (("{a}.softmax(-1)",), "softmax(a, -1)", "exp(a - logsumexp(a, -1, True))"),
    (("{a} @ w",), "a @ b", "(b.T @ a.T).T"),
    (("{a} @ w",), "a @ b", "a[:, :1] @ b[:1] + a[:, 1:] @ b[1:]"),
    (("{a} @ w",), "a @ b", "cat([a @ b[:, :3], a @ b[:, 3:]], 1)"),
    (("{a} @ w", "{0} + {c}"), "a @ b + c", "pad(a, [0, 4]) @ pad(b, [0, 0, 0, 4]) + c"),
    (
        ("{a} * {b}", "{0}.tanh()"),
        "tanh(a * b)",
        "cat(stack((a * b).chunk(2, 1)).tanh().unbind(0), 1)",
    ),
    (("{a}.tanh()",), "y = tanh(a)", "cat(y.split(3, 1), 1)"),
    (("{a}.sin()", "{0} * {b}"), "y = sin(a) * b", "pad(y, [1, 2], 7.0)[:, 1:-2]"),
)
# Each is a layout and its inverse, in which the steps between two rules run.
_LAYOUTS = (
    ("y.T", "y.T"),
    ("y.T.contiguous()", "y.T"),
    ("y.reshape(-1)", f"y.reshape(-1, {_WIDTH})"),
    ("y.flip([0])", "y.flip([0])"),
    ("y.roll([1], [1])", "y.roll([-1], [1])"),
    ("pad(y, [0, 3])", "y[:, :-3]"),
    ("pad(y, [0, 0, 2, 0], 1.0)", "y[2:]"),
    ("stack(y.chunk(2, 1))", "cat(y.unbind(0), 1)"),
    ("y.unsqueeze(0).expand([3, -1, -1])", "y.mean(0)"),
)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return -gradients[0]


def hooked(x: Tensor) -> Tensor:
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * 0.5)
    return x


def scaled_in_place(x: Tensor) -> Tensor:
    y = x.clone()
    y[:, :2].mul_(2)
    return y


@dataclass(frozen=True)
class Trial:
    seed: int
    source: str
    rules: str


class _Writer:
    def __init__(self, seed: int) -> None:
        self._seed, self._chance = seed, random.Random(seed)
        self._lines: list[str] = []
        self._values = ["x", "y", "z"]

    def trial(self) -> Trial:
        chance = self._chance
        self._add_random_steps()
        last, rules = self._add_layout() if chance.random() < 0.4 else self._add_formula()
        self._values.append(last)
        self._add_random_steps()
        results = f"{last} * {self._values[-1]} + {chance.choice(self._values)}.cos() + x.sum() * 0"
        lines = "".join(f"    {line}\n" for line in (*self._lines, f"return {results}"))
        text = "".join(f"{line}\n" for line in rules)
        return Trial(self._seed, f"def program(x, y, z, w):\n{lines}", text)

    def _add(self, expression: str, stops: float = 0.15) -> str:
        name, roll = f"v{len(self._lines)}", self._chance.random()
        if roll < stops / 2:
            self._lines.append(f"with torch.no_grad(): {name} = {expression}")
        else:
            self._lines.append(f"{name} = ({expression}){'.detach()' if roll < stops else ''}")
        return name

    def _add_random_steps(self) -> None:
        for _ in range(self._chance.randint(0, 4)):
            kinds = self._chance.choices((_UNARY, _BINARY, _ACROSS, _UNUSUAL), (3, 4, 2, 0.6))[0]
            operands = self._chance.choices(self._values, k=2)
            self._values.append(self._add(self._chance.choice(kinds).format(*operands)))

    def _rule(self, name: str, pattern: str, replacement: str) -> list[str]:
        captures = sorted({*re.findall(r"\b[abc]\b", pattern)})
        head = f"rule {name}{self._seed}({', '.join(captures)}):"
        return [head, f"  match {pattern}", f'  in "{self._seed}"', f"  replace {replacement}"]

    def _add_formula(self) -> tuple[str, list[str]]:
        chance = self._chance
        steps, pattern, replacement = chance.choice(_FORMULAS)
        operands = dict(zip("abc", chance.choices(self._values, k=3), strict=True))
        made: list[str] = []
        for step in steps:
            made.append(self._add(step.format(*made, **operands), stops=0.1))
            if chance.random() < 0.05:
                self._lines.append(f"hooked({made[-1]})")
        self._values += [name for name in made[:-1] if chance.random() < 0.5]
        rule = self._rule("r", pattern, replacement)
        if replacement.startswith("stack"):  # It does not broadcast.
            rule.insert(3, "  where a.shape == b.shape and a.shape == c.shape")
        # A group applies once, and these replacements hold their own patterns.
        repeats = "@" in pattern or pattern.startswith("tanh")
        return made[-1], self._group(rule) if repeats or chance.random() < 0.2 else rule

    def _group(self, lines: list[str]) -> list[str]:
        return [f"group g{self._seed}:", *(f"  {line}" for line in lines)]

    def _add_layout(self) -> tuple[str, list[str]]:
        chance = self._chance
        inside = [self._add(f"{chance.choice(self._values)}.asinh()", stops=0)]
        for _ in range(chance.randint(1, 5)):
            step = chance.choice(_UNARY + _BINARY)
            inside.append(self._add(step.format(inside[-1], chance.choice(inside))))
        last = self._add(f"({inside[-1]} + {inside[0]}).atan()", stops=0)
        there, back = chance.choice(_LAYOUTS)
        rules = self._rule("r", "y = asinh(a)", there) + self._rule("back", "y = atan(a)", back)
        return last, self._group(rules)


class _Program(nn.Module):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        scope = dict(globals())
        exec(trial.source, scope)
        self.run: Callable[..., Tensor] = scope["program"]

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.run(*inputs)


class _Together(nn.ModuleDict):
    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(each(*inputs[4 * n : 4 * n + 4]) for n, each in enumerate(self.values()))


def _run_together(seeds: Sequence[int]) -> dict[int, str]:
    """For each seed "hit", "miss", or what went wrong."""
    trials = [_Writer(seed).trial() for seed in seeds]
    model = _Together({str(trial.seed): _Program(trial) for trial in trials})
    # Square matrices hide a wrong layout from the types, and symbolic sizes hide nothing.
    batch = seeds[0] // _PROGRAMS_PER_LIBRARY
    rows, is_symbolic = (_WIDTH, 6)[batch % 2], batch % 4 >= 2

    def inputs(count: int) -> list[Tensor]:
        sizes = [(count, _WIDTH)] * 3 + [(_WIDTH, _WIDTH)]
        return [torch.randn(size).double().requires_grad_() for _ in seeds for size in sizes]

    torch.manual_seed(seeds[0])
    dynamic = [{0: "rows"}, {0: "rows"}, {0: "rows"}, None] * len(seeds) if is_symbolic else False
    try:
        with tempfile.TemporaryDirectory(prefix="rewrites-") as folder:
            graph, rules, library = (Path(folder, x) for x in ("in.json", "in.rules", "out.so"))
            rules.write_text("".join(trial.rules for trial in trials))
            graphopt.export(model, inputs(rows), graph, dynamic)
            report = graphopt.compile(graph, library, rules=[rules])
            given = inputs(rows + 3 * is_symbolic)
            found, expected = observe(graphopt.load(library, model), given), observe(model, given)
    except Exception as error:
        if len(seeds) == 1:
            return {seeds[0]: f"{error}\n{trials[0].source}{trials[0].rules}"}
        return _run_together(seeds[: len(seeds) // 2]) | _run_together(seeds[len(seeds) // 2 :])
    outcomes = {}
    for n, trial in enumerate(trials):
        ours, eagers = (
            [seen.outputs[n]]
            + [
                torch.zeros_like(given[i]) if (g := seen.gradients[i]) is None else g
                for i in range(4 * n, 4 * n + 4)
            ]
            for seen in (found, expected)
        )
        outcomes[trial.seed] = "hit" if report["rules"][f"r{trial.seed}"]["hits"] else "miss"
        if not all(torch.allclose(a, b, 1e-8, 1e-9) for a, b in zip(ours, eagers, strict=True)):
            outcomes[trial.seed] = f"it differs from eager\n{trial.source}{trial.rules}"
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # A forked process cannot use its parent's threads.
    seeds = range(options.seed, options.seed + options.count)
    batches = [
        seeds[n : n + _PROGRAMS_PER_LIBRARY] for n in range(0, len(seeds), _PROGRAMS_PER_LIBRARY)
    ]
    outcomes: dict[int, str] = {}
    for fresh in isolated(_run_together, batches, str):
        outcomes |= fresh
    faults = {seed: text for seed, text in sorted(outcomes.items()) if text not in ("hit", "miss")}
    for seed, text in faults.items():
        print(f"seed {seed}: {text}")
    hits = [*outcomes.values()].count("hit")
    print(f"{hits} hit, {len(outcomes) - hits - len(faults)} missed, {len(faults)} failed")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

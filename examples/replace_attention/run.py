"""Replaces an attention module, forward and backward, with a custom op."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import graphopt

HERE = Path(__file__).parent


@torch.library.custom_op("fused::attention", mutates_args=())
def attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return nn.functional.scaled_dot_product_attention(q, k.mT, v, scale=scale).contiguous()


@torch.library.custom_op("fused::attention_backward", mutates_args=())
def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    weights = (q @ k * scale).softmax(-1)
    d_weights = grad @ v.mT
    d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
    return d_scores @ k.mT, q.mT @ d_scores, weights.mT @ grad


# Only graphopt.rule needs these three. A rule file says the same in its own words.
attention.register_fake(lambda q, k, v, scale: q.new_empty(*q.shape[:-1], v.size(-1)))
attention_backward.register_fake(
    lambda grad, q, k, v, scale: tuple(x.new_empty(x.shape) for x in (q, k, v))
)


def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.scale = inputs[3]


attention.register_autograd(
    lambda ctx, grad: (*attention_backward(grad, *ctx.saved_tensors, ctx.scale), None),
    setup_context=remember,
)


class Attention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k * q.size(-1) ** -0.5).softmax(-1) @ v


class Block(nn.Module):
    def __init__(self, width: int = 48, heads: int = 3) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.attn = Attention()
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        b, s, _ = x.shape
        q, k, v = (part.view(b, s, self.heads, -1) for part in self.qkv(x).chunk(3, dim=-1))
        mixed = self.attn(q.permute(0, 2, 1, 3), k.permute(0, 2, 3, 1), v.permute(0, 2, 1, 3))
        return x + self.out(mixed.permute(0, 2, 1, 3).reshape(b, s, -1))


def traced_rule() -> graphopt.Rule:
    def pattern(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return (q @ k * scale).softmax(-1) @ v

    sizes = ((2, 3, 4, 5), (2, 3, 5, 6), (2, 3, 6, 7))
    q, k, v = (torch.randn(size, requires_grad=True) for size in sizes)
    return graphopt.rule(pattern, attention, (q, k, v, 1.0), name="attention")


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    x = torch.randn(2, 10, 48)

    def step(run: Any) -> tuple[Tensor, ...]:
        y = run(x)
        return y, *torch.autograd.grad(y.square().mean(), list(model.parameters()))

    rules = {
        "by class": HERE / "by_class.rules",
        "by pattern": HERE / "by_pattern.rules",
        "traced": traced_rule(),
    }
    for name, rule in rules.items():
        reports: list[dict[str, Any]] = []
        options: Any = {"rules": [rule], "on_report": reports.append}
        compiled = torch.compile(model, backend="graphopt", options=options)
        torch.testing.assert_close(step(compiled), step(model))
        print(f"{name}: agrees with eager, and calls {reports[0]['custom_ops']}")


if __name__ == "__main__":
    main()

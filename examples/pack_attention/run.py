"""Saves an attention's output for backward in another shape, through a custom op."""

import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

import graphopt

RULES = Path(__file__).with_name("pack.rules")


@torch.library.custom_op("patches::pack", mutates_args=())
def pack(x: Tensor) -> Tensor:
    b, s, n, d = x.shape
    patches = x.reshape(b, s // 2, 2, n // 2, 2, d).transpose(2, 3)
    return patches.reshape(b, s // 2, n // 2, 4 * d).clone()


@torch.library.custom_op("patches::unpack", mutates_args=())
def unpack(x: Tensor) -> Tensor:
    b, s, n, d = x.shape
    rows = x.reshape(b, s, n, 2, 2, d // 4).transpose(2, 3)
    return rows.reshape(b, 2 * s, 2 * n, d // 4).clone()


class SelfAttention(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        b, s, _ = x.shape
        q, k, v = self.qkv(x).view(b, s, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(b, s, -1))


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(SelfAttention(), SelfAttention())
    with tempfile.TemporaryDirectory() as folder:
        graph, library = Path(folder, "model.json"), Path(folder, "model.so")
        graphopt.export(model, (torch.randn(2, 8, 64),), graph, dynamic=({0: "b", 1: "s"},))
        command = ["graphopt", str(graph), "-o", str(library), "--rules"]
        subprocess.run([*command, str(RULES), "--expect", "pack_attention=2"], check=True)
        compiled = graphopt.load(library, model)

        one_way = Path(folder, "one_way.rules")
        one_way.write_text(RULES.read_text().replace("unpack patches::unpack(packed)", ""))
        refusal = subprocess.run([*command, str(one_way)], capture_output=True, text=True)
        print(f"Without the inverse, status {refusal.returncode}:\n{refusal.stderr}")

    for b, s in ((2, 8), (3, 20), (5, 2)):
        x = torch.randn(b, s, 64)
        expected, found = (
            (y, *torch.autograd.grad(y.square().sum(), list(model.parameters())))
            for y in (model(x), compiled(x))
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        print(f"b={b}, s={s}: the output and the gradients agree with eager")
    try:
        compiled(torch.randn(2, 7, 64))
    except RuntimeError as error:
        print(f"b=2, s=7: {error}")


if __name__ == "__main__":
    main()

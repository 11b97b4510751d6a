"""Does graphopt's main jobs with whichever copy is installed. scripts/check_install runs it.

It does so in one folder under each release of PyTorch, so it also runs what the first one compiled.
"""

import subprocess
from pathlib import Path

import torch
from torch import nn

import graphopt

RULE = "rule cheap(x):\n    match sigmoid(x)\n    replace tanh(x * 0.5) * 0.5 + 0.5\n"


def step(model, run, x):
    model.zero_grad()
    loss = run(x).square().mean()
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters())]


def main():
    torch.manual_seed(0)
    narrow = nn.Conv2d(8, 8, 3, groups=4)  # oneDNN's, where there is one
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Sigmoid(), narrow, nn.Flatten(), nn.Linear(128, 4))
    x = torch.randn(2, 3, 8, 8)
    expected = step(model, model, x)

    Path("cheap.rules").write_text(RULE)
    graphopt.export(model, (x,), "in.json")
    checks = ["--rules=cheap.rules", "--expect=cheap=1", "--verify", "--no-fallback"]
    subprocess.run(["graphopt", "in.json", "-o", "out.so", *checks], check=True)
    torch.testing.assert_close(step(model, graphopt.load("out.so", model), x), expected)

    fast = torch.compile(model, backend="graphopt", options={"fallback": False})
    torch.testing.assert_close(step(model, fast, x), expected)

    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    subprocess.run(["graphopt", "model.pt2", "-o", "kept.so", "--keep=aten.linear"], check=True)
    torch.testing.assert_close(graphopt.load("kept.so")(x), model(x))

    torch.jit._trace.trace(model, x).save("model.pt")
    flags = ["--shape=input=2x3x8x8", "--verify"]
    subprocess.run(["graphopt", "model.pt", "-o", "traced.so", *flags], check=True)
    torch.testing.assert_close(graphopt.load("traced.so")(x), model(x))

    if not Path("sorts.so").exists():
        graphopt.export(lambda x: x.sort().values, (x,), "sorts.json")
        subprocess.run(["graphopt", "sorts.json", "-o", "sorts.so"], check=True)
    torch.testing.assert_close(graphopt.load("sorts.so")(x), x.sort().values)
    print(f"{Path(graphopt.__file__).parent} works with PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()

"""Compiles what PyTorch traces on fake CUDA tensors, which needs no GPU."""

import json
import re
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import graphopt
from graphopt._cli import run_cli
from models import MODELS, autocast

ATTENTION = re.compile(r"aten\._scaled_dot_product_(flash|efficient|cudnn)_attention(_backward)?$")


def faked(model, tensors):
    """Puts fake CUDA tensors in the place of the model's own, and returns such for `tensors`."""
    mode, fakes = FakeTensorMode(), {}

    def fake(x):
        if id(x) not in fakes:
            with mode:
                made = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")
                made = (
                    nn.Parameter(made, x.requires_grad)
                    if isinstance(x, nn.Parameter)
                    else made.requires_grad_(x.requires_grad)
                )
            fakes[id(x)] = x, made
        return fakes[id(x)][1]

    for module in model.modules() if isinstance(model, nn.Module) else ():
        for table in (module._parameters, module._buffers):
            table.update({name: fake(x) for name, x in table.items() if x is not None})
    return [fake(x) for x in tensors]


def left_to_libtorch(graph, *flags):
    report = graph.with_name("report.json")
    run_cli([graph, "-o", graph.with_suffix(".out"), f"--report={report}", "--quiet", *flags])
    return set(json.loads(report.read_text())["fallbacks"])


def check_model(name, precision, emit="so"):
    model, tensors = MODELS[name]()
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "in.json")
        graphopt.export(model, tensors, graph)
        by_cpu_target = left_to_libtorch(graph, "--emit=source")
        fakes = faked(model, tensors)
        with autocast(precision):
            graphopt.export(model, fakes, graph)
        left = left_to_libtorch(graph, "--target=cuda", "--arch=sm_90", f"--emit={emit}")
    others = {op for op in left - by_cpu_target if not ATTENTION.match(op.removesuffix(".default"))}
    assert not others, f"only the CUDA target leaves {others} to libtorch"
    return left

"""torch.profiler shows what runs inside a library."""

import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import graphopt
from agreement import leaf


def layer(x, weight):
    return (x @ weight).tanh()


@pytest.fixture(scope="module")
def loaded_layer(compiled):
    return graphopt.load(compiled(layer, (leaf(8, 16), leaf(16, 4))))


def profiled(action, **options):
    with profile(activities=[ProfilerActivity.CPU], **options) as recording:
        action()
    return recording


def steps_inside(event):
    return [child for child in event.cpu_children if child.name.startswith("graphopt::")]


def the_event(recording, name):
    (event,) = (event for event in recording.events() if event.name == name)
    return event


@pytest.mark.parametrize("route", ["load", "backend"])
def test_each_pass_has_its_routines_and_kernels(route, loaded_layer):
    run = loaded_layer if route == "load" else torch.compile(layer, backend="graphopt")

    def step():
        run(leaf(8, 16), leaf(16, 4)).sum().backward()

    step()
    recording = profiled(step)
    step()  # The profiler has ended, and the library must have forgotten it.
    forward, backward = (
        [event.name for event in steps_inside(the_event(recording, f"graphopt::{name}"))]
        for name in ("forward", "backward")
    )
    product, kernel = forward
    assert product == "graphopt::matmul"
    assert kernel.startswith("graphopt::kernel_0 (aten.tanh, test_profiler.py:")
    assert backward.count("graphopt::matmul") == 2
    assert any(name.startswith("graphopt::kernel_") for name in backward)


def test_a_trace_with_shapes_gives_a_routines_origin(loaded_layer, tmp_path):
    recording = profiled(lambda: loaded_layer(leaf(8, 16), leaf(16, 4)), record_shapes=True)
    recording.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (product,) = (event for event in events if event["name"] == "graphopt::matmul")
    assert "test_profiler.py:" in product["args"]["origin"]


def test_a_branch_nests_its_steps_and_a_failed_step_ends(compiled):
    def branch(x, index):
        return torch.cond(x.sum() > 0, lambda x: x[index], lambda x: -x[:2], (x,))

    x = torch.ones(4)
    run = graphopt.load(compiled(branch, (x, torch.tensor([0, 2]))))

    def fail_and_go_on():
        with pytest.raises(IndexError):
            run(x, torch.tensor([0, 9]))
        x.sinh()

    recording = profiled(fail_and_go_on)
    (lookup,) = steps_inside(steps_inside(the_event(recording, "graphopt::forward"))[-1])
    assert lookup.name.startswith("graphopt::kernel_")
    assert the_event(recording, "aten::sinh").cpu_parent is None

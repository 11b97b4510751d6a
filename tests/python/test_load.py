import copy
import gc
import json
import resource
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import graphopt
from agreement import leaf
from conftest import ROOT


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, scale=1.0):
        self.calls += 1
        return self.fc(x) * scale


@pytest.fixture(scope="module")
def scaled(compiled):
    options = {"kwargs": {"scale": 2.0}, "dynamic": [{0: "batch"}]}
    return compiled(Scaled(), torch.randn(5, 4), **options)


@pytest.fixture(scope="module")
def exp(compiled):
    return compiled(torch.exp, leaf(2**20))


def test_inputs_by_position_or_name(scaled):
    function = graphopt.load(scaled)
    model, x = Scaled(), torch.randn(7, 4)
    expected = model(x, scale=2.0)
    state = model.state_dict(keep_vars=True)
    torch.testing.assert_close(function(*model.parameters(), model.calls, x), expected)
    torch.testing.assert_close(function(**state, x=x, scale=2.0), expected)
    assert (model.calls, model.calls._version) == (3, 3)


def test_a_bound_model_supplies_its_current_state(scaled):
    model, x = Scaled(), torch.randn(2, 4)
    function = graphopt.load(scaled, model)
    model.load_state_dict(Scaled().state_dict(), assign=True)
    reference = copy.deepcopy(model)
    function(x).sum().backward()
    reference(x, scale=2.0).sum().backward()
    torch.testing.assert_close(model.fc.weight.grad, reference.fc.weight.grad)
    assert model.calls == 1
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not function(x).requires_grad


def test_a_model_that_does_not_fit_is_refused(scaled):
    with pytest.raises(graphopt.Error, match=r"needs 'fc\.weight'"):
        graphopt.load(scaled, nn.Linear(4, 3))
    with pytest.raises(graphopt.Error, match=r"exported in train\(\) mode"):
        graphopt.load(scaled, Scaled().eval())(torch.randn(2, 4))


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ([torch.zeros(2, 5)], {}, RuntimeError, r"'x'.*4.*5"),
        ([torch.zeros(2, 4).double()], {}, RuntimeError, r"'x'.*float32.*float64"),
        ([torch.zeros(0, 4)], {}, RuntimeError, r"batch"),
        ([torch.zeros(2, 4, device="meta")], {}, RuntimeError, r"'x' must be .* on the CPU"),
        ([torch.zeros(2, 4).to_sparse()], {}, RuntimeError, r"'x' must be a plain, strided"),
        ([leaf(2, 4)], {}, graphopt.Error, r"'x' needs a gradient, but did not at export"),
        ([[1.0]], {}, TypeError, r"'x' must be a tensor, not list"),
        ([], {}, TypeError, r"missing argument 'x'"),
        ([torch.zeros(2, 4)], {"y": 1}, TypeError, r"unexpected .* 'y'"),
        ([torch.zeros(2, 4)], {"scale": 3.0}, ValueError, r"scale was 2.0 at export"),
    ],
)
def test_a_bad_call_names_the_input_and_changes_nothing(scaled, args, kwargs, error, message):
    model = Scaled()
    with pytest.raises(error, match=message):
        graphopt.load(scaled, model)(*args, **kwargs)
    assert model.calls == 0


def test_a_refusal_speaks_of_dims_and_inputs_by_the_users_names(compiled):
    def function(tokens, mask):
        return (tokens * mask).view(-1, 4)

    dims = {0: "length"}
    run = graphopt.load(compiled(function, (torch.ones(8), torch.ones(8)), dynamic=(dims, dims)))
    with pytest.raises(RuntimeError) as unequal:
        run(torch.ones(8), torch.ones(12))
    assert str(unequal.value) == (
        "input 'mask': expected sizes [8], found [12] (it was compiled as f32[length], "
        "and here length = 8 from size 0 of 'tokens')"
    )
    with pytest.raises(
        RuntimeError, match=r"length.* must hold, but found length = 10 from size 0"
    ):
        run(torch.ones(10), torch.ones(10))


def test_an_input_may_start_anywhere_in_its_storage(scaled):
    model, x = Scaled(), torch.randn(9, 4)[3:]
    torch.testing.assert_close(graphopt.load(scaled, model)(x), model(x, scale=2.0))


def test_a_graph_that_is_not_random_leaves_the_generator_alone(scaled):
    function, x = graphopt.load(scaled, Scaled()), torch.randn(2, 4)
    state = torch.get_rng_state()
    function(x).sum().backward()
    assert torch.equal(torch.get_rng_state(), state)


def test_output_structures_and_numbers(compiled):
    output_type = transformers.modeling_outputs.CausalLMOutput

    def function(x):
        return output_type(logits=-x), x.shape, x.numel() / 2, x.max(0)

    path = compiled(function, torch.randn(3, 2), dynamic=True)
    x = torch.randn(4, 5)
    found, expected = graphopt.load(path)(x), function(x)
    assert list(map(type, found)) == list(map(type, expected))
    torch.testing.assert_close(found, expected)


def test_a_graph_without_metadata_takes_flat_inputs(tmp_path):
    graph = tmp_path / "in.json"
    graphopt.export(lambda a, b: (a + b, a - b), (torch.ones(2), torch.ones(2)), graph)
    graph.write_text(json.dumps({**json.loads(graph.read_text()), "metadata": {}}))
    subprocess.run(["graphopt", graph, "-o", tmp_path / "out.so", "--quiet"], check=True)
    total, difference = graphopt.load(tmp_path / "out.so")(torch.ones(2), b=torch.ones(2))
    assert (total.tolist(), difference.tolist()) == ([2, 2], [0, 0])


def test_a_differentiable_view_cannot_be_changed_in_place(compiled):
    view = graphopt.load(compiled(lambda x: x[1:], leaf(3)))(leaf(3) * 2)
    with pytest.raises(RuntimeError, match="is being modified inplace"):
        view.mul_(2)


def test_results_are_ordinary_tensors(exp):
    x = leaf(2**20)
    addresses = []
    x.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    y = graphopt.load(exp)(x)
    y.sum().backward()
    assert [x.grad.data_ptr()] == addresses  # autograd took the gradient without a copy
    torch.testing.assert_close(y.detach().resize_(2**22)[: 2**20], x.exp())


def test_a_steady_step_does_not_fault(exp):
    function, x, tangent = graphopt.load(exp), leaf(2**20), torch.ones(2**20)

    def faults_in(steps):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(steps):
            torch.autograd.grad(function(x), x, tangent)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    faults_in(5)
    assert faults_in(50) < 50


def test_the_arena_is_freed_with_the_graph(exp):
    saved = []

    def pack(tensor):
        saved.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = graphopt.load(exp)(leaf(2**20))
    gc.collect()
    assert not saved[0].expired()
    del y
    assert all(storage.expired() for storage in saved)


def test_a_replaced_file_is_loaded_afresh(compiled, exp, tmp_path):
    path, x = tmp_path / "out.so", torch.randn(2**20)
    shutil.copy(exp, path)
    old = graphopt.load(path)
    shutil.copy(compiled(torch.neg, x), path)
    torch.testing.assert_close(graphopt.load(path)(x), -x)
    torch.testing.assert_close(old(x), x.exp())


def test_files_that_are_not_libraries(exp, tmp_path):
    with pytest.raises(FileNotFoundError):
        graphopt.load(tmp_path / "missing.so")
    for path in (exp.with_suffix(".json"), torch._C.__file__):
        with pytest.raises(graphopt.Error, match="not a library that graphopt compiled"):
            graphopt.load(path)
    (tmp_path / "half.so").write_bytes(exp.read_bytes()[: exp.stat().st_size // 2])
    with pytest.raises(graphopt.Error, match="truncated"):
        graphopt.load(tmp_path / "half.so")


def test_a_c_program_trains_without_python_or_libtorch(tmp_path):
    graph, library = tmp_path / "mlp.json", tmp_path / "mlp.so"
    subprocess.run([sys.executable, ROOT / "examples/train_in_c/export.py", graph], check=True)
    subprocess.run(["graphopt", graph, "-o", library, "--no-fallback", "--quiet"], check=True)
    # The dynamic loader lists each file that it maps, at start-up or later.
    command = [shutil.which("train_in_c"), library]
    run = subprocess.run(command, env={"LD_DEBUG": "files"}, capture_output=True, text=True)
    assert run.returncode == 0
    assert "mlp.so" in run.stderr
    assert not [name for name in ("libpython", "libtorch", "libc10") if name in run.stderr]
    losses = [float(line.split()[-1]) for line in run.stdout.splitlines()]
    assert losses[-1] < losses[0] / 10


def test_a_trace_has_each_step_with_its_cost_and_origin(compiled, tmp_path, monkeypatch):
    def layer(x, weight):
        return (x @ weight).tanh()

    args = (torch.randn(8, 16), torch.randn(16, 4))
    library = graphopt.load(compiled(layer, args))
    monkeypatch.setenv("GRAPHOPT_TRACE", str(tmp_path / "trace.json"))
    library(*args)
    library(*args)
    events = json.loads((tmp_path / "trace.json").read_text().rstrip(",\n") + "]")
    costs = [(event["name"], event["args"]["flops"], event["args"]["bytes"]) for event in events]
    assert costs == [("matmul", 2 * 8 * 16 * 4, 4 * (128 + 64 + 32)), ("kernel_0", 0, 4 * 64)] * 2
    assert "aten.tanh, test_load.py:" in events[1]["args"]["origin"]

"""A loaded library is copied and pickled as a module would be."""

import copy
import io
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import graphopt
from cli import succeed


def layers():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh())


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture(
    params=[copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save],
    ids=["deepcopy", "pickle", "torch.save"],
)
def duplicate(request):
    return request.param


@pytest.fixture(scope="module")
def library(compiled):
    return compiled(layers(), torch.randn(5, 4))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A model, and a library that holds its weights and packs them."""
    model, path = layers().eval(), tmp_path_factory.mktemp("stored") / "model.pt2"
    torch.export.save(torch.export.export(model, (torch.randn(5, 4),)), path)
    succeed(path, "-o", path.with_suffix(".so"))
    return model, path.with_suffix(".so")


class Holder(nn.Sequential):
    """The library refers back to the module that holds it."""

    def __init__(self, path):
        super().__init__(*layers())
        self.fast = graphopt.load(path, self)


def test_a_shallow_copy_shares_the_model(library):
    model, x = layers(), torch.randn(5, 4)
    run = copy.copy(graphopt.load(library, model))
    nn.init.normal_(model[0].weight)
    torch.testing.assert_close(run(x), model(x))
    assert model[1].num_batches_tracked == 2


def test_a_copy_without_a_model_takes_the_state_as_arguments(library, duplicate):
    model, x = layers(), torch.randn(5, 4)
    run = duplicate(graphopt.load(library))
    torch.testing.assert_close(run(*model.parameters(), *model.buffers(), x), model(x))


@pytest.mark.parametrize("starts_at_the_library", [False, True])
def test_a_copied_module_trains_its_own_parameters(library, duplicate, starts_at_the_library):
    original, x = Holder(library), torch.randn(5, 4)
    original.fast(x)
    twin = duplicate((original.fast, original) if starts_at_the_library else [original])[-1]
    nn.init.normal_(twin[0].weight)
    found = twin.fast(x)
    found.square().sum().backward()
    assert [int(each[1].num_batches_tracked) for each in (original, twin)] == [1, 2]
    assert original[0].weight.grad is None
    expected = twin(x)
    gradient = torch.autograd.grad(expected.square().sum(), twin[0].weight)[0]
    torch.testing.assert_close((found, twin[0].weight.grad), (expected, gradient))
    torch.testing.assert_close(original.fast(x), original(x))


def test_a_copy_still_notices_a_changed_model(library, duplicate):
    twin = duplicate(Holder(library)).eval()
    with pytest.raises(graphopt.Error, match=r"exported in train\(\) mode"):
        twin.fast(torch.randn(5, 4))


def test_a_copy_has_the_stored_weights_as_they_now_are_and_for_itself(stored, duplicate):
    model, x = copy.deepcopy(stored[0]), torch.randn(5, 4)
    original = graphopt.load(stored[1])
    original(x)
    original.weights["0.weight"].mul_(2)
    twin = duplicate(original)
    original.weights["0.weight"].div_(2)
    torch.testing.assert_close(original(x), model(x).detach())
    model[0].weight.data.mul_(2)
    torch.testing.assert_close(twin(x), model(x).detach())


def test_a_pickle_does_not_need_the_file(library, tmp_path):
    model, x = layers(), torch.randn(5, 4)
    run = graphopt.load(shutil.copy(library, tmp_path), model)
    (tmp_path / library.name).unlink()
    torch.testing.assert_close(pickle.loads(pickle.dumps(run))(x), model(x))


SPAWNING_SCRIPT = """
import subprocess, torch, graphopt

class Model(torch.nn.Linear):
    pass

def train(_rank, run, model, x):
    run(x).sum().backward()
    torch.testing.assert_close(model.weight.grad, x.sum(0).expand(3, 4))
    print("trained")

if __name__ == "__main__":
    model, x = Model(4, 3), torch.randn(5, 4)
    graphopt.export(model, (x,), "in.json")
    subprocess.run(["graphopt", "in.json", "-o", "out.so", "--quiet"], check=True)
    torch.multiprocessing.spawn(train, (graphopt.load("out.so", model), model, x))
"""


def test_a_spawned_process_trains_a_model_that_the_script_defines(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNING_SCRIPT)
    assert subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path) == b"trained\n"

"""A compiled library follows its model and its weights, or refuses."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import graphopt
from agreement import leaf


def network():
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.LeakyReLU(0.1), nn.Linear(8, 8)
    model = nn.Sequential(*layers, nn.Linear(8, 8)).eval()
    model[4].weight = model[3].weight
    return model


@pytest.fixture(scope="module")
def frozen(compiled):
    with torch.no_grad():
        return compiled(network(), torch.randn(4, 8), "--freeze")


def stepped(optimizer):
    def step(model):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer(model.parameters(), 0.1, fused=True).step()

    return step


def trained_statistics(model):
    model.train()(torch.randn(4, 8))
    model.eval()


def from_safetensors(model, folder):
    state = {name: x.clone() for name, x in model.state_dict().items()}
    save_file(state, folder / "w.safetensors")
    model.load_state_dict(load_file(folder / "w.safetensors"), assign=True)
    model[4].weight = model[3].weight


def from_mapped_file(model, folder):
    torch.save(model.state_dict(), folder / "w.pt")
    model.load_state_dict(torch.load(folder / "w.pt", mmap=True), assign=True)
    model[4].weight = model[3].weight


def reallocated(model):
    storage = model[0].weight.untyped_storage()
    if storage.resizable() and not storage.is_shared():
        storage.resize_(0)
        storage.resize_(8 * 8 * 4)
    model[0].weight.data.fill_(0.25)


WRITES = [
    reallocated,
    stepped(torch.optim.AdamW),
    stepped(torch.optim.SGD),
    trained_statistics,
    lambda model: model[0].weight.data[3, 3].add_(1),
    lambda model: model[0].weight.detach().numpy().fill(0.5),
    lambda model: model[3].weight.untyped_storage().copy_(model[0].weight.untyped_storage()),
]
STORAGES = {
    "own": lambda model, folder: None,
    "safetensors": from_safetensors,
    "mapped": from_mapped_file,
    "shared": lambda model, folder: model.share_memory(),
}


@pytest.mark.parametrize("storage", STORAGES)
@torch.no_grad()
def test_frozen_weights_follow_every_write(frozen, tmp_path, storage):
    model, x = network(), torch.randn(4, 8)
    STORAGES[storage](model, tmp_path)
    # The first to notice a write must not hide it from the second.
    runs = graphopt.load(frozen, model), graphopt.load(frozen, model)
    for write in [lambda model: None, *WRITES]:
        write(model)
        found = [run(x) for run in runs]
        torch.testing.assert_close(found, [model(x)] * 2)


@pytest.mark.parametrize("storage", ["own", "safetensors", "mapped"])
@torch.no_grad()
def test_ordinary_weights_are_watched_without_being_read(frozen, tmp_path, monkeypatch, storage):
    model, x = network(), torch.randn(4, 8)
    STORAGES[storage](model, tmp_path)
    run, steps = graphopt.load(frozen, model), []
    for trace in (tmp_path / "first.json", tmp_path / "second.json"):
        monkeypatch.setenv("GRAPHOPT_TRACE", str(trace))
        run(x)
        steps.append(len(json.loads(trace.read_text().rstrip(",\n") + "]")))
    assert steps[1] < steps[0]
    assert torch._C._is_cow_tensor(model[0].weight)


@pytest.mark.parametrize("is_owner", [False, True])
@torch.no_grad()
def test_a_write_through_an_earlier_array(frozen, is_owner):
    model, x = network(), torch.randn(4, 8)
    array = model[0].weight.detach().numpy()
    if is_owner:
        array = array.copy()
        model[0].weight.data = torch.from_numpy(array)
    run = graphopt.load(frozen, model)
    for _ in range(3):
        torch.testing.assert_close(run(x), model(x))
        array[2, 5] += 1


@torch.inference_mode()
def test_a_write_to_an_inference_tensor(frozen):
    model, x = network(), torch.randn(4, 8)
    run = graphopt.load(frozen, model)
    run(x)
    model[0].weight.mul_(2)
    torch.testing.assert_close(run(x), model(x))


@torch.no_grad()
def test_replaced_submodules_and_weights_are_followed(frozen):
    model, x = network(), torch.randn(4, 8)
    run = graphopt.load(frozen, model)
    for change in (
        lambda: model.__setitem__(0, nn.Linear(8, 8)),
        lambda: model.__setitem__(1, nn.BatchNorm1d(8).eval()),
        lambda: setattr(model[4], "bias", nn.Parameter(torch.ones(8))),
        lambda: setattr(model, "note", "not read"),
    ):
        run(x)
        change()
        torch.testing.assert_close(run(x), model(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m[1].train(), r"'1' was exported in eval\(\) mode"),
        (lambda m: m.__setitem__(2, nn.ELU()), "'2' was"),
        (lambda m: setattr(m[2], "negative_slope", 0.5), "'negative_slope' of '2' was 0.1"),
        (lambda m: m.append(nn.ReLU()), "the model had the modules"),
        (lambda m: m[0].register_forward_hook(print), r"'0' had the forward hooks \[\]"),
        (lambda m: setattr(m[0], "forward", torch.sin), "forward method of '0'"),
        (lambda m: setattr(m[4], "weight", nn.Parameter(m[3].weight * 2)), "were tied at export"),
        (lambda m: setattr(m[0], "weight", m[3].weight), "were not tied at export"),
        (lambda m: setattr(m[0], "bias", None), r"needs '0\.bias'"),
    ],
)
@torch.no_grad()
def test_other_changes_are_refused(frozen, change, message):
    model, x = network(), torch.randn(4, 8)
    run = graphopt.load(frozen, model)
    run(x)
    change(model)
    for _ in range(2):
        with pytest.raises(graphopt.Error, match=message):
            run(x)


@torch.no_grad()
def test_a_refused_change_can_be_taken_back(frozen):
    model, x = network(), torch.randn(4, 8)
    run, norm = graphopt.load(frozen, model), model[1]
    norm.running_mean.fill_(3)
    run(x)
    model[1] = nn.BatchNorm1d(8)
    with pytest.raises(graphopt.Error, match="mode"):
        run(x)
    model[1] = norm
    torch.testing.assert_close(run(x), model(x))


def test_a_constant_that_has_changed_is_refused(compiled):
    class Masked(nn.Module):
        def forward(self, x):
            return x * self.mask

    model, x = Masked(), torch.randn(3)
    model.mask = torch.ones(3)
    run = graphopt.load(compiled(model, x), model)
    run(x)
    model.mask[1] = 0
    with pytest.raises(graphopt.Error, match="'mask' of the model"):
        run(x)


def test_a_hook_that_is_swapped_for_another_is_refused(compiled):
    model, x = nn.Sequential(nn.Tanh()), torch.randn(3)
    handle = model[0].register_forward_hook(lambda module, args, y: y * 2)
    run = graphopt.load(compiled(model, x), model)
    torch.testing.assert_close(run(x), x.tanh() * 2)
    handle.remove()
    model[0].register_forward_hook(lambda module, args, y: y * 3)
    with pytest.raises(graphopt.Error, match="a hook of '0'"):
        run(x)


class Configured(nn.Module):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.activation, self.shifts, self.kind, self.ramp = torch.relu, [1.0], "a b", None

    def forward(self, x):
        if self.ramp is None or len(self.ramp) < len(x):
            self.ramp = torch.arange(float(len(x)))
        y = self.activation(x) * self.scale + self.shifts[0] + len(self.kind)
        return y + self.ramp[: len(x)]


def test_settings_are_checked_and_caches_are_not(compiled):
    x, warm = torch.randn(3), Configured()
    libraries = [compiled(warm, x)]
    warm(torch.randn(9))
    libraries.append(compiled(warm, x))
    for library in libraries:
        for model in (Configured(), warm):
            torch.testing.assert_close(graphopt.load(library, model)(x), model(x))
    for name, change in {
        "activation": lambda m: setattr(m, "activation", torch.tanh),
        "shifts": lambda m: m.shifts.insert(0, 2.0),
        "scale": lambda m: setattr(m, "scale", 2.0),
        "kind": lambda m: setattr(m, "kind", "a b c"),
    }.items():
        run = graphopt.load(libraries[0], model := Configured())
        run(x)
        change(model)
        with pytest.raises(graphopt.Error, match=f"'{name}' of the model"):
            run(x)


def test_a_gradient_that_a_library_cannot_give(frozen):
    model, x = network(), leaf(4, 8)
    run = graphopt.load(frozen, model)
    with pytest.raises(graphopt.Error, match="'input' needs a gradient"):
        run(x)
    y = run(x.detach())
    torch.testing.assert_close(y, model(x))
    with pytest.raises(graphopt.Error, match=r"'0\.weight' needs a gradient"):
        (y + x).sum().backward()

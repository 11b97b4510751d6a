"""Models that the benchmark does not have train as in eager."""

import copy
import warnings

import pytest
import torch

from architectures import ARCHITECTURES


def without_randomness(model):
    """Dropout, stochastic depth and masking would draw other numbers than eager's."""
    for module in model.modules():
        module.training = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
    return model


def train(model, run, batch):
    """The losses of three steps, and the first one's gradients."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses, gradients = [], None
    for _ in range(3):
        optimizer.zero_grad()
        result = run(**batch)
        loss = result.loss
        if loss is None:  # Matching boxes to labels needs SciPy.
            loss = result.logits.logsumexp(-1).mean() + result.pred_boxes.square().mean()
        loss.backward()
        losses.append(loss.item())
        gradients = gradients or {
            name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None
        }
        optimizer.step()
    return losses, gradients


@pytest.mark.parametrize("build", ARCHITECTURES)
def test_it_trains_as_in_eager(build):
    if build.__name__ == "deberta" and not hasattr(torch.jit, "script"):
        pytest.skip("transformers cannot import this model without torch.jit.script")
    model, batch = build()
    twin = copy.deepcopy(without_randomness(model))
    reports = []
    run = torch.compile(twin, backend="graphopt", options={"on_report": reports.append})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "graphopt leaves")
        losses, gradients = train(twin, run, batch)
    expected_losses, expected = train(model, model, batch)
    assert reports
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert gradients.keys() == expected.keys()
    # Some are zero but for rounding, such as that of a key's bias.
    floor = 1e-3 * max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (gradients[name] - gradient).abs().max() <= 1e-3 * (gradient.abs().max() + floor), (
            name
        )

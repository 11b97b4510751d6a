"""Holds pretrained distilgpt2 and ResNet-18 against eager. It downloads them from Hugging Face."""

import copy
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from conformance.reference import SLACK

_STEPS = 20
_TEXT = """A compiler reads a program, and writes another that does the same in less time. It may
reorder a sum, or keep a value in a register, but the answer must be the one that was asked for. """

Batch = tuple[Tensor, Tensor]  # inputs and labels


def _distilgpt2() -> tuple[nn.Module, list[Batch]]:
    name = "distilbert/distilgpt2"
    model = hf.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer.encode(_TEXT * 3))
    windows = [window.view(2, 32) for window in ids.unfold(0, 64, 1)]
    return model, list(itertools.pairwise(windows))[:_STEPS]


def _name_in_transformers(timm_name: str) -> str:
    name = re.sub(
        r"^layer(\d)\.", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers.", timm_name
    )
    for old, new in (
        (r"^conv1", "resnet.embedder.embedder.convolution"),
        (r"^bn1", "resnet.embedder.embedder.normalization"),
        (r"^fc", "classifier.1"),
        (r"downsample\.0", "shortcut.convolution"),
        (r"downsample\.1", "shortcut.normalization"),
        *((f"conv{n + 1}", f"layer.{n}.convolution") for n in range(2)),
        *((f"bn{n + 1}", f"layer.{n}.normalization") for n in range(2)),
    ):
        name = re.sub(old, new, name)
    return name


def _resnet18() -> tuple[nn.Module, list[Batch]]:
    settings: dict[str, Any] = {"layer_type": "basic", "depths": [2] * 4, "num_labels": 1000}
    config = hf.ResNetConfig(hidden_sizes=[64, 128, 256, 512], **settings)
    model = hf.ResNetForImageClassification(config)
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model.load_state_dict({_name_in_transformers(name): x for name, x in weights.items()})
    images = nn.functional.interpolate(torch.randn(8, 3, 14, 14), size=224, mode="bicubic")
    return model, [(images, torch.arange(8))] * _STEPS


def _logits_and_loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The models' own losses are in float32, whatever their dtype."""
    logits = model(inputs).logits
    return logits, nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def _run(model: nn.Module, call: Callable[..., Any], batches: Sequence[Batch]) -> list[Tensor]:
    """The logits before training, and the loss of each step."""
    # With a batch's own statistics, ResNet's loss in float32 leaves that in float64 in eager too.
    model = copy.deepcopy(model).eval()
    with torch.no_grad():
        logits, _ = call(model, *batches[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        _, loss = call(model, *batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return [logits, torch.stack(losses)]


def main() -> int:
    compiled = torch.compile(
        _logits_and_loss, backend="graphopt", dynamic=False, options={"fallback": False}
    )
    agrees = True
    for build in (_distilgpt2, _resnet18):
        torch.manual_seed(0)
        model, batches = build()
        wide = [(x.double() if x.is_floating_point() else x, y) for x, y in batches]
        exact = _run(copy.deepcopy(model).double(), _logits_and_loss, wide)
        print(f"{build.__name__[1:]}: the loss goes from {exact[1][0]:.3f} to {exact[1][-1]:.3f}")
        errors = {}
        for name, call in (("eager", _logits_and_loss), ("graphopt", compiled)):
            pairs = zip(_run(model, call, batches), exact, strict=True)
            errors[name] = torch.stack([(x - y).abs().max() / y.abs().max() for x, y in pairs])
            print("  {}: logits off by {:.1e}, losses by {:.1e}".format(name, *errors[name]))
        agrees = agrees and bool((errors["graphopt"] <= SLACK * errors["eager"]).all())
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())

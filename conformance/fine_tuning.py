"""Fine-tunes a language model under Hugging Face's Trainer, in eager and compiled, and compares.

The run has gradient checkpointing, fused AdamW, and evaluation between its steps. Each side has a
process of its own, for its peak memory.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import nn

_LOSS_TOLERANCE = 1e-3


def fine_tune(
    model: nn.Module, rows: torch.Tensor, batch: int, steps: int, options: dict[str, Any] | None
) -> list[float]:
    """Returns the training and evaluation losses, in the order in which they were logged.

    `options` are the backend's, or None for eager.
    """
    examples: Any = [{"input_ids": row, "labels": row} for row in rows]
    with tempfile.TemporaryDirectory(prefix="conformance-") as folder:
        arguments = hf.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=batch,
            per_device_eval_batch_size=batch,
            gradient_checkpointing=True,
            optim="adamw_torch_fused",
            eval_strategy="steps",
            eval_steps=max(steps // 4, 1),
            prediction_loss_only=True,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        if options is not None:
            model.compile(backend="graphopt", options={"fallback": False, **options})
        trainer = hf.Trainer(
            model, arguments, train_dataset=examples[batch:], eval_dataset=examples[:batch]
        )
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    history = trainer.state.log_history
    return [entry[key] for entry in history for key in ("loss", "eval_loss") if key in entry]


def _side(options: argparse.Namespace, compiles: bool) -> tuple[list[float], int]:
    model = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.config.use_cache = False
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer.encode((Path(__file__).parents[1] / "LICENSE").read_text()))
    rows = ids.unfold(0, options.length, 16)
    settings = {"freeze": options.freeze} if compiles else None
    losses = fine_tune(model, rows, options.batch, options.steps, settings)
    return losses, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.fine_tuning", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--freeze", action="store_true", help="pack the weights for evaluation")
    options = parser.parse_args()
    sides = {}
    for name in ("graphopt", "eager"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            losses, peak = sides[name] = pool.submit(_side, options, name == "graphopt").result()
        print(f"{name}: peak {peak} MiB, losses", *(f"{loss:.4f}" for loss in losses), flush=True)
    pairs = zip(sides["graphopt"][0], sides["eager"][0], strict=True)
    error = max(abs(found - expected) / expected for found, expected in pairs)
    ratio = sides["graphopt"][1] / sides["eager"][1]
    print(f"losses are within {error:.1e} of eager's, and the peak is {ratio:.2f}x eager's")
    return int(error > _LOSS_TOLERANCE or ratio > 1)


if __name__ == "__main__":
    sys.exit(main())

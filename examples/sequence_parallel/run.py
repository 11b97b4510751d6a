"""Gives a tensor-parallel Llama sequence parallelism by rules, and trains it on two gloo ranks."""

import copy
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from torch import Tensor, fx, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RULES = Path(__file__).with_name("sequence_parallel.rules")
RANKS = 2
BATCH, LENGTH, WIDTH = 2, 12, 32
collectives = torch.ops._c10d_functional


@torch.library.custom_op("tokens::split", mutates_args=())
def split(x: Tensor) -> Tensor:
    own = x.flatten(0, 1).chunk(RANKS)[dist.get_rank()]
    return own.reshape(len(x), -1, x.size(2)).clone()


@torch.library.custom_op("tokens::join", mutates_args=())
def join(x: Tensor) -> Tensor:
    parts = [torch.empty_like(x) for _ in range(RANKS)]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts).view(len(x), -1, x.size(2))


@torch.library.custom_op("tokens::shared", mutates_args=())
def shared(weight: Tensor) -> Tensor:
    return weight.clone()


def summed_over_ranks(x: Tensor) -> Any:
    assert dist.group.WORLD is not None
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", dist.group.WORLD.group_name))


split.register_fake(lambda x: x.new_empty(len(x), x.size(1) // RANKS, x.size(2)))
join.register_fake(lambda x: x.new_empty(len(x), x.size(1) * RANKS, x.size(2)))
shared.register_fake(torch.empty_like)
# In tensor parallelism every rank has the whole loss, and so the whole gradient of what it joins.
split.register_autograd(lambda _, gradient: join(gradient))
join.register_autograd(lambda _, gradient: split(gradient))
shared.register_autograd(lambda _, gradient: summed_over_ranks(gradient))


def tensor_parallel_llama() -> nn.Module:
    config = hf.LlamaConfig(
        num_hidden_layers=2, hidden_size=WIDTH, intermediate_size=48, num_attention_heads=4,
        vocab_size=64, use_cache=False,
    )  # fmt: skip
    model = hf.LlamaModel(config)
    by_columns = (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    )
    plan: dict[str, Any] = {name: ColwiseParallel() for name in by_columns}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for block in model.layers:
        parallelize_module(block, init_device_mesh("cpu", (RANKS,)), plan)
    return model


def train(model: nn.Module, run: Any) -> list[Tensor]:
    """Three steps of SGD. Returns the losses, and this rank's parameters."""
    torch.manual_seed(1)
    losses = []
    for _ in range(3):
        ids, targets = torch.randint(64, (BATCH, LENGTH)), torch.randn(BATCH, LENGTH, WIDTH)
        losses.append(nn.functional.mse_loss(run(ids).last_hidden_state, targets))
        gradients = torch.autograd.grad(losses[-1], [*model.parameters()])
        with torch.no_grad():
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter -= 0.1 * gradient
    return [*losses, *(x.to_local() if isinstance(x, DTensor) else x for x in model.parameters())]


def tokens_in_norms_and_residuals(graph: fx.Graph) -> dict[str, set[int]]:
    """By phase. A pass sees the graph as the rules have left it."""
    found: dict[str, set[int]] = {"forward": set(), "backward": set()}
    for node in graph.nodes:
        stack = [*node.meta.get("nn_module_stack", {}).values()]
        is_tokenwise = stack and stack[-1][1].endswith(("LlamaRMSNorm", "LlamaDecoderLayer"))
        if is_tokenwise and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            found[node.meta["phase"]].add(node.meta["val"].size(1))
    return found


def on_rank(rank: int, store: str) -> None:
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    eager = tensor_parallel_llama()
    model, tokens, reports = copy.deepcopy(eager), {}, list[dict[str, Any]]()
    options: Any = {
        "rules": [RULES],
        "expect": {"split": 1, "scatter": 4, "join": 5},
        "passes": [lambda graph: tokens.update(tokens_in_norms_and_residuals(graph))],
        "on_report": reports.append,
    }
    found = train(model, torch.compile(model, backend="graphopt", fullgraph=True, options=options))
    torch.testing.assert_close(found, train(eager, eager))
    assert tokens == {"forward": {LENGTH // 2}, "backward": {LENGTH // 2}}, tokens
    if rank == 0:
        print(f"norms and residuals see {tokens} of {LENGTH} tokens; training agrees with eager")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (Path(folder, "store").as_uri(),), RANKS)  # type: ignore[attr-defined,no-untyped-call]

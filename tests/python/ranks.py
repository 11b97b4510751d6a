"""One of two gloo ranks, which test_distributed.py starts. Each scenario compares with eager."""

import copy
import datetime
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import graphopt
from agreement import assert_agrees, leaf
from releases import RELEASE

RANKS = 2
# Earlier releases of PyTorch call these two all_gather_tensor and reduce_scatter_tensor.
all_gather, reduce_scatter = (
    getattr(collectives, f"{name}_single", None) or getattr(collectives, f"{name}_tensor")
    for name in ("all_gather", "reduce_scatter")
)


def fast(function, reports=None, **options):
    options = {
        "fallback": False,
        "on_report": None if reports is None else reports.append,
    } | options
    return torch.compile(function, backend="graphopt", options=options)


def all_reduce(x):
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", dist.group.WORLD))


class TwoBuckets(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.wide, self.last = nn.Linear(8, 400), nn.Linear(400, 700), nn.Linear(700, 4)

    def forward(self, x):
        return self.last(self.wide(F.gelu(self.first(x))))


def data_parallel(rank, _folder):
    initial = TwoBuckets()
    parallel = nn.parallel.DistributedDataParallel

    def trained(wrap):
        torch.compiler.reset()
        torch.manual_seed(rank + 1)
        model = copy.deepcopy(initial)
        wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            F.mse_loss(wrapped(torch.randn(5, 8)), torch.randn(5, 4)).backward()
            optimizer.step()
        return model.state_dict()

    expected, inside, outside = trained(parallel), [], []
    torch.testing.assert_close(trained(lambda model: parallel(fast(model, inside))), expected)
    torch.testing.assert_close(trained(lambda model: fast(parallel(model), outside)), expected)
    # Dynamo splits the graph where a bucket of gradients ends.
    assert (len(inside), len(outside)) == (2, 2)


def fully_sharded(rank, _folder):
    blocks = [nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(2)]
    mesh, reports = init_device_mesh("cpu", (RANKS,)), []

    def trained(compiles):
        torch.manual_seed(rank + 1)
        model = copy.deepcopy(nn.Sequential(*map(Residual, blocks)))
        for block in model:
            if compiles:
                block.compile(backend="graphopt", options={"on_report": reports.append})
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            F.mse_loss(model(torch.randn(5, 8)), torch.randn(5, 8)).backward()
            optimizer.step()
        return [parameter.full_tensor() for parameter in model.parameters()]

    torch.testing.assert_close(trained(compiles=True), trained(compiles=False))
    assert any(report["routines"].get("matmul") for report in reports)


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


def sharded_mlp(x, up, down):
    return x + all_reduce(F.gelu(x @ up) @ down)


def tensor_parallel(rank, folder):
    x, up, down = leaf(6, 8), torch.randn(8, 16) / 3, torch.randn(16, 8) / 4
    shards = [w.chunk(RANKS, dim)[rank].clone().requires_grad_() for w, dim in ((up, 1), (down, 0))]
    reports = []
    compiled = fast(sharded_mlp, reports)
    torch.testing.assert_close(compiled(x, *shards), x + F.gelu(x @ up) @ down)
    assert_agrees(sharded_mlp, compiled, x, *shards)
    assert reports[0]["custom_ops"]["_c10d_functional.all_reduce"] == 2

    graph, library = folder / f"{rank}.json", folder / f"{rank}.so"
    graphopt.export(sharded_mlp, (x, *shards), graph, dynamic=({0: "batch"},))
    subprocess.run(["graphopt", graph, "-o", library, "--quiet", "--no-fallback"], check=True)
    for batch in (6, 9):
        assert_agrees(sharded_mlp, graphopt.load(library), leaf(batch, 8), *shards)


def distributed_tensors(_rank, _folder):
    whole = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel(use_local_output=False)}
    sharded = parallelize_module(copy.deepcopy(whole), init_device_mesh("cpu", (RANKS,)), plan)
    compiled, x = fast(sharded), leaf(6, 8)
    assert_agrees(whole, lambda x: compiled(x).to_local(), x)
    gradients = [parameter.grad.full_tensor() for parameter in sharded.parameters()]
    torch.testing.assert_close(gradients, [parameter.grad for parameter in whole.parameters()])
    with torch.no_grad():
        torch.testing.assert_close(compiled(x).to_local(), whole(x))


class Replicated(torch.autograd.Function):
    """Every rank uses the tensor, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient)
        return gradient


def in_place(rank, _folder):
    def model(x, w, total):
        y = Replicated.apply(x) @ w
        total.add_(y.detach())
        dist.all_reduce(total)
        return y * total

    torch.manual_seed(rank)
    reports = []
    assert_agrees(model, fast(model, reports), leaf(6, 8), leaf(8, 4), torch.randn(6, 4))
    assert reports[0]["custom_ops"]["_c10d_functional.all_reduce"] == 2


def order(rank, _folder):
    """The ranks' graphs differ, so any collective that is merged, dropped or moved is mispaired."""

    def exchange(x):
        first, twin = all_reduce(x), all_reduce(x if rank == 0 else x + 1)
        dropped = all_reduce(x * 3)
        gathered = all_gather(x, 0, dist.group.WORLD) + 1
        scattered = reduce_scatter(x, "sum", 0, dist.group.WORLD) + 1
        return [twin * 2, first * 2, gathered, scattered, *([dropped + 1] if rank == 0 else [])]

    torch.manual_seed(rank)
    x = torch.randn(1 << 18)  # large enough to be read before it arrives
    torch.testing.assert_close(fast(exchange)(x), exchange(x))
    pending = collectives.all_reduce(x, "sum", dist.group.WORLD)
    # 2.11 traces the wait into the graph, which is then left to PyTorch.
    options = {"fallback": RELEASE < (2, 12)}
    add_one = torch.compile(lambda y: y + 1, backend="graphopt", options=options)
    torch.testing.assert_close(add_one(pending), all_reduce(x) + 1)


def overlap(rank, folder):
    """Rank 1 joins the collective only once rank 0 has run an op that the model has after it."""
    signal = folder / "signal"

    @torch.library.custom_op("ranks::signalling", mutates_args=())
    def signalling(x: torch.Tensor) -> torch.Tensor:
        signal.touch()
        return x.cos()

    signalling.register_fake(torch.empty_like)
    (rules := folder / f"{rank}.rules").write_text(
        "op ranks::signalling(Tensor x) -> Tensor:\n  -> x\n  pure"
    )
    x = torch.randn(1 << 16)
    compiled = fast(lambda x: all_reduce(x.sin()).exp() + signalling(x), rules=[rules])
    expected = (x.sin() * RANKS).exp() + x.cos()
    torch.testing.assert_close(compiled(x), expected)
    dist.barrier()
    signal.unlink(missing_ok=True)
    dist.barrier()
    deadline = time.monotonic() + 60
    while rank == 1 and not signal.exists():
        assert time.monotonic() < deadline, "rank 0 waits for the collective before it goes on"
        time.sleep(0.01)
    torch.testing.assert_close(compiled(x), expected)


def rule(rank, folder):
    calls = []

    @torch.library.custom_op("ranks::reduced_product", mutates_args=())
    def reduced_product(a: torch.Tensor, b: torch.Tensor, group: str) -> torch.Tensor:
        calls.append(group)
        return torch.ops._c10d_functional.all_reduce(a @ b, "sum", group)

    rules = folder / f"{rank}.rules"
    rules.write_text("""
op ranks::reduced_product(Tensor a, Tensor b, str group) -> Tensor:
    a: [m, k], b: [k, n] -> [m, n]

rule fuse(a, b, group: Any):
    match   _c10d_functional::wait_tensor(_c10d_functional::all_reduce(a @ b, "sum", group))
    replace ranks::reduced_product(a, b, group)
""")

    def model(x, up, down):
        return x + collectives.all_reduce(F.gelu(x @ up) @ down, "sum", dist.group.WORLD)

    torch.manual_seed(rank)
    reports = []
    assert_agrees(model, fast(model, reports, rules=[rules]), leaf(6, 8), leaf(8, 4), leaf(4, 8))
    assert len(calls) == 1
    assert reports[0]["custom_ops"]["_c10d_functional.all_reduce"] == 1  # backward's


def main(rank, folder):
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=RANKS,
        timeout=datetime.timedelta(minutes=3),
    )
    scenarios = [data_parallel, fully_sharded, tensor_parallel, distributed_tensors]
    for scenario in (*scenarios, in_place, order, overlap, rule):
        torch.manual_seed(0)
        torch.compiler.reset()
        scenario(rank, folder)
        print(scenario.__name__, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))

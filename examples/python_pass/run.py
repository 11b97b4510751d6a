"""Merges the products of the queries, the keys and the values, in a pass written in Python."""

import collections
from typing import Any

import torch
import transformers as hf
from torch import Tensor, fx

aten = torch.ops.aten


def merge_qkv(graph: fx.Graph) -> int:
    """Makes one product of those in forward that multiply one tensor by several parameters."""
    siblings = collections.defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        rows, columns = node.all_input_nodes
        weight = columns.all_input_nodes[0] if columns.target is aten.t.default else columns
        if node.meta["phase"] == "forward" and weight.meta.get("role") == "parameter":
            source = rows.all_input_nodes[0] if rows.target is aten.view.default else rows
            siblings[source].append((node, rows, weight))
    triples = [products for products in siblings.values() if len(products) == 3]
    for products in triples:
        first, rows, _ = products[0]
        with graph.inserting_before(first):
            weights = graph.call_function(torch.cat, ([weight for *_, weight in products],))
            merged = graph.call_function(torch.nn.functional.linear, (rows, weights))
            start = 0
            for product, *_ in products:
                width = product.meta["val"].size(1)
                product.replace_all_uses_with(
                    graph.call_method("narrow", (merged, 1, start, width))
                )
                start += width
    return len(triples)


def count_products() -> list[int]:
    """The matrix products of a training step, without the pass and with it."""
    config = hf.LlamaConfig(
        num_hidden_layers=2, hidden_size=32, intermediate_size=48, num_attention_heads=4,
        num_key_value_heads=2, vocab_size=64, use_cache=False,
    )  # fmt: skip
    model, ids = hf.LlamaForCausalLM(config), torch.randint(64, (2, 10))

    def step(run: Any) -> tuple[Tensor, ...]:
        loss = run(ids, labels=ids).loss
        return loss, *torch.autograd.grad(loss, [*model.parameters()])

    reports: list[dict[str, Any]] = []
    for passes in ([], [merge_qkv]):
        options: Any = {"passes": passes, "verify": True, "on_report": reports.append}
        found = step(torch.compile(model, backend="graphopt", fullgraph=True, options=options))
        torch.testing.assert_close(found, step(model))
    return [report["routines"]["matmul"] for report in reports]


if __name__ == "__main__":
    before, after = count_products()
    print(f"{before} matrix products become {after}; the loss and the gradients agree with eager")

"""One matrix product in place of several that read the same input, such as a block's queries, keys and values.

It rewrites the graph that the compiler has traced. So model.py and the checkpoints keep their separate layers, and an
edit, an adapter or a hook is already in that graph.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from engine.torch_private import generate_code


def compile_merged(module: fx.GraphModule, inputs: list[Any]) -> Any:
    """A back end for torch.compile."""
    for part in module.modules():  # what activation checkpointing recomputes is a graph of its own
        if isinstance(part, fx.GraphModule):
            for alike in mergeable(part.graph):
                merge(part.graph, alike)
            part.recompile()
    return generate_code(module, inputs)


def changes_things(node: fx.Node) -> bool:
    """Whether it writes in place, or switches autocast or gradients. No product moves past such a node."""
    name = getattr(node.target, "__name__", str(node.target))
    in_place = (
        name.endswith("_") or name in ("setitem", "iadd", "isub", "imul", "itruediv") or node.kwargs.get("inplace")
    )
    return node.op != "placeholder" and bool(in_place or "out" in node.kwargs or not node.users or "autocast" in name)


def mergeable(graph: fx.Graph) -> list[list[fx.Node]]:
    groups: dict[tuple[Any, ...], list[fx.Node]] = defaultdict(list)
    stretch = 0
    for node in graph.nodes:
        stretch += changes_things(node)
        if node.target is F.linear and len(node.args) == 3 and not node.kwargs:
            x, weight, bias = node.args
            if all(stored is None or stored.op == "placeholder" for stored in (weight, bias)):
                value = weight.meta["example_value"]
                groups[stretch, x, bias is None, value.dtype, value.requires_grad].append(node)
    return [nodes for nodes in groups.values() if len(nodes) > 1]


def merge(graph: fx.Graph, nodes: list[Any]) -> None:
    x, _, bias = nodes[0].args
    with graph.inserting_before(nodes[0]):
        weights = graph.call_function(torch.cat, ([node.args[1] for node in nodes],))
        biases = None if bias is None else graph.call_function(torch.cat, ([node.args[2] for node in nodes],))
        product = graph.call_function(F.linear, (x, weights, biases))
        sizes = [len(node.args[1].meta["example_value"]) for node in nodes]
        parts = graph.call_function(torch.split_with_sizes_copy, (product, sizes, -1))
        for index, node in enumerate(nodes):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (parts, index)))
    for node in nodes:
        graph.erase_node(node)

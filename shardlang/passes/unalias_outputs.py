"""The pass that keeps a result from sharing memory with an input, where on one device it would not."""

from __future__ import annotations

import attrs
import torch

from shardlang.graph.nodes import Graph, Node, Op
from shardlang.passes.rewriting import op_on
from shardlang.planning.alias_analysis import aten, escaping


def unalias_outputs(graph: Graph) -> Graph:
    """Copies a result that one device copies. On a shard of one row, `x.T.contiguous()` would be `x`'s own memory."""
    leaving, nodes = escaping(graph), list[Node]()
    for node in graph.nodes:
        if isinstance(node, Op) and node.copies and node.outputs[0] in leaving:
            order = dict(node.kwargs).get("memory_format", torch.contiguous_format)
            copy = op_on(node.inputs[0], node.source, aten.clone.default, memory_format=order)
            nodes.append(attrs.evolve(copy, region=node.region))
            node = attrs.evolve(node, inputs=copy.outputs)
        nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes))

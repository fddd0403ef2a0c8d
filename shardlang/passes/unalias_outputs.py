"""The pass that keeps a result from sharing memory with an input, where on one device it would not."""

from __future__ import annotations

import attrs
import torch

from shardlang.graph.nodes import Graph, Node, Op
from shardlang.passes.rewriting import op_on
from shardlang.planning.alias_analysis import aten, escaping


def unalias_outputs(graph: Graph) -> Graph:
    """Clones where one device would return a copy, but a shard might return a view of an input.

    For example, on a shard with one row, `x.T.contiguous()` shares the memory of `x`.
    """
    escapes, nodes = escaping(graph), list[Node]()
    for node in graph.nodes:
        if isinstance(node, Op) and node.copies and node.outputs[0] in escapes:
            order = dict(node.kwargs).get("memory_format", torch.contiguous_format)
            copy = op_on(node.inputs[0], node.source, aten.clone.default, memory_format=order)
            nodes.append(attrs.evolve(copy, region=node.region))
            node = attrs.evolve(node, inputs=copy.outputs)
        nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes))

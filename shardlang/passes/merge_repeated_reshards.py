"""Common subexpression elimination for reshards: a value is resharded to each layout once."""

from __future__ import annotations

from typing import Any

import attrs

from shardlang.graph.nodes import Graph, Reshard, Value
from shardlang.passes.rewriting import reading
from shardlang.planning.alias_analysis import escaping


def merge_repeated_reshards(graph: Graph) -> Graph:
    """Runs each reshard of a value once."""
    leaving, instead, nodes = escaping(graph), dict[Value, Value](), []
    done: dict[Any, Value] = {}
    for node in graph.nodes:
        node = reading(node, instead)
        if isinstance(node, Reshard):
            result = node.outputs[0]
            # Using one checkpoint's result elsewhere would keep it in memory.
            key = (node.inputs[0], node.transfer, result.shape, result.requires_grad, node.region)
            if done.setdefault(key, result) is not result and result not in leaving:
                instead[result] = done[key]
                continue
        nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes))

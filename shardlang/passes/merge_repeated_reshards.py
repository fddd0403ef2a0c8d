"""Common subexpression elimination for reshards: a value is resharded to each layout once."""

from __future__ import annotations

from typing import Any

import attrs

from shardlang.graph.nodes import Graph, Reshard, Value
from shardlang.language.sizes import structure
from shardlang.passes.rewriting import reading
from shardlang.planning.alias_analysis import escaping


def merge_repeated_reshards(graph: Graph) -> Graph:
    """Replaces a repeated reshard of a value with the result of the first."""
    escapes, replacements, nodes = escaping(graph), dict[Value, Value](), []
    done: dict[Any, Value] = {}
    for node in graph.nodes:
        node = reading(node, replacements)
        if isinstance(node, Reshard):
            result = node.outputs[0]
            # The key includes the checkpoint, because sharing a result across checkpoints would keep it in memory.
            key = (node.inputs[0], node.transfer, structure(result.shape), result.requires_grad, node.region)
            if done.setdefault(key, result) is not result and result not in escapes:
                replacements[result] = done[key]
                continue
        nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes))

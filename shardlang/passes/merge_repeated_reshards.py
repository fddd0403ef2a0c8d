"""Common subexpression elimination for reshards: a value is resharded to each layout once."""

from __future__ import annotations

from typing import Any

import attrs

from shardlang.graph.nodes import Graph, Op, Reshard, Value
from shardlang.passes.cast_before_gathers import narrows_to
from shardlang.passes.rewriting import reading
from shardlang.planning.alias_analysis import escaping, writable


def merge_repeated_reshards(graph: Graph) -> Graph:
    """Replaces a repeated reshard of a value with the result of the first."""
    graph = _merge_casts(graph)
    escapes, replacements, nodes = escaping(graph), dict[Value, Value](), []
    done: dict[Any, Value] = {}
    for node in graph.nodes:
        node = reading(node, replacements)
        if isinstance(node, Reshard):
            result = node.outputs[0]
            # The key includes the checkpoint, because sharing a result across checkpoints would keep it in memory.
            key = (node.inputs[0], node.transfer, result.shape, result.requires_grad, node.region)
            if done.setdefault(key, result) is not result and result not in escapes:
                replacements[result] = done[key]
                continue
        nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes))


def _merge_casts(graph: Graph) -> Graph:
    """Autocast casts an activation again for each layer that reads it, and each cast would get its own collective."""
    resharded = {v for node in graph.nodes if isinstance(node, Reshard) for v in (*node.inputs, *node.outputs)}
    casts = [
        node
        for node in graph.nodes
        if isinstance(node, Op) and node.inputs and narrows_to(node, node.inputs[0])
        if not resharded.isdisjoint((*node.inputs, *node.outputs)) and dict(node.kwargs).get("memory_format") is None
    ]
    if len(casts) < 2:
        return graph
    written, replacements = writable(graph), dict[Value, Value]()
    done: dict[Any, Value] = {}
    for cast in casts:
        result = cast.outputs[0]
        if result not in written:
            if (first := done.setdefault((cast.inputs[0], result.dtype, cast.region), result)) is not result:
                replacements[result] = first
    nodes = [reading(node, replacements) for node in graph.nodes if replacements.keys().isdisjoint(node.outputs)]
    return attrs.evolve(graph, nodes=tuple(nodes))

"""Dead code elimination: removes the nodes that no output depends on."""

from __future__ import annotations

import attrs

from shardlang.graph.nodes import Effect, Graph, Node, Op


def eliminate_dead_code(graph: Graph) -> Graph:
    """Removes what no output depends on."""
    needed = set(graph.outputs)
    kept: list[Node] = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or _has_effect(node):
            needed.update(node.inputs)
            kept.append(node)
    return attrs.evolve(graph, nodes=tuple(reversed(kept)))


def _has_effect(node: Node) -> bool:
    # Under rng="whole", an unused random op must still advance the generator, as it does on one device.
    return isinstance(node, Op) and (node.random == "whole" or isinstance(node.target, Effect))

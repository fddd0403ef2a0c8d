"""The passes that every traced graph goes through."""

from __future__ import annotations

import attrs

from shardlang.graph.nodes import Graph, Node


def drop_dead(graph: Graph) -> Graph:
    """Removes what no output depends on."""
    needed = set(graph.outputs)
    kept: list[Node] = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return attrs.evolve(graph, nodes=tuple(reversed(kept)))


def optimise(graph: Graph) -> Graph:
    return drop_dead(graph)

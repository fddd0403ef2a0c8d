"""The pass that keeps what stages send each other out of activation checkpoints."""

from __future__ import annotations

import attrs

from shardlang.graph.nodes import Graph, Node, Reshard
from shardlang.planning.ordering import axes_used
from shardlang.planning.stages import stage_axes


def end_checkpoints_at_stages(graph: Graph) -> Graph:
    """Cuts each checkpoint in two at such a step. Each stage then recomputes its own part, and waits for no other."""
    axes = stage_axes(graph)
    if not axes or not any(node.region for node in graph.nodes):
        return graph
    nodes, number, before = list[Node](), 0, 0
    for node in graph.nodes:
        between = isinstance(node, Reshard) and node.transfer.source.stages and node.transfer.changes_stage
        region = 0 if between or axes & axes_used(node) else node.region
        number, before = number + (region != before), region
        nodes.append(attrs.evolve(node, region=region and number, keep=node.keep and bool(region)))
    return attrs.evolve(graph, nodes=tuple(nodes))

"""The pass that moves the reshards of weights out of activation checkpoints."""

from __future__ import annotations

import attrs

from shardlang.graph.flow import gradient_sources, ragged_axes
from shardlang.graph.nodes import Graph, Reshard
from shardlang.graph.regions import Entry, Region, with_entries, with_regions
from shardlang.planning.ordering import stored_values


def lift_out_of_checkpoints(graph: Graph) -> Graph:
    """Moves the reshards of weights in front of their checkpoint, where they can be bucketed and prefetched."""
    # Outside a checkpoint, a gathered weight would stay in memory until backward. So move an all-gather only if the
    # regather pass will free its result.
    actions = ("none", "all_gather") if graph.tuning.regather_weights and not ragged_axes(graph) else ("none",)
    if not any(node.region for node in graph.nodes):
        return graph
    stored, sources = stored_values(graph), gradient_sources(graph)
    entries: list[Entry] = []
    for entry in with_regions(graph):
        if isinstance(entry, Region):
            outside, inside, bits = set(entry.inputs), [], 0
            for value in entry.outputs:
                bits |= sources[value]
            for node in entry.nodes:
                result = node.outputs[0]
                movable = isinstance(node, Reshard) and node.transfer.action in actions and result in stored
                if movable and node.inputs[0] in outside and sources[result] == bits * result.requires_grad:
                    outside.add(result)
                    entries.append(attrs.evolve(node, region=0))
                else:
                    inside.append(node)
            entries += inside
        else:
            entries.append(entry)
    return with_entries(graph, entries)

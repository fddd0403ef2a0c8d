"""The pass that moves the reshards of weights out of activation checkpoints."""

from __future__ import annotations

import collections

import attrs

from shardlang.graph.flow import gradient_sources, ragged_axes
from shardlang.graph.nodes import Graph, Reshard
from shardlang.graph.regions import Entry, Region, is_kept, with_entries, with_regions
from shardlang.planning.bucket_sizes import into_buckets, weight_places
from shardlang.planning.ordering import stored_values


def lift_out_of_checkpoints(graph: Graph) -> Graph:
    """Moves the reshards of weights in front of their checkpoint, where they can be bucketed and prefetched."""
    if not any(node.region for node in graph.nodes):
        return graph
    stored, sources = stored_values(graph), gradient_sources(graph)
    freed = _freed_outside(graph)
    entries: list[Entry] = []
    for entry in with_regions(graph):
        if isinstance(entry, Region):
            actions = ("none", "all_gather") if entry.nodes[0].region in freed else ("none",)
            outside, inside, bits = set(entry.inputs), [], 0
            for value in entry.outputs:
                bits |= sources[value]
            for node in entry.nodes:
                result = node.outputs[0]
                movable = isinstance(node, Reshard) and node.transfer.action in actions and result in stored
                if (
                    movable
                    and not is_kept(node)
                    and node.inputs[0] in outside
                    and sources[result] == bits * result.requires_grad
                ):
                    outside.add(result)
                    entries.append(attrs.evolve(node, region=0))
                else:
                    inside.append(node)
            entries += inside
        else:
            entries.append(entry)
    return with_entries(graph, entries)


def _freed_outside(graph: Graph) -> set[int]:
    """The checkpoints whose gathered weights the regather pass would free, if they were gathered in front.

    Any others would stay in memory until backward.
    """
    if not graph.tuning.regather_weights:
        return set()
    if not ragged_axes(graph):
        return {node.region for node in graph.nodes}
    # With ragged pieces, a bucket is freed only for the ops that read it before the next but one is gathered.
    places, gathers = weight_places(graph), collections.defaultdict(list)
    for node in graph.nodes:
        if isinstance(node, Reshard) and node.transfer.action == "all_gather" and node.inputs[0] in places:
            gathers[node.region].append((places[node.inputs[0]][0], node.transfer.buffer_bytes))
    total = sum(size for own in gathers.values() for _, size in own)
    return {
        region
        for region, own in gathers.items()
        if len({group for group, _ in own}) == 1
        and len(into_buckets([[size for _, size in own]], int, graph.tuning.bucket_mb, total)) == 1
    }

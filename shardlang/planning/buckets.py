"""Passes that bring each weight's reshard to its first use, and let small ones share a collective."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import attrs

from shardlang.graph.flow import gradient_sources, ragged_axes
from shardlang.graph.nodes import Bucket, Graph, Node, Reshard, Value
from shardlang.graph.regions import Entry, Region, with_entries, with_regions
from shardlang.planning.conduct import escaping
from shardlang.planning.ordering import Arrangement, arranged, axes_used, communicates, ready_nodes, stored_values

_GATHER_SHARE = 8
_SMALL_GATHER = 2**17
"""A bucket of gathers holds at most an eighth of them, or this many bytes: a rank should never hold most of a model."""


def lift_out_of_checkpoints(graph: Graph) -> Graph:
    """Moves the reshards of weights in front of their checkpoint, where they can be bucketed and prefetched."""
    # Outside a checkpoint a gathered weight is kept, unless it is released and gathered again.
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


class _InTracedOrder(Arrangement):
    """Keeps some entries in their order."""

    def __init__(self, entries: Sequence[Entry], pinned: Sequence[Entry]) -> None:
        super().__init__(entries)
        self.previous = {later: earlier for earlier, later in itertools.pairwise(pinned)}

    def before(self, entry: Entry) -> list[Entry]:
        previous = self.previous.get(entry)
        return ([] if previous is None or previous in self.placed else [previous]) + super().before(entry)


def sink_weights(graph: Graph) -> Graph:
    """Reshards each weight just before its first use, however early a signature asked for it."""
    stored, ragged, entries = stored_values(graph), ragged_axes(graph), with_regions(graph)
    lazy = dict.fromkeys(e for e in entries if isinstance(e, Node) and stored.issuperset(e.outputs))
    pinned = [e for e in entries if ragged and (axes_used(e) if e in lazy else axes_used(e) & ragged)]
    arrangement = _InTracedOrder(entries, pinned)
    for entry in (*(entry for entry in entries if entry not in lazy), *lazy):
        arrangement.place(entry)
    return with_entries(graph, arrangement.placed)


def fill_buckets(graph: Graph) -> Graph:
    """Joins the reshards of weights that are alike, in order, up to `bucket_mb` at a time.

    A bucket stands where its first part did. So in backward it is reduced as soon as its last gradient exists.
    """
    buckets = {part: bucket for parts in _alike(graph) for bucket in _filled(graph, parts) for part in bucket.parts}
    if not buckets:
        return graph
    nodes = dict.fromkeys(buckets.get(node, node) if isinstance(node, Reshard) else node for node in graph.nodes)
    # The inputs of a bucket's later parts may have yet to be made. They are all outside any checkpoint, or in its own.
    entries = [
        attrs.evolve(entry, nodes=tuple(arranged(entry.nodes))) if isinstance(entry, Region) else entry  # type: ignore[arg-type]
        for entry in with_regions(attrs.evolve(graph, nodes=tuple(nodes)))
    ]
    return with_entries(graph, arranged(entries))


def _alike(graph: Graph) -> list[list[Reshard]]:
    ready, sources, leaving = ready_nodes(graph), gradient_sources(graph), escaping(graph)
    depths: dict[Value, int] = {}
    groups: dict[Any, list[Reshard]] = collections.defaultdict(list)
    for node in graph.nodes:
        if node not in ready:
            continue
        depth, result = depths.get(node.inputs[0], 0), node.outputs[0]
        sends = isinstance(node, Reshard) and communicates(node)
        depths.update(dict.fromkeys(node.outputs, depth + sends))
        if isinstance(node, Reshard) and sends and (node.transfer.communicates or result not in leaving):
            # Parts get their gradients from the same outputs, so a backward from only some reaches all or none.
            phases = (node.transfer, node.transfer.dual)[: 1 + result.requires_grad]
            calls = tuple((t.action, t.group, t.wire_dtype, t.combine) for t in phases)
            groups[calls, result.device, sources[result], node.region, depth].append(node)
    return list(groups.values())


def _filled(graph: Graph, parts: Sequence[Reshard]) -> list[Bucket]:
    sizes = [(p.transfer if p.transfer.communicates else p.transfer.dual).buffer_bytes for p in parts]
    limit = graph.tuning.bucket_mb * 2**20
    if parts[0].transfer.action == "all_gather":
        limit = min(limit, max(sum(sizes) / _GATHER_SHARE, _SMALL_GATHER))
    runs: list[list[Reshard]] = []
    room = -1.0
    for part, size in zip(parts, sizes):
        if size > room or not limit:
            runs.append([])
            room = limit
        runs[-1].append(part)
        room -= size
    return [
        Bucket(
            inputs=tuple(part.inputs[0] for part in run),
            outputs=tuple(part.outputs[0] for part in run),
            source=run[0].source,
            region=run[0].region,
            parts=tuple(run),
        )
        for run in runs
        if len(run) > 1
    ]

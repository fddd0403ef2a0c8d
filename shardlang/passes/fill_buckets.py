"""The pass that lets the reshards of small weights share one collective, as the gradient buckets of DDP do."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import attrs

from shardlang.graph.flow import gradient_sources
from shardlang.graph.nodes import Bucket, Graph, Reshard, Value
from shardlang.graph.regions import Region, with_entries, with_regions
from shardlang.planning.alias_analysis import escaping
from shardlang.planning.ordering import arranged, communicates, ready_nodes

_GATHER_SHARE = 8
_SMALL_GATHER = 2**17
"""A bucket of gathers holds at most an eighth of them, or this many bytes: a rank should never hold most of a model."""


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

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
"""A bucket of all-gathers is capped at an eighth of their total size, or at this many bytes if that is more.

Without the cap, one bucket could gather most of a fully sharded model at once.
"""


def fill_buckets(graph: Graph) -> Graph:
    """Groups compatible reshards of weights into buckets of up to `bucket_mb`, in program order.

    A bucket takes the position of its first part, so in backward it is reduced as soon as its last gradient exists.
    """
    buckets = {
        part: bucket
        for parts in _compatible_groups(graph)
        for bucket in _into_buckets(graph, parts)
        for part in bucket.parts
    }
    if not buckets:
        return graph
    nodes = dict.fromkeys(buckets.get(node, node) if isinstance(node, Reshard) else node for node in graph.nodes)
    # The inputs of a bucket's later parts may be computed after the bucket's position, so move their producers up. Each
    # producer is either outside all checkpoints, or in the bucket's own.
    entries = [
        attrs.evolve(entry, nodes=tuple(arranged(entry.nodes))) if isinstance(entry, Region) else entry  # type: ignore[arg-type]
        for entry in with_regions(attrs.evolve(graph, nodes=tuple(nodes)))
    ]
    return with_entries(graph, arranged(entries))


def _compatible_groups(graph: Graph) -> list[list[Reshard]]:
    """Groups of weight reshards that could share a collective, in both forward and backward."""
    ready, sources, escapes = ready_nodes(graph), gradient_sources(graph), escaping(graph)
    depths: dict[Value, int] = {}
    groups: dict[Any, list[Reshard]] = collections.defaultdict(list)
    for node in graph.nodes:
        if node not in ready:
            continue
        depth, result = depths.get(node.inputs[0], 0), node.outputs[0]
        sends = isinstance(node, Reshard) and communicates(node)
        depths.update(dict.fromkeys(node.outputs, depth + sends))
        if isinstance(node, Reshard) and sends and (node.transfer.communicates or result not in escapes):
            # All parts must get their gradients from the same outputs, so that a backward from only some outputs
            # reaches either all parts of a bucket or none.
            phases = (node.transfer, node.transfer.dual)[: 1 + result.requires_grad]
            calls = tuple((t.action, t.group, t.wire_dtype, t.combine) for t in phases)
            groups[calls, result.device, sources[result], node.region, depth].append(node)
    return list(groups.values())


def _into_buckets(graph: Graph, parts: Sequence[Reshard]) -> list[Bucket]:
    """Cuts a group into consecutive buckets within the size limit. A reshard that ends up alone gets no bucket."""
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

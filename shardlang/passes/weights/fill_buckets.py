"""The pass that lets the reshards of several weights share one collective, as DDP's buckets and FSDP's groups do."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import attrs

from shardlang.graph.flow import gradient_sources
from shardlang.graph.nodes import Bucket, Graph, Reshard, Value
from shardlang.graph.regions import Region, with_entries, with_regions
from shardlang.planning.alias_analysis import escaping
from shardlang.planning.bucket_sizes import Place, into_buckets, weight_places
from shardlang.planning.ordering import arranged, communicates, ready_nodes


def fill_buckets(graph: Graph) -> Graph:
    """Groups compatible reshards of weights into buckets: one for each layer, or for several small ones.

    A bucket takes the position of its earliest part, so in backward it is reduced as soon as its last gradient exists.
    """
    groups = _compatible_groups(graph)
    gathered = sum(_size(part) for parts in groups for part in parts if part.transfer.action == "all_gather")
    buckets = {
        part: bucket for parts in groups for bucket in _into_buckets(graph, parts, gathered) for part in bucket.parts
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


def _compatible_groups(graph: Graph) -> list[dict[Reshard, Place]]:
    """Groups of weight reshards that could share a collective, in both forward and backward."""
    ready, sources, escapes = ready_nodes(graph), gradient_sources(graph), escaping(graph)
    depths: dict[Value, int] = {}
    places = weight_places(graph)
    groups: dict[Any, dict[Reshard, Place]] = collections.defaultdict(dict)
    for node in graph.nodes:
        if node not in ready or (place := places.get(node.inputs[0])) is None:
            continue
        depth, result = depths.get(node.inputs[0], 0), node.outputs[0]
        sends = isinstance(node, Reshard) and communicates(node)
        depths.update(dict.fromkeys(node.outputs, depth + sends))
        if isinstance(node, Reshard) and sends and (node.transfer.communicates or result not in escapes):
            # All parts must get their gradients from the same outputs, so that a backward from only some outputs
            # reaches either all parts of a bucket or none.
            phases = (node.transfer, node.transfer.dual)[: 1 + result.requires_grad]
            calls = tuple((t.action, t.group, t.wire_dtype, t.combine, *t.source.stages.items()) for t in phases)
            groups[calls, (*result.layout.stages.items(),), result.device, sources[result], node.region, depth][
                node
            ] = place
    return list(groups.values())


def _size(part: Reshard) -> int:
    return (part.transfer if part.transfer.communicates else part.transfer.dual).buffer_bytes


def _into_buckets(graph: Graph, parts: Mapping[Reshard, Place], gathered: int) -> list[Bucket]:
    """Cuts a group into buckets, in the order in which its layers are used. A reshard that ends up alone gets none."""
    layers: dict[tuple[int, int], list[Reshard]] = collections.defaultdict(list)
    uses = collections.Counter[Place]()
    for part, place in parts.items():
        # A layer that is resharded again, as in another checkpoint, counts as another layer.
        layers[place[0], uses[place]].append(part)
        uses[place] += 1
    gathers = next(iter(parts)).transfer.action == "all_gather"
    runs = into_buckets(layers.values(), _size, graph.tuning.bucket_mb, gathered if gathers else None)
    as_stored = {part: (number, parts[part][1]) for number, layer in enumerate(layers.values()) for part in layer}
    for run in runs:
        run.sort(key=as_stored.__getitem__)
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

"""Which link of a cluster a collective uses, and for how long."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence

from shardlang.errors import refuse
from shardlang.language.mesh_shape import MeshShape
from shardlang.simulation.cluster import Cluster

NODE, NETWORK = "node link", "network"


def collective_seconds(
    cluster: Cluster, mesh: MeshShape, kind: str, axes: Sequence[str], size: float
) -> tuple[str, float]:
    """The slowest link that a collective crosses, and its seconds. `size` is the bytes that a rank sends on a ring."""
    ranks = mesh.size(*axes)
    nodes, together = _spread(mesh, tuple(axes), cluster.gpus_per_node)
    direct = kind in ("all_to_all", "ppermute", "send")
    if kind in ("ppermute", "send"):
        within, between = (size, 0.0) if nodes == 1 else (0.0, size)
    elif kind == "all_to_all":
        within = size * (together - 1) / (ranks - 1)
        between = size - within
    else:
        # NCCL runs several rings, so that each of the group's ranks on a node sends a share through its own card.
        within, between = size * (ranks > nodes), size / together * (nodes > 1)
    moving = max(_moving(cluster, "node_bandwidth", within), _moving(cluster, "network_bandwidth", between))
    if direct:
        hops = cluster.node_latency if nodes == 1 else cluster.network_latency
    elif kind == "all_reduce":
        # Up and down a tree of nodes.
        hops = 2 * ((ranks / nodes - 1) * cluster.node_latency + math.log2(nodes) * cluster.network_latency)
    else:
        hops = (ranks - nodes) * cluster.node_latency + (nodes - 1) * cluster.network_latency
    return NODE if nodes == 1 else NETWORK, cluster.latency + hops + moving


def send_seconds(cluster: Cluster, mesh: MeshShape, axis: str, size: float) -> float:
    """The time to send `size` bytes to another rank along `axis`, on the slowest link that the axis crosses."""
    return collective_seconds(cluster, mesh, "ppermute", (axis,), size)[1] if mesh.size(axis) > 1 else 0.0


def _moving(cluster: Cluster, link: str, size: float) -> float:
    if not size:
        return 0.0
    if (bandwidth := getattr(cluster, link)) is None:
        raise refuse(
            f"This plan communicates {'within a node' if link == 'node_bandwidth' else 'between nodes'}, "
            f"but the cluster has no {link}.",
            f"Give it in bytes a second, as in cluster.replace({link}=50e9).",
        )
    return size / (bandwidth * cluster.link_efficiency)


@functools.lru_cache(maxsize=1024)
def _spread(mesh: MeshShape, axes: tuple[str, ...], gpus_per_node: int) -> tuple[int, int]:
    """The most nodes that a group along `axes` lies on, and the fewest ranks that a group has on one of its nodes."""
    offsets, firsts = [0], {0}
    for index, (axis, size) in enumerate(zip(mesh.axes, mesh.sizes)):
        steps = [position * math.prod(mesh.sizes[index + 1 :]) for position in range(size)]
        if axis in axes:
            offsets = [offset + step for offset in offsets for step in steps]
        else:
            firsts = {(first + step) % gpus_per_node for first in firsts for step in steps}
    groups = [collections.Counter((first + offset) // gpus_per_node for offset in offsets) for first in firsts]
    return max(map(len, groups)), min(min(group.values()) for group in groups)

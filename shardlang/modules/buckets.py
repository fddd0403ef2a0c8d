"""Groups a module's fully sharded parameters into buckets, and stores the shards of each bucket together."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from shardlang.communication.flat_storage import FlatStorage
from shardlang.graph.nodes import Value
from shardlang.language.layout import Layout
from shardlang.language.types import Type
from shardlang.planning.bucket_sizes import gather_limit, into_buckets, layers_of
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.weight import Weight
from shardlang.tracing.builder import Trace
from shardlang.tracing.lifting import lift


@attrs.frozen(eq=False)
class Member:
    """What the choice of buckets needs to know about a weight."""

    name: str
    dtype: torch.dtype
    ndim: int
    requires_grad: bool
    axes: tuple[str, ...]
    """The axes over which `forward` all-gathers it."""
    numel: int
    """The elements of its largest shard."""
    gathered_bytes: int

    @staticmethod
    def of(name: str, tensor: torch.Tensor | Value, layout: Layout, uses: Sequence[Type]) -> Member:
        mesh, numel = layout.mesh, math.prod(layout.largest_shape(tensor.shape))
        whole = {mesh.find(axis) for use in uses for axis, placement in use.entries if placement.kind == "R"}
        axes = mesh.real([axis for axis in layout.axes("S") if axis in whole])
        size = numel * mesh.size(*axes) * tensor.dtype.itemsize
        return Member(name, tensor.dtype, len(tensor.shape), tensor.requires_grad, axes, numel, size)


def buckets_of(members: Iterable[Member], bucket_mb: float | None) -> list[list[Member]]:
    """The members that are all-gathered, in buckets. Each bucket is in the order in which it is stored and sent."""
    gathered = [member for member in members if member.axes]
    total, sizes = sum(member.gathered_bytes for member in gathered), collections.Counter[str]()
    for member in gathered:
        sizes.update(dict.fromkeys(layers_of(member.name), member.gathered_bytes))
    kinds: dict[Any, dict[str, list[Member]]] = collections.defaultdict(dict)
    for member in gathered:
        # A large element of a list, such as a stage of a ResNet, is taken apart into the lists that it holds.
        names = layers_of(member.name) or [member.name]
        layer = next((name for name in names if sizes[name] <= gather_limit(total)), names[-1])
        kinds[member.axes, member.dtype].setdefault(layer, []).append(member)
    # Where a layer is cut, its norms go with the first part, since they may be registered last and used first.
    for weights in (weights for layers in kinds.values() for weights in layers.values()):
        weights.sort(key=lambda member: member.ndim > 1)
    # Frozen weights are gathered apart from the others, and backward leaves out the biases of matrices. Each such part
    # of a bucket must be consecutive too.
    biases = {member.name.removesuffix("weight") + "bias" for member in gathered if member.ndim > 1}
    return [
        sorted(bucket, key=lambda member: (member.requires_grad, member.name in biases))
        for layers in kinds.values()
        for bucket in into_buckets(layers.values(), lambda member: member.gathered_bytes, bucket_mb, total)
    ]


def grouped_weights(trace: Trace, weights: Sequence[Weight], bucket_mb: float | None) -> list[list[Value]]:
    """The graph's input for each weight: those that are all-gathered by bucket, and each of the others alone."""
    inputs = {}
    for weight in weights:
        value = lift(trace, weight.value).value
        inputs[Member.of(weight.names[0], value, value.layout, weight.uses)] = value
    groups = [[inputs.pop(member) for member in bucket] for bucket in buckets_of(list(inputs), bucket_mb)]
    return groups + [[value] for value in inputs.values()]


class BucketStorage:
    """Moves new parameters, one at a time, into one allocation for each bucket and local rank."""

    def __init__(self, buckets: Iterable[Sequence[Member]]) -> None:
        self._places: dict[str, tuple[list[int], int, list[FlatStorage]]] = {}
        for bucket in buckets:
            sizes, storages = [member.numel for member in bucket], list[FlatStorage]()
            if len(bucket) > 1:
                self._places |= {member.name: (sizes, index, storages) for index, member in enumerate(bucket)}

    def move_in(self, name: str, value: Sharded) -> None:
        # Meta and fake tensors have no memory.
        if name not in self._places or value.shards[0].untyped_storage().device.type == "meta":
            return
        sizes, index, storages = self._places.pop(name)
        if not storages:
            storages += [FlatStorage(sizes, shard.dtype, shard.device) for shard in value.shards]
        for storage, shard in zip(storages, value.shards):
            storage.move_in(index, shard)

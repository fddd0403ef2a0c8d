"""Groups a module's fully sharded parameters into buckets, and stores the shards of each bucket together."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from shardlang.communication.flat_storage import FlatStorage
from shardlang.graph.nodes import Value
from shardlang.language.layout import Layout, Shape
from shardlang.language.types import Type
from shardlang.modules.weights import Allocator
from shardlang.planning.bucket_sizes import gather_limit, into_buckets, layers_of
from shardlang.runtime.mesh import Mesh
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
    layout: Layout

    @staticmethod
    def of(name: str, tensor: torch.Tensor | Value, layout: Layout, uses: Sequence[Type]) -> Member:
        mesh, numel = layout.mesh, math.prod(layout.largest_shape(tensor.shape))
        whole = {mesh.find(axis) for use in uses for axis, placement in use.entries if placement.kind == "R"}
        axes = mesh.real([axis for axis in layout.axes("S") if axis in whole])
        size = numel * mesh.size(*axes) * tensor.dtype.itemsize
        return Member(name, tensor.dtype, len(tensor.shape), tensor.requires_grad, axes, numel, size, layout)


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
        kinds[member.axes, member.dtype, tuple(member.layout.stages.items())].setdefault(layer, []).append(member)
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


def _has_memory(mesh: Mesh) -> bool:
    """False for an abstract mesh, and where new tensors are meta or fake ones."""
    is_real = mesh.backend.kind != "abstract"
    return is_real and torch.empty(0, device=mesh.device).untyped_storage().device.type != "meta"


class BucketStorage:
    """One allocation for each bucket and local rank, which is made when the bucket's first parameter needs it."""

    def __init__(self, buckets: Iterable[Sequence[Member]], mesh: Mesh) -> None:
        self._device, self._ranks = mesh.device, mesh.backend.coords
        self._places: dict[str, tuple[Sequence[Member], int, list[FlatStorage]]] = {}
        for bucket in buckets:
            if len(bucket) > 1 and _has_memory(mesh):
                storages: list[FlatStorage] = []
                self._places |= {member.name: (bucket, index, storages) for index, member in enumerate(bucket)}

    def allocator(self, name: str) -> Allocator | None:
        """What makes a parameter's shards, or None if it shares no bucket."""
        return functools.partial(self._shards, *self._places[name]) if name in self._places else None

    def _shards(
        self, bucket: Sequence[Member], index: int, storages: list[FlatStorage], shapes: Sequence[Shape], fill: float
    ) -> list[torch.Tensor]:
        if not storages:
            sizes = ([m.numel * m.layout.is_held_at(coords) for m in bucket] for coords in self._ranks)
            storages += [FlatStorage(own, bucket[0].dtype, self._device) for own in sizes]
        return [storage.tensor(index, shape, fill) for storage, shape in zip(storages, shapes)]

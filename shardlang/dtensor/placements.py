"""Translates between layouts and DTensor's placements."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from shardlang import compat
from shardlang.errors import refuse
from shardlang.language.chunks import Split, Splits, ceil_div, held_ranges, local_sizes
from shardlang.language.layout import Layout, Shape
from shardlang.language.mesh_shape import MeshShape
from shardlang.language.placement import ONE_BLOCK

Placements = tuple[Any, ...]


def placements_of(layout: Layout, axes: Sequence[str]) -> Placements:
    """DTensor's placements for a layout without `V` or `blocks`. `axes` are those of the `DeviceMesh`, in order."""

    def placement(axis: str) -> Any:
        if layout.kind(axis) != "S":
            return Partial() if layout.kind(axis) == "P" else Replicate()
        dim, split = layout.split(axis)
        factor = _split_factor(layout.splits[dim], split, axes)
        return Shard(dim) if factor == 1 else compat.StridedShard(dim, split_factor=factor)

    return tuple(map(placement, axes))


def _split_factor(splits: Splits, split: Split, axes: Sequence[str]) -> int:
    """The `_StridedShard` split factor: the product of the splits that are outside `split`, but later in mesh order."""
    later = axes[axes.index(split.axis) :]
    return math.prod(outer.ways for outer in splits[: splits.index(split)] if outer.axis in later)


def _chunk(indices: torch.Tensor, ways: int, position: int) -> torch.Tensor:
    size = ceil_div(len(indices), ways)
    return indices[position * size : (position + 1) * size]


@functools.lru_cache(maxsize=4096)
def _strides_express(n: int, splits: Splits, axes: tuple[str, ...]) -> bool:
    """Whether DTensor's strided shards give every rank the indices that these splits do. Uneven ones may not."""
    ordered = sorted(splits, key=lambda split: axes.index(split.axis))
    factors = [_split_factor(splits, split, axes) for split in ordered]
    if set(factors) <= {1} or n % math.prod(split.ways for split in splits) == 0:
        return True

    def dealt(indices: torch.Tensor, coords: dict[str, int]) -> Iterator[tuple[torch.Tensor, dict[str, int]]]:
        if len(coords) == len(ordered):
            yield indices, coords
            return
        split, factor = ordered[len(coords)], factors[len(coords)]
        for position in range(split.ways):
            parts = [_chunk(_chunk(indices, factor, i), split.ways, position) for i in range(factor)]
            yield from dealt(torch.cat(parts), coords | {split.axis: position})

    with compat.plain_eager():
        return all(
            indices.tolist() == [i for start, stop in held_ranges(n, splits, coords) for i in range(start, stop)]
            for indices, coords in dealt(torch.arange(n, device="cpu"), {})
        )


def exportable(layout: Layout, shape: Shape, axes: tuple[str, ...]) -> Layout:
    """The closest layout that a DTensor on `axes` can express, and that distributed checkpoints save correctly."""
    layout = layout.with_kind([*layout.axes("RA"), *(a for a in layout.axes("PS") if a not in axes)], "I")
    splits = []
    for n, nest in zip(shape, layout.splits):
        nest = tuple(attrs.evolve(split, blocks=ONE_BLOCK) for split in nest)
        in_mesh_order = tuple(sorted(nest, key=lambda split: axes.index(split.axis)))
        splits.append(nest if _strides_express(n, nest, axes) else in_mesh_order)
    return attrs.evolve(layout, splits=tuple(splits))


def kind_of(placement: Any, axis: str, subject: str) -> str:
    if type(placement) in (Shard, compat.StridedShard):
        return "S"
    if isinstance(placement, Partial):
        return "P"
    if type(placement) is Replicate:
        return "I"
    what = f"{subject} has the placement {type(placement).__name__} on {axis!r}, which shardlang does not know."
    raise refuse(what, "Redistribute it to Shard, Replicate or Partial first.")


def layout_of(
    placements: Placements, order: Any, shape: Shape, axes: tuple[str, ...], grid: MeshShape, subject: str
) -> Layout:
    """The layout on `grid` of a DTensor whose mesh has `axes`. It is `I` on the other axes.

    `order` is the DTensor's shard order, if it has one.
    """
    kinds = dict.fromkeys(grid.axes, "I")
    by_dim: list[dict[str, int]] = [{} for _ in shape]
    for axis, placement in zip(axes, placements):
        kinds[axis] = kind_of(placement, axis, subject)
        if kinds[axis] == "S":
            by_dim[placement.dim][axis] = int(getattr(placement, "split_factor", 1))
    splits = []
    ranked = [axes[index] for entry in order or () for index in entry.mesh_dims]
    for dim, (n, factors) in enumerate(zip(shape, by_dim)):
        if set(factors.values()) == {1} and set(factors) <= set(ranked):
            factors = dict.fromkeys(sorted(factors, key=ranked.index), 1)
            splits.append(tuple(Split(axis, grid.size(axis)) for axis in factors))
        elif (nest := _nest(n, factors, axes, grid)) is not None:
            splits.append(nest)
        else:
            raise refuse(
                f"{subject} has strided shards {placements} of an uneven size, {n}, in dimension {dim}.",
                "They do not say which rank holds which index. Pad the dimension to a multiple of the axes' sizes, "
                "or split it with sl.shard.",
            )
    return Layout(grid, tuple(kinds.values()), tuple(splits))


def _nest(n: int, factors: dict[str, int], axes: tuple[str, ...], grid: MeshShape) -> Splits | None:
    """The splits of one dimension, given each axis's split factor in mesh order."""
    nest: list[Split] = []
    for axis, factor in reversed(factors.items()):
        depths = [d for d in range(len(nest) + 1) if math.prod(split.ways for split in nest[:d]) == factor]
        if not depths:
            # No order of the axes explains the strides, so they are blocks, as after flattening two dimensions.
            blocked = tuple(Split(a, grid.size(a), ONE_BLOCK * f) for a, f in factors.items())
            return blocked if local_sizes(n, blocked) is not None else None
        nest.insert(depths[0], Split(axis, grid.size(axis)))
    # Two splits in reverse mesh order come from FSDP2, which chunks axis by axis even where `_StridedShard` describes
    # other rows. Both schemes give contiguous ranges, so if they differ, some rank has an unexpected local shape and
    # raises.
    return tuple(nest) if len(nest) == 2 or _strides_express(n, tuple(nest), axes) else None

"""Cuts a tensor into the chunks of a group's ranks, and joins them again."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from shardlang.graph.per_rank import Held
from shardlang.language.chunks import Splits, held_ranges, local_size
from shardlang.language.layout import Layout
from shardlang.language.mesh_shape import Coords, MeshShape
from shardlang.language.placement import ONE_BLOCK


def _select(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    # `index_select` has no kernel for vectors of the wider unsigned integers.
    return x[index] if x.ndim == 1 and not x.is_floating_point() else x.index_select(dim, index)


class Chunker:
    """Some splits of a dimension of size `n`. Members are numbered row-major, and chunks padded to `chunk`."""

    def __init__(self, mesh: MeshShape, dim: int, n: int, splits: Splits) -> None:
        self.dim, self.n, self.splits = dim, n, splits
        axes = mesh.real([split.axis for split in splits])
        self.members = list(mesh.members({}, axes))
        self.ways = len(self.members)
        self.sizes = [local_size(n, splits, member) for member in self.members]
        self.chunk = self.sizes[0]
        self.blocks = len(splits[0].blocks)
        in_order = axes == tuple(split.axis for split in splits)
        equal = max(splits[0].blocks) == 1 if len(splits) == 1 else all(split.blocks == ONE_BLOCK for split in splits)
        self.regular = in_order and equal and n % (self.blocks * self.ways) == 0
        """Whether reshaping alone cuts it. Otherwise it takes a table of indices."""
        self.joins_as_view = dim == 0 and self.blocks == 1 and (self.regular or len(splits) == 1)
        """Whether the padded chunks, one after another, are the whole tensor followed by padding."""
        self._tables: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def tables(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """The index at each place of the padded chunks, and the place of each index."""
        if device not in self._tables:
            indices = torch.zeros(self.ways, self.chunk, dtype=torch.int64, device="cpu")
            places = torch.empty(self.n, dtype=torch.int64, device="cpu")
            for member, coords in enumerate(self.members):
                held = Held(self.n, self.splits).at(coords)
                indices[member, : len(held)] = held
                places[held] = member * self.chunk + torch.arange(len(held), device="cpu")
            self._tables[device] = indices.to(device), places.to(device)
        return self._tables[device]

    def stack(self, x: torch.Tensor) -> torch.Tensor:
        """Every member's padded chunk, along a new first dimension. It may be a view of `x`."""
        dim = self.dim
        if not self.regular:
            x = _select(x, dim, self.tables(x.device)[0].view(-1))
        if not self.regular or self.blocks == 1:
            x = torch.unflatten(x, dim, (self.ways, self.chunk))
            return x.movedim(dim, 0) if dim else x
        parts = x.unflatten(dim, (self.blocks, self.ways, self.chunk // self.blocks))
        return parts.movedim(dim + 1, 0).flatten(dim + 1, dim + 2)

    def join(self, stacked: torch.Tensor) -> torch.Tensor:
        """The inverse of `stack`."""
        dim = self.dim
        if self.regular and self.blocks > 1:
            parts = stacked.unflatten(dim + 1, (self.blocks, self.chunk // self.blocks))
            return parts.movedim(0, dim + 1).flatten(dim, dim + 2)
        x = (stacked.movedim(0, dim) if dim else stacked).flatten(dim, dim + 1)
        if self.regular:
            return x
        return x[: self.n] if self.joins_as_view else _select(x, dim, self.tables(x.device)[1])

    def take(self, x: torch.Tensor, member: int) -> torch.Tensor:
        """A copy of one member's chunk."""
        if self.regular:
            return self.stack(x)[member].clone(memory_format=torch.contiguous_format)
        return _select(x, self.dim, self.tables(x.device)[0][member, : self.sizes[member]])

    def embed(self, chunk: torch.Tensor, member: int) -> torch.Tensor:
        """One member's chunk in its place among zeros."""
        stacked = chunk.new_zeros(self.ways, *chunk.shape[: self.dim], self.chunk, *chunk.shape[self.dim + 1 :])
        self.trim(stacked[member], member).copy_(chunk)
        return self.join(stacked)

    def pad(self, x: torch.Tensor) -> torch.Tensor:
        missing = self.chunk - x.shape[self.dim]
        if not missing:
            return x
        return torch.cat([x, x.new_zeros(*x.shape[: self.dim], missing, *x.shape[self.dim + 1 :])], self.dim)

    def trim(self, x: torch.Tensor, member: int) -> torch.Tensor:
        return x if self.sizes[member] == self.chunk else x.narrow(self.dim, 0, self.sizes[member])


_chunker = functools.lru_cache(maxsize=4096)(Chunker)


def chunker_for(layout: Layout, shape: Sequence[int], axes: Sequence[str], coords: Coords) -> Chunker | None:
    """How `axes`, the innermost splits of one dimension, cut what the outer ones leave; None if they split nothing."""
    if layout.kind(axes[0]) != "S":
        return None
    dim, _ = layout.split(axes[0])
    n = local_size(shape[dim], [split for split in layout.splits[dim] if split.axis not in axes], coords)
    return _chunker(layout.mesh, dim, n, tuple(split for split in layout.splits[dim] if split.axis in axes))


def chunk_of(whole: torch.Tensor, layout: Layout, coords: Coords) -> torch.Tensor:
    """A rank's local tensor for a whole one. It may be a view. The first rank holds all of a pending sum."""
    if not layout.is_held_at(coords):
        # A slice keeps it in the autograd graph.
        whole = torch.atleast_1d(whole)
        return whole[(slice(0),) * whole.ndim]
    for dim, splits in enumerate(layout.splits):
        if splits:
            ranges = held_ranges(whole.shape[dim], splits, coords) or [(0, 0)]
            parts = [whole.narrow(dim, start, stop - start) for start, stop in ranges]
            whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return torch.zeros_like(whole) if any(coords[axis] for axis in layout.axes("P")) else whole

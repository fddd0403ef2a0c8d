"""Converts between whole tensors and all ranks' shards by plain indexing, without the collectives under test."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import attrs
import torch

from shardlang.language.chunks import Splits, held_ranges
from shardlang.language.layout import Layout, Shape
from shardlang.language.mesh_shape import Coords
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec

Place = tuple[int, ...]
Pieces = Mapping[Place, torch.Tensor]
"""The whole tensor at each position along a layout's `V` axes. Without such axes its one key is `()`."""


@attrs.frozen(eq=False)
class Pair:
    """An argument or a result, on the mesh and in the reference."""

    path: str
    sharded: Sharded
    pieces: Pieces


def place(layout: Layout, coords: Coords) -> Place:
    return tuple(coords[axis] for axis in layout.axes("V"))


def indices(n: int, splits: Splits, coords: Coords, device: torch.device) -> torch.Tensor:
    """The indices that a rank holds of a dimension of size `n`."""
    held = [index for start, stop in held_ranges(n, splits, coords) for index in range(start, stop)]
    return torch.tensor(held, dtype=torch.int64, device=device)


def chunk(whole: torch.Tensor, layout: Layout, coords: Coords) -> torch.Tensor:
    if not layout.is_held_at(coords):
        return whole.new_empty(layout.local_shape(whole.shape, coords))
    for dim, nest in enumerate(layout.splits):
        if nest:
            whole = whole.index_select(dim, indices(whole.shape[dim], nest, coords, whole.device))
    return whole


def _term(whole: torch.Tensor, ways: int, position: int, seed: int) -> torch.Tensor:
    """One term of a sum. Each element is `2x` on one rank and `-x` on the next, which add up without rounding."""
    generator = torch.Generator().manual_seed(seed)
    owner = torch.randint(ways, whole.shape, generator=generator, device="cpu").to(whole.device)
    zeros = torch.zeros_like(whole)
    if ways == 1 or not whole.dtype.is_signed or whole.dtype.itemsize == 1:
        return torch.where(owner == position, whole, zeros)
    excess = torch.where((whole * 2).isfinite(), whole, zeros)
    return torch.where(owner == position, whole + excess, torch.where((owner + 1) % ways == position, -excess, zeros))


def scatter(pieces: Pieces, layout: Layout, mesh: Mesh, requires_grad: bool = False) -> Sharded:
    """Shards `pieces` into a new `Sharded` leaf. The terms of a `P` value differ, and some are negative."""
    grid, pending = layout.mesh, layout.axes("P")
    wholes = [pieces[place(layout, coords)].detach() for coords in mesh.backend.coords]
    shards = []
    for whole, coords in zip(wholes, mesh.backend.coords):
        term = _term(whole, grid.size(*pending), grid.rank(coords, pending), whole.numel()) if pending else whole
        local = chunk(term, layout, coords).to(mesh.device, copy=True, memory_format=torch.contiguous_format)
        shards.append(local.requires_grad_(requires_grad))
    spec = Spec.of(mesh.backend, layout, [tuple(whole.shape) for whole in wholes], shards[0].dtype, shards[0].device)
    return Sharded(mesh, spec, shards)


@attrs.frozen(eq=False)
class Everywhere:
    """The shards of a value from all ranks of the mesh, gathered on the CPU."""

    layout: Layout
    shapes: Sequence[Shape]
    shards: Sequence[torch.Tensor]

    @staticmethod
    def of(x: Sharded) -> Everywhere:
        mine = [(shape, shard.detach().to("cpu", copy=True)) for shape, shard in zip(x.spec.shapes, x.shards)]
        shapes, shards = zip(*x.mesh.backend.share(mine))
        return Everywhere(x.spec.layout, shapes, shards)

    def terms(self, rank: int) -> list[int]:
        """The ranks whose shards add up to a chunk of the value."""
        grid = self.layout.mesh
        return [grid.rank(member) for member in grid.members(grid.coords(rank), self.layout.axes("P"))]

    def summed(self, rank: int) -> torch.Tensor:
        return functools.reduce(torch.add, [self.shards[term] for term in self.terms(rank)])

    def pieces(self) -> Pieces:
        """Reassembles the whole tensor of each `V` piece. Of several replicas, it uses the first."""
        layout, pieces = self.layout, dict[Place, torch.Tensor]()
        for coords in layout.mesh.members(dict.fromkeys(layout.mesh.axes, 0), layout.axes("SVA")):
            rank = layout.mesh.rank(coords)
            shape, local = self.shapes[rank], self.summed(rank)
            whole = pieces.setdefault(place(layout, coords), local.new_zeros(shape))
            flat = chunk(torch.arange(whole.numel(), device="cpu").view(shape), layout, coords)
            whole.view(-1)[flat.flatten()] = local.flatten()
        return pieces

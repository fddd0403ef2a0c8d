"""Making `Sharded` values from local tensors."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardlang.api.deferred import refuse_deferred
from shardlang.api.values import outside_a_trace
from shardlang.communication.agreement import digest
from shardlang.communication.call_stacks import users_stack
from shardlang.communication.checksums import checksum, neighbours
from shardlang.communication.distributed import Distributed
from shardlang.errors import public, refuse
from shardlang.language.layout import Layout, Shape, resolve
from shardlang.language.mesh_shape import Coords, MeshShape
from shardlang.language.types import Type
from shardlang.runtime.mesh import Mesh, required_mesh
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec


@attrs.frozen
class _Piece:
    """What one rank tells the others about its local tensor."""

    shape: Shape
    form: str
    checksum: str
    claimed: Shape | None


@public
def from_local(pieces: Any, type: str | Type, mesh: Mesh | None = None, shape: Sequence[int] | None = None) -> Sharded:
    """A `Sharded` made of local tensors, without a copy, so gradients flow back to them.

    `pieces` is this process's tensor on a distributed mesh, and a list in rank order on a simulated one. `shape`
    is the global shape. Without it, processes tell each other their sizes if `type` splits anything.
    """
    outside_a_trace("from_local")
    mesh, wanted = required_mesh(mesh), Type.of(type)
    backend, grid = mesh.backend, mesh.backend.shape
    shards = list(pieces) if isinstance(pieces, list | tuple) else [pieces]
    if len(shards) != len(backend.ranks) or not all(isinstance(piece, torch.Tensor) for piece in shards):
        expected = f"a list of {grid.ranks} tensors, in rank order" if backend.lock_step else "this process's tensor"
        got = f"{len(shards)} entries" if isinstance(pieces, list | tuple) else f"one {pieces.__class__.__name__}"
        raise refuse(f"On {mesh}, sl.from_local takes {expected}, but got {got}.")
    first = shards[0]
    refuse_deferred(first, "sl.from_local")
    if isinstance(first, Sharded):
        raise refuse("sl.from_local takes local tensors, but got a Sharded.", "Pass its .local, or use sl.reinterpret.")
    if isinstance(first, DTensor):
        raise refuse("sl.from_local takes local tensors, but got a DTensor.", "Use sl.from_dtensor.")
    claimed = None if shape is None else tuple(shape)
    is_staged = any(p.kind == "A" and grid.real([grid.find(axis) or ""]) for axis, p in wanted.entries)
    if is_staged and claimed is None:
        advice = "Pass shape=, and an empty tensor on each rank at another stage."
        raise refuse(f"sl.from_local needs the shape of a value that is {wanted}.", advice)
    ndim = len(claimed or ()) if is_staged else first.ndim
    # Blocks divide a size of 0, and are checked against the real sizes below.
    layout = resolve(wanted, Layout.whole(grid, ndim), (0,) * ndim, "The piece")
    if is_staged:
        shards = [_at_stage(s, layout, claimed or (), coords) for s, coords in zip(shards, backend.coords)]
    compares = (backend.lock_step or mesh.check_ranks) and bool(grid.real(layout.axes("IR")))
    mine = [
        _Piece(
            tuple(s.shape),
            f"{ndim if is_staged else s.ndim}-dimensional {s.dtype} on {s.device.type}"
            + " with a gradient" * s.requires_grad,
            checksum(s) if compares else "",
            claimed,
        )
        for s in shards
    ]
    needs_others = claimed is None and bool(grid.real(layout.axes("S")))
    if backend.kind == "abstract" and needs_others:
        raise refuse("On an abstract mesh, sl.from_local needs shape=.")
    everyone = backend.lock_step or needs_others or (mesh.check_ranks and backend.kind != "abstract")
    even = _even_shape(mine[0], layout, wanted, mesh) if needs_others and not mesh.check_ranks else None
    if even is not None:
        shapes = [even]
    else:
        known = dict(enumerate(backend.share(mine))) if everyone else dict(zip(backend.ranks, mine))
        if everyone:
            _check_agreement(known, layout, grid)
        by_rank = dict.fromkeys(known, claimed or ()) if is_staged else _global_shapes(known, layout, wanted)
        shapes = [by_rank[rank] for rank in backend.ranks]
    shards = [s.to(backend.device) if not s.is_meta and backend.device.type != "cpu" else s for s in shards]
    spec = Spec.of(backend, layout, shapes, first.dtype, shards[0].device)
    return Sharded(mesh, spec, _distinct(shards, layout, backend.coords), join=False)


def _at_stage(piece: torch.Tensor, layout: Layout, shape: Shape, coords: Coords) -> torch.Tensor:
    """Checks the piece of a value that is `At` a stage. On the other ranks any empty tensor will do."""
    resolve(layout.type, layout, shape, "The value")
    wanted, held = layout.local_shape(shape, coords), layout.is_held_at(coords)
    if piece.shape != wanted and (held or piece.numel()):
        what = f"Rank {layout.mesh.rank(coords)} gives a piece of shape {list(piece.shape)}"
        raise refuse(f"{what}, but of a {list(shape)} value that is {layout} it holds {list(wanted)}.")
    return piece if piece.shape == wanted else piece.detach().reshape(wanted).requires_grad_(piece.requires_grad)


def _check_agreement(pieces: dict[int, _Piece], layout: Layout, grid: MeshShape) -> None:
    for axis, a, b in neighbours(grid):
        x, y, kind = pieces[a], pieces[b], layout.kind(axis)
        if x.form != y.form:
            raise refuse(f"The pieces differ: rank {a}'s is {x.form}, and rank {b}'s is {y.form}.")
        dims = [d for d in range(len(x.shape)) if kind in "IRP" or (kind == "S" and d != layout.split(axis)[0])]
        if kind != "V" and (x.claimed != y.claimed or any(x.shape[d] != y.shape[d] for d in dims)):
            shapes = (x.claimed, y.claimed) if x.claimed != y.claimed else (x.shape, y.shape)
            what = f"Ranks {a} and {b} give shapes {shapes[0]} and {shapes[1]}, which do not fit {layout}."
            raise refuse(what, "Pieces that may differ in shape are V.")
        if kind in "IR" and x.checksum != y.checksum:
            what = f"The type says <{axis}: {kind}>, but the pieces of ranks {a} and {b} differ."
            raise refuse(what, f"Pieces that may differ are <{axis}: V>.")


def _even_shape(piece: _Piece, layout: Layout, wanted: Type, mesh: Mesh) -> Shape | None:
    """The global shape if all processes have alike pieces, which one small all-reduce tells. Otherwise None."""
    backend, grid = mesh.backend, layout.mesh
    if not isinstance(backend, Distributed):
        return None
    if mesh.checks:
        backend.everyone.expect("sl.from_local", users_stack())
    mine = digest(piece.shape, piece.form) >> 1
    bounds = torch.tensor([mine, -mine], device=backend.device)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, backend.everyone.process_group)
    if sum(bounds.tolist()):
        return None
    shape = tuple(n * grid.size(*(split.axis for split in splits)) for n, splits in zip(piece.shape, layout.splits))
    resolve(wanted, Layout.whole(grid, len(shape)), shape, "The value")
    # The first rank's chunk is the largest, so all are equal if it is the average.
    return shape if layout.local_shape(shape, grid.coords(0)) == piece.shape else None


def _global_shapes(pieces: dict[int, _Piece], layout: Layout, wanted: Type) -> dict[int, Shape]:
    """The global shape that each rank of `pieces` sees. Refuses pieces that the chunk rule would not have cut."""
    grid = layout.mesh
    split_by = [[split.axis for split in splits] for splits in layout.splits]

    @functools.cache
    def total(dim: int, first: int) -> int:
        return sum(pieces[grid.rank(member)].shape[dim] for member in grid.members(grid.coords(first), split_by[dim]))

    shapes: dict[int, Shape] = {}
    check_type = functools.cache(lambda shape: resolve(wanted, Layout.whole(grid, len(shape)), shape, "The value"))
    for rank, piece in pieces.items():
        coords = grid.coords(rank)
        if piece.claimed is not None and len(piece.claimed) != len(piece.shape):
            raise refuse(f"shape={list(piece.claimed)} does not fit a piece of shape {list(piece.shape)}.")
        firsts = (grid.rank(coords | dict.fromkeys(axes, 0)) for axes in split_by)
        shapes[rank] = shape = piece.claimed or tuple(total(dim, first) for dim, first in enumerate(firsts))
        check_type(shape)
        for dim, (have, want) in enumerate(zip(piece.shape, layout.local_shape(shape, coords))):
            if have != want:
                members = itertools.islice(grid.members(coords, split_by[dim]), 16)
                sizes = ", ".join(str(layout.local_shape(shape, member)[dim]) for member in members)
                what = f"Rank {rank} holds {have} of the {shape[dim]} in dimension {dim}"
                raise refuse(f"{what}, but the chunk rule gives {sizes}.", "Cut the pieces that way, or call them V.")
    return shapes


def _distinct(shards: list[torch.Tensor], layout: Layout, ranks: Sequence[Any]) -> list[torch.Tensor]:
    """Gives each simulated rank a tensor of its own, where one with a gradient is listed more than once."""
    places = [(id(s), *(c[axis] for axis in layout.axes("RPSVA"))) for s, c in zip(shards, ranks)]
    uses = collections.Counter(place[0] for place in set(places))
    distinct, seen = [], set()
    for tensor, place in zip(shards, places):
        if tensor.requires_grad and place in seen:
            # Each replica finds the whole gradient, and only the first may hand it on.
            tensor = tensor.detach().requires_grad_()
        elif tensor.requires_grad and uses[place[0]] > 1 and torch.is_grad_enabled():
            tensor = tensor.clone()
            tensor.retain_grad()
        seen.add(place)
        distinct.append(tensor)
    return distinct

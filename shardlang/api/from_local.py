"""Making `Sharded` values from local tensors."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch.distributed.tensor import DTensor

from shardlang.api.values import outside_a_trace
from shardlang.communication.checksums import checksum, neighbours
from shardlang.errors import public, refuse
from shardlang.language.layout import Layout, Shape, resolve
from shardlang.language.mesh_shape import MeshShape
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
    if isinstance(first, Sharded):
        raise refuse("sl.from_local takes local tensors, but got a Sharded.", "Pass its .local, or use sl.reinterpret.")
    if isinstance(first, DTensor):
        raise refuse("sl.from_local takes local tensors, but got a DTensor.", "Use sl.from_dtensor.")
    # Blocks divide a size of 0, and are checked against the real sizes below.
    layout = resolve(wanted, Layout.whole(grid, first.ndim), (0,) * first.ndim, "The piece")
    claimed = None if shape is None else tuple(shape)
    compares = (backend.lock_step or mesh.check_ranks) and bool(grid.real(layout.axes("IR")))
    mine = [
        _Piece(
            tuple(s.shape),
            f"{s.ndim}-dimensional {s.dtype} on {s.device.type}" + " with a gradient" * s.requires_grad,
            checksum(s) if compares else "",
            claimed,
        )
        for s in shards
    ]
    needs_others = claimed is None and bool(grid.real(layout.axes("S")))
    if backend.kind == "abstract" and needs_others:
        raise refuse("On an abstract mesh, sl.from_local needs shape=.")
    everyone = backend.lock_step or needs_others or (mesh.check_ranks and backend.kind != "abstract")
    known = dict(enumerate(backend.share(mine))) if everyone else dict(zip(backend.ranks, mine))
    if everyone:
        _check_agreement(known, layout, grid)
    shapes = {rank: _global_shape(known, rank, layout, wanted) for rank in known}
    shards = [s.to(backend.device) if not s.is_meta and backend.device.type != "cpu" else s for s in shards]
    spec = Spec.of(backend, layout, [shapes[rank] for rank in backend.ranks], first.dtype, shards[0].device)
    return Sharded(mesh, spec, _distinct(shards, layout, backend.coords), join=False)


def _check_agreement(pieces: dict[int, _Piece], layout: Layout, grid: MeshShape) -> None:
    for axis, a, b in neighbours(grid):
        x, y, kind = pieces[a], pieces[b], layout.kind(axis)
        if x.form != y.form:
            raise refuse(f"The pieces differ: rank {a}'s is {x.form}, and rank {b}'s is {y.form}.")
        dims = [d for d in range(len(x.shape)) if kind != "S" or d != layout.split(axis)[0]]
        if kind != "V" and (x.claimed != y.claimed or any(x.shape[d] != y.shape[d] for d in dims)):
            shapes = (x.claimed, y.claimed) if x.claimed != y.claimed else (x.shape, y.shape)
            what = f"Ranks {a} and {b} give shapes {shapes[0]} and {shapes[1]}, which do not fit {layout}."
            raise refuse(what, "Pieces that may differ in shape are V.")
        if kind in "IR" and x.checksum != y.checksum:
            what = f"The type says <{axis}: {kind}>, but the pieces of ranks {a} and {b} differ."
            raise refuse(what, f"Pieces that may differ are <{axis}: V>.")


def _global_shape(pieces: dict[int, _Piece], rank: int, layout: Layout, wanted: Type) -> Shape:
    grid, piece = layout.mesh, pieces[rank]
    coords = grid.coords(rank)
    if piece.claimed is not None and len(piece.claimed) != len(piece.shape):
        raise refuse(f"shape={list(piece.claimed)} does not fit a piece of shape {list(piece.shape)}.")
    groups = [[grid.rank(m) for m in grid.members(coords, [s.axis for s in splits])] for splits in layout.splits]
    shape = piece.claimed or tuple(sum(pieces[r].shape[dim] for r in group) for dim, group in enumerate(groups))
    resolve(wanted, Layout.whole(grid, len(shape)), shape, "The value")
    for dim, (have, want) in enumerate(zip(piece.shape, layout.local_shape(shape, coords))):
        if have != want:
            sizes = ", ".join(str(layout.local_shape(shape, grid.coords(r))[dim]) for r in groups[dim][:16])
            raise refuse(
                f"Rank {rank} holds {have} of the {shape[dim]} in dimension {dim}, but the chunk rule gives {sizes}.",
                "Cut the pieces that way, or call them V.",
            )
    return shape


def _distinct(shards: list[torch.Tensor], layout: Layout, ranks: Sequence[Any]) -> list[torch.Tensor]:
    """Gives each simulated rank a tensor of its own, where one with a gradient is listed more than once."""
    places = [(id(s), *(c[axis] for axis in layout.axes("RPSV"))) for s, c in zip(shards, ranks)]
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

"""Reference implementations of the named collectives and `reinterpret`, in plain PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from shardlang.communication.lockstep_threads import Turns
from shardlang.language.chunks import Split
from shardlang.language.layout import Layout
from shardlang.language.mesh_shape import Coords, MeshShape
from shardlang.language.types import Type
from shardlang.testing.pieces import chunk, indices

Axis = str | Sequence[str]


class Varies(Exception):
    """Raised when the function uses `V` axes along which the reference is not yet running separate pieces."""

    def __init__(self, axes: Iterable[str]) -> None:
        self.axes = set(axes)


@attrs.frozen(eq=False)
class Piece:
    """One piece's run of the function. Each public method implements the shardlang function of the same name."""

    grid: MeshShape
    varying: frozenset[str]
    coords: Coords
    turns: Turns

    def _present(self, axis: Axis) -> tuple[str, ...]:
        names = (axis,) if isinstance(axis, str) else axis
        return tuple(found for name in names if (found := self.grid.find(name.strip())))

    def _along(self, axis: Axis) -> tuple[str, ...]:
        axes = self._present(axis)
        if not self.varying.issuperset(axes):
            raise Varies(axes)
        return axes

    def _members(self, axis: Axis) -> list[Coords]:
        return list(self.grid.members(self.coords, self._along(axis)))

    def _pieces(self, x: torch.Tensor, axis: Axis) -> list[torch.Tensor]:
        group = tuple(map(self.grid.rank, self._members(axis)))
        # Send a copy, because this thread may write into x before the others have read it.
        return self.turns.swap(self.grid.rank(self.coords), group, x.clone())

    def _chunk(self, x: torch.Tensor, axis: Axis, dim: int) -> torch.Tensor:
        splits = tuple(Split(name, self.grid.size(name)) for name in self._along(axis))
        return x.index_select(dim, indices(x.shape[dim], splits, self.coords, x.device))

    def axis_size(self, axis: Axis) -> int:
        return math.prod(map(self.grid.size, self._present(axis)))

    def axis_index(self, axis: Axis) -> torch.Tensor:
        return torch.tensor(self.grid.rank(self.coords, self._along(axis)))

    def all_reduce(self, x: torch.Tensor, axis: Axis, op: str = "sum") -> torch.Tensor:
        pieces, op = self._pieces(x, axis), op.lower()
        if op in ("max", "min"):
            return getattr(torch.stack(pieces), f"a{op}")(0)
        total = functools.reduce(torch.add, pieces).clone()
        return total / len(pieces) if op == "mean" else total

    def all_gather(self, x: torch.Tensor, axis: Axis, dim: int = 0) -> torch.Tensor:
        return torch.cat(self._pieces(x, axis), dim)

    def reduce_scatter(self, x: torch.Tensor, axis: Axis, dim: int = 0) -> torch.Tensor:
        return self._chunk(self.all_reduce(x, axis), axis, dim)

    def all_to_all(
        self, x: torch.Tensor, axis: Axis, split_dim: int = 0, concat_dim: int = 0, *, counts: Any = None
    ) -> Any:
        if counts is None:
            return torch.cat([self._chunk(piece, axis, split_dim) for piece in self._pieces(x, axis)], concat_dim)
        me, everyones = int(self.axis_index(axis)), self._pieces(torch.as_tensor(counts), axis)
        parts = [piece.split(own.tolist())[me] for piece, own in zip(self._pieces(x, axis), everyones)]
        return torch.cat(parts), torch.tensor([len(part) for part in parts], device=x.device)

    def ppermute(self, x: torch.Tensor, axis: Axis, pairs: Iterable[tuple[int, int]]) -> torch.Tensor:
        pieces, me = self._pieces(x, axis), int(self.axis_index(axis))
        sent = [pieces[start].clone() for start, to in pairs if to == me]
        return sent[0] if sent else x.masked_fill(torch.ones((), dtype=torch.bool, device=x.device), 0)

    def as_piece(self, x: torch.Tensor, have: Layout, wanted: Type) -> torch.Tensor:
        """This position's chunk along each axis that `have` splits and `wanted` calls `V`."""
        axes = self._along([name for name, placement in wanted.entries if placement.kind == "V"])
        return chunk(x, have.with_kind(set(have.mesh.axes).difference(axes), "I"), self.coords)

    def reinterpret(self, x: torch.Tensor, have: Layout, wanted: Type, size: int | None) -> torch.Tensor:
        x = self.as_piece(x, have, wanted)
        leaving = [(a, p) for name, p in wanted.entries if (a := self.grid.find(name)) and have.kind(a) == "V"]
        if pending := [axis for axis, placement in leaving if placement.kind == "P"]:
            x = self.all_reduce(x, pending)
        if splits := tuple(Split(a, self.grid.size(a), p.blocks) for a, p in leaving if p.kind == "S"):
            axes, dim = [split.axis for split in splits], wanted[splits[0].axis].dim
            held = torch.cat([indices(size or 0, splits, member, x.device) for member in self._members(axes)])
            x = self.all_gather(x, axes, dim).index_select(dim, held.argsort())
        return x


def has_varying(wanted: Any) -> bool:
    return wanted is not None and any(placement.kind == "V" for _, placement in wanted.entries)

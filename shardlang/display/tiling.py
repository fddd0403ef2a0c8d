"""Lays out the picture of a sharded value as panels of tiles. A tile is one chunk, with the ranks that hold it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import attrs
import torch

from shardlang.display.runs import Run, empty_chunks, shown_runs
from shardlang.display.units import counted, some, tensor_name
from shardlang.language.layout import Layout, Shape
from shardlang.language.mesh_shape import Coords, MeshShape

_MOST_RUNS = 12
_MOST_PANELS = 4
_MOST_IN_A_PIECE = 16


@attrs.frozen(eq=False)
class Panel:
    """One grid of tiles, which shows two dimensions of the value.

    There is a panel for each `V` piece, each term of a `P` sum, and each chunk of any other split dimension.
    """

    coords: Coords
    shape: Shape
    fixed: Mapping[int, Run]
    """The chunk of each split dimension that is not drawn."""
    rows: Sequence[Run | None]
    columns: Sequence[Run | None]


@attrs.frozen(eq=False)
class Tiling:
    layout: Layout
    dtype: torch.dtype
    shapes: Mapping[int, Shape]
    """The shape that each rank in this process sees."""
    shards: Mapping[int, torch.Tensor]

    @property
    def mesh(self) -> MeshShape:
        return self.layout.mesh

    def axes(self, kinds: str) -> tuple[str, ...]:
        return self.mesh.real(self.layout.axes(kinds))

    @property
    def name(self) -> str:
        shapes = list(dict.fromkeys(self.shapes.values()))
        return tensor_name(self.dtype, shapes[0]) + (" and other shapes" if len(shapes) > 1 else "")

    @property
    def drawn(self) -> tuple[int | None, int | None]:
        """The dimensions that run down and across: split ones first, and otherwise the last."""
        splits = self.layout.splits
        order = sorted(range(len(splits)), key=lambda d: (not any(s.ways > 1 for s in splits[d]), -d))
        dims: list[int | None] = [None, None, *sorted(order[:2])]
        return dims[-2], dims[-1]

    def panels(self) -> list[list[Panel | None] | None]:
        """For each `V` piece, the list of its panels. None marks where pieces or panels are left out."""
        pieces = self._positions(self.axes("V"), _MOST_PANELS)
        return [None if piece is None else self._panels_of(piece) for piece in pieces]

    def _panels_of(self, piece: Coords) -> list[Panel | None]:
        # A process knows only its own piece's shape, so it draws other ranks' pieces with that shape.
        shape = self.shapes.get(self.ranks(piece)[0] or 0, next(iter(self.shapes.values())))
        splits = self.layout.splits
        further = [d for d in range(len(shape)) if d not in self.drawn and any(s.ways > 1 for s in splits[d])]
        room = _MOST_RUNS if self.mesh.ranks <= 16 or not (further or self.axes("PV")) else 4
        rows, columns = ([Run(0, 1, {})] if d is None else shown_runs(shape[d], splits[d], room) for d in self.drawn)
        chunks = itertools.product(*(shown_runs(shape[d], splits[d], _MOST_PANELS) for d in further))
        panels: list[Panel | None] = []
        for runs, term in itertools.islice(
            itertools.product(chunks, self._positions(self.axes("P"), _MOST_PANELS)), _MOST_IN_A_PIECE + 1
        ):
            if term is None or None in runs or len(panels) >= _MOST_IN_A_PIECE:
                panels += [None] * (panels[-1] is not None)
                continue
            fixed = {d: run for d, run in zip(further, runs) if run}
            coords = {**piece, **term, **{a: p for run in fixed.values() for a, p in run.coords.items()}}
            panels.append(Panel(coords, shape, fixed, rows, columns))
        return panels

    def _positions(self, axes: Sequence[str], most: int) -> list[Coords | None]:
        group = MeshShape(tuple(axes), tuple(map(self.mesh.size, axes)))
        return [None if index is None else group.coords(index) for index in some(group.ranks, most)]

    def ranks(self, coords: Coords) -> list[int | None]:
        """The ranks that hold copies of the chunk at `coords`."""
        origin = dict.fromkeys(self.mesh.axes, 0) | self.layout.holder | dict(coords)
        copies = self._positions(self.axes("IR"), 4)
        return [None if copy is None else self.mesh.rank({**origin, **copy}) for copy in copies]

    def holders(self, panel: Panel, row: Run, column: Run) -> list[int | None]:
        return self.ranks({**panel.coords, **row.coords, **column.coords})

    def index(self, panel: Panel, row: Run, column: Run) -> str:
        """A tile as a subscript, such as "[0:4, :]"."""
        runs = dict([*panel.fixed.items(), *zip(self.drawn, (row, column))])
        parts = (str(runs[d]) if d in runs and splits else ":" for d, splits in enumerate(self.layout.splits))
        return f"[{', '.join(parts)}]"

    def numbers(self, panel: Panel, row: Run, column: Run) -> list[list[str]]:
        """A tile's values, if the tensor is small and this process holds them."""
        rank = next((rank for rank in self.holders(panel, row, column) if rank in self.shards), None)
        small = len(panel.shape) <= 2 and max(panel.shape, default=0) <= 12 and math.prod(panel.shape) <= 48
        if rank is None or not small or self.shards[rank].is_meta:
            return []
        local = torch.atleast_2d(self.shards[rank].detach())
        tile = local[row.offset : row.offset + row.size, column.offset : column.offset + column.size]
        return [[str(x) if isinstance(x, int) else f"{x:.4g}" for x in values] for values in tile.tolist()]

    def legend(self) -> Iterator[tuple[str, str]]:
        """For each axis, what its placement means here."""
        shape = next(iter(self.shapes.values()))
        for axis, placement in self.layout.type.entries:
            ways, blocks = self.mesh.size(axis), len(placement.blocks)
            if placement.kind == "S":
                splits = self.layout.splits[placement.dim]
                depth = [split.axis for split in splits].index(axis)
                what = f"each {splits[depth - 1].axis} chunk" if depth else f"dimension {placement.dim}"
                what = f"each of the {blocks} blocks of {what}" if blocks > 1 else what
                meaning = f"{what} in {counted(ways, 'chunk')}"
                if depth == len(splits) - 1 and (empty := empty_chunks(shape[placement.dim], splits)):
                    meaning += f"; {empty:,} of {math.prod(split.ways for split in splits):,} empty"
            elif placement.kind == "P":
                meaning = f"{counted(ways, 'term')} of a sum not yet taken"
            elif placement.kind == "A":
                meaning = f"stage {placement.stage}, held only at {axis}={placement.rank}"
            elif placement.kind == "V":
                meaning = f"{counted(ways, 'piece')}, each a value of its own"
                meaning += "; drawn with this rank's shape" * (len(self.shapes) < self.mesh.ranks and ways > 1)
            else:
                use = "the same way" if placement.kind == "I" else "differently"
                meaning = f"{ways:,} equal copies, used {use}" if ways > 1 else "1 copy"
            yield axis, meaning


def rank_list(ranks: Sequence[int | None]) -> str:
    return ", ".join("\N{HORIZONTAL ELLIPSIS}" if rank is None else str(rank) for rank in ranks)


def position(coords: Coords, axes: Sequence[str]) -> str:
    return ", ".join(f"{axis}={coords[axis]}" for axis in axes)

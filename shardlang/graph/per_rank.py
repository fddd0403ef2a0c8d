"""Arguments of an op that differ between ranks. Code generation turns each into a constant."""

from __future__ import annotations

import attrs
import torch

from shardlang.language.chunks import Splits, held_ranges, local_size
from shardlang.language.mesh_shape import Coords
from shardlang.language.sizes import structure


@attrs.frozen
class PerRank:
    """A property of one rank's chunk of a dimension of global size `n`. `at` evaluates it for a rank."""

    n: int = attrs.field(eq=structure)
    splits: Splits

    def at(self, coords: Coords) -> int | tuple[tuple[int, int], ...] | torch.Tensor:
        raise NotImplementedError


@attrs.frozen
class Extent(PerRank):
    """How many indices the rank holds."""

    def at(self, coords: Coords) -> int:
        return local_size(self.n, self.splits, coords)


@attrs.frozen
class Held(PerRank):
    """The global indices that the rank holds."""

    def at(self, coords: Coords) -> torch.Tensor:
        ranges = held_ranges(self.n, self.splits, coords) or [(0, 0)]
        return torch.cat([torch.arange(start, stop, device="cpu") for start, stop in ranges])


@attrs.frozen
class HeldRanges(PerRank):
    """The same as half-open ranges, which a kernel can read on the host."""

    def at(self, coords: Coords) -> tuple[tuple[int, int], ...]:
        return tuple(held_ranges(self.n, self.splits, coords))


@attrs.frozen
class Positions(PerRank):
    """For each global index, its local index on the rank, or -1 if the rank does not hold it."""

    def at(self, coords: Coords) -> torch.Tensor:
        held = Held(self.n, self.splits).at(coords)
        return held.new_full((self.n,), -1).index_copy_(0, held, torch.arange(len(held), device="cpu"))


@attrs.frozen
class Position(PerRank):
    """The local index of one global index, or -1 if the rank does not hold it."""

    index: int = attrs.field(eq=structure)

    def at(self, coords: Coords) -> int:
        offset, index = 0, self.index + self.n if self.index < 0 else self.index
        for start, stop in held_ranges(self.n, self.splits, coords):
            if start <= index < stop:
                return offset + index - start
            offset += stop - start
        return -1

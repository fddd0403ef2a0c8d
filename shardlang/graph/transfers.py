"""What one step between two layouts does to the data, in forward and in backward."""

from __future__ import annotations

import math

import attrs
import torch

from shardlang.language.chunks import ceil_div
from shardlang.language.layout import Layout, Shape

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "ppermute")

# The backward of a step is the forward of the step between the dual layouts, so one table gives both.
# A pair that is absent only relabels the data.
_ACTIONS = {
    ("I", "S"): "slice",
    ("R", "S"): "slice",
    ("S", "I"): "all_gather",
    ("S", "R"): "all_gather",
    ("S", "S"): "all_to_all",
    ("P", "I"): "all_reduce",
    ("P", "R"): "all_reduce",
    ("P", "S"): "reduce_scatter",
    ("I", "P"): "keep_one",
    ("R", "P"): "keep_one",
    ("S", "P"): "pad",
    ("V", "V"): "ppermute",
}


def action(source: Layout, target: Layout, axis: str) -> str:
    return _ACTIONS.get((source.kind(axis), target.kind(axis)), "none")


@attrs.frozen(cache_hash=True)
class Transfer:
    """One step of a tensor of global `shape` between two layouts that differ on `axes` alone."""

    axes: tuple[str, ...]
    source: Layout
    target: Layout
    shape: Shape
    dtype: torch.dtype
    reduce_dtype: torch.dtype | None = None
    combine: str = "sum"
    """How an all-reduce combines its terms. Only "sum" has a backward."""
    pairs: tuple[tuple[int, int], ...] = ()
    """The (from, to) positions of a ppermute, row-major over `axes` in mesh order."""

    @property
    def group(self) -> tuple[str, ...]:
        """The axes that have more than one rank, in mesh order."""
        return self.source.mesh.real(self.axes)

    @property
    def action(self) -> str:
        return action(self.source, self.target, self.axes[0]) if self.group else "none"

    @property
    def communicates(self) -> bool:
        return self.action in COLLECTIVES

    @property
    def dual(self) -> Transfer:
        pairs = tuple((to, start) for start, to in self.pairs)
        return attrs.evolve(self, source=self.target.dual, target=self.source.dual, pairs=pairs)

    @property
    def wire_dtype(self) -> torch.dtype:
        """The dtype that travels. Reductions widen what Gloo or NCCL cannot reduce."""
        dtype = self.dtype
        if self.action not in ("all_reduce", "reduce_scatter"):
            return dtype
        if dtype.is_floating_point and self.combine != "sum":
            return torch.int64 if dtype == torch.float64 else torch.int32
        if dtype.is_floating_point:
            return self.reduce_dtype or (torch.float32 if dtype.itemsize == 1 else dtype)
        if dtype in (torch.bool, torch.int16):
            return torch.int32
        return torch.int64 if dtype in (torch.uint16, torch.uint32, torch.uint64) else dtype

    @property
    def bytes(self) -> int:
        """What the busiest rank sends on a ring. Uneven chunks travel padded to the largest."""
        ways = self.source.mesh.size(*self.group)
        piece = math.prod(map(min, self.source.largest_shape(self.shape), self.target.largest_shape(self.shape)))
        piece *= self.wire_dtype.itemsize
        if self.action == "all_reduce":
            return ceil_div(2 * (ways - 1) * piece, ways)
        if self.action == "ppermute":
            return piece if any(start != to for start, to in self.pairs) else 0
        return (ways - 1) * piece if self.communicates else 0

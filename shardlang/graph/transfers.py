"""What one step between two layouts does to the data, in forward and in backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang.language.chunks import ceil_div
from shardlang.language.layout import Layout, Shape
from shardlang.language.sizes import structure

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "ppermute", "send", "broadcast")

# The action for each (source kind, target kind). A step's backward is the step from the dual of its target to the dual
# of its source, so this table gives both directions. A pair that is absent changes only the type.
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
    ("A", "A"): "send",
    ("A", "I"): "broadcast",
    ("I", "A"): "keep_one",
    ("R", "A"): "keep_one",
    ("A", "P"): "keep_one",
}


def action(source: Layout, target: Layout, axis: str) -> str:
    found = _ACTIONS.get((source.kind(axis)[0], target.kind(axis)[0]), "none")
    return "none" if found == "send" and source.holder[axis] == target.holder[axis] else found


@attrs.frozen(cache_hash=True)
class Transfer:
    """One step of a tensor of global `shape` between two layouts that differ on `axes` alone."""

    axes: tuple[str, ...]
    source: Layout
    target: Layout
    shape: Shape = attrs.field(eq=structure)
    dtype: torch.dtype
    reduce_dtype: torch.dtype | None = None
    combine: str = "sum"
    """How an all-reduce combines its terms. Only "sum" has a backward."""
    pairs: tuple[tuple[int, int], ...] = ()
    """The (from, to) positions of a ppermute, row-major over `axes` in mesh order."""
    cast: torch.dtype | None = None
    """The dtype of the result, where a cast is part of the step."""
    rounded: torch.dtype | None = None
    """The lower precision in which an all-gather is sent, if all readers of its result cast to that dtype anyway."""

    @functools.cached_property
    def group(self) -> tuple[str, ...]:
        """The axes that have more than one rank, in mesh order."""
        return self.source.mesh.real(self.axes)

    @functools.cached_property
    def action(self) -> str:
        return action(self.source, self.target, self.axes[0]) if self.group else "none"

    @property
    def communicates(self) -> bool:
        return self.action in COLLECTIVES

    @property
    def changes_stage(self) -> bool:
        return self.source.stages != self.target.stages

    @functools.cached_property
    def dual(self) -> Transfer:
        """The transfer that is the backward of this one."""
        pairs = tuple((to, start) for start, to in self.pairs)
        dtypes: dict[str, Any] = {"dtype": self.cast, "cast": self.dtype} if self.cast else {}
        return attrs.evolve(self, source=self.target.dual, target=self.source.dual, pairs=pairs, rounded=None, **dtypes)

    @functools.cached_property
    def wire_dtype(self) -> torch.dtype:
        """The dtype that is sent. A reduction uses a wider one if Gloo or NCCL cannot reduce the tensor's own."""
        narrow, dtype = sorted((self.dtype, self.cast or self.dtype), key=lambda dtype: dtype.itemsize)
        if self.action not in ("all_reduce", "reduce_scatter"):
            return self.rounded or narrow
        if dtype.is_floating_point and self.combine != "sum":
            return torch.int64 if dtype == torch.float64 else torch.int32
        if dtype.is_floating_point:
            return self.reduce_dtype or (torch.float32 if dtype.itemsize == 1 else dtype)
        if dtype in (torch.bool, torch.int16):
            return torch.int32
        return torch.int64 if dtype in (torch.uint16, torch.uint32, torch.uint64) else dtype

    @functools.cached_property
    def piece_bytes(self) -> int:
        """The bytes of one rank's chunk of the collective's buffer. Uneven chunks are padded to the largest."""
        sizes = map(min, self.source.largest_shape(self.shape), self.target.largest_shape(self.shape))
        return math.prod(sizes) * self.wire_dtype.itemsize

    @property
    def buffer_bytes(self) -> int:
        """The size of the collective's input buffer or of its output buffer, whichever is larger."""
        whole = not self.communicates or self.action in ("all_reduce", "ppermute", "send", "broadcast")
        return self.piece_bytes * (1 if whole else self.source.mesh.size(*self.group))

    @property
    def bytes(self) -> int:
        return bytes_sent([self])


def bytes_sent(transfers: Sequence[Transfer]) -> int:
    """The bytes that the busiest rank sends, with a ring algorithm, for transfers that share one collective."""
    first, piece = transfers[0], sum(transfer.piece_bytes for transfer in transfers)
    ways = first.source.mesh.size(*first.group)
    if first.action == "all_reduce":
        return ceil_div(2 * (ways - 1) * piece, ways)
    if first.action == "ppermute":
        return piece if any(start != to for start, to in first.pairs) else 0
    if first.action in ("send", "broadcast"):
        return piece
    return (ways - 1) * piece if first.communicates else 0

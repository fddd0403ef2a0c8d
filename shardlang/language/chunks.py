"""Computes which indices of a split dimension each rank holds.

Of `n` indices over `k` ranks, each rank in turn takes `ceil(n / k)` until none are left. This is the chunk rule.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from shardlang.language.equal_blocks import EqualBlocks, as_blocks
from shardlang.language.mesh_shape import Coords
from shardlang.language.placement import ONE_BLOCK
from shardlang.language.sizes import cached_by_size, distinct

Ranges = list[tuple[int, int]]


@attrs.frozen(cache_hash=True)
class Split:
    """The split of a dimension over one mesh axis of `ways` ranks.

    The dimension is first divided into blocks in the ratio `blocks`, and each rank holds one chunk of every block.
    """

    axis: str
    ways: int
    blocks: tuple[int, ...] = attrs.field(default=ONE_BLOCK, converter=as_blocks)

    @property
    def pattern(self) -> tuple[tuple[int, ...], int]:
        """Some blocks, and how often they repeat. Unlike `len(blocks)`, this leaves a symbolic count as it is."""
        blocks: Any = self.blocks
        return (ONE_BLOCK, blocks.count) if type(blocks) is EqualBlocks else (blocks, 1)

    @property
    def units(self) -> int:
        """The sum of the blocks, which must divide the dimension."""
        blocks, repeats = self.pattern
        return sum(blocks) * repeats

    def block_sizes(self, n: int) -> list[int]:
        unit = n // sum(self.blocks)
        return [unit * block for block in self.blocks]


Splits = tuple[Split, ...]
"""The splits of one dimension, outermost first: each one cuts the chunks that the one before it made."""


def ceil_div(n: int, k: int) -> int:
    return -(-n // k)


def largest_chunk(n: int, ways: int) -> int:
    """`ceil(n / ways)`. A symbolic `n` gets one trace for the sizes that `ways` divides, and one for the others."""
    return n // ways if n % ways == 0 else n // ways + 1


@cached_by_size
def chunk_size(n: int, split: Split, position: int) -> int:
    """How many of `n` indices the rank at `position` along the split's axis holds."""
    total, unit, (blocks, repeats) = 0, n // split.units, split.pattern
    for block, count in collections.Counter(blocks).items():
        chunk = largest_chunk(block * unit, split.ways)
        total += repeats * count * max(0, min(chunk, block * unit - position * chunk))
    return total


def local_size(n: int, splits: Sequence[Split], coords: Coords) -> int:
    for split in splits:
        n = chunk_size(n, split, coords[split.axis])
    return n


def telling_positions(n: int, split: Split) -> set[int]:
    """A few positions along the axis that cover every chunk size, so that callers need not visit every rank."""
    positions = {0}
    for size in filter(None, (n // split.units * block for block in set(split.pattern[0]))):
        full = split.ways if size % split.ways == 0 else int(size // largest_chunk(size, split.ways))
        positions |= {full, full + 1}
    return {position for position in positions if position < split.ways}


@cached_by_size
def local_sizes(n: int, splits: Splits) -> Collection[int] | None:
    """The distinct local sizes over all ranks, or None if a split's blocks do not divide the chunk that it cuts."""
    sizes = [n]
    for split in splits:
        if any(size % split.units for size in sizes):
            return None
        sizes = distinct(chunk_size(size, split, p) for size in sizes for p in sorted(telling_positions(size, split)))
    return tuple(sizes)


def held_ranges(n: int, splits: Sequence[Split], coords: Coords) -> Ranges:
    """The half-open index ranges that a rank holds, in the order in which it stores them."""
    held = [(0, n)] if n else []
    for split in splits:
        wanted, start = [], 0
        for size in split.block_sizes(sum(b - a for a, b in held)):
            chunk = largest_chunk(size, split.ways)
            first = coords[split.axis] * chunk
            wanted.append((start + min(first, size), start + min(first + chunk, size)))
            start += size
        held = _select(held, wanted)
    return held


def _select(held: Ranges, wanted: Ranges) -> Ranges:
    """The global index ranges found at the positions `wanted`, when the ranges `held` are laid end to end."""
    found: Ranges = []
    index = offset = 0
    for start, stop in wanted:
        while start < stop:
            a, b = held[index]
            if start >= offset + b - a:
                index, offset = index + 1, offset + b - a
                continue
            first, last = a + start - offset, min(b, a + stop - offset)
            start += last - first
            if found and found[-1][1] == first:
                first = found.pop()[0]
            found.append((first, last))
    return found

"""Finds the index ranges of a split dimension that a picture shows, at a cost that does not grow with the mesh."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import attrs

from shardlang.language.chunks import Split, Splits, ceil_div, chunk_size, telling_positions
from shardlang.language.mesh_shape import Coords


@attrs.frozen
class Run:
    """A range of global indices that the ranks at `coords` hold. It begins at `offset` in their local tensor."""

    start: int
    stop: int
    coords: Coords
    offset: int = 0
    block: int | None = None
    """The number of the block that contains it, in the outermost split that has `blocks`."""

    @property
    def size(self) -> int:
        return self.stop - self.start

    def __str__(self) -> str:
        return f"{self.start}:{self.stop}" if self.size else "empty"


def run_at(n: int, splits: Splits, index: int) -> Run:
    """The run that holds an index."""
    at, before, after = index, index, n - index
    coords, blocks = {}, []
    for split in splits:
        sizes, block = split.block_sizes(n), 0
        while at >= sizes[block]:
            at, block = at - sizes[block], block + 1
        chunk = ceil_div(sizes[block], split.ways)
        position, at = divmod(at, chunk)
        before, after = min(before, at), min(after, min(chunk, sizes[block] - position * chunk) - at)
        at += sum(chunk_size(size, Split(split.axis, split.ways), position) for size in sizes[:block])
        n, coords[split.axis] = chunk_size(n, split, position), position
        blocks += [block] * (len(sizes) > 1)
    return Run(index - before, index + after, coords, at - before, blocks[0] if blocks else None)


def shown_runs(n: int, splits: Splits, most: int) -> list[Run | None]:
    """About `most` runs in order, followed by the empty chunks. None marks where some are left out."""
    runs: list[Run | None] = []
    stop = 0
    while stop < n and len(runs) < most:
        runs.append(run := run_at(n, splits, stop))
        stop = run.stop
    if stop < n:
        runs[min(most - 2, 4) :] = [None, run_at(n, splits, n - 1)]
    empty = [Run(n, n, coords) for coords in itertools.islice(_empty(n, splits), 4)]
    return [*runs, *(empty if len(empty) < 4 else [empty[0], None])]


def empty_chunks(n: int, splits: Splits) -> int:
    """How many of the dimension's chunks hold nothing."""
    if not splits:
        return int(n == 0)
    return sum((b - a) * empty_chunks(size, splits[1:]) for a, b, size in _stretches(n, splits[0]))


def _empty(n: int, splits: Splits) -> Iterator[Coords]:
    if not splits:
        yield from [{}] * (n == 0)
        return
    for start, stop, size in _stretches(n, splits[0]):
        for position in range(start, stop) if empty_chunks(size, splits[1:]) else ():
            yield from ({splits[0].axis: position, **inner} for inner in _empty(size, splits[1:]))


def _stretches(n: int, split: Split) -> list[tuple[int, int, int]]:
    """(start, stop, size) for each range of positions along the axis whose chunks all have the same size."""
    edges = [*sorted(telling_positions(n, split)), split.ways]
    return [(start, stop, chunk_size(n, split, start)) for start, stop in itertools.pairwise(edges)]

"""Opens the user's `record_function` ranges again in generated code, while a profiler runs."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from torch.profiler import record_function

from shardlang import compat
from shardlang.graph.nodes import ReshardGroup, Value
from shardlang.graph.profiler_ranges import Ranges, ranges_of, shared_ranges
from shardlang.graph.regions import Entry, Region


class OpenRanges:
    """The ranges that one call has open. If the call raises, they end when this is freed."""

    def __init__(self) -> None:
        self._ranges: Ranges = ()
        self._records: list[record_function] = []

    def become(self, ranges: Ranges) -> None:
        kept = len(shared_ranges(self._ranges, ranges))
        while len(self._records) > kept:
            self._records.pop().__exit__(None, None, None)
        self._records += [record_function(name).__enter__() for name, _ in ranges[kept:]]
        self._ranges = ranges


def open_ranges() -> OpenRanges | None:
    return OpenRanges() if compat.is_profiling() else None


def _around(entry: Entry) -> Ranges:
    nodes = entry.nodes if isinstance(entry, Region) else [entry]
    return functools.reduce(shared_ranges, (ranges_of(node.source) for node in nodes))


def range_changes(entries: Sequence[Entry], stored: Collection[Value], in_region: bool) -> dict[int, Ranges]:
    """The ranges to have open from each index of `entries` on, where they differ from those before.

    Passes move collectives and the views of `stored` values, which would cut a range into several. Those count as part
    of whatever range they land in, unless their own has nothing else.
    """
    own = [_around(entry) for entry in entries]
    # A checkpoint's caller opens the ranges around all of it, and so they do not come again in backward.
    outer = len(functools.reduce(shared_ranges, own)) if in_region and own else 0
    moved = [isinstance(e, ReshardGroup) or all(value in stored for value in e.outputs) for e in entries]
    settled = {(), *(each for ranges, flag in zip(own, moved) if not flag for each in ranges)}
    stays = [not flag or (bool(ranges) and ranges[-1] not in settled) for ranges, flag in zip(own, moved)]
    following: list[Ranges] = [()] * (len(own) + 1)
    for index in reversed(range(len(own))):
        following[index] = own[index] if stays[index] else following[index + 1]
    changes: dict[int, Ranges] = {}
    now: Ranges = ()
    for index, ranges in enumerate([*own, ()]):
        after = following[index][outer:]
        if index < len(own) and (ranges := ranges[outer:]) not in (now, after):
            ranges = shared_ranges(now, after)
        if ranges != now:
            now = changes[index] = ranges
    return changes

"""The user's `record_function` ranges, which a node carries in its source line, so that every pass keeps them."""

from __future__ import annotations

import attrs

from shardlang.errors import Source

Ranges = tuple[tuple[str, int], ...]
"""The open ranges, outermost first. Each has its name, and a number that tells it from others of that name."""


@attrs.frozen(eq=False)
class SourceInRanges(Source):
    """A line that ran inside some ranges. It equals the plain line, so a plan lists a loop's line once."""

    ranges: Ranges

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and (self.file, self.line) == (other.file, other.line)

    __hash__ = Source.__hash__


def ranges_of(source: Source) -> Ranges:
    return source.ranges if isinstance(source, SourceInRanges) else ()


def shared_ranges(first: Ranges, second: Ranges) -> Ranges:
    count = next((i for i, (a, b) in enumerate(zip(first, second)) if a != b), len(second))
    return first[:count]

"""The record of one collective in a plan."""

from __future__ import annotations

import attrs

from shardlang.errors import Source


@attrs.frozen
class Collective:
    """One collective call. `bytes` is what the busiest rank sends, assuming a ring algorithm."""

    kind: str
    axes: tuple[str, ...]
    phase: str
    bytes: int
    line: Source
    reason: str

    @property
    def source(self) -> str:
        """The user's line that caused it, as "file.py:12"."""
        return str(self.line)

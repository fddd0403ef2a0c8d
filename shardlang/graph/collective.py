"""The record of one collective in a plan."""

from __future__ import annotations

import attrs

from shardlang.errors import Source


@attrs.frozen
class Collective:
    """One call that a backend makes. `bytes` is what the busiest rank sends, on a ring."""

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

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

    @property
    def worst_bytes(self) -> int:
        """The most that a rank sends, whatever the tensors' values."""
        return self.bytes

    @property
    def agreed_size(self) -> str:
        """Its size, as far as all its ranks must agree on that."""
        return f"{self.bytes} bytes"


@attrs.frozen
class UnevenCollective(Collective):
    """An all-to-all whose sizes follow values. `bytes` is for an even load."""

    bound: int

    @property
    def worst_bytes(self) -> int:
        return self.bound

    @property
    def agreed_size(self) -> str:
        return "any number of rows"

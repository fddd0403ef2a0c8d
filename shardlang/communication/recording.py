"""`record`, which lists the collectives that really run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import attrs

from shardlang import compat
from shardlang.errors import Source
from shardlang.graph.collective import Collective


@attrs.frozen(eq=False)
class Log:
    """What `record` yields."""

    collectives: list[Collective] = attrs.field(factory=list)
    """The collectives that have run so far, in order."""


logs: list[Log] = []
"""The open logs. All threads share them, because backward on a GPU runs on a thread of its own."""


@contextlib.contextmanager
def record() -> Iterator[Log]:
    """Yields a log whose `collectives` gains a record, like a plan's, for each collective that this process runs.

    It covers forward and backward on every thread, in a `shard_fn` and outside one. A simulated mesh reports the
    collectives of rank 0.
    """
    logs.append(log := Log())
    try:
        yield log
    finally:
        logs.remove(log)


def add_record(kind: str, axes: Sequence[str], bytes: int, reason: str, line: Source | None = None) -> None:
    """Adds a collective to every open log. `line` defaults to the user's line that is running."""
    if logs:
        phase = "backward" if compat.in_backward() else "forward"
        collective = Collective(kind, tuple(axes), phase, bytes, line or Source.here(), reason)
        for log in tuple(logs):
            log.collectives.append(collective)

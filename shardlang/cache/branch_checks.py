"""Checks that ranks which have read their own `V` values, and so may have branched, still run the same collectives."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from shardlang.cache.stages import Stage
from shardlang.cache.trace_call import RankTrace
from shardlang.communication.agreement import Intent, Step, digest
from shardlang.communication.backend import Backend
from shardlang.communication.distributed import Distributed
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph.fingerprint import fingerprint
from shardlang.planning.schedule import collectives
from shardlang.tracing.reads import Read

_ADVICE = (
    "Ranks may branch on their own pieces, but every branch must use the same weights and collectives, and a number "
    "read from a piece may reach only V values.\nMake all ranks take one branch: read sl.all_reduce(flag, axis), type "
    "the batch S(0) in place of V, or give each rank the same kinds of data."
)


def steps_of_stage(stage: Stage, axes: Sequence[str]) -> list[Step]:
    return [
        Step(f"{what} over {axis!r}, for a read", origin=f", at {node.source}")
        for axis in axes
        for what, node in stage.joint_steps.get(axis, ())
    ]


@functools.lru_cache(maxsize=64)
def steps_of_rest(traced: RankTrace, axes: tuple[str, ...]) -> list[Step]:
    """The collectives after the last read, and then a hash of all that the ranks along `axes` compute alike."""
    steps = [
        Step(f"a {c.phase} {c.kind} of {c.bytes} bytes", origin=f" ({c.reason}), at {c.line}")
        for c in collectives(traced.graph)
        if not set(axes).isdisjoint(c.axes)
    ]
    shared = digest([[line for line, _ in fingerprint(traced.checked, axis)] for axis in axes])
    return [*steps, Step("no further collective", shared)]


def check_branches(backend: Backend, name: str, read: Read, axes: tuple[str, ...], steps: Sequence[Step]) -> None:
    """Waits for the processes along `axes`, and raises in all of them unless they have equal `steps`."""
    if isinstance(backend, Distributed):
        try:
            backend.groups[axes].check(Intent(f"{name}() after {read}", steps), read.source)
        except ShardTypeError as error:
            headline, _, *details = str(error).splitlines()
            raise diverged(name, read, [headline, *(line for line in details if line.startswith("Rank "))]) from None


def diverged(name: str, read: Read, details: Sequence[str]) -> ShardTypeError:
    what = f"{name}() reads a V value with {read.what}, and its ranks then go different ways."
    return refuse(what, "\n".join([*details, _ADVICE]), read.source)

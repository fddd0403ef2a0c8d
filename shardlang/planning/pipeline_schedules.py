"""The order in which each rank runs its stages, as the schedules of `torch.distributed.pipelining` give it."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import attrs

from shardlang import compat

SCHEDULES = {
    "1f1b": ("Schedule1F1B", "ScheduleInterleaved1F1B"),
    "gpipe": ("ScheduleGPipe", "ScheduleLoopedBFS"),
    "interleaved": ("Schedule1F1B", "ScheduleInterleaved1F1B"),
    "zero-bubble": ("ScheduleInterleavedZeroBubble", "ScheduleInterleavedZeroBubble"),
}
"""PyTorch's class for ranks that have one stage each, and for ranks that have several."""

_UNITS = {"F": 1, "B": 2, "I": 1, "W": 1}


@attrs.frozen
class Action:
    """One pass of a stage over one microbatch.

    `kind` is F for forward and B for backward. Zero-bubble splits B into I, for the inputs, and W, for the weights.
    """

    kind: str
    stage: int
    microbatch: int


@attrs.frozen
class Timed:
    action: Action
    start: float
    end: float


@functools.lru_cache(maxsize=256)
def orders(schedule: str, ranks: int, stages: int, microbatches: int) -> tuple[tuple[Action, ...], ...]:
    """Each rank's actions, in order.

    If PyTorch's schedule rejects this number of microbatches, the next valid number is used, and the actions of the
    extra microbatches are dropped.
    """
    kind = SCHEDULES[schedule][stages > ranks]
    count = next(
        n for n in itertools.count(max(microbatches, ranks)) if "Interleaved" not in kind or n % (n // ranks) == 0
    )
    found = []
    for order in compat.pipeline_order(kind, ranks, stages, count):
        # Each pass takes the microbatches in order, which keeps the updates of buffers in order too.
        seen: dict[tuple[str, int], Iterator[int]] = collections.defaultdict(itertools.count)
        actions = (Action(letter, stage, next(seen[letter, stage])) for letter, stage in order if letter in _UNITS)
        found.append(tuple(action for action in actions if action.microbatch < microbatches))
    return tuple(found)


def timed(
    by_rank: Sequence[Sequence[Action]],
    seconds: Callable[[Action], float] = lambda action: _UNITS[action.kind],
    delay: Callable[[Action], float] = lambda action: 0,
    ready: Sequence[float] = (),
) -> list[Timed]:
    """Starts each action once its rank is free and its input has come, `delay` after the action that sends it.

    Ranks begin when they are `ready`. The result is in order of ending.
    By default a backward takes twice as long as a forward.
    """
    last = max(action.stage for order in by_rank for action in order)
    queues, free = [collections.deque(order) for order in by_rank], list(ready) or [0.0] * len(by_rank)
    sent: dict[tuple[bool, int, int], float] = {}
    found: list[Timed] = []
    while any(queues):
        before = len(found)
        for rank, queue in enumerate(queues):
            while queue:
                action, forward = queue[0], queue[0].kind == "F"
                source = (forward, action.stage + (-1 if forward else 1), action.microbatch)
                waits = action.kind != "W" and 0 <= source[1] <= last
                if waits and source not in sent:
                    break
                start = max(free[rank], sent[source] if waits else 0)
                free[rank] = start + seconds(queue.popleft())
                found.append(Timed(action, start, free[rank]))
                sent.setdefault((forward, action.stage, action.microbatch), free[rank] + delay(action))
        if len(found) == before:
            raise RuntimeError("This order of a pipeline's actions cannot run: its ranks would wait for each other.")
    return sorted(found, key=lambda each: (each.end, each.action.stage))


@functools.lru_cache(maxsize=256)
def ticks(schedule: str, ranks: int, stages: int, microbatches: int) -> tuple[tuple[Action, ...], ...]:
    """The actions of all ranks, in groups that end together. Ranks exchange a group's results in one batch.

    Every rank posts its sends and receives in this one order, so none can wait for a rank that waits for it.
    """
    ended = timed(orders(schedule, ranks, stages, microbatches))
    return tuple(tuple(each.action for each in group) for _, group in itertools.groupby(ended, lambda each: each.end))

"""`accumulate`: one training step over several microbatches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardlang.api.no_sync import entered
from shardlang.api.pipeline_plan import PipelinePlan
from shardlang.api.plan import Plan
from shardlang.api.put_off import PutOff, on_every_rank
from shardlang.api.step_plan import Rehearsal
from shardlang.api.values import as_sharded, outside_a_trace
from shardlang.errors import public, refuse
from shardlang.planning.pipeline_schedules import SCHEDULES
from shardlang.runtime.pending_gradients import Block, in_no_sync
from shardlang.runtime.sharded import Sharded

_END = object()


class Step:
    """What `accumulate` returns. Call it on a step's microbatches, or ask for its `plan`."""

    def __init__(self, fn: Callable[[Any], Any], schedule: str) -> None:
        self.fn, self.schedule = fn, schedule

    @public
    def __call__(self, batches: Iterable[Any]) -> list[torch.Tensor]:
        block, results, put_off = Block(), [], PutOff(self.schedule)
        for batch, is_last in _marking_the_last(batches):
            with contextlib.nullcontext() if is_last else entered(block):
                with put_off.recording() as recording:
                    loss = self._loss(batch)
                if recording.microbatch is None:
                    loss.backward()
                    loss = loss.detach()
                else:
                    put_off.add(recording, loss)
            results.append(loss)
        put_off.run()
        # The last microbatch may have used none of the weights that the others did.
        for reducer in block.reducers.values():
            reducer.current().reduce()
        return _whole(results)

    @public
    def plan(self, batches: Iterable[Any]) -> Plan:
        """The `Plan` of the whole step, without communicating or changing a gradient.

        It calls `fn` on each microbatch. Every `shard_fn` and parallel module there is planned, and returns zeros.
        """
        rehearsal, results, count, syncs = Rehearsal(), [], 0, not in_no_sync.get()
        put_off = PutOff(self.schedule)
        for count, (batch, is_last) in enumerate(_marking_the_last(batches), 1):
            with rehearsal, contextlib.nullcontext() if is_last and count == 1 else entered(Block()):
                with put_off.recording(runs=False) as recording:
                    loss = self._loss(batch)
                if recording.microbatch is None:
                    results.append(loss.detach())
                else:
                    put_off.add(recording, loss)
                rehearsal.backward(syncs and is_last)
        with rehearsal:
            if put_off.microbatches:
                put_off.rehearse()
            _whole(results)
        if put_off.microbatches:
            others = rehearsal.plan().collectives if rehearsal.plans else []
            return PipelinePlan(put_off.microbatches, self.schedule, others)
        if not rehearsal.plans:
            what = "There is nothing to plan: " + ("fn runs nothing on a mesh." if count else "batches is empty.")
            raise refuse(what, "fn should call a parallel module or a shard_fn on its microbatch.")
        return rehearsal.plan()

    def _loss(self, batch: Any) -> torch.Tensor:
        loss = self.fn(batch)
        if not isinstance(loss, torch.Tensor):
            advice = "Return the loss alone, as in lambda batch: model(**batch).loss."
            raise refuse(
                f"The function of sl.accumulate must return a tensor, but returns a {type(loss).__name__}.", advice
            )
        return loss

    def __repr__(self) -> str:
        return f"<accumulate {getattr(self.fn, '__name__', type(self.fn).__name__)}, {self.schedule}>"


def _marking_the_last(batches: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    outside_a_trace("accumulate")
    if isinstance(batches, Mapping | torch.Tensor | str) or not isinstance(batches, Iterable):
        advice = "Pass a list with one entry for each microbatch, such as x.chunk(4), or [batch] for a single one."
        raise refuse(f"A step takes its microbatches in a list, but got a {type(batches).__name__}.", advice)
    following = next(rest := iter(batches), _END)
    while following is not _END:
        batch, following = following, next(rest, _END)
        yield batch, following is _END


def _whole(losses: list[Any]) -> list[torch.Tensor]:
    """A value that is `V` has no whole, so it stays as its pieces."""
    losses = on_every_rank([as_sharded(loss) if isinstance(loss, DTensor) else loss for loss in losses])
    return [x.full() if isinstance(x, Sharded) and not x.spec.layout.axes("V") else x for x in losses]


@public
def accumulate(fn: Callable[[Any], Any], schedule: str = "1f1b") -> Step:
    """Returns `step`, where `step(batches)` means `for b in batches: fn(b).backward()`.

    Weights' gradients are summed over ranks once, during the last backward. The step returns each microbatch's result,
    detached and whole. `step.plan(batches)` gives its `Plan`.

    If `fn` calls something that has stages, the microbatches run as a pipeline. `fn` is then called on all of them
    first, and the results that it sees have shapes, but no values until the step returns.

    Args:
        fn: Takes one microbatch, and returns its loss. It may call any parallel modules and `shard_fn`s.
        schedule: "1f1b", "gpipe", "interleaved" or "zero-bubble". Without pipeline stages, each is the plain loop.
    """
    if not callable(fn):
        raise refuse(f"sl.accumulate takes a function of one microbatch, but got a {type(fn).__name__}.")
    return Step(fn, schedule_named(schedule))


def schedule_named(schedule: Any) -> str:
    if not isinstance(schedule, str) or (name := "-".join(schedule.lower().replace("_", " ").split())) not in SCHEDULES:
        *others, last = map(repr, SCHEDULES)
        raise refuse(f"schedule must be {', '.join(others)} or {last}, but is {schedule!r}.")
    return name

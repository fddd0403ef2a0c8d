"""`accumulate`: one training step over several microbatches."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.distributed.tensor import DTensor

from shardlang.api.deferred import Deferred, Recording
from shardlang.api.no_sync import entered
from shardlang.api.plan import Plan
from shardlang.api.step_plan import Rehearsal
from shardlang.api.values import as_sharded, outside_a_trace
from shardlang.errors import public, refuse
from shardlang.pipelines.schedules import SCHEDULES
from shardlang.pipelines.step import run_step
from shardlang.runtime.pending_gradients import Block, in_no_sync
from shardlang.runtime.sharded import Sharded, wrap
from shardlang.runtime.spec import Spec

_END = object()


class Step:
    """What `accumulate` returns. Call it on a step's microbatches, or ask for its `plan`."""

    def __init__(self, fn: Callable[[Any], Any], schedule: str) -> None:
        self.fn, self.schedule = fn, schedule

    @public
    def __call__(self, batches: Iterable[Any]) -> list[torch.Tensor]:
        block, results, put_off = Block(), list[Any](), list[list[Deferred]]()
        for batch, is_last in _marking_the_last(batches):
            with contextlib.nullcontext() if is_last else entered(block):
                with Recording() as recording:
                    loss = self._loss(batch)
                if recording.microbatch is None:
                    loss.backward()
                else:
                    put_off.append(recording.finish(loss))
            results.append(loss if recording.microbatch else loss.detach())
        if put_off:
            microbatches: Any = [kept[0].recording.microbatch for kept in put_off]
            _fill(list(itertools.chain(*put_off)), list(itertools.chain(*run_step(microbatches, self.schedule))))
            results = [x.value if type(x) is Deferred else x for x in results]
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
        for count, (batch, is_last) in enumerate(_marking_the_last(batches), 1):
            with rehearsal, contextlib.nullcontext() if is_last and count == 1 else entered(Block()):
                results.append(self._loss(batch).detach())
                rehearsal.backward(syncs and is_last)
        with rehearsal:
            _whole(results)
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


def _on_every_rank(values: Sequence[Any]) -> list[Any]:
    """Sums the scalars that are pending, and sends those of one stage to all. Those of one type share a collective."""
    found, alike = list(values), collections.defaultdict[Spec, list[int]](list)
    for index, x in enumerate(values):
        if isinstance(x, Sharded) and not x.ndim and x.spec.layout.axes("PA"):
            alike[x.spec].append(index)
    for spec, indices in alike.items():
        mesh, whole = values[indices[0]].mesh, spec.layout.with_kind(spec.layout.axes("PA"), "I")
        shards = [torch.cat([x.reshape(-1) for x in own]) for own in zip(*(values[i].shards for i in indices))]
        layout, shapes = attrs.evolve(spec.layout, splits=((),)), [(len(indices),)] * len(shards)
        stacked = wrap(mesh, Spec.of(spec.backend, layout, shapes, spec.dtype, spec.device), shards)
        rows = stacked.in_layout(attrs.evolve(whole, splits=((),))).shards
        for index, own in zip(indices, zip(*map(torch.unbind, rows))):
            found[index] = wrap(mesh, spec.with_layout(whole), own)
    return found


def _fill(deferred: Sequence[Deferred], values: Sequence[Sharded]) -> None:
    """Gives the results of a pipeline their values, as its call would have returned them, but detached."""
    for x, value in zip(deferred, _on_every_rank(values)):
        layout, backend = value.spec.layout, value.spec.backend
        if value.ndim:
            value = value.in_layout(layout := x.result.spec.layout)
        apart = layout.mesh.real(layout.axes("SPA" if backend.kind == "distributed" else "SPAV"))
        x.value, x.recording.microbatch = backend.fan_in(value.shards) if x.plain and not apart else value, None


def _whole(losses: list[Any]) -> list[torch.Tensor]:
    """A value that is `V` has no whole, so it stays as its pieces."""
    losses = _on_every_rank([as_sharded(loss) if isinstance(loss, DTensor) else loss for loss in losses])
    return [x.full() if isinstance(x, Sharded) and not x.spec.layout.axes("V") else x for x in losses]


@public
def accumulate(fn: Callable[[Any], Any], schedule: str = "1f1b") -> Step:
    """Returns `step`, where `step(batches)` means `for b in batches: fn(b).backward()`.

    Weights' gradients are summed over ranks once, during the last backward. The step returns each microbatch's result,
    detached and whole. `step.plan(batches)` gives its `Plan`.

    Args:
        fn: Takes one microbatch, and returns its loss. It may call any parallel modules and `shard_fn`s.
        schedule: "1f1b", "gpipe", "interleaved" or "zero-bubble". Without pipeline stages, each is the plain loop.
    """
    if not callable(fn):
        raise refuse(f"sl.accumulate takes a function of one microbatch, but got a {type(fn).__name__}.")
    if not isinstance(schedule, str) or (name := "-".join(schedule.lower().replace("_", " ").split())) not in SCHEDULES:
        *others, last = map(repr, SCHEDULES)
        raise refuse(f"schedule must be {', '.join(others)} or {last}, but is {schedule!r}.")
    return Step(fn, name)

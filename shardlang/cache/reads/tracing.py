"""Traces a function that reads values. A read is answered from what the call has read already, or is run then."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.cache.reads.branch_checks import diverged, steps_of_stage
from shardlang.cache.reads.call import ReadingCall
from shardlang.cache.reads.rounds import Round
from shardlang.cache.reads.stages import Cutter, Stage
from shardlang.cache.trace_call import RankTrace, local_shapes
from shardlang.errors import refuse
from shardlang.graph.nodes import Graph
from shardlang.language.sizes import NeedsNumbers, resolved
from shardlang.tracing.builder import Trace, active
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.data_dependent.reads import Interrupt, Read, Reads
from shardlang.tracing.patches.install import unpatched
from shardlang.tracing.patches.is_compiling import answered_truly
from shardlang.tracing.tracer import needs_data


class _Waits(Interrupt):
    """A simulated rank's read needs a collective, which the other ranks must first be traced up to."""


class ReadHistory:
    """The integers that a function's traces have read. Those of one line are symbolic once they have changed."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, int], list[int]] = {}
        self._changed: set[str] = set()
        self.needed: set[str] = set()
        """The reads whose numbers themselves the function needs, so that a symbol would only slow tracing."""

    def is_symbolic(self, stage: Stage, numbers: list[int]) -> bool:
        site = stage.read.site
        if self._first.setdefault((site, stage.number), numbers) != numbers:
            self._changed.add(site)
        return site in self._changed and site not in self.needed


class ReadTracing:
    """Makes the traces of one cache entry. Without a `history`, none of the numbers that they read is symbolic."""

    def __init__(self, call: ReadingCall, history: ReadHistory | None = None) -> None:
        self.call, self.history = call, history
        self.waiting: dict[int, Stage] = {}
        """The simulated ranks that are traced up to a read which cannot run yet."""
        self.symbols: dict[str, list[Any]] = {}
        """Those that each read has made."""

    def trace_ranks(self, trace: Callable[[int, Reader], RankTrace]) -> list[RankTrace]:
        """A trace for each local rank. Ranks with equal shapes and answers share one."""
        traces, ranks = dict[int, RankTrace](), range(len(self.call.answers))
        while todo := [rank for rank in ranks if rank not in traces and rank not in self.waiting]:
            reader = Reader(self, todo)
            with contextlib.suppress(_Waits):
                traced = trace(todo[0], reader)
                traces.update(dict.fromkeys(reader.followers(), traced))
        if self.call.mesh.backend.lock_step:
            self._check_simulated_ranks()
        return [traces[rank] for rank in ranks]

    def _check_simulated_ranks(self) -> None:
        """Refuses what would leave real ranks waiting for each other."""
        call = self.call
        for rank, stage in self.waiting.items():
            axis, other = self._obstacle(rank, self.waiting) or ("", 0)
            sides = []
            for each in (rank, other):
                listed = "; ".join(step.what + step.origin for step in _steps(self.waiting.get(each), axis)[:3])
                sides.append(f"Rank {each} has {listed or 'no further read that needs a collective'}.")
            raise diverged(call.name, call.splits.get(rank, (stage.read,))[0], sides)
        for rank, (read, axes) in call.splits.items():
            if others := set(self._line(axes, rank)) - call.splits.keys():
                raise diverged(call.name, read, [f"Rank {min(others)} reads none, so rank {rank} would wait for it."])

    def _line(self, axes: Sequence[str], rank: int) -> list[int]:
        shape = self.call.mesh.backend.shape
        return [shape.rank(coords) for coords in shape.members(shape.coords(rank), axes)]

    def _obstacle(self, rank: int, stages: dict[int, Stage]) -> tuple[str, int] | None:
        """An axis, and a simulated rank along it whose stage does not take the steps that this rank's needs."""
        for axis in stages[rank].joint_steps if self.call.mesh.backend.lock_step else ():
            for other in self._line([axis], rank):
                if stages.get(other) is not stages[rank]:
                    mine, theirs = ([step.what for step in _steps(stages.get(r), axis)] for r in (rank, other))
                    if mine != theirs:
                        return axis, other
        return None

    def run_waiting(self) -> None:
        """Runs the stages of the waiting ranks that have all their partners."""
        call, ready = self.call, dict(sorted(self.waiting.items()))
        while held := [rank for rank in ready if self._obstacle(rank, ready)]:
            ready = {rank: stage for rank, stage in ready.items() if rank not in held}
        if ready:
            self.waiting = {rank: stage for rank, stage in self.waiting.items() if rank not in ready}
            values = [ready[rank].hints if rank in ready else () for rank in range(len(call.answers))]
            call.run(Round(ready, call.body, call.paths, call.mesh), values)


def _steps(stage: Stage | None, axis: str) -> list[Any]:
    return steps_of_stage(stage, [axis], stage.hints) if stage else []


def with_symbolic_reads(call: ReadingCall, history: ReadHistory, make: Callable[[ReadTracing], Any]) -> Any:
    """A new cache entry from `make`. If the function cannot take symbols for what it reads, it gets numbers."""
    tracing, entry = ReadTracing(call, history), None
    try:
        entry = make(tracing)
        if tracing.symbols:
            entry.close()
    except (Exception, NeedsNumbers):
        if call.error or not tracing.symbols:
            raise
        if entry:
            entry.rewind()
    else:
        for site, symbols in tracing.symbols.items():
            # A dimension of 0 or 1 is always pinned.
            if (large := [n for n in symbols if n.as_traced > 1]) and all(type(resolved(n)) is int for n in large):
                history.needed.add(site)
        return entry
    entry = make(ReadTracing(call))
    history.needed.update(tracing.symbols)
    return entry


class Reader:
    """Answers the reads of one trace, which is that of the first of `ranks`."""

    def __init__(self, tracing: ReadTracing, ranks: Sequence[int]) -> None:
        self._tracing, self._call, self._ranks = tracing, tracing.call, ranks
        self.cutter: Cutter

    @contextlib.contextmanager
    def attached(self, trace: Trace, check: Callable[[Graph], Graph], arguments: Sequence[Any]) -> Iterator[None]:
        self.cutter = Cutter(trace, check)
        trace.reads = Reads(self._answer, self._integers, tracers=list(map(weakref.ref, arguments)))
        # What a stage hands on depends on which tracers exist, and that must be the same in every process.
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
            if self._call.error:
                # The function has caught it, which a cached call could not do.
                raise self._call.error
        finally:
            trace.reads = None
            if collects:
                gc.enable()

    def followers(self) -> list[int]:
        """The ranks for which the trace is right so far."""
        call, trace, own = self._call, self.cutter.trace, self._ranks[0]
        if len(self._ranks) == 1:
            return [own]
        tensors = [*call.tensors, *(tensor for tensor, _ in trace.closed_over.values())]

        def course(rank: int) -> Any:
            return local_shapes(tensors, rank), [(answer.stage.alive, answer.key) for answer in call.answers[rank]]

        mine, coords = course(own), call.mesh.backend.coords
        alike = (rank for rank in self._ranks if course(rank) == mine)
        return [rank for rank in alike if all(e.at(coords[rank]) == size for e, size in trace.size_guards.items())]

    @unobserved
    def _answer(self, read: Read) -> torch.Tensor:
        trace, number = self.cutter.trace, len(self.cutter.stages)
        answers = self._call.answers[self._ranks[0]]
        if any(getattr(tensor, "is_placeholder", False) for tensor, _ in trace.closed_over.values()):
            raise needs_data(read.what)
        ran = answers[number].stage if number < len(answers) else None
        if ran and ran.read.site != read.site:
            what = f"{self._call.name}() reached {ran.read} when it was last traced, and now {read} in its place."
            raise refuse(what, "It depends on Python state that it changes. Pass that in as an argument.")
        with _outside(trace):
            stage = self.cutter.cut(read, ran)
            if ran is None:
                self._tracing.waiting.update(dict.fromkeys(self.followers(), stage))
                self._tracing.run_waiting()
        if number == len(answers):
            raise _Waits()
        trace.has_read = True
        stage.expected.extend(answers[number].key)
        with compat.plain_eager():
            # The answer may be the caller's own tensor, and the trace may keep an array of it.
            return answers[number].tensor.clone()

    @unobserved
    def _integers(self, least: int | None) -> list[Any]:
        """The latest answer as a flat list, with a symbol for each number from `least` on if the answer changes."""
        stage, history = self.cutter.stages[-1], self._tracing.history
        numbers = list(stage.expected)
        if history and history.is_symbolic(stage, list(numbers)):
            for index, n in enumerate(numbers):
                if least is None or n >= least:
                    label = f"number {index} of {stage.read}" if len(numbers) > 1 else str(stage.read)
                    numbers[index], stage.expected[index] = self.cutter.trace.sizes.symbol(n, label), None
                    self._tracing.symbols.setdefault(stage.read.site, []).append(numbers[index])
        return numbers


@contextlib.contextmanager
def _outside(trace: Trace) -> Iterator[None]:
    """In the middle of a trace, runs real tensors as the caller of the function would."""
    active.trace = None
    try:
        with compat.plain_eager(), torch.set_grad_enabled(trace.grad_enabled), unpatched(), answered_truly():
            yield
    finally:
        active.trace = trace

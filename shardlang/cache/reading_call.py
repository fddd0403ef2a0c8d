"""One call of a function that reads values: runs each read's stage once, and lets the answers pick the trace."""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.cache.branch_checks import check_branches, diverged, steps_of_rest, steps_of_stage
from shardlang.cache.input_labels import input_labels
from shardlang.cache.stages import Cutter, Place, Stage
from shardlang.cache.trace_call import RankTrace, local_shapes, shards_of
from shardlang.communication.agreement import Step
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph.flow import draws
from shardlang.graph.nodes import Graph
from shardlang.graph.provenance import inputs_read
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.program import Program
from shardlang.runtime.random import RandomState, Streams
from shardlang.signatures.body import Body
from shardlang.tracing.builder import Trace, active
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.patches.install import unpatched
from shardlang.tracing.patches.is_compiling import answered_truly
from shardlang.tracing.reads import Interrupt, Read, Reads
from shardlang.tracing.tracer import needs_data


class _Waits(Interrupt):
    """A simulated rank's read needs a collective, which the other ranks must first be traced up to."""


@attrs.frozen(eq=False)
class Answer:
    tensor: torch.Tensor
    key: Any
    """Equal for equal answers, NaN included."""

    @staticmethod
    def of(tensor: torch.Tensor) -> Answer:
        tensor = tensor.cpu()
        exact = not (tensor.is_floating_point() or tensor.is_complex())
        return Answer(tensor, tensor.tolist() if exact else repr(tensor.tolist()))


class Round:
    """The stages that local ranks run together, by rank. On real ranks that is one; simulated ranks may sit one out."""

    def __init__(self, stages: dict[int, Stage], body: Body, paths: Sequence[str], mesh: Mesh) -> None:
        self.stages, self._body, self._paths, self._backend = stages, body, paths, mesh.backend
        self.first = next(iter(stages.values()))
        self._used = {}
        for stage in set(stages.values()):
            used = inputs_read(stage.graph).union(stage.graph.outputs)
            self._used[stage] = [index for index, value in enumerate(stage.graph.inputs) if value in used]
        self.draws = any(draws(stage.graph) for stage in self._used)

    @functools.cached_property
    def program(self) -> Program:
        backend, first, name = self._backend, self.first, self._body.signature.name
        pruned = {s: attrs.evolve(s.graph, inputs=tuple(s.graph.inputs[i] for i in u)) for s, u in self._used.items()}
        idle = Graph(backend.shape, (), (), ())
        graphs = [pruned[self.stages[rank]] if rank in self.stages else idle for rank in range(len(backend.ranks))]
        labels: list[str] = []
        if len(set(graphs)) == 1:
            labels = input_labels(self._body.function, name, self._paths, [first])
            labels = [labels[index] for index in self._used[first]]
        return Program(backend, graphs, name, labels, False)

    def inputs(self, mesh: Mesh, tensors: Sequence[Any], kept: Sequence[dict[Place, torch.Tensor]]) -> Any:
        """Each local rank's inputs, or None if one of them has no data."""
        columns: dict[int, Sequence[torch.Tensor]] = {}
        inputs: list[list[Any]] = [[] for _ in kept]
        for rank, stage in self.stages.items():
            given, first_taken = [*tensors, *stage.closed_over], len(tensors) + len(stage.closed_over)
            for index in self._used[stage]:
                if index >= first_taken:
                    break
                if id(tensor := given[index]) not in columns:
                    columns[id(tensor)] = shards_of(tensor, mesh)
                if (shard := columns[id(tensor)][rank]).is_meta:
                    return None
                if index < len(tensors):
                    shard = shard.to(stage.graph.inputs[index].device)
                elif not stage.owners[index - len(tensors)]:
                    # The call may overwrite this buffer before backward needs it.
                    shard = shard.clone()
                inputs[rank].append(shard)
            if not kept[rank].keys() >= stage.taken.keys():
                return None
            inputs[rank] += [kept[rank][place] for place in stage.taken]
        return inputs


Path = list[tuple[Round, list[Any]]]
"""The rounds that a call has run, each with the keys of its answers."""


class _Draws(RandomState):
    """The random streams of one call, of which each stage gets its own."""

    def __init__(self, random: RandomState, advances: bool) -> None:
        self._random, self._advances = random, advances
        self._streams: Streams | None = None
        self.stage: tuple[int, int] = (0, 0)

    def next_call(self) -> Streams:
        if self._streams is None:
            random = self._random
            planned = None if self._advances else Streams(random.seed, random.calls + 1, dict(random.whole))
            self._streams = planned or random.next_call()
        streams = self._streams
        return Streams(streams.seed, hash((streams.call, self.stage)), streams.whole)

    def count_call(self) -> None:
        """Counts a call that has drawn nothing here, but may have on a rank that took another branch."""
        if self._streams is None and self._advances and not compat.in_backward():
            self._random.calls += 1


class ReadingCall:
    """What one call has read so far. `runs` is False for a plan, which runs the reads and nothing else."""

    def __init__(self, body: Body, mesh: Mesh | None, tensors: list[Any], runs: bool) -> None:
        self.body, self.name, self._runs, self._given = body, body.signature.name, runs, (mesh, tensors)
        self.mesh: Any = None
        self.path = Path()

    def begin(self, entry: Any) -> None:
        """Takes the mesh and the arguments as `entry` sees them. With DTensors, a later one may need a larger mesh."""
        if self.mesh is not None and self.mesh.backend is entry.backend:
            return
        mesh, self.tensors = entry.enter(*self._given)
        self.mesh, self.path, self.paths = mesh, Path(), entry.paths
        self.random = _Draws(mesh.random, self._runs)
        self.kept: list[dict[Place, torch.Tensor]] = [{} for _ in mesh.backend.ranks]
        self.history: list[list[tuple[Stage, Answer]]] = [[] for _ in mesh.backend.ranks]
        self.waiting: dict[int, Stage] = {}
        self._splits: dict[int, tuple[Read, tuple[str, ...]]] = {}
        """For each local rank that has read a `V` value: its first such read, and the axes to compare along."""
        self._drew = [(0, 0)] * len(self.kept)
        """For each local rank: how many stages have drawn together with the other ranks, and how many alone since."""
        self._compared = False

    def may_use(self, path: Path) -> bool:
        """Whether a trace that was made after the reads of `path` fits all answers so far."""
        return path[: len(self.path)] == self.path

    def follow(self, entry: Any) -> bool:
        """Runs the rest of the entry's reads, and returns False as soon as an answer differs."""
        self.begin(entry)
        with self.sharing_failure():
            return all(self._run(round) == keys for round, keys in entry.path[len(self.path) :])

    @property
    def last_read(self) -> str | None:
        return f"the answer of {self.path[-1][0].first.read}" if self.path else None

    def _run(self, round: Round) -> list[Any]:
        mesh, first = self.mesh, next(iter(round.stages))
        steps = steps_of_stage(round.first, self._splits[first][1]) if first in self._splits else None
        if steps:
            self._compare(steps)
        inputs = None if mesh.backend.kind == "abstract" else round.inputs(mesh, self.tensors, self.kept)
        if round.draws:
            together, alone = self._drew[first]
            self.random.stage = (together, alone + 1) if steps == [] else (together + 1, 0)
            self._drew = [self.random.stage if rank in round.stages else old for rank, old in enumerate(self._drew)]
        outputs = inputs and round.program.run(inputs, self.random, mesh.check_ranks is None or mesh.checks)
        keys = []
        for rank, stage in round.stages.items():
            values, *made = outputs[rank] if outputs else [_assumed(stage.read)]
            kept = self.kept[rank] | dict(zip(stage.kept, made))
            self.kept[rank] = {place: tensor for place, tensor in kept.items() if place in stage.alive}
            self.history[rank].append((stage, answer := Answer.of(values)))
            keys.append(answer.key)
            if stage.varying and rank not in self._splits:
                inputs_vary = [axis for value in stage.checked.inputs for axis in value.layout.axes("V")]
                self._splits[rank] = stage.read, mesh.backend.shape.real([*stage.varying, *inputs_vary])
        self.path.append((round, keys))
        return keys

    def _compare(self, steps: Sequence[Step]) -> None:
        if 0 in self._splits and (self.mesh.check_ranks is None or self.mesh.checks):
            self._compared = True
            check_branches(self.mesh.backend, self.name, *self._splits[0], steps)
            self._compared = False

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:
        """A process that fails after it may have branched tells the others, which would otherwise wait for it."""
        try:
            yield
        except Exception as error:
            if self.mesh is not None and not self._compared:
                with contextlib.suppress(ShardTypeError):
                    self._compare([Step(f"failed with {type(error).__name__}", origin=f": {error}".split("\n")[0])])
                self._compared = True
            raise

    def finish(self, entry: Any) -> Resumed:
        """Prepares for the rest of the call, which `entry` holds."""
        self.random.stage = (max(together for together, _ in self._drew) + 1, 0)
        if self._splits:
            if not self.mesh.backend.lock_step:
                self._compare(steps_of_rest(entry.traces[0], self._splits[0][1]))
            if not entry.draws:
                self.random.count_call()
        return Resumed(entry, self)

    def hand_over(self, rank: int, traced: RankTrace) -> list[torch.Tensor]:
        """The values that the rest of a rank's graph takes from its stages. All others are freed."""
        kept, self.kept[rank] = self.kept[rank], {}
        return [kept[place] for place in traced.taken]

    def explained(self, error: ShardTypeError) -> ShardTypeError:
        """An error about simulated ranks whose traces differ, with its cause if that is a read."""
        if not self.path or not self._splits:
            return error
        details = [line for line in str(error).splitlines() if line.startswith("Rank ")]
        return diverged(self.name, next(iter(self._splits.values()))[0], details)

    def trace_ranks(self, trace: Callable[[int, Reader], RankTrace]) -> list[RankTrace]:
        """A trace for each local rank. Ranks with equal shapes and answers share one."""
        traces: dict[int, RankTrace] = {}
        while todo := [rank for rank in range(len(self.kept)) if rank not in traces and rank not in self.waiting]:
            reader = Reader(self, todo)
            with contextlib.suppress(_Waits), self.sharing_failure():
                traced = trace(todo[0], reader)
                traces.update(dict.fromkeys(reader.followers(), traced))
        self._check_simulated_ranks()
        return [traces[rank] for rank in range(len(traces))]

    def _check_simulated_ranks(self) -> None:
        """Refuses what would leave real ranks waiting for each other."""
        for rank, stage in self.waiting.items():
            axis, other = self._obstacle(rank, self.waiting) or ("", 0)
            sides = []
            for each in (rank, other):
                steps = steps_of_stage(self.waiting[each], [axis]) if each in self.waiting else []
                listed = "; ".join(step.what + step.origin for step in steps[:3])
                sides.append(f"Rank {each} has {listed or 'no further read that needs a collective'}.")
            raise diverged(self.name, self._splits.get(rank, (stage.read,))[0], sides)
        for rank, (read, axes) in self._splits.items() if self.mesh.backend.lock_step else ():
            if others := set(self._line(axes, rank)) - self._splits.keys():
                raise diverged(self.name, read, [f"Rank {min(others)} reads none, so rank {rank} would wait for it."])

    def _line(self, axes: Sequence[str], rank: int) -> list[int]:
        shape = self.mesh.backend.shape
        return [shape.rank(coords) for coords in shape.members(shape.coords(rank), axes)]

    def _obstacle(self, rank: int, stages: dict[int, Stage]) -> tuple[str, int] | None:
        """An axis, and a simulated rank along it whose stage does not take the steps that this rank's needs."""
        for axis, steps in stages[rank].joint_steps.items() if self.mesh.backend.lock_step else ():
            for other in self._line([axis], rank):
                if stages.get(other) is not stages[rank]:
                    theirs = stages[other].joint_steps.get(axis, []) if other in stages else []
                    if [what for what, _ in theirs] != [what for what, _ in steps]:
                        return axis, other
        return None

    def run_waiting(self) -> None:
        """Runs the stages of the waiting ranks that have all their partners."""
        ready = dict(sorted(self.waiting.items()))
        while held := [rank for rank in ready if self._obstacle(rank, ready)]:
            ready = {rank: stage for rank, stage in ready.items() if rank not in held}
        if ready:
            self.waiting = {rank: stage for rank, stage in self.waiting.items() if rank not in ready}
            self._run(Round(ready, self.body, self.paths, self.mesh))


@attrs.frozen(eq=False)
class Resumed:
    """Stands for a cache entry in one call, whose reads have run."""

    entry: Any
    call: ReadingCall

    def __getattr__(self, name: str) -> Any:
        return getattr(self.entry, name)

    def enter(self, mesh: Mesh | None, tensors: list[Any]) -> tuple[Mesh, list[Any]]:
        return self.call.mesh, self.call.tensors

    def run(self, mesh: Mesh, tensors: list[Any]) -> Any:
        return self.entry.run(mesh, tensors, self.call)


class Reader:
    """Answers the reads of one trace, of the first of `ranks`: from the call's history, or by running the stage."""

    def __init__(self, call: ReadingCall, ranks: Sequence[int]) -> None:
        self._call, self._ranks = call, ranks
        self.cutter: Cutter

    @contextlib.contextmanager
    def attached(self, trace: Trace, check: Callable[[Graph], Graph], arguments: Sequence[Any]) -> Iterator[None]:
        self.cutter, trace.reads = Cutter(trace, check), Reads(self._answer, tracers=list(map(weakref.ref, arguments)))
        # What a stage hands on depends on which tracers exist, and that must be the same in every process.
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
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
            return local_shapes(tensors, rank), [(stage, answer.key) for stage, answer in call.history[rank]]

        mine, coords = course(own), call.mesh.backend.coords
        fits = (r for r in self._ranks if all(e.at(coords[r]) == size for e, size in trace.size_guards.items()))
        return [rank for rank in fits if course(rank) == mine]

    @unobserved
    def _answer(self, read: Read) -> torch.Tensor:
        call, trace, number = self._call, self.cutter.trace, len(self.cutter.stages)
        history = call.history[self._ranks[0]]
        if any(getattr(tensor, "is_placeholder", False) for tensor, _ in trace.closed_over.values()):
            raise needs_data(read.what)
        ran = history[number][0] if number < len(history) else None
        with _outside(trace):
            stage = self.cutter.cut(read, ran)
            if ran is None:
                call.waiting.update(dict.fromkeys(self.followers(), stage))
                call.run_waiting()
            elif ran.outline != stage.outline:
                what = f"{call.name}() does not reach {read.what} in the same way each time that it is traced."
                raise refuse(what, "It depends on Python state that it changes. Pass that in as an argument.")
        if number == len(history):
            raise _Waits()
        return history[number][1].tensor


@contextlib.contextmanager
def _outside(trace: Trace) -> Iterator[None]:
    """In the middle of a trace, runs real tensors as the caller of the function would."""
    active.trace = None
    try:
        with compat.plain_eager(), torch.set_grad_enabled(trace.grad_enabled), unpatched(), answered_truly():
            yield
    finally:
        active.trace = trace


def _assumed(read: Read) -> torch.Tensor:
    if read.assumed is None:
        raise refuse(
            f"{read.what} needs a tensor's values, and an abstract mesh or a meta tensor has none.",
            "Plan a small model with real tensors on sl.Mesh.simulated(...), or pass the number in as an argument.",
            read.source,
        )
    return torch.tensor(read.assumed, device="cpu")

"""What one call has read so far, and which cached traces fit that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang.cache.reads.branch_checks import check_branches, diverged, steps_of_rest, steps_of_stage
from shardlang.cache.reads.rounds import Answer, Draws, Round, StandIn
from shardlang.cache.reads.stages import Place
from shardlang.cache.trace_call import RankTrace
from shardlang.communication.agreement import Step
from shardlang.errors import ShardTypeError, refuse
from shardlang.language.sizes import Values, at_sizes
from shardlang.runtime.mesh import Mesh
from shardlang.signatures.body import Body
from shardlang.tracing.data_dependent.reads import Read

_GIVE_VALUES = (
    "Pass the batch as plain tensors with data. If the read follows from weights, plan on sl.Mesh.simulated(...)."
)


class ReadingCall:
    """One call of a function that may read values. `runs` is False for a plan, which runs the reads and no more."""

    def __init__(self, body: Body, mesh: Mesh | None, tensors: list[Any], runs: bool) -> None:
        self.body, self.name, self.runs, self._given = body, body.signature.name, runs, (mesh, tensors)
        self.mesh: Any = None
        self.rounds: list[Round] = []
        self.splits: dict[int, tuple[Read, tuple[str, ...]]] = {}
        """For each local rank that has read a `V` value: its first such read, and the axes to compare along."""
        self.error: Exception | None = None
        """What a stage raised. No later trace may run that stage again."""
        self._compared = False
        self._assumed: Read | None = None
        """The latest read that had no data, and was given its assumed answer."""

    def begin(self, entry: Any) -> None:
        """Takes the mesh and the arguments as `entry` sees them. With DTensors, a later one may need a larger mesh."""
        if self.mesh is not None and self.mesh.backend is entry.backend:
            return
        mesh, self.tensors = entry.enter(*self._given)
        self.mesh, self.paths, self.rounds, self.splits = mesh, entry.paths, [], {}
        self.random = Draws(mesh.random, self.runs)
        self._stand_in = StandIn.of(mesh) if mesh.backend.kind == "abstract" else None
        self.kept: list[dict[Place, torch.Tensor]] = [{} for _ in mesh.backend.ranks]
        self.answers: list[list[Answer]] = [[] for _ in mesh.backend.ranks]
        self._drew = [(0, 0)] * len(self.kept)
        """For each local rank: how many stages have drawn together with the other ranks, and how many alone since."""

    def follow(self, entry: Any, tensors: Sequence[Any], values: Sequence[Values]) -> list[Values] | str | None:
        """Runs those of the entry's reads that have not run, for as long as the answers are ones that it admits.

        `values` has each local rank's values for the symbols of the arguments. Returns them with those of the reads,
        or the name of some state that has changed since the entry was traced, or None if an answer does not fit.
        """
        values = list(values)
        if len(entry.rounds) < len(self.rounds):
            return None
        for round, ran in zip(entry.rounds, self.rounds):
            if not (round.repeats(ran) and self._admits(entry, round, values)):
                return None
        if changed := entry.stale(tensors):
            return changed
        self.begin(entry)
        for round in entry.rounds[len(self.rounds) :]:
            self.run(round, values)
            if not self._admits(entry, round, values):
                return None
        return values

    def _admits(self, entry: Any, round: Round, values: list[Values]) -> bool:
        for rank, stage in round.stages.items():
            found, expected = self.answers[rank][stage.number].key, stage.expected
            if found == expected:
                continue
            if len(found) != len(expected) or any(n != m for n, m in zip(found, expected) if m is not None):
                return False
            values[rank] += tuple([n for n, m in zip(found, expected) if m is None])
            if not entry.traces[rank].sizes.admits(values[rank]):
                return False
        return True

    def rounds_of(self, traces: Sequence[RankTrace]) -> list[Round]:
        """The rounds that have run, with the stages of these traces in place of any that came from others."""
        rounds = []
        for ran in self.rounds:
            own = {rank: traces[rank].stages[stage.number] for rank, stage in ran.stages.items()}
            rounds.append(ran if own == ran.stages else Round(own, self.body, self.paths, self.mesh))
        return rounds

    @property
    def last_read(self) -> str | None:
        return f"the answer of {self.rounds[-1].first.read}" if self.rounds else None

    def run(self, round: Round, values: Sequence[Values]) -> None:
        """Runs one round, in which each local rank's symbols have `values`."""
        mesh, first = self.mesh, next(iter(round.stages))
        if self.error:
            raise self.error
        try:
            steps = steps_of_stage(round.first, self.splits[first][1], values[first]) if first in self.splits else None
            if steps:
                self._compare(steps)
            if round.draws:
                together, alone = self._drew[first]
                self.random.stage = (together, alone + 1) if steps == [] else (together + 1, 0)
                self._drew = [self.random.stage if r in round.stages else old for r, old in enumerate(self._drew)]
            if mesh.backend.kind == "abstract":
                outputs = self._stand_in and self._stand_in.run(round, self.tensors, values[0], self.random)
            else:
                inputs = round.inputs(mesh, self.tensors, self.kept)
                outputs = inputs and round.program_at(values).run(inputs, self.random, mesh.checks)
        except Exception as error:
            self.error = error
            raise
        for rank, stage in round.stages.items():
            answer, *made = outputs[rank] if outputs else [_assumed(stage.read, values[rank])]
            kept = self.kept[rank] | dict(zip(stage.kept, made))
            self.kept[rank] = {place: tensor for place, tensor in kept.items() if place in stage.alive}
            self.answers[rank].append(Answer.of(stage, answer))
            if stage.varying and rank not in self.splits:
                self.splits[rank] = stage.read, stage.varying
        self.rounds.append(round)
        self._assumed = self._assumed if outputs or round.first.read.assumed is True else round.first.read

    def _compare(self, steps: Sequence[Step]) -> None:
        if 0 in self.splits and self.mesh.checks:
            self._compared = True
            check_branches(self.mesh.backend, self.name, *self.splits[0], steps)
            self._compared = False

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:
        """A process that fails after it may have branched tells the others, which would otherwise wait for it."""
        try:
            yield
        except Exception as error:
            if not self._compared:
                with contextlib.suppress(ShardTypeError):
                    self._compare([Step(f"failed with {type(error).__name__}", origin=f": {error}".split("\n")[0])])
            self.error = None
            if self._assumed and not isinstance(error, ShardTypeError):
                what = f"{_lacks_values(self._assumed)} With the answer that a plan assumes, {self.name}() fails."
                raise refuse(what, f"{type(error).__name__}: {error}\n{_GIVE_VALUES}", self._assumed.source) from error
            raise

    def finish(self, entry: Any, sized: Any, values: Sequence[Values]) -> Resumed:
        """Prepares for the rest of the call. `sized` is `entry` with the `values` of its symbols."""
        self.random.stage = (max(together for together, _ in self._drew) + 1, 0)
        if self.splits:
            if not self.mesh.backend.lock_step:
                self._compare(steps_of_rest(entry.traces[0], self.splits[0][1], values[0]))
            if not entry.draws:
                self.random.count_call()
        return Resumed(sized, self)

    def hand_over(self, rank: int, places: Sequence[Place]) -> list[torch.Tensor]:
        """The values that the rest of a rank's graph takes from its stages. All others are freed."""
        kept, self.kept[rank] = self.kept[rank], {}
        return [kept[place] for place in places]

    @contextlib.contextmanager
    def explaining_differences(self) -> Iterator[None]:
        """Names the read as the cause, if it is, of an error about simulated ranks whose traces differ."""
        try:
            yield
        except ShardTypeError as error:
            if not self.splits:
                raise
            details = [line for line in str(error).splitlines() if line.startswith("Rank ")]
            raise diverged(self.name, next(iter(self.splits.values()))[0], details) from None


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


def _lacks_values(read: Read) -> str:
    return f"{read.what} needs a tensor's values, and a meta tensor or a value on an abstract mesh has none."


def _assumed(read: Read, values: Values) -> torch.Tensor:
    if read.assumed is None:
        raise refuse(_lacks_values(read), _GIVE_VALUES, read.source)
    return torch.tensor(at_sizes(read.assumed, values), device="cpu")

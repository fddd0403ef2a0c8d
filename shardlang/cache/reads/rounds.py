"""Runs the stages of one read, and holds what they answer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.cache.input_labels import input_labels
from shardlang.cache.reads.stages import Place, Stage
from shardlang.cache.trace_call import shards_of
from shardlang.graph.flow import draws
from shardlang.graph.nodes import Graph
from shardlang.graph.provenance import inputs_read
from shardlang.language import limits
from shardlang.language.sizes import Values
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.program import Program
from shardlang.runtime.random import RandomState, Streams
from shardlang.signatures.body import Body


@attrs.frozen(eq=False)
class Answer:
    stage: Stage
    tensor: torch.Tensor
    key: list[Any]
    """Its elements, with floats as text, so that a NaN equals itself."""

    @staticmethod
    def of(stage: Stage, tensor: torch.Tensor) -> Answer:
        tensor = tensor.cpu()
        numbers = tensor.flatten().tolist() if tensor.ndim else [tensor.item()]
        return Answer(stage, tensor, [repr(numbers)] if tensor.is_floating_point() or tensor.is_complex() else numbers)


class Round:
    """The stages that local ranks run together, by rank. On real ranks that is one; simulated ranks may sit one out."""

    def __init__(self, stages: dict[int, Stage], body: Body, paths: Sequence[str], mesh: Mesh) -> None:
        self.stages, self.body, self.paths, self._backend = stages, body, paths, mesh.backend
        self.first = next(iter(stages.values()))
        self._sized: dict[tuple[Values, ...], Program] = {}

    def repeats(self, ran: Round) -> bool:
        """Whether a call that has run `ran`, which may be of another trace, has all that this round would give."""
        return self is ran or (
            self.stages.keys() == ran.stages.keys()
            and all(stage.repeats(ran.stages[rank]) for rank, stage in self.stages.items())
        )

    @functools.cached_property
    def _used(self) -> dict[Stage, list[int]]:
        """The inputs that each stage reads. Most stages read few of a model's weights."""
        used = {stage: inputs_read(stage.graph).union(stage.graph.outputs) for stage in set(self.stages.values())}
        return {stage: [i for i, value in enumerate(stage.graph.inputs) if value in own] for stage, own in used.items()}

    @functools.cached_property
    def draws(self) -> bool:
        return any(draws(stage.checked) for stage in self._used)

    @functools.cached_property
    def program(self) -> Program:
        backend, name = self._backend, self.body.signature.name
        pruned = {s: attrs.evolve(s.graph, inputs=tuple(s.graph.inputs[i] for i in u)) for s, u in self._used.items()}
        idle = Graph(backend.shape, (), (), ())
        graphs = [pruned[self.stages[rank]] if rank in self.stages else idle for rank in range(len(backend.ranks))]
        labels: list[str] = []
        if len(set(graphs)) == 1:
            labels = input_labels(self.body.function, name, self.paths, [self.first])
            labels = [labels[index] for index in self._used[self.first]]
        return Program(backend, graphs, name, labels, False)

    def program_at(self, values: Sequence[Values]) -> Program:
        if not any(stage.is_symbolic for stage in self._used):
            return self.program
        if (program := self._sized.get(key := tuple(values))) is None:
            if len(self._sized) >= limits.CACHED_TRACES:
                self._sized.clear()
            program = self._sized[key] = self.program.at(key)
        return program

    def operands(self, tensors: Sequence[Any]) -> list[Any]:
        """Those of a call's arguments and closed-over tensors that it reads."""
        given = {stage: [*tensors, *stage.closed_over] for stage in self._used}
        return [own[index] for stage, own in given.items() for index in self._used[stage] if index < len(own)]

    def inputs(self, mesh: Mesh, tensors: Sequence[Any], kept: Sequence[dict[Place, torch.Tensor]]) -> Any:
        """Each local rank's inputs, or None if one of them has no data."""
        columns: dict[int, Sequence[torch.Tensor]] = {}
        inputs: list[list[Any]] = [[] for _ in kept]
        for rank, stage in self.stages.items():
            for index in self._used[stage]:
                if (outer := index - len(tensors)) >= len(stage.closed_over):
                    if (shard := kept[rank].get(stage.places_taken[outer - len(stage.closed_over)])) is None:
                        return None
                else:
                    if id(tensor := tensors[index] if outer < 0 else stage.closed_over[outer]) not in columns:
                        columns[id(tensor)] = shards_of(tensor, mesh)
                    if (shard := columns[id(tensor)][rank]).is_meta:
                        return None
                    if outer < 0:
                        shard = shard.to(stage.graph.inputs[index].device)
                    elif not stage.owners[outer]:
                        # The call may overwrite this buffer before backward needs it.
                        shard = shard.clone()
                inputs[rank].append(shard)
        return inputs


class StandIn:
    """Runs an abstract mesh's stages on simulated ranks, if all that they read are plain tensors with data."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = Mesh.simulated(mesh.shape, device="cpu")
        self._kept: list[dict[Place, torch.Tensor]] = [{} for _ in range(mesh.size)]

    @staticmethod
    def of(mesh: Mesh) -> StandIn | None:
        return StandIn(mesh) if mesh.size <= limits.SIMULATED_RANKS and mesh.device.type == "cpu" else None

    def run(self, round: Round, tensors: Sequence[Any], values: Values, random: RandomState) -> Any:
        """The outputs of the one rank that an abstract mesh has, in a list, or None."""
        stage, ranks = round.first, range(len(self._kept))
        everyones = Round(dict.fromkeys(ranks, stage), round.body, round.paths, self._mesh)
        if (inputs := everyones.inputs(self._mesh, tensors, self._kept)) is None:
            return None
        outputs = everyones.program_at([values] * len(ranks)).run(inputs, random, False)
        for kept, own in zip(self._kept, outputs):
            kept.update(zip(stage.kept, own[1:]))
        return outputs[:1]


class Draws(RandomState):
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
        # The first draws are those of a call with no reads, which another rank may be making.
        return (
            streams if self.stage == (1, 0) else Streams(streams.seed, hash((streams.call, self.stage)), streams.whole)
        )

    def count_call(self) -> None:
        """Counts a call that has drawn nothing here, but may have on a rank that took another branch."""
        if self._streams is None and self._advances and not compat.in_backward():
            self._random.calls += 1

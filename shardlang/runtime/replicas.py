"""Refuses a value on a simulated mesh whose replicas a write has made different."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from shardlang import compat
from shardlang.communication.backend import Backend
from shardlang.communication.checksums import are_close, sketch, tolerances
from shardlang.errors import refuse
from shardlang.graph.nodes import Graph
from shardlang.graph.provenance import inputs_read


class ReplicaCheck:
    """Compares the replicas of a program's `I` and `R` inputs whenever their version counters have moved.

    A write through `.data` moves no counter, so the 1st, 2nd, 4th call and so on compare them all.
    """

    def __init__(self, backend: Backend, graphs: Sequence[Graph], labels: Sequence[str]) -> None:
        self._calls, self._seen = 0, dict[int, object]()
        grid, read = backend.shape, inputs_read(graphs[0])
        self._places = {rank: place for place, rank in enumerate(backend.ranks)}
        lines = {a: [line for line in grid.groups([a]) if set(line) <= set(self._places)] for a in grid.real(grid.axes)}
        self._inputs = [
            (index, label, [(axis, line) for axis in axes for line in lines[axis]])
            for index, (label, value) in enumerate(zip(labels, graphs[0].inputs))
            if value in read and (axes := grid.real(value.layout.axes("IR")))
        ]

    def __call__(self, inputs: Sequence[Sequence[torch.Tensor]]) -> None:
        """`inputs` has each rank's local tensors."""
        is_due = not self._calls & (self._calls + 1)
        for index, label, lines in self._inputs:
            shards = [own[index] for own in inputs]
            versions = [0 if shard.is_inference() else compat.version(shard) for shard in shards]
            state = id(shards[0]), versions
            if is_due or (any(versions) and self._seen.get(index) != state):
                self._compare(shards, label, lines)
                self._seen[index] = state
        self._calls += 1

    def _compare(self, shards: Sequence[torch.Tensor], label: str, lines: Sequence[tuple[str, list[int]]]) -> None:
        if shards[0].is_meta or shards[0].layout != torch.strided:
            return
        # PyTorch cannot compare the narrowest dtypes. Their sketches are made in float64.
        has_equal = shards[0].itemsize > 1 and shards[0].dtype != torch.complex32
        with compat.plain_eager():
            for axis, (first, *others) in lines:
                for other in others:
                    a, b = shards[self._places[first]], shards[self._places[other]]
                    if a.data_ptr() == b.data_ptr() or (has_equal and torch.equal(a, b)):
                        continue
                    if not are_close(sketch(a), sketch(b), *tolerances(a, self._calls)):
                        raise refuse(
                            f"{label[0].upper()}{label[1:]} is taken as whole along {axis!r}, but its "
                            f"values differ on ranks {first} and {other}.",
                            "Write the same to each of its .shards, or make them equal with sl.broadcast_.\n"
                            f"Pieces that may differ are <{axis}: V>.",
                        )

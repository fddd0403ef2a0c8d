"""`Plan`: every collective that a call runs, and why."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from shardlang.display.text import plan_table
from shardlang.graph.nodes import Graph, Op
from shardlang.planning.schedule import schedule
from shardlang.runtime.backend import Backend
from shardlang.runtime.codegen import generate


@attrs.frozen
class Collective:
    """One call that a backend makes. `bytes` is what the busiest rank sends, on a ring."""

    kind: str
    axes: tuple[str, ...]
    phase: str
    bytes: int
    source: str
    reason: str


def _collectives(graph: Graph) -> list[Collective]:
    return [
        Collective(
            s.transfer.action, s.transfer.group, s.phase, s.transfer.bytes, str(s.node.source), s.reason
        )
        for s in schedule(graph)
        if s.transfer.communicates
    ]


class Plan:
    """What a call of a `shard_fn` does on its mesh. `str(plan)` is a table of its collectives.

    `collectives` lists them in order: forward, and then the backward of every result that has a gradient.
    `fallbacks` names the ops that run gathered for want of a rule, and `dropped` the axes that the mesh lacks.
    """

    def __init__(self, name: str, backend: Backend, graphs: Sequence[Graph], dropped: Sequence[str]) -> None:
        self.name, self.dropped, self._backend = name, tuple(dropped), backend
        # With ragged pieces, the plan is that of the rank that sends the most.
        listed = {graph: _collectives(graph) for graph in dict.fromkeys(graphs)}
        self.graph = max(listed, key=lambda graph: sum(collective.bytes for collective in listed[graph]))
        self._coords = backend.coords[graphs.index(self.graph)]
        self.collectives = listed[self.graph]
        self.fallbacks = [
            f"{n.name} at {n.source}" for n in self.graph.nodes if isinstance(n, Op) and n.fallback
        ]

    @functools.cached_property
    def code(self) -> str:
        """One rank's generated source."""
        return generate(self.graph, self._backend, self._coords, self.name).source

    def __repr__(self) -> str:
        title = f"{self.name}() on {self._backend.shape}"
        return plan_table(
            title, [attrs.astuple(c, recurse=False) for c in self.collectives], self.fallbacks, self.dropped
        )

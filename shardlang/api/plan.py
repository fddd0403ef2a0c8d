"""`Plan`: every collective that a call runs, and why."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from shardlang.display.text import plan_table
from shardlang.graph.nodes import Graph, Op
from shardlang.planning.schedule import collectives
from shardlang.runtime.backend import Backend
from shardlang.runtime.codegen import generate


class Plan:
    """What a call of a `shard_fn` does on its mesh. `str(plan)` is a table of its collectives.

    `collectives` lists them in order: forward, and then the backward of every result that has a gradient.
    `fallbacks` names the ops that run gathered for want of a rule, and `dropped` the axes that the mesh lacks.
    """

    def __init__(self, name: str, backend: Backend, graphs: Sequence[Graph], dropped: Sequence[str]) -> None:
        self.name, self.dropped, self._backend = name, tuple(dropped), backend
        # With ragged pieces, the plan is that of the rank that sends the most.
        listed = {graph: collectives(graph) for graph in dict.fromkeys(graphs)}
        self.graph = max(listed, key=lambda graph: sum(collective.bytes for collective in listed[graph]))
        self._coords = backend.coords[graphs.index(self.graph)]
        self.collectives = listed[self.graph]
        self.fallbacks = [f"{n.name} at {n.source}" for n in self.graph.nodes if isinstance(n, Op) and n.fallback]

    @functools.cached_property
    def code(self) -> str:
        """One rank's generated source."""
        return generate(self.graph, self._backend, self._coords, self.name).source

    def __repr__(self) -> str:
        title = f"{self.name}() on {self._backend.shape}"
        return plan_table(title, self.collectives, self.fallbacks, self.dropped)

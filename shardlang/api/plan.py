"""`Plan`: every collective that a call runs, and why."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from shardlang.api.estimate import Estimate, PerAxis, estimate
from shardlang.codegen.python import generate
from shardlang.communication.backend import Backend
from shardlang.display.listing import Listing, listing
from shardlang.display.plan_html import plan_html
from shardlang.display.plan_text import plan_text
from shardlang.graph.nodes import Graph, Op
from shardlang.planning.peak_memory import peak_bytes
from shardlang.planning.schedule import collectives


class Plan:
    """What a call of a `shard_fn` does on its mesh. Print it, or let a notebook draw it.

    `collectives` lists the collectives in order: those of forward, and then those of a backward from every result that
    has a gradient. `fallbacks` names the ops that have no sharding rule, and so run on gathered operands. `dropped`
    names the axes that a signature mentions and the mesh does not have.
    """

    def __init__(
        self,
        name: str,
        backend: Backend,
        graphs: Sequence[Graph],
        dropped: Sequence[str],
        checked: Sequence[Graph] = (),
    ) -> None:
        self.name, self.dropped, self._backend = name, tuple(dropped), backend
        # With ragged pieces, the plan is that of the rank that sends the most.
        listed = {graph: collectives(graph) for graph in dict.fromkeys(graphs)}
        self.graph = max(listed, key=lambda graph: sum(collective.bytes for collective in listed[graph]))
        index = graphs.index(self.graph)
        self._coords, self._checked = backend.coords[index], (checked or graphs)[index]
        self.collectives = listed[self.graph]
        self.fallbacks = [f"{n.name} at {n.source}" for n in self.graph.nodes if isinstance(n, Op) and n.fallback]

    @functools.cached_property
    def code(self) -> str:
        """One rank's generated source."""
        return generate(self.graph, self._backend, self._coords, self.name).source

    @functools.cached_property
    def peak_bytes(self) -> int:
        """An estimate of the most memory that the first rank holds during one forward and backward.

        It counts arguments, their gradients, saved activations and the collectives' buffers, and leaves out
        optimiser state and kernels' scratch space.
        """
        return peak_bytes(self.graph)

    def estimate(self, bandwidth: PerAxis, latency: PerAxis = 0.0) -> Estimate:
        """The seconds that the collectives take, one after another, each on a ring.

        It leaves out compute, overlap, congestion, and the trees that NCCL uses for small messages, so it ranks
        meshes and does not predict a step's time.

        Args:
            bandwidth: Bytes a second that one rank can send: one number, or a dict of one for each axis.
            latency: Seconds for one hop of a ring, in the same form.
        """
        return estimate(self._backend.shape, self.collectives, bandwidth, latency)

    @functools.cached_property
    def _listing(self) -> Listing:
        return listing(self.name, self._checked, self.collectives, self.dropped, self.peak_bytes)

    def __repr__(self) -> str:
        return plan_text(self._listing)

    def _repr_html_(self) -> str:
        return plan_html(self._listing)

"""`Plan`: every collective that a call runs, and why."""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping, Sequence

import attrs

from shardlang.api.estimate import Estimate, PerAxis, estimate
from shardlang.codegen.python import generate
from shardlang.communication.backend import Backend
from shardlang.display.listing import Costs, Listing, listing
from shardlang.display.notes import fallback_note, waste_note
from shardlang.display.plan_html import plan_html
from shardlang.display.plan_text import plan_text
from shardlang.errors import public
from shardlang.graph.nodes import Graph, Op
from shardlang.planning.schedule import collectives
from shardlang.planning.stages import as_run_by, stage_axes
from shardlang.planning.waste import repeated_work, whole_tensors
from shardlang.planning.work import Work, work
from shardlang.simulation.calls import Call, Microbatch, at_stage
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.memory import peak_memory
from shardlang.simulation.results import Simulation
from shardlang.simulation.step import simulate


class Plan:
    """What a call of a `shard_fn` does on its mesh. Print it, or let a notebook draw it.

    `collectives` lists the collectives in order: those of forward, and then those of a backward from every result that
    has a gradient. `fallbacks` names the ops that run on gathered operands, because they have no sharding rule or their
    rule cannot keep a split. `dropped` names the axes that a signature mentions and the mesh does not have.
    """

    reads: tuple[str, ...] = ()
    """The places at which the function reads a tensor's values, in order. The plan is that of this call's answers."""

    symbolic_sizes: Mapping[str, int] = types.MappingProxyType({})
    """The sizes that are symbolic in this call's trace, such as "x.shape[1]", each with its value in this call."""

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
        self.fallbacks = [
            fallback_note(n) for n in self._checked.nodes if isinstance(n, Op) and (n.fallback or n.gathered)
        ]

    @functools.cached_property
    def code(self) -> str:
        """One rank's generated source."""
        (graph,) = as_run_by([self.graph], [self._coords])
        return generate(graph, self._backend, self._coords, self.name).source

    @functools.cached_property
    def peak_bytes(self) -> int:
        """An estimate of the most memory that a rank holds during one forward and backward.

        It counts arguments, their gradients, saved activations and the collectives' buffers, and leaves out
        optimiser state and kernels' scratch space.
        """
        return max(peak_memory(step).total for step in self._steps_by_stage)

    @functools.cached_property
    def _steps_by_stage(self) -> list[Sequence[Microbatch]]:
        """The step as the first rank of each stage runs it."""
        graphs = {call.graph for microbatch in self._step for call in microbatch.calls}
        mesh = self.graph.mesh
        if not (axes := mesh.real([axis for graph in graphs for axis in stage_axes(graph)])):
            return [self._step]
        return [at_stage(self._step, coords) for coords in mesh.members(mesh.coords(0), axes)]

    @functools.cached_property
    def _step(self) -> Sequence[Microbatch]:
        return [Microbatch((Call.of(self.graph),))]

    @functools.cached_property
    def _work(self) -> Work:
        return work(self._checked)

    @property
    def flops(self) -> int:
        """The busiest rank's floating-point operations, over forward, recomputation and backward.

        Matrix products, convolutions and attention count, and other ops do not.
        """
        return self._work.flops

    @property
    def redundancy(self) -> float:
        """The floating-point operations of all ranks together, over those of one device. It is 1.0 at best."""
        return self._work.redundancy

    @functools.cached_property
    def waste(self) -> list[str]:
        """The lines at which ranks repeat much work, or each hold the same large tensor."""
        return [
            *map(waste_note, repeated_work(self._work)),
            *map(waste_note, whole_tensors(self._checked, self.peak_bytes)),
        ]

    def estimate(self, bandwidth: PerAxis, latency: PerAxis = 0.0) -> Estimate:
        """The seconds that the collectives take, one after another, each on a ring.

        It leaves out compute, overlap, congestion, and the trees that NCCL uses for small messages, so it ranks
        meshes and does not predict a step's time. `simulate` does.

        Args:
            bandwidth: Bytes a second that one rank can send: one number, or a dict of one for each axis.
            latency: Seconds for one hop of a ring, in the same form.
        """
        return estimate(self._backend.shape, self.collectives, bandwidth, latency)

    @public
    def simulate(self, cluster: Cluster, optimizer: str | None = "adam") -> Simulation:
        """Predicts a training step on a cluster: its `seconds` and `peak_bytes`, a breakdown of each, and a timeline.

        Args:
            cluster: The mesh's ranks fill its nodes in order.
            optimizer: "adam" or "adamw" for their fused forms, "foreach adam", "foreach adamw", "sgd", "momentum", or
                None to leave out the optimiser's state and step.
        """
        found = simulate(self._step, cluster, optimizer)
        if len(self._steps_by_stage) == 1:
            return found
        # Stages run in turn, so their times add up, and their memory does not.
        stages = (simulate(step, cluster, optimizer) for step in self._steps_by_stage)
        fullest = max(stages, key=lambda stage: stage.peak_bytes)
        return attrs.evolve(
            found, memory=fullest.memory, time=attrs.evolve(found.time, optimizer=fullest.time.optimizer)
        )

    @property
    def _listing(self) -> Listing:
        costs = Costs(self.peak_bytes, self.flops, self.redundancy, tuple(self.waste))
        return listing(self.name, self._checked, self.collectives, self.dropped, costs, self.symbolic_sizes)

    def __repr__(self) -> str:
        return plan_text(self._listing)

    def _repr_html_(self) -> str:
        return plan_html(self._listing)

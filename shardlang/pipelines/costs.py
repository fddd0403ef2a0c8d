"""The memory and the time that a microbatch costs the first rank of each pipeline stage."""

from __future__ import annotations

import functools

import attrs

from shardlang.graph.linears import linear_operands
from shardlang.graph.nodes import Graph, Op, Reshard, ReshardGroup, Value
from shardlang.language.mesh_shape import Coords
from shardlang.pipelines.cut import Cut
from shardlang.planning.alias_analysis import local_bytes
from shardlang.planning.peak_memory import Memory
from shardlang.planning.stages import as_held_by, runs_at
from shardlang.simulation.calls import Call
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.links import send_seconds
from shardlang.simulation.memory import StepMemory
from shardlang.simulation.pipelines import RankMemory, RankTime, StageMemory, StageTime
from shardlang.simulation.results import Time
from shardlang.simulation.step import graph_cost


class Costs:
    """The costs of one `Cut`, whose sizes must be plain numbers and not symbolic."""

    def __init__(self, cut: Cut) -> None:
        self.cut, self.mesh = cut, cut.graph.mesh
        self.ranks: list[Coords] = list(self.mesh.members(self.mesh.coords(0), [cut.axis]))

    def _weights(self, stage: int) -> list[Value]:
        part, gathered = self.cut.stages[stage], set(self.cut.weights.gives)
        return [value for value, taken in zip(part.graph.inputs, part.takes) if taken in gathered]

    def _linears(self, stage: int) -> list[Op]:
        """The layers whose weights' gradients zero-bubble postpones."""
        graph = self.cut.stages[stage].checked
        trained = {
            graph.inputs[self.cut.stages[stage].graph.inputs.index(w)] for w in self._weights(stage) if w.requires_grad
        }
        ops = (node for node in graph.nodes if isinstance(node, Op))
        return [op for op in ops if (operands := linear_operands(op)) and op.inputs[operands[1]] in trained]

    @functools.cached_property
    def stage_memories(self) -> list[StageMemory]:
        found = []
        for stage, part in enumerate(self.cut.stages):
            call = Call.of(part.graph, self._weights(stage))
            memory = StepMemory([call], accumulates=True)
            heap, resident = memory.heap, memory.heap.now
            memory.forward([call])
            saved, forward_peak = heap.now - resident, heap.peak - resident
            heap.reset_peak()
            memory.backward()
            factors = {
                v for op in self._linears(stage) for v in (op.inputs[(linear_operands(op) or (0,))[0]], *op.outputs)
            }
            kept = Memory(activations=sum(map(local_bytes, factors)))
            found.append(StageMemory(saved, forward_peak, heap.peak - resident, kept))
        return found

    @functools.cached_property
    def rank_memories(self) -> list[RankMemory]:
        return list(map(self._rank_memory, self.ranks))

    def _rank_memory(self, coords: Coords) -> RankMemory:
        graph, differentiated = self.cut.weights.graph, self.cut.differentiated
        stored = [value for value in graph.inputs if value.layout.is_held_at(coords)]
        used = [(v, given) for v, given in zip(graph.outputs, self.cut.weights.gives) if v.layout.is_held_at(coords)]
        copies = set[Value]()
        for node in graph.nodes:
            for part in node.parts if isinstance(node, Reshard | ReshardGroup) else (node,):
                if isinstance(part, Op) or part.transfer.action not in ("none", "keep_one") or part.inputs[0] in copies:  # type: ignore[attr-defined]
                    copies.update(part.outputs)
        weights = sum(map(local_bytes, stored))
        # Gradients are added up in float32 at least.
        terms = sum(local_bytes(v) * max(1, 4 // v.dtype.itemsize) for v, given in used if given in differentiated)
        steps = (node for node in graph.nodes if isinstance(node, Reshard | ReshardGroup) and runs_at(node, coords))
        buffer = max(
            (sum(p.transfer.dual.buffer_bytes for p in s.parts if p.transfer.dual.communicates) for s in steps),
            default=0,
        )
        # Allow for one microbatch's messages, which have arrived early or are still being sent.
        axis, ways = self.cut.axis, len(self.ranks)
        mail = sum(
            local_bytes(m.value)
            for m in self.cut.messages
            if (m.source % ways == coords[axis]) != (m.target % ways == coords[axis])
        )
        resident = Memory(weights, terms, buffers=mail + sum(local_bytes(v) for v, _ in used if v in copies))
        return RankMemory(
            resident, Memory(weights, terms, buffers=buffer), sum(local_bytes(v) for v in stored if v.requires_grad)
        )

    def stage_times(self, cluster: Cluster) -> list[StageTime]:
        found = []
        for stage, part in enumerate(self.cut.stages):
            cost = graph_cost(part.graph, cluster, True, self._weights(stage))
            forward, backward = (Time(phase.compute, phase.communication) for phase in (cost.forward, cost.backward))
            # A weight's gradient is a product of the same size as its layer's forward.
            linears = [attrs.evolve(op, region=0) for op in self._linears(stage)]
            alone = Graph(self.mesh, tuple(dict.fromkeys(v for op in linears for v in op.inputs)), tuple(linears), ())
            weights = min(graph_cost(alone, cluster, weights=()).forward.compute, backward.compute)
            size = sum(local_bytes(message.value) for message in self.cut.messages if message.source == stage)
            found.append(StageTime(forward, backward, weights, send_seconds(cluster, self.mesh, self.cut.axis, size)))
        return found

    def rank_times(self, cluster: Cluster) -> list[RankTime]:
        graph = self.cut.weights.graph
        costs = (graph_cost(as_held_by(graph, coords), cluster, weights=()) for coords in self.ranks)
        return [RankTime(cost.forward.seconds, cost.backward.seconds) for cost in costs]

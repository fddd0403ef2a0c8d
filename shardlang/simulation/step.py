"""Simulates a whole step, or one graph of it, on a cluster."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import attrs

from shardlang.display.timeline import Span, Timeline
from shardlang.errors import refuse
from shardlang.graph.eager_ops import Route
from shardlang.graph.nodes import Effect, Graph, Op, Value
from shardlang.language.mesh_shape import MeshShape
from shardlang.planning.alias_analysis import local_bytes
from shardlang.planning.peak_memory import Memory
from shardlang.simulation.calls import Call, Microbatch, copies
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.memory import StepMemory, has_backward, peak_memory
from shardlang.simulation.op_costs import is_users, op_cost
from shardlang.simulation.optimizers import optimizer_named
from shardlang.simulation.results import Simulation, Time
from shardlang.simulation.streams import COMPUTE, Phase, Streams
from shardlang.simulation.timing import Walk, microbatch_time


def simulate(step: Sequence[Microbatch], cluster: Cluster, optimizer: str | None) -> Simulation:
    """The microbatches run one after another, and then the optimiser takes one step."""
    calls = list(dict.fromkeys(call for microbatch in step for call in microbatch.calls))
    for call in calls:
        check_cluster(cluster, call.graph.mesh)
    stepper, trained = optimizer_named(optimizer), trained_bytes(calls)
    timed = functools.cache(microbatch_time)
    phases = [timed(microbatch, cluster, index > 0) for index, microbatch in enumerate(step)]
    spans, now = list[Span](), 0.0
    for phase in phases:
        spans += [span.moved(now) for span in phase.spans]
        now += phase.seconds
    if stepping := stepper.seconds(cluster, trained):
        spans.append(Span(COMPUTE, "optimizer", now, now + stepping))
    time = Time(sum(p.compute for p in phases), sum(p.communication for p in phases), optimizer=stepping)
    memory = stepper.peak(peak_memory(step), trained)
    return Simulation(cluster, time, memory, Timeline(tuple(spans)), notes_on(call.graph for call in calls))


@attrs.frozen
class GraphCost:
    """One forward and one backward of a graph, for a caller that schedules several."""

    forward: Phase
    backward: Phase
    resident: Memory
    """What all calls of the graph share: weights, and the gradients that they add to."""
    saved: Memory
    """What one call holds between its forward and its backward, with its other inputs and its outputs."""
    forward_peak: Memory
    """The most that one call holds during its forward. As `saved`, it leaves out what is `resident`."""
    backward_peak: Memory
    trained: int
    """The bytes of the weights that an optimiser steps."""


def graph_cost(
    graph: Graph, cluster: Cluster, accumulates: bool = False, weights: Collection[Value] | None = None
) -> GraphCost:
    """If it `accumulates`, the `weights` have gradients already. They default to `weights_of(graph)`."""
    check_cluster(cluster, graph.mesh)
    call = Call.of(graph, weights)
    walk, forward, backward = Walk(call, {}), Streams(cluster), Streams(cluster)
    walk.forward(forward)
    walk.backward(backward, accumulates)
    memory = StepMemory([call], accumulates)
    heap, resident = memory.heap, memory.heap.now
    memory.forward([call])
    saved, forward_peak = heap.now - resident, heap.peak - resident
    heap.reset_peak()
    memory.backward()
    peaks = forward_peak, heap.peak - resident
    return GraphCost(forward.phase(), backward.phase(), resident, saved, *peaks, trained_bytes([call]))


def check_cluster(cluster: Any, mesh: MeshShape) -> None:
    if not isinstance(cluster, Cluster):
        raise refuse(f"A plan is simulated on a Cluster, but got {cluster!r}.", 'Pass sl.Cluster("H100", nodes=2).')
    if mesh.ranks > cluster.gpus:
        raise refuse(
            f"The mesh {mesh} has {mesh.ranks:,} ranks, but the cluster has {cluster.gpus:,} GPUs.",
            f"With {cluster.gpus_per_node} GPUs in a node, it takes nodes={-(-mesh.ranks // cluster.gpus_per_node)}.",
        )


def trained_bytes(calls: Sequence[Call]) -> int:
    trained = {key: v for call in filter(has_backward, calls) for v, key in call.weights if v.requires_grad}
    count = copies(calls)
    return sum((1 + count[key]) * local_bytes(value) for key, value in trained.items())


def notes_on(graphs: Iterable[Graph]) -> tuple[str, ...]:
    """A note for each op whose cost depends on what a plan does not know."""
    ops = (node for graph in dict.fromkeys(graphs) for node in graph.nodes if isinstance(node, Op))
    return tuple(dict.fromkeys(f"{op.source}: {note}" for op in ops if (note := _note(op))))


def _note(op: Op) -> str:
    if isinstance(op, Route):
        return "sl.route is counted at an even load. A rank with popular experts takes more time and memory."
    if not op_cost(op).forward.flops and is_users(op) and not isinstance(op.target, Effect):
        return f"{op.name} is your own code, so only its operands and results are counted."
    return ""

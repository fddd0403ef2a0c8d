"""Simulates a step without a pipeline from the plan of a few layers and at most two microbatches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import attrs
from torch import nn

from shardlang.display.timeline import Timeline
from shardlang.planner.layers import Layers
from shardlang.planner.module_graph import ModuleGraph, trace_module
from shardlang.planner.strategies import Strategy
from shardlang.planner.workload import Workload
from shardlang.runtime.sharded import Sharded
from shardlang.simulation.calls import Call, Microbatch
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.memory import peak_memory
from shardlang.simulation.optimizers import Optimizer
from shardlang.simulation.repeats import Repeat, first_product
from shardlang.simulation.results import Simulation, Time
from shardlang.simulation.step import notes_on, trained_bytes
from shardlang.simulation.timing import microbatch_time


class LayersDoNotRepeat(Exception):
    """The elements of a list do not run alike and one after another, so a few cannot stand for all."""


def check_repeats(workload: Workload) -> None:
    """Traces the whole module once, since its `forward` may do other work at later layers, such as pooling."""
    if not workload.layers.shortened:
        return
    short, batch = workload.graph, workload.batch
    made, starts = _bytes_made(short), dict[str, int]()
    for call in short.calls:
        places = [short.positions[short.producers[value]] for value in call.computes if value in short.producers]
        starts.setdefault(call.path, min(places, default=0))
    blocks = (
        (starts[stack.block(1)[0]], starts[stack.block(2)[0]], stack.dropped) for stack in workload.layers.shortened
    )
    expected = made[-1] + sum(count * (made[stop] - made[start]) for start, stop, count in blocks)
    found = _bytes_made(trace_module(workload.module, batch.arguments | batch.added))[-1]
    if not math.isclose(found, expected, rel_tol=0.02):
        raise LayersDoNotRepeat


def _bytes_made(graph: ModuleGraph) -> list[int]:
    """The bytes of the results of the first 0, 1, 2 and so on of the ops."""
    sizes = (sum(math.prod(value.shape) * value.dtype.itemsize for value in node.outputs) for node in graph.nodes)
    return list(itertools.accumulate(sizes, initial=0))


def short_step(workload: Workload, strategy: Strategy) -> list[Microbatch]:
    """The step's first microbatch, and its last if that differs. Their layers stand for all of the module's."""
    model = workload.parallel(workload.layers.short, strategy, None)
    plan = workload.plan(model, strategy, min(strategy.microbatches, 1 + strategy.sums_once))
    return [
        attrs.evolve(
            microbatch, calls=(_with_repeats(microbatch.calls[0], model, workload.layers), *microbatch.calls[1:])
        )
        for microbatch in plan._step
    ]


def _with_repeats(call: Call, model: nn.Module, layers: Layers) -> Call:
    def keys(names: Sequence[str]) -> frozenset[int]:
        tensors = (
            x for name in names for part in (model.get_submodule(name),) for x in (*part.parameters(), *part.buffers())
        )
        return frozenset(id(x.shards[0]) for x in tensors if isinstance(x, Sharded))

    repeats, marks = [], []
    for stack in layers.shortened:
        blocks = [keys(stack.block(index)) for index in range(3)]
        own = [block - frozenset.intersection(*blocks) for block in blocks]
        ops = [first_product(call.kernels, (v for v, key in call.weights if key in block)) for block in own]
        if ops[0] is None or ops[1] is None or ops[2] is None:
            raise LayersDoNotRepeat
        repeats.append(Repeat(ops[1], ops[2], frozenset(own[1]), stack.dropped))
        marks.append([call.kernels.nodes.index(op) for op in ops])
    if any(a >= b for a, b in itertools.pairwise(itertools.chain(*sorted(marks)))):
        raise LayersDoNotRepeat
    return attrs.evolve(call, repeats=tuple(repeats))


def simulate_step(step: Sequence[Microbatch], count: int, cluster: Cluster, optimizer: Optimizer) -> Simulation:
    """Simulates `count` microbatches, given a `short_step`. The result has no timeline."""
    first, last = step[0], step[-1]
    runs = [(microbatch, n) for microbatch, n in ((first, 1), (first, count - 2), (last, int(count > 1))) if n > 0]
    phases = [(microbatch_time(microbatch, cluster, index > 0), n) for index, (microbatch, n) in enumerate(runs)]
    calls = [call for microbatch in step for call in microbatch.calls]
    trained = trained_bytes(calls)
    compute, waiting = sum(p.compute * n for p, n in phases), sum(p.communication * n for p, n in phases)
    memory = optimizer.peak(peak_memory([microbatch for microbatch, _ in runs]), trained)
    time = Time(compute, waiting, optimizer=optimizer.seconds(cluster, trained))
    return Simulation(cluster, time, memory, Timeline(()), notes_on(call.graph for call in calls))

"""Simulates pipelines of any depth from one plan, in which each of a few layers is a stage of its own."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import attrs

from shardlang.api.pipeline_plan import PipelinePlan
from shardlang.display.timeline import Timeline
from shardlang.graph.nodes import Op
from shardlang.language.mesh_shape import MeshShape
from shardlang.pipelines.costs import Costs
from shardlang.planner.strategies import Pipeline, Strategy
from shardlang.planner.workload import Workload
from shardlang.planning.alias_analysis import local_bytes
from shardlang.planning.peak_memory import Memory
from shardlang.planning.schedule import collectives
from shardlang.planning.stages import as_held_by
from shardlang.simulation.calls import Call
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.links import send_seconds
from shardlang.simulation.memory import StepMemory
from shardlang.simulation.optimizers import Optimizer
from shardlang.simulation.pipelines import RankMemory, RankTime, StageMemory, StageTime, simulate_pipeline
from shardlang.simulation.results import Simulation, Time
from shardlang.simulation.step import notes_on
from shardlang.simulation.streams import Streams
from shardlang.simulation.timing import Walk

_SCHEDULES = (("1f1b", 1), ("zero-bubble", 1), ("interleaved", 2), ("zero-bubble", 2))
"""Each with the stages that a rank has. GPipe is as fast as 1F1B, and holds more."""
_ROUNDS = 2
"""After this many microbatches for each rank, a pipeline is in its steady state."""


@attrs.frozen
class _Layer:
    """What a layer costs as a stage. The first also has what comes before the layers, and the last what follows."""

    time: StageTime
    memory: StageMemory
    rank_time: RankTime
    others: RankTime
    """What one other layer's weights add to that: a rank has an empty op for each, to keep autograd in step."""
    rank_memory: RankMemory
    """Without the messages that are on their way."""
    saved: Memory
    """What backward needs. `memory.saved` also has the stage's inputs and outputs."""
    message: int
    """The bytes that go on to later layers."""


class StageCosts:
    def __init__(self, workload: Workload, strategy: Strategy, cluster: Cluster, optimizer: Optimizer) -> None:
        self.strategy, self.cluster, self.optimizer = strategy, cluster, optimizer
        layers, self._names = workload.layers, workload.layers.names
        probe = attrs.evolve(strategy, pp=len(layers.kept))
        model = workload.parallel(layers.short, probe, Pipeline("1f1b", tuple(layers.kept[1:])))
        plan = workload.plan(model, probe, 1)
        assert isinstance(plan, PipelinePlan)
        found = dict(
            zip(layers.kept, _layers(plan._costs[0], cluster.replace(nodes=cluster.nodes * probe.pp)), strict=True)
        )
        self._layers = [found[name] for name in layers.stand_ins]
        self._notes = notes_on(stage.graph for stage in plan.stages)
        self._mesh = MeshShape(tuple(strategy.mesh), tuple(strategy.mesh.values()))
        self._tied = _tied_time(plan._costs[0], cluster, self._mesh)

    def pipelines(self) -> Iterator[tuple[Pipeline, Simulation]]:
        """Each schedule, with stages that take about equally long."""
        seconds = tuple(layer.time.forward.total + layer.time.backward.total for layer in self._layers)
        for schedule, each in _SCHEDULES:
            if (count := each * self.strategy.pp) <= len(seconds):
                pipeline = Pipeline(schedule, tuple(self._names[at] for at in _balanced(seconds, count)))
                yield pipeline, self.simulate(pipeline)

    def simulate(self, pipeline: Pipeline) -> Simulation:
        """The result has no timeline."""
        ends = [0, *map(self._names.index, pipeline.starts), len(self._names)]
        stages = [self._layers[start:stop] for start, stop in itertools.pairwise(ends)]
        ways, count = self.strategy.pp, self.strategy.microbatches
        ranks = [_rank(stages, rank, ways, self._tied) for rank in range(ways)]
        times, memories = list(map(self._stage_time, stages)), list(map(_stage_memory, stages))

        def run(n: int) -> Simulation:
            found = simulate_pipeline(
                pipeline.schedule, "pp", ranks, [times] * n, [memories] * n, self.cluster, self.optimizer
            )
            return attrs.evolve(found, timeline=Timeline(()), notes=self._notes)

        few = _ROUNDS * ways + count % ways
        if count <= 2 * few + ways:
            return run(count)
        before, after = run(few), run(few + ways)
        parts = zip(attrs.astuple(before.time), attrs.astuple(after.time))
        return attrs.evolve(after, time=Time(*(a + (b - a) * (count - few) / ways for a, b in parts)))

    def _stage_time(self, layers: Sequence[_Layer]) -> StageTime:
        def total(times: Sequence[Time]) -> Time:
            return Time(sum(time.compute for time in times), sum(time.communication for time in times))

        own = [layer.time for layer in layers]
        return StageTime(
            total([time.forward for time in own]),
            total([time.backward for time in own]),
            sum(time.weights for time in own),
            send_seconds(self.cluster, self._mesh, "pp", layers[-1].message),
        )


def _layers(costs: Costs, cluster: Cluster) -> Iterator[_Layer]:
    columns = costs.stage_times(cluster), costs.stage_memories, costs.rank_times(cluster), costs.rank_memories
    tied = _tied_time(costs, cluster, costs.mesh)
    for stage, (time, memory, rank_time, rank_memory) in enumerate(zip(*columns)):
        messages = costs.cut.messages
        mail = Memory(buffers=sum(local_bytes(m.value) for m in messages if stage in (m.source, m.target)))
        crossing = sum(map(local_bytes, {m.value for m in messages if m.source <= stage < m.target}))
        without_mail = attrs.evolve(rank_memory, resident=rank_memory.resident - mail)
        own, count = _own_rank_time(costs, stage, cluster), len(costs.ranks) - 1
        others = RankTime((rank_time.gathering - own.gathering) / count, (rank_time.summing - own.summing) / count)
        own = RankTime(max(own.gathering - tied.gathering, 0), max(own.summing - tied.summing, 0))
        yield _Layer(time, memory, own, others, without_mail, _saved(costs, stage), crossing)


def _tied_time(costs: Costs, cluster: Cluster, mesh: MeshShape) -> RankTime:
    """The sends of tied weights, which a rank waits for once, however many layers it has."""
    sends = [record for record in collectives(costs.cut.weights.graph) if "pp" in record.axes]
    phases = ([record.bytes for record in sends if record.phase == phase] for phase in ("forward", "backward"))
    return RankTime(*(sum(send_seconds(cluster, mesh, "pp", size) for size in sizes) for sizes in phases))


def _own_rank_time(costs: Costs, stage: int, cluster: Cluster) -> RankTime:
    graph = as_held_by(costs.cut.weights.graph, costs.ranks[stage])
    nodes = tuple(node for node in graph.nodes if not isinstance(node, Op) or any(map(local_bytes, node.outputs)))
    walk, forward, backward = (
        Walk(Call.of(attrs.evolve(graph, nodes=nodes), ()), {}),
        Streams(cluster),
        Streams(cluster),
    )
    walk.forward(forward)
    walk.backward(backward, accumulates=False)
    return RankTime(forward.phase().seconds, backward.phase().seconds)


def _saved(costs: Costs, stage: int) -> Memory:
    call = Call.of(costs.cut.stages[stage].graph, costs._weights(stage))
    memory = StepMemory([call], accumulates=True)
    resident = memory.heap.now
    memory.forward([call])
    graph, blocks = call.graph, memory.running[0][1].blocks
    shared = {value for value, _ in (*call.weights, *call.sinks)}
    memory.heap.drop(blocks[value] for value in {*graph.inputs, *graph.outputs} - shared)
    return memory.heap.now - resident


def _stage_memory(layers: Sequence[_Layer]) -> StageMemory:
    before = list(itertools.accumulate((layer.saved for layer in layers[:-1]), initial=Memory()))

    def peak(own: Sequence[Memory]) -> Memory:
        return max((held + peak for held, peak in zip(before, own)), key=lambda memory: memory.total)

    own = [layer.memory for layer in layers]
    return StageMemory(
        before[-1] + own[-1].saved,
        peak([memory.forward_peak for memory in own]),
        peak([memory.backward_peak for memory in own]),
        sum((memory.factors for memory in own), Memory()),
    )


def _rank(stages: Sequence[Sequence[_Layer]], rank: int, ways: int, tied: RankTime) -> tuple[RankTime, RankMemory]:
    own = range(rank, len(stages), ways)
    layers = [layer for stage in own for layer in stages[stage]]
    mail = sum(stages[at][-1].message for stage in own for at in (stage - 1, stage) if at >= 0)
    times = [layer.rank_time if at in own else layer.others for at, stage in enumerate(stages) for layer in stage]
    times.append(tied)
    memories = [layer.rank_memory for layer in layers]
    summing = sum((memory.summing for memory in memories), Memory())
    return (
        RankTime(sum(time.gathering for time in times), sum(time.summing for time in times)),
        RankMemory(
            sum((memory.resident for memory in memories), Memory(buffers=mail)),
            attrs.evolve(summing, buffers=max(memory.summing.buffers for memory in memories)),
            sum(memory.trained for memory in memories),
        ),
    )


@functools.lru_cache(maxsize=8)
def _balanced(seconds: tuple[float, ...], count: int) -> tuple[int, ...]:
    """The first layer of each later stage, for the least sum of the squares of the stages' times."""
    marks = [0.0, *itertools.accumulate(seconds)]
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
    for stage in range(count):
        # Rounding makes equal sums tie, so that the earlier stages, which hold more activations, get fewer layers.
        best = {
            end: min(
                (cost + round((1e4 * (marks[end] - marks[at]) / marks[-1]) ** 2), (*ends, end))
                for at, (cost, ends) in best.items()
                if at < end
            )
            for end in range(stage + 1, len(marks) - (count - stage - 1))
        }
    return best[len(seconds)][1][:-1]

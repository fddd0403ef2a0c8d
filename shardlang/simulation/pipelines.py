"""The time and the memory of a pipeline's step, from what each stage costs in one microbatch."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from shardlang.display.timeline import Span, Timeline
from shardlang.planning.peak_memory import Memory
from shardlang.planning.pipeline_schedules import Action, orders, timed
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.optimizers import Optimizer
from shardlang.simulation.results import Simulation, Time

_SPANS = {"F": "forward", "B": "backward", "I": "backward", "W": "backward"}


@attrs.frozen
class StageMemory:
    """What one microbatch holds at one stage, beside the weights and their gradients."""

    saved: Memory
    """Between its forward and its backward."""
    forward_peak: Memory
    backward_peak: Memory
    factors: Memory
    """Under zero-bubble, from the backward of its inputs until that of its weights."""


@attrs.frozen
class RankMemory:
    """What the ranks at one position along the pipeline's axis hold throughout a step."""

    resident: Memory
    """The weights, their gathered copies, and the gradients of those."""
    summing: Memory
    """All that is live while those gradients are summed."""
    trained: int


@attrs.frozen
class StageTime:
    forward: Time
    backward: Time
    weights: float
    """The seconds of `backward` that zero-bubble postpones."""
    send: float
    """The seconds that its results take to the next stage, and their gradients back."""


@attrs.frozen
class RankTime:
    gathering: float
    """Before the schedule."""
    summing: float
    """After it."""


def rank_peaks(schedule: str, ranks: Sequence[RankMemory], stages: Sequence[Sequence[StageMemory]]) -> list[Memory]:
    """The peak at each position along the axis. `stages` has each microbatch's costs, stage by stage."""
    peaks = []
    for rank, order in zip(ranks, orders(schedule, len(ranks), len(stages[0]), len(stages))):
        now, candidates = rank.resident, [rank.summing]
        for action in order:
            own = stages[action.microbatch][action.stage]
            if action.kind == "F":
                peak, now = now + own.forward_peak, now + own.saved
            elif action.kind == "W":
                peak, now = now, now - own.factors
            else:
                peak, now = now - own.saved + own.backward_peak, now - own.saved + own.factors * (action.kind == "I")
            candidates += [peak, now]
        peaks.append(max(candidates, key=lambda memory: memory.total))
    return peaks


def simulate_pipeline(
    schedule: str,
    axis: str,
    ranks: Sequence[tuple[RankTime, RankMemory]],
    times: Sequence[Sequence[StageTime]],
    memories: Sequence[Sequence[StageMemory]],
    cluster: Cluster,
    optimizer: Optimizer,
) -> Simulation:
    """The breakdown of time is that of the busiest rank, and that of memory of the rank that holds the most."""

    def cost(action: Action) -> Time:
        own = times[action.microbatch][action.stage]
        if action.kind in "FB":
            return own.forward if action.kind == "F" else own.backward
        return (
            Time(own.weights)
            if action.kind == "W"
            else attrs.evolve(own.backward, compute=own.backward.compute - own.weights)
        )

    def delay(action: Action) -> float:
        sender = action.stage - (action.kind != "F")
        return times[action.microbatch][sender].send if sender >= 0 else 0

    ways, lanes = len(ranks), [f"{axis}={rank}" for rank in range(len(ranks))]
    free = [time.gathering for time, _ in ranks]
    spans = [Span(lane, "waiting", 0, end, "gathering the weights") for lane, end in zip(lanes, free) if end]
    compute, waiting = [0.0] * ways, [time.gathering + time.summing for time, _ in ranks]
    for each in timed(orders(schedule, ways, len(times[0]), len(times)), lambda a: cost(a).total, delay, free):
        action, rank = each.action, each.action.stage % ways
        spans += [Span(lanes[rank], "bubble", free[rank], each.start)] * (each.start > free[rank])
        label = f"{action.kind} of microbatch {action.microbatch} at stage {action.stage}"
        spans.append(Span(lanes[rank], _SPANS[action.kind], each.start, each.end, label))
        free[rank] = each.end
        compute[rank] += cost(action).compute
        waiting[rank] += cost(action).communication
    stepping = [optimizer.seconds(cluster, memory.trained) for _, memory in ranks]
    # Clipping the gradients makes every rank wait for the last.
    summed = max(end + time.summing for end, (time, _) in zip(free, ranks))
    for lane, end, (time, _), own in zip(lanes, free, ranks, stepping):
        spans += [Span(lane, "waiting", end, end + time.summing, "summing the gradients")] * bool(time.summing)
        spans += [Span(lane, "bubble", end + time.summing, summed)] * (end + time.summing < summed)
        spans += [Span(lane, "optimizer", summed, summed + own)] * bool(own)
    busiest = max(range(ways), key=lambda rank: compute[rank] + waiting[rank])
    idle = max(0.0, summed - compute[busiest] - waiting[busiest])
    peaks = rank_peaks(schedule, [memory for _, memory in ranks], memories)
    peak = max((optimizer.peak(own, memory.trained) for own, (_, memory) in zip(peaks, ranks)), key=lambda m: m.total)
    timeline = Timeline(tuple(sorted(spans, key=lambda span: lanes.index(span.lane))))
    return Simulation(cluster, Time(compute[busiest], waiting[busiest], idle, max(stepping)), peak, timeline)

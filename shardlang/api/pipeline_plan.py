"""The plan of a step that runs as a pipeline."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence

import attrs

from shardlang.api.plan import Plan
from shardlang.display.plan_text import plan_text
from shardlang.display.schedules import Cell, Chart, chart_html, chart_text
from shardlang.errors import public
from shardlang.graph.collective import Collective
from shardlang.language.sizes import at_sizes
from shardlang.pipelines.costs import Costs
from shardlang.pipelines.cut import Cut, Part
from shardlang.pipelines.microbatch import Microbatch
from shardlang.pipelines.step import pipelines_of, sent, weights_key
from shardlang.planning.pipeline_schedules import orders, ticks, timed
from shardlang.planning.schedule import collectives
from shardlang.planning.work import Work, work
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.optimizers import optimizer_named
from shardlang.simulation.pipelines import rank_peaks, simulate_pipeline
from shardlang.simulation.results import Simulation
from shardlang.simulation.step import check_cluster, notes_on


class PipelinePlan(Plan):
    """The `Plan` of a step over stages. It prints and draws the schedule too.

    `collectives` has those of one rank of every stage, and `peak_bytes` and `flops` are those of the rank with the
    most. `stages` has the `Plan` of each stage for one microbatch, the one with the largest activations.
    """

    def __init__(self, microbatches: Sequence[Microbatch], schedule: str, others: Sequence[Collective]) -> None:
        """`others` are the collectives of the calls that have no stages, and those that fetch the losses."""
        pipelines = pipelines_of(microbatches, schedule)
        first, self.schedule = pipelines[0], schedule
        known = {pipeline: Costs(at_sizes(pipeline.cuts[0], pipeline.values[0])) for pipeline in set(pipelines)}
        self._costs, self._ways = [known[pipeline] for pipeline in pipelines], first.backend.shape.size(first.axis)
        cuts = [costs.cut for costs in self._costs]
        largest = max(
            cuts, key=lambda cut: sum(m.value.dtype.itemsize * math.prod(m.value.shape) for m in cut.messages)
        )
        super().__init__(first.name, first.backend, [largest.graph], first.dropped)
        self._plans = {cut: [self._stage_plan(cut, stage) for stage in range(first.count)] for cut in set(cuts)}
        self.stages = self._plans[largest]

        @functools.cache
        def of(part: Part, phase: str) -> list[Collective]:
            return [record for record in collectives(part.graph) if record.phase == phase]

        weights = {
            weights_key(each, pipeline): cut.weights for each, pipeline, cut in zip(microbatches, pipelines, cuts)
        }
        outside = [*weights.values(), *(cut.data for cut in cuts)]
        reads = [collectives(each.first.graph) for microbatch in microbatches for each in microbatch.reads]
        records = [record for own in reads for record in own if record.phase == "forward"]
        records += [record for part in outside for record in of(part, "forward")]
        for tick in ticks(schedule, self._ways, first.count, len(cuts)):
            for action in tick:
                cut, phase = cuts[action.microbatch], "forward" if action.kind == "F" else "backward"
                records += of(cut.stages[action.stage], phase) if action.kind != "W" else []
                apart = (
                    n
                    for n, to in pipelines[action.microbatch].sends[action.stage, action.kind][0]
                    if (to - action.stage) % self._ways
                )
                records += [sent(pipelines[action.microbatch], number, action) for number in apart]
        records += [record for part in reversed(outside) for record in of(part, "backward")]
        records += [record for own in reversed(reads) for record in own if record.phase == "backward"]
        self.collectives = [*records, *others]

    def _stage_plan(self, cut: Cut, stage: int) -> Plan:
        part = cut.stages[stage]
        plan = Plan(f"{self.name}_stage{stage}", self._backend, [part.graph], (), [part.checked])
        # A stage's graph is `I` along the pipeline's axis, so its work would otherwise count as redundant.
        plan._work = work(part.checked, alone_on=cut.axis)
        return plan

    @functools.cached_property
    def code(self) -> str:
        """The generated source of each stage."""
        return "\n".join(stage.code for stage in self.stages)

    @functools.cached_property
    def stage_peak_bytes(self) -> list[int]:
        """As `peak_bytes`, for the ranks at each position along the pipeline's axis."""
        memories = [costs.stage_memories for costs in self._costs]
        return [peak.total for peak in rank_peaks(self.schedule, self._costs[0].rank_memories, memories)]

    @property
    def peak_bytes(self) -> int:  # type: ignore[override]
        return max(self.stage_peak_bytes)

    @property
    def bubble(self) -> float:
        """The share of the step in which a rank waits, if all stages take equally long. `simulate` times them."""
        return self._chart.bubble

    @property
    def flops(self) -> int:
        each = [[plan.flops for plan in self._plans[costs.cut]] for costs in self._costs]
        return max(sum(sum(own[rank :: self._ways]) for own in each) for rank in range(self._ways))

    @property
    def redundancy(self) -> float:
        counts = collections.Counter(costs.cut for costs in self._costs)
        ops = [(op, counts[cut]) for cut in counts for plan in self._plans[cut] for op in plan._work.ops]
        return Work(tuple(attrs.evolve(op, total=op.total * count) for op, count in ops)).redundancy

    @public
    def simulate(self, cluster: Cluster, optimizer: str | None = "adam") -> Simulation:
        first = self._costs[0]
        check_cluster(cluster, first.mesh)
        known = {costs: costs.stage_times(cluster) for costs in set(self._costs)}
        ranks = list(zip(first.rank_times(cluster), first.rank_memories))
        times, memories = [known[costs] for costs in self._costs], [costs.stage_memories for costs in self._costs]
        found = simulate_pipeline(
            self.schedule, first.cut.axis, ranks, times, memories, cluster, optimizer_named(optimizer)
        )
        return attrs.evolve(found, notes=notes_on(stage.graph for stage in self.stages))

    @functools.cached_property
    def _chart(self) -> Chart:
        rows: list[list[Cell]] = [[] for _ in range(self._ways)]
        for each in timed(orders(self.schedule, self._ways, len(self.stages), len(self._costs))):
            action = each.action
            cell = Cell(action.kind, action.stage, action.microbatch, int(each.start), int(each.end))
            rows[action.stage % self._ways].append(cell)
        return Chart(self.schedule, self._costs[0].cut.axis, rows, self.stage_peak_bytes)

    def __repr__(self) -> str:
        return f"{plan_text(self._listing, 'one rank of every stage together')}\n\n{chart_text(self._chart)}"

    def _repr_html_(self) -> str:
        return chart_html(self._chart) + super()._repr_html_()

"""`Planner`: lists a module's strategies on a cluster, and turns any of them into a `Choice`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from shardlang.planner.abstract import Batch, meta_copy
from shardlang.planner.batches import GlobalBatch
from shardlang.planner.choices import Choice
from shardlang.planner.estimates import Estimator
from shardlang.planner.extrapolation import check_repeats, short_step, simulate_step
from shardlang.planner.layers import Layers
from shardlang.planner.stage_costs import StageCosts
from shardlang.planner.strategies import REMAT, Pipeline, Strategy, divisors, meshes, strategies
from shardlang.planner.workload import Workload
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.optimizers import optimizer_name, optimizer_named
from shardlang.simulation.results import Simulation

_MOST_TP = 16
"""Or a node's GPUs, if those are more."""
_FEWEST_TOKENS = 512
"""That a rank keeps of a sequence that more than two ranks share."""
_NOTABLE = 0.05
"""The share of a step from which something other than compute is said to limit it."""


class Planner:
    def __init__(
        self, module: nn.Module, batch: Batch, cluster: Cluster, optimizer: str | None, options: Mapping[str, Any]
    ) -> None:
        self.cluster, self._optimizer_name, self.optimizer = (
            cluster,
            optimizer_name(optimizer),
            optimizer_named(optimizer),
        )
        whole = meta_copy(module)
        rows = GlobalBatch(whole, batch)
        layers = Layers(whole)
        try:
            self._prepare(Workload(whole, layers, rows, options))
            return
        except Exception:
            if not layers.shortened:
                raise
        # A module may need all of a list, as it does if it counts its layers elsewhere. A real fault is raised again.
        self._prepare(Workload(whole, Layers(whole, shorten=False), rows, options))

    def _prepare(self, workload: Workload) -> None:
        self.workload, self.estimator = workload, Estimator(workload, self.cluster, self.optimizer)
        self.estimator.one_device(None)
        check_repeats(workload)

    def sizes(self, cluster: Cluster) -> dict[str, list[int]]:
        """The sizes that each axis may have."""
        workload, every = self.workload, divisors(cluster.gpus)
        length, experts = workload.batch.length, math.gcd(*(route.experts for route in workload.graph.routes))
        attends = any(op.inputs[0].shape[-2] == length for op in workload.attention)
        most_tp, most_cp = max(_MOST_TP, cluster.gpus_per_node), max(2, length // _FEWEST_TOKENS)
        return {
            "pp": [n for n in every if n == 1 or n <= len(workload.layers.names)],
            "dp": every,
            "ep": [n for n in every if n == 1 or (workload.experts and experts % n == 0)],
            "cp": [n for n in every if n == 1 or (attends and n <= most_cp and length % n == 0)],
            "tp": [n for n in every if n == 1 or (n <= most_tp and workload.settings(n, False)[0])],
        }

    def strategies(self, cluster: Cluster, fixed: Mapping[str, int]) -> Iterator[Strategy]:
        """All that use every GPU. `fixed` gives the sizes of some axes."""
        workload, rows = self.workload, self.workload.batch.rows
        allowed = {axis: [n for n in own if n == fixed.get(axis, n)] for axis, own in self.sizes(cluster).items()}

        def tried(option: str, values: Sequence[Any]) -> Sequence[Any]:
            return [workload.fixed[option]] if option in workload.fixed else values

        for mesh in meshes(cluster.gpus, rows, allowed):
            yield from strategies(
                mesh,
                divisors(rows // (mesh.dp * mesh.ep)) if workload.loss.reduction else [1],
                (False, True) if workload.settings(mesh.tp, True)[1] else (False,),
                REMAT if workload.layers.names else (None,),
                tried("overlap_chunks", (1, 4) if workload.fixed.get("overlap", True) else (1,)),
                tried("regather_weights", (True, False)),
            )

    def simulate(self, strategy: Strategy, cluster: Cluster) -> tuple[Pipeline | None, Simulation]:
        """A pipeline gets the fastest schedule that fits, or else the one that holds the least."""
        if strategy.pp == 1:
            return None, simulate_step(
                short_step(self.workload, strategy), strategy.microbatches, cluster, self.optimizer
            )
        found = list(StageCosts(self.workload, strategy, cluster, self.optimizer).pipelines())
        fitting = [pair for pair in found if pair[1].fits]
        return min(fitting, key=lambda pair: pair[1].seconds) if fitting else min(found, key=lambda p: p[1].peak_bytes)

    def choice(self, strategy: Strategy, pipeline: Pipeline | None, found: Simulation) -> Choice:
        return Choice(self.workload, strategy, pipeline, self._optimizer_name, found, self._limit(strategy, found))

    def _limit(self, strategy: Strategy, found: Simulation) -> str:
        least, own = (self.estimator.one_device(remat).seconds / self.cluster.gpus for remat in (None, strategy.remat))
        parts = {
            "communication": found.time.communication,
            "the bubble": found.time.bubble,
            "recomputation": own - least,
            "uneven stages, copies and unsplit ops" if strategy.pp > 1 else "copies and unsplit ops": found.time.compute
            - own,
            "the optimizer": found.time.optimizer,
        }
        name = max(parts, key=parts.__getitem__)
        share = parts[name] / found.seconds
        return f"{name} ({share:.0%})" if share >= _NOTABLE else "compute"

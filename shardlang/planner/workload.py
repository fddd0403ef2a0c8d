"""`Workload`: a module and its batch, with the arguments of `parallelize` and the plan for any strategy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from shardlang.api.accumulate import accumulate
from shardlang.api.plan import Plan
from shardlang.api.step_plan import Rehearsal
from shardlang.graph.nodes import ATTENTION, Op, Value
from shardlang.modules.parallelize import parallelize
from shardlang.modules.patterns import called_submodules, matching, outermost
from shardlang.modules.weights import attributes
from shardlang.planner.abstract import meta_copy
from shardlang.planner.batches import GlobalBatch
from shardlang.planner.globs import as_globs
from shardlang.planner.infer_types import TypeInference
from shardlang.planner.layers import Layers
from shardlang.planner.losses import find_loss
from shardlang.planner.strategies import Pipeline, Strategy
from shardlang.runtime.mesh import Mesh

_Setting = TypeVar("_Setting")


class Workload:
    """`fixed` has the options of `parallelize` that the user has given."""

    def __init__(self, module: nn.Module, layers: Layers, batch: GlobalBatch, fixed: Mapping[str, Any]) -> None:
        self.module, self.layers, self.batch, self.fixed = module, layers, batch, fixed
        self.loss = find_loss(layers.short, batch)
        self.inference = TypeInference(layers.short, batch.arguments | batch.added)
        self.graph = graph = self.inference.graph
        self.attention = [node for node in graph.nodes if isinstance(node, Op) and node.name in ATTENTION]
        self.experts = {
            name
            for route in graph.routes
            for value in route.inputs[route.first_weight :]
            if value.shape[:1] == (route.experts,)
            for name in self._stack_behind(value)
        }
        """The short copy's weights that have a row for each expert."""
        self.settings = functools.cache(self._settings)
        self._globs = functools.cache(self._types)

    def _stack_behind(self, value: Value) -> Sequence[str]:
        while value not in self.graph.names:
            node = self.graph.producers.get(value)
            if node is None or len(node.inputs) != 1 or node.inputs[0].shape[:1] != value.shape[:1]:
                return ()
            value = node.inputs[0]
        return self.graph.names[value]

    def _settings(self, tp: int, sequence_parallel: bool) -> tuple[dict[str, str], dict[str, str]]:
        """The tensor-parallel type of each weight of the short copy that has one, and of each submodule."""
        types = self.inference.types("tp", tp, sequence_parallel) if tp > 1 else {}
        names = [name for own in self.graph.names.values() for name in own]
        weights = {name: text for glob, text in types.items() if "->" not in text for name in matching(glob, names)}
        found = (
            (outermost(matching(glob, self.graph.submodules)), text) for glob, text in types.items() if "->" in text
        )
        return weights, {path: text for paths, text in found for path in paths}

    def _as_globs(self, settings: Mapping[str, _Setting], names: Sequence[str]) -> dict[str, _Setting]:
        twins = {name: self.layers.twin(name) for name in names} if settings else {}
        return as_globs({name: settings[twin] for name, twin in twins.items() if twin in settings}, names)

    def _types(self, module: nn.Module, tp: int, sequence_parallel: bool, divides_experts: bool) -> dict[str, str]:
        weights, boundaries = self.settings(tp, sequence_parallel)
        for name in self.experts if divides_experts else ():
            weights = weights | {name: f"<ep: S(0), {weights[name][1:]}" if name in weights else "<ep: S(0)>"}
        names = [attribute.name for attribute in attributes(module)]
        return self._as_globs(weights, names) | self._as_globs(boundaries, called_submodules(module))

    def options(self, module: nn.Module, strategy: Strategy, pipeline: Pipeline | None) -> dict[str, Any]:
        """The keywords of `parallelize` for `module`, which is the whole module or its short copy."""
        layers = dict.fromkeys(self.layers.kept, strategy.remat)
        chosen = {
            "types": dict(self._globs(module, strategy.tp, strategy.sequence_parallel, strategy.ep > 1)),
            "inputs": self.batch.inputs(strategy.mesh),
            "fsdp": strategy.fsdp[0] if len(strategy.fsdp) == 1 else strategy.fsdp,
            "pipeline": pipeline and {"pp": list(pipeline.starts)},
            "remat": strategy.remat and self._as_globs(layers, called_submodules(module)),
            "overlap_chunks": strategy.overlap_chunks > 1 and strategy.overlap_chunks,
        }
        options = {name: value for name, value in chosen.items() if value}
        return options | ({} if strategy.regather_weights else {"regather_weights": False}) | dict(self.fixed)

    def parallel(self, module: nn.Module, strategy: Strategy, pipeline: Pipeline | None) -> nn.Module:
        """A copy of `module` on an abstract mesh."""
        options = self.options(module, strategy, pipeline)
        return parallelize(meta_copy(module), mesh=Mesh.abstract(strategy.mesh), **options)

    def plan(self, model: nn.Module, strategy: Strategy, count: int, schedule: str = "1f1b") -> Plan:
        """The plan of a step that has `count` microbatches of this strategy's size."""
        parts = [self.batch.part(strategy.microbatches, index) for index in range(count)]
        loss = self._loss_function(model, strategy.microbatches)
        if strategy.sums_once:
            return accumulate(loss, schedule).plan(parts)
        rehearsal = Rehearsal()
        with rehearsal:
            for part in parts:
                loss(part)
                rehearsal.backward(syncs=True)
        return rehearsal.plan()

    def _loss_function(self, model: nn.Module, count: int) -> Callable[[Any], Any]:
        def loss(part: Mapping[str, Any]) -> Any:
            whole = self.loss.of(self.batch.call(model, part))
            return whole if count == 1 or self.loss.reduction == "sum" else whole * (1 / count)

        return loss

"""The plan of several calls and their backward passes, found by running the Python between them on zeros."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch.distributed.tensor import DTensor

from shardlang import trees
from shardlang.api.interception import interception
from shardlang.api.plan import Plan
from shardlang.api.shard_fn import PlannedCall, ShardFn
from shardlang.communication.backend import Shards
from shardlang.graph.collective import Collective
from shardlang.graph.nodes import Finish, Graph, Start, Value
from shardlang.planning.schedule import collectives, schedule
from shardlang.planning.work import Work
from shardlang.runtime import relayout
from shardlang.runtime.gradient_buckets import BucketQueue, Route, stage_graphs
from shardlang.runtime.mesh import current_mesh
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec
from shardlang.simulation.calls import Call, Microbatch, Sum, weights_of


class StepPlan(Plan):
    """The `Plan` of a step. Its `graph` and `code` are those of the call with the most ops."""

    def __init__(self, plans: Sequence[Plan], records: list[Collective], step: Sequence[Microbatch]) -> None:
        main = max(plans, key=lambda plan: len(plan.graph.nodes))
        vars(self).update(vars(main), collectives=records, _step=step)
        self._plans, distinct = plans, dict.fromkeys(plans)
        self.fallbacks = list(dict.fromkeys(note for plan in distinct for note in plan.fallbacks))
        self.dropped = tuple(dict.fromkeys(axis for plan in distinct for axis in plan.dropped))

    @property
    def flops(self) -> int:
        return sum(plan.flops for plan in self._plans)

    @property
    def redundancy(self) -> float:
        return Work(tuple(op for plan in self._plans for op in plan._work.ops)).redundancy

    @functools.cached_property
    def waste(self) -> list[str]:
        return list(dict.fromkeys(note for plan in dict.fromkeys(self._plans) for note in plan.waste))


@attrs.frozen
class _Call:
    plan: Plan
    sinks: dict[Value, tuple[int, Route]]
    """For each input of its graph that takes a pending gradient, the `id` of the weight, and the route of its sum."""
    weights: dict[Value, torch.Tensor]
    """The tensor behind each input that is a weight."""


class Rehearsal:
    """Within this, the thread's calls and reshards are planned and not run."""

    def __init__(self) -> None:
        self.plans: list[Plan] = []
        self._records: list[Collective] = []
        self._calls: list[_Call] = []
        """Those since the last backward."""
        self._known: dict[Graph, Plan] = {}
        self._pending: dict[int, Route] = {}
        self._queue = BucketQueue(self._pending.__getitem__, self._reduce)
        self._step: list[Microbatch] = []
        self._sums: list[Sum] = []
        """Those of the call whose backward is being planned, or those that follow the last."""
        self._sink: Value | None = None
        """The one that has just got its gradient."""
        self._weights: dict[int, torch.Tensor] = {}
        """Kept alive, since their `id`s are keys."""
        self._simulated = functools.cache(Call)
        self._weights_of = functools.cache(lambda graph: set(weights_of(graph)))

    def __enter__(self) -> None:
        self._outer = interception.handler, relayout.rehearsal.handler
        interception.handler, relayout.rehearsal.handler = self._intercept, self._reshard

    def __exit__(self, *_: object) -> None:
        interception.handler, relayout.rehearsal.handler = self._outer

    def plan(self) -> Plan:
        last = Microbatch(tuple(self._as_simulated(call) for call in self._calls))
        return StepPlan(self.plans, self._records, [*self._step, last] if last.calls else self._step)

    def _intercept(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if function is not ShardFn.__call__:
            return function(*args, **kwargs)
        fn, *args = args  # type: ignore[assignment]
        if current_mesh() is None and not any(isinstance(x, Sharded | DTensor) for x in trees.leaves((args, kwargs))):
            return fn.__wrapped__(*args, **kwargs)
        self.__exit__()
        try:
            call = fn.planned(args, kwargs)
        finally:
            self.__enter__()
        plan, routes = call.plan, call.unsynced.routes if call.unsynced else []
        sinks = plan.graph.inputs[len(plan.graph.inputs) - len(routes) :]
        pending = {sink: (id(call.tensors[at].shards[0]), route) for sink, (at, route) in zip(sinks, routes)}
        self._add(plan, pending, _weights(call, self._weights_of(plan.graph)))
        zeros = [_zeros(spec, value.requires_grad) for spec, value in zip(call.entry.specs, plan.graph.outputs)]
        return call.entry.results(call.mesh, zeros)

    def _reshard(self, graphs: Sequence[Graph], result: Spec) -> Shards:
        self._add(Plan("reshard", result.backend, graphs, ()), {}, {})
        return _zeros(result, graphs[0].outputs[0].requires_grad)

    def _add(self, plan: Plan, sinks: dict[Value, tuple[int, Route]], weights: dict[Value, torch.Tensor]) -> None:
        self._calls.append(_Call(plan := self._known.setdefault(plan.graph, plan), sinks, weights))
        self._weights |= {id(weight): weight for weight in weights.values()}
        self.plans.append(plan)
        self._records += [record for record in plan.collectives if record.phase == "forward"]

    def backward(self, syncs: bool) -> None:
        """Plans a backward through every call since the last one."""
        calls, self._calls = self._calls, []
        simulated = []
        uses = collections.Counter(weight for call in calls for weight, _ in call.sinks.values())
        self._pending.update(each for call in calls for each in call.sinks.values())
        for call in reversed(calls):
            records = (record for record in call.plan.collectives if record.phase == "backward")
            for step in schedule(call.plan.graph) if syncs and call.sinks else ():
                if step.phase == "backward" and step.transfer.communicates:
                    self._records.append(next(records))
                elif step.phase == "backward" and step.node.inputs[0] in call.sinks:
                    self._sink = step.node.inputs[0]
                    uses[weight := call.sinks[self._sink][0]] -= 1
                    if not uses[weight]:
                        self._queue.add(weight)
            self._records += records
            simulated.append(self._as_simulated(call, self._sums))
            self._sums, self._sink = [], None
        if syncs:
            self._queue.wait()
            self._queue.reduce_all(list(self._pending))
        self._step.append(Microbatch(tuple(reversed(simulated)), tuple(self._sums)))
        self._sums = []

    def _as_simulated(self, call: _Call, sums: Sequence[Sum] = ()) -> Call:
        weights = tuple((value, id(weight)) for value, weight in call.weights.items())
        sinks = tuple((sink, weight) for sink, (weight, _) in call.sinks.items())
        return self._simulated(call.plan.graph, weights, sinks, tuple(sums))

    def _reduce(self, weights: list[int]) -> Iterator[None]:
        routes = tuple(map(self._pending.pop, weights))
        for stage in range(len(routes[0].transfers)):
            graphs = stage_graphs(routes, stage)
            (start,), (finish,) = (graph.nodes for graph in graphs)
            assert isinstance(start, Start) and isinstance(finish, Finish)
            self._records += [attrs.evolve(c, phase="backward") for c in collectives(graphs[0])]
            self._sums.append(Sum(start, tuple(weights), self._sink))
            yield
            self._sums.append(Sum(finish, tuple(weights), self._sink))


def _weights(call: PlannedCall, among: set[Value]) -> dict[Value, torch.Tensor]:
    """What an earlier call has computed is no weight, wherever this one takes it."""
    plan, entry = call.plan, call.entry
    arguments = call.tensors[: len(call.tensors) - len(entry.closed_over)]
    closed_over = entry.traces[plan._backend.coords.index(plan._coords)].closed_over
    tensors = (x.shards[0] if isinstance(x, Sharded) else x for x in (*arguments, *closed_over))
    return {value: x for value, x in zip(plan.graph.inputs, tensors) if value in among and x.is_leaf}


def _zeros(spec: Spec, requires_grad: bool) -> Shards:
    device = "meta" if spec.backend.kind == "abstract" else spec.device
    shapes = map(spec.layout.local_shape, spec.shapes, spec.backend.coords)
    zero = torch.zeros((), dtype=spec.dtype, device=device, requires_grad=requires_grad)
    return [zero.expand(shape).clone() for shape in shapes]

"""A step as the simulator sees it: microbatches, each of which runs some graphs forward and then backward."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Hashable, Iterable, Sequence

import attrs

from shardlang.graph.nodes import Finish, Graph, Node, Op, Start, Value
from shardlang.graph.redirect import redirect_gradient
from shardlang.language.mesh_shape import Coords
from shardlang.planning.stages import as_held_by, runs_at
from shardlang.planning.weights import weight_inputs
from shardlang.simulation.fusion import fused
from shardlang.simulation.repeats import Repeat

Tensors = tuple[tuple[Value, Hashable], ...]
"""Inputs of a graph, each with a key that is equal wherever a step uses the same tensor."""


@attrs.frozen
class Sum:
    """Starts or finishes the collective that sums a bucket of pending gradients over ranks."""

    node: Start | Finish
    weights: tuple[Hashable, ...]
    after: Value | None = None
    """The sink whose gradient sets it off. Without one, it runs after backward."""


@attrs.frozen(cache_hash=True)
class Call:
    graph: Graph
    weights: Tensors
    sinks: Tensors
    """The inputs that stand for pending gradients, with their weights' keys."""
    sums: tuple[Sum, ...] = ()
    repeats: tuple[Repeat, ...] = ()

    @staticmethod
    def of(graph: Graph, weights: Collection[Value] | None = None) -> Call:
        """A call that shares no tensor with others."""
        weights, sinks = weights_of(graph) if weights is None else weights, _sinks(graph)
        return Call(graph, tuple((v, v) for v in weights if v not in sinks), tuple((v, v) for v in sinks))

    @functools.cached_property
    def kernels(self) -> Graph:
        """The graph as the device runs it."""
        return _kernels(self.graph)

    @functools.cached_property
    def marks(self) -> dict[Node, Repeat]:
        """The ops at which a repeated stretch starts or stops."""
        return {op: repeat for repeat in self.repeats for op in (repeat.start, repeat.stop)}


@functools.lru_cache(maxsize=8)
def _kernels(graph: Graph) -> Graph:
    """Calls of one graph share its fused ops, which a `Repeat` refers to."""
    return fused(graph) if graph.tuning.compile else graph


@attrs.frozen
class Microbatch:
    calls: tuple[Call, ...]
    sums: tuple[Sum, ...] = ()
    """Those that are left when backward ends."""


def copies(calls: Iterable[Call]) -> collections.Counter[Hashable]:
    """How many further copies of each weight the repeats stand for."""
    return collections.Counter({key: r.times for call in calls for r in call.repeats for key in r.weights})


def at_stage(step: Sequence[Microbatch], coords: Coords) -> list[Microbatch]:
    """The step without the nodes, the weights and the sums of other stages."""

    def own(tensors: Tensors) -> Tensors:
        return tuple(pair for pair in tensors if pair[0].layout.is_held_at(coords))

    def sums(found: Sequence[Sum]) -> tuple[Sum, ...]:
        return tuple(each for each in found if runs_at(each.node, coords))

    @functools.cache
    def call(whole: Call) -> Call:
        return Call(as_held_by(whole.graph, coords), own(whole.weights), own(whole.sinks), sums(whole.sums))

    return [Microbatch(tuple(map(call, microbatch.calls)), sums(microbatch.sums)) for microbatch in step]


def weights_of(graph: Graph) -> list[Value]:
    """The inputs that may share buckets, and any other that is trained and is not the data of a layer."""
    weights = {value for group in graph.weight_groups for value in group}
    if others := {value for value in graph.inputs if value.requires_grad} - weights:
        weights |= others & weight_inputs(graph, len(graph.inputs))
    return [value for value in graph.inputs if value in weights]


def _sinks(graph: Graph) -> dict[Value, None]:
    found = set[Value]()
    for node in reversed(graph.nodes):
        if isinstance(node, Op) and node.target is redirect_gradient:
            found.add(node.inputs[1])
        elif found and not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return dict.fromkeys(value for value in graph.inputs if value in found)

"""Sums pending gradients over ranks, a bucket at a time, while backward goes on."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import attrs
import torch

from shardlang.communication.backend import Backend, Shards
from shardlang.errors import Source
from shardlang.graph.nodes import Finish, Graph, Reshard, Start, Value, handle
from shardlang.graph.transfers import Transfer
from shardlang.language.layout import Layout
from shardlang.planning.reshard_paths import path
from shardlang.runtime.program import Program
from shardlang.runtime.random import RandomState
from shardlang.runtime.spec import Spec

_NO_RANDOM_OPS = RandomState()
_Weight = TypeVar("_Weight")


@attrs.frozen(eq=False)
class GradientBucket:
    """Stands for the weights whose gradients share a collective in a call outside `no_sync`."""

    size: int


@attrs.frozen(cache_hash=True)
class Route:
    """How one weight's terms are summed."""

    terms: Spec
    target: Layout
    wire_dtype: torch.dtype
    source: Source
    reason: str
    bucket: GradientBucket = attrs.field(eq=False)
    position: int = attrs.field(eq=False)
    """Its place in the bucket."""

    @functools.cached_property
    def transfers(self) -> tuple[Transfer, ...]:
        steps, terms = path(self.terms.layout, self.target), self.terms
        starts = (terms.layout, *(layout for _, layout in steps))
        return tuple(
            Transfer(axes, start, end, terms.shapes[0], terms.dtype, self.wire_dtype)
            for start, (axes, end) in zip(starts, steps)
            if start.mesh.real(axes)
        )


class BucketQueue(Generic[_Weight]):
    """Decides when each collective starts. Running and planning share it.

    `reduce` takes the weights of one bucket. It yields after it starts each collective, and ends when all are done.
    """

    def __init__(self, route: Callable[[_Weight], Route], reduce: Callable[[list[_Weight]], Iterator[None]]) -> None:
        self.route, self.reduce = route, reduce
        self.filling: dict[GradientBucket, dict[_Weight, None]] = collections.defaultdict(dict)
        self.travelling: list[Iterator[None]] = []

    def add(self, weight: _Weight) -> None:
        """Notes that a weight's terms are complete, and starts its bucket if they are the last."""
        bucket = self.route(weight).bucket
        self.filling[bucket][weight] = None
        if len(self.filling[bucket]) == bucket.size:
            self._advance(list(self.filling.pop(bucket)))

    def reduce_all(self, weights: Sequence[_Weight]) -> None:
        """Sums the terms of these weights, none of which may be on their way already."""
        self.filling.clear()
        for weight in weights:
            self.add(weight)
        for bucket in list(self.filling):
            self._advance(list(self.filling.pop(bucket)))
        self.wait()

    def wait(self) -> None:
        while self.travelling:
            self._advance([])

    def _advance(self, weights: list[_Weight]) -> None:
        """Waits for what is on its way, so that few buffers exist at once, and starts each next collective."""
        alike: dict[Any, list[_Weight]] = collections.defaultdict(list)
        for weight in sorted(weights, key=lambda weight: self.route(weight).position):
            route = self.route(weight)
            calls = tuple((t.action, t.group, t.wire_dtype) for t in route.transfers)
            alike[route.terms.device, calls, tuple(route.target.stages.items())].append(weight)
        running, self.travelling = [*self.travelling, *map(self.reduce, alike.values())], []
        self.travelling = [each for each in running if next(each, StopIteration) is None]


@functools.lru_cache(maxsize=4096)
def stage_graphs(routes: tuple[Route, ...], stage: int) -> tuple[Graph, Graph]:
    """The graphs that start and finish the collective number `stage` of a bucket."""
    parts = []
    for route in routes:
        transfer, device = route.transfers[stage], route.terms.device
        before, after = (
            Value(transfer.shape, transfer.dtype, device, end, False) for end in (transfer.source, transfer.target)
        )
        change = f"{transfer.source.type_on(transfer.axes)} to {transfer.target.type_on(transfer.axes)}"
        reason = f"accumulated gradient: {route.reason.partition(': <')[0]}: {change}"
        parts.append(Reshard(inputs=(before,), outputs=(after,), source=route.source, transfer=transfer, reason=reason))
    inputs, outputs = tuple(part.inputs[0] for part in parts), tuple(part.outputs[0] for part in parts)
    token, mesh = handle(outputs[0], False), routes[0].target.mesh
    start = Start(inputs=inputs, outputs=(token,), source=routes[0].source, parts=tuple(parts))
    finish = Finish(inputs=(token,), outputs=outputs, source=routes[0].source, parts=tuple(parts))
    return Graph(mesh, inputs, (start,), (token,)), Graph(mesh, (token,), (finish,), outputs)


@functools.lru_cache(maxsize=8192)
def _program(backend: Backend, graph: Graph) -> Program:
    labels = [f"gradient {index} of the bucket" for index in range(len(graph.inputs))]
    return Program(backend, [graph] * len(backend.ranks), "sum_of_gradients", labels, builtin=False)


def summed(routes: tuple[Route, ...], terms: list[Shards], checks: bool) -> Iterator[None]:
    """Replaces each weight's shards in `terms` with those of their sum. It yields after it starts each collective."""
    backend = routes[0].terms.backend
    for stage in range(len(routes[0].transfers)):
        start, finish = (_program(backend, graph) for graph in stage_graphs(routes, stage))
        handles = start.run(list(zip(*terms)), _NO_RANDOM_OPS, checks)
        yield
        terms[:] = zip(*finish.run(handles, _NO_RANDOM_OPS, checks=False))

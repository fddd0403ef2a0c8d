"""Changes the layout of shards outside any trace."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence

import torch

from shardlang.communication.backend import Shards
from shardlang.errors import Source
from shardlang.graph.nodes import Graph, Reshard, Value
from shardlang.graph.transfers import Transfer
from shardlang.language.layout import Layout, Shape
from shardlang.planning.reshard_paths import path
from shardlang.runtime.program import Program
from shardlang.runtime.random import RandomState
from shardlang.runtime.spec import Spec

_NO_RANDOM_OPS = RandomState()


class _Rehearsal(threading.local):
    handler: Callable[[Sequence[Graph], Spec], Shards] | None = None
    """While a step is planned, this takes each reshard's graphs and its result's spec, in place of running it."""


rehearsal = _Rehearsal()


def _graphs(spec: Spec, target: Layout, differentiable: bool, source: Source) -> list[Graph]:
    why = f"reshard from {spec.layout} to {target}"

    def graph(shape: Shape) -> Graph:
        values, nodes = [Value(shape, spec.dtype, spec.device, spec.layout, differentiable)], []
        for axes, layout in path(spec.layout, target):
            transfer = Transfer(axes, values[-1].layout, layout, shape, spec.dtype)
            values.append(Value(shape, spec.dtype, spec.device, layout, differentiable))
            step = Reshard(inputs=(values[-2],), outputs=(values[-1],), source=source, transfer=transfer, reason=why)
            nodes.append(step)
        return Graph(target.mesh, (values[0],), tuple(nodes), (values[-1],))

    graphs = {shape: graph(shape) for shape in set(spec.shapes)}
    return [graphs[shape] for shape in spec.shapes]


@functools.lru_cache(maxsize=1024)
def _program(spec: Spec, target: Layout, differentiable: bool) -> Program:
    graphs = _graphs(spec, target, differentiable, Source("", 0))
    return Program(spec.backend, graphs, "reshard", ["the value"], builtin=True)


def relayout(spec: Spec, shards: Shards, target: Layout, checks: bool = True) -> Shards:
    """The shards of the same value in `target`, which must be `V` on the same axes. Differentiable."""
    if target == spec.layout:
        return shards
    differentiable = shards[0].requires_grad and torch.is_grad_enabled()
    if rehearsal.handler is not None:
        return rehearsal.handler(_graphs(spec, target, differentiable, Source.here()), spec.with_layout(target))
    if spec.backend.kind == "abstract":
        return [shards[0].new_empty(target.largest_shape(spec.shapes[0])).requires_grad_(shards[0].requires_grad)]
    program = _program(spec, target, differentiable)
    return [outputs[0] for outputs in program.run([(shard,) for shard in shards], _NO_RANDOM_OPS, checks)]

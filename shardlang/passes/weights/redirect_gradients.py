"""The pass behind `no_sync`: weights' gradients leave the graph before they are summed. It runs after all others."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

import attrs
import torch

from shardlang.graph.flow import gradient_sources, ragged_axes, reached_by
from shardlang.graph.nodes import Bucket, Finish, Graph, Node, Op, Ref, Release, Reshard, ReshardGroup, Value
from shardlang.graph.redirect import redirect_gradient
from shardlang.graph.transfers import Transfer
from shardlang.passes.rewriting import op_on, reading
from shardlang.planning.alias_analysis import aten, escaping


@attrs.frozen(eq=False)
class Redirect:
    """Where the terms of one weight's gradient go."""

    weight: Value
    sink: Value
    """An extra input of the graph, whose gradient is this rank's term."""
    step: Node
    """The step whose backward would have begun the sum. Weights that share it share a bucket."""
    part: Reshard
    """The weight's part of that step."""


def redirect_gradients(graph: Graph, weights: Collection[Value]) -> tuple[Graph, list[Redirect]]:
    """Cuts the gradient off from the reshards that take each of `weights` to `R`, so backward never reaches them."""
    flushes = {node.outputs[0]: node.inputs[0] for node in graph.nodes if _flushes(node) and node.inputs[0] in weights}
    chains = _chains(graph, {weight: weight for weight in weights} | flushes)
    ends, regathers = _read_elsewhere(graph, chains), any(isinstance(node, Release) for node in graph.nodes)
    redirects: dict[tuple[Value, object], tuple[Redirect, Value]] = {}
    instead: dict[Value, Value] = {}
    nodes: list[Node] = []
    region_start = 0
    for node in graph.nodes:
        if not (node.region and nodes and nodes[-1].region == node.region):
            region_start = len(nodes)
        nodes.append(node if isinstance(node, Release) else _reading(node, instead, chains))
        for part, value in _results(node):
            if value not in ends:
                continue
            key = chains[value], value.layout
            if key not in redirects:
                redirect = Redirect(chains[value], _sink(chains[value], value, part), node, part)
                added: list[Node] = [_arrival(redirect)]
                at = region_start if node.region else len(nodes)
                if redirect.weight in flushes.values():
                    flush = op_on(added[0].outputs[0], part.source, aten.alias.default)
                    added, at = [*added, attrs.evolve(flush, rereads=True)], 0
                redirects[key], nodes[at:at] = (redirect, added[-1].outputs[0]), added
                region_start += len(added)
            instead[value] = attrs.evolve(value)
            nodes.append(
                Op(
                    inputs=(value, redirects[key][1]),
                    outputs=(instead[value],),
                    source=part.source,
                    region=node.region,
                    # Weights are gathered again at the places where they are when this step communicates.
                    rereads=regathers and not node.region,
                    name="redirect_gradient",
                    target=redirect_gradient,
                    args=(Ref(0), Ref(1)),
                    reaches=((1,),),
                )
            )
    found = [redirect for redirect, _ in redirects.values()]
    return attrs.evolve(graph, inputs=(*graph.inputs, *(r.sink for r in found)), nodes=tuple(nodes)), found


def _results(node: Node) -> Sequence[tuple[Reshard, Value]]:
    return list(zip(node.parts, node.outputs)) if isinstance(node, Reshard | Bucket | Finish) else ()


def _flushes(node: Node) -> bool:
    """Whether it is the no-op with which the regather pass ends backward. The weight's sink then needs one too."""
    return isinstance(node, Op) and node.rereads and node.target is aten.alias.default


def _chains(graph: Graph, starts: dict[Value, Value]) -> dict[Value, Value]:
    """Maps to its weight each value that reshards make from one by only turning `I` and `S` into `R`."""
    chains, ragged = dict(starts), ragged_axes(graph)
    for node in graph.nodes:
        for part, value in _results(node):
            transfer, before = part.transfer, part.inputs[0]
            # Ranks with ragged pieces may differ in what reads an `R` value, and must agree on each sum.
            shared = ragged.issuperset(transfer.group) or ragged.isdisjoint(before.layout.axes("R"))
            to_replicated = all(transfer.target.kind(axis) == "R" for axis in transfer.axes)
            if before in chains and shared and to_replicated and transfer.action in ("none", "all_gather"):
                chains[value] = chains[before]
    return chains


def _read_elsewhere(graph: Graph, chains: dict[Value, Value]) -> set[Value]:
    """The values of `chains` whose gradient is a pending sum, and comes from a node that is not in a chain."""
    sources, read = gradient_sources(graph), collections.defaultdict[Value, bool](bool)
    for node in graph.nodes:
        if isinstance(node, Reshard | ReshardGroup):
            for part in node.parts:
                read[part.inputs[0]] |= part.outputs[0] not in chains and bool(sources[part.outputs[0]])
        else:
            for index, result in enumerate(node.outputs):
                read.update(dict.fromkeys(reached_by(node, index) if sources[result] else (), True))
    # What the caller may write into must keep its history.
    escapes = escaping(graph)
    return {v for v in chains if read[v] and graph.mesh.real(v.layout.axes("R")) and v not in escapes}


def _reading(node: Node, instead: dict[Value, Value], chains: dict[Value, Value]) -> Node:
    """The node on the redirected values. The next step of a chain goes on from the value itself."""
    if isinstance(node, Reshard | ReshardGroup):
        own = {
            p.inputs[0]: instead[p.inputs[0]]
            for p in node.parts
            if p.inputs[0] in instead and p.outputs[0] not in chains
        }
        return reading(node, own)
    return reading(node, instead)


def _sink(weight: Value, value: Value, part: Reshard) -> Value:
    """Terms are added up in the weight's dtype, or in that of their sum if it is wider."""
    dtype = (
        torch.promote_types(weight.dtype, part.transfer.dual.wire_dtype) if weight.dtype.itemsize > 1 else value.dtype
    )
    # It holds no numbers, so ranks have nothing to compare as whole.
    return attrs.evolve(value, dtype=dtype, layout=value.layout.with_kind(value.layout.axes("IR"), "P"))


def _arrival(redirect: Redirect) -> Reshard:
    """A step that does nothing. It shows in the graph's schedule when the sink has its whole gradient."""
    sink, part = redirect.sink, redirect.part
    transfer = Transfer((), sink.layout, sink.layout, sink.shape, sink.dtype)
    return Reshard(
        inputs=(sink,), outputs=(attrs.evolve(sink),), source=part.source, transfer=transfer, reason=part.reason
    )

"""Splits activation checkpoints at pipeline stage boundaries, so that recomputation never waits for another stage."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import attrs

from shardlang.graph.nodes import Graph, Node, Reshard, Value
from shardlang.planning.ordering import axes_used
from shardlang.planning.stages import stage_axes


def end_checkpoints_at_stages(graph: Graph) -> Graph:
    axes = stage_axes(graph)
    if not axes or not any(node.region for node in graph.nodes):
        return graph
    nodes, numbers = list[Node](), itertools.count(1)
    for region, group in itertools.groupby(graph.nodes, lambda node: node.region):
        for outside, inside in _parts(list(group), axes) if region else [(list(group), [])]:
            number = next(numbers)
            nodes += [attrs.evolve(node, region=0, keep=False) if region else node for node in outside]
            nodes += [attrs.evolve(node, region=number) for node in inside]
    return attrs.evolve(graph, nodes=tuple(nodes))


def _parts(nodes: Sequence[Node], axes: set[str]) -> Iterator[tuple[list[Node], list[Node]]]:
    """Splits a checkpoint's nodes into pairs: nodes to run outside any checkpoint, and then a smaller checkpoint.

    A node that involves other stages moves out. It splits the checkpoint only if it reads a value computed inside,
    which the send of an input or of a weight does not.
    """
    staged = any(value.layout.stages for node in nodes for value in (*node.inputs, *node.outputs))
    outside, inside, made, stages = list[Node](), list[Node](), set[Value](), None
    for node in nodes:
        own, flows = node.outputs[0].layout.stages, any(value.requires_grad for value in node.outputs)
        sends = isinstance(node, Reshard) and node.transfer.source.stages and node.transfer.changes_stage
        leaves = staged and (sends or axes & axes_used(node) or (flows and not own))
        if not made.isdisjoint(node.inputs) if leaves else own and stages and own != stages:
            yield outside, inside
            outside, inside, made, stages = [], [], set(), None
        if leaves:
            outside.append(node)
        else:
            inside.append(node)
            made.update(node.outputs)
            stages = own or stages
    yield outside, inside

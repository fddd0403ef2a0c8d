"""Dataflow queries: which nodes read a value, and which values get a gradient."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from shardlang.graph.nodes import Graph, Node, Op, Value


def readers(nodes: Iterable[Node]) -> dict[Value, list[Node]]:
    """Maps each value to the nodes that read it, in order. A node that reads a value twice is listed twice."""
    found = collections.defaultdict(list)
    for node in nodes:
        for value in node.inputs:
            found[value].append(node)
    return found


def computed_from(nodes: Iterable[Node], sources: Iterable[Value]) -> set[Value]:
    """The `sources`, and every value that depends on one of them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def reached_by(node: Node, output: int) -> Sequence[Value]:
    """The inputs to which the gradient of the node's output number `output` flows."""
    return [node.inputs[i] for i in node.reaches[output]] if isinstance(node, Op) else node.inputs


def gradient_sources(graph: Graph) -> dict[Value, int]:
    """Maps each value to a bit mask, in which bit `i` is set if backward from output `i` gives it a gradient."""
    sources: dict[Value, int] = collections.defaultdict(int)
    for index, value in enumerate(graph.outputs):
        sources[value] |= value.requires_grad << index
    for node in reversed(graph.nodes):
        for index, value in enumerate(node.outputs):
            if bits := sources[value]:
                for reached in reached_by(node, index):
                    sources[reached] |= bits * reached.requires_grad
    return sources


def draws(graph: Graph) -> bool:
    """Whether any op in the graph draws random numbers."""
    return any(isinstance(node, Op) and node.random for node in graph.nodes)


def ragged_axes(graph: Graph) -> set[str]:
    """The axes of size above 1 on which some value is `V`. Ranks along them may have traced different graphs."""
    layouts = {value.layout for node in graph.nodes for value in (*node.inputs, *node.outputs)}
    return set(graph.mesh.real([axis for layout in layouts for axis in layout.axes("V")]))

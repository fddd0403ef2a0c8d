"""Where values and gradients go in a graph."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from shardlang.graph.nodes import Graph, Node, Op, Value


def readers(nodes: Iterable[Node]) -> dict[Value, list[Node]]:
    """The nodes that read each value, in order, once for each time that they name it."""
    found = collections.defaultdict(list)
    for node in nodes:
        for value in node.inputs:
            found[value].append(node)
    return found


def reached_by(node: Node, output: int) -> Sequence[Value]:
    """The inputs that the gradient of one of the node's outputs goes on to."""
    return [node.inputs[i] for i in node.reaches[output]] if isinstance(node, Op) else node.inputs


def gradient_sources(graph: Graph) -> dict[Value, int]:
    """For each value, a bit for each of the graph's outputs whose backward gives it a gradient."""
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
    """Whether any op takes random numbers."""
    return any(isinstance(node, Op) and node.random for node in graph.nodes)


def ragged_axes(graph: Graph) -> set[str]:
    """The axes along which ranks may have traced other graphs than this one."""
    layouts = {value.layout for node in graph.nodes for value in (*node.inputs, *node.outputs)}
    return set(graph.mesh.real([axis for layout in layouts for axis in layout.axes("V")]))

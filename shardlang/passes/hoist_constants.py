"""The pass that computes constants once, before the first call, instead of in every call."""

from __future__ import annotations

import attrs

from shardlang.graph.nodes import Graph, Node, Op, Reshard, Value
from shardlang.planning.alias_analysis import is_opaque, local_bytes, writable

_LARGEST_CONSTANT = 16 * 2**20
"""A constant lives as long as its trace, so a larger one is made afresh in each call."""


def hoist_constants(graph: Graph) -> Graph:
    """Moves the nodes that depend on no input, such as a rotary table or a mask, into `graph.constants`."""
    written, known = writable(graph), set[Value]()
    constants, nodes = list(graph.constants), []
    for node in graph.nodes:
        if known.issuperset(node.inputs) and written.isdisjoint(node.outputs) and _can_run_once(node):
            known.update(node.outputs)
            constants.append(attrs.evolve(node, region=0))
        else:
            nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes), constants=tuple(constants))


def _can_run_once(node: Node) -> bool:
    if isinstance(node, Op):
        repeatable = not (node.random or node.fallback or is_opaque(node))
    else:
        repeatable = isinstance(node, Reshard) and not node.transfer.communicates
    return repeatable and not any(v.requires_grad or local_bytes(v) > _LARGEST_CONSTANT for v in node.outputs)

"""The pass that lets an all-reduce overwrite its input, where nothing else reads that tensor."""

from __future__ import annotations

import attrs

from shardlang.graph.flow import readers
from shardlang.graph.nodes import Graph, Node, Op, Reshard
from shardlang.planning.alias_analysis import CONTRACTIONS, escaping


def reduce_in_place(graph: Graph) -> Graph:
    """Marks the reshards that need not copy their input, because a matmul just made it and nothing else reads it."""
    read_by, escapes = readers(graph.nodes), escaping(graph)
    fresh = {node.outputs[0]: node.region for node in graph.nodes if _contracts(node)}
    kept = {value for node in graph.nodes if node.keep for value in node.outputs}

    def marked(node: Reshard) -> Reshard:
        (before,), (after,) = node.inputs, node.outputs
        forward = fresh.get(before) == node.region and len(read_by[before]) == 1 and escapes.isdisjoint((before, after))
        # A selective checkpoint that repeats the all-reduce needs the product as it was.
        forward = forward and (node.keep or before not in kept)
        # A matmul with a bias is left out: a bias of the result's shape would share the gradient tensor.
        backward = after not in escapes and all(_contracts(n) and len(n.inputs) == 2 for n in read_by[after])
        return attrs.evolve(node, spare=(forward, backward)) if forward or backward else node

    return attrs.evolve(graph, nodes=tuple(marked(n) if isinstance(n, Reshard) else n for n in graph.nodes))


def _contracts(node: Node) -> bool:
    return isinstance(node, Op) and node.target in CONTRACTIONS

"""The pass that stops a selective checkpoint from keeping what the tuning options say to gather again."""

from __future__ import annotations

import attrs

from shardlang.graph.nodes import ATTENTION, Graph, Node, Op, Reshard
from shardlang.planning.weights import derived_from, weight_inputs


def free_gathered(graph: Graph, arguments: int) -> Graph:
    """Without a checkpoint such an all-gather runs again in backward too, so this adds no collective."""
    if not any(node.keep for node in graph.nodes):
        return graph
    weights = derived_from(graph, weight_inputs(graph, arguments), arguments)
    keys = {v for node in graph.nodes if isinstance(node, Op) and node.name in ATTENTION for v in node.inputs[1:3]}

    def is_freed(node: Node) -> bool:
        if not (node.keep and isinstance(node, Reshard) and node.transfer.action == "all_gather"):
            return False
        if node.inputs[0] in weights:
            return graph.tuning.regather_weights
        return graph.tuning.regather_activations or node.outputs[0] in keys

    return attrs.evolve(graph, nodes=tuple(attrs.evolve(n, keep=False) if is_freed(n) else n for n in graph.nodes))

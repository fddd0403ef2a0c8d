"""Finds the graphs that can run below autograd, as under `inference_mode`, which saves a fifth of a small op's time.

Autograd then neither links a view to its base nor counts writes, so the caller must not be able to tell.
"""

from __future__ import annotations

from shardlang.graph.nodes import Effect, Graph, Op, Value
from shardlang.planning.alias_analysis import is_opaque, may_alias

_FEWEST_NODES = 4
"""Switching autograd off and on costs what it saves on a few ops."""


def can_skip_autograd(graph: Graph, updates: int) -> bool:
    """Whether nothing has a gradient, and each result has memory of its own. The last `updates` outputs are none."""
    if graph.tuning.compile or len(graph.nodes) < _FEWEST_NODES or any(value.requires_grad for value in graph.inputs):
        return False
    if any(isinstance(n, Op) and is_opaque(n) and not isinstance(n.target, Effect) for n in graph.nodes):
        return False
    results = graph.outputs[: len(graph.outputs) - updates]
    owners: dict[Value, Value] = {value: value for value in results}
    for node in reversed(graph.nodes):
        if (found := {owners[value] for value in node.outputs if value in owners}) and may_alias(node):
            owner = found.pop()
            if found or any(owners.setdefault(value, owner) is not owner for value in node.inputs):
                return False
    return owners.keys().isdisjoint(graph.inputs)

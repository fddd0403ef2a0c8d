"""The pass that removes views and casts which change nothing."""

from __future__ import annotations

import attrs

from shardlang.graph.nodes import Graph, Op, Ref, Value
from shardlang.passes.eliminate_dead_code import eliminate_dead_code
from shardlang.passes.rewriting import reading
from shardlang.planning.alias_analysis import CASTS, aten, writable

_KEEP_ORDER = {aten.reshape.default, aten.view.default, aten.expand.default, aten.slice.Tensor, aten.alias.default}


def drop_no_ops(graph: Graph) -> Graph:
    """Removes views and casts that change nothing, and reshapes that are only reshaped again."""
    written, replacements, nodes = writable(graph), dict[Value, Value](), []
    reshaped: dict[tuple[Value, int], Value] = {}
    for node in graph.nodes:
        node = reading(node, replacements)
        if isinstance(node, Op) and node.target is aten.reshape.default:
            if before := reshaped.get((node.inputs[0], node.region)):
                node = attrs.evolve(node, inputs=(before,))
            reshaped[node.outputs[0], node.region] = node.inputs[0]
        if isinstance(node, Op) and _does_nothing(node) and node.outputs[0] not in written:
            replacements[node.outputs[0]] = node.inputs[0]
        else:
            nodes.append(node)
    return eliminate_dead_code(attrs.evolve(graph, nodes=tuple(nodes)))


def _does_nothing(op: Op) -> bool:
    if op.target in CASTS:
        fits = op.args[0] == Ref(0) and dict(op.kwargs).get("memory_format") is None
    else:
        fits = op.target in _KEEP_ORDER or op.target is aten.detach.default
    return fits and attrs.astuple(op.inputs[0], recurse=False) == attrs.astuple(op.outputs[0], recurse=False)

"""The pass after which autocast sends nothing more often, and no gradient wider, than weights of its dtype would."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import attrs

from shardlang.graph.flow import ragged_axes, readers
from shardlang.graph.nodes import Graph, Node, Reshard, Value
from shardlang.passes.rewriting import reading
from shardlang.passes.weights.cast_before_gathers import final_readers, narrows_to
from shardlang.planning.alias_analysis import writable
from shardlang.planning.weights import reduces_gradient


def merge_autocasts(graph: Graph, under_autocast: Collection[Value]) -> Graph:
    """`under_autocast` has the results of the casts that were traced under autocast. Other casts are left alone."""
    casts = [n for n in graph.nodes if n.outputs[0] in under_autocast and narrows_to(n, n.inputs[0])]
    return _merged(_with_narrow_sums(graph, set(casts)), casts) if casts else graph


def _with_narrow_sums(graph: Graph, casts: set[Node]) -> Graph:
    """Sums a gradient in the dtype in which all its terms were computed, unless an option names another."""
    read_by, outputs, ragged = readers(graph.nodes), set(graph.outputs), ragged_axes(graph)

    def narrowed(node: Node) -> Node:
        if not (isinstance(node, Reshard) and reduces_gradient(node)) or node.transfer.reduce_dtype:
            return node
        # Another rank, with a ragged piece, may read the value in another dtype.
        if not node.transfer.communicates and ragged.intersection(node.transfer.group):
            return node
        found = final_readers(node.outputs[0], read_by, outputs)
        dtypes = {reader.outputs[0].dtype if reader in casts and reader else None for reader, _ in found}
        if len(dtypes) != 1 or not (dtype := dtypes.pop()):
            return node
        return attrs.evolve(node, transfer=attrs.evolve(node.transfer, reduce_dtype=dtype))

    return attrs.evolve(graph, nodes=tuple(map(narrowed, graph.nodes)))


def _merged(graph: Graph, casts: list[Node]) -> Graph:
    """Autocast casts an activation again for each layer that reads it, and each cast would get its own collective."""
    resharded = {v for node in graph.nodes if isinstance(node, Reshard) for v in (*node.inputs, *node.outputs)}
    written, replacements = writable(graph), dict[Value, Value]()
    done: dict[Any, Value] = {}
    for cast in casts:
        (x,), (result,) = cast.inputs, cast.outputs
        if result not in written and (x in resharded or result in resharded):
            first = done.setdefault((x, result.dtype, cast.region), result)
            replacements |= {} if first is result else {result: first}
    nodes = [reading(node, replacements) for node in graph.nodes if node.outputs[0] not in replacements]
    return attrs.evolve(graph, nodes=tuple(nodes))

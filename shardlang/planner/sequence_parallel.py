"""Finds the submodules whose boundaries to split along the sequence, so that norms and residuals run on a share."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from shardlang.graph.nodes import ATTENTION, Node, Value
from shardlang.modules.patterns import outermost
from shardlang.planner.module_graph import ModuleGraph, SubmoduleCall
from shardlang.planner.propagation import Linear, ParallelBlock

Boundary = tuple[int | None, int]
"""The dimension to split of a submodule's first tensor in, or None to leave it as it comes, and of its first out."""


def sequence_boundaries(graph: ModuleGraph, blocks: Sequence[ParallelBlock]) -> dict[str, Boundary]:
    """Boundaries for the layers that hold a block and its residual connection, and for the row-parallel submodules.

    The second kind makes a pending sum a reduce-scatter even where dropout or a norm follows it.
    """
    rows = {layer.node: layer for block in blocks for layer in block.rows}
    columns = {layer.output for block in blocks for layer in block.columns}
    lengths = _attended_lengths(graph)
    # Calls are listed as they end, so a call comes before those that contain it.
    enclosing: dict[Linear, list[SubmoduleCall]] = collections.defaultdict(list)
    outputs = {layer.output: layer for layer in rows.values()}
    for call in graph.calls:
        for value in call.computes.intersection(outputs):
            enclosing[outputs[value]].append(call)
    layers: dict[SubmoduleCall, Boundary] = {}
    ends: dict[SubmoduleCall, Boundary] = {}
    for row in rows.values():
        calls = [call for call in enclosing[row] if call.leaving and len(call.leaving.shape) > 2]
        holding = (call for call in calls if not call.computes.isdisjoint(columns))
        if (layer := next((call for call in holding if _has_residual(graph, call, rows)), None)) and layer.leaving:
            layers[layer] = (_sequence_dim(layer.leaving, lengths),) * 2
        # A bias is added after an all-reduce, so a boundary behind it would only slice the result.
        if calls and calls[0].leaving is row.output and len(row.node.inputs) == 2:
            ends[calls[0]] = None, _sequence_dim(row.output, lengths)
    by_path = _agreed(graph, layers)
    return {path: by_path[path] for path in outermost(by_path)} | _agreed(graph, ends)


def _agreed(graph: ModuleGraph, wanted: dict[SubmoduleCall, Boundary]) -> dict[str, Boundary]:
    """The boundary of each submodule that needs the same one in all of its calls."""
    found: dict[str, set[Boundary | None]] = collections.defaultdict(set)
    for call in graph.calls:
        found[call.path].add(wanted.get(call))
    return {path: boundary for path, own in found.items() if len(own) == 1 and (boundary := own.pop())}


def _has_residual(graph: ModuleGraph, call: SubmoduleCall, rows: Collection[Node]) -> bool:
    """Whether the call's input reaches its output by a way that passes no row-parallel layer."""
    if call.entering is None or call.leaving is None or call.entering.shape != call.leaving.shape:
        return False
    todo, seen = [call.leaving], set[Value]()
    while todo:
        if (value := todo.pop()) is call.entering:
            return True
        if value not in seen and value in call.computes and (node := graph.producers.get(value)) and node not in rows:
            seen.add(value)
            todo += [earlier for earlier in node.inputs if earlier.shape == value.shape]
    return False


def _attended_lengths(graph: ModuleGraph) -> set[int]:
    """The numbers of queries in the graph's attention."""
    queries = (node.inputs[0] for node in graph.nodes if getattr(node, "name", "") in (*ATTENTION, "softmax"))
    return {query.shape[-2] for query in queries if len(query.shape) > 2}


def _sequence_dim(value: Value, lengths: Collection[int]) -> int:
    """Dimension 1, unless only dimension 0 has a length that attention runs over."""
    return 0 if value.shape[0] in lengths and value.shape[1] not in lengths else 1

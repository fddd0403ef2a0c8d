"""Tells a call's weights from its data, and finds the weights of each layer. Buckets are made of those groups.

Data never shares a bucket, so that buckets are the same at every batch size and sequence length.
"""

from __future__ import annotations

from collections.abc import Sequence

from shardlang.graph.flow import ragged_axes
from shardlang.graph.nodes import Graph, Op, Value
from shardlang.planning.bucket_sizes import layers_of
from shardlang.planning.ordering import stored_values

Groups = tuple[tuple[Value, ...], ...]


def weight_groups(graph: Graph, paths: Sequence[str], of_modules: Sequence[Sequence[Value]]) -> Groups:
    """The graph's `weight_groups`.

    Args:
        graph: Its first inputs are the call's arguments, and the others are tensors that it closes over.
        paths: Where each argument is, such as "params['layers'][3]['wq']".
        of_modules: The groups of the modules that the call runs. If there are any, all its arguments are data.
    """
    groups: dict[object, list[Value]] = {}
    if not of_modules:
        data = _first_operands(graph)
        for value, path in zip(graph.inputs, paths):
            if layers := layers_of(path):
                groups.setdefault(layers[-1], []).append(value)
            elif value not in data and (value.dtype.is_floating_point or value.dtype.is_complex):
                groups[value] = [value]
    known = {value for group in of_modules for value in group}
    others = [(value,) for value in graph.inputs[len(paths) :] if value not in known]
    return (*map(tuple, of_modules), *map(tuple, groups.values()), *others)


def _first_operands(graph: Graph) -> set[Value]:
    """The inputs that computation starts from: each is the first operand of an op that reads nothing computed."""
    if ragged_axes(graph):
        # The data is `V` then, and ranks may have traced different ops.
        return set()
    stored, found = stored_values(graph), set[Value]()
    for node in reversed(graph.nodes):
        if not node.inputs or not stored.issuperset(node.inputs):
            continue
        if stored.issuperset(node.outputs):
            found.update(node.inputs if not found.isdisjoint(node.outputs) else ())
        elif isinstance(node, Op):
            # A look-up takes its table first.
            found.add(node.inputs[1 if "embedding" in node.name and len(node.inputs) > 1 else 0])
    return found

"""The passes that sum a weight's own gradient, and not that of a cast or a view of it, and in a chosen dtype."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence

import attrs
import torch

from shardlang.graph.flow import ragged_axes, reached_by
from shardlang.graph.nodes import Graph, Node, Reshard, Value
from shardlang.passes.rewriting import reading
from shardlang.planning.weights import derived_from, reduces_gradient, weight_inputs


def set_gradient_dtypes(graph: Graph, arguments: int, dtypes: Mapping[Value, torch.dtype]) -> Graph:
    """Applies `grad_reduce_dtype`. `dtypes` has the one that was in force for the result of each reshard."""
    if not dtypes:
        return graph
    derived = derived_from(graph, weight_inputs(graph, arguments), arguments)

    def with_dtype(node: Node) -> Node:
        result = node.outputs[0]
        if not (isinstance(node, Reshard) and reduces_gradient(node) and result in derived and result in dtypes):
            return node
        return attrs.evolve(node, transfer=attrs.evolve(node.transfer, reduce_dtype=dtypes[result]))

    return reduce_at_weights(attrs.evolve(graph, nodes=tuple(map(with_dtype, graph.nodes))), derived)


def reduce_at_weights(graph: Graph, derived: Collection[Value]) -> Graph:
    """Moves each cast from `I` to `R`, whose backward is an all-reduce, from a `derived` value up to its weights.

    Backward is linear, so the terms of a sum can flow through the ops between. A weight is left as it is if some of its
    gradient is whole already, as that of a penalty on its norm is.
    """
    ragged = ragged_axes(graph)
    retyped: dict[Value, Sequence[str]] = {}
    models: dict[Value, Reshard] = {}
    for values, nodes, exits in _families(graph, derived):
        casts = {axis: node for node in reversed(nodes) for axis in _axes_cast(node)}
        for node in nodes:
            # Ranks with ragged pieces may differ in what reads an `R` value, so such a cast has to stay.
            if node.inputs and ragged.intersection(node.inputs[0].layout.axes("R")):
                casts = {axis: cast for axis, cast in casts.items() if axis not in _axes_cast(node)}
        weights = values.difference(value for node in nodes for value in node.outputs)
        axes = [axis for axis in graph.mesh.axes if axis in casts and _can_move(axis, weights, values, nodes, exits)]
        if any(set(axes).intersection(_axes_cast(node)) and node.inputs[0] not in weights for node in nodes):
            retyped |= dict.fromkeys(values, axes)
            models |= dict.fromkeys(weights, casts[axes[0]])  # type: ignore[arg-type]
    return _retyped(graph, retyped, models) if retyped else graph


def _axes_cast(node: Node) -> list[str]:
    """The axes of more than one rank along which the node casts from `I` to `R`."""
    if not isinstance(node, Reshard):
        return []
    transfer = node.transfer
    return [axis for axis in transfer.group if (transfer.source.kind(axis), transfer.target.kind(axis)) == ("I", "R")]


def _families(graph: Graph, derived: Collection[Value]) -> list[tuple[set[Value], list[Node], list[Value]]]:
    """Groups the derived values between which gradients flow.

    Each group comes with the nodes that compute its values, and with those values that anything else reads.
    """
    parents = {value: value for value in derived if value.requires_grad}

    def root(value: Value) -> Value:
        while parents[value] is not value:
            value = parents[value]
        return value

    inner, exits = [], [value for value in graph.outputs if value in parents]
    for node in graph.nodes:
        results = [value for value in node.outputs if value.requires_grad]
        if results and all(value in parents for value in results):
            inner.append((results[0], node))
            for value in (*node.inputs, *results):
                if value in parents:
                    parents[root(value)] = root(results[0])
        elif not parents.keys().isdisjoint(node.inputs):
            exits += [v for index in range(len(node.outputs)) for v in reached_by(node, index) if v in parents]
    families: dict[Value, tuple[set[Value], list[Node], list[Value]]] = collections.defaultdict(lambda: (set(), [], []))
    for value in parents:
        families[root(value)][0].add(value)
    for result, node in inner:
        families[root(result)][1].append(node)
    for value in exits:
        families[root(value)][2].append(value)
    return list(families.values())


def _can_move(axis: str, weights: set[Value], values: set[Value], nodes: list[Node], exits: list[Value]) -> bool:
    steps = [node for node in nodes if isinstance(node, Reshard) and axis in node.transfer.axes]
    return (
        all(value.layout.kind(axis) == "I" for value in weights)
        and all(value.layout.kind(axis) in "IR" for value in values)
        and all(axis in _axes_cast(step) for step in steps)
        and all(value.layout.kind(axis) == "R" for value in exits)
    )


def _retyped(graph: Graph, axes: Mapping[Value, Sequence[str]], models: dict[Value, Reshard]) -> Graph:
    """Makes each value `R` on its `axes`, with one cast for each weight in place of the later ones."""
    new = {value: attrs.evolve(value, layout=value.layout.with_kind(own, "R")) for value, own in axes.items()}
    nodes: list[Node] = []
    region_start = 0
    for node in graph.nodes:
        if not (node.region and nodes and nodes[-1].region == node.region):
            region_start = len(nodes)
        if axes.keys().isdisjoint(node.outputs):
            # It may read a weight without a gradient, and before the weight's cast.
            nodes.append(reading(node, {v: new[v] for v in node.inputs if v in new and v not in models}))
            continue
        for weight in node.inputs:
            if model := models.pop(weight, None):
                nodes.insert(region_start, _cast_like(model, weight, new[weight], tuple(axes[weight])))
                region_start += 1
        before, node = node.outputs[0], reading(node, new)
        node = attrs.evolve(node, outputs=tuple(new.get(value, value) for value in node.outputs))
        if isinstance(node, Reshard):
            left = tuple(axis for axis in node.transfer.axes if axis not in axes[before])
            if not left:
                new[before] = node.inputs[0]
                continue
            ends = {"source": node.inputs[0].layout, "target": node.outputs[0].layout}
            node = attrs.evolve(node, transfer=attrs.evolve(node.transfer, axes=left, **ends))  # type: ignore[arg-type]
        nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes), outputs=tuple(new.get(value, value) for value in graph.outputs))


def _cast_like(model: Reshard, weight: Value, result: Value, axes: tuple[str, ...]) -> Reshard:
    source, target = weight.layout, result.layout
    transfer = attrs.evolve(
        model.transfer, axes=axes, source=source, target=target, shape=weight.shape, dtype=weight.dtype
    )
    if weight.dtype != model.transfer.dtype:
        transfer = attrs.evolve(transfer, reduce_dtype=model.transfer.dual.wire_dtype)
    reason = f"{model.reason.partition(': <')[0]}: {source.type_on(axes)} to {target.type_on(axes)}"
    return attrs.evolve(model, inputs=(weight,), outputs=(result,), region=0, transfer=transfer, reason=reason)

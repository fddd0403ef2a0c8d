"""Tells weights from activations in a graph."""

from __future__ import annotations

import math
from collections.abc import Collection

from shardlang.graph.nodes import Graph, Node, Op, Reshard, Value
from shardlang.planning.alias_analysis import is_opaque
from shardlang.planning.ordering import stored_values

_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "convolution")
"""Ops whose first operand is the data, and whose second is the weight."""
_PRODUCTS = {"matmul": 0, "mm": 0, "bmm": 0, "addmm": 1}
"""Ops that could have their weight on either side, each with the position of its left factor."""


def weight_inputs(graph: Graph, arguments: int) -> set[Value]:
    """The inputs that are weights. The first `arguments` inputs are arguments, and the rest are closed over.

    A tensor that is closed over, as a module's parameters are, is a weight. So is an argument of floats, unless it is
    `V`, or flows into the data operand of a layer: the `x` of `F.linear(x, w)` or of `x @ w`.
    """
    stored, data = stored_values(graph), set[Value]()
    for node in reversed(graph.nodes):
        if isinstance(node, Op) and (node.name in _LAYERS or node.name in _PRODUCTS):
            left, right = node.inputs[(at := _PRODUCTS.get(node.name, 0))], node.inputs[at + 1]
            if node.name in _LAYERS or (right in stored and right.requires_grad >= left.requires_grad):
                data.add(left)
        elif found := [value for value in node.outputs if value in data]:
            data.update(value for value in node.inputs if _has_size_of(value, found[0], node))
    return {
        value
        for index, value in enumerate(graph.inputs)
        if value.dtype.is_floating_point or value.dtype.is_complex
        if "V" not in value.layout.kinds and (index >= arguments or value not in data)
    }


def _has_size_of(operand: Value, result: Value, node: Node) -> bool:
    """Whether `operand` is what the node works on, rather than a gain, a bias or a table of embeddings."""
    if isinstance(node, Op) and node.name == "embedding":
        return False
    return len(node.inputs) == 1 or math.prod(operand.shape) == math.prod(result.shape)


def derived_from(graph: Graph, weights: Collection[Value], arguments: int) -> set[Value]:
    """The `weights`, and what is computed from them and constants alone, such as `w.T`, `1 + w` or `w.to(dtype)`.

    What mixes an argument with another weight is left out, since that argument may be an activation after all.
    """
    derived, constants = set(weights), set[Value]()
    from_arguments = derived.intersection(graph.inputs[:arguments])
    for node in graph.nodes:
        operands = set(node.inputs) - constants
        if isinstance(node, Op) and (node.random or is_opaque(node)):
            continue
        if not operands:
            constants.update(node.outputs)
        elif derived.issuperset(operands) and (len(operands) == 1 or from_arguments.isdisjoint(operands)):
            derived.update(value for value in node.outputs if not {"V", "P"}.intersection(value.layout.kinds))
            from_arguments.update(() if from_arguments.isdisjoint(operands) else node.outputs)
    return derived


def reduces_gradient(node: Node) -> bool:
    """Whether the node is a reshard whose backward sums a gradient over ranks."""
    if not isinstance(node, Reshard) or not node.outputs[0].requires_grad:
        return False
    return node.transfer.action in ("none", "all_gather") and node.transfer.dual.action in _SUMS


_SUMS = ("all_reduce", "reduce_scatter")

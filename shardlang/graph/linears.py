"""Linear layers in a graph, and the two nodes that postpone the gradient of a layer's weight."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs
import torch

from shardlang.graph.nodes import Node, Op, Ref, Value

aten = torch.ops.aten

_WEIGHT_ARGUMENT: dict[Any, int] = {
    aten.linear.default: 1,
    aten.matmul.default: 1,
    aten.mm.default: 1,
    aten.addmm.default: 2,
}


@attrs.frozen(eq=False, kw_only=True)
class WeightGradient(Op):
    """An `alias` of a weight, for one `DeferredLinear`. Its backward computes that layer's gradient for the weight.

    Backward runs the nodes in reverse, so the earlier this stands, the later that product is computed.
    """


@attrs.frozen(eq=False, kw_only=True)
class DeferredLinear(Op):
    """A linear layer whose weight comes from a `WeightGradient`. Its backward leaves the weight's gradient to that."""


def linear_operands(node: Node) -> tuple[int, int] | None:
    """If the node multiplies rows of floats by a matrix, and at most adds a vector, the indices of those two inputs."""
    if not isinstance(node, Op) or node.kwargs or (position := _WEIGHT_ARGUMENT.get(node.target)) is None:
        return None
    rows, weight = node.args[position - 1 : position + 1]
    assert isinstance(rows, Ref) and isinstance(weight, Ref)
    others = [value for index, value in enumerate(node.inputs) if index not in (rows.index, weight.index)]
    x, w = node.inputs[rows.index], node.inputs[weight.index]
    fits = x is not w and len(x.shape) >= 2 and len(w.shape) == 2 and all(len(bias.shape) == 1 for bias in others)
    return (rows.index, weight.index) if fits and x.dtype.is_floating_point else None


def is_split_on(weight: Value, axes: Iterable[str]) -> bool:
    return any(weight.layout.kind(axis) == "S" for axis in axes)

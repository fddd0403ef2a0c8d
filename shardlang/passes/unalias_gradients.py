"""The pass that gives each argument's gradient memory of its own, since autograd accumulates into `.grad` in place."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from shardlang.graph.flow import gradient_sources, reached_by
from shardlang.graph.nodes import Bucket, Finish, Graph, Node, Op, Reshard, ReshardGroup, Value
from shardlang.passes.rewriting import op_on, preceded
from shardlang.planning.alias_analysis import CASTS, aten, is_view, shard_sizes

# A value's gradient is a tensor of its own, a tensor that is also passed elsewhere, or a view of such a tensor.
_OWN, _SHARED, _VIEW = range(3)
_PASS_GRADIENT_THROUGH = {"add", "sub", "rsub", "alias", "clone", "contiguous", "positive"}
_PASS_GRADIENT_VIEWS = {"cat", "concat", "concatenate", "stack", "sum"}
_FILL_ZEROS = {"slice", "select", "narrow", "diagonal", "unfold"}


def unalias_gradients(graph: Graph) -> Graph:
    """Copies an argument's gradient if it would be a view of another gradient, or of the caller's `grad_output`.

    Autograd stores a view as `.grad` without copying it, and the next backward adds to it in place. Such views arise
    here where they would not on one device: `flatten_batch_dims` adds views, and simulated replicas share one gradient.
    """
    kinds, first_readers = _gradient_kinds(graph), {v: node for node in reversed(graph.nodes) for v in node.inputs}
    # A full slice, or `* 1` for a scalar, costs almost nothing in forward, and makes a new tensor in backward.
    copies = [
        op_on(value, first_readers[value].source, *((aten.slice.Tensor,) if value.shape else (aten.mul.Tensor, 1)))
        for value in graph.inputs
        if kinds[value] == _VIEW
    ]
    return preceded(graph, copies)


def _gradient_kinds(graph: Graph) -> dict[Value, int]:
    sources = gradient_sources(graph)
    terms: dict[Value, list[tuple[int, int]]] = collections.defaultdict(list)
    """For each term of a value's gradient: its kind, and the outputs whose backward brings it."""

    def kind(value: Value) -> int:
        # The sum of two terms is a new tensor.
        summed = sum(bits == sources[value] for _, bits in terms[value]) > 1
        return _OWN if summed else max((own for own, _ in terms[value]), default=_OWN)

    for index, value in enumerate(graph.outputs):
        terms[value] += [(_SHARED, 1 << index)] * value.requires_grad
    for node in reversed([part for entry in graph.nodes for part in _parts(entry)]):
        for index, result in enumerate(node.outputs):
            if sources[result]:
                reached = reached_by(node, index)
                for value in reached:
                    terms[value].append(
                        (_input_gradient_kind(node, value, kind(result), len(reached)), sources[result])
                    )
    return {value: kind(value) for value in graph.inputs}


def _parts(node: Node) -> Sequence[Node]:
    return node.parts if isinstance(node, Bucket | Finish) else () if isinstance(node, ReshardGroup) else (node,)


def _input_gradient_kind(node: Node, value: Value, kind: int, operands: int) -> int:
    """The kind of gradient that the node's backward gives `value`, if its result's gradient is of `kind`.

    `operands` is the number of inputs that get a gradient.
    """
    if isinstance(node, Reshard):
        return kind if node.transfer.dual.action in ("none", "keep_one") else _OWN
    assert isinstance(node, Op)
    result = node.outputs[0]
    if node.name in _PASS_GRADIENT_THROUGH or node.target in CASTS:
        as_it_is = (len(value.shape), value.dtype) == (len(result.shape), result.dtype)
        return max(kind, _SHARED * (operands > 1)) if as_it_is else _OWN
    # The gradient of a sum is expanded, and autograd copies that.
    expands = node.name == "sum" and _smallest_numel(value) > _smallest_numel(result)
    views = node.name in _PASS_GRADIENT_VIEWS or (is_view(node) and node.name not in _FILL_ZEROS)
    return _VIEW if kind and views and not expands else _OWN


def _smallest_numel(value: Value) -> int:
    """The number of elements in the smallest shard that is not empty."""
    return math.prod(min(filter(None, found), default=1) for found in shard_sizes(value))

"""The pass that sends a tensor, and its gradient, in the narrower dtype in which the tensor is used."""

from __future__ import annotations

import attrs
import torch

from shardlang.graph.flow import ragged_axes, readers
from shardlang.graph.nodes import Graph, Node, Op, Ref, Reshard, Value
from shardlang.planning.alias_analysis import CASTS, aten
from shardlang.planning.weights import reduces_gradient

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_REARRANGEMENTS = (aten.t, aten.numpy_T, aten.mT, aten.transpose, aten.permute, aten.reshape)


def cast_before_gathers(graph: Graph) -> Graph:
    """Runs an all-gather or an all-to-all in a lower precision if every reader casts the result to it."""
    graph = _narrow_gradients(graph)
    read_by, outputs = readers(graph.nodes), set(graph.outputs)
    replaced: dict[Node, list[Node]] = {}
    for gather in graph.nodes:
        if not isinstance(gather, Reshard) or gather.transfer.action not in ("all_gather", "all_to_all"):
            continue
        chain: list[Node] = [gather]
        while len(casts := read_by[chain[-1].outputs[0]]) == 1 and _rearranges(casts[0]):
            chain += casts
        dtypes = _precisions_read(gather.outputs[0], read_by, outputs)
        if len(dtypes) != 1 or not (dtype := dtypes.pop()):
            continue
        reason = gather.reason.replace(": <", f" as {str(dtype).removeprefix('torch.')}: <", 1)
        apart = any(node.region != gather.region for node in (*chain, *casts))
        if apart or len(casts) > 1 or isinstance(casts[0], Reshard):
            transfer = attrs.evolve(gather.transfer, rounded=dtype)
            replaced[gather] = [attrs.evolve(gather, transfer=transfer, reason=reason)]
            continue
        values = [gather.inputs[0], *(attrs.evolve(n.outputs[0], dtype=dtype) for n in chain[:-1]), casts[0].outputs[0]]
        narrow = [attrs.evolve(gather, transfer=attrs.evolve(gather.transfer, cast=dtype), reason=reason), *chain[1:]]
        for old, new, before, after in zip(chain, narrow, values, values[1:]):
            replaced[old] = [attrs.evolve(new, inputs=(before,), outputs=(after,))]
        replaced[casts[0]] = []
    return attrs.evolve(graph, nodes=tuple(new for node in graph.nodes for new in replaced.get(node, [node])))


def _narrow_gradients(graph: Graph) -> Graph:
    """Sums a gradient in the lower precision in which its terms were computed, unless an option names another."""
    read_by, outputs, ragged = readers(graph.nodes), set(graph.outputs), ragged_axes(graph)

    def narrowed(node: Node) -> Node:
        if not (isinstance(node, Reshard) and reduces_gradient(node)) or node.transfer.reduce_dtype:
            return node
        # Another rank, with a ragged piece, may read the value in another dtype.
        if not node.transfer.communicates and ragged.intersection(node.transfer.group):
            return node
        dtypes = _precisions_read(node.outputs[0], read_by, outputs)
        if len(dtypes) != 1 or not (dtype := dtypes.pop()):
            return node
        return attrs.evolve(node, transfer=attrs.evolve(node.transfer, reduce_dtype=dtype))

    return attrs.evolve(graph, nodes=tuple(map(narrowed, graph.nodes)))


def _precisions_read(value: Value, read_by: dict[Value, list[Node]], outputs: set[Value]) -> set[torch.dtype | None]:
    """The narrower dtypes to which the readers of `value` cast it, with None if any reader needs it uncast.

    The number of readers must not matter: ranks with ragged pieces may read a weight different numbers of times.
    """
    found, todo = set[torch.dtype | None](), [value]
    while todo and None not in found:
        value = todo.pop()
        found.update([None] * (value in outputs))
        found.update(narrows_to(node, value) for node in read_by[value] if not _moves(node))
        todo += [node.outputs[0] for node in read_by[value] if _moves(node)]
    return found


def _moves(node: Node) -> bool:
    """Whether the node only rearranges elements or hands them to other ranks, so that a cast could come first."""
    if isinstance(node, Reshard):
        return node.transfer.action in ("none", "slice", "all_gather", "all_to_all")
    return _rearranges(node)


def _rearranges(node: Node) -> bool:
    return isinstance(node, Op) and getattr(node.target, "overloadpacket", None) in _REARRANGEMENTS


def narrows_to(node: Node, value: Value) -> torch.dtype | None:
    """The result's dtype if the node only casts `value` to a narrower one, and otherwise None."""
    if not (isinstance(node, Op) and node.target in CASTS and node.inputs == (value,) and node.args[0] == Ref(0)):
        return None
    result = node.outputs[0]
    narrows = value.dtype.is_floating_point and result.dtype in _NARROW and result.dtype.itemsize < value.dtype.itemsize
    same = (result.device, result.layout, result.requires_grad) == (value.device, value.layout, value.requires_grad)
    return result.dtype if narrows and same else None

"""The pass that casts a tensor to a narrower dtype before its all-gather, so that fewer bytes are sent."""

from __future__ import annotations

from collections.abc import Iterator

import attrs
import torch

from shardlang.graph.flow import readers
from shardlang.graph.nodes import Graph, Node, Op, Ref, Reshard, Value
from shardlang.planning.alias_analysis import CASTS, aten

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_REARRANGEMENTS = (aten.t, aten.numpy_T, aten.mT, aten.transpose, aten.permute, aten.reshape)


def cast_before_gathers(graph: Graph) -> Graph:
    """Runs an all-gather or an all-to-all in a lower precision if every reader casts the result to it.

    The dtype in which gradients are summed does not change.
    """
    read_by, outputs = readers(graph.nodes), set(graph.outputs)
    replaced: dict[Node, list[Node]] = {}
    for gather in graph.nodes:
        if not isinstance(gather, Reshard) or gather.transfer.action not in ("all_gather", "all_to_all"):
            continue
        chain: list[Node] = [gather]
        while len(casts := read_by[chain[-1].outputs[0]]) == 1 and _rearranges(casts[0]):
            chain += casts
        dtypes = {node and narrows_to(node, x) for node, x in final_readers(gather.outputs[0], read_by, outputs)}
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


def final_readers(
    value: Value, read_by: dict[Value, list[Node]], outputs: set[Value]
) -> Iterator[tuple[Node | None, Value]]:
    """Each node that computes with `value`, wherever that has been moved, and what it reads. None is the caller.

    The number of readers must not matter: ranks with ragged pieces may read a weight different numbers of times.
    """
    todo = [value]
    while todo:
        value = todo.pop()
        yield from [(None, value)] * (value in outputs)
        yield from ((node, value) for node in read_by[value] if not _moves(node))
        todo += [node.outputs[0] for node in read_by[value] if _moves(node)]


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

"""The pass that casts a tensor to a narrower dtype before its all-gather, so that fewer bytes are sent."""

from __future__ import annotations

import attrs
import torch

from shardlang.graph.flow import readers
from shardlang.graph.nodes import Graph, Node, Op, Ref, Reshard, Value
from shardlang.planning.alias_analysis import CASTS, aten

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_REARRANGEMENTS = (aten.t, aten.numpy_T, aten.mT, aten.transpose, aten.permute, aten.reshape)


def cast_before_gathers(graph: Graph) -> Graph:
    """All-gathers in a lower precision if every reader casts the result to it.

    Gradients are still summed in the original precision.
    """
    read_by, outputs = readers(graph.nodes), set(graph.outputs)
    replaced: dict[Node, list[Node]] = {}
    for gather in graph.nodes:
        if not isinstance(gather, Reshard) or gather.transfer.action != "all_gather":
            continue
        chain: list[Node] = [gather]
        while len(casts := read_by[chain[-1].outputs[0]]) == 1 and _rearranges(casts[0]):
            chain += casts
        dtypes = _precisions_read(gather.outputs[0], read_by, outputs)
        if len(dtypes) != 1 or not (dtype := dtypes.pop()):
            continue
        reason = gather.reason.replace(": <", f" as {str(dtype).removeprefix('torch.')}: <", 1)
        if len(casts) > 1 or any(node.region != gather.region for node in (*chain, *casts)):
            transfer = attrs.evolve(gather.transfer, rounded=dtype)
            replaced[gather] = [attrs.evolve(gather, transfer=transfer, reason=reason)]
            continue
        values = [gather.inputs[0], *(attrs.evolve(n.outputs[0], dtype=dtype) for n in chain[:-1]), casts[0].outputs[0]]
        narrow = [attrs.evolve(gather, transfer=attrs.evolve(gather.transfer, cast=dtype), reason=reason), *chain[1:]]
        for old, new, before, after in zip(chain, narrow, values, values[1:]):
            replaced[old] = [attrs.evolve(new, inputs=(before,), outputs=(after,))]
        replaced[casts[0]] = []
    return attrs.evolve(graph, nodes=tuple(new for node in graph.nodes for new in replaced.get(node, [node])))


def _precisions_read(value: Value, read_by: dict[Value, list[Node]], outputs: set[Value]) -> set[torch.dtype | None]:
    """The narrower dtypes to which the readers of `value` cast it, with None if any reader needs it uncast.

    The number of readers must not matter: ranks with ragged pieces may read a weight different numbers of times.
    """
    found, todo = set[torch.dtype | None](), [value]
    while todo and None not in found:
        value = todo.pop()
        found.update([None] * (value in outputs))
        found.update(_narrows_to(node, value) for node in read_by[value] if not _rearranges(node))
        todo += [node.outputs[0] for node in read_by[value] if _rearranges(node)]
    return found


def _rearranges(node: Node) -> bool:
    return isinstance(node, Op) and getattr(node.target, "overloadpacket", None) in _REARRANGEMENTS


def _narrows_to(node: Node, value: Value) -> torch.dtype | None:
    """The result's dtype if the node only casts `value` to a narrower one, and otherwise None."""
    if not (isinstance(node, Op) and node.target in CASTS and node.inputs == (value,) and node.args[0] == Ref(0)):
        return None
    result = node.outputs[0]
    narrows = value.dtype.is_floating_point and result.dtype in _NARROW and result.dtype.itemsize < value.dtype.itemsize
    same = (result.device, result.layout, result.requires_grad) == (value.device, value.layout, value.requires_grad)
    return result.dtype if narrows and same else None

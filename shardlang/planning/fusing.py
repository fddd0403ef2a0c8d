"""Passes that join a reshard with its neighbours, so that fewer or smaller collectives run."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs
import torch

from shardlang.graph.flow import ragged_axes, readers
from shardlang.graph.nodes import Graph, Node, Op, Ref, Reshard, Value
from shardlang.graph.transfers import Transfer
from shardlang.planning.conduct import CASTS, CONTRACTIONS, aten, escaping
from shardlang.planning.paths import path
from shardlang.planning.simplifying import reading

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_REARRANGEMENTS = (aten.t, aten.numpy_T, aten.mT, aten.transpose, aten.permute, aten.reshape)


def shorten_chains(graph: Graph) -> Graph:
    """Takes a shorter way where reshards follow each other and nothing else reads what lies between.

    Sums over several axes become one call, an all-reduce and a slice become a reduce-scatter, in either phase, and a
    round trip goes altogether.
    """
    read_by, outputs, ragged = readers(graph.nodes), set(graph.outputs), ragged_axes(graph)
    chains: dict[Value, list[Reshard]] = {}
    for node in graph.nodes:
        if isinstance(node, Reshard) and _keeps_value(node):
            before = node.inputs[0]
            private = before in chains and len(read_by[before]) == 1 and before not in outputs
            joins = private and _setting(chains[before][-1]) == _setting(node)
            joins = joins and not _open_to_pieces(before, [*chains[before], node], ragged)
            chains[node.outputs[0]] = [*(chains.pop(before) if joins else ()), node]
    replaced: dict[Node, list[Reshard]] = {}
    instead: dict[Value, Value] = {}
    for end, chain in chains.items():
        shorter = _shorter(tuple(node.transfer for node in chain), end.requires_grad) if len(chain) > 1 else None
        # A result must not turn out to be an argument's own tensor.
        if shorter is None or (not shorter and end in outputs):
            continue
        replaced |= {node: [] for node in chain[:-1]} | {chain[-1]: _steps(chain, shorter)}
        if not shorter:
            instead[end] = instead.get(chain[0].inputs[0], chain[0].inputs[0])
    nodes = [reading(new, instead) for node in graph.nodes for new in replaced.get(node, [node])]
    return attrs.evolve(graph, nodes=tuple(nodes))


def _keeps_value(node: Reshard) -> bool:
    transfer = node.transfer
    on_pieces = any("V" in (transfer.source.kind(axis), transfer.target.kind(axis)) for axis in transfer.axes)
    return transfer.combine == "sum" and not on_pieces


def _open_to_pieces(value: Value, chain: Sequence[Reshard], ragged: set[str]) -> bool:
    """Whether another rank that runs the chain may have given `value` other readers: any `V` op can take an `R`."""
    return any(value.layout.kind(axis) == "R" for node in chain for axis in ragged.intersection(node.transfer.axes))


def _setting(node: Reshard) -> tuple[object, ...]:
    return node.region, node.transfer.reduce_dtype, node.outputs[0].requires_grad


@functools.lru_cache(maxsize=4096)
def _shorter(chain: tuple[Transfer, ...], differentiable: bool) -> tuple[Transfer, ...] | None:
    def cost(transfers: Sequence[Transfer]) -> tuple[int, int]:
        sent = [t for t in (*transfers, *(t.dual for t in transfers if differentiable)) if t.communicates]
        return len(sent), sum(transfer.bytes for transfer in sent)

    source, target = chain[0].source, chain[-1].target
    summed = source.with_kind([axis for axis in source.axes("P") if target.kind(axis) in "IR"], "I")
    ways = []
    for steps in (path(source, target), path(source, summed) + path(summed, target)):
        starts = (source, *(layout for _, layout in steps))
        ways.append(tuple(attrs.evolve(chain[0], axes=a, source=s, target=t) for s, (a, t) in zip(starts, steps)))
    best = min(ways, key=cost)
    return best if cost(best) < cost(chain) and cost(best)[1] <= cost(chain)[1] else None


def _steps(chain: Sequence[Reshard], transfers: Sequence[Transfer]) -> list[Reshard]:
    """Nodes for `transfers`, each with the line and the subject of the step that it mostly stands for."""
    value, end, steps = chain[0].inputs[0], chain[-1].outputs[0], []
    for transfer in transfers:
        result = end if transfer is transfers[-1] else attrs.evolve(end, layout=transfer.target)
        alike = [node for node in chain if set(node.transfer.axes) & set(transfer.axes)] or chain
        model = max(alike, key=lambda node: node.transfer.communicates)
        change = f"{transfer.source.type_on(transfer.axes)} to {transfer.target.type_on(transfer.axes)}"
        reason = f"{model.reason.partition(': <')[0]}: {change}"
        steps.append(attrs.evolve(model, inputs=(value,), outputs=(result,), transfer=transfer, reason=reason))
        value = result
    return steps


def cast_before_gathers(graph: Graph) -> Graph:
    """Gathers in the lower precision where every reader casts to it. Gradients are still summed in the higher."""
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
    """The dtypes that its readers cast it to, and None if any needs it as it is.

    It does not depend on how many there are, since ragged ranks may read a weight once for each row of their piece.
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
    """The dtype, if the node does nothing but cast `value` to a narrower one."""
    if not (isinstance(node, Op) and node.target in CASTS and node.inputs == (value,) and node.args[0] == Ref(0)):
        return None
    result = node.outputs[0]
    narrows = value.dtype.is_floating_point and result.dtype in _NARROW and result.dtype.itemsize < value.dtype.itemsize
    same = (result.device, result.layout, result.requires_grad) == (value.device, value.layout, value.requires_grad)
    return result.dtype if narrows and same else None


def reduce_in_place(graph: Graph) -> Graph:
    """Spares an all-reduce its copy, where a contraction has just made the buffer and nothing else reads it."""
    read_by, leaving = readers(graph.nodes), escaping(graph)
    fresh = {node.outputs[0]: node.region for node in graph.nodes if _contracts(node)}

    def marked(node: Reshard) -> Reshard:
        (before,), (after,) = node.inputs, node.outputs
        forward = fresh.get(before) == node.region and len(read_by[before]) == 1 and leaving.isdisjoint((before, after))
        # A bias of the result's own shape would get the very gradient that the result has.
        backward = after not in leaving and all(_contracts(n) and len(n.inputs) == 2 for n in read_by[after])
        return attrs.evolve(node, spare=(forward, backward)) if forward or backward else node

    return attrs.evolve(graph, nodes=tuple(marked(n) if isinstance(n, Reshard) else n for n in graph.nodes))


def _contracts(node: Node) -> bool:
    return isinstance(node, Op) and node.target in CONTRACTIONS

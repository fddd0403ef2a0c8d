"""The pass that fuses consecutive reshards, so that fewer or smaller collectives run."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from shardlang.graph.flow import ragged_axes, readers
from shardlang.graph.nodes import Graph, Node, Reshard, Value
from shardlang.graph.transfers import Transfer
from shardlang.passes.rewriting import reading
from shardlang.planning.reshard_paths import path


def fuse_reshards(graph: Graph) -> Graph:
    """Replaces a chain of reshards with a cheaper one, if nothing else reads the values in between.

    All-reduces over several axes become one call. An all-reduce followed by a slice becomes a reduce-scatter, in
    forward or in backward. A round trip is removed.
    """
    read_by, outputs, ragged = readers(graph.nodes), set(graph.outputs), ragged_axes(graph)
    chains: dict[Value, list[Reshard]] = {}
    for node in graph.nodes:
        if isinstance(node, Reshard) and _keeps_value(node):
            before = node.inputs[0]
            private = before in chains and len(read_by[before]) == 1 and before not in outputs
            joins = private and _fusion_key(chains[before][-1]) == _fusion_key(node)
            joins = joins and not _other_ranks_may_read(before, [*chains[before], node], ragged)
            chains[node.outputs[0]] = [*(chains.pop(before) if joins else ()), node]
    replaced: dict[Node, list[Reshard]] = {}
    replacements: dict[Value, Value] = {}
    for end, chain in chains.items():
        shorter = _cheaper_path(tuple(node.transfer for node in chain), end.requires_grad) if len(chain) > 1 else None
        # Keep a round trip that ends in an output, which could otherwise be an argument's own tensor.
        if shorter is None or (not shorter and end in outputs):
            continue
        replaced |= {node: [] for node in chain[:-1]} | {chain[-1]: _steps(chain, shorter)}
        if not shorter:
            replacements[end] = replacements.get(chain[0].inputs[0], chain[0].inputs[0])
    nodes = [reading(new, replacements) for node in graph.nodes for new in replaced.get(node, [node])]
    return attrs.evolve(graph, nodes=tuple(nodes))


def _keeps_value(node: Reshard) -> bool:
    transfer = node.transfer
    on_pieces = any("V" in (transfer.source.kind(axis), transfer.target.kind(axis)) for axis in transfer.axes)
    return transfer.combine == "sum" and not on_pieces


def _other_ranks_may_read(value: Value, chain: Sequence[Reshard], ragged: set[str]) -> bool:
    """Whether `value` may have more readers in another rank's graph, so that fusing here could make ranks disagree.

    That is so if it is `R` on a ragged axis of the chain, because any op on `V` pieces may read an `R` value.
    """
    return any(value.layout.kind(axis) == "R" for node in chain for axis in ragged.intersection(node.transfer.axes))


def _fusion_key(node: Reshard) -> tuple[object, ...]:
    """What two reshards must have in common to be fused."""
    return node.region, node.transfer.reduce_dtype, node.outputs[0].requires_grad


@functools.lru_cache(maxsize=4096)
def _cheaper_path(chain: tuple[Transfer, ...], differentiable: bool) -> tuple[Transfer, ...] | None:
    """Transfers with the same effect as `chain` at a lower cost, or None if there are none."""

    def cost(transfers: Sequence[Transfer]) -> tuple[int, int]:
        sent = [t for t in (*transfers, *(t.dual for t in transfers if differentiable)) if t.communicates]
        return len(sent), sum(transfer.bytes for transfer in sent)

    source, target = chain[0].source, chain[-1].target
    summed = source.with_kind([axis for axis in source.axes("P") if target.kind(axis) in "IR"], "I")
    candidates = []
    for steps in (path(source, target), path(source, summed) + path(summed, target)):
        starts = (source, *(layout for _, layout in steps))
        candidates.append(tuple(attrs.evolve(chain[0], axes=a, source=s, target=t) for s, (a, t) in zip(starts, steps)))
    best = min(candidates, key=cost)
    return best if cost(best) < cost(chain) and cost(best)[1] <= cost(chain)[1] else None


def _steps(chain: Sequence[Reshard], transfers: Sequence[Transfer]) -> list[Reshard]:
    """Makes a node for each transfer, with the source line and reason of the closest reshard in `chain`."""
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

"""The pass that frees gathered values after forward has read them, and gathers them again in backward."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Sequence
from typing import Any

import attrs

from shardlang.graph.flow import gradient_sources, ragged_axes
from shardlang.graph.nodes import ATTENTION, Bucket, Finish, Graph, Op, Regather, Release, Reshard, Value, handle
from shardlang.graph.regions import Entry, Region, with_entries, with_regions
from shardlang.passes.rewriting import op_on, preceded
from shardlang.planning.alias_analysis import alias_info, aten, escaping, is_view
from shardlang.planning.ordering import stored_values

_KEPT_SHARE = 6
"""A call keeps at most a sixth of its gathered weights until backward."""


@attrs.frozen(eq=False)
class _Gather:
    """The all-gathers of one step whose results backward needs."""

    index: int
    parts: tuple[Reshard, ...]
    savers: frozenset[int]
    """The indices of the entries that would save one of those results for backward."""
    weights: bool


def regather(graph: Graph) -> Graph:
    """Inserts a `Release` after each all-gather that backward needs, and a `Regather` where backward restarts it.

    Each is prefetched one step ahead: it starts when backward reaches the readers of the previous gathered value.
    """
    entries, sources = with_regions(graph), gradient_sources(graph)
    chains: dict[Any, list[_Gather]] = collections.defaultdict(list)
    for gather in _gathers(graph, entries, sources):
        transfer = gather.parts[0].transfer
        chains[transfer.group, gather.weights, tuple(transfer.source.holder.items())].append(gather)
    if not chains:
        return graph
    ragged = ragged_axes(graph)
    find_gaps = _gaps_as_traced if ragged else _gaps_by_use
    gaps: dict[_Gather, int] = {}
    for chain in chains.values():
        gaps |= find_gaps(chain, len(entries), graph.tuning.overlap)
    rereading = {index for gather in gaps for index in gather.savers}
    for chain in chains.values():
        last = chain[-1] if ragged else max(reversed(chain), key=lambda gather: max(gather.savers))
        if graph.tuning.overlap and _is_kept(last, chain):
            del gaps[last]
    once = len({sources[value] for index in rereading for value in entries[index].outputs} - {0}) == 1
    releases: dict[int, list[Entry]] = collections.defaultdict(list)
    regathers: dict[int, list[Entry]] = collections.defaultdict(list)
    for gather, gap in sorted(gaps.items(), key=lambda item: item[0].index):
        parts, source = gather.parts, gather.parts[0].source
        token = handle(parts[0].outputs[0], requires_grad=False)
        values = tuple(value for part in parts for value in (*part.inputs, *part.outputs))
        release = Release(inputs=values, outputs=(token,), source=source, parts=parts, once=once and not gather.weights)
        releases[gather.index].append(release)
        regathers[gap].append(Regather(inputs=(token,), outputs=(), source=source, parts=parts))
    result: list[Entry] = []
    for index, entry in enumerate(entries):
        result += [*regathers.get(index, ()), _rereading(entry) if index in rereading else entry]
        result += releases.get(index, ())
    frozen = [part for gather in gaps for part in gather.parts if not sources[part.outputs[0]]]
    flush = _flush_ops(graph, sources, frozen, ragged)
    return preceded(with_entries(graph, [*result, *regathers[len(entries)]]), flush)


def _is_kept(last: _Gather, chain: Sequence[_Gather]) -> bool:
    """Whether the bucket that backward reads first stays gathered, since no computation could hide its all-gather.

    A weight that is alone there is usually the output layer. It is freed, because its logits make the step's peak.
    """
    if not last.weights or len(last.parts) == 1:
        return False
    sizes = {gather: sum(part.transfer.buffer_bytes for part in gather.parts) for gather in chain}
    return sizes[last] * _KEPT_SHARE <= sum(sizes.values())


def _flush_ops(graph: Graph, sources: dict[Value, int], frozen: Sequence[Reshard], ragged: set[str]) -> list[Op]:
    """No-op nodes on the graph's inputs, whose backward starts any all-gathers that are still outstanding.

    With ragged pieces, a rank may pass its last use of a frozen weight before that weight's all-gather is due. The
    weight has no gradient to reduce either, so nothing else would make the rank join the all-gather.
    """
    shared = next((part for part in frozen if not ragged.isdisjoint(part.transfer.group)), None)
    if shared is None:
        return []
    reached = {sources[value]: value for value in graph.inputs if sources[value] and value not in graph.outputs}
    return [attrs.evolve(op_on(value, shared.source, aten.alias.default), rereads=True) for value in reached.values()]


def _rereading(entry: Entry) -> Entry:
    """The entry, marked as reading a regathered value in backward."""
    if isinstance(entry, Region):
        return attrs.evolve(entry, nodes=(attrs.evolve(entry.nodes[0], rereads=True), *entry.nodes[1:]))
    return attrs.evolve(entry, rereads=True)


def _gaps_by_use(chain: Sequence[_Gather], end: int, prefetch: bool) -> dict[_Gather, int]:
    """Where backward starts each all-gather, chosen from its last reader. Position `i` lies just before entry `i`."""
    dues = {gather: max(gather.savers) + 1 for gather in chain}
    waves = [*sorted(set(dues.values())), end]
    return {g: waves[bisect.bisect_left(waves, due) + 1] for g, due in dues.items()} if prefetch else dues


def _gaps_as_traced(chain: Sequence[_Gather], end: int, prefetch: bool) -> dict[_Gather, int]:
    """Where backward starts each all-gather, chosen from the positions of later all-gathers alone.

    Ranks with ragged pieces agree on those, but may not agree on where a value's last reader is.
    """
    places = [*(gather.index for gather in chain), end, end]
    return {gather: places[position + 2] for position, gather in enumerate(chain)}


def _gathers(graph: Graph, entries: Sequence[Entry], sources: dict[Value, int]) -> list[_Gather]:
    """The all-gathers whose results should be freed after forward, according to the tuning options."""
    stored, escapes, ragged = stored_values(graph), escaping(graph), ragged_axes(graph)
    steps = {
        index: entry
        for index, entry in enumerate(entries)
        if isinstance(entry, Reshard | Bucket | Finish) and entry.parts[0].transfer.action == "all_gather"
    }
    uses = _uses(entries, {value for step in steps.values() for value in step.outputs} - escapes, sources)
    differentiated = _read_with_gradient(graph, sources) if ragged else set()

    def is_weight(entry: Entry, position: int) -> bool:
        # In a function's first op both operands are arguments, and the weight is the second.
        return bool(position) or isinstance(entry, Region) or not stored.issuperset(entry.inputs)

    def is_key_or_value(entry: Entry, position: int) -> bool:
        # Kept in every layer, these would make a rank's memory grow with the whole sequence.
        return isinstance(entry, Op) and entry.name in ATTENTION and position in (1, 2)

    found = []
    for index, step in steps.items():
        kinds: dict[bool, list[Reshard]] = {True: [], False: []}
        for part in step.parts:
            value = part.outputs[0]
            # With ragged pieces, only some ranks may save a value for backward. All of them agree on whether a
            # differentiated op reads it, so that decides whether all of them gather it again.
            certain = value in differentiated and value in uses and not ragged.isdisjoint(part.transfer.group)
            if certain or uses.get(value):
                weight = bool(certain) or any(is_weight(entries[at], position) for at, position in uses[value])
                weight = weight and value in stored
                wanted = graph.tuning.regather_weights if weight else graph.tuning.regather_activations
                if wanted or any(is_key_or_value(entries[at], position) for at, position in uses[value]):
                    kinds[weight].append(part)
        for weights, parts in kinds.items():
            if parts:
                savers = frozenset(saver for part in parts for saver, _ in uses[part.outputs[0]])
                found.append(_Gather(index, tuple(parts), savers, weights))
    return found


def _read_with_gradient(graph: Graph, sources: dict[Value, int]) -> set[Value]:
    """The operands of the nodes that have a backward, and the values from which the non-`V` ones are computed."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        shared = any(value in found and "V" not in value.layout.kinds for value in node.outputs)
        if shared or any(sources[value] for value in node.outputs):
            found.update(node.inputs)
    return found


def _uses(
    entries: Sequence[Entry], values: set[Value], sources: dict[Value, int]
) -> dict[Value, list[tuple[int, int]]]:
    """For each value, where it or a view of it is saved for backward, as (entry index, input index) pairs."""
    bases = {value: value for value in values}
    uses: dict[Value, list[tuple[int, int]]] = {value: [] for value in values}
    for index, entry in enumerate(entries):
        if bases.keys().isdisjoint(entry.inputs):
            continue
        bases |= {value: bases[of] for value, of in _views(entry) if of in bases}
        for position in _saved_inputs(entry) if any(sources[value] for value in entry.outputs) else ():
            if base := bases.get(entry.inputs[position]):
                uses[base].append((index, position))
    return uses


def _views(entry: Entry) -> list[tuple[Value, Value]]:
    """Each output that shares the memory of an input, and that input."""
    if isinstance(entry, Op):
        views = alias_info(entry).views if is_view(entry) else ()
        return [(value, entry.inputs[of]) for value, of in zip(entry.outputs, views) if of is not None]
    moves = not isinstance(entry, Reshard | Bucket) or entry.parts[0].transfer.action != "none"
    return [] if moves else list(zip(entry.outputs, entry.inputs))


def _saved_inputs(entry: Entry) -> Sequence[int]:
    """The indices of the inputs that the entry saves for backward."""
    if isinstance(entry, Op):
        return alias_info(entry).saved_inputs
    return range(len(entry.inputs) if isinstance(entry, Region) else 0)

"""The pass that frees gathered values after forward has read them, and gathers them again in backward."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Sequence
from typing import Any

import attrs

from shardlang.graph.flow import gradient_sources, ragged_axes
from shardlang.graph.nodes import Bucket, Finish, Graph, Op, Regather, Release, Reshard, Value, handle
from shardlang.graph.regions import Entry, Region, with_entries, with_regions
from shardlang.passes.rewriting import op_on, preceded
from shardlang.planning.alias_analysis import alias_info, aten, escaping, is_view
from shardlang.planning.ordering import stored_values


@attrs.frozen(eq=False)
class _Gather:
    """The parts of one step that backward needs again."""

    index: int
    parts: tuple[Reshard, ...]
    keepers: frozenset[int]
    """The entries that would keep one of them for backward."""
    weights: bool


def regather(graph: Graph) -> Graph:
    """Backward starts each gather when it gets to the readers of the one that it needs just before."""
    entries, sources = with_regions(graph), gradient_sources(graph)
    chains: dict[Any, list[_Gather]] = collections.defaultdict(list)
    for gather in _gathers(graph, entries, sources):
        chains[gather.parts[0].transfer.group, gather.weights].append(gather)
    if not chains:
        return graph
    ragged = ragged_axes(graph)
    find_gaps = _gaps_as_traced if ragged else _gaps_by_use
    gaps: dict[_Gather, int] = {}
    for chain in chains.values():
        gaps |= find_gaps(chain, len(entries), graph.tuning.overlap)
    rereading = {index for gather in gaps for index in gather.keepers}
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
    last_call = _last_call(graph, sources, frozen, ragged)
    return preceded(with_entries(graph, [*result, *regathers[len(entries)]]), last_call)


def _last_call(graph: Graph, sources: dict[Value, int], frozen: Sequence[Reshard], ragged: set[str]) -> list[Op]:
    """Ops at which the end of a backward starts the gathers that are still due.

    A ragged rank may be done with a frozen weight before its gather is due, and has no gradient of it to reduce.
    """
    shared = next((part for part in frozen if not ragged.isdisjoint(part.transfer.group)), None)
    if shared is None:
        return []
    reached = {sources[value]: value for value in graph.inputs if sources[value] and value not in graph.outputs}
    return [attrs.evolve(op_on(value, shared.source, aten.alias.default), rereads=True) for value in reached.values()]


def _rereading(entry: Entry) -> Entry:
    if isinstance(entry, Region):
        return attrs.evolve(entry, nodes=(attrs.evolve(entry.nodes[0], rereads=True), *entry.nodes[1:]))
    return attrs.evolve(entry, rereads=True)


def _gaps_by_use(chain: Sequence[_Gather], end: int, prefetch: bool) -> dict[_Gather, int]:
    """Gap `i` lies just before entry `i`."""
    dues = {gather: max(gather.keepers) + 1 for gather in chain}
    waves = [*sorted(set(dues.values())), end]
    return {g: waves[bisect.bisect_left(waves, due) + 1] for g, due in dues.items()} if prefetch else dues


def _gaps_as_traced(chain: Sequence[_Gather], end: int, prefetch: bool) -> dict[_Gather, int]:
    """Ragged ranks may read a value for different lengths of time, so only the later gathers can mark the place."""
    places = [*(gather.index for gather in chain), end, end]
    return {gather: places[position + 2] for position, gather in enumerate(chain)}


def _gathers(graph: Graph, entries: Sequence[Entry], sources: dict[Value, int]) -> list[_Gather]:
    stored, leaving, ragged = stored_values(graph), escaping(graph), ragged_axes(graph)
    steps = {
        index: entry
        for index, entry in enumerate(entries)
        if isinstance(entry, Reshard | Bucket | Finish) and entry.parts[0].transfer.action == "all_gather"
    }
    uses = _uses(entries, {value for step in steps.values() for value in step.outputs} - leaving, sources)
    differentiated = _read_with_gradient(graph, sources) if ragged else set()

    def is_weight(entry: Entry, position: int) -> bool:
        # In a function's first op both operands are arguments, and the weight is the second.
        return bool(position) or isinstance(entry, Region) or not stored.issuperset(entry.inputs)

    found = []
    for index, step in steps.items():
        kinds: dict[bool, list[Reshard]] = {True: [], False: []}
        for part in step.parts:
            value = part.outputs[0]
            # Ragged ranks may not all keep a value, but all read it on the way to a gradient. So all gather it again.
            certain = value in differentiated and value in uses and not ragged.isdisjoint(part.transfer.group)
            if certain or uses.get(value):
                weight = bool(certain) or any(is_weight(entries[at], position) for at, position in uses[value])
                kinds[weight and value in stored].append(part)
        for weights, parts in kinds.items():
            if parts and (graph.tuning.regather_weights if weights else graph.tuning.regather_activations):
                keepers = frozenset(keeper for part in parts for keeper, _ in uses[part.outputs[0]])
                found.append(_Gather(index, tuple(parts), keepers, weights))
    return found


def _read_with_gradient(graph: Graph, sources: dict[Value, int]) -> set[Value]:
    """The operands of the nodes that have a backward, and what those that are not `V` are computed from."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        shared = any(value in found and "V" not in value.layout.kinds for value in node.outputs)
        if shared or any(sources[value] for value in node.outputs):
            found.update(node.inputs)
    return found


def _uses(
    entries: Sequence[Entry], values: set[Value], sources: dict[Value, int]
) -> dict[Value, list[tuple[int, int]]]:
    """For each value, the entries that would keep it or a view of it for backward, and as which input."""
    bases = {value: value for value in values}
    uses: dict[Value, list[tuple[int, int]]] = {value: [] for value in values}
    for index, entry in enumerate(entries):
        if bases.keys().isdisjoint(entry.inputs):
            continue
        bases |= {value: bases[of] for value, of in _views(entry) if of in bases}
        for position in _kept(entry) if any(sources[value] for value in entry.outputs) else ():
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


def _kept(entry: Entry) -> Sequence[int]:
    if isinstance(entry, Op):
        return alias_info(entry).saved_inputs
    return range(len(entry.inputs) if isinstance(entry, Region) else 0)

"""The pass that starts collectives early and waits for them late.

Backward runs the nodes in reverse, so a step that starts early in forward is also waited for late in backward.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import attrs

from shardlang.graph.flow import ragged_axes
from shardlang.graph.nodes import Bucket, Finish, Graph, Op, Reshard, Start, Value, handle
from shardlang.graph.regions import Entry, Region, with_entries, with_regions
from shardlang.planning.alias_analysis import CONTRACTIONS, escaping, is_opaque
from shardlang.planning.ordering import arranged, axes_used, ready_nodes, relabels, stored_values

Step = Reshard | Bucket
_HEAVY = ("conv", "scaled_dot_product_attention", "einsum", "baddbmm")


def overlap(graph: Graph) -> Graph:
    """Starts each weight's step when the one before it ends, and any other as soon as its input exists."""
    if not graph.tuning.overlap:
        return graph
    facts = _Facts(
        stored_values(graph), {n.outputs[0] for n in ready_nodes(graph)}, escaping(graph), ragged_axes(graph)
    )
    entries = [
        attrs.evolve(entry, nodes=tuple(_Level(entry.nodes, facts).split())) if isinstance(entry, Region) else entry  # type: ignore[arg-type]
        for entry in with_regions(graph)
    ]
    return with_entries(graph, _Level(entries, facts).split())


@attrs.frozen
class _Facts:
    stored: set[Value]
    ready: set[Value]
    """The first output of each node that could run at any time."""
    leaving: set[Value]
    ragged: set[str]


def _is_heavy(entry: Entry) -> bool:
    """Whether a collective could hide behind it. Splitting one costs as much as a small op does."""
    if isinstance(entry, Op):
        return entry.target in CONTRACTIONS or entry.name.startswith(_HEAVY) or is_opaque(entry)
    return isinstance(entry, Region)


def _halves(step: Step) -> tuple[Start, Finish]:
    token = handle(step.outputs[0], step.outputs[0].requires_grad)
    place: dict[str, Any] = {"source": step.source, "region": step.region, "parts": step.parts}
    return Start(inputs=step.inputs, outputs=(token,), **place), Finish(inputs=(token,), outputs=step.outputs, **place)


class _Level:
    """The entries outside any checkpoint, or those of one. Gap `i` lies just before entry `i`."""

    def __init__(self, entries: Sequence[Entry], facts: _Facts) -> None:
        self.facts = facts
        self.relabelled = [entry for entry in entries if relabels(entry)]
        self.entries = [entry for entry in entries if not relabels(entry)]
        self.heavy = [0, *itertools.accumulate(map(_is_heavy, self.entries))]
        """How many heavy entries lie before each gap."""
        self.origin: dict[Value, Value] = {}
        for entry in self.relabelled:
            self.origin[entry.outputs[0]] = self.origin.get(entry.inputs[0], entry.inputs[0])
        self.starts: dict[int, list[Start]] = collections.defaultdict(list)
        self.finishes: dict[int, list[Finish]] = collections.defaultdict(list)
        self.in_place: dict[int, list[Entry]] = {}
        """What stands in for the steps that are split."""

    def split(self) -> list[Entry]:
        steps = {i: e for i, e in enumerate(self.entries) if isinstance(e, Step) and axes_used(e)}
        # A result that only relabels an argument stays a view of it.
        steps = {
            i: s for i, s in steps.items() if s.parts[0].transfer.communicates or s.outputs[0] not in self.facts.leaving
        }
        weights = {i: step for i, step in steps.items() if step.outputs[0] in self.facts.ready}
        self.prefetch(weights)
        self.spread({i: step for i, step in steps.items() if step.inputs[0] not in self.facts.stored})
        wanted: list[Entry] = []
        for index, entry in enumerate(self.entries):
            wanted += [*self.starts.get(index, ()), *self.finishes.get(index, ()), *self.in_place.get(index, [entry])]
        end = len(self.entries)
        return arranged([*wanted, *self.starts[end], *self.finishes[end]], self.relabelled)

    def prefetch(self, steps: dict[int, Step]) -> None:
        """Steps of one kind with no heavy work between them are a wave, which starts when the wave before has ended."""
        latest: dict[Any, tuple[int, int | None]] = {}
        for index, step in steps.items():
            transfer = step.parts[0].transfer
            kind = (transfer.group, transfer.action, transfer.dual.action)
            previous, gap = latest.get(kind, (None, None))
            if previous is not None and (self.facts.ragged or self.heavy[index] > self.heavy[previous]):
                gap = previous + 1
            latest[kind] = index, gap
            if gap is not None:
                start, finish = _halves(step)
                self.starts[gap].append(start)
                self.in_place[index] = [finish]

    def spread(self, steps: dict[int, Step]) -> None:
        firsts, lasts = self.earliest(steps), self.latest(steps)
        for index, step in steps.items():
            # Ragged ranks must split a step alike, though they have different work to put inside it.
            if self.heavy[lasts[index]] > self.heavy[firsts[index]] or axes_used(step) & self.facts.ragged:
                start, finish = _halves(step)
                self.in_place[index] = [start] if firsts[index] == index else []
                self.starts[firsts[index]] += [start] if firsts[index] < index else []
                self.finishes[lasts[index]].append(finish)

    def is_pinned(self, entry: Entry) -> bool:
        axes, ragged = axes_used(entry), self.facts.ragged
        return bool(ragged and axes and (axes & ragged or self.facts.stored.issuperset(entry.outputs)))

    def earliest(self, steps: dict[int, Step]) -> dict[int, int]:
        """The gap in which each step can start, or its own index if it starts where it stands."""
        made: dict[Value, int] = {}
        gaps, fence = {}, 0
        for index, entry in enumerate(self.entries):
            pinned = self.is_pinned(entry)
            if index in steps:
                gap = made.get(self.origin.get(entry.inputs[0], entry.inputs[0]), 0)
                gap = max(gap, fence) if pinned else gap
                # A gather holds more than its input does, so it passes one heavy entry at most.
                if steps[index].parts[0].transfer.action == "all_gather":
                    gap = max(gap, self.heavy.index(max(self.heavy[index] - 1, 0)))
                gaps[index] = min(gap, index)
            if pinned:
                fence = gaps[index] if gaps.get(index, index) < index else index + 1
            made.update(dict.fromkeys(entry.outputs, len(self.entries) if index in steps else index + 1))
        return gaps

    def latest(self, steps: dict[int, Step]) -> dict[int, int]:
        """The gap by which each step must have ended."""
        read: dict[Value, int] = {}
        gaps, fence = {}, len(self.entries)
        for index, entry in reversed(list(enumerate(self.entries))):
            pinned = self.is_pinned(entry)
            if index in steps:
                gaps[index] = min(read.get(entry.outputs[0], len(self.entries)), fence if pinned else len(self.entries))
            if pinned:
                fence = gaps.get(index, index)
            read.update({self.origin.get(value, value): index for value in entry.inputs})
        return gaps

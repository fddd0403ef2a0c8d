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
from shardlang.graph.linears import WeightGradient
from shardlang.graph.nodes import ATTENTION, Bucket, Finish, Graph, Op, Reshard, Start, Value, handle
from shardlang.graph.regions import Entry, Region, with_entries, with_regions
from shardlang.planning.alias_analysis import CONTRACTIONS, escaping, is_opaque
from shardlang.planning.ordering import arranged, axes_used, ready_nodes, relabels, stored_values

Step = Reshard | Bucket
_HEAVY = ("conv", "einsum", "baddbmm", *ATTENTION)


def overlap(graph: Graph) -> Graph:
    """Splits collectives into a `Start` and a `Finish`, with computation between them.

    A weight's collective is prefetched: it starts when the previous weight's has finished. Any other collective starts
    as soon as its input exists, and is waited for just before its result is read.
    """
    if not graph.tuning.overlap:
        return graph
    info = _GraphInfo(
        stored_values(graph),
        {n.outputs[0] for n in ready_nodes(graph)},
        escaping(graph),
        ragged_axes(graph),
        graph.tuning.overlap_chunks > 1,
    )
    entries = [
        attrs.evolve(entry, nodes=tuple(_Scheduler(entry.nodes, info).split())) if isinstance(entry, Region) else entry  # type: ignore[arg-type]
        for entry in with_regions(graph)
    ]
    return with_entries(graph, _Scheduler(entries, info).split())


@attrs.frozen
class _GraphInfo:
    """Analyses of the whole graph, which the top level and all checkpoints share."""

    stored: set[Value]
    ready: set[Value]
    """The first output of each node in `ready_nodes`."""
    escapes: set[Value]
    ragged: set[str]
    in_chunks: bool


def _is_heavy(entry: Entry) -> bool:
    """Whether an entry takes long enough to be worth overlapping.

    Making a collective async costs about one small op.
    """
    if isinstance(entry, Op):
        return entry.target in CONTRACTIONS or entry.name.startswith(_HEAVY) or is_opaque(entry)
    return isinstance(entry, Region)


def start_and_finish(step: Step) -> tuple[Start, Finish]:
    token = handle(step.outputs[0], step.outputs[0].requires_grad)
    place: dict[str, Any] = {"source": step.source, "region": step.region, "parts": step.parts}
    return Start(inputs=step.inputs, outputs=(token,), **place), Finish(inputs=(token,), outputs=step.outputs, **place)


class _Scheduler:
    """Schedules one sequence of entries: the graph's top level, or the inside of one checkpoint.

    Positions between entries are called gaps. Gap `i` lies just before entry `i`.
    """

    def __init__(self, entries: Sequence[Entry], info: _GraphInfo) -> None:
        self.info = info
        self.relabelled = [entry for entry in entries if relabels(entry)]
        self.entries = [entry for entry in entries if not relabels(entry)]
        self.heavy = [0, *itertools.accumulate(map(_is_heavy, self.entries))]
        """How many heavy entries lie before each gap."""
        self.work = [0, *itertools.accumulate(_is_heavy(e) or isinstance(e, WeightGradient) for e in self.entries)]
        """The same, with those that are heavy only in backward."""
        self.origin: dict[Value, Value] = {}
        for entry in self.relabelled:
            self.origin[entry.outputs[0]] = self.origin.get(entry.inputs[0], entry.inputs[0])
        self.starts: dict[int, list[Start]] = collections.defaultdict(list)
        self.finishes: dict[int, list[Finish]] = collections.defaultdict(list)
        self.in_place: dict[int, list[Entry]] = {}
        """For each step that was split, by its index, the entries that take its original position."""

    def split(self) -> list[Entry]:
        steps = {i: e for i, e in enumerate(self.entries) if isinstance(e, Step) and axes_used(e)}
        # A graph output that only retypes an argument must stay a view of that argument, so do not split its step.
        steps = {
            i: s for i, s in steps.items() if s.parts[0].transfer.communicates or s.outputs[0] not in self.info.escapes
        }
        weights = {i: step for i, step in steps.items() if step.outputs[0] in self.info.ready}
        self.prefetch(weights)
        self.spread({i: step for i, step in steps.items() if step.inputs[0] not in self.info.stored})
        wanted: list[Entry] = []
        for index, entry in enumerate(self.entries):
            wanted += [*self.starts.get(index, ()), *self.finishes.get(index, ()), *self.in_place.get(index, [entry])]
        end = len(self.entries)
        return arranged([*wanted, *self.starts[end], *self.finishes[end]], self.relabelled)

    def prefetch(self, steps: dict[int, Step]) -> None:
        """Starts the collectives of weights one group ahead of their use.

        Steps of one kind with no heavy entry between them form a group, which starts when the previous group has
        finished.
        """
        latest: dict[Any, tuple[int, int | None]] = {}
        for index, step in steps.items():
            transfer = step.parts[0].transfer
            kind = (transfer.group, transfer.action, transfer.dual.action)
            previous, gap = latest.get(kind, (None, None))
            if previous is not None and (self.info.ragged or self.heavy[index] > self.heavy[previous]):
                gap = previous + 1
            latest[kind] = index, gap
            if gap is not None:
                start, finish = start_and_finish(step)
                self.starts[gap].append(start)
                self.in_place[index] = [finish]

    def spread(self, steps: dict[int, Step]) -> None:
        """Starts each step as early as possible, and waits for it as late as possible."""
        firsts, lasts = self.earliest(steps), self.latest(steps)
        for index, step in steps.items():
            # Ranks with ragged pieces must all split the same steps, even if only some have work to overlap.
            # And a last chunk that blocked would hold up the chunks in front of it.
            always = axes_used(step) & self.info.ragged or self.info.in_chunks
            if always or self.work[lasts[index]] > self.work[firsts[index]]:
                start, finish = start_and_finish(step)
                self.in_place[index] = [start] if firsts[index] == index else []
                self.starts[firsts[index]] += [start] if firsts[index] < index else []
                self.finishes[lasts[index]].append(finish)

    def is_pinned(self, entry: Entry) -> bool:
        """Whether the entry's collective must keep its traced order, because ranks may have different graphs."""
        axes, ragged = axes_used(entry), self.info.ragged
        return bool(ragged and axes and (axes & ragged or self.info.stored.issuperset(entry.outputs)))

    def earliest(self, steps: dict[int, Step]) -> dict[int, int]:
        """For each step, the earliest gap in which it can start. That is its own index if it cannot move."""
        made: dict[Value, int] = {}
        gaps, fence = {}, 0
        for index, entry in enumerate(self.entries):
            # Chunks are sent in the order in which they are needed.
            pinned = self.is_pinned(entry) or (self.info.in_chunks and index in steps)
            if index in steps:
                gap = made.get(self.origin.get(entry.inputs[0], entry.inputs[0]), 0)
                gap = max(gap, fence) if pinned else gap
                # An all-gather's result is larger than its input, so move it past at most one heavy entry.
                if steps[index].parts[0].transfer.action == "all_gather":
                    gap = max(gap, self.heavy.index(max(self.heavy[index] - 1, 0)))
                gaps[index] = min(gap, index)
            if pinned:
                fence = gaps[index] if gaps.get(index, index) < index else index + 1
            made.update(dict.fromkeys(entry.outputs, len(self.entries) if index in steps else index + 1))
        return gaps

    def latest(self, steps: dict[int, Step]) -> dict[int, int]:
        """For each step, the gap by which it must have finished."""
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

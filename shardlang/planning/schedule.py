"""Lists the transfers that a graph runs, forward and then backward, in the order in which they start."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from shardlang.errors import Source
from shardlang.graph.collective import Collective
from shardlang.graph.nodes import Bucket, Finish, Graph, Node, Op, Regather, Reshard, Start, Value
from shardlang.graph.regions import Entry, Region, is_kept, with_regions
from shardlang.graph.transfers import Transfer, bytes_sent


@attrs.frozen
class Scheduled:
    """One collective, or one local step such as a slice, at its place in the schedule."""

    parts: tuple[Reshard, ...]
    phase: str
    occasion: str = ""
    """Why it runs in backward: "gradient", "gathered again" or "checkpoint repeats". Empty in forward."""

    @property
    def transfers(self) -> list[Transfer]:
        return [part.transfer.dual if self.occasion == "gradient" else part.transfer for part in self.parts]

    @property
    def transfer(self) -> Transfer:
        return self.transfers[0]

    @property
    def node(self) -> Reshard:
        return self.parts[0]

    @property
    def reason(self) -> str:
        reason = self.node.reason if len(self.parts) == 1 else f"bucket of {len(self.parts)}, from {self.node.reason}"
        return f"{self.occasion}: {reason}" if self.occasion else reason

    @property
    def label(self) -> str:
        """Its name in the profiler, whose trace files do not escape double quotes."""
        return f"{self.transfer.action} over {','.join(self.transfer.group)}: {self.reason}".replace('"', "'")


def schedule(graph: Graph) -> list[Scheduled]:
    """All transfers in order, including local ones. It assumes a backward from every output that has a gradient."""
    reached = {value for value in graph.outputs if value.requires_grad}
    return [*_forward(graph.nodes, "forward"), *_backward(with_regions(graph), reached)]


def collectives(graph: Graph) -> list[Collective]:
    """One record for each call that a backend makes."""
    return [
        Collective(s.transfer.action, s.transfer.group, s.phase, bytes_sent(s.transfers), s.node.source, s.reason)
        for s in schedule(graph)
        if s.transfer.communicates
    ]


def starts_regathers(entry: Entry) -> bool:
    """Whether outstanding regathers start before the entry's backward, because that reads one or may communicate."""
    if isinstance(entry, Reshard | Bucket | Finish):
        return entry.outputs[0].requires_grad and entry.parts[0].transfer.dual.communicates
    return entry.rereads or isinstance(entry, Region)


def _forward(nodes: Sequence[Node], phase: str, occasion: str = "") -> list[Scheduled]:
    return [Scheduled(node.parts, phase, occasion) for node in nodes if isinstance(node, Reshard | Bucket | Start)]


def _backward(entries: Sequence[Entry], reached: set[Value]) -> Iterator[Scheduled]:
    due: list[Scheduled] = []
    for entry in reversed(entries):
        if isinstance(entry, Regather):
            due.append(Scheduled(entry.parts, "backward", "gathered again"))
        if reached.isdisjoint(entry.outputs):
            continue
        if due and starts_regathers(entry):
            yield from due
            due = []
        if isinstance(entry, Op):
            for value, indices in zip(entry.outputs, entry.reaches):
                reached.update(entry.inputs[index] for index in indices if value in reached)
            continue
        if isinstance(entry, Region):
            yield from _forward([node for node in entry.nodes if not is_kept(node)], "backward", "checkpoint repeats")
            yield from _backward(entry.nodes, reached)
            continue
        if isinstance(entry, Reshard | Bucket | Finish):
            yield Scheduled(entry.parts, "backward", "gradient")
        reached.update(value for value in entry.inputs if value.requires_grad)


def agreed_calls(graph: Graph, axis: str) -> list[tuple[str, Source]]:
    """Describes each collective over `axis` in an optimised graph. Ranks with ragged pieces must have equal lists."""
    calls = [c for c in collectives(graph) if axis in c.axes]
    lines = [(f"{c.phase} {c.kind} over {c.axes} of {c.bytes} bytes", c.line) for c in calls]
    return [*lines, ("no further collective", Source("", 0))]

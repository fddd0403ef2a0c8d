"""Lists the transfers that a graph runs, forward and then backward, in the order in which they start."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from shardlang.errors import Source
from shardlang.graph.collective import Collective, UnevenCollective
from shardlang.graph.eager_ops import EagerOp, Exchange, LocalCall, Route
from shardlang.graph.nodes import Bucket, Finish, Graph, Node, Op, Regather, Reshard, Start, Value
from shardlang.graph.regions import Entry, Region, is_kept, with_regions
from shardlang.graph.transfers import Transfer, bytes_sent
from shardlang.planning.local_examples import example_exchanges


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


def schedule(graph: Graph, examples: bool = True) -> list[Scheduled]:
    """All transfers in order, including local ones. It assumes a backward from every output that has a gradient.

    Those of `sl.local` are known only from a run on example tensors, which is left out unless `examples` is set.
    """
    reached = {value for value in graph.outputs if value.requires_grad}
    return [*_forward(graph.nodes, examples, "forward"), *_backward(with_regions(graph), examples, reached)]


def collectives(graph: Graph, examples: bool = True) -> list[Collective]:
    """One record for each call that a backend makes."""
    return [_record(call) for call in schedule(graph, examples) if call.transfer.communicates]


def _record(call: Scheduled) -> Collective:
    first = call.transfer
    fields = first.action, first.group, call.phase, bytes_sent(call.transfers), call.node.source, call.reason
    if isinstance(first, Exchange) and first.rows:
        return UnevenCollective(*fields, first.worst_bytes)
    return Collective(*fields)


def exchanges_of(op: EagerOp, phase: str) -> list[Scheduled]:
    """The all-to-alls that one phase of `sl.route` or `sl.local` runs, in order."""
    if isinstance(op, Route):
        # Counts have no gradient, and the results have none if only the gates do.
        flows = False, 0 in op.reaches[0], any(not 0 < index < op.first_weight for index in op.reaches[0])
        parts = list(zip(op.exchanges(), flows))
    else:
        assert isinstance(op, LocalCall)
        parts = example_exchanges(op)
    if phase == "forward":
        return [Scheduled((part,), phase) for part, _ in parts]
    return [Scheduled((part,), phase, "gradient") for part, flows in reversed(parts) if flows]


def starts_regathers(entry: Entry) -> bool:
    """Whether outstanding regathers start before the entry's backward, because that reads one or may communicate."""
    if isinstance(entry, Reshard | Bucket | Finish):
        return entry.outputs[0].requires_grad and entry.parts[0].transfer.dual.communicates
    return entry.rereads or isinstance(entry, Region) or (isinstance(entry, EagerOp) and bool(entry.axes))


def _forward(nodes: Sequence[Node], examples: bool, phase: str, occasion: str = "") -> Iterator[Scheduled]:
    for node in nodes:
        if isinstance(node, Reshard | Bucket | Start):
            yield Scheduled(node.parts, phase, occasion)
        elif isinstance(node, EagerOp) and (examples or isinstance(node, Route)):
            yield from (Scheduled(call.parts, phase, occasion) for call in exchanges_of(node, "forward"))


def _backward(entries: Sequence[Entry], examples: bool, reached: set[Value]) -> Iterator[Scheduled]:
    due: list[Scheduled] = []
    for entry in reversed(entries):
        if isinstance(entry, Regather):
            due.append(Scheduled(entry.parts, "backward", "gathered again"))
        if reached.isdisjoint(entry.outputs):
            continue
        if due and starts_regathers(entry):
            yield from due
            due = []
        if isinstance(entry, EagerOp) and (examples or isinstance(entry, Route)):
            yield from exchanges_of(entry, "backward")
        if isinstance(entry, Op):
            for value, indices in zip(entry.outputs, entry.reaches):
                reached.update(entry.inputs[index] for index in indices if value in reached)
            continue
        if isinstance(entry, Region):
            repeated = [node for node in entry.nodes if not is_kept(node)]
            yield from _forward(repeated, examples, "backward", "checkpoint repeats")
            yield from _backward(entry.nodes, examples, reached)
            continue
        if isinstance(entry, Reshard | Bucket | Finish):
            yield Scheduled(entry.parts, "backward", "gradient")
        reached.update(value for value in entry.inputs if value.requires_grad)


def agreed_calls(graph: Graph, axis: str) -> list[tuple[str, Source]]:
    """Describes each collective over `axis` in an optimised graph. Ranks with ragged pieces must have equal lists."""
    calls = [c for c in collectives(graph, examples=False) if axis in c.axes]
    lines = [(f"{c.phase} {c.kind} over {c.axes} of {c.agreed_size}", c.line) for c in calls]
    return [*lines, ("no further collective", Source("", 0))]

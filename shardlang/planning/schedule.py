"""Lists the transfers that a graph runs, forward and then backward, in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from shardlang.graph.collective import Collective
from shardlang.graph.nodes import Graph, Node, Op, Reshard, Value
from shardlang.graph.regions import Region, with_regions
from shardlang.graph.transfers import Transfer


@attrs.frozen
class Scheduled:
    node: Reshard
    transfer: Transfer
    phase: str
    reason: str


def schedule(graph: Graph) -> list[Scheduled]:
    """Every transfer, local ones too. Backward is that of all the outputs that have a gradient."""
    forward = [Scheduled(n, n.transfer, "forward", n.reason) for n in graph.nodes if isinstance(n, Reshard)]
    return [*forward, *_backward(with_regions(graph), {v for v in graph.outputs if v.requires_grad})]


def collectives(graph: Graph) -> list[Collective]:
    """One record for each call that a backend makes."""
    return [
        Collective(s.transfer.action, s.transfer.group, s.phase, s.transfer.bytes, s.node.source, s.reason)
        for s in schedule(graph)
        if s.transfer.communicates
    ]


def _backward(entries: Sequence[Node | Region], reached: set[Value]) -> Iterator[Scheduled]:
    for entry in reversed(entries):
        if reached.isdisjoint(entry.outputs):
            continue
        if isinstance(entry, Op):
            for value, indices in zip(entry.outputs, entry.reaches):
                reached.update(entry.inputs[index] for index in indices if value in reached)
            continue
        if isinstance(entry, Region):
            for node in entry.nodes:
                if isinstance(node, Reshard):
                    yield Scheduled(node, node.transfer, "backward", f"checkpoint repeats: {node.reason}")
            yield from _backward(entry.nodes, reached)
        elif isinstance(entry, Reshard):
            yield Scheduled(entry, entry.transfer.dual, "backward", f"gradient: {entry.reason}")
        reached.update(value for value in entry.inputs if value.requires_grad)

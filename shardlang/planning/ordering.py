"""Helpers for the passes that move collectives.

All ranks must issue their collectives in the same order. With ragged `V` pieces, each rank may have traced a different
graph, and they agree only on the collectives and on their traced order. So in a graph with a `V` axis, a pass may use
only that order to decide where a collective goes among the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shardlang.graph.eager_ops import EagerOp
from shardlang.graph.nodes import Graph, Node, Op, Reshard, ReshardGroup, Value
from shardlang.graph.regions import Entry, Region
from shardlang.planning.alias_analysis import CASTS, is_view


def communicates(part: Reshard) -> bool:
    """Whether the reshard runs a collective, in forward or in backward."""
    return part.transfer.communicates or (part.outputs[0].requires_grad and part.transfer.dual.communicates)


def relabels(entry: Entry) -> bool:
    """Whether the entry is a reshard that only changes the type, and does nothing in forward or backward."""
    if not isinstance(entry, Reshard) or entry.transfer.action != "none":
        return False
    return not entry.outputs[0].requires_grad or entry.transfer.dual.action == "none"


def axes_used(entry: Entry) -> set[str]:
    """The mesh axes over which the entry communicates."""
    if isinstance(entry, Region):
        return {axis for node in entry.nodes for axis in axes_used(node)}
    if isinstance(entry, Reshard | ReshardGroup) and communicates(entry.parts[0]):
        return set(entry.parts[0].transfer.group)
    return set(entry.axes) if isinstance(entry, EagerOp) else set()


def stored_values(graph: Graph) -> set[Value]:
    """The inputs that are not `V`, such as weights, and the values derived from them by reshards, views and casts."""
    stored = {value for value in graph.inputs if "V" not in value.layout.kinds}
    for node in graph.nodes:
        if node.inputs and stored.issuperset(node.inputs) and _is_view_cast_or_reshard(node):
            stored.update(node.outputs)
    return stored


def _is_view_cast_or_reshard(node: Node) -> bool:
    if isinstance(node, Op):
        return len(node.inputs) == 1 and (is_view(node) or node.target in CASTS)
    return not any("V" in value.layout.kinds for value in node.outputs)


def ready_nodes(graph: Graph) -> set[Node]:
    """The nodes that compute `stored_values` and depend on no collective, so that they could run at any time."""
    stored = stored_values(graph)
    regions = dict.fromkeys(stored.intersection(graph.inputs), 0)
    ready = set()
    for node in graph.nodes:
        if stored.issuperset(node.outputs) and all(regions.get(value) in (0, node.region) for value in node.inputs):
            ready.add(node)
            if not isinstance(node, Reshard | ReshardGroup) or not node.parts[0].transfer.communicates:
                regions.update(dict.fromkeys(node.outputs, node.region))
    return ready


class Arrangement:
    """An incremental topological sort: `place` appends an entry, after any of its producers that are still missing."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.producers = {value: entry for entry in entries for value in entry.outputs}
        self.placed: dict[Entry, None] = {}

    def missing(self, values: Sequence[Value]) -> list[Entry]:
        producers = (self.producers.get(value) for value in values)
        return [producer for producer in producers if producer is not None and producer not in self.placed]

    def place(self, entry: Entry) -> None:
        todo = [entry]
        while todo:
            if todo[-1] not in self.placed and (missing := self.before(todo[-1])):
                todo += reversed(missing)
            else:
                self.placed.setdefault(todo.pop())

    def before(self, entry: Entry) -> list[Entry]:
        """The entries that must come before `entry`, and are not placed yet."""
        return self.missing(entry.inputs)


def arranged(wanted: Sequence[Entry], others: Sequence[Entry] = ()) -> list[Entry]:
    """Sorts `wanted` topologically, keeping their order where possible.

    Each of `others` goes just before its first use, or at the end.
    """
    arrangement = Arrangement([*wanted, *others])
    for entry in (*wanted, *others):
        arrangement.place(entry)
    return list(arrangement.placed)

"""What the passes that move collectives have in common.

Ranks must issue their collectives in one order, and with ragged `V` pieces each has traced a graph of its own. They
agree only on the collectives, and on their order as traced. So in a graph with a `V` axis, that order alone decides
where a collective goes among the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shardlang.graph.nodes import Graph, Node, Op, Reshard, ReshardGroup, Value
from shardlang.graph.regions import Entry, Region
from shardlang.planning.alias_analysis import CASTS, is_view


def communicates(part: Reshard) -> bool:
    """In either phase."""
    return part.transfer.communicates or (part.outputs[0].requires_grad and part.transfer.dual.communicates)


def relabels(entry: Entry) -> bool:
    """Whether it is a reshard that runs nothing in either phase."""
    if not isinstance(entry, Reshard) or entry.transfer.action != "none":
        return False
    return not entry.outputs[0].requires_grad or entry.transfer.dual.action == "none"


def axes_used(entry: Entry) -> set[str]:
    """The axes over which it communicates."""
    if isinstance(entry, Region):
        return {axis for node in entry.nodes for axis in axes_used(node)}
    if isinstance(entry, Reshard | ReshardGroup) and communicates(entry.parts[0]):
        return set(entry.parts[0].transfer.group)
    return set()


def stored_values(graph: Graph) -> set[Value]:
    """The inputs that are not `V`, such as weights, and what reshards, views and casts make of them."""
    stored = {value for value in graph.inputs if "V" not in value.layout.kinds}
    for node in graph.nodes:
        if node.inputs and stored.issuperset(node.inputs) and _restates(node):
            stored.update(node.outputs)
    return stored


def _restates(node: Node) -> bool:
    if isinstance(node, Op):
        return len(node.inputs) == 1 and (is_view(node) or node.target in CASTS)
    return "V" not in node.outputs[0].layout.kinds


def ready_nodes(graph: Graph) -> set[Node]:
    """The nodes on stored values that could run at any time: no collective stands between them and the inputs."""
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
    """Entries in the order in which they are asked for, each after those that make its inputs."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.makers = {value: entry for entry in entries for value in entry.outputs}
        self.placed: dict[Entry, None] = {}

    def missing(self, values: Sequence[Value]) -> list[Entry]:
        makers = (self.makers.get(value) for value in values)
        return [maker for maker in makers if maker is not None and maker not in self.placed]

    def place(self, entry: Entry) -> None:
        todo = [entry]
        while todo:
            if todo[-1] not in self.placed and (missing := self.before(todo[-1])):
                todo += reversed(missing)
            else:
                self.placed.setdefault(todo.pop())

    def before(self, entry: Entry) -> list[Entry]:
        """What has yet to be placed before it."""
        return self.missing(entry.inputs)


def arranged(wanted: Sequence[Entry], others: Sequence[Entry] = ()) -> list[Entry]:
    """`wanted` in order, as far as their inputs allow. Each of `others` comes where it is first needed, or last."""
    arrangement = Arrangement([*wanted, *others])
    for entry in (*wanted, *others):
        arrangement.place(entry)
    return list(arrangement.placed)

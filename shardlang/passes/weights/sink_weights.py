"""The pass that moves each weight's reshard down to the weight's first use."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from shardlang.graph.flow import ragged_axes
from shardlang.graph.nodes import Graph, Node
from shardlang.graph.regions import Entry, with_entries, with_regions
from shardlang.planning.ordering import Arrangement, axes_used, stored_values


class _InTracedOrder(Arrangement):
    """An `Arrangement` in which the `pinned` entries keep their relative order."""

    def __init__(self, entries: Sequence[Entry], pinned: Sequence[Entry]) -> None:
        super().__init__(entries)
        self.previous = {later: earlier for earlier, later in itertools.pairwise(pinned)}

    def before(self, entry: Entry) -> list[Entry]:
        previous = self.previous.get(entry)
        return ([] if previous is None or previous in self.placed else [previous]) + super().before(entry)


def sink_weights(graph: Graph) -> Graph:
    """Reshards each weight just before its first use, however early a signature asked for it."""
    stored, ragged, entries = stored_values(graph), ragged_axes(graph), with_regions(graph)
    lazy = dict.fromkeys(e for e in entries if isinstance(e, Node) and stored.issuperset(e.outputs))
    pinned = [e for e in entries if ragged and (axes_used(e) if e in lazy else axes_used(e) & ragged)]
    arrangement = _InTracedOrder(entries, pinned)
    for entry in (*(entry for entry in entries if entry not in lazy), *lazy):
        arrangement.place(entry)
    return with_entries(graph, arrangement.placed)

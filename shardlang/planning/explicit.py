"""Enforces `collectives="explicit"` on a graph."""

from __future__ import annotations

from shardlang.errors import refuse
from shardlang.graph.nodes import Graph, Reshard
from shardlang.graph.transfers import COLLECTIVES, action
from shardlang.planning.schedule import schedule


def check_explicit(graph: Graph, name: str) -> None:
    """Raises at the first collective that the user did not ask for, even if its axis has size 1."""
    if not any(isinstance(node, Reshard) and node.fix for node in graph.nodes):
        return
    for entry in schedule(graph):
        transfer = entry.transfer
        kind = action(transfer.source, transfer.target, transfer.axes[0])
        if entry.node.fix and kind in COLLECTIVES:
            raise refuse(
                f"{name}() needs a {entry.phase} {kind} over {', '.join(map(repr, transfer.axes))} that it did not "
                f'ask for, and has collectives="explicit".',
                f"It is for {entry.node.reason}.\n{entry.node.fix}",
                entry.node.source,
            )

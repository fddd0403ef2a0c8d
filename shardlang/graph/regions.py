"""Groups a graph's nodes by activation checkpoint."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import attrs

from shardlang.graph.nodes import Graph, Node, Reshard, ReshardGroup, Value


@attrs.frozen(eq=False)
class Region:
    """The nodes of one activation checkpoint. They run again in backward, except for those that `is_kept`."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @property
    def rereads(self) -> bool:
        return self.nodes[0].rereads


Entry = Node | Region


def is_kept(node: Node) -> bool:
    """Whether a node of a region runs only in forward. A reshard that sends nothing is cheaper to repeat."""
    if isinstance(node, Reshard | ReshardGroup):
        return node.parts[0].keep and node.parts[0].transfer.communicates
    return node.keep


def with_regions(graph: Graph) -> list[Node | Region]:
    """The graph's nodes in order, with those of each checkpoint grouped into one `Region`.

    A checkpoint whose outputs need no gradient is never recomputed, so its nodes are not grouped.
    """
    last_use = {value: index for index, node in enumerate(graph.nodes) for value in node.inputs}
    last_use.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
    entries: list[Node | Region] = []
    end = 0
    for region, group in itertools.groupby(graph.nodes, key=lambda node: node.region):
        nodes = tuple(group)
        end += len(nodes)
        made = dict.fromkeys(value for node in nodes for value in node.outputs) if region else {}
        outputs = tuple(value for value in made if last_use.get(value, 0) >= end)
        if any(value.requires_grad for value in outputs):
            inputs = dict.fromkeys(value for node in nodes for value in node.inputs if value not in made)
            entries.append(Region(tuple(inputs), nodes, outputs))
        else:
            entries.extend([attrs.evolve(node, region=0) for node in nodes] if region else nodes)
    return entries


def with_entries(graph: Graph, entries: Iterable[Entry]) -> Graph:
    """The inverse of `with_regions`."""
    nodes = [node for entry in entries for node in (entry.nodes if isinstance(entry, Region) else [entry])]
    return attrs.evolve(graph, nodes=tuple(nodes))

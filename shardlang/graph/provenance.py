"""Names each value of a graph by how it was computed, so that ranks can tell whether they send the same one."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from shardlang import compat
from shardlang.graph.nodes import Graph, Node, Op, Ref, ReshardGroup, Value, map_args
from shardlang.graph.per_rank import PerRank

_SAME_ELEMENTS = {"clone", "contiguous", "alias", "detach", "_to_copy", "to", "reshape", "view", "flatten", "unflatten"}
"""Passes add and drop these ops, and may do so differently on ranks with ragged pieces."""


def _nodes(graph: Graph) -> Iterator[Node]:
    for node in (*graph.constants, *graph.nodes):
        yield from node.parts if isinstance(node, ReshardGroup) else (node,)


def inputs_read(graph: Graph) -> set[Value]:
    """The graph's inputs that a node reads."""
    return {value for node in graph.nodes for value in node.inputs}.intersection(graph.inputs)


class Provenance:
    """Ranks that differ along `axes` and make the same call get the same names. `labels` names the graph's inputs.

    Without `integers`, names leave out the integers among ops' arguments, and so are the same at all sizes.
    """

    def __init__(self, graph: Graph, labels: Sequence[str], axes: Sequence[str], integers: bool = True) -> None:
        self._told = (float, str, Ref, int, PerRank) if integers else (float, str, Ref, bool)
        self._axes, self._names = axes, dict(zip(graph.inputs, labels))
        bits = {label: 1 << index for index, label in enumerate(sorted(labels))}
        self._depends = {value: bits[label] for value, label in self._names.items()}
        for node in _nodes(graph):
            depends = 0
            for value in node.inputs:
                depends |= self._depends.get(value, 0)
            name = self._name(node)
            for index, value in enumerate(node.outputs):
                self._names[value], self._depends[value] = f"{name}.{index}" if index else name, depends

    def of(self, value: Value) -> str:
        """A hash of the ops and inputs behind a value. It does not look behind what only some ranks hold."""
        return "a piece" if self._is_piece(value) else self._names.get(value, "")

    def inputs_of(self, value: Value) -> str:
        """Which inputs a value depends on, through `V` pieces too."""
        return hex(self._depends.get(value, 0))

    def _is_piece(self, value: Value) -> bool:
        return any(axis in self._axes for axis in value.layout.axes("VA"))

    def _name(self, node: Node) -> str:
        if not isinstance(node, Op) or (node.name in _SAME_ELEMENTS and node.inputs):
            return self.of(node.inputs[0])
        if all(map(self._is_piece, node.outputs)):
            return ""

        def plain(arg: Any) -> Any:
            return arg if isinstance(arg, self._told) else None

        # A user's own op may be told its rank, and devices differ in their index.
        is_aten = isinstance(node.target, compat.OpOverload) and node.target.namespace == "aten"
        arguments = map_args(plain, [node.args, node.kwargs]) if is_aten else ()
        text = repr((node.name, arguments, [self.of(value) for value in node.inputs]))
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

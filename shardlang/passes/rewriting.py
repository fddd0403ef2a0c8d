"""Small edits to a graph that several passes make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import attrs

from shardlang.errors import Source
from shardlang.graph.nodes import Graph, Node, Op, Ref, Value

_N = TypeVar("_N", bound=Node)


def reading(node: _N, instead: dict[Value, Value]) -> _N:
    """The node with some of its inputs replaced."""
    if instead.keys().isdisjoint(node.inputs):
        return node
    return attrs.evolve(node, inputs=tuple(instead.get(value, value) for value in node.inputs))


def op_on(value: Value, source: Source, target: Any, *args: Any, **kwargs: Any) -> Op:
    """A new op on `value`, whose result has the same shape, dtype and layout."""
    return Op(
        inputs=(value,),
        outputs=(attrs.evolve(value),),
        source=source,
        name=target.overloadpacket.__name__,
        target=target,
        args=(Ref(0), *args),
        kwargs=tuple(kwargs.items()),
        reaches=((0,) * value.requires_grad,),
    )


def preceded(graph: Graph, ops: Sequence[Op]) -> Graph:
    """Inserts unary `ops` at the start of the graph.

    All other nodes then read each op's result in place of its input.
    """
    instead = {op.inputs[0]: op.outputs[0] for op in ops}
    return attrs.evolve(graph, nodes=(*ops, *(reading(node, instead) for node in graph.nodes))) if ops else graph

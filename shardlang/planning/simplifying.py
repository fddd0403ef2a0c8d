"""Passes that take work out of a step: dead nodes, no-ops, repeated reshards, and constants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import attrs

from shardlang.errors import Source
from shardlang.graph.nodes import Graph, Node, Op, Ref, Reshard, Value
from shardlang.planning.conduct import CASTS, aten, escaping, is_opaque, local_bytes, writable

_N = TypeVar("_N", bound=Node)
_LARGEST_CONSTANT = 16 * 2**20
"""A constant lives as long as its trace, so a larger one is made afresh in each call."""
_KEEP_ORDER = {aten.reshape.default, aten.view.default, aten.expand.default, aten.slice.Tensor, aten.alias.default}


def drop_dead(graph: Graph) -> Graph:
    """Removes what no output depends on."""
    needed = set(graph.outputs)
    kept: list[Node] = []
    for node in reversed(graph.nodes):
        # One device's random stream moves on even where nothing reads the numbers.
        if not needed.isdisjoint(node.outputs) or (isinstance(node, Op) and node.random == "whole"):
            needed.update(node.inputs)
            kept.append(node)
    return attrs.evolve(graph, nodes=tuple(reversed(kept)))


def reading(node: _N, instead: dict[Value, Value]) -> _N:
    """The node with some of its inputs replaced."""
    if instead.keys().isdisjoint(node.inputs):
        return node
    return attrs.evolve(node, inputs=tuple(instead.get(value, value) for value in node.inputs))


def op_on(value: Value, source: Source, target: Any, *args: Any, **kwargs: Any) -> Op:
    """A new op whose result is like its operand."""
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
    """The graph with `ops` at its start, whose results are read in the place of their operands."""
    instead = {op.inputs[0]: op.outputs[0] for op in ops}
    return attrs.evolve(graph, nodes=(*ops, *(reading(node, instead) for node in graph.nodes))) if ops else graph


def drop_no_ops(graph: Graph) -> Graph:
    """Removes views and casts that change nothing, and reshapes that are only reshaped again."""
    written, instead, nodes = writable(graph), dict[Value, Value](), []
    reshaped: dict[tuple[Value, int], Value] = {}
    for node in graph.nodes:
        node = reading(node, instead)
        if isinstance(node, Op) and node.target is aten.reshape.default:
            if before := reshaped.get((node.inputs[0], node.region)):
                node = attrs.evolve(node, inputs=(before,))
            reshaped[node.outputs[0], node.region] = node.inputs[0]
        if isinstance(node, Op) and _does_nothing(node) and node.outputs[0] not in written:
            instead[node.outputs[0]] = node.inputs[0]
        else:
            nodes.append(node)
    return drop_dead(attrs.evolve(graph, nodes=tuple(nodes)))


def _does_nothing(op: Op) -> bool:
    if op.target in CASTS:
        fits = op.args[0] == Ref(0) and dict(op.kwargs).get("memory_format") is None
    else:
        fits = op.target in _KEEP_ORDER or op.target is aten.detach.default
    return fits and attrs.astuple(op.inputs[0], recurse=False) == attrs.astuple(op.outputs[0], recurse=False)


def merge_repeats(graph: Graph) -> Graph:
    """Runs each reshard of a value once."""
    leaving, instead, nodes = escaping(graph), dict[Value, Value](), []
    done: dict[Any, Value] = {}
    for node in graph.nodes:
        node = reading(node, instead)
        if isinstance(node, Reshard):
            result = node.outputs[0]
            # Using one checkpoint's result elsewhere would keep it in memory.
            key = (node.inputs[0], node.transfer, result.shape, result.requires_grad, node.region)
            if done.setdefault(key, result) is not result and result not in leaving:
                instead[result] = done[key]
                continue
        nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes))


def hoist_constants(graph: Graph) -> Graph:
    """Moves what reads no input, such as a rotary table or a mask, out of the step."""
    written, known = writable(graph), set[Value]()
    constants, nodes = list(graph.constants), []
    for node in graph.nodes:
        if known.issuperset(node.inputs) and written.isdisjoint(node.outputs) and _can_run_once(node):
            known.update(node.outputs)
            constants.append(attrs.evolve(node, region=0))
        else:
            nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes), constants=tuple(constants))


def _can_run_once(node: Node) -> bool:
    if any(value.requires_grad or local_bytes(value) > _LARGEST_CONSTANT for value in node.outputs):
        return False
    if isinstance(node, Op):
        return not (node.random or node.fallback or is_opaque(node))
    return isinstance(node, Reshard) and not node.transfer.communicates

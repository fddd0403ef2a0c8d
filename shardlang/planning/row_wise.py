"""Finds the parts of a graph that work row by row around a tensor-parallel collective, and so can run in chunks."""

from __future__ import annotations

import collections
import math

import attrs
import torch

from shardlang import compat
from shardlang.graph.flow import ragged_axes, readers
from shardlang.graph.linears import is_split_on, linear_operands
from shardlang.graph.nodes import Graph, Node, Op, Reshard, Value
from shardlang.language.placement import ONE_BLOCK
from shardlang.planning.alias_analysis import CASTS, aten, is_view, shard_sizes, writable
from shardlang.planning.ordering import communicates, stored_values

RESHAPES = {aten.reshape.default, aten.view.default}
REDUCTIONS = {aten.mean.dim, aten.sum.dim_IntList, aten.amax.default}
SLICES = {aten.split_with_sizes.default: 2, aten.slice.Tensor: 1, aten.narrow.default: 1}
"""For each op, the position of the argument that names its dimension."""
_NORMS = {aten.rms_norm.default, aten.layer_norm.default}


@attrs.frozen(eq=False)
class Span:
    """Nodes that can all run on the same chunks of rows. `graph/row_chunks.py` explains the sizes."""

    group: tuple[str, ...]
    """The axes of its collectives."""
    outer: int
    ways: int
    inner: int

    def ways_of(self, value: Value) -> int | None:
        """`ways` if the value has the gathered rows, 1 if it has a rank's piece of them, and None if it has others."""
        rows = local_rows(value)
        if rows is None or rows == self.outer * self.inner:
            return rows and 1
        return self.ways if rows == self.outer * self.ways * self.inner else None


def local_rows(value: Value) -> int | None:
    """How many rows each rank holds, if that is the same on all ranks and not 0."""
    if len(value.shape) < 2 or any(len(sizes) != 1 for sizes in shard_sizes(value)[:-1]):
        return None
    rows = math.prod(value.layout.largest_shape(value.shape)[:-1])
    return rows if rows > 0 else None


def row_inputs(node: Node) -> list[int]:
    """The inputs from whose rows, one by one, the node computes the rows of its results. Empty if it mixes rows."""
    if not node.inputs or any(len(value.shape) < 2 for value in node.outputs):
        return []
    if isinstance(node, Reshard):
        return [0]
    if not isinstance(node, Op) or not isinstance(node.target, compat.OpOverload) or node.random:
        return []
    if operands := linear_operands(node):
        return [operands[0]]
    first, result = node.inputs[0], node.outputs[0]
    if node.target in RESHAPES:
        return [0] if len(first.shape) > 1 and _columns(first) == _columns(result) else []
    rows = [index for index, value in enumerate(node.inputs) if len(value.shape) > 1]
    alike = all(_leading(value) == _leading(result) for value in (*(node.inputs[i] for i in rows), *node.outputs))
    return rows if alike and _keeps_rows_apart(node) else []


def _leading(value: Value) -> object:
    return value.shape[:-1], value.layout.splits[:-1]


def _columns(value: Value) -> object:
    return value.shape[-1], value.layout.splits[-1]


def _keeps_rows_apart(op: Op) -> bool:
    assert isinstance(op.target, compat.OpOverload)
    last = (-1, len(op.inputs[0].shape) - 1)
    if op.target in _NORMS:
        return len(op.args[1]) == 1
    if op.target in REDUCTIONS:
        return len(op.args) > 2 and len(op.args[1] or ()) == 1 and op.args[1][0] in last
    if op.target in SLICES:
        return len(op.args) > SLICES[op.target] and op.args[SLICES[op.target]] in last
    formats = any(isinstance(arg, torch.memory_format) for arg in (*op.args, *dict(op.kwargs).values()))
    return not formats and (
        op.target in CASTS or (op.target.namespace == "aten" and torch.Tag.pointwise in op.target.tags)
    )


def _span_of(step: Reshard) -> Span | None:
    """The chunks in which an all-reduce could run, or a step that gathers or scatters rows."""
    transfer, (before,), (after,) = step.transfer, step.inputs, step.outputs
    if (rows := local_rows(before)) is None or local_rows(after) is None:
        return None
    if transfer.action == "all_reduce":
        return Span(transfer.group, 1, 1, rows)
    if transfer.action not in ("all_gather", "reduce_scatter", "slice") or len(transfer.axes) > 1:
        return None
    piece = before if transfer.action == "all_gather" else after
    dim, split = piece.layout.split(transfer.axes[0])
    if dim == len(piece.shape) - 1 or split.blocks != ONE_BLOCK:
        return None
    sizes = piece.layout.largest_shape(piece.shape)[:-1]
    return Span(transfer.group, math.prod(sizes[:dim]), split.ways, math.prod(sizes[dim:]))


def find_spans(graph: Graph) -> dict[Node, Span]:
    """The span of each node that is in one. A span has a collective, and a linear layer that is split on its axes."""
    finder = _Finder(graph)
    steps = [node for node in graph.nodes if isinstance(node, Reshard) and communicates(node)]
    # An all-reduce can join the span of an all-gather, but not the other way round.
    for step in sorted(steps, key=lambda step: step.transfer.action == "all_reduce"):
        finder.grow_from(step)
    return finder.spans


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.readers = readers(graph.nodes)
        self.producers = {value: node for node in graph.nodes for value in node.outputs}
        self.stored, self.written, self.ragged = stored_values(graph), writable(graph), ragged_axes(graph)
        self.spans: dict[Node, Span] = {}
        self.tried: dict[tuple[str, ...], set[Node]] = collections.defaultdict(set)

    def grow_from(self, step: Reshard) -> None:
        span = _span_of(step)
        if span is None or not span.inner > 1 or step in self.tried[span.group] or not self.fits(step, span):
            return
        members, todo = {step: None}, list[Node]([step])
        while todo:
            node = todo.pop()
            for value in (*(node.inputs[index] for index in row_inputs(node)), *node.outputs):
                # A layer that has the value as its weight is no neighbour.
                uses = [n for n in self.readers[value] if any(n.inputs[i] is value for i in row_inputs(n))]
                for other in (*uses, *filter(None, [self.producers.get(value)])):
                    if other not in members and self.fits(other, span):
                        members[other] = None  # type: ignore[index]
                        todo.append(other)
        self.tried[span.group].update(members)
        weights = [node.inputs[operands[1]] for node in members if (operands := linear_operands(node))]
        if any(is_split_on(weight, span.group) for weight in weights):
            self.spans |= dict.fromkeys(members, span)

    def fits(self, node: Node, span: Span) -> bool:
        rows = [node.inputs[index] for index in row_inputs(node)]
        if not rows or node in self.spans:
            return False
        # Only ranks that hold the same ragged piece are sure to have this graph, and so to cut it alike.
        values = (*rows, *node.outputs)
        if not self.ragged.isdisjoint(span.group) or any(v.layout.kind(a) != "V" for v in values for a in self.ragged):
            return False
        if any(span.ways_of(value) is None for value in values):
            return False
        # A result that shares its input's memory must go on doing so, if it may be written into.
        aliases = node.transfer.action in ("none", "keep_one") if isinstance(node, Reshard) else is_view(node)  # type: ignore[arg-type]
        if aliases and not self.written.isdisjoint(node.outputs):
            return False
        if isinstance(node, Reshard):
            return self.step_fits(node, span)
        # In `weight @ x`, the rows are a weight's, whose collectives are bucketed and prefetched.
        operands = linear_operands(node)
        return not operands or node.inputs[operands[1]] in self.stored or rows[0] not in self.stored

    def step_fits(self, step: Reshard, span: Span) -> bool:
        transfer = step.transfer
        if communicates(step) and transfer.group != span.group:
            return False
        if transfer.source.splits == transfer.target.splits:
            return not transfer.pairs
        own = _span_of(step)
        return own is not None and attrs.astuple(own) == attrs.astuple(span)

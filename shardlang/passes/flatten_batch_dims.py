"""The pass that keeps activations as matrices from one linear layer to the next.

A linear layer on [batch, sequence, width] flattens its input and unflattens its result, and backward undoes both.
Between such layers most ops work row by row, and do not need the leading dimensions back.
"""

from __future__ import annotations

import math

import attrs
import torch

from shardlang import compat
from shardlang.graph.flow import ragged_axes
from shardlang.graph.nodes import Graph, Node, Op, Reshard, Value
from shardlang.language.chunks import Split
from shardlang.language.layout import Layout
from shardlang.passes.rewriting import op_on
from shardlang.planning.alias_analysis import aten, shard_sizes

_LINEAR = (aten.linear.default, aten.matmul.default)
_NORMS = (aten.rms_norm.default, aten.layer_norm.default)


def flatten_batch_dims(graph: Graph) -> Graph:
    """Keeps activations flattened between linear layers. Skipped under `compile=True`, where views cost nothing."""
    if graph.tuning.compile:
        return graph
    flattener = _Flattener(ragged_axes(graph))
    for node in graph.nodes:
        flattener.add(node)
    for value in graph.outputs:
        if value in flattener.matrices and (value, 0) not in flattener.unflattened:
            flattener.restore(value, value, flattener.producers[value], 0)
    outputs = tuple(flattener.unflattened.get((value, 0), value) for value in graph.outputs)
    return attrs.evolve(graph, nodes=tuple(flattener.nodes), outputs=outputs)


def _is_even(value: Value) -> bool:
    """Whether every rank's shard has one shape, which is not empty."""
    return all(len(found) == 1 and 0 not in found for found in shard_sizes(value))


def _matrix(value: Value) -> Value:
    """`value` with its leading dimensions flattened into one.

    The layout gives each rank the right number of rows, but not the right row indices. Nothing reads those.
    """
    *leading, last = value.layout.splits
    rows = tuple(Split(split.axis, split.ways) for splits in leading for split in splits)
    layout = Layout(value.layout.mesh, value.layout.kinds, (rows, last))
    return attrs.evolve(value, shape=(math.prod(value.shape[:-1]), value.shape[-1]), layout=layout)


class _Flattener:
    """Rebuilds a graph node by node, and inserts a reshape wherever a value is needed in its other form."""

    def __init__(self, ragged: set[str]) -> None:
        self.ragged = ragged
        self.nodes: list[Node] = []
        self.matrices: dict[Value, Value] = {}
        """For each value that is now computed as a matrix, that matrix."""
        self.producers: dict[Value, Node] = {}
        # These are keyed by checkpoint too, because each checkpoint makes its own reshapes.
        self.flattened: dict[tuple[Value, int], Value] = {}
        self.unflattened: dict[tuple[Value, int], Value] = {}

    def add(self, node: Node) -> None:
        rows = self.row_inputs(node)
        inputs = tuple(
            self.as_matrix(value, node) if index in rows else self.as_traced(value, node)
            for index, value in enumerate(node.inputs)
        )
        if rows:
            (result,) = node.outputs
            self.matrices[result], self.producers[result] = _matrix(result), node
            node = attrs.evolve(node, inputs=inputs, outputs=(self.matrices[result],))
            if isinstance(node, Reshard):
                ends = {"source": inputs[0].layout, "target": node.outputs[0].layout, "shape": inputs[0].shape}
                node = attrs.evolve(node, transfer=attrs.evolve(node.transfer, **ends))  # type: ignore[arg-type]
        elif inputs != node.inputs:
            node = attrs.evolve(node, inputs=inputs)
        self.nodes.append(node)

    def row_inputs(self, node: Node) -> list[int]:
        """The indices of the inputs that the node can take flattened. Empty if the node must run as it was traced."""
        result = node.outputs[0]
        if len(node.outputs) > 1 or len(result.shape) < 3 or not node.inputs:
            return []
        if isinstance(node, Op) and node.target in _LINEAR:
            rows = [0] if all(len(v.shape) < 3 for v in node.inputs[1:]) and len(node.inputs[1].shape) == 2 else []
            rows = rows if all(len(bias.shape) < 2 for bias in node.inputs[2:]) else []
        elif self.works_by_row(node) and any(value in self.matrices for value in node.inputs):
            rows = [index for index, value in enumerate(node.inputs) if len(value.shape) > 1]
        else:
            return []
        leading = (result.shape[:-1], result.layout.splits[:-1])
        alike = all((node.inputs[i].shape[:-1], node.inputs[i].layout.splits[:-1]) == leading for i in rows)
        return rows if alike and _is_even(result) and all(_is_even(node.inputs[i]) for i in rows) else []

    def works_by_row(self, node: Node) -> bool:
        if isinstance(node, Reshard):
            transfer = node.transfer
            whole = transfer.source.splits == transfer.target.splits
            return whole and not transfer.pairs and self.ragged.isdisjoint(transfer.axes)
        if not isinstance(node, Op) or not isinstance(node.target, compat.OpOverload) or node.picks or node.random:
            return False
        if node.target in _NORMS:
            return len(node.args[1]) == 1
        formats = dict(node.kwargs).get("memory_format") is not None
        return node.target.namespace == "aten" and torch.Tag.pointwise in node.target.tags and not formats

    def as_matrix(self, value: Value, reader: Node) -> Value:
        if value in self.matrices:
            return self.matrices[value]
        if (value, reader.region) not in self.flattened:
            self.flattened[value, reader.region] = self.reshape(value, _matrix(value), reader, reader.region)
        return self.flattened[value, reader.region]

    def as_traced(self, value: Value, reader: Node) -> Value:
        if value in self.matrices and (value, reader.region) not in self.unflattened:
            self.restore(value, attrs.evolve(value), reader, reader.region)
        return self.unflattened.get((value, reader.region), value)

    def restore(self, value: Value, result: Value, neighbour: Node, region: int) -> None:
        self.unflattened[value, region] = self.reshape(self.matrices[value], result, neighbour, region)

    def reshape(self, value: Value, result: Value, neighbour: Node, region: int) -> Value:
        op = op_on(value, neighbour.source, aten.reshape.default, list(result.layout.largest_shape(result.shape)))
        self.nodes.append(attrs.evolve(op, outputs=(result,), region=region))
        return result

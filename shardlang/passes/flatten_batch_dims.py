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
    """The compiler has no cost for views, so its graphs are left alone."""
    if graph.tuning.compile:
        return graph
    folder = _Folder(ragged_axes(graph))
    for node in graph.nodes:
        folder.add(node)
    for value in graph.outputs:
        if value in folder.matrices and (value, 0) not in folder.unfolded:
            folder.restore(value, value, folder.makers[value], 0)
    outputs = tuple(folder.unfolded.get((value, 0), value) for value in graph.outputs)
    return attrs.evolve(graph, nodes=tuple(folder.nodes), outputs=outputs)


def _is_even(value: Value) -> bool:
    """Whether every rank's shard has one shape, which is not empty."""
    return all(len(found) == 1 and 0 not in found for found in shard_sizes(value))


def _matrix(value: Value) -> Value:
    """Its layout gives each rank the right number of rows. Nothing asks which rows they are."""
    *leading, last = value.layout.splits
    rows = tuple(Split(split.axis, split.ways) for splits in leading for split in splits)
    layout = Layout(value.layout.mesh, value.layout.kinds, (rows, last))
    return attrs.evolve(value, shape=(math.prod(value.shape[:-1]), value.shape[-1]), layout=layout)


class _Folder:
    def __init__(self, ragged: set[str]) -> None:
        self.ragged = ragged
        self.nodes: list[Node] = []
        self.matrices: dict[Value, Value] = {}
        """For each value that is now computed as a matrix, that matrix."""
        self.makers: dict[Value, Node] = {}
        # A checkpoint reshapes for itself.
        self.folded: dict[tuple[Value, int], Value] = {}
        self.unfolded: dict[tuple[Value, int], Value] = {}

    def add(self, node: Node) -> None:
        rows = self.row_inputs(node)
        inputs = tuple(
            self.as_matrix(value, node) if index in rows else self.as_traced(value, node)
            for index, value in enumerate(node.inputs)
        )
        if rows:
            (result,) = node.outputs
            self.matrices[result], self.makers[result] = _matrix(result), node
            node = attrs.evolve(node, inputs=inputs, outputs=(self.matrices[result],))
            if isinstance(node, Reshard):
                ends = {"source": inputs[0].layout, "target": node.outputs[0].layout, "shape": inputs[0].shape}
                node = attrs.evolve(node, transfer=attrs.evolve(node.transfer, **ends))  # type: ignore[arg-type]
        elif inputs != node.inputs:
            node = attrs.evolve(node, inputs=inputs)
        self.nodes.append(node)

    def row_inputs(self, node: Node) -> list[int]:
        """The inputs that the node would take as matrices; none if it runs as traced."""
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
        if (value, reader.region) not in self.folded:
            self.folded[value, reader.region] = self.reshape(value, _matrix(value), reader, reader.region)
        return self.folded[value, reader.region]

    def as_traced(self, value: Value, reader: Node) -> Value:
        if value in self.matrices and (value, reader.region) not in self.unfolded:
            self.restore(value, attrs.evolve(value), reader, reader.region)
        return self.unfolded.get((value, reader.region), value)

    def restore(self, value: Value, result: Value, nearest_names: Node, region: int) -> None:
        self.unfolded[value, region] = self.reshape(self.matrices[value], result, nearest_names, region)

    def reshape(self, value: Value, result: Value, nearest_names: Node, region: int) -> Value:
        op = op_on(value, nearest_names.source, aten.reshape.default, list(result.layout.largest_shape(result.shape)))
        self.nodes.append(attrs.evolve(op, outputs=(result,), region=region))
        return result

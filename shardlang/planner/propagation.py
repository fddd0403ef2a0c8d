"""Spreads the split of one dimension through a module's graph, in both directions, as far as ops can run on shards.

A split of the inputs of attention's last layer reaches the heads, and through them the outputs of the layers that
compute queries, keys and values. It stops at a matrix's other dimension.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Mapping, Sequence

import attrs

from shardlang.graph.nodes import Node, Value
from shardlang.language.placement import Placement
from shardlang.planner.dimensions import Dimensions, Placements, edges, with_edges
from shardlang.planner.module_graph import ModuleGraph


@attrs.frozen(eq=False)
class Linear:
    """An op that multiplies an activation by a weight."""

    node: Node
    input: Value
    weight: Value
    input_dim: int
    """The dimension of `input` that the product sums over."""

    @property
    def output(self) -> Value:
        return self.node.outputs[0]


@attrs.frozen(eq=False)
class ParallelBlock:
    """Weights that are split together, such as those of one MLP, and what that split does to the ops between them."""

    weights: Mapping[Value, Placement]
    columns: Sequence[Linear]
    """The layers that are split by their outputs."""
    rows: Sequence[Linear]
    """The layers that are split by their inputs, each of which ends in an all-reduce."""
    exchanged: Sequence[Value]
    """What else is communicated: values that are gathered, and statistics such as a norm's."""
    splits_its_rows: bool = True
    """Whether the split of `columns` reaches the input of each of `rows`."""

    @property
    def size(self) -> int:
        """The elements of the matrices that it splits."""
        return sum(math.prod(layer.weight.shape) for layer in (*self.columns, *self.rows))

    @property
    def collectives(self) -> int:
        """An estimate of their number, over forward and backward."""
        return len({layer.input for layer in self.columns}) + len(self.rows) + 2 * len(self.exchanged)


class Propagation:
    def __init__(self, graph: ModuleGraph) -> None:
        self.graph = graph
        self.dimensions = functools.cache(Dimensions)
        self.linears = {node: layer for node in graph.nodes if (layer := self._as_linear(node))}

    def _as_linear(self, node: Node) -> Linear | None:
        graph = self.graph
        weight = next((value for value in node.inputs if graph.is_weight(value) and len(value.shape) > 1), None)
        # A convolution counts only if it has no window.
        if weight is None or (getattr(node, "name", "") == "convolution" and math.prod(weight.shape[2:]) > 1):
            return None
        dimensions = self.dimensions(node)
        kept = {None, *(factor for factors in dimensions.factors[len(node.inputs) :] for factor in factors)}
        summed = {dimensions.factor(weight, dim) for dim in range(len(weight.shape))} - kept
        found = (
            Linear(node, value, weight, dim)
            for value in node.inputs
            for dim, n in enumerate(value.shape)
            if value in graph.from_batch and n > 1 and dimensions.factor(value, dim) in summed
        )
        return next(found, None)

    def block(self, seed: Value, dim: int, ways: int) -> ParallelBlock:
        """The block in which a dimension of `seed` is split over `ways` ranks."""
        wanted, leaders = self._spread(seed, dim, ways)
        weights = {value: placement for value, placement in wanted.items() if value in self.graph.names}
        # The tracer carries splits only forward from the weights. What they miss is sliced where it is used.
        split = set(weights)
        columns: list[Linear] = []
        rows: list[Linear] = []
        exchanged: dict[Value, None] = {}
        nodes = {node for value in wanted for node in self.graph.readers.get(value, ())}
        for node in sorted(nodes, key=self.graph.positions.__getitem__):
            dimensions, given = self.dimensions(node), [value for value in node.inputs if value in split]
            options = (dimensions.alike(value, wanted[value], ways) or [] for value in given)
            alike = next((option for option in options if _follows(option, leaders.get(node), wanted)), [])
            kept = [value for value in given if {p for v, p in alike if v is value} == {wanted[value]}]
            exchanged.update((value, None) for value in given if value not in kept and value not in dimensions.unread)
            if not kept:
                continue
            split.update(value for value, _ in alike if value in node.outputs)
            layer = self.linears.get(node)
            if not dimensions.communicates(kept[0], wanted[kept[0]].dim):
                columns += [layer] if layer and layer.weight in kept and layer.input not in kept else []
            elif layer:
                rows.append(layer)
            elif not self.graph.is_weight(kept[0]):
                exchanged[_statistic(kept[0], wanted[kept[0]].dim, node)] = None
        return ParallelBlock(weights, columns, rows, list(exchanged), all(layer.input in split for layer in rows))

    def _spread(self, seed: Value, dim: int, ways: int) -> tuple[dict[Value, Placement], dict[Node, Value]]:
        """The placement that each value should have, and for each op the value whose split it follows."""
        graph = self.graph
        wanted: dict[Value, Placement] = {}
        leaders: dict[Node, Value] = {}
        backward: collections.deque[tuple[Node, Value]] = collections.deque()
        forward: collections.deque[tuple[Node, Value]] = collections.deque()

        def want(value: Value, placement: Placement) -> None:
            if (old := wanted.get(value)) is not None:
                n = value.shape[old.dim]
                same_dim = old.dim == placement.dim
                placement = with_edges(old.dim, edges(old, n) | edges(placement, n)) if same_dim else old
            if placement == old or value.shape[placement.dim] % sum(placement.blocks):
                return
            wanted[value] = placement
            # A mask or a table of positions is sliced for nothing, so its other readers need not be split.
            if value in graph.from_parameters or value in graph.names:
                backward.extend([(graph.producers[value], value)] if value in graph.producers else ())
                forward.extend((node, value) for node in graph.readers.get(value, ()))

        want(seed, Placement("S", dim))
        # Producers come first, so that an op follows the split that its result is needed in.
        while backward or forward:
            node, value = (backward or forward).popleft()
            alike = self.dimensions(node).alike(value, wanted[value], ways)
            if alike is None:
                continue
            if _follows(alike, leaders.setdefault(node, value), wanted):
                for tensor, placement in alike:
                    want(tensor, placement)
        return wanted, leaders


def _follows(alike: Placements, leader: Value | None, wanted: Mapping[Value, Placement]) -> bool:
    """Whether these splits of an op's tensors are along the dimension in which its leader is split."""
    return any(value is leader and placement.dim == wanted[value].dim for value, placement in alike)


def _statistic(operand: Value, dim: int, node: Node) -> Value:
    """What ranks exchange when an op reduces over a split dimension: its result, or one number for each row."""
    if node.outputs[0].shape != operand.shape:
        return node.outputs[0]
    return attrs.evolve(operand, shape=(*operand.shape[:dim], *operand.shape[dim + 1 :]))

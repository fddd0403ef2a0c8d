"""How much a graph computes on each rank, and how much of that other ranks compute too."""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction

import attrs

from shardlang.graph.flops import has_formula, op_flops
from shardlang.graph.nodes import Graph, Op, map_args
from shardlang.graph.per_rank import Extent, PerRank
from shardlang.graph.regions import Region, with_regions
from shardlang.language.chunks import local_size
from shardlang.language.mesh_shape import Coords
from shardlang.planning.stages import stage_axes


@attrs.frozen
class OpWork:
    """One op's floating-point operations, over forward, recomputation and backward."""

    op: Op
    flops: tuple[int, ...]
    """For each of the ranks that were compared."""
    total: Fraction
    """For all ranks together."""
    repeated_along: tuple[str, ...]
    """The axes along which every rank computes the same."""


@attrs.frozen
class Work:
    ops: tuple[OpWork, ...]

    @property
    def flops(self) -> int:
        """The busiest rank's."""
        return max(map(sum, zip(*(work.flops for work in self.ops))), default=0)

    @property
    def redundancy(self) -> float:
        once = sum(w.total / w.op.outputs[0].layout.mesh.size(*w.repeated_along) for w in self.ops)
        return float(sum(work.total for work in self.ops) / once) if once else 1.0


def work(graph: Graph, alone_on: str = "") -> Work:
    """Assumes a backward from every output that has a gradient. `graph` is the one from before the passes.

    A pipeline's stage runs `alone_on` its axis.
    """
    runs = list(_runs(graph))
    # The first rank has the largest shards, so it is the busiest, except where work depends on a rank's position.
    uneven = graph.mesh.real(
        [axis for op, _, _ in runs if has_formula(op) for axis in _position_axes(op)] + [*stage_axes(graph)]
    )
    first = dict.fromkeys(graph.mesh.axes, 0)
    ranks = list(graph.mesh.members(first, uneven))
    found = []
    for op, forwards, backwards in runs:
        layout = op.outputs[0].layout
        if not any(op_flops(op, first | layout.holder)) and not has_formula(op):
            continue
        counts = [op_flops(op, coords) if layout.is_held_at(coords) else (0, 0) for coords in ranks]
        flops = tuple(forward * forwards + backward * backwards for forward, backward in counts)
        divided = {axis for value in (*op.inputs, *op.outputs) for axis in value.layout.axes("SVA")}
        repeated = graph.mesh.real([axis for axis in graph.mesh.axes if axis not in divided and axis != alone_on])
        total = sum(n * _ranks_represented(op, coords, uneven) for n, coords in zip(flops, ranks))
        found.append(OpWork(op, flops, Fraction(total, graph.mesh.size(*filter(None, [alone_on]))), repeated))
    return Work(tuple(found))


def _runs(graph: Graph) -> Iterator[tuple[Op, int, int]]:
    """Each op, with how often its forward and its backward run."""
    reached = {value for value in graph.outputs if value.requires_grad}
    for entry in reversed(with_regions(graph)):
        repeats = isinstance(entry, Region) and not reached.isdisjoint(entry.outputs)
        for node in reversed(entry.nodes if isinstance(entry, Region) else [entry]):
            flows = not reached.isdisjoint(node.outputs)
            if isinstance(node, Op):
                for value, indices in zip(node.outputs, node.reaches):
                    reached.update(node.inputs[index] for index in indices if value in reached)
                yield node, 1 + (repeats and not node.keep), flows
            elif flows:
                reached.update(value for value in node.inputs if value.requires_grad)


def _position_axes(op: Op) -> list[str]:
    """The axes along which a rank is told which indices it holds, as causal attention is."""
    told: list[object] = []
    map_args(told.append, (op.args, op.kwargs))
    positions = [arg for arg in told if isinstance(arg, PerRank) and not isinstance(arg, Extent)]
    return [split.axis for arg in positions for split in arg.splits]


def _ranks_represented(op: Op, coords: Coords, visited: tuple[str, ...]) -> Fraction:
    """The work of all ranks that share `coords` on the `visited` axes, over the work of the one at `coords`."""
    mesh = op.outputs[0].layout.mesh
    shares: dict[frozenset[str], Fraction] = {}
    for value in (*op.inputs, *op.outputs):
        for n, splits in zip(value.shape, value.layout.splits):
            axes = frozenset(split.axis for split in splits)
            if axes and axes.isdisjoint(visited) and (own := local_size(n, splits, coords)):
                shares.setdefault(axes, Fraction(n, own))
    # An axis splits one factor of an op, though its operands may nest it with different other axes.
    counted: set[str] = set(visited)
    ratio = Fraction(1)
    for axes in sorted(shares, key=len, reverse=True):
        if counted.isdisjoint(axes):
            ratio, counted = ratio * shares[axes], counted | axes
    return ratio * math.prod(mesh.size(axis) for axis in mesh.axes if axis not in counted)

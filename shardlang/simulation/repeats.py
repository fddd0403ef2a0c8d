"""Lets one block of layers stand for many, so that a deep model is simulated from the plan of a short one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import attrs

from shardlang.graph.nodes import Graph, Op, Reshard, ReshardGroup, Value
from shardlang.simulation.op_costs import op_cost


@attrs.frozen
class Repeat:
    """The stretch from the op `start` up to the op `stop` runs `times` more, in forward and in backward."""

    start: Op
    stop: Op
    weights: frozenset[Hashable]
    """The keys of the weights that each further run has a copy of."""
    times: int


def first_product(graph: Graph, weights: Iterable[Value]) -> Op | None:
    """The first matrix product that depends on these inputs. It marks the same point in each of a model's layers."""
    reached = set(weights)
    for node in graph.nodes:
        if isinstance(node, Reshard | ReshardGroup):
            reached.update(part.outputs[0] for part in node.parts if part.inputs[0] in reached)
        elif isinstance(node, Op) and not reached.isdisjoint(node.inputs):
            if op_cost(node).forward.flops:
                return node
            reached.update(node.outputs)
    return None

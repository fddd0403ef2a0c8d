"""Joins the graphs of the calls that one microbatch makes into one graph."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import attrs

from shardlang.cache.trace_call import RankTrace
from shardlang.errors import Source
from shardlang.graph.nodes import Graph, Node, Reshard, Value
from shardlang.graph.transfers import Transfer
from shardlang.language.layout import Layout
from shardlang.language.sizes import structure
from shardlang.passes.eliminate_dead_code import eliminate_dead_code
from shardlang.passes.rewriting import op_on
from shardlang.planning.alias_analysis import aten

Wire = int | tuple[int, int]
"""Where an operand comes from: its index among the microbatch's tensors, or (an earlier call, its result's index)."""


@attrs.frozen(eq=False)
class Joined:
    graph: Graph
    """Its outputs are the results that were asked for, and then the new contents of `updated`."""
    places: tuple[int, ...]
    """The index of each input among the microbatch's tensors."""
    updated: tuple[Value, ...]


def join(
    calls: Sequence[tuple[RankTrace, Sequence[Wire]]],
    results: Sequence[tuple[tuple[int, int], Layout]],
    written: Collection[int],
) -> Joined:
    """Each call is a trace, with a wire for each input. Each result is a wire, with the layout to read it in.

    The tensors at the indices `written` count as updated, since other microbatches update them.
    """
    inputs: dict[Any, Value] = {}
    contents: dict[Value, Value] = {}
    nodes: list[Node] = []
    outputs: list[list[Value]] = []
    groups: list[tuple[Value, ...]] = []
    regions = 0

    def read(wire: tuple[int, int], layout: Layout, requires_grad: bool) -> Value:
        value, source = outputs[wire[0]][wire[1]], nodes[-1].source if nodes else Source.here()
        if value.requires_grad and not requires_grad:
            detach, value = op_on(value, source, aten.detach.default), attrs.evolve(value, requires_grad=False)
            nodes.append(attrs.evolve(detach, outputs=(value,), reaches=((),)))
        if value.layout != layout:
            # Along the axes on which the model's inputs are `V`, a plain result is retyped as this process's piece.
            step = Transfer(value.layout.differing(layout), value.layout, layout, value.shape, value.dtype)
            before, value = value, attrs.evolve(value, layout=layout)
            nodes.append(Reshard(inputs=(before,), outputs=(value,), source=source, transfer=step, reason="a piece"))
        return value

    for traced, wires in calls:
        graph, given, own = traced.rest, dict[Value, Value](), dict[Value, Value]()
        for value, wire in zip(graph.inputs, wires):
            if isinstance(wire, int):
                key = wire, value.layout, structure(value.shape), value.requires_grad
                given[value] = inputs.setdefault(key, attrs.evolve(value))
                own[value] = contents.get(given[value], given[value])
            else:
                own[value] = read(wire, value.layout, value.requires_grad)
        for node in graph.nodes:
            own.update((value, attrs.evolve(value)) for value in node.outputs)
            ends: Any = {side: tuple(own[v] for v in getattr(node, side)) for side in ("inputs", "outputs")}
            nodes.append(attrs.evolve(node, region=node.region and regions + node.region, **ends))
        regions += max((node.region for node in graph.nodes), default=0)
        outputs.append([own[value] for value in graph.outputs])
        for update, new in zip(reversed(traced.updates), reversed(outputs[-1])):
            contents[given[graph.inputs[update.index]]] = new
        groups += [tuple(given[value] for value in group if value in given) for group in graph.weight_groups]
    wanted = [read(wire, layout, index == 0) for index, (wire, layout) in enumerate(results)]
    contents = {value: value for key, value in inputs.items() if key[0] in written} | contents
    first = calls[0][0].rest
    graph = Graph(
        first.mesh, (*inputs.values(),), (*nodes,), (*wanted, *contents.values()), first.tuning, (), (*groups,)
    )
    return Joined(eliminate_dead_code(graph), tuple(key[0] for key in inputs), tuple(contents))

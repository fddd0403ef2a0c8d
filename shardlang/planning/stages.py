"""The part of a graph that the ranks of one pipeline stage run in a plain call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from shardlang.graph.flow import reached_by
from shardlang.graph.nodes import Graph, Node, Op, Reshard, ReshardGroup, Value
from shardlang.graph.per_rank import Extent
from shardlang.graph.regions import Region, with_regions
from shardlang.language.mesh_shape import Coords
from shardlang.planning.alias_analysis import aten

_NOTHING = Extent(0, ())


def stage_axes(graph: Graph) -> set[str]:
    """The axes on which some value is `At` a stage."""
    layouts = {value.layout for node in graph.nodes for value in node.outputs}
    return {axis for layout in layouts.union(value.layout for value in graph.inputs) for axis in layout.stages}


def as_run_by(graphs: Sequence[Graph], ranks: Sequence[Coords]) -> list[Graph]:
    """Each rank's graph without the nodes of other stages. Ranks of one stage share theirs."""
    axes = {graph: graph.mesh.real(list(stage_axes(graph))) for graph in set(graphs)}
    known: dict[tuple[object, ...], Graph] = {}
    own = []
    for graph, coords in zip(graphs, ranks):
        if (key := (graph, *(coords[axis] for axis in axes[graph]))) not in known:
            known[key] = _without_other_stages(graph, coords) if axes[graph] else graph
        own.append(known[key])
    return own


def as_held_by(graph: Graph, coords: Coords) -> Graph:
    """For counting memory: a rank's graph, in which the values of other stages have no elements."""
    (graph,) = as_run_by([graph], [coords])

    @functools.cache
    def held(value: Value) -> Value:
        return value if value.layout.is_held_at(coords) else attrs.evolve(value, shape=(0,) * len(value.shape))

    def with_held(owner: Any) -> Any:
        return attrs.evolve(owner, inputs=tuple(map(held, owner.inputs)), outputs=tuple(map(held, owner.outputs)))

    groups = tuple(tuple(map(held, group)) for group in graph.weight_groups)
    nodes, constants = (tuple(map(with_held, own)) for own in (graph.nodes, graph.constants))
    return attrs.evolve(with_held(graph), nodes=nodes, constants=constants, weight_groups=groups)


def runs_at(node: Node, coords: Coords) -> bool:
    """Whether a rank runs a node. All ranks along an axis join a collective over it, whichever stages it links."""
    if not isinstance(node, Reshard | ReshardGroup):
        return node.outputs[0].layout.is_held_at(coords)
    transfer = node.parts[0].transfer
    held = transfer.source.holder.items()
    return all(coords[axis] == at for axis, at in held if axis not in transfer.axes or transfer.action == "none")


def _without_other_stages(graph: Graph, coords: Coords) -> Graph:
    """Drops the nodes of other stages. Each of their values that the rank still reads comes from a placeholder op.

    That op has the autograd edges of the nodes that it replaces, so backward reaches the same sends on every rank.
    """
    origins: dict[Value, tuple[Node, int, int]] = {}
    """For a value of another stage: its node, and bit masks of the `known` values that it reads and differentiates."""
    known: dict[Value, int] = {}
    nodes: list[Node] = []

    def bits(values: Sequence[Value], kind: int) -> int:
        mask = 0
        for value in values:
            mask |= origins[value][kind] if value in origins else 1 << known.setdefault(value, len(known))  # type: ignore[operator]
        return mask

    def stand_in(values: Sequence[Value], region: int) -> None:
        for value in values:
            if value in origins:
                node, read, reached = origins.pop(value)
                inputs = [v for v, bit in known.items() if read >> bit & 1]
                reaches = tuple(i for i, v in enumerate(inputs) if reached >> known[v] & 1)
                nodes.append(_empty_op(node, tuple(inputs), value, reaches, region))

    def visit(node: Node) -> None:
        if runs_at(node, coords):
            stand_in(node.inputs, node.region)
            nodes.append(node)
            return
        if isinstance(node, Op) and node.random:
            # Random ops are numbered, and every stage must count those of the others.
            blank = attrs.evolve(node.outputs[0], requires_grad=False)
            nodes.append(attrs.evolve(_empty_op(node, (), blank, (), node.region), random="local"))
        for index, value in enumerate(node.outputs):
            flows = [v for v in reached_by(node, index) if v.requires_grad and value.requires_grad]
            origins[value] = node, bits(node.inputs, 1), bits(flows, 2)

    for entry in (*(node for node in graph.constants if not runs_at(node, coords)), *with_regions(graph)):
        if not isinstance(entry, Region):
            visit(entry)
            continue
        # A checkpoint is one autograd node, whose backward reaches all of its inputs, so every stage must keep it.
        stand_in(entry.inputs, 0)
        for node in entry.nodes:
            visit(node)
        stand_in(entry.outputs, entry.nodes[0].region)
    stand_in(graph.outputs, 0)
    constants = tuple(node for node in graph.constants if runs_at(node, coords))
    return attrs.evolve(graph, nodes=tuple(nodes), constants=constants)


def _empty_op(node: Node, inputs: tuple[Value, ...], result: Value, reaches: tuple[int, ...], region: int) -> Op:
    """A placeholder op. It contracts a dimension of size 0, so the rank skips it and only makes an empty shard."""
    return Op(
        inputs=inputs,
        outputs=(result,),
        source=node.source,
        region=region,
        name="other_stage",
        target=aten.empty.memory_format,
        args=([0],),
        reaches=(reaches,),
        contracted=(_NOTHING,),
    )

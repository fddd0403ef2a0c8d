"""Makes each rank create only its own part of a tensor that would be created whole and then sliced.

`torch.zeros(batch, n)` and `token.expand(batch, -1, -1)` are traced as whole values, since nothing says yet that their
first dimension is the batch. The slices that later ops take do say so. This step moves those slices back through the
graph to the op that creates the dimension, so that nothing on the way has the size of the global batch. A mask
such as `rows[:, None] >= columns` counts as created too: its small operands are sliced in its place.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.graph.flow import ragged_axes, readers
from shardlang.graph.nodes import Graph, Node, Op, Ref, Reshard, Value, map_args
from shardlang.graph.per_rank import Extent, Held, PerRank
from shardlang.graph.transfers import Transfer
from shardlang.language.layout import Layout
from shardlang.planning.reshard_paths import path
from shardlang.rules.factories import part_of_arange
from shardlang.rules.factoring import Local, Operand
from shardlang.rules.reshapes import splits_after_reshape
from shardlang.rules.table import aten, ops_named
from shardlang.tracing.builder import Options
from shardlang.tracing.constants import with_leaves
from shardlang.tracing.inference.sharding_propagation import ShardingDecision, decide
from shardlang.tracing.strides import DimOrder

_LIKE_ANOTHER = frozenset(ops_named("new_zeros new_ones new_full"))
"""Factories that take only a dtype and a device from their operand."""
_SOURCES = {*_LIKE_ANOTHER, *ops_named("zeros ones full rand randn randint arange expand repeat")}

Cuts = dict[int, Layout]
"""The inputs of a node that have a dimension which is to be split, each with its layout after the split."""


def split_at_source(graph: Graph, options: Options) -> Graph:
    """`graph` must have no dead nodes.

    In backward, the sum of a weight's gradient then takes the place of an all-gather of the activation's. So values
    with a gradient are left alone where collectives are explicit. Where ranks may have different graphs, so is
    everything else that they must do alike.
    """
    # A value may be sliced along several dimensions, and each round moves the first of its slices.
    while any(map(_is_slice, nodes := _movable(graph, options.explicit))) and (moves := _moves(graph, nodes)):
        graph = _Rewriter(graph, moves, options.reduce_dtype).graph()
    return graph


def _movable(graph: Graph, explicit: bool) -> list[Node]:
    """The sources and the nodes that follow from them, as far as they may be split."""
    ragged, made, nodes = bool(ragged_axes(graph)), set[Value](), []
    for node in graph.nodes:
        if _packet(node) not in _SOURCES and made.isdisjoint(node.inputs) and not _is_outer(node):
            continue
        draws = node.random if isinstance(node, Op) else ""
        has_gradient = any(value.requires_grad for value in node.outputs)
        joint = draws or has_gradient or (isinstance(node, Reshard) and node.transfer.communicates)
        if not (draws == "whole" or (explicit and has_gradient) or (ragged and joint)):
            made.update(value for value in node.outputs if value.layout.axes("IR"))
            nodes.append(node)
    return nodes


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None) if isinstance(node, Op) else None


def _is_outer(node: Node) -> bool:
    """Whether it is a pointwise op without a gradient that broadcasts every operand, as in an outer product."""
    if not isinstance(node, Op) or torch.Tag.pointwise not in getattr(node.target, "tags", ()) or len(node.inputs) < 2:
        return False

    def long_dims(value: Value) -> int:
        return sum(n != 1 for n in value.shape)

    out = node.outputs[0]
    return not out.requires_grad and all(long_dims(value) < long_dims(out) for value in node.inputs)


def _is_slice(node: Node) -> bool:
    return isinstance(node, Reshard) and node.transfer.action == "slice" and _keeps_value(node)


def _keeps_value(node: Reshard) -> bool:
    transfer = node.transfer
    on_pieces = any("V" in (transfer.source.kind(axis), transfer.target.kind(axis)) for axis in transfer.axes)
    return transfer.combine == "sum" and not on_pieces and not transfer.cast


def _new_axes(layout: Layout, split: Layout) -> list[str]:
    return [axis for axis in split.axes("S") if layout.kind(axis) != "S"]


def _with_splits(layout: Layout, dim: int, like: Layout, like_dim: int) -> Layout:
    for split in like.splits[like_dim]:
        layout = layout.with_split(dim, split)
    return layout


def _new_dim(layout: Layout, split: Layout) -> int | None:
    """The one dimension that is whole in `layout` and split in `split`, if the two differ in nothing else."""
    dims = [dim for dim, (old, new) in enumerate(zip(layout.splits, split.splits)) if old != new]
    whole = len(dims) == 1 and not layout.splits[dims[0]]
    return dims[0] if whole and all(layout.kind(s.axis) in "IR" for s in split.splits[dims[0]]) else None


@attrs.frozen
class _Move:
    """How a node runs with one more dimension split."""

    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    cuts: Cuts
    changes: dict[str, Any] = attrs.field(factory=dict)
    """New fields of the node."""
    gathered: Sequence[int] = ()
    """The outputs that some readers still need as they were."""


def _moves(graph: Graph, movable: Sequence[Node]) -> dict[Node, _Move]:
    """The nodes to split: those whose dimension comes only from sources, and whose readers all want the same split.

    Some values are gathered again for the readers that need them whole, such as the function's caller.
    """
    asked: dict[Value, dict[Layout, None]] = collections.defaultdict(dict)
    options: dict[Node, dict[tuple[int, Layout], Cuts]] = collections.defaultdict(dict)
    for node in reversed(movable):
        if _is_slice(node):
            asked[node.inputs[0]][node.outputs[0].layout] = None
            continue
        for index, value in enumerate(node.outputs):
            for layout in list(asked.get(value, ())):
                if (cuts := _cuts(node, index, layout)) is not None:
                    options[node][index, layout] = cuts
                    for at, cut in cuts.items():
                        asked[node.inputs[at]][cut] = None
    if not (created := _created(movable, options)):
        return {}
    moves: dict[Node, _Move] = {}
    read_by, outputs = readers(graph.nodes), set(graph.outputs)

    def wanted(value: Value) -> set[Layout | None]:
        """None stands for a reader that needs the value as it is."""
        found: set[Layout | None] = {None} if value in outputs else set()
        for reader in read_by[value]:
            if reader in moves:
                found |= {moves[reader].cuts.get(at) for at, read in enumerate(reader.inputs) if read is value}
            else:
                found.add(reader.outputs[0].layout if _is_slice(reader) else None)
        return found

    read_by.update({value: [r for r in own if _packet(r) not in _LIKE_ANOTHER] for value, own in read_by.items()})
    for node in reversed(movable):
        if node in options:
            wants = [(i, layout) for i, value in enumerate(node.outputs) for layout in wanted(value)]
            gathered = {i for i, layout in wants if layout and (i, None) in wants and _may_gather(node, i, layout)}
            wants = [(i, layout) for i, layout in wants if layout or i not in gathered]
            if wants and all(layout and (node.outputs[i], layout) in created for i, layout in wants):
                index, first = wants[0]
                move = _move(node, index, first, options[node][index, first])  # type: ignore[arg-type,index]
                if move and all(move.outputs[i] == layout for i, layout in wants):
                    moves[node] = attrs.evolve(move, gathered=sorted(gathered))
    return moves


def _may_gather(node: Node, index: int, split: Layout) -> bool:
    """Whether gathering an output in forward would take the place of gathering its slice's gradient in backward."""
    value = node.outputs[index]
    invariant = all(value.layout.kind(axis) == "I" for axis in _new_axes(value.layout, split))
    return isinstance(node, Op) and not node.region and value.requires_grad and invariant


def _created(nodes: Sequence[Node], options: dict[Node, dict[tuple[int, Layout], Cuts]]) -> set[tuple[Value, Layout]]:
    """The values that can be made in a split layout, because all of that dimension comes from sources."""
    counts: dict[tuple[Value, Layout], bool] = {}
    for node in nodes:
        for (index, layout), cuts in options.get(node, {}).items():
            found = [counts.get((node.inputs[at], cut)) for at, cut in cuts.items()]
            from_arange = any(found) or _packet(node) is aten.arange
            # An arange mostly counts positions, and their embeddings are fewer than the rows of the table behind them.
            if None not in found and not (from_arange and node.outputs[index].requires_grad):
                counts[node.outputs[index], layout] = from_arange
            elif _is_outer(node):
                counts[node.outputs[index], layout] = True
    return set(counts)


def _cuts(node: Node, index: int, layout: Layout) -> Cuts | None:
    """The inputs to split so that an output has `layout`: none for a source, and None if the node cannot do it."""
    out = node.outputs[index]
    if (dim := _new_dim(out.layout, layout)) is None:
        return None
    if isinstance(node, Reshard):
        before = node.inputs[0].layout
        cut = _with_splits(before, dim, layout, dim)
        return {0: cut} if _keeps_value(node) and _new_dim(before, cut) == dim else None
    if not isinstance(node, Op) or not isinstance(node.target, compat.OpOverload):
        return None
    if node.target is aten.reshape.default:
        x = node.inputs[0]
        if (splits := splits_after_reshape(out.shape, x.shape, dict(enumerate(layout.splits)))) is None:
            return None
        cut = Layout(layout.mesh, layout.kinds, tuple(splits[0]))
        return None if _new_dim(x.layout, cut) is None else {0: cut}
    if _packet(node) in (aten.expand, aten.repeat):
        x, own = node.inputs[0], dim - len(out.shape) + len(node.inputs[0].shape)
        if own >= 0 and x.shape[own] == out.shape[dim]:
            return {0: _with_splits(x.layout, own, layout, dim)}
    if _packet(node) in _SOURCES:
        return None if _local_size(node, dim, layout) is None else {}
    if (decision := _decision(node, [value.layout for value in node.inputs])) is None or not decision.by_rule:
        return None
    rule, cuts = decision.by_rule.rule, {}
    if (factor := rule.results[index][dim]) is None or factor in rule.whole:
        return None
    for operand, factors in rule.operands.items():
        for own, (name, size) in enumerate(zip(factors, operand.shape)):
            if name == factor and size == out.shape[dim]:
                cuts[operand.index] = _with_splits(operand.layout, own, layout, dim)
    return cuts or None


def _local_size(node: Op, dim: int, layout: Layout) -> Extent | None:
    """What a source is told for one dimension: its size, or for `repeat` the number of copies."""
    size = node.outputs[0].shape[dim]
    if _packet(node) is not aten.repeat:
        return Extent(size, layout.splits[dim])
    copies = node.args[1][dim]
    splits = splits_after_reshape((size,), (copies, size // copies), {0: layout.splits[dim]}) if copies else None
    return Extent(copies, splits[0][0]) if splits and not splits[0][1] else None


def _decision(node: Op, layouts: Sequence[Layout]) -> ShardingDecision | None:
    """The decision for the node's call with other layouts. None if its arguments already differ between ranks."""
    operands = []
    for index, (v, layout) in enumerate(zip(node.inputs, layouts)):
        strides = DimOrder(tuple(range(len(v.shape))), dense=True, unit_stride=True).strides(v.shape)
        operands.append(Operand(index, v.shape, strides, v.dtype, v.device, layout, v.requires_grad))
    leaves: list[Any] = []
    map_args(leaves.append, (node.args, node.kwargs))
    if not operands or any(isinstance(leaf, PerRank | torch.Tensor) for leaf in leaves):
        return None
    args, kwargs = with_leaves(lambda a: operands[a.index] if isinstance(a, Ref) else a, node.args, dict(node.kwargs))
    return decide(node.target, Local(node.target, args, kwargs), operands, layouts[0].mesh)


def _move(node: Node, index: int, layout: Layout, cuts: Cuts) -> _Move | None:
    out = node.outputs[index]
    axes, dim = _new_axes(out.layout, layout), _new_dim(out.layout, layout)
    assert dim is not None
    if not isinstance(node, Op):
        return _Move([cuts[0]], [layout], cuts)
    if _packet(node) is aten.arange:
        if not all(isinstance(arg, int) for arg in node.args) or out.dtype not in (torch.int32, torch.int64):
            return None
        start, step = (node.args[0], *node.args[2:], 1)[:2] if len(node.args) > 1 else (0, 1)
        args = (Held(out.shape[0], layout.splits[0]), start, step, out.dtype)
        return _Move([], [layout], cuts, {"target": part_of_arange, "args": args, "kwargs": ()})
    if node.target is aten.reshape.default or _packet(node) in _SOURCES:
        reads = _packet(node) not in _LIKE_ANOTHER
        inputs = [cuts.get(0) or (v.layout.with_kind(axes, "R") if reads else v.layout) for v in node.inputs]
        names = [argument.name for argument in compat.schema(node.target).arguments]  # type: ignore[arg-type]
        at = next(at for at, name in enumerate(names) if name in ("size", "shape", "repeats"))
        sizes = list(node.args[at])
        if _packet(node) is not aten.repeat or not cuts:
            sizes[dim] = _local_size(node, dim, layout)
        return _Move(inputs, [layout], cuts, {"args": (*node.args[:at], sizes, *node.args[at + 1 :])})
    decision = _decision(node, [cuts.get(at, value.layout) for at, value in enumerate(node.inputs)])
    if decision is None or (choice := decision.by_rule) is None:
        return None
    solution = choice.solution
    factor = choice.rule.results[index][dim]
    expands = any(factor in factors for factors, _ in choice.rule.when_split)
    if expands or any(solution.operands[at] != cut for at, cut in cuts.items()):
        return None
    if any(
        new.with_kind(axes, "I") != old.layout.with_kind(axes, "I") for new, old in zip(solution.results, node.outputs)
    ):
        return None
    call = {"target": choice.local.target, "args": choice.local.args, "kwargs": tuple(choice.local.kwargs.items())}
    return _Move(solution.operands, solution.results, cuts, call | {"contracted": solution.contracted})


class _Rewriter:
    """Rebuilds a graph with some nodes split, and with the reshards that their operands then need."""

    def __init__(self, graph: Graph, moves: dict[Node, _Move], reduce_dtype: torch.dtype | None) -> None:
        self.old, self.moves, self.reduce_dtype = graph, moves, reduce_dtype
        self.nodes: list[Node] = []
        self.instead: dict[Value, Value] = {}
        self.whole: dict[Value, Value] = {}
        """For a value that is now split, what its other readers get."""
        self.converted: dict[tuple[Value, Layout, int], Value] = {}

    def graph(self) -> Graph:
        for node in self.old.nodes:
            if (move := self.moves.get(node)) is not None:
                self.split(node, move)
            elif _is_slice(node) and (part := self.now(node.inputs[0], cut=True)).layout == node.outputs[0].layout:
                self.instead[node.outputs[0]] = part
            else:
                inputs = tuple(map(self.now, node.inputs))
                self.nodes.append(node if inputs == node.inputs else attrs.evolve(node, inputs=inputs))
        return attrs.evolve(self.old, nodes=tuple(self.nodes), outputs=tuple(map(self.now, self.old.outputs)))

    def now(self, value: Value, cut: bool = False) -> Value:
        """What a reader gets for a value of the old graph. `cut` says that the reader wants it split."""
        return self.whole[value] if value in self.whole and not cut else self.instead.get(value, value)

    def split(self, node: Node, move: _Move) -> None:
        inputs = [self.now(value, at in move.cuts) for at, value in enumerate(node.inputs)]
        if _packet(node) not in _LIKE_ANOTHER:
            inputs = [self.convert(value, layout, node) for value, layout in zip(inputs, move.inputs)]
        if isinstance(node, Reshard):
            outputs = [self.convert(inputs[0], move.outputs[0], node)]
        else:
            outputs = [attrs.evolve(value, layout=layout) for value, layout in zip(node.outputs, move.outputs)]
            self.nodes.append(attrs.evolve(node, inputs=tuple(inputs), outputs=tuple(outputs), **move.changes))
        self.instead.update(zip(node.outputs, outputs))
        for index in move.gathered:
            self.whole[node.outputs[index]] = self.convert(
                outputs[index], node.outputs[index].layout, node, "the result"
            )

    def convert(self, value: Value, target: Layout, reader: Node, role: str = "an operand") -> Value:
        for axes, layout in path(value.layout, target):
            key = value, layout, reader.region
            if key not in self.converted:
                self.converted[key] = attrs.evolve(value, layout=layout)
                self.nodes.append(self.step(value, self.converted[key], axes, reader, role))
            value = self.converted[key]
        return value

    def step(self, value: Value, result: Value, axes: tuple[str, ...], reader: Node, role: str) -> Reshard:
        ends: dict[str, Any] = {"inputs": (value,), "outputs": (result,)}
        if isinstance(reader, Reshard) and set(axes) <= set(reader.transfer.axes):
            transfer = attrs.evolve(reader.transfer, axes=axes, source=value.layout, target=result.layout)
            return attrs.evolve(reader, transfer=transfer, **ends)
        transfer = Transfer(axes, value.layout, result.layout, value.shape, value.dtype, self.reduce_dtype)
        subject = f"{role} of {reader.name}" if isinstance(reader, Op) else "a reshard"
        reason = f"{subject}: {value.layout.type_on(axes)} to {result.layout.type_on(axes)}"
        return Reshard(source=reader.source, region=reader.region, transfer=transfer, reason=reason, **ends)

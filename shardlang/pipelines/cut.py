"""Cuts one microbatch's graph into a graph for each stage, and the parts that run outside the schedule.

A stage's graph has no `At` placements: on the stage's own ranks such a value acts as `I`, so it is retyped as `I`.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import attrs

from shardlang.errors import ShardTypeError, Source, refuse
from shardlang.graph.flow import gradient_sources
from shardlang.graph.nodes import Effect, Graph, Node, Op, Ref, Reshard, Value
from shardlang.graph.transfers import Transfer
from shardlang.language.chunks import ceil_div
from shardlang.language.layout import Layout
from shardlang.passes.eliminate_dead_code import eliminate_dead_code
from shardlang.passes.fuse_reshards import fuse_reshards
from shardlang.passes.merge_repeated_reshards import merge_repeated_reshards
from shardlang.passes.pipeline import optimise
from shardlang.passes.rewriting import reading
from shardlang.passes.weights.cast_before_gathers import cast_before_gathers
from shardlang.passes.weights.fill_buckets import fill_buckets
from shardlang.passes.weights.reduce_at_weights import reduce_at_weights
from shardlang.pipelines.join import Joined
from shardlang.planning.alias_analysis import CASTS, aten, is_opaque
from shardlang.planning.stages import stage_axes
from shardlang.planning.weights import derived_from

_PLAIN_LOOP = "Or call backward() on each microbatch yourself, which runs the stages in turn."


@attrs.frozen(eq=False)
class Part:
    """An optimised subgraph. `takes` and `gives` are its inputs and outputs, as values of the microbatch's graph."""

    graph: Graph
    checked: Graph
    """The graph before it was optimised."""
    takes: tuple[Value, ...]
    gives: tuple[Value, ...]


@attrs.frozen(eq=False)
class Message:
    """A value that one stage sends to a later one, which need not be its neighbour."""

    value: Value
    source: int
    target: int
    line: Source
    returns: bool
    """Whether its gradient comes back."""


@attrs.frozen(eq=False)
class Cut:
    """A microbatch's graph, partitioned into stages and the two parts that run outside the schedule."""

    graph: Graph
    """The whole microbatch."""
    axis: str
    inputs: tuple[Value, ...]
    places: tuple[int, ...]
    """The index of each input among the microbatch's tensors."""
    weights: Part
    """Gathers the weights, and sends those that are tied. It runs once in a step, and so does its backward."""
    data: Part
    """The other work that involves all stages, such as a shared random op. It runs before the schedule."""
    stages: tuple[Part, ...]
    messages: tuple[Message, ...]
    results: tuple[tuple[Value, int | None], ...]
    """The loss, and then the other results, each with its stage, or with None if `data` computes it."""
    updates: tuple[tuple[Value, Value, int | None], ...]
    """Each buffer that is written, its new contents, and the stage that computes them."""
    differentiated: frozenset[Value]
    """The inputs and outputs of the parts that get a gradient."""


def cut(joined: Joined, weights: Collection[int]) -> Cut:
    """Partitions a microbatch's graph. `weights` has the indices of the tensors that all microbatches share."""
    graph = joined.graph
    axes = graph.mesh.real(list(stage_axes(graph)))
    if len(axes) != 1:
        what = f"A pipeline runs along one axis, but this step has stages along {' and '.join(map(repr, axes))}."
        raise refuse(what, _PLAIN_LOOP.removeprefix("Or ").capitalize())
    shared = {v for v, place in zip(graph.inputs, joined.places) if place in weights and "V" not in v.layout.kinds}
    shared = {value for value in shared.difference(joined.updated) if value.dtype.is_floating_point}
    graph = reduce_at_weights(graph, derived_from(graph, shared, 0))
    return _Cutter(graph, axes[0], shared).cut(joined)


class _Cutter:
    def __init__(self, graph: Graph, axis: str, weights: set[Value]) -> None:
        self.graph, self.axis, self.once = graph, axis, set(weights)
        self.weight_nodes: list[Node] = []
        self.shared_nodes: list[Node] = []
        """The nodes that read no `At` value. A stage recomputes those that it needs, where `can_repeat` allows."""
        self.data = {value for value in graph.inputs if value not in weights}
        """The values of `shared_nodes` that no stage can compute for itself."""
        self.own: dict[int, list[Node]] = collections.defaultdict(list)
        self.stage = {value: value.layout.stages[axis] for value in graph.inputs if axis in value.layout.stages}
        self.same: dict[Value, Value] = {}
        """Maps the result of a reshard along the pipeline's axis to the value that was originally computed."""
        self.taken: dict[tuple[Value, int], Value] = {}
        self.lines: dict[tuple[Value, int], Source] = {}
        for node in graph.nodes:
            self.assign(node)

    def assign(self, node: Node) -> None:
        result, given = node.outputs[0], node
        node = reading(node, self.same)
        at, kind = result.layout.stages.get(self.axis), result.layout.kind(self.axis)[0]
        moves = isinstance(node, Reshard) and self.axis in node.transfer.axes
        before = given.inputs[0].layout.kind(self.axis)[0] if moves else ""
        if self.once.issuperset(node.inputs) and _keeps_weight(node):
            self.once.add(result)
            self.weight_nodes.append(attrs.evolve(node, region=0, keep=False))
        elif self.stage.keys().isdisjoint(node.inputs) and (before == "R" or "A" not in (before, kind)):
            self.shared_nodes.append(node)
            self.data.update(() if self.can_repeat(node) else node.outputs)
        elif kind not in "IA":
            what = (
                f"This makes a value of a stage {result.layout.type_on([self.axis])}, which needs all stages at once."
            )
            raise refuse(what, f"Leave it at its stage. {_PLAIN_LOOP}", node.source)
        elif moves:
            self.same[result] = node.inputs[0]
            self.lines.setdefault((node.inputs[0], at or 0), given.source)
            return
        else:
            at = max(self.stage.get(value, 0) for value in node.inputs) if at is None else at
            inputs = tuple(self.take(value, at, node.source) for value in node.inputs)
            self.own[at].append(attrs.evolve(node, inputs=inputs))
        self.stage.update(dict.fromkeys(node.outputs if at is not None else (), at or 0))

    def can_repeat(self, node: Node) -> bool:
        if isinstance(node, Op) and (node.random or is_opaque(node)):
            return False
        whole = all(value.layout.kind(self.axis) == "I" for value in (*node.inputs, *node.outputs))
        return whole and not any(value.requires_grad for value in (*node.inputs, *node.outputs))

    def take(self, value: Value, stage: int, line: Source) -> Value:
        """Returns the value for `stage` to read.

        A value that all stages hold is first resharded to `At(stage)` if it has a gradient, so that backward returns
        that gradient to all of them.
        """
        if value in self.stage:
            line = self.lines.setdefault((value, stage), line)
            if self.stage[value] > stage:
                raise _goes_back(self.stage[value], stage, self.graph.mesh.size(self.axis), line)
            return value
        if not value.requires_grad and value.layout.kind(self.axis) == "I":
            return value
        if (value, stage) not in self.taken:
            layout = value.layout.with_stages({self.axis: stage})
            kept = self.taken[value, stage] = attrs.evolve(value, layout=layout)
            transfer = Transfer((self.axis,), value.layout, layout, value.shape, value.dtype)
            reason = f"an input of stage {stage}: {value.layout.change_to(layout)}"
            step = Reshard(inputs=(value,), outputs=(kept,), source=line, transfer=transfer, reason=reason)
            (self.weight_nodes if value in self.once else self.shared_nodes).append(step)
            (self.once if value in self.once else self.data).add(kept)
            self.stage[kept] = stage
        return self.taken[value, stage]

    def cut(self, joined: Joined) -> Cut:
        graph, ways = self.graph, self.graph.mesh.size(self.axis)
        count = ceil_div(max(self.stage.values()) + 1, ways) * ways
        outputs = [self.same.get(value, value) for value in graph.outputs]
        line = graph.nodes[-1].source if graph.nodes else Source("", 0)
        outputs[0] = self.take(outputs[0], self.stage.get(outputs[0], count - 1), line)
        needed = {value: None for value in outputs}
        differentiated = {outputs[0]} if outputs[0].requires_grad else set()
        stages: list[Part] = []
        messages: list[Message] = []
        for stage in reversed(range(count)):
            part, reached = self.stage_part(stage, [v for v in needed if self.stage.get(v) == stage], differentiated)
            for value in part.takes:
                if (source := self.stage.get(value, stage)) != stage:
                    messages.append(Message(value, source, stage, self.lines[value, stage], value in reached))
            needed |= dict.fromkeys(part.takes)
            differentiated |= reached
            stages.insert(0, part)
        outside = [v for v in needed if v not in self.once and (v in self.data or v not in self.stage)]
        data = self.data_part(outside)
        differentiated |= _reached(data.checked, differentiated.intersection(data.gives))
        weights = self.weights_part([v for v in needed | dict.fromkeys(data.takes) if v in self.once], differentiated)
        first_update = len(outputs) - len(joined.updated)
        updates = tuple((old, new, self.stage.get(new)) for old, new in zip(joined.updated, outputs[first_update:]))
        for old, _, at in updates:
            if at != self.stage.get(old) or any(message.value is old and at is None for message in messages):
                what = f"Stage {at} updates a buffer that is {old.layout.type_on([self.axis])}."
                raise refuse(what, f"Give the buffer the type of the stage that updates it. {_PLAIN_LOOP}")
        results = tuple((value, self.stage.get(value)) for value in outputs[:first_update])
        parts = weights, data, tuple(stages), tuple(reversed(messages))
        return Cut(graph, self.axis, graph.inputs, joined.places, *parts, results, updates, frozenset(differentiated))

    def stage_part(self, stage: int, gives: Sequence[Value], differentiated: set[Value]) -> tuple[Part, set[Value]]:
        """The stage's graph, and those of its inputs that get a gradient."""
        repeated = [node for node in self.shared_nodes if self.data.isdisjoint(node.outputs)]
        graph = self.subgraph(
            [*(attrs.evolve(node, region=0, keep=False) for node in repeated), *self.own[stage]], gives
        )
        erase = functools.cache(lambda value: attrs.evolve(value, layout=self.erased(value.layout)))
        nodes = [self.without_stage(node, erase) for node in graph.nodes]
        ends: Any = {side: tuple(map(erase, getattr(graph, side))) for side in ("inputs", "outputs")}
        checked = attrs.evolve(graph, nodes=tuple(nodes), weight_groups=(), **ends)
        part = Part(optimise(checked), checked, graph.inputs, graph.outputs)
        return part, _reached(graph, differentiated)

    def erased(self, layout: Layout) -> Layout:
        return layout.with_kind([self.axis], "I")

    def without_stage(self, node: Node, erase: Any) -> Node:
        changes: dict[str, Any] = {side: tuple(map(erase, getattr(node, side))) for side in ("inputs", "outputs")}
        if isinstance(node, Reshard):
            ends = {"source": self.erased(node.transfer.source), "target": self.erased(node.transfer.target)}
            changes["transfer"] = attrs.evolve(node.transfer, **ends)  # type: ignore[arg-type]
        if isinstance(node, Op) and isinstance(node.target, Effect):
            changes["target"] = node.target.on_one_stage(self.axis)
        return attrs.evolve(node, **changes)

    def subgraph(self, nodes: Iterable[Node], outputs: Sequence[Value]) -> Graph:
        """The graph of those `nodes` that `outputs` need. Any value that they read but do not compute is an input."""
        graph = eliminate_dead_code(attrs.evolve(self.graph, nodes=tuple(nodes), outputs=tuple(outputs)))
        made = {value for node in graph.nodes for value in node.outputs}
        read = [*(value for node in graph.nodes for value in node.inputs), *outputs]
        inputs = dict.fromkeys(value for value in read if value not in made)
        groups = (tuple(value for value in group if value in inputs) for group in graph.weight_groups)
        return attrs.evolve(graph, inputs=tuple(inputs), weight_groups=tuple(filter(None, groups)))

    def data_part(self, gives: Sequence[Value]) -> Part:
        graph = self.subgraph(self.shared_nodes, gives)
        eager = attrs.evolve(graph, tuning=attrs.evolve(graph.tuning, compile=False), weight_groups=())
        return Part(optimise(eager), graph, graph.inputs, graph.outputs)

    def weights_part(self, gives: Sequence[Value], differentiated: set[Value]) -> Part:
        """Builds the part that gathers weights. A temporary op reads them all, so that the passes may bucket them."""
        checked = graph = self.subgraph(self.weight_nodes, gives)
        if graph.nodes:
            reaches = tuple(index for index, value in enumerate(gives) if value in differentiated)
            loss = attrs.evolve(gives[0], requires_grad=bool(reaches))
            call: Any = {"name": "cat", "target": aten.cat.default, "args": ([*map(Ref, range(len(gives)))],)}
            reader = Op(inputs=tuple(gives), outputs=(loss,), source=graph.nodes[-1].source, reaches=(reaches,), **call)
            graph = attrs.evolve(graph, nodes=(*graph.nodes, reader), outputs=(loss,))
            for run in (merge_repeated_reshards, fuse_reshards, cast_before_gathers, fill_buckets):
                graph = run(graph)
            graph = attrs.evolve(graph, nodes=graph.nodes[:-1], outputs=graph.nodes[-1].inputs)
        graph = attrs.evolve(graph, tuning=attrs.evolve(graph.tuning, compile=False))
        return Part(graph, checked, checked.inputs, checked.outputs)


def _keeps_weight(node: Node) -> bool:
    """Whether the node only moves or casts its one input."""
    if isinstance(node, Reshard):
        return "V" not in node.transfer.target.kinds
    return isinstance(node, Op) and len(node.inputs) == 1 and node.target in CASTS


def _reached(graph: Graph, differentiated: Collection[Value]) -> set[Value]:
    """The inputs that get a gradient from those outputs that are `differentiated`."""
    sources = gradient_sources(attrs.evolve(graph, outputs=tuple(v for v in graph.outputs if v in differentiated)))
    return {value for value in graph.inputs if sources[value]}


def _goes_back(source: int, target: int, ways: int, line: Source) -> ShardTypeError:
    what = f"This takes a value from stage {source} back to stage {target}, and a pipeline only sends forward."
    later = f"At({target % ways}, stage={target + ways * ceil_div(source - target, ways)})"
    return refuse(what, f"Give it a later stage, such as {later} on the same rank. {_PLAIN_LOOP}", line)

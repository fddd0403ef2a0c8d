"""Cuts a trace into stages. Each read has one, which runs the nodes that the read needs and no earlier stage has run.

A stage hands on the values that the function may still use, so later stages and the rest of the graph repeat nothing.
Weights are the exception: one that a stage has gathered is freed, and gathered again if it is used again.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from shardlang.graph.eager_ops import EagerOp
from shardlang.graph.nodes import Graph, Node, Op, Reshard, Value
from shardlang.language.sizes import Values, sizes_in
from shardlang.passes.eliminate_dead_code import eliminate_dead_code
from shardlang.passes.pipeline import optimise
from shardlang.passes.rewriting import op_on, reading
from shardlang.planning.alias_analysis import CONTRACTIONS, aten
from shardlang.planning.ordering import relabels, stored_values
from shardlang.tracing.builder import Trace
from shardlang.tracing.data_dependent.reads import Read

Place = tuple[Any, ...]
"""Names a value that a stage hands on, alike in every trace of one call, whether its sizes are symbolic or not.

It has the stage's number, the value's line, op, dtype and layout, and its place among the stage's values like it.
"""


@attrs.frozen(eq=False, slots=False)
class Stage:
    """The part of one rank's graph that runs for one read."""

    read: Read
    number: int
    checked: Graph
    """Its inputs are the arguments, `closed_over` and then `taken`. Its outputs are the answer, and then `kept`."""
    closed_over: tuple[Any, ...]
    owners: tuple[str, ...]
    taken: dict[Place, str]
    """The values that it takes from earlier stages, and what messages call each."""
    kept: tuple[Place, ...]
    alive: frozenset[Place]
    """The values of all stages so far that may be needed later."""
    hints: Values
    """The values that the trace's symbols so far had in the traced call."""
    expected: list[Any] = attrs.Factory(list)
    """The answer for which the rest of the trace is right, with None for each number that is a symbol."""

    def repeats(self, ran: Stage) -> bool:
        """Whether a call that has run `ran` has all that this stage would give."""
        return self.read.site == ran.read.site and self.alive <= ran.alive

    @functools.cached_property
    def graph(self) -> Graph:
        return optimise(self.checked)

    @functools.cached_property
    def places_taken(self) -> list[Place]:
        return list(self.taken)

    @functools.cached_property
    def is_symbolic(self) -> bool:
        return bool(self.hints and sizes_in([self.graph.nodes, self.graph.constants]))

    @functools.cached_property
    def varying(self) -> tuple[str, ...]:
        """If ranks may get different answers, and so take different branches, the axes along which they may differ."""
        mesh, read = self.checked.mesh, self.read
        own = [axis for axis in read.value.layout.axes("V") if axis not in read.private]
        if not mesh.real(own):
            return ()
        # Ranks whose first reads are of different pieces must still meet in one group.
        given = self.checked.inputs[: len(self.checked.inputs) - len(self.taken)]
        return mesh.real([*own, *(axis for value in given for axis in value.layout.axes("V"))])

    @functools.cached_property
    def joint_steps(self) -> dict[str, list[Node]]:
        """For each axis that has any, the steps that its ranks take together: reshards, and shared random draws."""
        steps: dict[str, list[Node]] = {}
        for node in self.checked.nodes:
            result, axes = node.outputs[0], tuple[str, ...]()
            if isinstance(node, Op) and node.random:
                axes = self.checked.mesh.real(result.layout.axes("IRPSA"))
            elif isinstance(node, Reshard) and (node.transfer.communicates or result.requires_grad):
                axes = () if relabels(node) else node.transfer.group
            for axis in dict.fromkeys(axes + (node.axes if isinstance(node, EagerOp) else ())):
                steps.setdefault(axis, []).append(node)
        return steps


class Cutter:
    """Makes the stages of one trace. `check` finishes a graph as the trace's own last one is finished."""

    def __init__(self, trace: Trace, check: Callable[[Graph], Graph]) -> None:
        self.trace, self._check = trace, check
        self.stages: list[Stage] = []
        self._read: list[Value] = []
        self._producers: dict[Value, int] = {}
        self._indexed = 0
        self._pending: dict[int, None] = {}
        """The indices of the nodes that no stage has run."""
        self._places: dict[Value, Place] = {}
        self._copies: dict[Value, Value] = {}
        """For a value whose node has run twice, the result of the latest run."""

    def cut(self, read: Read, ran: Stage | None) -> Stage:
        """The stage for `read`. If this call has run it already, as `ran`, it hands on the same values."""
        trace, number = self.trace, len(self.stages)
        made, graph, taken = self._slice([read.value], draws_only=True)
        if graph.outputs[0].requires_grad:
            detach = attrs.evolve(op_on(graph.outputs[0], read.source, aten.detach.default), reaches=((),))
            detach = attrs.evolve(detach, outputs=(attrs.evolve(graph.outputs[0], requires_grad=False),))
            graph = attrs.evolve(graph, nodes=(*graph.nodes, detach), outputs=detach.outputs)
        places = self._places | self._new_places(made)
        if ran is None:
            weights = self._weights(graph) - {self._latest(read.value)}
            needed = (value for value in self._still_needed(places) if self._latest(value) not in weights)
            alive = frozenset(places[value] for value in needed)
        else:
            alive = ran.alive.intersection(places.values())
        self._places = {value: place for value, place in places.items() if place in alive}
        kept = [value for value in made if value in self._places]
        heavy = any(isinstance(n, Op) and (n.target in CONTRACTIONS or "conv" in n.name) for n in graph.nodes)
        graph = self._check(attrs.evolve(graph, outputs=(*graph.outputs, *map(self._latest, kept))))
        graph = attrs.evolve(
            graph,
            inputs=(*graph.inputs, *map(self._latest, taken)),
            # A few small ops are not worth the seconds that compiling them takes.
            tuning=attrs.evolve(graph.tuning, compile=graph.tuning.compile and heavy),
        )
        closed_over = tuple(tensor for tensor, _ in trace.closed_over.values())
        owners = tuple(tracer.memory.owner for _, tracer in trace.closed_over.values())
        labels = self._labels(taken, places)
        self._read.append(read.value)
        handed_on = tuple(places[value] for value in kept)
        self.stages.append(Stage(read, number, graph, closed_over, owners, labels, handed_on, alive, trace.sizes.hints))
        return self.stages[-1]

    def rest(self, outputs: Sequence[Value]) -> tuple[Graph, dict[Place, str]]:
        """The graph that runs after the last read, and the values that it takes from the stages as its last inputs."""
        _, graph, taken = self._slice(outputs, draws_only=False)
        graph = self._check(graph)
        inputs = (*graph.inputs, *map(self._latest, taken))
        return attrs.evolve(graph, inputs=inputs), self._labels(taken, self._places)

    def whole(self, outputs: Sequence[Value]) -> Graph:
        """The trace as one graph, with the nodes that only reads need."""
        graph = eliminate_dead_code(self.trace.graph([*outputs, *self._read]))
        return attrs.evolve(graph, outputs=tuple(outputs))

    def _new_places(self, values: Sequence[Value]) -> dict[Value, Place]:
        alike = collections.defaultdict[Place, list[Value]](list)
        for value in values:
            node = self.trace.nodes[self._producers[value]]
            alike[len(self.stages), node.source, getattr(node, "name", ""), value.dtype, value.layout].append(value)
        return {value: (*key, index, len(group)) for key, group in alike.items() for index, value in enumerate(group)}

    def _latest(self, value: Value) -> Value:
        return self._copies.get(value, value)

    def _with_effects(self) -> list[Node]:
        """The pending nodes that run even if nothing uses their results, and those that they need."""
        nodes = tuple(self.trace.nodes[index] for index in self._pending)
        return list(eliminate_dead_code(Graph(self.trace.mesh, (), nodes, ())).nodes)

    def _slice(self, outputs: Sequence[Value], draws_only: bool) -> tuple[list[Value], Graph, list[Value]]:
        """Takes the nodes that `outputs` need off the pending list.

        Returns the values that they make, their graph, and the values that they take from earlier stages.
        """
        nodes = self.trace.nodes
        for index in range(self._indexed, len(nodes)):
            self._producers.update(dict.fromkeys(nodes[index].outputs, index))
            self._pending[index] = None
        self._indexed = len(nodes)
        # Under rng="whole" all draws share one stream, so they keep their order.
        forced = [n for n in self._with_effects() if not draws_only or (isinstance(n, Op) and n.random == "whole")]
        chosen, taken = set[int](), set[Value]()
        todo = [*outputs, *(node.outputs[0] for node in forced)]
        while todo:
            if (value := todo.pop()) in self._places:
                taken.add(value)
            elif (index := self._producers.get(value, -1)) >= 0 and index not in chosen:
                chosen.add(index)
                todo += nodes[index].inputs
        made, sliced = list[Value](), list[Node]()
        for index in sorted(chosen):
            node = reading(nodes[index], self._copies)
            made += [value for value in node.outputs if value not in self._places]
            if self._pending.pop(index, True):
                node = self._again(node)
            # A checkpoint with a read inside it becomes one checkpoint on each side.
            region = node.region and node.region + (len(self.stages) << 32)
            sliced.append(node if region == node.region else attrs.evolve(node, region=region))
        graph = Graph(self.trace.mesh, tuple(self.trace.inputs), tuple(sliced), tuple(map(self._latest, outputs)))
        return made, graph, [value for value in self._places if value in taken]

    def _again(self, node: Node) -> Node:
        """A second run of a node whose result was freed."""
        if isinstance(node, Op) and node.random:
            raise RuntimeError(f"shardlang freed the numbers that {node.name} drew at {node.source}, and needs them")
        copies = {value: attrs.evolve(value) for value in node.outputs}
        self._copies.update({value: copy for value, copy in copies.items() if value not in self._places})
        return attrs.evolve(node, outputs=tuple(copies.values()))

    def _weights(self, graph: Graph) -> set[Value]:
        """The values in `graph` that are weights, or were made from one by reshards, views and casts."""
        weights = (value for group in self._check(graph).weight_groups for value in group)
        inputs = tuple(value for value in weights if value.dtype.is_floating_point and "P" not in value.layout.kinds)
        return stored_values(attrs.evolve(graph, inputs=inputs))

    def _still_needed(self, places: dict[Value, Place]) -> set[Value]:
        """Those of `places` that a tracer holds, or that the pending nodes behind a tracer read."""
        trace = self.trace
        assert trace.reads and trace.reads.tracers is not None
        tracers = [tracer for reference in trace.reads.tracers if (tracer := reference()) is not None]
        trace.reads.tracers[:] = [reference for reference in trace.reads.tracers if reference() is not None]
        todo = [version for tracer in tracers for value in tracer.held() for version in trace.versions(value)]
        todo += [node.outputs[0] for node in self._with_effects()]
        seen, pieces = set[Value](), trace.selections.pieces if trace.selections else {}
        while todo:
            if (value := todo.pop()) not in seen:
                seen.add(value)
                todo += pieces.get(value, ())[1:]
                if (index := self._producers.get(value)) in self._pending:
                    todo += trace.nodes[index].inputs  # type: ignore[index]
        return seen.intersection(places)

    def _labels(self, values: Iterable[Value], places: dict[Value, Place]) -> dict[Place, str]:
        labels, counts = dict[Place, str](), dict[str, int]()
        for value in values:
            label = f"a {value.dtype} tensor computed at {self.trace.origins[value]}"
            counts[label] = counts.get(label, 0) + 1
            labels[places[value]] = label if counts[label] == 1 else f"{label} (number {counts[label]})"
        return labels


def joined(stages: Sequence[Stage], rest: Graph) -> Graph:
    """The stages of one trace and its last graph, each optimised, as one graph for a plan."""
    if not stages:
        return rest
    graphs = [*(stage.graph for stage in stages), rest]
    made = {value for graph in graphs for node in (*graph.constants, *graph.nodes) for value in node.outputs}
    # A pass may have given a stage new outputs, which later graphs know as they were traced.
    renamed, nodes = dict[Value, Value](), list[Node]()
    for stage in stages:
        nodes += [reading(node, renamed) for node in stage.graph.nodes]
        renamed |= {old: new for old, new in zip(stage.checked.outputs, stage.graph.outputs) if old is not new}
    return attrs.evolve(
        rest,
        inputs=tuple(value for value in rest.inputs if value not in made and value not in renamed),
        nodes=(*nodes, *(reading(node, renamed) for node in rest.nodes)),
        outputs=tuple(renamed.get(value, value) for value in rest.outputs),
        constants=tuple(node for graph in graphs for node in graph.constants),
    )

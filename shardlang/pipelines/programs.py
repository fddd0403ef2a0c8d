"""Generates and caches the programs that run the parts of a microbatch."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Sequence
from typing import Any

import attrs

from shardlang.cache.entry import CacheEntry
from shardlang.communication.backend import Backend
from shardlang.communication.holders import holders
from shardlang.graph.nodes import Graph, Value
from shardlang.language.layout import Layout, Shape
from shardlang.language.sizes import Template, Values
from shardlang.pipelines.cut import Cut, Part, cut
from shardlang.pipelines.join import Wire, join
from shardlang.pipelines.weight_gradients import Postponed, postpone_weight_gradients
from shardlang.runtime.program import Program


@attrs.frozen
class Sharing:
    """Which of a microbatch's tensors it shares with the others of its step, as indices among its tensors."""

    first: int
    """The number of leading tensors that all microbatches read."""
    more: frozenset[int]
    """Any other tensors that several microbatches read."""
    hooked: frozenset[int]
    """The tensors with a gradient hook, which must get each microbatch's gradient separately."""
    written: frozenset[int]
    """The tensors that any microbatch updates."""

    @property
    def weights(self) -> frozenset[int]:
        return self.more.union(range(self.first)) - self.hooked


class Pipeline:
    """Each local rank's `Cut` of a microbatch, and the programs of its parts."""

    def __init__(
        self,
        backend: Backend,
        calls: Sequence[tuple[CacheEntry, Sequence[Wire]]],
        labels: Sequence[str],
        results: Sequence[tuple[tuple[int, int], Layout]],
        sharing: Sharing,
        postpones: bool,
    ) -> None:
        @functools.cache
        def cut_of(*traced: Any) -> Cut:
            return cut(join(traced, results, sharing.written), sharing.weights)

        self.backend, self.name, self._labels, self._postpones = backend, calls[0][0].name, labels, postpones
        self.cuts = [
            cut_of(*((entry.traces[rank], entry.picked(rank, wires)) for entry, wires in calls))
            for rank in range(len(backend.ranks))
        ]
        self.axis, self.count = self.cuts[0].axis, len(self.cuts[0].stages)
        whole = Layout.whole(backend.shape, 0)
        self._holders = [holders(backend, whole.with_stages({self.axis: k})) for k in range(self.count)]
        self.places = [places for _, places in self._holders]
        """For each stage, which of the local ranks run it."""
        self.postponed = [Postponed() for _ in range(self.count)]
        self.values: Sequence[Values] = [()] * len(self.cuts)
        self._programs: dict[int | str, Program] = {}
        self._shapes = [Template([message.value.shape for message in own.messages]) for own in self.cuts]
        self.sends = {
            (stage, kind): [messages_of(own, stage, kind) for own in self.cuts]
            for stage in range(self.count)
            for kind in "FBIW"
        }
        """By stage and kind of action, each local rank's `messages_of`."""
        self.inputs = [
            {
                name: [(v, place) for v, place in zip(own.inputs, own.places) if (v in taken) == (name == "weights")]
                for name in ("weights", "data")
            }
            for own in self.cuts
            for taken in [set(own.weights.takes)]
        ]
        """For each local rank, the inputs of the "weights" part and the remaining "data" inputs, with their indices."""
        self.dropped = tuple(dict.fromkeys(axis for entry, _ in calls for axis in entry.dropped))

    def generate(self) -> None:
        self.weights_form  # noqa: B018
        parts: list[int | str] = ["weights", "data", *(k for k in range(self.count) if self.places[k])]
        for part in parts:
            self.program(part)

    def at(self, values: Sequence[Values]) -> Pipeline:
        """The pipeline for one set of sizes. `values` has those of each local rank's symbols."""
        sized = copy.copy(self)
        vars(sized).pop("shapes", None)
        sized.values = values
        sized._programs = {
            part: program.at([values[place] for place in self._places(part)])
            for part, program in self._programs.items()
        }
        return sized

    @functools.cached_property
    def shapes(self) -> list[list[Shape]]:
        """For each local rank, the shape of each message."""
        return [template.at(own) for template, own in zip(self._shapes, self.values)]

    @functools.cached_property
    def weights_form(self) -> tuple[str, list[int]]:
        """A fingerprint of the part that gathers the weights, and the indices of the tensors that it takes."""
        own = self.cuts[0]
        graph, names = own.weights.checked, {value: index for index, value in enumerate(own.weights.takes)}
        lines = []
        for node in graph.nodes:
            names[node.outputs[0]] = len(names)
            lines.append((names[node.inputs[0]], _form(node.outputs[0]), repr(getattr(node, "transfer", None))))
        outputs = [(names[value], _form(value), value in own.differentiated) for value in graph.outputs]
        places = dict(zip(own.inputs, own.places))
        return sys.intern(repr((lines, outputs))), [places[value] for value in own.weights.takes]

    def _places(self, part: int | str) -> Sequence[int]:
        return self.places[part] if isinstance(part, int) else range(len(self.cuts))

    def program(self, part: int | str) -> Program:
        """The program of a stage, given its number, or of the part "weights" or "data"."""
        if part not in self._programs:
            cuts = [self.cuts[place] for place in self._places(part)]
            parts = {own: own.stages[part] if isinstance(part, int) else getattr(own, part) for own in cuts}
            graphs = {own: self._graph(own, part) if isinstance(part, int) else parts[own].graph for own in parts}
            backend = self._holders[part][0] if isinstance(part, int) else self.backend
            name = f"{self.name}_stage{part}" if isinstance(part, int) else f"{self.name}_{part}"
            labels = self._labels_of(cuts[0], parts[cuts[0]])
            self._programs[part] = Program(backend, [graphs[own] for own in cuts], name, labels, builtin=False)
        return self._programs[part]

    def _graph(self, own: Cut, stage: int) -> Graph:
        part, weights = own.stages[stage], set(own.weights.gives)
        places = {i for i, value in enumerate(part.takes) if value in weights}
        places -= {part.takes.index(m.value) for m in own.messages if m.target == stage}
        return postpone_weight_gradients(part.graph, places, self.postponed[stage]) if self._postpones else part.graph

    def _labels_of(self, own: Cut, part: Part) -> list[str]:
        names = {value: self._labels[place] for value, place in zip(own.inputs, own.places)}
        for node in own.weights.checked.nodes:
            names[node.outputs[0]] = names[node.inputs[0]]
        labels, counts = [], dict[str, int]()
        for value in part.takes:
            label = names.get(value, "a value from before this stage")
            counts[label] = counts.get(label, 0) + 1
            labels.append(label if counts[label] == 1 else f"{label} (number {counts[label]})")
        return labels


def messages_of(own: Cut, stage: int, kind: str) -> list[tuple[int, int]]:
    """The index and the target stage of each message that a stage sends after an action of this `kind`."""
    if kind == "F":
        return [(number, m.target) for number, m in enumerate(own.messages) if m.source == stage]
    return [
        (number, m.source) for number, m in enumerate(own.messages) if m.target == stage and m.returns and kind != "W"
    ]


def _form(value: Value) -> str:
    return f"{value.dtype} {value.device} {value.layout} {value.requires_grad}"

"""The calls that one microbatch has put off, and the programs into which they are cut."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.cache.entry import CacheEntry
from shardlang.cache.reads.call import Resumed
from shardlang.cache.sized_entry import SizedEntry
from shardlang.cache.trace_call import shards_of
from shardlang.communication.backend import Backend
from shardlang.communication.holders import holders
from shardlang.errors import refuse
from shardlang.graph.nodes import Graph, Value
from shardlang.language import limits
from shardlang.language.layout import Layout, Shape, at_stage
from shardlang.language.sizes import Template, Values, is_symbolic
from shardlang.pipelines.cut import Cut, Part, cut
from shardlang.pipelines.join import Wire, join
from shardlang.pipelines.weight_gradients import Postponed, postpone_weight_gradients
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.program import Program
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec


@attrs.frozen
class Result:
    """One result of a call that has been put off."""

    wire: tuple[int, int]
    spec: Spec


class Microbatch:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.calls: list[tuple[CacheEntry, tuple[Wire, ...]]] = []
        """Each has a wire for every argument and closed-over tensor, and then for what its reads of values hand on."""
        self.tensors: list[Any] = []
        self.columns: list[Sequence[Any]] = []
        """Each local rank's shard of each of `tensors`."""
        self.labels: list[str] = []
        self.closed_over: set[int] = set()
        self.results: list[Result] = []
        """The loss, and then the other results that the caller has kept."""
        self._places: dict[int, int] = {}
        self._versions: list[int] = []

    def add(self, entry: CacheEntry | Resumed, operands: Sequence[Any]) -> int:
        """Returns the call's number. An operand is a tensor, or the wire of an earlier result."""
        call, entry = (entry.call, entry.entry) if isinstance(entry, Resumed) else (None, entry)
        labels, wires = entry.labels, list[Wire]()
        for index, x in enumerate(entry.on_their_devices(operands)):
            if type(x) is not tuple and type(x) is not Sharded and not x.requires_grad and index not in entry.updated:
                # A loader may fill the same memory with the next microbatch, before this one has run.
                x = x.clone()
            wires.append(x if type(x) is tuple else self._place(x, labels[index]))
        for index, x in enumerate(entry.closed_over, len(operands)):
            wires.append(place := self._place(x, labels[index] if index < len(labels) else "a tensor"))
            self.closed_over.add(place)
        if call:
            taken = [call.hand_over(rank, places) for rank, places in enumerate(entry.taken)]
            for index in range(max(map(len, taken))):
                column = [own[index] if index < len(own) else None for own in taken]
                wires.append(self._append(None, column, "a value from before a read"))
        self.calls.append((entry, tuple(wires)))
        return len(self.calls) - 1

    def _place(self, tensor: Any, label: str) -> int:
        if (place := self._places.get(id(tensor))) is None:
            place = self._places[id(tensor)] = self._append(tensor, shards_of(tensor, self.mesh), label)
        return place

    def _append(self, tensor: Any, column: Sequence[Any], label: str) -> int:
        self.tensors.append(tensor)
        self.columns.append(column)
        self.labels.append(label)
        self._versions.append(0 if tensor is None else _version(column[0]))
        return len(self.tensors) - 1

    def check_unchanged(self) -> None:
        for tensor, column, version, label in zip(self.tensors, self.columns, self._versions, self.labels):
            if tensor is not None and _version(column[0]) != version:
                what = (
                    f"{label[0].upper()}{label[1:]} is written after a call that reads it, and before that call runs."
                )
                raise refuse(what, "A pipeline runs all microbatches at the end of the step. Pass each call a clone().")

    def pipeline(self, shared: set[int], postpones: bool) -> Pipeline:
        """`shared` has the `id` of each tensor that several microbatches read."""
        weights = frozenset(self.closed_over.union(p for p, x in enumerate(self.tensors) if id(x) in shared))
        form = tuple((result.wire, result.spec.layout) for result in self.results), weights, postpones
        calls, cache = tuple(self.calls), self.calls[0][0].pipelines
        if (key := (calls, form)) not in cache:
            cache[key] = self._for_any_sizes(form) or Pipeline(self.mesh.backend, calls, self.labels, *form)
            while len(cache) > limits.CACHED_TRACES:
                del cache[next(iter(cache))]
        return cache[key]

    def _for_any_sizes(self, form: Any) -> Pipeline | None:
        """That of the first call's symbolic trace, if no later call depends on its sizes."""
        (sized, wires), *later = self.calls
        if not isinstance(sized, SizedEntry) or any(isinstance(entry, SizedEntry) for entry, _ in later):
            return None
        entry = sized.symbolic
        read = [wire[1] for _, own in later for wire in own if type(wire) is tuple and wire[0] == 0]
        if any(is_symbolic(traced.rest.outputs[index].shape) for traced in set(entry.traces) for index in read):
            return None
        calls = ((entry, wires), *later)
        if (pipeline := entry.pipelines.pop((calls, form), None)) is None:
            # Passes run again, and may ask more of the sizes than this call's satisfy.
            with contextlib.ExitStack() as stack:
                for traced in set(entry.traces):
                    stack.enter_context(traced.sizes.reopened())
                pipeline = Pipeline(self.mesh.backend, calls, self.labels, *form)
                pipeline.generate()
        entry.pipelines[calls, form] = pipeline
        return None if entry.broken_size_guard(sized.values) else pipeline.at(sized.values)


def _version(shard: torch.Tensor) -> int:
    return 0 if shard.is_inference() else compat.version(shard)


class Pipeline:
    """Each local rank's `Cut` of a microbatch, and the programs of its parts."""

    def __init__(
        self,
        backend: Backend,
        calls: Sequence[tuple[CacheEntry, Sequence[Wire]]],
        labels: Sequence[str],
        results: Sequence[tuple[tuple[int, int], Layout]],
        weights: frozenset[int],
        postpones: bool,
    ) -> None:
        @functools.cache
        def cut_of(*traced: Any) -> Cut:
            return cut(join(traced, results), weights)

        self.backend, self.name, self._labels, self._postpones = backend, calls[0][0].name, labels, postpones
        self.cuts = [
            cut_of(*((entry.traces[rank], entry.picked(rank, wires)) for entry, wires in calls))
            for rank in range(len(backend.ranks))
        ]
        self.axis, self.count = self.cuts[0].axis, len(self.cuts[0].stages)
        whole = Layout.whole(backend.shape, 0)
        self._holders = [holders(backend, whole.with_kind([self.axis], at_stage(k))) for k in range(self.count)]
        self.places = [places for _, places in self._holders]
        """For each stage, which of the local ranks run it."""
        self.postponed = [Postponed() for _ in range(self.count)]
        self.values: Sequence[Values] = [()] * len(self.cuts)
        self._programs: dict[int | str, Program] = {}
        self._shapes = [Template([message.value.shape for message in own.messages]) for own in self.cuts]
        self.dropped = tuple(dict.fromkeys(axis for entry, _ in calls for axis in entry.dropped))

    def generate(self) -> None:
        self.weights_form  # noqa: B018
        for part in ("weights", "data", *(k for k in range(self.count) if self.places[k])):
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
        """What the part that gathers the weights does, and the places of the tensors that it takes."""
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
        """That of a stage, or of "weights" or "data"."""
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


def _form(value: Value) -> str:
    return f"{value.dtype} {value.device} {value.layout} {value.requires_grad}"

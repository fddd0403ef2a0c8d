"""The deferred calls of one microbatch, and the tensors that they read."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.cache.entry import CacheEntry
from shardlang.cache.reads.call import Resumed
from shardlang.cache.reads.rounds import Round
from shardlang.cache.sized_entry import SizedEntry
from shardlang.cache.trace_call import shards_of
from shardlang.errors import refuse
from shardlang.language import limits
from shardlang.language.sizes import is_symbolic
from shardlang.pipelines.join import Wire
from shardlang.pipelines.programs import Pipeline, Sharing
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.pending_gradients import is_hooked
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec


@attrs.frozen
class Result:
    """One result of a deferred call."""

    wire: tuple[int, int]
    spec: Spec
    requires_grad: bool


class Operands:
    """The distinct tensors that deferred calls read. A tensor's index in `tensors` is called its place."""

    def __init__(self, mesh: Mesh, first: Operands | None = None) -> None:
        """Starts with the tensors of `first`, if that is given."""
        self._mesh, self.start = mesh, len(first.tensors) if first else 0
        self.tensors: list[Any] = [*first.tensors] if first else []
        self.columns: list[Sequence[Any]] = [*first.columns] if first else []
        """Each local rank's shard of each of `tensors`."""
        self.labels: list[str] = [*first.labels] if first else []
        self._places: dict[int, int] = dict(first._places) if first else {}
        self._states: list[tuple[int, tuple[int, int], bool]] = []
        """For each tensor that is not from `first`: its place, its version counters, and its `requires_grad`."""

    def place(self, tensor: Any, label: str) -> int:
        if (place := self._places.get(id(tensor))) is None:
            # The first call that reads it may be under `no_grad`, and a later one not.
            with torch.enable_grad():
                place = self._places[id(tensor)] = self.append(tensor, column := shards_of(tensor, self._mesh), label)
            if not column[0].is_inference():
                self._states.append((place, self._writes(place), column[0].requires_grad))
        return place

    def _writes(self, place: int) -> tuple[int, int]:
        tensor = self.tensors[place]
        return compat.version(self.columns[place][0]), tensor.writes if type(tensor) is Sharded else 0

    def places_of(self, tensors: Collection[int]) -> frozenset[int]:
        """The places of the tensors with these `id`s."""
        return frozenset(self._places[key] for key in tensors if key in self._places)

    def hooked(self) -> list[int]:
        """The `id` of each tensor that has a gradient hook, apart from those of `first`."""
        places = (place for place, _, requires_grad in self._states if requires_grad)
        return [id(self.tensors[p]) for p in places if is_hooked(self.tensors[p], self.columns[p][0])]

    def append(self, tensor: Any, column: Sequence[Any], label: str) -> int:
        self.tensors.append(tensor)
        self.columns.append(column)
        self.labels.append(label)
        return len(self.tensors) - 1

    def check_unchanged(self) -> None:
        for place, writes, required_grad in self._states:
            if self._writes(place) != writes:
                change, advice = "written", "Pass each call a clone()."
            elif required_grad and not self.columns[place][0].requires_grad:
                change, advice = "frozen", "Give these microbatches a step of their own."
            else:
                continue
            label = self.labels[place]
            what = f"{label[0].upper()}{label[1:]} is {change} after a call that reads it, but before that call runs."
            raise refuse(what, f"A pipeline runs all microbatches at the end of the step. {advice}")


class Microbatch:
    def __init__(self, mesh: Mesh, known: dict[Any, Operands]) -> None:
        """`known` caches the tensors that the step's calls close over, so that the weights are listed only once."""
        self.mesh, self._known = mesh, known
        self.calls: list[tuple[CacheEntry, tuple[Wire, ...]]] = []
        """Each call, with a wire for every argument, closed-over tensor and intermediate result from before a read."""
        self.weights: Operands
        """The tensors that the first call closes over. `operands` begins with them."""
        self.operands: Operands
        self.closed_over: set[int] = set()
        """The places of the tensors that later calls close over."""
        self.reads: list[Round] = []
        """The parts of its calls that could not be deferred, because the calls read their values."""
        self.written: list[Any] = []
        """The buffers that its calls update."""
        self.results: list[Result] = []
        """The loss, and then the other results that the caller has kept."""

    def add(self, entry: CacheEntry | Resumed, given: Sequence[Any]) -> int:
        """Records a call, and returns its index. Each of `given` is a tensor, or the wire of an earlier result."""
        call, entry = (entry.call, entry.entry) if isinstance(entry, Resumed) else (None, entry)
        if self.calls:
            closed = self._closed_over(entry, self.operands)
            self.closed_over.update(closed)
        else:
            # The entries of one symbolic trace share this list, so they share the key.
            if (key := id(entry.closed_over)) not in self._known:
                self._closed_over(entry, self._known.setdefault(key, Operands(self.mesh)))
            self.weights, self.operands = self._known[key], Operands(self.mesh, self._known[key])
            closed = range(self.operands.start)
        wires: list[Wire] = []
        for index, x in enumerate(entry.on_their_devices(given)):
            if type(x) is torch.Tensor and not x.requires_grad and index not in entry.updated:
                # A loader may fill the same memory with the next microbatch, before this one has run.
                x = x.clone()
            wires.append(x if type(x) is tuple else self.operands.place(x, entry.labels[index]))
        wires += closed
        self.written += [self.operands.tensors[wires[place]] for place in entry.updated]  # type: ignore[index]
        if call:
            self.reads += call.rounds
            taken = [call.hand_over(rank, places) for rank, places in enumerate(entry.taken)]
            for index in range(max(map(len, taken))):
                column = [own[index] if index < len(own) else None for own in taken]
                wires.append(self.operands.append(None, column, "a value from before a read"))
        self.calls.append((entry, tuple(wires)))
        return len(self.calls) - 1

    def _closed_over(self, entry: CacheEntry, operands: Operands) -> Sequence[int]:
        labels = itertools.chain(entry.labels[len(entry.paths) :], itertools.repeat("a tensor"))
        return list(map(operands.place, entry.closed_over, labels))

    @property
    def arguments(self) -> list[Any]:
        """The tensors that follow `weights`."""
        return self.operands.tensors[self.operands.start :]

    def pipeline(self, shared: set[int], hooked: set[int], written: set[int], postpones: bool) -> Pipeline:
        """The cached `Pipeline` for this microbatch.

        The sets have the `id`s of the tensors that several microbatches read, that have a hook, and that are written.
        """
        start = self.operands.start
        more = frozenset(self.closed_over.union(p for p, x in enumerate(self.arguments, start) if id(x) in shared))
        sharing = Sharing(start, more, self.operands.places_of(hooked), self.operands.places_of(written))
        form = tuple((result.wire, result.spec.layout) for result in self.results), sharing, postpones
        calls, cache = tuple(self.calls), self.calls[0][0].pipelines
        if (pipeline := cache.get((calls, form))) is None:
            pipeline = self._for_any_sizes(form) or Pipeline(self.mesh.backend, calls, self.operands.labels, *form)
            cache[calls, form] = pipeline
            while len(cache) > limits.CACHED_TRACES:
                del cache[next(iter(cache))]
        return pipeline

    def _for_any_sizes(self, form: Any) -> Pipeline | None:
        """A `Pipeline` cut from the first call's symbolic trace, or None if that cannot serve this microbatch."""
        (sized, wires), *later = self.calls
        if not isinstance(sized, SizedEntry) or any(isinstance(entry, SizedEntry) for entry, _ in later):
            return None
        entry = sized.symbolic
        read = [wire[1] for _, own in later for wire in own if type(wire) is tuple and wire[0] == 0]
        if any(is_symbolic(traced.rest.outputs[index].shape) for traced in set(entry.traces) for index in read):
            return None
        calls = ((entry, wires), *later)
        if (pipeline := entry.pipelines.pop((calls, form), None)) is None:
            # The passes run again, and may add size guards that this call's sizes fail.
            with contextlib.ExitStack() as stack:
                for traced in set(entry.traces):
                    stack.enter_context(traced.sizes.reopened())
                pipeline = Pipeline(self.mesh.backend, calls, self.operands.labels, *form)
                pipeline.generate()
        entry.pipelines[calls, form] = pipeline
        return None if entry.broken_size_guard(sized.values) else pipeline.at(sized.values)

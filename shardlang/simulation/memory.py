"""The memory of a step: the replays of its calls, on one heap, beside the weights and gradients that they share."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence

import attrs

from shardlang.graph.flow import gradient_sources
from shardlang.graph.nodes import Op, Start, Value
from shardlang.graph.regions import Entry
from shardlang.planning.alias_analysis import local_bytes
from shardlang.planning.peak_memory import Block, Footprint, Heap, Memory, Replay
from shardlang.simulation.calls import Call, Microbatch, Sum, copies
from shardlang.simulation.op_costs import op_cost
from shardlang.simulation.repeats import Repeat


def peak_memory(step: Sequence[Microbatch]) -> Memory:
    """What is live at the moment when the most is, without an optimiser. The step starts with no gradients."""
    calls = list(dict.fromkeys(call for microbatch in step for call in microbatch.calls))
    peaks = []
    for microbatch, accumulates in dict.fromkeys((each, index > 0) for index, each in enumerate(step)):
        memory = StepMemory(calls, accumulates and any(map(has_backward, microbatch.calls)))
        memory.forward(microbatch.calls)
        memory.backward(microbatch.sums)
        peaks.append(memory.heap.peak)
    return max(peaks, key=lambda peak: peak.total)


def has_backward(call: Call) -> bool:
    return any(value.requires_grad for value in call.graph.outputs)


class StepMemory:
    """One microbatch of a step that makes `calls`. If it `accumulates`, earlier ones have left their gradients."""

    def __init__(self, calls: Sequence[Call], accumulates: bool) -> None:
        self.heap = heap = Heap()
        count = copies(calls)

        def held(value: Value, key: Hashable, kind: str) -> Block:
            heap.new(count[key] * local_bytes(value), kind)
            return heap.new(local_bytes(value), kind)

        weights = {key: value for call in calls for value, key in call.weights}
        self.weights = {key: held(value, key, "weights") for key, value in weights.items()}
        sinks = {key: value for call in calls for value, key in call.sinks}
        self.pending = {key: held(value, key, "gradients") for key, value in sinks.items()}
        self.gradients: dict[Hashable, Block] = {}
        for call in calls if accumulates else ():
            sources = gradient_sources(call.graph)
            for value, key in call.weights:
                if sources[value] and key not in self.gradients:
                    self.gradients[key] = held(value, key, "gradients")
        self.running: list[tuple[Call, Replay]] = []

    def forward(self, calls: Sequence[Call]) -> None:
        """An activation that one call hands to the next lives on only if one of them saves it."""
        for call in calls:
            if self.running:
                before = self.running[-1][1]
                made = set(before.graph.outputs).difference(before.graph.inputs)
                self.heap.drop(before.blocks[value] for value in made)
            shared = {v: self.weights[key] for v, key in call.weights} | {v: self.pending[key] for v, key in call.sinks}
            data = {v: self.heap.new(local_bytes(v)) for v in call.graph.inputs if v not in shared}
            replay = _Replay(call, self.heap, shared | data)
            replay.run_forward()
            self.heap.drop(block for value, block in data.items() if self.running and value.requires_grad)
            self.running.append((call, replay))

    def backward(self, last: Sequence[Sum] = ()) -> None:
        handed: list[Block] = []
        for call, replay in reversed(self.running):
            self.heap.drop(handed)
            held = [value for value, key in call.weights if key in self.gradients]
            replay.on_gradient = {value: functools.partial(self._add_in_place, replay, value) for value in held} | {
                sink: functools.partial(self._sum, [each for each in call.sums if each.after is sink])
                for sink in {each.after for each in call.sums}
                if sink
            }
            replay.run_backward()
            for value, key in call.weights:
                if value in replay.gradients:
                    self.gradients[key] = replay.gradients.pop(value)
            handed = list(replay.gradients.values())
        self._sum(last)

    def _add_in_place(self, replay: Replay, weight: Value) -> None:
        self.heap.drop([replay.gradients.pop(weight)])

    def _sum(self, sums: Sequence[Sum]) -> None:
        replay = self.running[0][1]
        for each in sums:
            parts, terms = each.node.parts, [self.pending[key] for key in each.weights]
            transfers = [part.transfer for part in parts]
            if isinstance(each.node, Start):
                replay.start(parts, transfers, terms, spare=False)
            else:
                self.pending |= zip(each.weights, replay.finish(parts, transfers, each.node.outputs, "gradients"))
                self.heap.drop(terms)


class _Replay(Replay):
    """Where a repeated stretch ends, the heap grows by what it has grown in that stretch, for each further run."""

    def __init__(self, call: Call, heap: Heap, inputs: Mapping[Value, Block]) -> None:
        super().__init__(call.kernels, heap, inputs, _footprint)
        self._marks, self._in_backward = call.marks, False
        self._before: dict[Repeat, Memory] = {}

    def run(self, entry: Entry) -> list[Block]:
        if not self._in_backward:
            self._mark(entry)
        return super().run(entry)

    def differentiate(self, entry: Entry) -> None:
        self._in_backward = True
        self._mark(entry)
        super().differentiate(entry)

    def _mark(self, entry: Entry) -> None:
        if not isinstance(entry, Op) or (repeat := self._marks.get(entry)) is None:
            return
        if repeat not in self._before:
            self._before[repeat] = self.heap.now
            return
        growth = attrs.asdict((self.heap.now - self._before.pop(repeat)) * repeat.times)
        # What shrinks goes first, so that the peak does not count both.
        for kind in sorted(growth, key=growth.__getitem__):
            self.heap.new(growth[kind], kind)


def _footprint(op: Op) -> Footprint:
    return op_cost(op).footprint

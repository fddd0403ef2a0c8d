"""Runs one step: gathers the weights, takes the microbatches through a schedule, and sums the gradients once."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.communication.recording import logs
from shardlang.errors import refuse
from shardlang.graph.collective import Collective
from shardlang.graph.nodes import Value
from shardlang.pipelines.agreement import check_step
from shardlang.pipelines.cut import Part
from shardlang.pipelines.mailbox import Mailbox
from shardlang.pipelines.microbatch import Microbatch, Operands
from shardlang.pipelines.programs import Pipeline
from shardlang.pipelines.weight_gradients import Product
from shardlang.planning.pipeline_schedules import Action, ticks
from shardlang.runtime.random import Streams
from shardlang.runtime.sharded import Sharded, wrap

Tensors = dict[Value, torch.Tensor]


def _operands_of(microbatches: Sequence[Microbatch]) -> list[Operands]:
    return [*dict.fromkeys(each for one in microbatches for each in (one.weights, one.operands))]


def pipelines_of(microbatches: Sequence[Microbatch], schedule: str) -> list[Pipeline]:
    uses = collections.Counter(id(x) for each in microbatches for x in each.arguments if x is not None)
    shared = {key for key, count in uses.items() if count > 1 or len(microbatches) == 1}
    hooked = {key for operands in _operands_of(microbatches) for key in operands.hooked()}
    written = {id(x) for each in microbatches for x in each.written}
    pipelines = [each.pipeline(shared, hooked, written, schedule == "zero-bubble") for each in microbatches]
    if len({(pipeline.backend, pipeline.axis, pipeline.count) for pipeline in pipelines}) > 1:
        raise refuse("The microbatches of this step do not go through the same stages.", "Give each kind its own step.")
    return pipelines


def weights_key(microbatch: Microbatch, pipeline: Pipeline) -> Hashable:
    """A key that is equal for microbatches that gather the same weights in the same way, and so share one gather."""
    form, places = pipeline.weights_form
    return form, *map(id, map(microbatch.operands.tensors.__getitem__, places))


def sent(pipeline: Pipeline, number: int, action: Action, rank: int = 0) -> Collective:
    """The `Collective` record for sending message `number`, or its gradient, from the local rank at index `rank`."""
    message, shape = pipeline.cuts[rank].messages[number], pipeline.shapes[rank][number]
    value, forward = message.value, action.kind == "F"
    size = torch.Size(value.layout.largest_shape(shape)).numel() * value.dtype.itemsize
    reason = f"{'' if forward else 'gradient: '}what stage {message.source} hands to stage {message.target}"
    return Collective("send", (pipeline.axis,), "forward" if forward else "backward", size, message.line, reason)


@attrs.frozen
class _Drawn:
    """Replaces the mesh's random state, so that each part of each microbatch has its own seed."""

    streams: Streams | None
    part: int

    def next_call(self) -> Any:
        return self.streams and attrs.evolve(self.streams, seed=hash((self.streams.seed, self.part)))


class _Detached:
    """The outputs of a part that runs outside the schedule, and detached leaves that accumulate their gradients."""

    def __init__(self, parts: Sequence[Part], outputs: Sequence[Sequence[torch.Tensor]], pipeline: Pipeline) -> None:
        self.leaves: list[list[torch.Tensor]] = []
        self.pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        for part, own, cut in zip(parts, outputs, pipeline.cuts):
            self.leaves.append([x.detach() for x in own])
            for value, x, leaf in zip(part.gives, own, self.leaves[-1]):
                leaf.requires_grad_(value.requires_grad)
                if value in cut.differentiated:
                    self.pairs.append((x, leaf))


class _Seed(torch.autograd.Function):
    """A root for backward, which gives `outputs` the gradients of `leaves`. It clears those, to save a copy."""

    @staticmethod
    def forward(ctx: Any, leaves: list[torch.Tensor], *outputs: torch.Tensor) -> torch.Tensor:
        ctx.leaves = leaves
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in ctx.leaves]
        while ctx.leaves:
            ctx.leaves.pop().grad = None
        return None, *gradients


def _backward(parts: Sequence[_Detached]) -> None:
    outputs, leaves = ([pair[side] for part in parts for pair in part.pairs] for side in (0, 1))
    for part in parts:
        part.leaves, part.pairs = [], []
    if outputs:
        seed = _Seed.apply(leaves, *outputs)
        del outputs
        seed.backward()


class _Run:
    """The state of one microbatch while the schedule runs."""

    def __init__(self, microbatch: Microbatch, pipeline: Pipeline) -> None:
        self.microbatch, self.pipeline = microbatch, pipeline
        self.tensors = self.inputs("data")
        """For each local rank, the values that its stages take from outside the schedule."""
        self.stored = [{old: own[old] for old, _, _ in cut.updates} for cut, own in zip(pipeline.cuts, self.tensors)]
        self.streams = microbatch.mesh.random.next_call() if any(e.draws for e, _ in microbatch.calls) else None
        self.passing: dict[tuple[int, int], Tensors] = {}
        """By stage and local rank, the forward's inputs and outputs that its backward needs."""
        self.products: dict[int, list[Product]] = {}
        self.results: list[Tensors] = [{} for _ in pipeline.cuts]

    def inputs(self, name: str) -> list[Tensors]:
        columns, found = self.microbatch.operands.columns, []
        for rank, inputs in enumerate(self.pipeline.inputs):
            shards = ((value, columns[place][rank]) for value, place in inputs[name])
            found.append({v: x.detach() if x.requires_grad > v.requires_grad else x for v, x in shards})
        return found

    def run(self, part: int | str, inputs: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
        drawn: Any = _Drawn(self.streams, part if isinstance(part, int) else -2)
        return self.pipeline.program(part).run(inputs, drawn, self.microbatch.mesh.checks)

    def outside(self, name: str, tensors: Sequence[Tensors]) -> _Detached:
        parts = [getattr(cut, name) for cut in self.pipeline.cuts]
        inputs = [[own[value] for value in part.takes] for part, own in zip(parts, tensors)]
        outputs = self.run(name, inputs) if any(part.checked.nodes for part in parts) else inputs
        return _Detached(parts, outputs, self.pipeline)

    def use(self, name: str, detached: _Detached) -> None:
        for cut, own, leaves in zip(self.pipeline.cuts, self.tensors, detached.leaves):
            own.update(zip(getattr(cut, name).gives, leaves))

    def read_buffers(self, stage: int | None, places: Sequence[int]) -> None:
        """Clones the buffers that a stage updates, since later microbatches overwrite what backward may need."""
        for place in places:
            for old, _, at in self.pipeline.cuts[place].updates:
                if at == stage:
                    self.tensors[place][old] = self.stored[place][old].clone()

    def keep(self, stage: int | None, place: int, made: Tensors) -> None:
        cut = self.pipeline.cuts[place]
        self.results[place] |= {value: made[value].detach() for value, at in cut.results if at == stage}
        for old, new, at in cut.updates:
            if at == stage:
                self.stored[place][old].copy_(made[new])

    def result(self, index: int) -> Sharded:
        """Returns a result as a `Sharded`, typed `At` the stage that computed it, if any."""
        pipeline, spec = self.pipeline, self.microbatch.results[index].spec
        stage = pipeline.cuts[0].results[index][1]
        spec = spec if stage is None else spec.with_layout(spec.layout.with_stages({pipeline.axis: stage}))
        nothing = torch.empty((0,) * (len(spec.shapes[0]) or 1), dtype=spec.dtype, device=spec.device)
        shards = [own.get(cut.results[index][0], nothing) for cut, own in zip(pipeline.cuts, self.results)]
        return wrap(self.microbatch.mesh, spec, shards)


class _Step:
    def __init__(self, runs: Sequence[_Run]) -> None:
        self.runs, first = runs, runs[0].pipeline
        self.backend, self.axis = first.backend, first.axis
        self.mailbox, self.ways = Mailbox(self.backend, self.axis), self.backend.shape.size(self.axis)
        self.outgoing: dict[tuple[int, int, int], torch.Tensor] = {}
        """The tensors waiting to be sent, by sending stage, local rank and message index."""

    def forward(self, run: _Run, action: Action) -> None:
        stage, places = action.stage, run.pipeline.places[action.stage]
        run.read_buffers(stage, places)
        inputs = []
        for place in places:
            cut, passing = run.pipeline.cuts[place], run.passing.setdefault((stage, place), {})
            for number, message in enumerate(cut.messages):
                if message.target == stage:
                    x = self.mailbox.take((True, action.microbatch, number, place), message.value.device)
                    passing[message.value] = x.requires_grad_(message.value.requires_grad)
            own = run.tensors[place]
            inputs.append([passing[v] if v in passing else own[v] for v in cut.stages[stage].takes])
        for place, outputs in zip(places, run.run(stage, inputs)):
            cut = run.pipeline.cuts[place]
            made = dict(zip(cut.stages[stage].gives, outputs))
            run.passing[stage, place].update((value, x) for value, x in made.items() if value in cut.differentiated)
            run.keep(stage, place, made)
            for number, _ in run.pipeline.sends[stage, "F"][place]:
                self.outgoing[stage, place, number] = made[cut.messages[number].value].detach()

    def backward(self, run: _Run, action: Action) -> None:
        stage, outputs, gradients, received = action.stage, [], [], {}
        for place in run.pipeline.places[stage]:
            cut, passing = run.pipeline.cuts[place], run.passing.pop((stage, place))
            loss, at = cut.results[0]
            if at == stage:
                outputs.append(passing[loss])
                gradients.append(self._seed(run, place, passing[loss]))
            for number, message in enumerate(cut.messages):
                if message.source == stage and message.returns:
                    outputs.append(passing[message.value])
                    gradients.append(self.mailbox.take((False, action.microbatch, number, place), message.value.device))
                elif message.target == stage and message.returns:
                    received[stage, place, number] = passing[message.value]
        try:
            if outputs:
                torch.autograd.backward(outputs, gradients)
        finally:
            run.products[stage] = run.pipeline.postponed[stage].take()
        self.outgoing |= {key: torch.zeros_like(x) if x.grad is None else x.grad for key, x in received.items()}

    def _seed(self, run: _Run, place: int, loss: torch.Tensor) -> torch.Tensor:
        """The loss's initial gradient: ones, but zeros on all ranks except the first along axes where it is `P`."""
        layout = run.microbatch.results[0].spec.layout.dual.with_kind([self.axis], "I")
        coords = self.backend.coords[place]
        return torch.zeros_like(loss) if any(coords[axis] for axis in layout.axes("P")) else torch.ones_like(loss)

    @torch.no_grad()
    def weight_gradients(self, run: _Run, action: Action) -> None:
        with compat.without_autocast():
            products = run.products.pop(action.stage)
            while products:
                product = products.pop()
                place = self.backend.ranks.index(product.rank)
                product.add_to(run.tensors[place][run.pipeline.cuts[place].stages[action.stage].takes[product.index]])

    def exchange(self, action: Action) -> None:
        """Queues what the local ranks send and receive because of an action, which may be another process's."""
        pipeline, grid = self.runs[action.microbatch].pipeline, self.backend.shape
        for place, (cut, coords) in enumerate(zip(pipeline.cuts, self.backend.coords)):
            for number, target in pipeline.sends[action.stage, action.kind][place]:
                key, value = (action.kind == "F", action.microbatch, number), cut.messages[number].value
                if coords[self.axis] == action.stage % self.ways:
                    x = self.outgoing.pop((action.stage, place, number))
                    peer = grid.rank(coords | {self.axis: target % self.ways})
                    if peer in self.backend.ranks:
                        self.mailbox.hand_over((*key, self.backend.ranks.index(peer)), x)
                    else:
                        self.mailbox.send(x, target)
                    for log in tuple(logs) if not place and peer != self.backend.ranks[0] else ():
                        log.collectives.append(sent(pipeline, number, action))
                elif coords[self.axis] == target % self.ways and not self.backend.lock_step:
                    shape = value.layout.local_shape(pipeline.shapes[place][number], coords | value.layout.holder)
                    self.mailbox.expect((*key, place), shape, value, action.stage)


def run_step(microbatches: Sequence[Microbatch], schedule: str) -> list[list[Sharded]]:
    """Adds to the weights' gradients, and returns the `results` of each microbatch, still at their stages."""
    for operands in _operands_of(microbatches):
        operands.check_unchanged()
    pipelines = pipelines_of(microbatches, schedule)
    check_step(microbatches, pipelines, schedule)
    runs = list(map(_Run, microbatches, pipelines))
    weights: dict[Any, _Detached] = {}
    data: list[_Detached] = []
    everyone = range(len(pipelines[0].cuts))
    for run in runs:
        if (key := weights_key(run.microbatch, run.pipeline)) not in weights:
            weights[key] = run.outside("weights", run.inputs("weights"))
            for _, leaf in weights[key].pairs:
                # Accumulate in float32 at least, since half precision would lose small terms.
                leaf.grad_dtype = torch.promote_types(leaf.dtype, torch.float32)  # type: ignore[attr-defined]
        run.use("weights", weights[key])
        run.read_buffers(None, everyone)
        data.append(run.outside("data", run.tensors))
        run.use("data", data[-1])
        for place in everyone:
            run.keep(None, place, run.tensors[place])
    step = _Step(runs)
    passes = {"F": step.forward, "B": step.backward, "I": step.backward, "W": step.weight_gradients}
    for tick in ticks(schedule, step.ways, pipelines[0].count, len(runs)):
        for action in tick:
            if pipelines[action.microbatch].places[action.stage]:
                passes[action.kind](runs[action.microbatch], action)
        for action in tick:
            step.exchange(action)
        step.mailbox.post()
    step.mailbox.close()
    for run in runs:
        run.tensors = []
    for part in data:
        _backward([part])
    _backward(list(weights.values()))
    return [[run.result(index) for index in range(len(run.microbatch.results))] for run in runs]

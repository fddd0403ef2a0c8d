"""Queues the recorded microbatches of a step, runs them as a pipeline, and fills in their `Deferred` results."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang.api.deferred import Deferred
from shardlang.api.recording import Recording, zeros_of
from shardlang.api.stale_buffers import StaleBuffers
from shardlang.pipelines.microbatch import Microbatch, Operands
from shardlang.pipelines.step import pipelines_of, run_step
from shardlang.runtime.sharded import Sharded, wrap
from shardlang.runtime.spec import Spec


class PutOff:
    def __init__(self, schedule: str) -> None:
        self.schedule = schedule
        self.microbatches: list[Microbatch] = []
        self._results: list[Deferred] = []
        self._known: dict[Any, Operands] = {}
        self._stale = StaleBuffers()

    def recording(self, **options: bool) -> Recording:
        """Returns a context that records the calls of one more microbatch instead of running them."""
        return Recording(self._known, self._stale, **options)

    def add(self, recording: Recording, loss: torch.Tensor) -> None:
        self._results += recording.finish(loss)
        assert recording.microbatch is not None
        self.microbatches.append(recording.microbatch)
        # Each `Deferred` refers to its recording, and must not keep the batch alive through it.
        recording.microbatch = None

    def run(self) -> None:
        """Runs the pipeline, if any microbatch is waiting."""
        microbatches, self.microbatches = self.microbatches, []
        self._known, self._stale = {}, StaleBuffers()
        if microbatches:
            self._fill(list(itertools.chain(*run_step(microbatches, self.schedule))))

    def rehearse(self) -> None:
        """For a plan: fills the results with zeros, which go through the same collectives as real values would."""
        zeros = []
        for microbatch, pipeline in zip(self.microbatches, pipelines_of(self.microbatches, self.schedule)):
            for result, (_, stage) in zip(microbatch.results, pipeline.cuts[0].results):
                layout = result.spec.layout
                layout = layout if stage is None else layout.with_stages({pipeline.axis: stage})
                zeros.append(zeros_of(microbatch.mesh, result.spec.with_layout(layout), False))
        self._fill(zeros)

    def _fill(self, values: Sequence[Sharded]) -> None:
        """Swaps each `Deferred` in place for what its call would have returned, detached."""
        results, self._results = self._results, []
        for x, value in zip(results, on_every_rank(values)):
            value = value.in_layout(x.result.spec.layout) if value.ndim else value
            layout, backend = value.spec.layout, value.spec.backend
            apart = layout.mesh.real(layout.axes("SPA" if backend.kind == "distributed" else "SPAV"))
            torch.utils.swap_tensors(x, (backend.fan_in(value.shards) if x.plain and not apart else value).detach())


def on_every_rank(values: Sequence[Any]) -> list[Any]:
    """All-reduces `P` scalars and broadcasts `At` scalars. Scalars of the same type share one collective."""
    found, alike = list(values), collections.defaultdict[Spec, list[int]](list)
    for index, x in enumerate(values):
        if isinstance(x, Sharded) and not x.ndim and x.spec.layout.axes("PA"):
            alike[x.spec].append(index)
    for spec, indices in alike.items():
        mesh, whole = values[indices[0]].mesh, spec.layout.with_kind(spec.layout.axes("PA"), "I")
        shards = [torch.cat([x.reshape(-1) for x in own]) for own in zip(*(values[i].shards for i in indices))]
        layout, shapes = attrs.evolve(spec.layout, splits=((),)), [(len(indices),)] * len(shards)
        stacked = wrap(mesh, Spec.of(spec.backend, layout, shapes, spec.dtype, spec.device), shards)
        rows = stacked.in_layout(attrs.evolve(whole, splits=((),))).shards
        for index, own in zip(indices, zip(*map(torch.unbind, rows))):
            found[index] = wrap(mesh, spec.with_layout(whole), own)
    return found

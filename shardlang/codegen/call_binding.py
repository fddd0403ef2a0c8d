"""What generated code needs beyond its source, when it runs at one set of sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import torch

from shardlang.communication.backend import Backend
from shardlang.communication.bucket_buffer import BucketBuffer
from shardlang.communication.local_calls import LocalRun
from shardlang.communication.routing import RouteCall
from shardlang.communication.uneven import Watcher
from shardlang.graph.eager_ops import EagerOp, Route
from shardlang.graph.transfers import Transfer
from shardlang.language.layout import Shape
from shardlang.language.mesh_shape import Coords
from shardlang.language.sizes import Template, Values
from shardlang.planning.schedule import Scheduled

Hook = Callable[[Scheduled], Callable[..., Any]]
"""Makes the function that the first local rank calls in front of one collective."""


@attrs.frozen(eq=False)
class CallBinding:
    """One rank's values for the symbols of its trace, which a static trace has none of, and its hook."""

    values: Values = ()
    hook: Hook | None = None
    buckets: dict[SizedBucket, BucketBuffer] = attrs.field(factory=dict, init=False)


Maker = Callable[[CallBinding], Any]
"""Makes a global variable of generated code."""

_PHASES = ("forward", ""), ("backward", "gradient")


class SizedBucket:
    """The `BucketBuffer` of some transfers at any sizes. All the places with equal transfers share it."""

    def __init__(self, transfers: tuple[Transfer, ...], coords: Coords, spare: bool) -> None:
        self._transfers, self._coords, self._spare = Template(transfers), coords, spare
        self._results = Template([(t.target.local_shape(t.shape, coords), t.cast or t.dtype) for t in transfers])
        self._static = None if self._transfers.sizes else BucketBuffer(transfers, coords, spare)

    def results(self, values: Values) -> list[tuple[Shape, torch.dtype]]:
        """The shape and dtype of each tensor that comes out. `values` may be the compiler's symbolic integers."""
        return self._results.at(values)

    def at(self, binding: CallBinding) -> BucketBuffer:
        bucket = self._static or binding.buckets.get(self)
        if bucket is None:
            bucket = BucketBuffer(self._transfers.at(binding.values), self._coords, self._spare)
            binding.buckets[self] = bucket
        return bucket


class Phase:
    """The forward or the backward of a step, at one place in a program."""

    def __init__(self, call: Scheduled, bucket: SizedBucket) -> None:
        self.call, self.bucket = call, bucket
        self._label = call.label if call.transfer.communicates else None

    def at(self, binding: CallBinding) -> BucketBuffer:
        shared = self.bucket.at(binding)
        return shared.with_hook(binding.hook(self.call), self._label) if binding.hook and self._label else shared


@attrs.frozen(eq=False)
class StepMaker:
    """Makes what a rank's code calls, or yields, to run a reshard."""

    backend: Backend
    function: Callable[..., Any]
    forward: Phase
    backward: Phase | None

    def __call__(self, binding: CallBinding) -> Any:
        backward = self.backward.at(binding) if self.backward else None
        return self.backend.step(self.function, self.forward.at(binding), backward)


class EagerCallMaker:
    """Makes what a rank's code calls, or yields, to run `sl.route` or `sl.local`."""

    def __init__(self, node: EagerOp, backend: Backend, coords: Coords, draw: Any) -> None:
        self.node, self.backend, self.coords, self.draw = node, backend, coords, draw
        self.shapes = Template([value.layout.local_shape(value.shape, coords) for value in node.outputs])

    def __call__(self, binding: CallBinding) -> Any:
        node, watchers = self.node, None
        if binding.hook:
            parts = enumerate(node.exchanges() if isinstance(node, Route) else ())
            calls = {(i, when[0]): Scheduled((part,), *when) for i, part in parts for when in _PHASES}
            watchers = {key: Watcher(binding.hook(call), call.label) for key, call in calls.items()}
        kind: Any = RouteCall if isinstance(node, Route) else LocalRun
        return kind(node, self.backend, self.coords, self.shapes.at(binding.values), self.draw, watchers)

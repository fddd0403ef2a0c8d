"""The gradients that `no_sync` leaves as pending sums: where their terms are kept, and when they are summed.

A call that may leave them pending takes a sink beside each weight, whose gradient is this rank's term. Whether that is
summed is decided in backward, by the sink's autograd node.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.communication.backend import Backend, Shards
from shardlang.communication.local_transfer import check_first_order
from shardlang.runtime.gradient_buckets import BucketQueue, Route, summed
from shardlang.runtime.relayout import relayout
from shardlang.runtime.sharded import Sharded, wrap
from shardlang.runtime.spec import Spec
from shardlang.runtime.unreduced import Unreduced

in_no_sync = compat.SharedWithBackward("shardlang.no_sync")
open_blocks: list[object] = []
"""An entry for each `no_sync` block on any thread. It is quicker to test than `in_no_sync`."""
reducers: dict[Backend, Reducer] = {}
"""One for each backend on which sums may be pending."""

_priorities = itertools.count(2**62)


def may_be_pending(backend: Backend) -> bool:
    """Whether a call should hand its weights' gradients to their sinks. All ranks answer alike."""
    reducer = reducers.get(backend)
    return bool(in_no_sync.get() or (reducer and reducer.has_sums()))


class PendingSum:
    """A weight's gradient so far. It does not refer to the weight, whose shards own it."""

    def __init__(self, weight: Accumulator, route: Route, terms: Shards) -> None:
        self.weight, self.route = weakref.ref(weight), route
        self.terms = wrap(weight.mesh, route.terms, terms)
        self.summed: list[Any] = [None if type(s.grad) is Unreduced else s.grad for s in weight.shards]
        """Each rank's shard of the part that needs no sum, or None."""
        self.spec = weight.spec.dual
        self.is_travelling = False

    def add(self, spec: Spec, shards: Shards) -> None:
        """Adds a value that lies like the weight's gradient, or is `P` on further axes. It never communicates."""
        if spec.layout != self.terms.spec.layout:
            layout = spec.layout.with_kind(self.terms.spec.layout.axes("P"), "P")
            if layout != self.terms.spec.layout:
                self.terms = self.terms.in_layout(layout)
                self.terms.unshare()
                self.route = attrs.evolve(self.route, terms=self.terms.spec)
            shards = relayout(spec, shards, layout, checks=False)
        for term, shard in zip(self.terms.shards, shards):
            term.add_(shard)
        self.terms.write_count[0] += 1

    def read(self, weight: Sharded) -> Sharded | None:
        """The weight's `.grad`: all of the gradient, as a `P` value that may be written into."""
        if self.is_travelling:
            reducers[self.spec.backend].queue.wait()
            return weight.grad
        if (like := next((shard for shard in self.summed if shard is not None), None)) is not None:
            layout, shape = self.spec.layout, self.spec.shapes[0]
            zeros = (like.new_zeros(layout.local_shape(shape, coords)) for coords in self.spec.backend.coords)
            with torch.no_grad():
                self.add(self.spec, [z if shard is None else shard for shard, z in zip(self.summed, zeros)])
            self.summed = [None] * len(self.summed)
        if self.route.wire_dtype is torch.float16:
            # `GradScaler` is about to unscale the terms and look for overflows, and a sum in float16 would spoil both.
            self.route = attrs.evolve(self.route, wire_dtype=self.terms.dtype)
        return self.terms

    def zeroed(self, rank: int) -> Any:
        """Replaces it with zeros that need no sum, and returns one rank's."""
        weight = self.weight()
        assert weight is not None
        if weight.pending() is self:
            weight.set_gradients([torch.zeros_like(shard) for shard in weight.shards])
        return weight.shards[rank].grad


class Accumulator:
    """Receives the terms of one weight's gradient."""

    def __init__(self, value: Sharded) -> None:
        self.mesh, self.spec, self.shards, self.value = value.mesh, value.spec, list(value.shards), weakref.ref(value)
        self.route: Route
        """That of the latest call."""
        # A leaf's own accumulator lives only as long as something holds it.
        self._nodes = [torch.autograd.graph.get_gradient_edge(shard).node for shard in self.shards]
        for rank, node in enumerate(self._nodes):
            hook = node.register_prehook(functools.partial(_receive_summed, weakref.ref(self), rank))
            weakref.finalize(self, hook.remove)

    def pending(self) -> PendingSum | None:
        gradient = self.shards[0].grad
        return gradient.pending if type(gradient) is Unreduced else None

    def set_gradients(self, gradients: Iterable[torch.Tensor]) -> None:
        for shard, gradient in zip(self.shards, gradients):
            shard.grad = gradient

    def at_rest(self) -> PendingSum | None:
        """The pending sum, once any collective that is summing it has finished."""
        if (pending := self.pending()) and pending.is_travelling:
            reducers[self.spec.backend].queue.wait()
            return self.pending()
        return pending

    def receive(self, route: Route, terms: Shards) -> Sequence[torch.Tensor | None]:
        """Takes each local rank's term. Returns the gradients that autograd should hand to the shards."""
        if self._needs_each_gradient():
            if compat.backward_accumulates():
                reduce_pending([self])
            results = [terms]
            for _ in summed((route,), results, self.mesh.checks):
                pass
            return results[0]
        backend = self.spec.backend
        reducer = reducers.get(backend) or reducers.setdefault(backend, Reducer(backend))
        if pending := self.at_rest():
            pending.add(route.terms, terms)
        else:
            pending = PendingSum(self, route, [term.clone(memory_format=torch.contiguous_format) for term in terms])
            self.set_gradients(Unreduced.of(shard, pending, rank) for rank, shard in enumerate(self.shards))
            reducer.weights[self] = None
        if not in_no_sync.get():
            reducer.reduce_in_this_backward()
            if pending.route.bucket is not self.route.bucket:
                pending.route = attrs.evolve(pending.route, bucket=self.route.bucket, position=self.route.position)
            reducer.queue.add(pending.weight())
        return [None] * len(terms)

    def _needs_each_gradient(self) -> bool:
        """Whether `torch.autograd.grad` or a hook waits for this backward's own gradient."""
        hooks = getattr(self.value(), "gradient_hooks", None)
        hooked = compat.has_gradient_hooks(self.shards[0]) or (hooks and (hooks.before or hooks.after))
        return bool(hooked) or not compat.backward_accumulates()


def _receive_summed(reference: Any, rank: int, gradients: Sequence[torch.Tensor | None]) -> Any:
    """Takes a gradient that needs no sum away from autograd, which cannot add it to one that is pending."""
    weight = reference()
    if gradients[0] is None or weight is None or not (pending := weight.at_rest()):
        return None
    before = pending.summed[rank]
    pending.summed[rank] = gradients[0].clone() if before is None else before.add_(gradients[0])
    if not in_no_sync.get():
        reducers[weight.spec.backend].reduce_in_this_backward()
    return (None,)


class _Sink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Accumulator, route: Route, *shards: torch.Tensor) -> Any:
        ctx.weight, ctx.route, spec = weight, route, route.terms
        shapes = [spec.layout.local_shape(spec.shapes[0], coords) for coords in spec.backend.coords]
        return tuple(shards[0].new_empty_strided(shape, [0] * len(shape), dtype=spec.dtype) for shape in shapes)

    @staticmethod
    def backward(ctx: Any, *terms: torch.Tensor) -> Any:
        check_first_order()
        return None, None, *ctx.weight.receive(ctx.route, terms)


def sink_of(value: Sharded, route: Route) -> Shards:
    """Each local rank's sink for a leaf. All calls share it, so its node runs once in a backward."""
    weight, sinks = value.gradient_sinks or (None, {})
    if weight is None or weight.spec is not value.spec or weight.shards[0] is not value.shards[0]:
        with compat.plain_eager():
            weight, sinks = value.gradient_sinks = Accumulator(value), {}
    weight.route, key = route, (route.terms, route.wire_dtype)
    if key not in sinks:
        with compat.plain_eager():
            sinks[key] = _Sink.apply(weight, route, *weight.shards)
        # It runs as soon as it can, as a leaf's own accumulator does, so that the term is freed and its sum can start.
        compat.set_node_number(sinks[key][0].grad_fn, next(_priorities))
    return sinks[key]


class Reducer:
    """Sums the pending gradients of one backend."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.weights: dict[Accumulator, None] = {}
        """In the order in which they got their first term. Holding them keeps ranks alike, whatever each has freed."""
        self.queue: BucketQueue[Any] = BucketQueue(lambda weight: weight.pending().route, self._reduce)
        self._backward: int | None = None

    def has_sums(self) -> bool:
        if not any(weight.pending() for weight in self.weights):
            self.queue.wait()
            reducers.pop(self.backend, None)
        return self.backend in reducers

    def reduce_in_this_backward(self) -> None:
        if self._backward != compat.graph_task_id():
            self._backward = compat.graph_task_id()
            self.queue.filling.clear()
            compat.at_end_of_backward(self.reduce)

    @torch.no_grad()
    def reduce(self, only: set[PendingSum | None] | None = None) -> None:
        self.queue.wait()
        self.weights = {weight: None for weight in self.weights if (own := weight.pending()) and own.weight() is weight}
        self.queue.reduce_all([weight for weight in self.weights if only is None or weight.pending() in only])
        self.has_sums()

    def _reduce(self, weights: list[Accumulator]) -> Iterator[None]:
        sums: list[Any] = [weight.pending() for weight in weights]
        shards = [pending.terms.shards for pending in sums]
        for pending in sums:
            pending.is_travelling = True
        yield from summed(tuple(pending.route for pending in sums), shards, weights[0].mesh.checks)
        for weight, pending, totals in zip(weights, sums, shards):
            if weight.pending() is pending:
                weight.set_gradients(
                    total.to(shard.dtype) if before is None else before.add_(total)
                    for shard, total, before in zip(weight.shards, totals, pending.summed)
                )


def reduce_pending(weights: Iterable[Any]) -> None:
    """Sums the pending gradients of these weights, each of which has `shards`. Every rank must call it."""
    gradients = [weight.shards[0].grad for weight in weights] if reducers else []
    sums = {gradient.pending: None for gradient in gradients if type(gradient) is Unreduced}
    for backend in dict.fromkeys(pending.spec.backend for pending in sums):
        reducers[backend].reduce(set(sums))

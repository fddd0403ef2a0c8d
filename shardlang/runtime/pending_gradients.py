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
"""The thread's outermost `Block`, or None."""
in_use: weakref.WeakValueDictionary[int, Block | Reducer] = weakref.WeakValueDictionary()
"""By `id`, the open blocks and the reducers that may have sums pending. While it is empty, calls do nothing extra."""

_priorities = itertools.count(2**62)


@attrs.frozen(eq=False)
class Block:
    """One `with no_sync():`."""

    reducers: dict[Backend, Reducer] = attrs.field(factory=dict)


class PendingSum:
    """A weight's gradient so far. The weight's shards own it, so it holds them weakly."""

    def __init__(self, weight: Accumulator, route: Route, terms: Shards) -> None:
        self.route, self.terms = route, wrap(weight.mesh, route.terms, terms)
        self.spec, self.shards = weight.spec.dual, [weakref.ref(shard) for shard in weight.shards]
        self.summed: list[Any] = [None if type(s.grad) is Unreduced else s.grad for s in weight.shards]
        """Each rank's shard of the part that needs no sum, or None."""
        self.travels_in: BucketQueue[Any] | None = None
        self.was_read = False

    def add(self, spec: Spec, shards: Shards) -> None:
        """Adds a value that lies like the weight's gradient, or is `P` on further axes. It never communicates."""
        if spec.layout != self.terms.spec.layout:
            layout = spec.layout.with_kind(self.terms.spec.layout.axes("P"), "P")
            if layout != self.terms.spec.layout:
                self.terms = self.terms.in_layout(layout)
                self.route = attrs.evolve(self.route, terms=self.terms.spec)
            shards = relayout(spec, shards, layout, checks=False)
        for term, shard in zip(self.terms.shards, shards):
            term.add_(shard)
        self.terms.write_count[0] += 1

    def follow_terms(self) -> None:
        """Assigning to the `data` of `.grad`, as `module.float()` does, may have changed its dtype and its type."""
        if self.terms.spec is not self.route.terms:
            self.terms = self.terms.in_layout(self.route.terms.layout)
            self.route = attrs.evolve(self.route, terms=self.terms.spec)
            self.spec = self.terms.spec.with_layout(self.spec.layout)

    def read(self, weight: Sharded) -> Sharded | None:
        """The weight's `.grad`: all of the gradient, as a `P` value that may be written into."""
        if self.travels_in is not None:
            self.travels_in.wait()
            return weight.grad
        if any(shard is not None for shard in self.summed):
            with torch.no_grad():
                shards = [torch.zeros_like(w) if s is None else s for s, w in zip(self.summed, weight.shards)]
                self.add(self.spec, shards)
            self.summed = [None] * len(self.summed)
        if self.route.wire_dtype is torch.float16:
            # `GradScaler` is about to unscale the terms and look for overflows, and a sum in float16 would spoil both.
            self.route = attrs.evolve(self.route, wire_dtype=self.terms.dtype)
        self.was_read = True
        return self.terms

    def hand_over(self, gradients: Shards) -> None:
        """Turns the value that `read` gave into the summed gradient, since a `.grad` that is held stays the `.grad`."""
        if self.was_read:
            self.terms.become(wrap(self.terms.mesh, self.spec.with_dtype_of(gradients[0]), gradients))
            self.terms.write_count[0] += 1

    def zeroed(self, rank: int) -> Any:
        """Replaces it with zeros that need no sum, and returns one rank's."""
        shards: list[Any] = [reference() for reference in self.shards]
        for shard in shards:
            if _pending(shard) is self:
                shard.grad = torch.zeros_like(shard)
        return shards[rank].grad


def _pending(shard: torch.Tensor) -> PendingSum | None:
    gradient = shard.grad
    return gradient.pending if type(gradient) is Unreduced else None


class Accumulator:
    """Receives the terms of one weight's gradient."""

    def __init__(self, value: Sharded) -> None:
        self.mesh, self.spec, self.shards, self.value = value.mesh, value.spec, list(value.shards), weakref.ref(value)
        self.reducer: Reducer | None = None
        self.route: Route
        """That of the latest call."""
        # A leaf's own accumulator lives only as long as something holds it.
        with compat.plain_eager():
            self._nodes = [torch.autograd.graph.get_gradient_edge(shard).node for shard in self.shards]
        for rank, node in enumerate(self._nodes):
            hook = node.register_prehook(functools.partial(_receive_summed, weakref.ref(self), rank))
            weakref.finalize(self, hook.remove)

    @staticmethod
    def of(value: Sharded) -> Accumulator:
        weight = value.gradient_sinks and value.gradient_sinks[0]
        if not weight or weight.spec is not value.spec or weight.shards[0] is not value.shards[0]:
            # It does not hold the sinks, whose nodes hold it: Python cannot collect a cycle through autograd.
            value.gradient_sinks = (weight := Accumulator(value)), {}
        return weight

    def pending(self) -> Any:
        return _pending(self.shards[0])

    def at_rest(self) -> PendingSum | None:
        """The pending sum, once any collective that is summing it has finished."""
        if (pending := self.pending()) and pending.travels_in is not None:
            pending.travels_in.wait()
            return self.pending()
        if pending:
            pending.follow_terms()
        return pending

    def receive(self, route: Route, terms: Shards) -> Sequence[torch.Tensor | None]:
        """Takes each local rank's term. Returns the gradients that autograd should hand to the shards."""
        assert self.reducer is not None
        reducer, syncs = self.reducer.current(), not in_no_sync.get()
        if not self.shards[0].requires_grad and compat.backward_accumulates():
            # It has been frozen since the call, and autograd gives such a leaf nothing.
            return [None] * len(terms)
        if self._needs_each_gradient():
            if compat.backward_accumulates() and self.pending():
                reducer.reduce([self])
            if compat.backward_accumulates() and syncs:
                reducer.reduce_in_this_backward()
            results = [terms]
            for _ in summed((route,), results, self.mesh.checks):
                pass
            return results[0]
        if pending := self.at_rest():
            pending.add(route.terms, terms)
        else:
            pending = PendingSum(self, route, [term.clone(memory_format=torch.contiguous_format) for term in terms])
            for rank, shard in enumerate(self.shards):
                shard.grad = Unreduced.of(shard, pending, rank)
        if not reducer.weights:
            in_use[id(reducer)] = reducer
        reducer.weights[self] = None
        if pending.route.bucket is not self.route.bucket:
            pending.route = attrs.evolve(pending.route, bucket=self.route.bucket, position=self.route.position)
        if syncs:
            reducer.reduce_in_this_backward()
            reducer.queue.add(self)
        return [None] * len(terms)

    def _needs_each_gradient(self) -> bool:
        """Whether `torch.autograd.grad` or a hook waits for this backward's own gradient."""
        return is_hooked(self.value(), self.shards[0]) or not compat.backward_accumulates()


def is_hooked(weight: Any, shard: torch.Tensor) -> bool:
    """Whether a hook on a weight, or on its shard, must see the gradient of each backward."""
    hooks = getattr(weight, "gradient_hooks", None)
    return compat.has_gradient_hooks(shard) or bool(hooks and (hooks.before or hooks.after))


def _receive_summed(reference: Any, rank: int, gradients: Sequence[torch.Tensor | None]) -> Any:
    """Takes a gradient that needs no sum away from autograd, which cannot add it to one that is pending."""
    if gradients[0] is None or (weight := reference()) is None or not (pending := weight.at_rest()):
        return None
    before = pending.summed[rank]
    pending.summed[rank] = gradients[0].clone() if before is None else before.add_(gradients[0])
    if weight.reducer and not in_no_sync.get():
        weight.reducer.current().reduce_in_this_backward()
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


class Reducer:
    """Sums the pending gradients of weights that have met, in one call or in one block.

    So a backward also sums those that its microbatch has not used, but none of an unrelated model. Each weight
    holds all those that are pending, so ranks agree on them, whatever each rank's garbage collector has done.
    """

    def __init__(self) -> None:
        self.weights: dict[Accumulator, None] = {}
        """In the order in which they got their first term."""
        self.queue: BucketQueue[Accumulator] = BucketQueue(lambda weight: weight.pending().route, self._reduce)
        self._merged_into: Reducer | None = None
        self._backward: int | None = None

    def current(self) -> Reducer:
        return self if self._merged_into is None else self._merged_into.current()

    def absorb(self, other: Reducer) -> None:
        other.queue.wait()
        self.weights, other.weights, other._merged_into = self.weights | other.weights, {}, self
        if in_use.pop(id(other), None):
            in_use[id(self)] = self

    def has_sums(self) -> bool:
        if self.weights and not any(weight.pending() for weight in self.weights):
            self.queue.wait()
            self.weights = {}
            in_use.pop(id(self), None)
        return bool(self.weights)

    def sink(self, value: Sharded, route: Route) -> Shards:
        """Each local rank's sink for a leaf. All calls share it, so its node runs once in a backward."""
        weight = Accumulator.of(value)
        weight.reducer, weight.route, sinks = self, route, value.gradient_sinks[1]
        if (key := (route.terms, route.wire_dtype)) not in sinks:
            with compat.plain_eager():
                sinks[key] = _Sink.apply(weight, route, *weight.shards)
            # It runs as soon as it can, as a leaf's own accumulator does, so that its term is freed and sent early.
            compat.set_node_number(sinks[key][0].grad_fn, next(_priorities))
        return sinks[key]

    def reduce_in_this_backward(self) -> None:
        if self._backward != compat.graph_task_id():
            self._backward = compat.graph_task_id()
            self.queue.filling.clear()
            compat.at_end_of_backward(lambda: self.current().reduce())

    @torch.no_grad()
    def reduce(self, weights: Iterable[Accumulator] | None = None) -> None:
        """Sums the pending gradients of `weights`, or else of all its own."""
        self.queue.wait()
        # Two values may have the same shards.
        by_sum = {weight.at_rest(): weight for weight in (list(self.weights) if weights is None else weights)}
        self.queue.reduce_all([weight for pending, weight in by_sum.items() if pending])
        self.has_sums()

    def _reduce(self, weights: list[Accumulator]) -> Iterator[None]:
        sums = [weight.pending() for weight in weights]
        shards = [pending.terms.shards for pending in sums]
        try:
            for pending in sums:
                pending.travels_in = self.queue
            yield from summed(tuple(pending.route for pending in sums), shards, weights[0].mesh.checks)
        finally:
            for pending in sums:
                pending.travels_in = None
        for weight, pending, totals in zip(weights, sums, shards):
            gradients = []
            for shard, total, before in zip(weight.shards, totals, pending.summed):
                if _pending(shard) is pending:
                    shard.grad = total.to(shard.dtype) if before is None else before.add_(total)
                    gradients.append(shard.grad)
            if len(gradients) == len(totals):
                pending.hand_over(gradients)


def reducer_for(backend: Backend, tensors: Sequence[Any]) -> Reducer | None:
    """That of a call on these tensors. None outside `no_sync`, unless sums that they belong with are pending."""
    if not torch.is_grad_enabled():
        return None
    block = in_no_sync.get()
    known = dict.fromkeys([x.gradient_sinks[0].reducer for x in tensors if type(x) is Sharded and x.gradient_sinks])
    found = dict.fromkeys(each.current() for each in (*known, block and block.reducers.get(backend)) if each)
    if not (block or any(reducer.has_sums() for reducer in found)):
        return None
    first, *others = found or [Reducer()]
    for other in others:
        first.absorb(other)
    if block:
        block.reducers[backend] = first
    return first


def reduce_pending(values: Iterable[Sharded]) -> None:
    """Sums the pending gradients of these weights. Every rank must call it."""
    if weights := [Accumulator.of(value) for value in values if _pending(value.shards[0])]:
        Reducer().reduce(weights)
        for reducer in {weight.reducer for weight in weights}:
            if reducer is not None:
                reducer.current().has_sums()

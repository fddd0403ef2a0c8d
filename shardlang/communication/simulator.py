"""Runs every rank in this process, in lock step and in one autograd graph."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang.communication.autograd_functions import Runner, finish, local_runner, start
from shardlang.communication.backend import Backend, Joint, Shards
from shardlang.communication.bucket_buffer import BucketBuffer, Tensors
from shardlang.communication.local_transfer import LocalTransfer, check_first_order
from shardlang.communication.profiling import labelled
from shardlang.communication.remat import Checkpoint, recomputed
from shardlang.language.mesh_shape import MeshShape

_COMBINE: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


@attrs.frozen(eq=False)
class _Step:
    function: Callable[..., Any]
    forward: BucketBuffer
    backward: BucketBuffer | None
    members: tuple[int, ...]
    starts: bool
    finishes: bool


def _collective(part: LocalTransfer, buffers: Shards) -> Shards:
    """What the wire does. Each rank gets memory of its own, as a real one would."""
    if part.pairs is not None:
        senders = {to: sender for sender, to in part.pairs}
        return [buffers[senders[i]].clone() if i in senders else torch.zeros_like(b) for i, b in enumerate(buffers)]
    if part.action == "all_gather":
        return [torch.stack(list(buffers)) for _ in buffers]
    if part.action == "all_to_all":
        return [torch.stack([buffer[i] for buffer in buffers]) for i in range(len(buffers))]
    combine = _COMBINE[part.combine]
    if part.action == "reduce_scatter":
        return [functools.reduce(combine, [buffer[i] for buffer in buffers]) for i in range(len(buffers))]
    total = functools.reduce(combine, buffers)
    return [total, *(total.clone() for _ in buffers[1:])]


class _CollectiveRunner(Runner):
    """A step that communicates, for all the ranks of a group."""

    def __call__(self, tensors: Tensors) -> Tensors:
        self.buckets[0].before()
        replies = _collective(self.buckets[0].first, [bucket.send(own) for bucket, own in self.by_rank(tensors)])
        return [out for bucket, reply in zip(self.buckets, replies) for out in bucket.receive(reply)]


def _runner(buckets: list[Any]) -> Runner | None:
    return buckets[0] and labelled((_CollectiveRunner if buckets[0].first.communicates else local_runner)(buckets))


def _run_step(steps: Sequence[_Step], given: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    """Each member's results. A handle that a step makes is one object for all of them."""
    if steps[0].finishes:
        given = _run_step([handle[0] for (handle,) in given], [handle[1:] for (handle,) in given])
    runners = _runner([step.forward for step in steps]), _runner([step.backward for step in steps])
    results = steps[0].function(*runners, *(arg for args in given for arg in args))
    if not isinstance(results[0], torch.Tensor):
        return [results] * len(steps)
    count = len(results) // len(steps)
    return [results[first : first + count] for first in range(0, len(results), count)]


class _FanOut(torch.autograd.Function):
    """Every rank finds the whole gradient of an `I` value, so the first rank's is the gradient."""

    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, ranks: int) -> tuple[torch.Tensor, ...]:
        return tuple(whole.view_as(whole) for _ in range(ranks))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        check_first_order()
        return gradients[0], None


class _FanIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *shards: torch.Tensor) -> torch.Tensor:
        ctx.ranks = len(shards)
        return shards[0].clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        check_first_order()
        return tuple(gradient.clone() for _ in range(ctx.ranks))


class Simulator(Backend):
    kind = "simulated"
    lock_step = True

    def __init__(self, shape: MeshShape, device: torch.device, ranks: Sequence[int] = ()) -> None:
        """With `ranks`, such as those of one pipeline stage, it runs programs that involve no others."""
        super().__init__(shape, device, ranks or range(shape.ranks))
        self._groups: dict[tuple[str, ...], dict[int, tuple[int, ...]]] = {}

    def step(self, function: Callable[..., Any], forward: BucketBuffer, backward: BucketBuffer | None) -> _Step:
        # A step that sends nothing waits for nobody, since ragged ranks may take such steps in different orders.
        sends = forward.first.communicates or (backward and backward.first.communicates)
        members = self._group(forward.first.group if sends else (), self.shape.rank(forward.first.coords))
        plain = inspect.unwrap(function)
        return _Step(function, forward, backward, members, plain is start, plain is finish)

    def runner(self, buckets: list[BucketBuffer]) -> Runner | None:
        return _runner(buckets)

    def _group(self, axes: tuple[str, ...], rank: int) -> tuple[int, ...]:
        if axes not in self._groups:
            self._groups[axes] = {rank: group for group in map(tuple, self.shape.groups(axes)) for rank in group}
        return self._groups[axes][rank]

    def _members(self, step: _Step | Joint | Checkpoint, rank: int) -> tuple[int, ...]:
        """A checkpoint joins only the ranks that it communicates with, since ragged pieces may have more or fewer."""
        if isinstance(step, _Step):
            return step.members
        if isinstance(step, Joint):
            return self._group(step.axes, rank)
        inner = [c.forward.first.group for c in step.callees() if isinstance(c, _Step) and len(c.members) > 1]
        inner += [c.axes for c in step.callees() if isinstance(c, Joint)]
        return self._group(self.shape.real([axis for axes in inner for axis in axes]), rank)

    def run(self, functions: Sequence[Callable[..., Any]], inputs: Sequence[Sequence[Any]]) -> list[Any]:
        return self._run(self.ranks, functions, inputs)

    def _run(self, members: Sequence[int], functions: Sequence[Callable[..., Any]], inputs: Sequence[Any]) -> list[Any]:
        ranks = {rank: function(*args) for rank, function, args in zip(members, functions, inputs)}
        results: dict[int, Any] = dict.fromkeys(ranks)
        replies: dict[int, Any] = dict.fromkeys(ranks)
        waiting: dict[int, tuple[Any, ...]] = {}
        try:
            while replies:
                for rank, reply in replies.items():
                    try:
                        waiting[rank] = ranks[rank].send(reply)
                    except StopIteration as finished:
                        results[rank] = finished.value
                replies = self._serve(waiting)
        finally:
            # After an error, a rank may be waiting inside a `with`.
            for generator in ranks.values():
                generator.close()
        if waiting:
            raise RuntimeError(f"Ranks {sorted(waiting)} would hang: they wait for a collective that others skip.")
        return list(results.values())

    def _serve(self, waiting: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Runs each step that all of its ranks have reached, and takes them off the waiting list."""
        replies: dict[int, Any] = {}
        for rank in list(waiting):
            if rank in replies:
                continue
            first = waiting[rank][0]
            if isinstance(first, _Step) and first.starts:
                # A start waits for nobody, since ragged ranks order starts and finishes differently. It runs later.
                replies[rank] = [waiting.pop(rank)]
                continue
            members = self._members(first, rank)
            steps = [waiting[member][0] for member in members if member in waiting]
            if len(steps) < len(members) or any(not _same_call(step, first) for step in steps):
                continue
            given = [waiting.pop(member)[1:] for member in members]
            if isinstance(first, Checkpoint):
                together = functools.partial(self._run, members)
                replies.update(zip(members, recomputed(together, steps, [args for (args,) in given])))
            elif isinstance(first, Joint):
                results = iter(first.together(steps, given))
                replies.update({m: list(itertools.islice(results, step.count())) for m, step in zip(members, steps)})
            else:
                replies.update(zip(members, _run_step(steps, given)))
        return replies

    def fan_out(self, whole: torch.Tensor) -> Shards:
        if whole.requires_grad and torch.is_grad_enabled():
            return _FanOut.apply(whole, len(self.ranks))
        return (whole,) * len(self.ranks)

    def fan_in(self, shards: Shards, stored: Shards = ()) -> torch.Tensor:
        return _FanIn.apply(*shards)


def _same_call(a: Any, b: Any) -> bool:
    if isinstance(a, Checkpoint) or isinstance(b, Checkpoint):
        return type(a) is type(b)
    if isinstance(a, Joint) or isinstance(b, Joint):
        return type(a) is type(b) and a.axes == b.axes
    alike = (a.members, a.starts, a.finishes) == (b.members, b.starts, b.finishes)
    return alike and a.forward.first.action == b.forward.first.action

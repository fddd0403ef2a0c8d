"""Runs one rank in this process, over torch.distributed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardlang import compat
from shardlang.communication.autograd_functions import Runner, Wait, local_runner
from shardlang.communication.backend import Backend
from shardlang.communication.bucket_buffer import BucketBuffer, Tensors
from shardlang.communication.call_stacks import users_stack
from shardlang.communication.local_transfer import LocalTransfer
from shardlang.communication.process_groups import Group, Groups
from shardlang.communication.profiling import labelled

_T = TypeVar("_T")
_COMBINE = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_MOVABLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8}


def movable(buffer: torch.Tensor) -> torch.Tensor:
    """A flat view that Gloo and NCCL can move: other dtypes go as bytes."""
    flat = buffer.view(-1)
    return flat if flat.dtype in _MOVABLE else flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _real(buffer: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(buffer) if buffer.is_complex() else buffer).view(-1)


# Each collective takes a contiguous buffer, whose first dimension counts members where it holds a part for each. It
# returns the buffer that the reply lands in, and the work to wait for if it was asked to return `early`.


def _all_reduce(group: Group, part: LocalTransfer, buffer: torch.Tensor, early: bool) -> tuple[torch.Tensor, Any]:
    return buffer, dist.all_reduce(buffer, _COMBINE[part.combine], group.process_group, early)


def _all_gather(group: Group, part: LocalTransfer, buffer: torch.Tensor, early: bool) -> tuple[torch.Tensor, Any]:
    out = buffer.new_empty(len(group.order), *buffer.shape)
    return out, getattr(dist, compat.ALL_GATHER)(movable(out), movable(buffer), group.process_group, early)


def _reduce_scatter(group: Group, part: LocalTransfer, buffer: torch.Tensor, early: bool) -> tuple[torch.Tensor, Any]:
    out, scatter = buffer.new_empty(buffer.shape[1:]), getattr(dist, compat.REDUCE_SCATTER)
    return out, scatter(_real(out), _real(buffer), group=group.process_group, async_op=early)


def _all_to_all(group: Group, part: LocalTransfer, buffer: torch.Tensor, early: bool) -> tuple[torch.Tensor, Any]:
    out = buffer.new_empty(buffer.shape)
    return out, dist.all_to_all_single(movable(out), movable(buffer), group=group.process_group, async_op=early)


def _ppermute(group: Group, part: LocalTransfer, buffer: torch.Tensor, early: bool) -> tuple[torch.Tensor, Any]:
    # One all-to-all with empty parts, because NCCL's first send or receive in a group needs every rank.
    out, sent = buffer if part.action == "send" else buffer.new_zeros(buffer.shape), movable(buffer)
    sends, receives = [0] * len(group.order), [0] * len(group.order)
    for start, to in part.pairs or ():
        sends[group.order[to]] += len(sent) * (start == part.member)
        receives[group.order[start]] += len(sent) * (to == part.member)
    into, given = (x if sum(sizes) else x.new_empty(0) for x, sizes in ((movable(out), receives), (sent, sends)))
    return out, dist.all_to_all_single(into, given, receives, sends, group.process_group, early)


def _broadcast(group: Group, part: LocalTransfer, buffer: torch.Tensor, early: bool) -> tuple[torch.Tensor, Any]:
    source = group.order[part.transfer.source.holder[part.group[0]]]
    return buffer, dist.broadcast(movable(buffer), group=group.process_group, async_op=early, group_src=source)


_COLLECTIVES = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "ppermute": _ppermute,
    "send": _ppermute,
    "broadcast": _broadcast,
}


class _CollectiveRunner(Runner):
    """A step that communicates."""

    def __init__(self, bucket: BucketBuffer, group: Group) -> None:
        super().__init__([bucket])
        part, order = bucket.first, group.order
        self.before, self.send, self.receive = bucket.before, bucket.send, bucket.receive
        self.collective = functools.partial(_COLLECTIVES[part.action], group, part)
        if not group.in_order and part.new:
            self.send = lambda tensors: bucket.send(tensors)[[order.index(i) for i in sorted(order)]].contiguous()
        if not group.in_order and part.old:
            self.receive = lambda buffer: bucket.receive(buffer[order])

    def __call__(self, tensors: Tensors) -> Tensors:
        self.before()
        return self.receive(self.collective(self.send(tensors), False)[0])

    def start(self, tensors: Tensors) -> Wait:
        self.before()
        sent = self.send(tensors)
        return functools.partial(self._wait, sent, *self.collective(sent, True))

    def _wait(self, sent: torch.Tensor, reply: torch.Tensor, work: Any) -> Tensors:
        # NCCL uses both buffers on a stream of its own. They are held until this stream has waited for that one, so
        # the allocator cannot hand them out before.
        work.wait()
        return self.receive(reply)


class _Plain(_CollectiveRunner):
    """The short ways for a plain step. A small step's time goes in Python, not on the wire."""

    def __init__(self, bucket: BucketBuffer, group: Group) -> None:
        super().__init__(bucket, group)
        self.may_overwrite, self.group = bucket.may_overwrite, group
        self.ways, (self.shape, _) = bucket.ways, bucket.results[0]
        piece, chunker = bucket.first.piece, bucket.first.old or bucket.first.new
        dim = chunker.dim if chunker else 0
        self.outer, self.inner = math.prod(piece[:dim]), math.prod(piece[dim:])
        """The elements of a piece in front of the split dimension, and from it on."""
        self.joined = [self.ways * piece[0], *piece[1:]] if piece else []
        """The shape of all the pieces, one after another."""


class _Sum(_Plain):
    """Calls the group itself. The checks of `dist.all_reduce` have been made once, by planning."""

    options = dist.AllreduceOptions()
    options.asyncOp = False

    def __call__(self, tensors: Tensors) -> Tensors:
        self.before()
        (x,) = tensors
        x = x.contiguous() if self.may_overwrite() else x.clone(memory_format=torch.contiguous_format)
        # NCCL gives no work for a call that runs on the current stream.
        if (work := self.group.process_group.allreduce([x], self.options)) is not None:
            work.wait()
        return (x,)


class _Gather(_Plain):
    def __call__(self, tensors: Tensors) -> Tensors:
        self.before()
        (x,) = tensors
        out = x.new_empty(self.joined)
        getattr(dist, compat.ALL_GATHER)(out, x.resolve_neg().contiguous(), self.group.process_group)
        return (out.view(self.ways, self.outer, self.inner).transpose(0, 1).contiguous().view(self.shape),)


class _Scatter(_Plain):
    def __call__(self, tensors: Tensors) -> Tensors:
        self.before()
        (x,) = tensors
        out = x.new_empty(self.shape)
        pieces = x.resolve_neg().reshape(self.outer, self.ways, self.inner).transpose(0, 1)
        sent = pieces.contiguous().view(self.joined)
        getattr(dist, compat.REDUCE_SCATTER)(out, sent, group=self.group.process_group)
        return (out,)


_PLAIN = {"all_reduce": _Sum, "all_gather": _Gather, "reduce_scatter": _Scatter}


class Distributed(Backend):
    kind = "distributed"

    def __init__(self, groups: Groups) -> None:
        super().__init__(groups.shape, groups.device, [groups.rank])
        self.groups, self.processes = groups, groups.processes

    @property
    def everyone(self) -> Group:
        """The group of all the ranks. A mesh of one rank has none."""
        return self.groups[self.shape.real(self.shape.axes)]

    def _runner(self, bucket: BucketBuffer) -> Runner:
        if not bucket.first.communicates:
            return local_runner([bucket])
        group = self.groups[bucket.first.group]
        plain = bucket.plain and group.in_order
        kind = _PLAIN.get(bucket.first.action, _CollectiveRunner) if plain else _CollectiveRunner
        return labelled(kind(bucket, group))

    def runner(self, buckets: list[BucketBuffer]) -> Runner:
        return self._runner(buckets[0])

    def step(self, function: Callable[..., Any], forward: BucketBuffer, backward: BucketBuffer | None) -> Any:
        return functools.partial(function, self._runner(forward), backward and self._runner(backward))

    def run(self, functions: Sequence[Callable[..., Any]], inputs: Sequence[Sequence[Any]]) -> list[Any]:
        return [functions[0](*inputs[0])]

    def share(self, local: Sequence[_T], purpose: str = "") -> list[_T]:
        if self.shape.ranks == 1:
            return list(local)
        self.everyone.expect(purpose or "an exchange of Python objects", () if purpose else users_stack())
        shared: list[Any] = [None] * self.shape.ranks
        dist.all_gather_object(shared, local[0], self.everyone.process_group)
        return [shared[rank] for rank in self.everyone.order]

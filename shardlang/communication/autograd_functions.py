"""The autograd functions around collectives, which both backends share. Each takes a route for either phase."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardlang import compat
from shardlang.communication.bucket_buffer import BucketBuffer, Tensors
from shardlang.communication.local_transfer import check_first_order

Wait = Callable[[], Tensors]


class Runner:
    """Runs one phase of a step, on the tensors of one local rank after another's. The base class is for local steps."""

    def __init__(self, buckets: list[BucketBuffer]) -> None:
        self.buckets, self.communicates = buckets, buckets[0].first.communicates

    def __call__(self, tensors: Tensors) -> Tensors:
        return [out for bucket, own in self.by_rank(tensors) for out in bucket.local(own)]

    def start(self, tensors: Tensors) -> Wait:
        """Starts the collective, and gives the function that waits for it."""
        results = self(tensors)
        return lambda: results

    def by_rank(self, tensors: Tensors) -> list[tuple[BucketBuffer, Tensors]]:
        count = len(tensors) // len(self.buckets)
        return [(bucket, tensors[i * count : (i + 1) * count]) for i, bucket in enumerate(self.buckets)]


class _Nothing(Runner):
    def __call__(self, tensors: Tensors) -> Tensors:
        return tensors


def local_runner(buckets: list[BucketBuffer]) -> Runner:
    return (_Nothing if buckets[0].first.action == "none" else Runner)(buckets)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Runner, backward: Runner, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.runner = backward
        # Autograd forbids a write into a view that is made here.
        return tuple([x.detach() if compat.is_view(x) and forward.communicates else x for x in forward(tensors)])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        check_first_order()
        return None, None, *ctx.runner(gradients)


class PendingCollective:
    """A step between its start and its finish, in either phase."""

    def __init__(self, forward: Runner, backward: Runner | None) -> None:
        self.forward, self.backward = forward, backward
        self.waits: list[Wait] = []


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: PendingCollective, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.pending = pending
        pending.waits.append(pending.forward.start(tensors))
        # Autograd has a thread for each device, and both halves must run on the one that runs the rest.
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        return None, *ctx.pending.waits.pop()()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: PendingCollective, token: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.pending = pending
        ctx.nothing = token.detach()
        # An output that is an input of `_Start` must not have its history rewritten.
        return tuple([x.detach() for x in pending.waits.pop()()])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        check_first_order()
        ctx.pending.waits.append(ctx.pending.backward.start(gradients))
        return None, ctx.nothing


whole = compat.apply_directly(_Whole)
_start, _finish = compat.apply_directly(_Start), compat.apply_directly(_Finish)


def forward_only(forward: Runner, backward: None, *tensors: torch.Tensor) -> Tensors:
    return forward(tensors)


def start(forward: Runner, backward: Runner | None, *tensors: torch.Tensor) -> tuple[Any]:
    pending = PendingCollective(forward, backward)
    return ((pending, _start(pending, *tensors)),)


def finish(forward: Runner, backward: Runner | None, *handles: Any) -> Tensors:
    """The ranks of a simulated group all hold one handle."""
    return _finish(*handles[0])

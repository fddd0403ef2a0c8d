"""Runs a checkpointed region without saving anything, and runs it again in backward.

PyTorch's own checkpoint recomputes when a saved tensor is first needed. A rank with an empty shard may save
none, and would then skip the region's collectives.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.communication.backend import Backend
from shardlang.communication.local_transfer import check_first_order
from shardlang.communication.selective import Kept
from shardlang.graph.source_map import point_anomalies_at_user


@attrs.frozen(eq=False)
class Checkpoint:
    """One rank's region. It is given the call's random streams, and then its input tensors."""

    backend: Backend
    function: Callable[..., Any]
    differentiable: tuple[bool, ...]
    """For each output."""
    selective: bool = False
    """Whether the function is also given a `Kept`, in front of its tensors."""

    def callees(self) -> list[Any]:
        """What its generated code refers to, its steps among them."""
        return [self.function.__globals__.get(name) for name in self.function.__code__.co_names]

    def __call__(self, given: Sequence[Any]) -> Sequence[torch.Tensor]:
        return recomputed(self.backend.run, [self], [given])[0]


def _regroup(flat: Sequence[Any], counts: Sequence[int]) -> list[Sequence[Any]]:
    return [flat[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(counts)])]


def recomputed(together: Callable[..., Any], regions: Sequence[Checkpoint], given: Sequence[Any]) -> list[Any]:
    """The outputs of some local ranks' regions. `together` is `Backend.run` for those ranks."""
    streams, counts = given[0][0], [len(args) - 1 for args in given]
    kept = [[Kept()] if region.selective else [] for region in regions]

    def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = [(streams, *own, *args) for own, args in zip(kept, _regroup(tensors, counts))]
        return [out for outputs in together([region.function for region in regions], inputs) for out in outputs]

    flags = [flag for region in regions for flag in region.differentiable]
    outputs = _Recompute.apply(
        run, flags, list(itertools.chain(*kept)), *(tensor for args in given for tensor in args[1:])
    )
    return _regroup(outputs, [len(region.differentiable) for region in regions])


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Any, differentiable: Sequence[bool], kept: Sequence[Kept], *tensors: torch.Tensor
    ) -> Any:
        ctx.run, ctx.leaves = run, [tensor.is_leaf for tensor in tensors]
        ctx.set_materialize_grads(False)
        # Two outputs may be one tensor at run time, and only one of them have a gradient.
        outputs = [out.detach() for out in run(tensors)]
        ctx.kept, ctx.counts = kept, [len(tensors), *(len(own.tensors) for own in kept)]
        ctx.save_for_backward(*tensors, *(tensor for own in kept for tensor in own.tensors))
        for own in kept:
            own.tensors, own.recomputing = (), True
        ctx.mark_non_differentiable(*(out for out, flag in zip(outputs, differentiable) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        check_first_order()
        given, *results = _regroup(ctx.saved_tensors, ctx.counts)
        tensors = [t.detach().requires_grad_(flag) for t, flag in zip(given, ctx.needs_input_grad[3:])]
        for own, saved in zip(ctx.kept, results):
            own.tensors = saved
        start = compat.autograd_clock()
        with torch.enable_grad(), compat.without_autocast():
            pairs = [(out, g) for out, g in zip(ctx.run(tensors), gradients) if g is not None and out.requires_grad]
        for own in ctx.kept:
            own.tensors = ()
        if torch.is_anomaly_enabled():
            point_anomalies_at_user([out for out, _ in pairs], start)
        torch.autograd.backward([out for out, _ in pairs], [g for _, g in pairs])
        # Ops differ in whether they pass a None on, and ranks with empty shards run other ops.
        for tensor, leaf in zip(tensors, ctx.leaves):
            if tensor.requires_grad and tensor.grad is None and not leaf:
                tensor.grad = torch.zeros_like(tensor)
        return None, None, None, *(tensor.grad for tensor in tensors)


def anchored(outputs: Sequence[Sequence[torch.Tensor]]) -> list[Sequence[torch.Tensor]]:
    """Each local rank's outputs, for a call that one of PyTorch's own checkpoints is wrapped around.

    Each saves one more tensor, the last in forward and the first that backward needs. So every rank starts to
    recompute at the same point, and none stops early before a collective.
    """
    return [[_Anchor.apply(out) if getattr(out, "requires_grad", False) else out for out in rank] for rank in outputs]


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x.new_empty(0))
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        _ = ctx.saved_tensors
        return gradient

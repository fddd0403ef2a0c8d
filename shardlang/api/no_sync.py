"""`no_sync`, and the hook with which an optimiser's step sums what it has left pending."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardlang.api.values import outside_a_trace
from shardlang.runtime.pending_gradients import Block, in_no_sync, in_use, reduce_pending
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.unreduced import Unreduced, sums_are_pending


@contextlib.contextmanager
def no_sync() -> Iterator[None]:
    """Calls and backwards within this leave the gradients of `Sharded` weights as pending sums.

    Reading a weight's `.grad` then sends nothing, and gives a `P` value. The next backward outside the block sums them,
    and so do an optimiser's step and `sl.clip_grad_norm_`. Every rank must enter it alike.
    """
    outside_a_trace("no_sync")
    with entered(Block()):
        yield


@contextlib.contextmanager
def entered(block: Block) -> Iterator[None]:
    """Within another block, this changes nothing."""
    before = in_no_sync.get()
    in_use[id(block)] = block
    in_no_sync.set(before or block)
    try:
        yield
    finally:
        in_no_sync.set(before)
        del in_use[id(block)]


def _reduce_for(optimizer: torch.optim.Optimizer) -> None:
    if not in_use:
        return
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    if any(type(tensor) is not Sharded and type(tensor.grad) is Unreduced for tensor in tensors):
        raise sums_are_pending("An optimiser of bare shards cannot step with a gradient")
    reduce_pending(tensor for tensor in tensors if type(tensor) is Sharded)


def _reduce_before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """`args` begin with the optimiser. A step with a closure makes its gradients there, and so sums them after it."""
    if torch.compiler.is_compiling():
        return None
    _reduce_for(optimizer)
    closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
    if not callable(closure) or not any(type(x) is Sharded for g in optimizer.param_groups for x in g["params"]):
        return None

    @functools.wraps(closure)
    def then_reduce(*given: Any, **keywords: Any) -> Any:
        loss = closure(*given, **keywords)
        _reduce_for(optimizer)
        return loss

    return (args, {**kwargs, "closure": then_reduce}) if "closure" in kwargs else ((args[0], then_reduce), kwargs)


register_optimizer_step_pre_hook(_reduce_before_step)

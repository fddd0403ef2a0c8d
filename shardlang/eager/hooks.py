"""Gradient hooks. A hook gets the whole gradient as one `Sharded`, once.

On a real rank that is a hook on the one shard. Simulated ranks get their gradients at different times, so their hooks
wait for all of them.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from shardlang import compat
from shardlang.errors import refuse
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.wrapper_autograd import is_joined

Gradients = Sequence[torch.Tensor | None]


def _hooked(like: Sharded, hooks: Any, gradients: Gradients) -> Gradients:
    """The shards' gradients after some hooks. `like` gives their layout and shapes."""
    if not hooks or all(gradient is None for gradient in gradients):
        return gradients
    shards = [torch.zeros_like(s, device=like.spec.device) if g is None else g for s, g in zip(like.shards, gradients)]
    gradient = like.cotangent(shards)
    for hook in list(hooks):
        if (changed := hook(gradient)) is not None:
            gradient = like.cotangent(like.seeds(changed))
    return gradient.shards


def _without_data(x: Sharded) -> Sharded:
    """What a hook keeps of its value, so that it holds no memory and makes no reference cycle."""
    return Sharded(x.mesh, x.spec, [torch.empty_like(shard, device="meta") for shard in x.shards])


class SimulatedHooks:
    """The hooks of one value whose ranks are all in this process."""

    def __init__(self, x: Sharded) -> None:
        self.before: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self.after: collections.OrderedDict[int, Any] = collections.OrderedDict()
        """The hooks that see the gradient, and those that run once it has been added to `grad`."""
        self._arrived: dict[int, dict[int, torch.Tensor]] = {}
        """The ranks' gradients so far, for each backward pass. One may run inside another, or fail half way."""
        self._handles: list[RemovableHandle] = []
        self.attach(x)

    def attach(self, x: Sharded) -> None:
        """Listens to the autograd nodes that the value's shards have now."""
        self._like, self._value = _without_data(x), weakref.ref(x)
        for handle in self._handles:
            handle.remove()
        if not x.is_leaf:
            if not is_joined(x.shards):
                advice = "Register it on the pieces, or on the result of an op such as clone()."
                raise refuse("On a simulated mesh, a hook cannot go on a value that sl.from_local has made.", advice)
            node: Any = next(shard.grad_fn for shard in x.shards if shard.grad_fn is not None)
            node.register_prehook(lambda gradients: tuple(self.run(gradients)))
            return
        # A leaf's accumulator lives only as long as something holds it.
        self._accumulators = [torch.autograd.graph.get_gradient_edge(shard).node for shard in x.shards]
        self._handles = [
            node.register_prehook(functools.partial(_arrive, weakref.ref(self), rank))
            for rank, node in enumerate(self._accumulators)
        ]

    def run(self, gradients: Gradients) -> Gradients:
        return _hooked(self._like, self.before.values(), gradients)

    def arrive(self, rank: int, gradient: torch.Tensor) -> None:
        backward = compat.graph_task_id()
        if not (arrived := self._arrived.setdefault(backward, {})):
            # A rank with a ragged piece may get no gradient.
            compat.at_end_of_backward(functools.partial(self._accumulate, backward))
        arrived[rank] = gradient
        if len(arrived) == len(self._accumulators):
            self._accumulate(backward)

    def _accumulate(self, backward: int) -> None:
        if not (arrived := self._arrived.pop(backward, None)):
            return
        gradients = self.run([arrived.get(rank) for rank in range(len(self._accumulators))])
        for node, gradient in zip(self._accumulators, gradients):
            shard: Any = node.variable  # type: ignore[attr-defined]
            if gradient is not None:
                shard.grad = (
                    torch.empty_like(shard).copy_(gradient) if shard.grad is None else shard.grad.add_(gradient)
                )
        for hook in list(self.after.values()):
            hook(self._value())


def _arrive(reference: Callable[[], SimulatedHooks | None], rank: int, gradients: Gradients) -> Gradients:
    """Holds one rank's gradient back from autograd's own accumulation."""
    hooks = reference()
    if hooks is None or gradients[0] is None or not (hooks.before or hooks.after):
        return gradients
    hooks.arrive(rank, gradients[0])
    return (None,)


def _add_simulated(x: Sharded, phase: str, hook: Callable[..., Any]) -> RemovableHandle:
    if not x.requires_grad:
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    if x.gradient_hooks is None:
        x.gradient_hooks = SimulatedHooks(x)
    hooks = getattr(x.gradient_hooks, phase)
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def register_hook(x: Sharded, hook: Callable[[Sharded], Any]) -> RemovableHandle:
    if len(x.shards) > 1:
        return _add_simulated(x, "before", hook)
    like = _without_data(x)
    return x.local.register_hook(lambda gradient: _hooked(like, [hook], [gradient])[0])


def register_post_accumulate_grad_hook(x: Sharded, hook: Callable[[Any], None]) -> RemovableHandle:
    if len(x.shards) > 1 and x.is_leaf:
        return _add_simulated(x, "after", hook)
    reference = weakref.ref(x)
    return x.shards[0].register_post_accumulate_grad_hook(lambda _: hook(reference()))


def retain_grad(x: Sharded) -> None:
    for shard in x.shards:
        shard.retain_grad()

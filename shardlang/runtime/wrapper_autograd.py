"""The autograd nodes between a `Sharded` and its shards.

Gradients flow through the shards, which a `shard_fn` takes directly. C++ autograd sees only the wrapper around them, as
when a user's `autograd.Function` is given one. So a node leads from the shards to the wrapper, and where such a
function has returned a wrapper, the opposite node leads from it to its shards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.communication.local_transfer import check_first_order

Shards = list[torch.Tensor]


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wrapper: list[torch.Tensor], to_shards: Any, *shards: torch.Tensor) -> torch.Tensor:
        ctx.to_shards = to_shards
        # The wrapper is hidden in a list. Autograd then records this node on that very object, not on a view of it.
        return wrapper.pop()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        check_first_order()
        return None, None, *ctx.to_shards(gradient)


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wrapper: torch.Tensor, shards: Shards, to_wrapper: Any) -> Any:
        ctx.to_wrapper = to_wrapper
        return tuple(shard.detach() for shard in shards)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        check_first_order()
        return ctx.to_wrapper(gradients), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *shards: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        aliases = tuple(shard.detach() for shard in shards)
        ctx.mark_non_differentiable(*(alias for alias, shard in zip(aliases, shards) if not shard.requires_grad))
        return aliases

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return gradients


_wrap, _unwrap, _join = map(compat.apply_directly, (_Wrap, _Unwrap, _Join))


def _recorded(apply: Callable[..., Any], *args: Any) -> Any:
    """These nodes only restate a history that exists, so they are recorded under `no_grad` too."""
    if torch.is_grad_enabled():
        return apply(*args)
    with torch.enable_grad():
        return apply(*args)


def link_wrapper(wrapper: torch.Tensor, shards: Shards, to_shards: Callable[[Any], Sequence[torch.Tensor]]) -> None:
    """Gives a wrapper the history of its shards. `to_shards` cuts its gradient into theirs."""
    _recorded(_wrap, [wrapper], to_shards, *shards)


def link_shards(wrapper: torch.Tensor, shards: Shards, to_wrapper: Callable[[Any], torch.Tensor]) -> Shards:
    """Aliases of the shards that have the wrapper's history. `to_wrapper` joins their gradients into one value."""
    return list(_recorded(_unwrap, wrapper, shards, to_wrapper))


def joined(shards: Shards) -> Shards:
    """Aliases of simulated ranks' shards that come from one node, so that a hook finds all their gradients at once."""
    return list(_recorded(_join, *shards))


def is_joined(shards: Shards) -> bool:
    return any(isinstance(shard.grad_fn, getattr(_Join, compat.CONTEXT_CLASS)) for shard in shards)

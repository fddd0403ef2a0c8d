"""`value_and_grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang import trees
from shardlang.api.parameters import shards_of
from shardlang.errors import public, refuse
from shardlang.runtime.sharded import Sharded
from shardlang.signatures.body import is_tensor
from shardlang.tracing.builder import active


def value_and_grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Any:
    """A function that returns `(value, grads)`, with `grads` shaped like the argument at `argnums`.

    `fn` returns a scalar, or with `has_aux` a pair of a scalar and anything else. Along a `V` axis the gradient is
    that of the sum of the pieces. A leaf that cannot have a gradient gets None, and no `.grad` is touched.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @public
    @functools.wraps(fn, updated=())
    def with_gradients(*args: Any, **kwargs: Any) -> Any:
        if active.trace is not None:
            raise refuse("value_and_grad cannot be called inside a shard_fn.", "Wrap the shard_fn instead.")
        if any(not -len(args) <= position < len(args) for position in positions):
            raise refuse(f"argnums is {argnums}, but the call has {len(args)} positional arguments.")
        leaves: dict[int, Any] = {}

        def track(leaf: Any) -> Any:
            if not is_tensor(leaf) or not (leaf.dtype.is_floating_point or leaf.dtype.is_complex):
                return leaf
            return leaves.setdefault(id(leaf), leaf.detach().requires_grad_())

        tracked = list(args)
        for position in positions:
            tracked[position] = trees.map_leaves(track, args[position])
        with torch.enable_grad():
            returned = fn(*tracked, **kwargs)
        found = _gradients(returned[0] if has_aux else returned, leaves)
        grads = [trees.map_leaves(lambda leaf: found.get(id(leaf)), args[position]) for position in positions]
        value = trees.map_leaves(lambda leaf: leaf.detach() if is_tensor(leaf) else leaf, returned)
        return value, grads[0] if isinstance(argnums, int) else tuple(grads)

    return with_gradients


def _gradients(value: Any, leaves: dict[int, Any]) -> dict[int, Any]:
    if not is_tensor(value):
        advice = "Return one scalar, or pass has_aux=True and return (scalar, anything)."
        raise refuse(f"value_and_grad needs a scalar, but the function returns a {type(value).__name__}.", advice)
    inputs = [shard for leaf in leaves.values() for shard in shards_of(leaf)]
    seeds = value.seeds(None) if isinstance(value, Sharded) else None
    if value.requires_grad and inputs:
        flat = iter(torch.autograd.grad(shards_of(value), inputs, seeds, materialize_grads=True))
    else:
        flat = map(torch.zeros_like, inputs)
    return {
        key: leaf.cotangent([next(flat) for _ in leaf.shards]) if isinstance(leaf, Sharded) else next(flat)
        for key, leaf in leaves.items()
    }

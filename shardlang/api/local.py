"""`local`, which runs a function eagerly on each rank's pieces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardlang import trees
from shardlang.api.eager_bodies import EagerBody
from shardlang.api.shard_fn import ShardFn, shard_fn
from shardlang.errors import public, refuse
from shardlang.runtime.sharded import Sharded
from shardlang.signatures.body import is_tensor
from shardlang.tracing.builder import active
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.closures import Closure
from shardlang.tracing.eager_ops import trace_local


@public
def local(fn: Callable[..., Any], *, out_like: Any) -> Callable[..., Any]:
    """Returns a function that runs `fn` eagerly on each rank's pieces, where shapes and branches may follow values.

    Its results are `V` along every axis on which an argument is. `fn` may call `sl.all_to_all` with `counts`, and all
    ranks of an axis must make the same such calls.

    Args:
        out_like: A tensor with the shape and dtype of the result, or a pytree of them for several results. It may be
            on the meta device. Or a function that maps the arguments to those.
    """
    if not callable(fn):
        raise refuse(f"sl.local takes a function, but got a {type(fn).__name__}.")

    @public
    def call(*args: Any, **kwargs: Any) -> Any:
        if active.trace is not None:
            return _traced(fn, out_like(*args, **kwargs) if callable(out_like) else out_like, args, kwargs)
        if any(isinstance(leaf, Sharded | DTensor) for leaf in trees.leaves((args, kwargs))):
            # A shard_fn that is given a meta tensor can only plan, so replace those in `out_like`.
            return _on_mesh(fn, trees.map_leaves(_without_meta, out_like), args, kwargs)
        return fn(*args, **kwargs)

    return call


def _without_meta(leaf: Any) -> Any:
    return torch.empty((), dtype=leaf.dtype).expand(leaf.shape) if type(leaf) is torch.Tensor else leaf


def _local(fn: Callable[..., Any], out_like: Any, args: Any, kwargs: Any) -> Any:
    return local(fn, out_like=out_like)(*args, **kwargs)


_local.__name__ = "local"
_on_mesh = ShardFn(shard_fn(_local)._body, warns=False)


class _Region:
    """The target of a `LocalCall`. The call's arguments are bound into the closure, so `tensors` includes them."""

    def __init__(self, body: EagerBody) -> None:
        self.body = body

    def __call__(self, peers: Any, *tensors: torch.Tensor) -> list[torch.Tensor]:
        results = list(trees.leaves(self.body.call((), {}, tensors, peers)))
        if others := [type(result).__name__ for result in results if not is_tensor(result)]:
            what = f"The function of sl.local returns a {others[0]}, and can return only tensors."
            raise refuse(what, source=self.body.closure.source)
        if any(isinstance(result, Sharded | DTensor) for result in results):
            raise self.body.found_sharded()
        return results


@unobserved
def _traced(fn: Callable[..., Any], out_like: Any, args: Any, kwargs: Any) -> Any:
    trace, likes = active.trace, list(trees.leaves(out_like))
    assert trace is not None
    if not likes or not all(map(is_tensor, likes)):
        advice = 'Pass a tensor like each result, such as torch.empty(shape, dtype=dtype, device="meta").'
        raise refuse("The out_like of sl.local must be a tensor, or a pytree of tensors.", advice)
    given = list({id(leaf): leaf for leaf in trees.leaves((args, kwargs)) if is_tensor(leaf)}.values())
    if not given:
        raise refuse("sl.local needs a tensor among its arguments, whose type says on which ranks it runs.")
    closure = Closure(functools.partial(fn, *args, **kwargs), bool(trace.sizes.symbols))
    body = functools.partial(EagerBody, "local", trace.mesh, closure)
    forms = [(tuple(like.shape), like.dtype) for like in likes]
    results = iter(trace_local(trace, closure, lambda tensors: _Region(body(tensors)), given, forms))
    return trees.map_leaves(lambda _: next(results), out_like)

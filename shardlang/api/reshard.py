"""`reshard`, `reinterpret` and `typeof`, inside and outside a `shard_fn`."""

from __future__ import annotations

import functools
from typing import Any

from shardlang import trees
from shardlang.api.entering import is_tensor
from shardlang.api.shard_fn import ShardFn, builtin
from shardlang.api.signature import parse_tree
from shardlang.api.values import as_sharded, resharded
from shardlang.errors import Source, refuse
from shardlang.language.placement import Placement
from shardlang.language.types import Type
from shardlang.runtime.mesh import Mesh, current_mesh
from shardlang.runtime.sharded import Sharded
from shardlang.tracing import retyping
from shardlang.tracing.builder import active
from shardlang.tracing.lifting import lift


def reshard(x: Any, type: Any, mesh: Mesh | None = None) -> Any:
    """The same value in another layout. An axis that `type` leaves out stays as it is.

    `x` may be a pytree, with one type or a pytree prefix of types. It is differentiable.
    """
    trace = active.trace
    if mesh is not None:
        raise refuse("sl.reshard cannot move a value to another mesh yet.")

    def change(leaf: Any, wanted: Type | None, path: str) -> Any:
        if not is_tensor(leaf) or wanted is None:
            return leaf
        if trace is not None:
            trace.source = Source.here()
            return retyping.enforce(trace, lift(trace, leaf), wanted, "sl.reshard", "sl.reshard cannot take {} to {}.")
        if not isinstance(leaf, Sharded) and current_mesh() is None:
            return leaf
        return resharded(as_sharded(leaf), wanted, path)

    return trees.map_with_prefix(change, x, parse_tree(type), "x")


def typeof(x: Any) -> Type:
    """The type of a value; inside a `shard_fn`, the type that it has so far."""
    if not is_tensor(x):
        raise refuse(f"sl.typeof takes a tensor, but got a {type(x).__name__}.")
    if active.trace is not None:
        return lift(active.trace, x).sharding.type
    return as_sharded(x).type if isinstance(x, Sharded) or current_mesh() else Type()


def _reinterpret(x: Any, wanted: Type, size: int | None) -> Any:
    trace = active.trace
    if trace is None:
        return x
    trace.source = Source.here()
    return retyping.reinterpret(trace, lift(trace, x), wanted, size)


def reinterpret(x: Any, type: str | Type, size: int | None = None) -> Any:
    """The same local data with another meaning, without communication in forward.

    It reads `V` pieces as the terms of a `P` sum, or as the `S(d)` chunks of a dimension of global `size`.
    It reads `S` chunks, and `R` or `I` copies, as `V` pieces.
    """
    wanted = Type.of(type)
    if active.trace is not None:
        return _reinterpret(x, wanted, size)
    pending = x.spec.layout.axes("P") if isinstance(x, Sharded) else ()
    return _outside(wanted, pending)(x, wanted, size)


@functools.lru_cache(maxsize=256)
def _outside(wanted: Type, pending: tuple[str, ...]) -> ShardFn:
    kept = {axis.casefold(): Placement("P") for axis in pending}
    kept |= {axis.casefold(): placement for axis, placement in wanted.entries if placement.kind == "P"}
    return builtin(_reinterpret, Type(kept.items()))

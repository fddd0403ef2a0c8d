"""Tools for looking inside a running `shard_fn`."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardlang import compat, trees
from shardlang.api.dtensors import from_dtensor
from shardlang.errors import public, refuse
from shardlang.runtime.sharded import Sharded
from shardlang.tracing import effects
from shardlang.tracing.builder import active
from shardlang.tracing.call_hook import unobserved

__all__ = ["print"]


@public
@unobserved
def print(fmt: str, /, *args: Any, **kwargs: Any) -> None:
    """Prints `fmt.format(*args, **kwargs)` with the tensors' values, in every call of the function that it stands in.

    A split value is gathered and a pending sum is reduced, so every rank must make the call. The mesh's first rank
    prints. If a value is `V`, each rank along those axes prints its own piece, after its coordinates.
    """
    effects.check_format(fmt, args, kwargs)
    if active.trace is None:
        _print_now(fmt, (args, kwargs))
    elif not compat.in_plain_eager():
        # Otherwise it stands in a custom op that is being probed, and will print when that runs.
        effects.trace_print(active.trace, fmt, args, kwargs)


def _print_now(fmt: str, arguments: Any) -> None:
    arguments = trees.map_leaves(_whole, arguments)
    values = [leaf for leaf in trees.leaves(arguments) if isinstance(leaf, Sharded)]
    if not values:
        return effects.print_on_rank(fmt, arguments, {}, ())
    backend = values[0].mesh.backend
    if any(value.mesh != values[0].mesh for value in values):
        raise refuse("sl.debug.print got values on different meshes.", "Print each by itself.")
    varying = backend.shape.real([axis for value in values for axis in value.spec.layout.axes("V")])
    for index, coords in enumerate(backend.coords):
        own = trees.map_leaves(lambda x, index=index: x.shards[index] if isinstance(x, Sharded) else x, arguments)  # type: ignore[misc]
        effects.print_on_rank(fmt, own, coords, varying)


def _whole(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    with torch.no_grad():
        x = compat.unbatched(leaf)[0]
        x = from_dtensor(x) if isinstance(x, DTensor) else x
        if isinstance(x, Sharded):
            x = x.in_layout(x.spec.layout.with_kind(x.spec.layout.axes("SPA"), "I"))
        return x.detach()

"""Arithmetic on `Sharded` values outside a `shard_fn`, and their use inside one that closes over them."""

from __future__ import annotations

import functools
import numbers
from typing import Any

import torch

from shardlang.api.shard_fn import ShardFn, builtin
from shardlang.errors import refuse
from shardlang.language.placement import Placement
from shardlang.language.types import Type
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec
from shardlang.tracing.builder import active
from shardlang.tracing.lifting import lift

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "neg": "-"}


def _traced(x: Sharded) -> Any:
    return None if active.trace is None else lift(active.trace, x)


def _operate(name: str, x: Any, *other: Any) -> Any:
    return getattr(x, name)(*other)


@functools.cache
def _operation(pending: tuple[str, ...]) -> ShardFn:
    """A sum stays pending on the axes where `x` has one."""
    return builtin(_operate, Type((axis, Placement("P")) for axis in pending))


def _arithmetic(name: str, x: Sharded, *other: Any) -> Any:
    if active.trace is not None:
        return getattr(_traced(x), name)(*(_traced(o) if isinstance(o, Sharded) else o for o in other))
    symbol = _SYMBOLS.get(name.strip("_").removeprefix("r"))
    if symbol is None:
        raise refuse(f"{name.strip('_')} cannot take a Sharded here.", "Compute it inside a shard_fn, or take .full().")
    if not all(isinstance(o, Sharded | torch.Tensor | numbers.Number) for o in other):
        return NotImplemented
    if not any(isinstance(o, Sharded | torch.Tensor) for o in other) and "P" not in x.spec.layout.kinds:
        # A number changes from step to step, and needs no trace.
        shards = [getattr(shard, name)(*other) for shard in x.shards]
        return Sharded(
            x.mesh, Spec.of(x.spec.backend, x.spec.layout, x.spec.shapes, shards[0].dtype, x.spec.device), shards
        )
    operation = _operation(x.spec.layout.axes("P"))
    if moved := [c.kind for c in operation.plan(name, x, *other).collectives if c.phase == "forward"]:
        types = " and ".join(str(o.type) if isinstance(o, Sharded) else "a whole value" for o in (x, *other))
        what = f"{symbol} on {types} needs a collective ({moved[0]}), and operators never communicate."
        raise refuse(what, "Use sl.reshard first, or do it inside a shard_fn.")
    return operation(name, x, *other)


Sharded._arithmetic = staticmethod(_arithmetic)
Sharded._traced = staticmethod(_traced)

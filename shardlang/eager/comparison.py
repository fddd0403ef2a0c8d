"""`==` and `!=`. They are elementwise, and yet `w in [a, b]` works.

Where the truth of the result would raise on tensors, it is the answer to `a is b`.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch

from shardlang.errors import ShardTypeError
from shardlang.runtime.sharded import Sharded, wrap
from shardlang.runtime.spec import Spec
from shardlang.tracing.builder import active


def _comparable(x: Sharded, other: Any) -> bool:
    if not isinstance(other, torch.Tensor):
        return isinstance(other, int | float | complex) or hasattr(other, "__array_priority__")
    if isinstance(other, Sharded) and other.mesh != x.mesh:
        return False
    shapes = other.spec.shapes if isinstance(other, Sharded) else [other.shape] * len(x.spec.shapes)
    sizes = (pair for a, b in zip(x.spec.shapes, shapes) for pair in zip(reversed(a), reversed(b)))
    return all(a == b or 1 in (a, b) for a, b in sizes)


def _deferred(op: Any, x: Sharded, other: Sharded) -> Sharded:
    """A comparison that must communicate, put off until its elements are read. A search in a list never reads them."""
    layout = x.spec.layout.with_kind(x.spec.layout.axes("RP"), "I")
    spec = Spec.of(x.spec.backend, layout, x.spec.shapes, torch.bool, x.spec.device)
    operands = [wrap(t.mesh, t.spec, [shard.detach().clone() for shard in t.shards]) for t in (x, other)]
    blanks = [torch.empty_like(shard, dtype=torch.bool) for shard in x.shards]

    def compute(value: Sharded) -> list[torch.Tensor]:
        if active.trace is not None:
            return blanks
        value.shards = op(*(operand.in_layout(layout) for operand in operands)).shards
        del value.compute_shards
        return value.shards

    result = wrap(x.mesh, spec, blanks)
    result.defer(compute)
    return result


def _compare(op: Any, x: Sharded, other: Any, identity: bool) -> Any:
    if active.trace is not None:
        return op(x, other)
    if not _comparable(x, other):
        return identity
    result: Any = identity
    layouts = {t.spec.layout for t in (x, other) if isinstance(t, Sharded)}
    apart = (
        isinstance(other, Sharded) and other.spec.shapes == x.spec.shapes and (len(layouts) > 1 or x.spec.is_pending)
    )
    if apart and math.prod(x.spec.shapes[0]) > 1 and not any(layout.axes("V") for layout in layouts):
        result = _deferred(op, x, other)
    elif isinstance(other, Sharded):
        # Pieces cannot be compared with a split value, and an abstract mesh computes nothing.
        with contextlib.suppress(ShardTypeError):
            result = op(x, other)
    else:
        return op(x, other)
    if isinstance(result, Sharded):
        spec = result.spec
        unreadable = spec.layout.mesh.real(spec.layout.axes("SAV" if len(spec.shapes) > 1 else "SA"))
        if math.prod(spec.shapes[0]) != 1 or spec.device.type == "meta" or unreadable:
            vars(result)["truth"] = identity
    return result


def equal(x: Sharded, other: Any) -> Any:
    return _compare(torch.eq, x, other, x is other)


def not_equal(x: Sharded, other: Any) -> Any:
    return _compare(torch.ne, x, other, x is not other)

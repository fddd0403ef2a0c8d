"""The commonest shapes of rule: an op works within some dimensions, and all the others are a batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from shardlang.rules.factoring import Call, Factor, Factoring, Local, Solution, dims_of, trailing
from shardlang.rules.table import ops_named, rule_for


def along(call: Call, dims: int | Sequence[int], **options: Any) -> Factoring:
    """An op that works within `dims` of its first operand, and whose results keep every dimension."""
    every = range(call.x.ndim)
    whole: Collection[int] = dims_of(dims, call.x.ndim) if dims != [] else ()
    return Factoring({call.x: every}, [every] * len(call.results), whole=whole, **options)


def in_last(call: Call, operands: Sequence[int], results: Sequence[int], **options: Any) -> Factoring | None:
    """An op that works within the last so many dimensions of each tensor, and broadcasts the others."""

    def factors(ndim: int, own: int) -> list[Factor]:
        return [*trailing(ndim - own), *[None] * min(own, ndim)]

    if len(call.operands) > len(operands) or len(call.results) > len(results):
        return None
    inputs = {operand: factors(operand.ndim, own) for operand, own in zip(call.operands, operands)}
    outputs = [factors(result.ndim, own) for result, own in zip(call.results, results)]
    # A result that lacks the batch is a placeholder for one that was not asked for, and no sum.
    batch = {factor for fs in inputs.values() for factor in fs if factor is not None}
    whole = [f for f in batch if any(f not in fs and 0 not in r.shape for fs, r in zip(outputs, call.results))]
    return Factoring(inputs, outputs, whole=whole, **options)


def on_packed(op: Any, *args: Any) -> Any:
    def pack(x: Any) -> Any:
        loose = isinstance(x, torch.Tensor) and (x.storage_offset() or not x.is_contiguous())
        return x.clone(memory_format=torch.contiguous_format) if loose else x

    return op(*map(pack, args))


def packed(call: Call) -> Callable[[Solution], Local]:
    """For an op that makes demands on strides, which a shard may not meet though the whole tensor does."""
    return lambda _: Local(on_packed, (call.op, *call.given.args))


def batched(names: str, operands: Sequence[int], results: Sequence[int], linear: bool = False) -> None:
    """Gives the named aten ops the rule `in_last`. With `linear`, they pass on a pending sum in the first operand."""
    rule_for(*ops_named(names))(lambda call: in_last(call, operands, results, linear=call.operands[:linear]))

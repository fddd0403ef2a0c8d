"""Helpers for the most common kind of rule: the op works within some dimensions, and the rest are a batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from shardlang.rules.factoring import Call, Factor, Factoring, Local, Solution, dims_of, trailing
from shardlang.rules.table import ops_named, rule_for


def along(call: Call, dims: int | Sequence[int], **options: Any) -> Factoring:
    """The rule for an op that needs `dims` of its first operand whole, and whose results keep every dimension."""
    every = range(call.x.ndim)
    whole: Collection[int] = dims_of(dims, call.x.ndim) if dims != [] else ()
    return Factoring({call.x: every}, [every] * len(call.results), whole=whole, **options)


def in_last(call: Call, operands: Sequence[int], results: Sequence[int], **options: Any) -> Factoring | None:
    """The rule for an op that needs each tensor's last few dimensions whole, and broadcasts over the others.

    `operands` and `results` give the number of those dimensions for each tensor.
    """

    def factors(ndim: int, own: int) -> list[Factor]:
        return [*trailing(ndim - own), *[None] * min(own, ndim)]

    if len(call.operands) > len(operands) or len(call.results) > len(results):
        return None
    inputs = {operand: factors(operand.ndim, own) for operand, own in zip(call.operands, operands)}
    outputs = [factors(result.ndim, own) for result, own in zip(call.results, results)]
    # A result without the batch dimensions is a placeholder for an output that was not requested. It is not a sum over
    # the batch.
    batch = {factor for fs in inputs.values() for factor in fs if factor is not None}
    whole = [f for f in batch if any(f not in fs and 0 not in r.shape for fs, r in zip(outputs, call.results))]
    return Factoring(inputs, outputs, whole=whole, **options)


def on_packed(op: Any, *args: Any) -> Any:
    def pack(x: Any) -> Any:
        loose = isinstance(x, torch.Tensor) and (x.storage_offset() or not x.is_contiguous())
        return x.clone(memory_format=torch.contiguous_format) if loose else x

    return op(*map(pack, args))


def packed(call: Call) -> Callable[[Solution], Local]:
    """A `local` call that first makes its operands contiguous. A shard may lack the strides that the op requires."""
    return lambda _: Local(on_packed, (call.op, *call.given.args))


def batched(names: str, operands: Sequence[int], results: Sequence[int], linear: bool = False) -> None:
    """Gives the named aten ops the rule `in_last`. Set `linear` if they are linear in their first operand."""
    rule_for(*ops_named(names))(lambda call: in_last(call, operands, results, linear=call.operands[:linear]))

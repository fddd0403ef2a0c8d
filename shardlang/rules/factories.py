"""Ops that read only the shape, dtype and device of their operand."""

from __future__ import annotations

import torch

from shardlang.rules.factoring import Call, Factoring
from shardlang.rules.table import aten, rule_for


@rule_for(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like)
@rule_for(aten.rand_like, aten.randn_like, aten.randint_like)
def like(call: Call) -> Factoring:
    dims = range(call.x.ndim)
    return Factoring({call.x: dims}, [dims], unread=[call.x])


@rule_for(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided)
def new(call: Call) -> Factoring:
    return Factoring({}, [[None] * call.out.ndim], unread=[call.x])


def part_of_arange(held: torch.Tensor, start: int, step: int, dtype: torch.dtype) -> torch.Tensor:
    """The elements of an `arange` of integers at the indices that a rank holds."""
    return (held * step + start).to(dtype)

"""Ops that make a tensor, and read at most the shape, dtype and device of an operand."""

from __future__ import annotations

import torch

from shardlang.rules.factoring import Args, Call, Factoring
from shardlang.rules.table import aten, rewrite_for, rule_for

# Uninitialised memory would make replicas differ, so these give zeros.


@rewrite_for(aten.empty_like.default)
def empty_like(a: Args) -> torch.Tensor:
    return torch.zeros_like(a.self, dtype=a.dtype, layout=a.layout, device=a.device, memory_format=a.memory_format)


@rewrite_for(aten.new_empty.default)
def new_empty(a: Args) -> torch.Tensor:
    return a.self.new_zeros(a.size, dtype=a.dtype, layout=a.layout, device=a.device)


@rewrite_for(aten.empty.memory_format)
def empty(a: Args) -> torch.Tensor:
    zeros = torch.zeros(a.size, dtype=a.dtype, layout=a.layout, device=a.device)
    return zeros.contiguous(memory_format=a.memory_format or torch.contiguous_format)


@rule_for(aten.zeros_like, aten.ones_like, aten.full_like)
@rule_for(aten.rand_like, aten.randn_like, aten.randint_like)
def like(call: Call) -> Factoring:
    dims = range(call.x.ndim)
    return Factoring({call.x: dims}, [dims], unread=[call.x])


@rule_for(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided)
def new(call: Call) -> Factoring:
    return Factoring({}, [[None] * call.out.ndim], unread=[call.x])


def part_of_arange(held: torch.Tensor, start: int, step: int, dtype: torch.dtype) -> torch.Tensor:
    """The elements of an `arange` of integers at the indices that a rank holds."""
    return (held * step + start).to(dtype)

"""Scans, sorting and searching: ops in which the order of elements along a dimension matters."""

from __future__ import annotations

import math
from typing import Any

import torch

from shardlang import compat
from shardlang.rules.batches import along
from shardlang.rules.factoring import Args, Call, Factor, Factoring, dims_of, keeps_groups
from shardlang.rules.reductions import reduced_dims, reduction, widened
from shardlang.rules.table import aten, ops_named, rule_for


@rule_for(aten.cumsum.default)
def cumsum(call: Call) -> Factoring:
    """Over equal chunks, each rank scans its own, and only their totals move."""
    dims = dims_of(call.args.dim, call.x.ndim)
    splits = call.x.layout.splits[dims[0]] if dims else ()
    ways = math.prod(split.ways for split in splits)
    if ways == 1 or 0 in call.x.shape or not keeps_groups(splits, call.x.shape[dims[0]]):
        return along(call, call.args.dim, linear=[call.x])

    def across(a: Args) -> Any:
        (dim,) = dims
        chunks = widened(a.self.to(call.out.dtype)).unflatten(dim, (ways, -1)).cumsum(dim + 1)
        totals = chunks.narrow(dim + 1, -1, 1).narrow(dim, 0, ways - 1).cumsum(dim)
        before = torch.constant_pad_nd(totals, [0, 0] * (totals.ndim - dim - 1) + [1, 0])
        return (chunks + before).flatten(dim, dim + 1).to(call.out.dtype)

    return along(call, [], linear=[call.x], when_split=[(dims, across)])


@rule_for(*ops_named("cumprod cummax cummin logcumsumexp sort argsort topk glu"))
def along_dim(call: Call) -> Factoring:
    return along(call, call.args.dim)


@rule_for(aten.searchsorted, aten.bucketize)
def search(call: Call) -> Factoring:
    values, table = call.args.self, call.get("sorted_sequence") or call.args.boundaries
    dims = range(call.out.ndim)
    rows: list[Factor] = [*range(table.ndim - 1), None]
    return Factoring({operand: dims if operand is values else rows for operand in call.operands}, [dims])


@rule_for(aten.argmax, aten.argmin, aten.max.dim, aten.min.dim)
def first_extreme(call: Call) -> Factoring:
    def across(a: Args) -> Any:
        x, dim = (a.self.flatten(), 0) if a.dim is None else (a.self, a.dim % a.self.ndim)
        best = getattr(x.detach(), f"a{compat.op_name(call.op)[-3:]}")(dim, True)
        places = torch.arange(x.shape[dim], device=x.device).reshape(-1, *[1] * (x.ndim - dim - 1))
        first = torch.where((x == best) | x.isnan(), places, x.shape[dim]).amin(dim, True)
        values = [x.gather(dim, first) if call.out.reaches else best] if len(call.results) == 2 else []
        return [found.reshape(call.out.shape) for found in (*values, first)]

    return reduction(call, across)


@rule_for(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar)
def isin(call: Call) -> Factoring:
    return along(call, [])


@rule_for(aten.quantile, aten.nanquantile)
def quantile(call: Call) -> Factoring:
    kept = reduction(call).results[0]
    result = [*[None] * (call.out.ndim - len(kept)), *kept]
    return Factoring({call.x: range(call.x.ndim)}, [result], whole=reduced_dims(call.args))


@rule_for(aten.histc.default)
def histc(call: Call) -> Factoring:
    # Equal limits stand for the extremes of the data.
    dims = range(call.x.ndim)
    return Factoring({call.x: dims}, [[None]], whole=dims if call.args.min == call.args.max else ())

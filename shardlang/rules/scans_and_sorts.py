"""Scans, sorting and searching: ops in which the order of elements along a dimension matters."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from shardlang import compat
from shardlang.language.chunks import Splits, chunk_size
from shardlang.language.placement import ONE_BLOCK
from shardlang.rules.batches import along
from shardlang.rules.factoring import Args, Call, Factor, Factoring, dims_of
from shardlang.rules.reductions import reduced_dims, reduction, widened
from shardlang.rules.table import aten, local_op, needs_values, ops_named, rewrite_for, rule_for


@local_op("(Tensor self, int dim) -> Tensor")
def cumsum_of_chunk(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.cumsum(dim, dtype=x.dtype)


@local_op("(Tensor self, int dim, Tensor offsets, Tensor chunk) -> Tensor")
def add_offset(x: torch.Tensor, dim: int, offsets: torch.Tensor, chunk: torch.Tensor) -> torch.Tensor:
    """Adds the total of all earlier chunks.

    `chunk` gives each row's chunk number, which is the same for all local rows.
    """
    return x + offsets.index_select(dim, chunk[:1])


@rule_for(cumsum_of_chunk, add_offset)
def within_chunk(call: Call) -> Factoring:
    dims, dim = range(call.x.ndim), call.args.dim
    factors: list[Sequence[Factor]] = [dims, [None if d == dim else d for d in dims], [dim]]
    return Factoring(dict(zip(call.operands, factors)), [dims])


def _chunk_ends(n: int, splits: Splits) -> list[int]:
    """The end index of each chunk that is not empty."""
    sizes = [n]
    for split in splits:
        sizes = [chunk_size(size, split, position) for size in sizes for position in range(split.ways)]
    return list(itertools.accumulate(size for size in sizes if size))


@rule_for(aten.cumsum.default)
def cumsum(call: Call) -> Factoring:
    """Along a split dimension, each rank scans its own chunk, and ranks exchange only their chunks' totals."""
    dims = dims_of(call.args.dim, call.x.ndim)
    splits = call.x.layout.splits[dims[0]] if dims else ()
    if not splits or 0 in call.x.shape or any(split.blocks != ONE_BLOCK for split in splits):
        return along(call, call.args.dim, linear=[call.x])

    def across(a: Args) -> Any:
        dim, device = dims[0], a.self.device
        x = cumsum_of_chunk(widened(a.self.to(call.out.dtype)), dim)
        if ends := _chunk_ends(x.shape[dim], splits)[:-1]:
            last = torch.tensor([end - 1 for end in ends], device=device)
            offsets = F.pad(x.index_select(dim, last).cumsum(dim, dtype=x.dtype), [0, 0] * (x.ndim - dim - 1) + [1, 0])
            x = add_offset(x, dim, offsets, torch.bucketize(torch.arange(x.shape[dim], device=device), last))
        return x.to(call.out.dtype)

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


needs_values("combinations histogram _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors")


def _always_decompose(op: Any) -> None:
    """Always decomposes an op, because it returns a list inside a tuple, which cannot be traced."""
    rewrite_for(op)(lambda a: compat.decompose(op, *vars(a).values()))


for _overload in aten.histogramdd.overloads():
    _always_decompose(getattr(aten.histogramdd, _overload))

"""Writing by index. Along a split dimension, each rank writes only the rows that it holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shardlang.rules.embeddings import held_rows, localise, sum_into_rows
from shardlang.rules.factoring import Args, Call, Factor, Factoring, Local, Operand, Solution, trailing
from shardlang.rules.indexing import MASKS, Indexed, counted_dim, counted_factor, sums_exactly, with_local_arange
from shardlang.rules.table import aten, expansion_for, local_op, rule_for


@local_op("(Tensor self, Tensor?[] indices, Tensor values, bool accumulate, int counted) -> Tensor")
def put_row_by_row(x: torch.Tensor, indices: list[Any], values: torch.Tensor, accumulate: bool, counted: int) -> Any:
    return aten.index_put.default(x, with_local_arange(x, indices, counted), values, accumulate)


@rule_for(put_row_by_row)
def put_rows(call: Call) -> Factoring:
    """In `x[arange(n), y] = values`, each rank writes only its own rows, and needs only its own indices and values."""
    x, indices, values, counted = call.x, call.args.indices, call.args.values, call.args.counted
    dims, rows = Indexed.of(x, indices), counted_factor(x, indices, counted)
    own = [rows if d == counted else d for d in range(x.ndim)]
    factors: dict[Operand, Sequence[Factor]] = {index: trailing(index.ndim) for index in call.operands[1:-1]}
    factors |= {x: own, values: [*[None] * values.ndim, *dims.result][len(dims.result) :]}
    return Factoring(factors, [own], whole=[*dims.taken, *(f for f in dims.picks if f != rows)])


@expansion_for(aten.index_put.default)
def simpler_put(a: Args) -> Any:
    dim = counted_dim(a.self, a.indices)
    return _fill_where(a) if dim is None else put_row_by_row(a.self, a.indices, a.values, a.accumulate, dim)


def _fill_where(a: Args) -> Any:
    """Traces `x[mask] = number` as a `where`, which has no data-dependent shape."""
    *skipped, mask = a.indices or [None]
    if mask is None or mask.dtype != torch.bool or any(i is not None for i in skipped) or a.values.ndim or a.accumulate:
        return NotImplemented
    if mask.shape != a.self.shape[len(skipped) :][: mask.ndim]:
        return NotImplemented
    mask = mask.reshape((*mask.shape, *[1] * (a.self.ndim - len(skipped) - mask.ndim)))
    return torch.where(mask.to(a.self.device), a.values.to(a.self.dtype), a.self)


@expansion_for(aten.masked_scatter.default)
def masked_scatter(a: Args) -> Any:
    """Traces `masked_scatter` as a `where`. A cumulative sum of the mask gives each selected element's source index."""
    if not a.source.numel() or not any(split for t in (a.self, a.mask, a.source) for split in t.sharding.splits):
        return NotImplemented
    x, mask = torch.broadcast_tensors(a.self, a.mask)
    rows = (mask.reshape(-1).cumsum(0) - 1).clamp_min(0).reshape(mask.shape)
    return torch.where(mask, a.source.reshape(-1)[rows], x)


def put_own_rows(
    x: torch.Tensor, indices: list[Any], positions: list[Any], values: torch.Tensor, accumulate: bool
) -> torch.Tensor:
    """`index_put` on a shard. Writes to other ranks' rows go to an extra row, which is then dropped."""
    local, shape = list(indices), x.shape
    for dim, held in enumerate(positions):
        if held is not None:
            found = held[indices[dim]]
            x, local[dim] = _with_spare_row(x, dim), found.masked_fill(found < 0, shape[dim])
    return aten.index_put.default(x, local, values, accumulate)[tuple(map(slice, shape))]


@rule_for(aten.index_put.default, aten._unsafe_index_put)
def index_put(call: Call) -> Factoring:
    x, indices, values = call.x, call.args.indices, call.args.values
    dims = Indexed.of(x, indices)
    aligned = [None if f in dims.picks else f for f in [*[None] * values.ndim, *dims.result][len(dims.result) :]]
    masked = any(index is not None and index.dtype in MASKS for index in indices)

    def local(solution: Solution) -> Local:
        positions = dims.positions(x, solution)
        if not any(positions):
            return call.given
        return Local(put_own_rows, (x, list(indices), positions, values, call.args.accumulate))

    return Factoring({x: range(x.ndim), values: aligned}, [range(x.ndim)], whole=dims.taken * masked, local=local)


def _with_spare_row(x: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.cat([x, x.new_zeros((*x.shape[:dim], 1, *x.shape[dim + 1 :]))], dim)


def write_own_rows(
    op: Any, x: torch.Tensor, dim: int, index: torch.Tensor, positions: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Runs a scatter-like op on a shard. Writes to other ranks' rows go to an extra row, which is then dropped."""
    rows = x.shape[dim]
    local = positions[index] if op.overloadpacket is aten.index_fill else localise(positions, index, False)[0]
    return op(_with_spare_row(x, dim), dim, local.masked_fill(local < 0, rows), *args, **kwargs).narrow(dim, 0, rows)


def _writing(call: Call, others: dict[Operand, Sequence[Factor]], whole: list[Factor]) -> Factoring:
    """The rule for an op with the arguments `(self, dim, index, ...)` that writes into `self` along `dim`."""
    x, dims = call.x, range(call.x.ndim)
    dim = call.args.dim % max(x.ndim, 1)

    def local(solution: Solution) -> Local:
        if dim not in solution.splits:
            return call.given
        positions = held_rows(x.shape[dim], solution.splits[dim], call.args.index)
        args = (call.op, x, dim, call.args.index, positions, *call.given.args[3:])
        return Local(write_own_rows, args, call.given.kwargs)

    # The gradient of a product or an extreme in the spare row could be NaN.
    spare_is_safe = call.get("reduce") in (None, "add", "sum", "mean")
    whole = whole if spare_is_safe else [*whole, dim]
    return Factoring({x: dims, **others}, [dims], whole=whole, local=local, when_split=[(["pick"], _add_sums)])


def _add_sums(a: Args) -> Any:
    """Each rank sums its own rows of the source, and `self` is added once."""
    source = a.source if hasattr(a, "source") else a.src
    sums = sum_into_rows(source, a.dim % source.ndim, a.index, a.self.shape[a.dim])
    return torch.add(a.self, sums, alpha=getattr(a, "alpha", 1))


def _pick(call: Call) -> Factor:
    """The factor of the source's rows, which may be split only if the op adds them."""
    adds = call.op in (aten.index_add.default, aten.scatter_add.default)
    adds |= call.get("reduce") == "sum" and call.args.include_self
    return "pick" if adds and sums_exactly(call.x) else None


@expansion_for(aten.index_reduce.default)
def product_in_float32(a: Args) -> Any:
    """PyTorch's CPU kernel fails in half precision on rows of one element, which a split can leave."""
    half = a.self.is_floating_point() and a.self.dtype.itemsize < 4 and a.self.device.type == "cpu"
    if a.reduce != "prod" or not half or not any(split for t in (a.self, a.source) for split in t.sharding.splits):
        return NotImplemented
    return aten.index_reduce.default(**{**vars(a), "self": a.self.float(), "source": a.source.float()}).to(a.self.dtype)


@rule_for(aten.index_copy.default, aten.index_add.default, aten.index_reduce.default)
@rule_for(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def write_rows(call: Call) -> Factoring:
    source, dims = call.get("source"), range(call.x.ndim)
    if source is None or not dims:
        return _writing(call, {}, [])
    if source.ndim != len(dims):
        return _writing(call, {}, list(dims))
    index = call.args.index
    pick = _pick(call) if index.ndim else None
    return _writing(
        call, {source: [pick if d == dims[call.args.dim] else d for d in dims], index: [pick] * index.ndim}, []
    )


@rule_for(aten.scatter, aten.scatter_add, aten.scatter_reduce)
def scatter(call: Call) -> Factoring:
    x, *others = call.operands
    dims = range(x.ndim)
    if not dims or any(other.ndim != x.ndim for other in others):
        return _writing(call, {}, list(dims))
    dim = dims[call.args.dim]
    # A smaller index does not broadcast: it covers only the first rows.
    uneven: list[Factor] = [d for d in dims if d != dim and any(other.shape[d] != x.shape[d] for other in others)]
    pick = _pick(call) if not uneven and others[0].shape == others[-1].shape else None
    return _writing(call, {other: [pick if d == dim else d for d in dims] for other in others}, uneven)

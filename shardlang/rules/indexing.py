"""Reading by index. Along a split dimension, each rank reads only the rows that it holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang.graph.per_rank import Positions
from shardlang.rules.embeddings import held_rows, localise
from shardlang.rules.factoring import Args, Call, Factor, Factoring, Local, Operand, Solution, trailing
from shardlang.rules.table import aten, expansion_for, local_op, rule_for

MASKS = (torch.bool, torch.uint8)


def sums_exactly(x: Operand) -> bool:
    """Whether rows may be assembled as a sum over ranks. Not every backend adds the other dtypes."""
    return (x.dtype.is_floating_point and x.dtype.itemsize > 1) or x.dtype in (torch.int32, torch.int64)


def select_own_rows(x: torch.Tensor, dim: int, index: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    local, elsewhere = localise(positions, index)
    return x.index_select(dim, local).masked_fill_(elsewhere.view(-1, *[1] * (x.ndim - dim - 1)), 0)


@rule_for(aten.index_select.default)
def index_select(call: Call) -> Factoring:
    x, index = call.operands
    if not x.ndim:
        return Factoring({}, [[]])
    dim = call.args.dim % x.ndim

    def local(solution: Solution) -> Local:
        if dim not in solution.splits:
            return call.given
        return Local(select_own_rows, (x, dim, index, held_rows(x.shape[dim], solution.splits[dim], index)))

    return Factoring(
        {x: range(x.ndim), index: ["pick"] * index.ndim},
        [["pick" if d == dim else d for d in range(x.ndim)]],
        whole=[] if sums_exactly(x) else [dim],
        linear=[x],
        local=local,
    )


@attrs.frozen
class Indexed:
    """The factors of `x[indices]`.

    `taken` has the indexed dimensions of `x`, `picks` the dimensions that the indices broadcast to, and `result` those
    of the result.
    """

    taken: list[int]
    picks: list[Factor]
    result: list[Factor]
    indices: list[Operand]

    @staticmethod
    def of(x: Operand, indices: Sequence[Operand | None]) -> Indexed:
        taken, dim, count = list[int](), 0, 0
        for index in indices:
            mask = index is not None and index.dtype in MASKS
            width = index.ndim if index is not None and mask else 1
            if index is not None:
                taken += range(dim, dim + width)
                count = max(count, 1 if mask else index.ndim)
            dim += width
        rest, picks = [d for d in range(x.ndim) if d not in taken], trailing(count)
        at = taken[0] if taken and taken[-1] - taken[0] < len(taken) else 0
        return Indexed(
            taken, picks, [*rest[:at], *picks, *rest[at:]], [index for index in indices if index is not None]
        )

    def positions(self, x: Operand, solution: Solution) -> list[Positions | None]:
        """An entry for each dimension that is both indexed and split."""
        split = [d for d in self.taken if d in solution.splits]
        return [held_rows(n, solution.splits[d], *self.indices) if d in split else None for d, n in enumerate(x.shape)]


def with_local_arange(x: torch.Tensor, indices: Sequence[Any], dim: int | None) -> list[Any]:
    """`indices`, with the index for `dim` replaced by an `arange` over the local rows of `x`."""
    return [torch.arange(x.shape[d], device=i.device).view(i.shape) if d == dim else i for d, i in enumerate(indices)]


@local_op("(Tensor self, Tensor?[] indices, int counted) -> Tensor")
def index_row_by_row(x: torch.Tensor, indices: list[Any], counted: int) -> torch.Tensor:
    return aten.index.Tensor(x, with_local_arange(x, indices, counted))


def counted_dim(x: Any, indices: Sequence[Any]) -> int | None:
    """The first indexed dimension of `x`, if its index is known to be an `arange` over all of it."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if not given or any(index.dtype in MASKS for _, index in given):
        return None
    dim, rows = given[0]
    split = x.sharding.splits[dim] or any(any(index.sharding.splits) for _, index in given[1:])
    if not split or not 1 < x.shape[dim] == rows.numel() == max(rows.shape, default=1):
        return None
    # Only a constant can be read while tracing. Reading one truth value leaves a symbolic number of rows as it is.
    is_known = hasattr(rows, "builder") and rows in rows.builder.constants
    return dim if is_known and (rows.flatten() == torch.arange(rows.numel(), device=rows.device)).all() else None


def counted_factor(x: Operand, indices: Sequence[Any], dim: int) -> Factor:
    """The factor that the `arange` for `dim` has among the indices."""
    return trailing(indices[dim].ndim)[indices[dim].shape.index(x.shape[dim])]


@expansion_for(aten.index.Tensor)
def keep_rows(a: Args) -> Any:
    """Recognises `x[arange(n), y]`, in which each rank reads only its own rows, so a split batch is not gathered."""
    dim = counted_dim(a.self, a.indices)
    return NotImplemented if dim is None else index_row_by_row(a.self, a.indices, dim)


def index_own_rows(
    x: torch.Tensor, indices: list[Any], counted: int | None, positions: list[Any], after: int
) -> torch.Tensor:
    """Indexes a shard, and gives zeros for the elements that other ranks hold.

    `positions` maps global to local indices for each split dimension. `after` is the number of result dimensions that
    follow the indexed ones.
    """
    local, elsewhere = with_local_arange(x, indices, counted), x.new_zeros((), dtype=torch.bool)
    for dim, held in enumerate(positions):
        if held is not None:
            found = held[indices[dim]]
            local[dim], elsewhere = found.clamp_min(0), elsewhere | (found < 0)
    return aten.index.Tensor(x, local).masked_fill(elsewhere.view((*elsewhere.shape, *[1] * after)), 0)


@rule_for(aten.index.Tensor, aten._unsafe_index.Tensor, index_row_by_row)
def index(call: Call) -> Factoring:
    x, indices, counted = call.x, call.args.indices, call.get("counted")
    dims, own = Indexed.of(x, indices), list[Factor](range(x.ndim))
    if counted is not None:
        own[counted] = counted_factor(x, indices, counted)

    def local(solution: Solution) -> Local:
        positions = dims.positions(x, solution)
        if not any(positions):
            return call.given
        after = len(dims.result) - 1 - dims.result.index(dims.picks[-1]) if dims.picks else 0
        return Local(index_own_rows, (x, list(indices), counted, positions, after))

    return Factoring(
        {x: own, **{index: trailing(index.ndim) for index in call.operands[1:]}},
        [dims.result],
        whole=[] if sums_exactly(x) else dims.taken,
        linear=[x],
        local=local,
    )

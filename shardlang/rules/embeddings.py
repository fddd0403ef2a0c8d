"""Ops that look up rows by index.

If the table is split by rows, each rank looks up the rows that it holds and gives zeros for the others. The result is a
pending sum.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from shardlang.errors import refuse
from shardlang.graph.per_rank import Position, Positions
from shardlang.rules.factoring import Args, Call, Factor, Factoring, Local, Operand, Solution
from shardlang.rules.reductions import widened
from shardlang.rules.table import aten, expansion_for, local_op, rule, rule_for, stand_in_for

rule(aten.one_hot, "... -> ... _")


def held_rows(rows: int, splits: Any, *indices: Operand) -> Positions:
    """Maps the rows of a split dimension to a rank's own, for a lookup of `indices`."""
    # Every rank would skip the op for its empty shard, and none would report the index.
    if rows == 0 and not any(0 in index.shape for index in indices):
        raise refuse("An index is out of bounds for a dimension of size 0.")
    return Positions(rows, splits)


def localise(positions: torch.Tensor, index: torch.Tensor, clamp: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
    """Converts global indices to local ones, and also returns a mask of those that other ranks hold.

    An index that is out of range raises, as on one device.
    """
    local = positions.index_select(0, index.reshape(-1)).view(index.shape)
    return local.clamp_min(0) if clamp else local, local < 0


def embedding_of_own_rows(
    table: torch.Tensor, index: torch.Tensor, positions: torch.Tensor, padding_idx: int
) -> torch.Tensor:
    local, elsewhere = localise(positions, index)
    return torch.embedding(table, local, padding_idx).masked_fill_(elsewhere.unsqueeze(-1), 0)


def gather_of_own_rows(x: torch.Tensor, dim: int, index: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    local, elsewhere = localise(positions, index)
    return x.gather(dim, local).masked_fill(elsewhere, 0)


@rule_for(aten.embedding)
def embedding(call: Call) -> Factoring:
    a, dims = call.args, range(call.args.indices.ndim)

    def local(solution: Solution) -> Local:
        # Collectives do not take sparse tensors, so use a dense gradient, which has the same values.
        if "row" not in solution.splits:
            return call.replace(sparse=False) if a.sparse else call.given
        rows = (a.weight.shape[0], solution.splits["row"])
        padding = Position(*rows, a.padding_idx) if a.padding_idx >= 0 else -1
        return Local(embedding_of_own_rows, (a.weight, a.indices, held_rows(*rows, a.indices), padding))

    return Factoring(
        {a.weight: ["row", "d"], a.indices: dims},
        [[*dims, "d"]],
        whole=["row", *dims] if a.scale_grad_by_freq else (),
        weight=a.weight,
        local=local,
    )


@rule_for(aten.gather.default)
def gather(call: Call) -> Factoring:
    x, index = call.operands
    if x.ndim != index.ndim or not x.ndim:
        return Factoring({}, [[None] * index.ndim])
    dim = call.args.dim % x.ndim
    shared: list[Factor] = [d if n == index.shape[d] else None for d, n in enumerate(x.shape)]
    table, picks = ([*shared[:dim], name, *shared[dim + 1 :]] for name in ("row", "pick"))

    def local(solution: Solution) -> Local:
        if "row" not in solution.splits:
            return Local(aten.gather.default, (x, dim, index))
        return Local(gather_of_own_rows, (x, dim, index, held_rows(x.shape[dim], solution.splits["row"], index)))

    return Factoring({x: table, index: picks}, [picks], local=local)


@expansion_for(aten.take.default)
def take(a: Args) -> Any:
    return a.self.reshape(-1)[a.index.reshape(-1)].reshape(a.index.shape)


@local_op("(Tensor source, int dim, Tensor index, int rows) -> Tensor")
def sum_into_rows(source: torch.Tensor, dim: int, index: torch.Tensor, rows: int) -> torch.Tensor:
    """Adds `source` into zeros with `rows` rows. `index` gives the target of each row, or of each element."""
    zeros = source.new_zeros((*source.shape[:dim], rows, *source.shape[dim + 1 :]))
    return zeros.index_add(dim, index, source) if index.ndim == 1 else zeros.scatter_add(dim, index, source)


@local_op("(Tensor source, int dim, Tensor index, int rows) -> Tensor")
def sum_into_bags(source: torch.Tensor, dim: int, index: torch.Tensor, rows: int) -> torch.Tensor:
    """Like `sum_into_rows`, but accumulates in float32, as `embedding_bag` does and `index_add` need not."""
    return sum_into_rows(widened(source), dim, index, rows).to(source.dtype)


@rule_for(sum_into_rows, sum_into_bags)
def summed_rows(call: Call) -> Factoring:
    a, dims = call.args, range(call.x.ndim)
    factors = {a.source: dims, a.index: [a.dim] if a.index.ndim == 1 else dims}
    return Factoring(factors, [[None if d == a.dim else d for d in dims]], linear=[a.source])


@stand_in_for(F.embedding_bag)
def embedding_bag(input: Any, weight: Any, **options: Any) -> Any:
    """Traces `embedding_bag` as an embedding and a sum, because the aten op's extra results cannot be split."""
    a = Args(**options)
    split = any(any(t.sharding.splits) for t in (input, weight, a.per_sample_weights) if hasattr(t, "sharding"))
    weighted, rows = a.per_sample_weights is not None, range(-len(weight), len(weight))
    usual = a.mode in ("sum", "mean") and a.max_norm is None and not a.scale_grad_by_freq
    valid = (
        (input.ndim, getattr(a.offsets, "ndim", None)) in ((2, None), (1, 1))
        and (a.padding_idx is None or a.padding_idx in rows)
        and (not weighted or (a.mode == "sum" and a.per_sample_weights.shape == input.shape))
    )
    if not (split and usual and valid):
        return NotImplemented

    def sum_bags(x: Any) -> Any:
        if input.ndim == 2:
            return x.sum(1)
        bags = torch.bucketize(torch.arange(len(x), device=x.device), a.offsets.long(), right=True) - 1
        return sum_into_bags(x, 0, bags, len(a.offsets))[: len(a.offsets) - a.include_last_offset]

    found, counts = F.embedding(input, weight), torch.ones_like(input).unsqueeze(-1)
    if a.padding_idx is not None:
        padding = (input == a.padding_idx % len(weight)).unsqueeze(-1)
        found, counts = found.masked_fill(padding, 0), counts.masked_fill(padding, 0)
    totals = sum_bags(found * a.per_sample_weights.unsqueeze(-1) if weighted else found)
    return totals if a.mode == "sum" else totals / sum_bags(counts).clamp_min(1)

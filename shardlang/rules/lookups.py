"""Ops that look rows up by index. In a split table each rank finds its own rows, and the result is their sum."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.graph.per_rank import Position, Positions
from shardlang.rules.factoring import Args, Call, Factor, Factoring, Local, Solution
from shardlang.rules.table import aten, expansion_for, rule_for


def localise(positions: torch.Tensor, index: torch.Tensor, clamp: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
    """Local indices, and where they are another rank's. An index out of range raises, as on one device."""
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
        # A sparse gradient holds the same numbers as a dense one, and no collective takes it.
        if "row" not in solution.splits:
            return call.replace(sparse=False) if a.sparse else call.given
        rows = (a.weight.shape[0], solution.splits["row"])
        padding = Position(*rows, a.padding_idx) if a.padding_idx >= 0 else -1
        return Local(embedding_of_own_rows, (a.weight, a.indices, Positions(*rows), padding))

    return Factoring(
        {a.weight: ["row", "d"], a.indices: dims},
        [[*dims, "d"]],
        whole=["row", *dims] if a.scale_grad_by_freq else (),
        weight=a.weight,
        local=local,
    )


@rule_for(aten.gather.default)
def gather(call: Call) -> Factoring | None:
    x, index = call.operands
    if x.ndim != index.ndim or not x.ndim:
        return None
    dim = call.args.dim % x.ndim
    shared: list[Factor] = [d if n == index.shape[d] else None for d, n in enumerate(x.shape)]
    table, picks = ([*shared[:dim], name, *shared[dim + 1 :]] for name in ("row", "pick"))

    def local(solution: Solution) -> Local:
        if "row" not in solution.splits:
            return Local(aten.gather.default, (x, dim, index))
        return Local(gather_of_own_rows, (x, dim, index, Positions(x.shape[dim], solution.splits["row"])))

    return Factoring({x: table, index: picks}, [picks], local=local)


@expansion_for(aten.take.default)
def take(a: Args) -> Any:
    return a.self.reshape(-1)[a.index.reshape(-1)].reshape(a.index.shape) if a.self.numel() else NotImplemented

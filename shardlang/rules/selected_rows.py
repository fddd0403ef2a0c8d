"""What each rank runs to select rows of its own shard by a mask, and to put them back."""

from __future__ import annotations

import torch


def count_rows(mask: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """The number of rows that all ranks select, and the number that this one does."""
    return torch.stack([total, mask.sum()])


def take_rows(x: torch.Tensor, dim: int, mask: torch.Tensor, count: int) -> torch.Tensor:
    """`x[mask]` from dimension `dim` on. Knowing the count spares a GPU from waiting for it."""
    return torch.ops.aten.index.Tensor(x, [*[None] * dim, *torch.nonzero_static(mask, size=count).unbind(1)])


def put_rows(x: torch.Tensor, dim: int, mask: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    indices = torch.nonzero_static(mask, size=rows.shape[dim]).unbind(1)
    return torch.ops.aten.index_put.default(x, [*[None] * dim, *indices], rows)


def spread_rows(rows: torch.Tensor, dim: int, places: torch.Tensor, total: int) -> torch.Tensor:
    """This rank's rows at their places among those of all ranks, with zeros for the others'."""
    return rows.new_zeros((*rows.shape[:dim], total, *rows.shape[dim + 1 :])).index_copy(dim, places, rows)


def count_differs(mask: torch.Tensor, repeats: int, rows: int, width: int) -> torch.Tensor:
    """0 if the mask, with each element repeated, selects as many elements as `rows` rows hold, and otherwise 1."""
    return (mask.sum() * repeats != rows * width).long()

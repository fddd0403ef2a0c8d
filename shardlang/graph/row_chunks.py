"""The local ops that cut a tensor's rows into chunks, and join them again.

A rank's rows are seen as `[outer, ways, inner]`, where `ways` counts the ranks whose pieces have been gathered, or is
1. Each chunk takes a part of `inner`, and is a matrix whose rows are in the order `[ways, outer, part]`. So gathering a
chunk of every rank's piece along dimension 0 gives the same chunk of the gathered tensor, without a copy.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch


def chunk_sizes(inner: int, count: int) -> list[int]:
    return [(inner + index) // count for index in reversed(range(count))]


def cut_rows(x: torch.Tensor, outer: int, ways: int, parts: Sequence[int]) -> list[torch.Tensor]:
    pieces = x.reshape(outer, ways, sum(parts), x.shape[-1]).split_with_sizes(parts, 2)
    return [piece.transpose(0, 1).flatten(0, 2) for piece in pieces]


def join_rows(
    chunks: Sequence[torch.Tensor], outer: int, ways: int, parts: Sequence[int], leading: Sequence[int]
) -> torch.Tensor:
    width = chunks[0].shape[-1]
    pieces = [chunk.reshape(ways, outer, part, width).transpose(0, 1) for chunk, part in zip(chunks, parts)]
    return torch.cat(pieces, 2).reshape(*leading, width)

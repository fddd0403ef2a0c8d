"""Causal attention for some ranges of the queries, on the fused kernels and without a mask.

The queries from `start` to `stop` see the keys before `stop`, in a triangle that ends in the lower right corner.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from shardlang import compat

Ranges = Sequence[tuple[int, int]]


def causal_rows(
    query: Tensor, key: Tensor, value: Tensor, ranges: Ranges, dropout_p: float, scale: float | None
) -> Tensor:
    """`query` holds the rows in `ranges`, laid end to end. `key` and `value` hold all rows."""
    shape, (query, key, value) = _with_batch_and_heads(query, key, value)
    if query.is_cpu and not dropout_p and key.shape == value.shape and key.numel():
        return _OnCpu.apply(query, key, value, ranges, scale).reshape(shape)
    length = key.shape[2]
    # A query beyond the last key sees all keys.
    ranges = [(a, b) for start, stop in ranges for a, b in ((start, min(stop, length)), (max(start, length), stop))]
    ranges = [(start, stop) for start, stop in ranges if start < stop]
    results = [
        _lower_right(rows, key[:, :, :stop], value[:, :, :stop], start, dropout_p, scale)
        for rows, (start, stop) in zip(query.split([stop - start for start, stop in ranges], 2), ranges)
    ]
    return (torch.cat(results, 2) if len(results) > 1 else results[0]).reshape(shape)


def _with_batch_and_heads(*tensors: Tensor) -> tuple[tuple[int, ...], list[Tensor]]:
    """The shape of the result, and the operands as the fused kernels take them: 4-D, with dense last dimensions."""
    ndim = max(tensor.ndim for tensor in tensors)
    padded = [tensor[(None,) * (max(ndim, 4) - tensor.ndim)] for tensor in tensors]
    batch, heads = torch.broadcast_shapes(*(t.shape[:-3] for t in padded)), max(t.shape[-3] for t in padded)
    padded[0] = padded[0].expand(*batch, heads, -1, -1)
    flat = [tensor.expand(*batch, -1, -1, -1).flatten(0, -4) for tensor in padded]
    shape = (*batch, heads, tensors[0].shape[-2], tensors[2].shape[-1])[-ndim:]
    return shape, [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in flat]


def _lower_right(
    query: Tensor, key: Tensor, value: Tensor, start: int, dropout_p: float, scale: float | None
) -> Tensor:
    rows, columns, heads = query.shape[2], key.shape[2], query.shape[1]
    options: dict[str, Any] = {"dropout_p": dropout_p, "scale": scale}
    grouped = not heads == key.shape[1] == value.shape[1]
    if start == 0 or start >= columns:
        return F.scaled_dot_product_attention(query, key, value, is_causal=start == 0, enable_gqa=grouped, **options)
    if query.is_cuda:
        as_given = cuda.SDPAParams(query, key, value, None, dropout_p, False, grouped)
        if query.shape[-1] % 8 == 0 and cuda.can_use_flash_attention(as_given):
            return compat.flash_attention_lower_right(query, key, value, **options)
        if grouped:
            key, value = (t.repeat_interleave(heads // t.shape[1], 1) for t in (key, value))
        if cuda.can_use_efficient_attention(cuda.SDPAParams(query, key, value, None, dropout_p, False, False)):
            return compat.efficient_attention_lower_right(query, key, value, **options)
    # No fused kernel takes these operands, so one device would hold all their scores too.
    mask = torch.ones(rows, columns, dtype=torch.bool, device=query.device).tril(start)
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=grouped, **options)


def _tiles(ranges: Ranges, length: int) -> Iterator[tuple[slice, list[tuple[slice, bool]]]]:
    """For each range, its local rows, and the keys that it sees, each part with whether it is causal."""
    offset = 0
    for start, stop in ranges:
        before, diagonal = slice(0, min(start, length)), slice(start, min(stop, length))
        parts = [(keys, keys is diagonal) for keys in (before, diagonal) if keys.start < keys.stop]
        yield slice(offset, offset + stop - start), parts
        offset += stop - start


class _OnCpu(torch.autograd.Function):
    """The CPU's kernel has only the upper left triangle. So it runs on that square, and on the keys before it.

    The two results are weighted by their log-sum-exps. Given the merged ones, its backward is right for each part.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, ranges: Ranges, scale: float | None) -> Tensor:
        ctx.tiles, ctx.scale = list(_tiles(ranges, key.shape[2])), scale
        out = torch.empty_like(query)
        lse = query.new_empty(query.shape[:-1], dtype=torch.promote_types(query.dtype, torch.float32))
        for rows, parts in ctx.tiles:
            found = [
                compat.cpu_attention(query[:, :, rows], key[:, :, keys], value[:, :, keys], 0.0, causal, scale=scale)
                for keys, causal in parts
            ]
            lse[:, :, rows] = total = torch.stack([own for _, own in found]).logsumexp(0)
            out[:, :, rows] = sum(part * (own - total).exp().unsqueeze(-1) for part, own in found)
        ctx.save_for_backward(query, key, value, out, lse)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        query, key, value, out, lse = ctx.saved_tensors
        sums = [torch.zeros_like(tensor, dtype=lse.dtype) for tensor in (query, key, value)]
        for rows, parts in ctx.tiles:
            for keys, causal in parts:
                inputs = query[:, :, rows], key[:, :, keys], value[:, :, keys]
                terms = compat.cpu_attention_backward(
                    gradient[:, :, rows], *inputs, out[:, :, rows], lse[:, :, rows], 0.0, causal, scale=ctx.scale
                )
                for total, where, term in zip(sums, (rows, keys, keys), terms):
                    total[:, :, where].add_(term)
        return *(total.to(query.dtype) for total in sums), None, None

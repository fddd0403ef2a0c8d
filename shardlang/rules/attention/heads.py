"""What all kinds of attention do about heads: grouped-query attention, and gathering keys a few heads at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang.language.chunks import Splits
from shardlang.language.layout import Layout
from shardlang.rules.factoring import Assignment, Factor, Factoring, Operand, keeps_groups

GATHERED_KEY_BYTES = 16 * 2**20
"""Keys that would be larger than this once gathered are gathered for a few heads at a time."""


def _ways(splits: Splits) -> int:
    return math.prod(split.ways for split in splits)


def arange_like(x: Any, dim: int) -> Any:
    """The indices of one dimension of a tracer, split as that dimension is."""
    layout = Layout.whole(x.sharding.mesh, 1)
    for split in x.sharding.splits[dim]:
        layout = layout.with_split(0, split)
    indices: Any = torch.arange(x.shape[dim], device=x.device)
    return indices.with_sharding(layout)


def separates_groups(query: Any, key: Any, dim: int) -> bool:
    """Whether the query's split puts heads that share one of `key`'s on different ranks."""
    heads = key.shape[dim]
    return heads not in (1, query.shape[dim]) and not keeps_groups(query.sharding.splits[dim], heads)


def head_for_each_query_head(query: Any, key: Any, dim: int) -> Any:
    """`key` with its heads repeated to match the query's. Each rank makes only the copies that its own heads need."""
    group = query.shape[dim] // key.shape[dim]
    axes = [split.axis for tensor in (query, key) for split in tensor.sharding.splits[dim]]
    return key.with_sharding(key.sharding.with_kind(axes, "R")).index_select(dim, arange_like(query, dim) // group)


def gather_rounds(query: Any, key: Any, value: Any, dim: int, length_dim: int) -> int:
    """In how many parts the heads are taken, so that the gathered keys of one part stay small."""
    layout, splits, heads = key.sharding, query.sharding.splits[dim], key.shape[dim]
    # Ranks with ragged pieces would disagree on the number of collectives.
    if _ways(layout.splits[length_dim]) == 1 or any(t.sharding.axes("V") for t in (query, key, value)):
        return 1
    if heads != value.shape[dim] or query.shape[dim] % heads or not keeps_groups(splits, heads):
        return 1
    gathered = layout.with_kind([split.axis for split in layout.splits[length_dim]], "I").largest_shape(key.shape)
    own, bytes_of_head = heads // _ways(splits), math.prod(gathered) // gathered[dim] * key.itemsize
    fitting = (n for n in range(1, own) if own % n == 0 and own // n * bytes_of_head <= GATHERED_KEY_BYTES)
    return next(fitting, own)


def in_rounds(
    attend: Callable[..., Sequence[Any]], operands: Sequence[tuple[Any, int | None]], dims: Sequence[int], rounds: int
) -> list[Any]:
    """Calls `attend` on one part of each rank's heads after another, and joins the results' heads, which are at `dims`.

    `operands` pairs each argument with its dimension of heads, or None. The first is the query.
    """
    query, head_dim = operands[0]
    ways = _ways(query.sharding.splits[head_dim])

    def cut(x: Any, dim: int | None) -> Sequence[Any]:
        if x is None or dim is None or x.ndim < -dim or x.shape[dim] == 1:
            return [x] * rounds
        dim %= x.ndim
        return [part.flatten(dim, dim + 1) for part in x.unflatten(dim, (ways, rounds, -1)).unbind(dim + 1)]

    def join(parts: Sequence[Any], dim: int) -> Any:
        dim %= parts[0].ndim
        return torch.stack([part.unflatten(dim, (ways, -1)) for part in parts], dim + 1).flatten(dim, dim + 2)

    results = [attend(*arguments) for arguments in zip(*(cut(*operand) for operand in operands))]
    return [join(parts, dim) for parts, dim in zip(zip(*results), dims)]


def attention_factoring(
    operands: dict[Operand, Sequence[Factor]],
    results: Sequence[Sequence[Factor]],
    sizes: dict[Factor, int],
    head: Factor,
    **options: Any,
) -> Factoring:
    """A rule in which operands broadcast to `sizes`, except that keys and values may have fewer heads."""
    unbroadcast = {
        t: [None if n == 1 and sizes.get(f) != 1 else f for f, n in zip(fs, t.shape)] for t, fs in operands.items()
    }
    counts = {n for t, fs in unbroadcast.items() for f, n in zip(fs, t.shape) if f == head and n != sizes[head]}

    def arrange(splits: Assignment) -> list[list[Splits]] | None:
        fits = all(keeps_groups(splits.get(head, ()), count) for count in counts)
        return [[splits.get(factor, ()) for factor in result] for result in results] if fits else None

    return Factoring(unbroadcast, results, arrange=arrange, **options)

"""Slices that cut across the chunks of a split dimension, and are split evenly again.

An all-to-all moves the split to another dimension, where the slice is local, and a second one moves it back. So no rank
ever holds more than its share.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from shardlang.language.chunks import Split, Splits
from shardlang.language.layout import Layout
from shardlang.rules.table import aten

LONG = 256
"""From this size on, a few indices of a split dimension are read or written without gathering it, as an embedding's
padding row is. A shorter dimension is gathered, once, since code tends to go through all of its indices."""


def _ways(splits: Splits) -> int:
    return math.prod(split.ways for split in splits)


def _split_on(layout: Layout, dim: int, splits: Sequence[Split]) -> Layout:
    for split in splits:
        layout = layout.with_split(dim, Split(split.axis, split.ways))
    return layout


def _moved_aside(x: Any, dim: int) -> Any | None:
    """`x` with the splits of `dim` on the last other dimension that is long enough. None if it has none."""
    splits, local = x.sharding.splits[dim], x.sharding.largest_shape(x.shape)
    other = next((d for d in reversed(range(x.ndim)) if d != dim and local[d] >= _ways(splits)), None)
    # Only the innermost split can move, so the splits arrive in the opposite order.
    return None if other is None else x.with_sharding(_split_on(x.sharding, other, splits[::-1]))


def sliced_evenly(x: Any, dim: int, spans: Sequence[tuple[int, int]], step: int = 1) -> Any:
    """The slices of `x`, or `NotImplemented` where a gather does better. One shorter than the split is left whole."""
    splits = x.sharding.splits[dim]
    ways = _ways(splits)
    if ways == 1 or (x.shape[dim] < LONG and all(stop - start < ways * step for start, stop in spans)):
        return NotImplemented
    if (moved := _moved_aside(x, dim)) is None:
        return NotImplemented
    whole = x.sharding.with_kind([split.axis for split in splits], "I")
    if len(spans) == 1:
        parts = [aten.slice.Tensor(moved, dim, *spans[0], step)]
    else:
        parts = moved.split([stop - start for start, stop in spans], dim)
    return [part.with_sharding(_split_on(whole, dim, splits) if part.shape[dim] >= ways else whole) for part in parts]


def scattered_evenly(base: Any, part: Any, dim: int, *span: int | None) -> Any:
    """`slice_scatter`, whose result is split as `base` is. `NotImplemented` where `base` must be gathered."""
    splits = base.sharding.splits[dim]
    if _ways(splits) == 1 or (moved := _moved_aside(base, dim)) is None:
        return NotImplemented
    written = aten.slice_scatter.default(moved, part, dim, *span)
    layout = written.sharding
    for split in splits:
        layout = layout.with_split(dim, split)
    return written.with_sharding(layout)

"""Reshapes that cut through shards, as when 3,584 features on 8 ranks become 28 heads, or the other way round.

The split moves by an all-to-all to a dimension that the reshape leaves alone, and by another to the new dimension.
That sends less than a gather, and what follows stays split.
"""

from __future__ import annotations

import math
from typing import Any

from shardlang.language.chunks import Splits, local_sizes
from shardlang.language.layout import Layout, Shape
from shardlang.language.placement import ONE_BLOCK
from shardlang.rules.factoring import Args, Expansion


def _changed(old: Shape, new: Shape) -> tuple[int, int]:
    """How many leading dimensions, and how many trailing ones, the two shapes share."""
    most = min(len(old), len(new))
    first = next((i for i in range(most) if old[i] != new[i]), most)
    return first, next((i for i in range(most - first) if old[-1 - i] != new[-1 - i]), most - first)


def by_all_to_alls(layout: Layout, old: Shape, new: Shape) -> tuple[int, Expansion] | None:
    """For a reshape that would lose a split: the split dimension, and an expansion that keeps it split, if any."""
    dim, shared = _changed(old, new)
    stop = len(old) - shared
    if 0 in old or dim >= min(stop, len(new) - shared) or any(layout.splits[dim + 1 : stop]):
        return None
    splits = layout.splits[dim]
    ways = math.prod(split.ways for split in splits)
    if ways == 1 or new[dim] < ways or any(split.blocks != ONE_BLOCK for split in splits):
        return None
    local = layout.largest_shape(old)
    carrier = max([*range(dim), *range(stop, len(old))], key=lambda d: (local[d] % ways == 0, local[d]), default=None)
    if carrier is None or local[carrier] < ways or local_sizes(old[carrier], layout.splits[carrier] + splits) is None:
        return None

    def moved(x: Any, to: int, order: Splits) -> Any:
        target = x.sharding
        for split in order:
            target = target.with_split(to, split)
        return x.with_sharding(target)

    def expansion(a: Args) -> Any:
        # Only the innermost split can move, so the splits arrive in the opposite order.
        return moved(moved(a.self, carrier, splits[::-1]).reshape(new), dim, splits)

    return dim, expansion

"""Reshapes. A split survives one only if some split of the new shape gives each rank exactly the same elements."""

from __future__ import annotations

import math
from typing import Any

from shardlang.language import limits
from shardlang.language.chunks import Split, Splits, chunk_size, largest_chunk, telling_positions
from shardlang.language.equal_blocks import repeated
from shardlang.language.layout import Shape
from shardlang.language.placement import proportions
from shardlang.language.sizes import distinct
from shardlang.rules.factoring import Args, Assignment, Call, Factoring, Local
from shardlang.rules.table import aten, expansion_for, rule_for
from shardlang.rules.uneven_reshapes import by_all_to_alls


@expansion_for(aten.view_as, aten.reshape_as)
def reshape_as(a: Args) -> Any:
    return a.self.reshape(a.other.shape)


@rule_for(aten.view.default, aten.reshape, aten._unsafe_view, aten._reshape_alias)
@rule_for(aten.flatten.using_ints, aten.unflatten.int)
def reshape(call: Call) -> Factoring:
    layout, old, new = call.x.layout, call.x.shape, call.out.shape
    loses_a_split = splits_after_reshape(old, new, dict(enumerate(layout.splits))) is None
    if loses_a_split and (detour := by_all_to_alls(layout, old, new)):
        dim, expansion = detour
        return Factoring({call.x: range(call.x.ndim)}, [[None] * call.out.ndim], when_split=[([dim], expansion)])
    return Factoring(
        {call.x: range(call.x.ndim)},
        [[None] * call.out.ndim],
        linear=[call.x],
        arrange=lambda splits: splits_after_reshape(call.x.shape, call.out.shape, splits),
        # A view that is legal on the whole tensor may need a copy on a shard.
        local=lambda solution: Local(aten.reshape.default, (call.x, solution.local_shape(call))),
    )


def splits_after_reshape(old: Shape, new: Shape, splits: Assignment) -> list[list[Splits]] | None:
    """The splits of shape `new` that give each rank the same elements as `splits` of `old`, if there are any."""
    carried: list[Splits] = [()] * len(new)
    # The (old, new) local shapes that occur on some rank after the splits so far. An empty shard matches any split,
    # provided that the blocks divide its size.
    shapes = [(old, new)]
    for dim in range(len(old)):
        for split in splits.get(dim, ()):
            options = []
            for new_dim in range(len(new)):
                found = distinct(_same_elements(a, dim, split, b, new_dim) for a, b in shapes if all(a))
                if len(found) == 1 and found[0] is not None:
                    blocks, repeats = found[0]
                    if not any(b[new_dim] % (sum(blocks) * repeats) for _, b in shapes):
                        options.append((len(blocks) * repeats, new[new_dim] == 1, new_dim, blocks, repeats))
            if not options:
                return None
            count, _, new_dim, blocks, repeats = min(options, key=lambda option: option[:3])
            if count > limits.BLOCKS:
                return None
            match = Split(split.axis, split.ways, repeated(blocks, repeats))
            carried[new_dim] += (match,)
            shapes = distinct(
                (_cut(a, dim, split, position), _cut(b, new_dim, match, position))
                for a, b in shapes
                for position in sorted(telling_positions(a[dim], split))
            )
    return [carried]


def _cut(shape: Shape, dim: int, split: Split, position: int) -> Shape:
    return (*shape[:dim], chunk_size(shape[dim], split, position), *shape[dim + 1 :])


def _same_elements(old: Shape, dim: int, split: Split, new: Shape, new_dim: int) -> tuple[tuple[int, ...], int] | None:
    """The split of `new_dim` that gives each rank what `split` of `dim` does, if there is one.

    Its blocks are given as a pattern and a number of repeats, which may be symbolic.
    """
    outer, inner = math.prod(old[:dim]), math.prod(old[dim + 1 :])
    new_outer, new_inner = math.prod(new[:new_dim]), math.prod(new[new_dim + 1 :])
    blocks, repeats = split.pattern
    count = outer * repeats * len(blocks)
    if count < new_outer or count % new_outer:
        return None
    count //= new_outer
    period = math.gcd(count % len(blocks), len(blocks))
    if blocks != blocks[:period] * (len(blocks) // period):
        return None
    for size in (old[dim] // split.units * block for block in set(blocks)):
        if size * inner < new_inner or size * inner % new_inner:
            return None
        if largest_chunk(size * inner // new_inner, split.ways) * new_inner != largest_chunk(size, split.ways) * inner:
            return None
    return proportions(blocks[:period]), count // period

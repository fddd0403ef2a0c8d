"""A placement says how a tensor is laid out along one mesh axis."""

from __future__ import annotations

import math
from collections.abc import Iterable

import attrs

ONE_BLOCK: tuple[int, ...] = (1,)

DUAL = {"R": "P", "P": "R"}
"""The kind of a value's gradient, where it is not the kind of the value."""


def proportions(sizes: Iterable[int]) -> tuple[int, ...]:
    """Divides block sizes by their greatest common divisor and drops zeros, so that equal layouts compare equal."""
    kept = [size for size in sizes if size]
    if all(size == kept[0] for size in kept):
        return (1,) * len(kept) or ONE_BLOCK
    divisor = math.gcd(*kept)
    return tuple(int(size) // divisor for size in kept)


@attrs.frozen(repr=False)
class Placement:
    """One of `I`, `R`, `P`, `V`, `*`, `S` with its dimension and the proportions of its blocks, or `A` for `At`."""

    kind: str
    dim: int = 0
    blocks: tuple[int, ...] = ONE_BLOCK
    rank: int = 0
    """For `At`, the position along the axis of the rank that holds the value."""
    stage: int = 0
    """For `At`, the stage of the pipeline. It is `rank`, unless each rank runs several stages."""

    @staticmethod
    def at(stage: int, ways: int) -> Placement:
        """Stages go round the `ways` ranks of an axis."""
        return Placement("A", rank=stage % ways, stage=stage)

    def __repr__(self) -> str:
        if self.kind == "A":
            return f"At({self.rank})" if self.stage == self.rank else f"At({self.rank}, stage={self.stage})"
        if self.kind != "S":
            return self.kind
        if self.blocks == ONE_BLOCK:
            return f"S({self.dim})"
        return f"S({self.dim}, blocks={len(self.blocks) if max(self.blocks) == 1 else self.blocks})"

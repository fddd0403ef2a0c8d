"""The blocks of a split whose number is symbolic, as when a batch of split sequences is flattened."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from shardlang.language.sizes import Size, as_dimension, structure


@attrs.frozen(eq=False)
class EqualBlocks:
    """Stands for `(1,) * count`. Code that treats it as that tuple is right too, and pins the count."""

    count: Any

    def __eq__(self, other: object) -> bool:
        if isinstance(other, EqualBlocks):
            return self.count == other.count
        return isinstance(other, tuple) and set(other) == {1} and self.count == len(other)

    def __hash__(self) -> int:
        return hash(structure(self.count))

    def __len__(self) -> int:
        return int(self.count)

    def __iter__(self) -> Iterator[int]:
        return iter((1,) * self.count)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __mul__(self, times: int) -> tuple[int, ...]:
        return tuple(self) * times

    def __repr__(self) -> str:
        return repr(tuple(self))


def repeated(pattern: tuple[int, ...], times: int) -> Any:
    """The blocks `pattern * times`, where `times` may be symbolic."""
    times = as_dimension(times)
    return EqualBlocks(times) if type(times) is Size and pattern == (1,) else pattern * times


def as_blocks(blocks: Any) -> tuple[int, ...]:
    """Once a number has been put in for the count, the blocks are a plain tuple again."""
    return repeated((1,), blocks.count) if type(blocks) is EqualBlocks else blocks

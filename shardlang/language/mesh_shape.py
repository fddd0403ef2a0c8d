"""The names and sizes of a mesh's axes, and the row-major numbering of its ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import attrs

from shardlang.errors import refuse
from shardlang.language import limits
from shardlang.language.parser import AXIS_NAME, tidy

Coords = Mapping[str, int]
"""A rank's position along each axis."""

_EXAMPLE = 'A mesh shape reads like {"dp": 2, "tp": 4}.'


@attrs.frozen(cache_hash=True)
class MeshShape:
    axes: tuple[str, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def of(shape: Mapping[str, int], world_size: int | None = None) -> MeshShape:
        """Validates a user's mesh shape.

        Given `world_size`, the sizes must multiply to it, and one of them may be -1.
        """
        if not isinstance(shape, Mapping) or not shape:
            raise refuse(f"A mesh needs at least one named axis, but got {shape!r}.", _EXAMPLE)
        if len(shape) > limits.MESH_AXES:
            raise refuse(f"This mesh has {len(shape)} axes, and the limit is {limits.MESH_AXES}.")
        for axis, size in shape.items():
            if not isinstance(axis, str) or not AXIS_NAME.fullmatch(axis) or tidy(axis) != axis:
                raise refuse(f"{axis!r} cannot name a mesh axis: use letters, digits and '_'.", _EXAMPLE)
            if size == -1 and world_size is None:
                raise refuse(f"The size of {axis!r} is -1, which only a distributed mesh can work out.", _EXAMPLE)
            if isinstance(size, bool) or not hasattr(size, "__index__") or (size < 1 and size != -1):
                raise refuse(f"The size of {axis!r} must be a positive integer, but is {size!r}.", _EXAMPLE)
        if len({axis.casefold() for axis in shape}) < len(shape):
            raise refuse(f"The axes {list(shape)} repeat a name: names match in any letter case.")
        sizes = [int(size) for size in shape.values()]
        if sizes.count(-1) > 1:
            raise refuse(f"Only one size of the mesh {dict(shape)} may be -1.")
        if world_size is not None:
            sizes = [world_size // -math.prod(sizes) if size == -1 else size for size in sizes]
            if math.prod(sizes) != world_size:
                advice = "The sizes must multiply to the number of processes."
                raise refuse(f"The mesh {dict(shape)} does not fit {world_size} processes.", advice)
        return MeshShape(tuple(shape), tuple(sizes))

    @property
    def ranks(self) -> int:
        return math.prod(self.sizes)

    def find(self, name: str) -> str | None:
        """The mesh's own spelling of an axis, or None if it lacks the axis."""
        return next((axis for axis in self.axes if axis.casefold() == name.casefold()), None)

    def size(self, *axes: str) -> int:
        return math.prod(self.sizes[self.axes.index(axis)] for axis in axes)

    def real(self, axes: Sequence[str]) -> tuple[str, ...]:
        """Those of `axes` that have more than one rank, in mesh order."""
        return tuple(axis for axis, size in zip(self.axes, self.sizes) if size > 1 and axis in axes)

    def coords(self, rank: int) -> dict[str, int]:
        return {a: rank // math.prod(self.sizes[i + 1 :]) % self.sizes[i] for i, a in enumerate(self.axes)}

    def rank(self, coords: Coords, axes: Sequence[str] | None = None) -> int:
        """The row-major number of a rank, in the whole mesh or in its group along `axes`."""
        rank = 0
        for axis in self.axes if axes is None else axes:
            rank = rank * self.size(axis) + coords[axis]
        return rank

    def members(self, coords: Coords, axes: Sequence[str]) -> Iterator[dict[str, int]]:
        """The coordinates of each rank in the group along `axes` that contains `coords`, in row-major order."""
        for position in itertools.product(*(range(self.size(axis)) for axis in axes)):
            yield {**coords, **dict(zip(axes, position))}

    def groups(self, axes: Sequence[str]) -> list[list[int]]:
        """The ranks of every group along `axes`."""
        others = [axis for axis in self.axes if axis not in axes]
        return [[self.rank(m) for m in self.members(first, axes)] for first in self.members({}, others)]

    def __str__(self) -> str:
        return ", ".join(f"{axis}={size}" for axis, size in zip(self.axes, self.sizes))

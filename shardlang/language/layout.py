"""A layout is a type resolved for one mesh and one number of dimensions, with a placement for every axis."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

import attrs

from shardlang.errors import refuse
from shardlang.language.chunks import Ranges, Split, Splits, held_ranges, local_size, local_sizes
from shardlang.language.equal_blocks import EqualBlocks
from shardlang.language.mesh_shape import Coords, MeshShape
from shardlang.language.parser import point_at
from shardlang.language.placement import DUAL, Placement
from shardlang.language.types import Type

Shape = tuple[int, ...]


@attrs.frozen(cache_hash=True)
class Layout:
    mesh: MeshShape
    kinds: tuple[str, ...]
    """`I`, `R`, `P`, `S`, `V`, or `A` and the number of a stage, for each axis in mesh order."""
    splits: tuple[Splits, ...]
    """The splits of each dimension."""

    @staticmethod
    def whole(mesh: MeshShape, ndim: int) -> Layout:
        return Layout(mesh, ("I",) * len(mesh.axes), ((),) * ndim)

    def kind(self, axis: str) -> str:
        return self.kinds[self.mesh.axes.index(axis)]

    def axes(self, kinds: str) -> tuple[str, ...]:
        """The axes whose kind is one of the letters of `kinds`."""
        return tuple(axis for axis, kind in zip(self.mesh.axes, self.kinds) if kind[0] in kinds)

    @functools.cached_property
    def stages(self) -> dict[str, int]:
        """The stage on each axis where the value is `At` one."""
        return {axis: int(kind[1:]) for axis, kind in zip(self.mesh.axes, self.kinds) if kind[0] == "A"}

    @functools.cached_property
    def holder(self) -> dict[str, int]:
        """On each of those axes, the position of the ranks that hold the value."""
        return {axis: stage % self.mesh.size(axis) for axis, stage in self.stages.items()}

    def is_held_at(self, coords: Coords) -> bool:
        return not self.stages or all(coords[axis] == position for axis, position in self.holder.items())

    def split(self, axis: str) -> tuple[int, Split]:
        """The dimension that an `S` axis splits, and how."""
        return next((d, s) for d, splits in enumerate(self.splits) for s in splits if s.axis == axis)

    def placement(self, axis: str) -> Placement:
        if axis in self.stages:
            return Placement.at(self.stages[axis], self.mesh.size(axis))
        if self.kind(axis) != "S":
            return Placement(self.kind(axis))
        dim, split = self.split(axis)
        return Placement("S", dim, split.blocks)

    def with_kind(self, axes: Iterable[str], kind: str) -> Layout:
        """This layout with each of `axes` changed to `kind`, and any splits over those axes removed."""
        axes = set(axes)
        kinds = tuple(kind if axis in axes else old for axis, old in zip(self.mesh.axes, self.kinds))
        return Layout(self.mesh, kinds, tuple(tuple(s for s in d if s.axis not in axes) for d in self.splits))

    def with_stages(self, stages: Mapping[str, int]) -> Layout:
        layout = self
        for axis, stage in stages.items():
            layout = layout.with_kind([axis], f"A{stage}")
        return layout

    def with_split(self, dim: int, split: Split, outermost: bool = False) -> Layout:
        base = self.with_kind([split.axis], "S")
        splits = list(base.splits)
        splits[dim] = (split, *splits[dim]) if outermost else (*splits[dim], split)
        return Layout(self.mesh, base.kinds, tuple(splits))

    @property
    def dual(self) -> Layout:
        """The layout of this value's gradient."""
        return Layout(self.mesh, tuple(DUAL.get(kind, kind) for kind in self.kinds), self.splits)

    def local_shape(self, shape: Sequence[int], coords: Coords) -> Shape:
        """A rank at another stage holds an empty tensor, which for a scalar has one dimension."""
        if not self.is_held_at(coords):
            return (0,) * (len(shape) or 1)
        return tuple(local_size(n, splits, coords) if splits else n for n, splits in zip(shape, self.splits))

    def held_ranges(self, shape: Sequence[int], coords: Coords) -> list[Ranges]:
        """The indices of each dimension that a rank holds. They match its `local_shape`."""
        if not self.is_held_at(coords):
            return [[] for _ in shape or (0,)]
        return [held_ranges(n, splits, coords) for n, splits in zip(shape, self.splits)]

    def largest_shape(self, shape: Sequence[int]) -> Shape:
        """The local shape of the first rank that holds the value, which no other rank's exceeds."""
        return self.local_shape(shape, dict.fromkeys(self.mesh.axes, 0) | self.holder)

    @property
    def type(self) -> Type:
        """This layout as a `Type`.

        Axes come in mesh order, except that those which split the same dimension come outermost first.
        """
        nests = [iter(splits) for splits in self.splits]
        order = [next(nests[self.split(a)[0]]).axis if self.kind(a) == "S" else a for a in self.mesh.axes]
        return Type((axis, self.placement(axis)) for axis in order)

    def type_on(self, axes: Iterable[str]) -> Type:
        """This layout's type, restricted to `axes`."""
        axes = set(axes)
        return Type(entry for entry in self.type.entries if entry[0] in axes)

    def differing(self, other: Layout) -> tuple[str, ...]:
        """The axes that a type must name to turn this layout into `other`."""
        moved = {s.axis for a, b in zip(self.splits, other.splits) if a != b for s in (*a, *b)}
        return tuple(a for a in self.mesh.axes if a in moved or self.kind(a) != other.kind(a))

    def change_to(self, other: Layout) -> str:
        """Such as "<tp: P> to <tp: I>", for the reason of a reshard. A symbolic number of blocks reads as `n`."""
        changed = self.differing(other)

        def text(layout: Layout) -> str:
            entries = layout.type_on(changed).entries
            return ", ".join(
                f"{a}: S({p.dim}, blocks=n)" if type(p.blocks) is EqualBlocks else f"{a}: {p}" for a, p in entries
            )

        return f"<{text(self)}> to <{text(other)}>"

    def __str__(self) -> str:
        return str(self.type)


def latest_stages(layouts: Iterable[Layout]) -> dict[str, int]:
    """Where an op on values of these layouts runs."""
    stages: dict[str, int] = {}
    for layout in layouts:
        stages |= {axis: max(stage, stages.get(axis, 0)) for axis, stage in layout.stages.items()}
    return stages


def resolve(wanted: Type, current: Layout, shape: Sequence[int], subject: str) -> Layout:
    """The layout that results from applying the type `wanted` to a value whose layout is `current`.

    Axes that `wanted` leaves out keep their placement. `subject` names the value in errors.
    """
    mesh, ndim = current.mesh, len(shape)
    kinds = list(current.kinds)
    named: list[list[Split]] = [[] for _ in shape]
    touched = set()
    for name, placement in wanted.entries:
        axis = mesh.find(name)
        if placement.kind == "S" and not -ndim <= placement.dim < ndim:
            advice = f"Its dimensions are S(0) to S({ndim - 1})." if ndim else "A scalar has no dimension to split."
            what = f"{subject} has shape {list(shape)}, so it has no dimension {placement.dim}."
            raise point_at(str(wanted), str(wanted).index(f"{name}: S") + len(name) + 4, what, advice)
        if axis is None or placement.kind == "*":
            continue
        touched.add(axis)
        kinds[mesh.axes.index(axis)] = placement.kind
        if placement.kind == "A":
            _check_stage(name, placement, mesh.size(axis), subject)
            kinds[mesh.axes.index(axis)] = f"A{placement.stage}"
        if placement.kind == "S":
            named[placement.dim].append(Split(axis, mesh.size(axis), placement.blocks))
    nests = (_nest(old, new, touched) for old, new in zip(current.splits, named))
    layout = Layout(mesh, tuple(kinds), tuple(_fit_blocks(n, nest, touched) for n, nest in zip(shape, nests)))
    for dim, (n, splits) in enumerate(zip(shape, layout.splits)):
        if local_sizes(n, splits) is None:
            raise refuse(
                f"{subject} has size {n} in dimension {dim}, which the blocks of "
                f"{layout.type_on(s.axis for s in splits)} do not divide.",
                "The blocks must divide the dimension, or each chunk that outer axes leave of it.",
            )
    return layout


def _check_stage(axis: str, placement: Placement, ways: int, subject: str) -> None:
    """An axis of one rank runs all stages, as an absent axis does."""
    if ways > 1 and placement.rank >= ways:
        what = f"{subject} cannot be <{axis}: {placement}>, because {axis!r} has only {ways} ranks."
        several = f"For a further stage on one of them, write {Placement.at(placement.stage, ways)}."
        raise refuse(what, f"They are At(0) to At({ways - 1}). {several}")
    if ways > 1 and placement.stage % ways != placement.rank:
        what = f"{subject} cannot be <{axis}: {placement}>, because stages go round the {ways} ranks of {axis!r}."
        raise refuse(what, f"Write {Placement.at(placement.stage, ways)}.")


def _nest(old: Splits, named: list[Split], touched: set[str]) -> Splits:
    """The new splits of one dimension, outermost first.

    Those that the type names follow its order, and a split that is new goes as far inside as that order allows.
    """
    had = {split.axis for split in old}
    staying = [split for split in named if split.axis in had]
    in_order, stays = iter(staying), {split.axis for split in staying}
    nest = [next(in_order) if s.axis in stays else s for s in old if s.axis in stays or s.axis not in touched]
    at = len(nest)
    for split in reversed(named):
        if split.axis in had:
            at = nest.index(split)
        else:
            nest.insert(at, split)
    return tuple(nest)


def _fit_blocks(n: int, nest: Splits, touched: set[str]) -> Splits:
    """An axis that the type leaves out becomes a plain split if its blocks do not divide its new chunks."""
    fitted: Splits = ()
    for split in nest:
        keeps_blocks = split.axis in touched or local_sizes(n, (*fitted, split)) is not None
        fitted += (split if keeps_blocks else Split(split.axis, split.ways),)
    return fitted

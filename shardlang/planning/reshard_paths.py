"""Breaks any change of layout into steps that each make at most one collective.

A step adds or removes only the innermost splits of a dimension. Steps that shrink the local tensor come first, and
all-gathers last. So the local tensor stays near the larger of its first and last size, and is reduced when smallest.
"""

from __future__ import annotations

import functools

from shardlang.graph.transfers import COLLECTIVES, action
from shardlang.language.chunks import Split
from shardlang.language.layout import Layout

Step = tuple[tuple[str, ...], Layout]
"""The axes that change, and the layout after the change."""


@functools.lru_cache(maxsize=65536)
def path(source: Layout, target: Layout) -> tuple[Step, ...]:
    """The steps from `source` to `target`, which must be `V` on the same axes."""
    direct = _direct(source, target)
    idle = [axis for axis in source.mesh.axes if source.mesh.size(axis) == 1]
    idle = [axis for axis in idle if "S" in (source.kind(axis), target.kind(axis))]
    if not idle:
        return direct
    return min(direct, _path_without_axes(idle, source, target), key=lambda steps: _count_collectives(source, steps))


def _path_without_axes(idle: list[str], source: Layout, target: Layout) -> tuple[Step, ...]:
    """A path that removes the size-1 axes `idle` first, and adds them back last.

    A split over one rank cuts nothing, so it can be added or removed at any depth of nesting.
    """
    leaving = [((a,), source.with_kind(idle[: i + 1], "I")) for i, a in enumerate(idle) if source.kind(a) != "I"]
    entering = [((a,), target.with_kind(idle[i + 1 :], "I")) for i, a in enumerate(idle) if target.kind(a) != "I"]
    return (*leaving, *_direct(source.with_kind(idle, "I"), target.with_kind(idle, "I")), *entering)


def _count_collectives(source: Layout, steps: tuple[Step, ...]) -> tuple[int, int]:
    """How many of the steps communicate in forward, and how many in backward."""
    befores = (source, *(after for _, after in steps))
    real = [(before, after, axes[0]) for before, (axes, after) in zip(befores, steps) if source.mesh.real(axes)]
    forward = sum(action(before, after, axis) in COLLECTIVES for before, after, axis in real)
    return forward, sum(action(after.dual, before.dual, axis) in COLLECTIVES for before, after, axis in real)


def _direct(source: Layout, target: Layout) -> tuple[Step, ...]:
    steps: list[Step] = []
    before = current = source
    while current != target:
        axis, after = _next_step(current, target)
        if steps and _can_merge(before, current, after, steps[-1][0], axis):
            steps[-1] = ((*steps[-1][0], axis), after)
        else:
            before = current
            steps.append(((axis,), after))
        current = after
    return tuple(steps)


@functools.lru_cache(maxsize=65536)
def cost(source: Layout, target: Layout) -> tuple[int, int, int, int]:
    """A sort key for choosing which of a value's existing layouts to reshard to `target`.

    It counts reductions, then forward collectives, then backward collectives, then steps.
    """
    forward, backward = [], []
    for axes, after in path(source, target):
        forward.append(action(source, after, axes[0]))
        backward.append(action(after.dual, source.dual, axes[0]))
        source = after
    sums = sum(name in ("all_reduce", "reduce_scatter") for name in forward)
    return sums, sum(n in COLLECTIVES for n in forward), sum(n in COLLECTIVES for n in backward), len(forward)


def _next_step(current: Layout, target: Layout) -> tuple[str, Layout]:
    """The next axis to change on the way to `target`, and the layout after that change."""
    due: list[tuple[int, Split]] = []
    surplus: list[str] = []
    for dim, (have, want) in enumerate(zip(current.splits, target.splits)):
        if have != want[: len(have)]:
            surplus.append(have[-1].axis)
        elif len(have) < len(want):
            due.append((dim, want[len(have)]))
    for kinds in ("IR", "P", "S"):
        for dim, split in due:
            if current.kind(split.axis) in kinds and (kinds != "S" or split.axis in surplus):
                return split.axis, current.with_split(dim, split)
    for change in (("P", "I"), ("P", "R"), ("I", "R")):
        for axis, pair in zip(current.mesh.axes, zip(current.kinds, target.kinds)):
            if pair == change:
                return axis, current.with_kind([axis], pair[1])
    for axis, old, new in zip(current.mesh.axes, current.kinds, target.kinds):
        # A value comes to a stage from `I`, `R` or another stage. It leaves for `I`, `P` or another stage.
        if old != new and "A" in (old[0], new[0]) and old != "S":
            direct = old != "P" and new not in "RS"
            return axis, current.with_kind([axis], new if direct else "I")
    if surplus:
        # An axis that will split again may still get there by an all-to-all, so it is gathered last.
        axis = min(surplus, key=lambda a: target.kind(a) == "S")
        return axis, current.with_kind([axis], "I" if axis in target.axes("SA") else target.kind(axis))
    axis = next(a for a in current.mesh.axes if current.kind(a) != target.kind(a))
    return axis, current.with_kind([axis], target.kind(axis))


def _can_merge(before: Layout, middle: Layout, after: Layout, axes: tuple[str, ...], axis: str) -> bool:
    """Whether this step changes `axis` as the previous step changed `axes`, so that one collective can do both."""

    def change(old: Layout, new: Layout, name: str) -> list[tuple[str, int]]:
        return [(p.kind, p.dim) for p in (old.placement(name), new.placement(name))]

    same_stage = before.stages == middle.stages == after.stages
    return axis not in axes and same_stage and change(before, middle, axes[0]) == change(middle, after, axis)

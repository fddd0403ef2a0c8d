"""Carries plain Python objects, such as a key-value cache, into a trace and out again as pytrees.

The traced module works on copies. What it changes in them comes back among the results, and is then set on the
caller's objects. So a call is keyed by what an object holds, and a new cache needs no new trace.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from shardlang import trees
from shardlang.tracing.tracer import Tracer


@dataclasses.dataclass(frozen=True)
class Packed:
    """An object, and those of its attributes that whoever unpacks it does not know yet."""

    kind: type
    number: int
    attributes: dict[str, Any]
    deleted: tuple[str, ...] = ()


def is_ours(kind: type) -> bool:
    """Whether a class is shardlang's own. The examples' classes count as the user's."""
    return kind.__module__.startswith("shardlang.") and not kind.__module__.startswith("shardlang.examples")


@functools.lru_cache(maxsize=1024)
def _is_plain(kind: Any) -> bool:
    """Whether an instance is data, all of which is in its `__dict__`."""
    slotted = any(vars(base).get("__slots__") for base in kind.__mro__)
    behaves = any("__call__" in vars(base) for base in kind.__mro__)
    return kind.__new__ is object.__new__ and bool(kind.__dictoffset__) and not (slotted or behaves or is_ours(kind))


class Objects:
    """Numbers the objects of one call, in the same way on both sides of the trace."""

    def __init__(self) -> None:
        self.by_number: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}

    def _add(self, number: int, thing: Any) -> None:
        self.by_number[number], self._numbers[id(thing)] = thing, number

    def pack(self, tree: Any) -> Any:
        """The tree with a `Packed` for each object."""
        return trees.map_leaves(self._pack, tree)

    def _pack(self, leaf: Any) -> Any:
        kind: Any = type(leaf)
        if not _is_plain(kind):
            return leaf
        if id(leaf) in self._numbers:
            return Packed(kind, self._numbers[id(leaf)], {})
        self._add(number := len(self.by_number), leaf)
        return Packed(kind, number, self.pack(vars(leaf)))

    def unpack(self, tree: Any, inside: Callable[[Any], Any] | None = None, depth: int = 0) -> Any:
        """The tree with its objects, updated or made anew. `inside` maps the leaves that objects hold."""
        if type(tree) is Packed:
            if tree.number not in self.by_number:
                self._add(tree.number, object.__new__(tree.kind))
            thing = self.by_number[tree.number]
            vars(thing).update(self.unpack(tree.attributes, inside, depth + 1))
            for name in tree.deleted:
                del vars(thing)[name]
            return thing
        level = trees.branch(tree)
        if level is None:
            return inside(tree) if inside and depth else tree
        return level.rebuild([self.unpack(child, inside, depth) for child in level.children])

    def snapshot(self) -> dict[int, dict[str, list[Any]]]:
        """The leaves of each attribute of each object."""
        return {
            number: {name: list(trees.leaves(value)) for name, value in vars(thing).items()}
            for number, thing in self.by_number.items()
        }

    def changes(self, before: dict[int, dict[str, list[Any]]]) -> list[Packed]:
        """The attributes that have been set, or written in place, since a snapshot."""
        found = []
        for number, old in before.items():
            thing = self.by_number[number]
            changed = {name: v for name, v in vars(thing).items() if name not in old or differs(v, old[name])}
            deleted = tuple(name for name in old if name not in vars(thing))
            if changed or deleted:
                found.append(Packed(type(thing), number, self.pack(changed), deleted))
        return found


def differs(value: Any, before: list[Any]) -> bool:
    """Whether a tree's leaves are no longer those of `before`, or have been written in place."""
    now = list(trees.leaves(value))
    written = any(isinstance(leaf, Tracer) and leaf.memory.writes for leaf in now)
    return written or len(now) != len(before) or any(a is not b for a, b in zip(now, before))

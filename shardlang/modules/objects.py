"""Carries plain Python objects, such as a key-value cache, into a trace and out again as pytrees.

The traced module works on copies. What it changes in them comes back among the results, and is then set on the
caller's objects. So a call is keyed by what an object holds, and a new cache needs no new trace.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from shardlang import trees
from shardlang.runtime.sharded import Sharded
from shardlang.tracing.tracer import Memory, Tracer

_LEAVES = frozenset({Sharded, torch.Tensor, torch.dtype, torch.device, type(None), bool, int, float, str})
"""Decoding packs and unpacks a cache for each token, so what a cache is made of takes short ways."""


class Packed(NamedTuple):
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
        kind: Any = type(tree)
        if kind is dict:
            return {key: item if type(item) in _LEAVES else self.pack(item) for key, item in tree.items()}
        if (level := trees.branch(tree)) is not None:
            return level.rebuild([self.pack(child) for child in level.children])
        if not _is_plain(kind):
            return tree
        if id(tree) in self._numbers:
            return Packed(kind, self._numbers[id(tree)], {})
        self._add(number := len(self.by_number), tree)
        return Packed(kind, number, self.pack(vars(tree)))

    def unpack(self, tree: Any, inside: Callable[[Any], Any] | None = None, depth: int = 0) -> Any:
        """The tree with its objects, updated or made anew. `inside` maps the leaves that objects hold."""
        if type(tree) is Packed:
            if tree.number not in self.by_number:
                self._add(tree.number, object.__new__(tree.kind))
            thing = self.by_number[tree.number]
            own = vars(thing)
            for name, value in tree.attributes.items():
                own[name] = value if not inside and type(value) in _LEAVES else self.unpack(value, inside, depth + 1)
            for name in tree.deleted:
                del own[name]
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

    def changes(self, before: dict[int, dict[str, list[Any]]], updated: Collection[Memory]) -> list[Packed]:
        """The attributes that have been set since a snapshot, or written in place in other memory than `updated`."""
        found = []
        for number, old in before.items():
            thing = self.by_number[number]
            changed = {name: v for name, v in vars(thing).items() if name not in old or differs(v, old[name], updated)}
            deleted = tuple(name for name in old if name not in vars(thing))
            if changed or deleted:
                found.append(Packed(type(thing), number, self.pack(changed), deleted))
        return found


def differs(value: Any, before: list[Any], updated: Collection[Memory]) -> bool:
    """Whether a tree's leaves are no longer those of `before`, or were written in other memory than `updated`."""
    now = list(trees.leaves(value))
    written = any(isinstance(leaf, Tracer) and leaf.memory.writes and leaf.memory not in updated for leaf in now)
    return written or len(now) != len(before) or any(a is not b for a, b in zip(now, before))

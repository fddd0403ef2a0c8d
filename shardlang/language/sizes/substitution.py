"""Puts numbers in the place of the symbolic sizes in a shape, a node or a whole graph."""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import attrs
import torch

from shardlang.language.sizes.environment import Values
from shardlang.language.sizes.size import Size

_T = TypeVar("_T")
_SEQUENCES = (tuple, list, torch.Size)
_LEAVES = frozenset([int, float, bool, str, type(None), torch.dtype, torch.device])


class Template(Generic[_T]):
    """Finds the sizes in nested containers, slices, partials and attrs classes once, to replace them many times.

    What holds no size is shared with the original, and what is one object in the original is one object in the copy.
    """

    def __init__(self, thing: _T) -> None:
        self.thing = thing
        self.sizes: list[Size] = []
        self._steps: list[tuple[Any, Mapping[Any, int]]] = []
        """Each object that holds a size, innermost first, with the earlier steps that give its changed parts."""
        self._visit(thing, {})

    def _visit(self, thing: Any, seen: dict[int, int | None]) -> int | None:
        if id(thing) not in seen:
            seen[id(thing)] = None
            changed = {
                key: step
                for key, part in _parts(thing)
                if type(part) not in _LEAVES and (step := self._visit(part, seen)) is not None
            }
            if changed or type(thing) is Size:
                seen[id(thing)] = len(self._steps)
                self._steps.append((thing, changed))
                self.sizes += [] if changed else [thing]
        return seen[id(thing)]

    def map(self, function: Callable[[Size], Any]) -> _T:
        made: list[Any] = []
        for thing, changed in self._steps:
            made.append(_rebuilt(thing, {key: made[i] for key, i in changed.items()}) if changed else function(thing))
        return made[-1] if made else self.thing

    def at(self, values: Values) -> _T:
        return self.map(lambda size: size.at(values))


def _parts(thing: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(thing)
    if kind in _SEQUENCES:
        return enumerate(thing)
    if kind is dict:
        return thing.items()
    if kind is slice:
        return enumerate((thing.start, thing.stop, thing.step))
    if kind is functools.partial:
        return enumerate((thing.func, thing.args, thing.keywords))
    fields = getattr(kind, "__attrs_attrs__", ())
    return [(field.alias, getattr(thing, field.name, None)) for field in fields if field.init]


def _rebuilt(thing: Any, changes: dict[Any, Any]) -> Any:
    kind = type(thing)
    if kind is dict:
        return {**thing, **changes}
    if hasattr(kind, "__attrs_attrs__"):
        return attrs.evolve(thing, **changes)
    parts = [changes.get(index, part) for index, part in _parts(thing)]
    if kind is functools.partial:
        return functools.partial(parts[0], *parts[1], **parts[2])
    return slice(*parts) if kind is slice else kind(parts)


def sizes_in(thing: Any) -> list[Size]:
    return Template(thing).sizes


def hides_size(thing: Any) -> bool:
    """Whether a size can be reached from any kind of object, such as an instance or a closure."""
    todo, seen = [thing], set[int]()
    while todo:
        item = todo.pop()
        if type(item) is Size or type(item) is torch.SymInt:
            return True
        if id(item) not in seen and not isinstance(item, type | types.ModuleType | torch.Tensor):
            seen.add(id(item))
            is_function = type(item) is types.FunctionType
            todo += (
                [item.__closure__, item.__defaults__, item.__kwdefaults__] if is_function else gc.get_referents(item)
            )
    return False


def at_sizes(thing: _T, values: Values) -> _T:
    """`thing` as it is in a call whose symbols have `values`."""
    return Template(thing).at(values)


def hinted(thing: _T) -> _T:
    """`thing` as it is in the traced call. No guard is recorded, so the caller must guard what it learns from it."""
    return Template(thing).map(lambda size: size.as_traced)


def pinned(thing: _T) -> _T:
    """`thing` with plain numbers, for code that cannot take sizes. The trace is then valid for those numbers only."""
    return Template(thing).map(int)

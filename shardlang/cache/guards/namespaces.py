"""Which names running code uses in the dicts of instances, classes and modules, and the guards for those names."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from shardlang.cache.guards.introspection import (
    IMMUTABLE_TYPE,
    is_dunder,
    is_special,
)
from shardlang.cache.guards.kinds import (
    MISSING,
    EntryGuard,
    Guard,
    NewAttributeGuard,
)

NO_DICT: dict[str, Any] = {}
"""The table of an object that has no `__dict__`."""
_ON_EVERY_OBJECT = {*dir(object), "__module__", "__dataclass_fields__"}


class Namespace:
    """The dict of an instance, a class or a module: a copy of it, and the names in it that running code uses."""

    def __init__(self, name: str, table: dict[str, Any], holder: Any = None) -> None:
        self.name, self.table, self.holder, self.before = name, table, holder, dict.copy(table)
        self.used: dict[str, bool] = {}
        """Whether each name is read. Some are absent from the dict."""
        self.classes: list[Namespace] = []
        """Where an attribute is looked for next."""
        self.native: dict[str, Any] = {}
        """The attributes that C code provides, such as slots."""
        self.is_whole = False
        """Whether every name in it may be read."""

    def label(self, key: Any) -> str:
        return f"{self.name}.{key}" if self.name else str(key)


class Namespaces:
    """Every namespace that a trace has reached.

    Args:
        reach: Is given the label and the value of each entry that comes to be used, and whether it is read.
        guard_native: Is given the label, the object and the name of each such attribute that is in no dict.
    """

    def __init__(
        self, reach: Callable[[str, Any, bool], None], guard_native: Callable[[str, Any, str, bool], None]
    ) -> None:
        self.by_id: dict[int, Namespace] = {}
        """By the `id` of their objects."""
        self.proxies: dict[int, Any] = {}
        """By the `id` of an object that passes attribute reads on, the object behind it."""
        self._reach, self._guard_native = reach, guard_native
        self._globals: dict[int, Namespace] = {}
        self._anywhere: dict[str, bool] = {}
        self._waiting: dict[int, tuple[Any, dict[str, bool]]] = {}
        """The attributes that were used on objects which are not reached, in case they come to be."""

    def behind(self, value: Any) -> Any:
        """The object whose attributes are read through this one."""
        while id(value) in self.proxies:
            value = self.proxies[id(value)]
        return value

    def add(self, space: Namespace) -> None:
        self.by_id[id(space.holder)] = space
        self._use_present(space, self._anywhere)
        if (waiting := self._waiting.pop(id(space.holder), None)) is not None:
            self.use(space, waiting[1])
            if "__dict__" in waiting[1]:
                self.use_all(space, waiting[1]["__dict__"])

    def use(self, space: Namespace, names: Mapping[str, bool]) -> None:
        new = {name: read for name, read in names.items() if space.used.get(name, -1) < read}
        if not new:
            return
        space.used.update(new)
        for name, read in new.items():
            if name in space.before:
                self._reach(space.label(name), space.before[name], read)
            elif name in space.native:
                self._guard_native(space.label(name), space.holder, name, read)
        for of_class in space.classes:
            self.use(of_class, new)

    def _use_present(self, space: Namespace, names: Mapping[str, bool]) -> None:
        if present := (space.before.keys() & names.keys()) | (space.native.keys() & names.keys()):
            self.use(space, {name: names[name] for name in present})

    def use_globals(self, table: dict[str, Any], names: Mapping[str, bool]) -> None:
        if id(table) not in self._globals:
            self._globals[id(table)] = Namespace("", table)
        space = self._globals[id(table)]
        # Earlier code may not have named a global, but then it has not set it either.
        space.before.update({name: table[name] for name in names.keys() - space.used.keys() if name in table})
        self.use(space, names)

    def use_unreached(self, value: Any, names: Mapping[str, bool]) -> None:
        """Notes attributes of an object that has no namespace, as one that the function made has none."""
        # Its class is from outside all the same.
        kind = torch.Tensor if isinstance(value, torch.Tensor) else type(value)
        if (of_class := self.by_id.get(id(kind))) is not None:
            self.use(of_class, names)
        if (kind is not torch.Tensor and not kind.__flags__ & IMMUTABLE_TYPE) or kind is types.SimpleNamespace:
            waiting = self._waiting.setdefault(id(value), (value, {}))[1]
            waiting.update({name: read or waiting.get(name, False) for name, read in names.items()})

    def use_anywhere(self, names: Mapping[str, bool]) -> None:
        """Notes attributes that may be those of any object."""
        if new := {name: read for name, read in names.items() if self._anywhere.get(name, -1) < read}:
            new = {name: read for name, read in new.items() if name not in _ON_EVERY_OBJECT}
            self._anywhere.update(new)
            for space in list(self.by_id.values()):
                self._use_present(space, new)

    def use_all(self, space: Namespace, read: bool) -> None:
        """Notes every attribute of an object and of its classes."""
        # PyTorch's own classes have hundreds of methods, and no settings.
        for each in (space, *(own for own in space.classes if not own.holder.__module__.startswith("torch."))):
            if not each.is_whole:
                each.is_whole = True
                names = [name for name in (*each.before, *each.native) if not is_dunder(name)]
                self.use(each, dict.fromkeys(names, read))

    def entry_guards(self, has_run: Callable[[str, Any], bool]) -> Iterator[Guard]:
        """A guard for each name that was used, and for each special method of a class that `has_run`."""
        for space in (*self._globals.values(), *self.by_id.values()):
            owner = space.holder if isinstance(space.holder, type) else None
            names = {key: self._anywhere[key] for key in (space.table.keys() & self._anywhere if space.name else ())}
            if owner is not None:
                names |= {key: False for key, value in space.before.items() if has_run(key, value)}
            if space.is_whole:
                names |= {key: True for key in space.table.keys() - space.before.keys() if not is_dunder(key)}
            for key, read in (names | space.used).items():
                value = space.before.get(key, MISSING)
                # `NewAttributeGuard` covers all of an object's absent names at once.
                if not _is_patch(value) and (value is not MISSING or key in space.table or not space.name):
                    yield EntryGuard(space.label(key), value, read, space.table, key, owner)

    def new_attribute_guards(self) -> Iterator[Guard]:
        for space in self.by_id.values():
            if space.table is not NO_DICT:
                # Libraries mark a module with a new attribute when they rework it, as when they merge an adapter.
                any_name = space.is_whole or isinstance(space.holder, torch.nn.Module)
                matters = functools.partial(_matters, space.table, space.used, self._anywhere, any_name)
                yield NewAttributeGuard(space.name, frozenset(space.table), False, space.table, matters)


def _matters(table: dict[str, Any], used: Any, anywhere: Any, is_whole: bool, name: Any) -> bool:
    if _is_patch(table.get(name)):
        return False
    return is_special(name, table.get(name)) if is_dunder(name) else is_whole or name in used or name in anywhere


def _is_patch(value: Any) -> bool:
    """Whether this is one of the functions that stand in for PyTorch's only while a trace runs."""
    function = value.__func__ if type(value) is classmethod else value.fget if type(value) is property else value
    return type(function) is types.FunctionType and ".tracing.patches." in function.__globals__.get("__name__", "")

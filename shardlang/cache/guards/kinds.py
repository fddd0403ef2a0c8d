"""The kinds of guard, each of which remembers one piece of Python state."""

from __future__ import annotations

import collections
import contextlib
import types
from collections.abc import Callable
from typing import Any

import attrs
import numpy
import torch

MISSING: Any = object()
PLAIN = (int, float, complex, str, bytes, type(None), range, torch.dtype, torch.device, numpy.generic)
"""Immutable types, whose values are compared rather than their identities."""


def same(a: Any, b: Any) -> bool:
    """Whether no program could tell two values apart, short of `is`."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, bytes | str | types.MethodType | types.BuiltinMethodType):
        return a == b
    return isinstance(a, PLAIN) and (a == b or a != a) and repr(a) == repr(b)


@attrs.define(eq=False)
class Guard:
    name: str
    """How the user would write the state, such as `config.scale`."""
    value: Any
    is_read: bool
    """Whether the function may read the state, rather than only record in it."""

    def now(self) -> Any:
        """The state's present value, for the kinds that remember one."""
        return None

    def holds(self) -> bool:
        return same(self.now(), self.value)

    def restore(self) -> None:
        """Puts the remembered value back, if the state can be written."""


@attrs.define(eq=False)
class EntryGuard(Guard):
    """One entry of a dict, or its absence: a global, or an attribute of an instance, a class or a module."""

    table: dict[Any, Any]
    key: Any
    owner: type | None = None
    """The class whose dict the table is."""

    def now(self) -> Any:
        return dict.get(self.table, self.key, MISSING)

    def restore(self) -> None:
        if self.owner is not None:
            _assign(self.owner, self.key, self.value)
        elif self.value is MISSING:
            self.table.pop(self.key, None)
        else:
            self.table[self.key] = self.value


@attrs.define(eq=False)
class AttributeGuard(Guard):
    """An attribute that is in no dict: a slot, a cell's contents, or a function's code."""

    holder: Any
    attribute: str

    def now(self) -> Any:
        return read_attribute(self.holder, self.attribute)

    def restore(self) -> None:
        _assign(self.holder, self.attribute, self.value)


@attrs.define(eq=False)
class InstanceGuard(Guard):
    """That an object keeps its class, which is `value`, and its `__dict__`. A thread-local has one for each thread."""

    holder: Any
    table: dict[str, Any]

    def holds(self) -> bool:
        return type(self.holder) is self.value and self.holder.__dict__ is self.table


@attrs.define(eq=False)
class CallGuard(Guard):
    """The result of a call without arguments, such as a context variable's value or an array's bytes."""

    read: Callable[[], Any]
    write: Callable[[Any], Any] | None = None

    def now(self) -> Any:
        return self.read()

    def restore(self) -> None:
        if self.write is not None:
            self.write(self.value)


@attrs.define(eq=False)
class ContentsGuard(Guard):
    """All the items of a list, set or deque, or the keys and then the values of a dict."""

    container: Any

    def now(self) -> tuple[Any, ...]:
        return contents(self.container)

    def restore(self) -> None:
        base = builtin_base(type(self.container))
        base.clear(self.container)
        if issubclass(base, dict):
            for key, value in zip(self.value, self.value[len(self.value) // 2 :]):
                base.__setitem__(self.container, key, value)
        else:
            (base.update if base is set else base.extend)(self.container, self.value)


@attrs.define(eq=False)
class ParametersGuard(Guard):
    """A module's parameters, by `id`. Those that the trace used are its inputs, so their `id` is never reused."""

    container: dict[str, Any]
    names: tuple[str, ...]
    """Held so that their `id`s are not reused either."""

    def holds(self) -> bool:
        return list(map(id, contents(self.container))) == self.value


@attrs.define(eq=False)
class NewAttributeGuard(Guard):
    """That an object gains no attribute which the function looked for. `value` is the names that it had."""

    table: dict[Any, Any]
    matters: Callable[[Any], bool]

    def added(self) -> list[Any]:
        return [key for key in self.table.keys() - self.value if self.matters(key)]

    def holds(self) -> bool:
        return not self.added()


def read_attribute(holder: Any, attribute: str) -> Any:
    try:
        return getattr(holder, attribute)
    except (AttributeError, ValueError):  # An empty cell raises ValueError.
        return MISSING


def _assign(holder: Any, attribute: str, value: Any) -> None:
    with contextlib.suppress(AttributeError):
        if value is MISSING:
            delattr(holder, attribute)
        else:
            setattr(holder, attribute, value)


CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque, tuple, frozenset)


def builtin_base(kind: type) -> Any:
    """The built-in container that a class derives from, whose methods run none of the user's code."""
    return next(base for base in CONTAINERS if issubclass(kind, base))


def contents(container: Any) -> tuple[Any, ...]:
    base = builtin_base(type(container))
    items = tuple(base.__iter__(container))
    return items + tuple(base.values(container)) if issubclass(base, dict) else items

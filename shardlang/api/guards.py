"""Watches the Python state that a trace may have read, so that a change to it causes a new trace.

That is each variable that the function closes over and each global that it names, the same for the user's
functions that it can reach, and the contents of the containers, objects and modules among them.
"""

from __future__ import annotations

import functools
import operator
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import torch

from shardlang.errors import is_users

_MISSING = object()
_PLAIN = (int, float, complex, str, bytes, bool, type(None), torch.dtype, torch.device)
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_MOST_ITEMS = 4096
_MODULE_STATE = ("training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


@attrs.frozen(eq=False)
class Guard:
    name: str
    read: Callable[[], Any]
    value: Any
    contents: bool = False
    """Whether `value` is a snapshot of a container."""

    def holds(self) -> bool:
        now = self.read()
        if self.contents:
            return len(now) == len(self.value) and all(map(_same, now, self.value))
        return _same(now, self.value)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and repr(a) == repr(b))


def _cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _items(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_own(filename: str | None) -> bool:
    return bool(filename) and is_users(str(filename)) and not str(filename).startswith(_INSTALLED)


class _Walk:
    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.seen: dict[int, Any] = {}
        self.names: set[str] = set()
        """Every attribute and global that the code met so far names."""
        self.objects: list[tuple[str, Any, set[str]]] = []
        self.todo: list[tuple[str, Any]] = []

    def run(self, function: Any, statics: Iterable[tuple[str, Any]]) -> None:
        self.todo += [("the function", function), *statics]
        self.root = function
        while self.todo:
            while self.todo:
                self.visit(*self.todo.pop())
            for name, holder, done in self.objects:
                for attribute in self.names - done:
                    self.attribute(name, holder, attribute)
                done |= self.names

    def watch(self, name: str, read: Callable[[], Any]) -> None:
        self.guards.append(Guard(name, read, read()))
        self.todo.append((name, self.guards[-1].value))

    def attribute(self, name: str, holder: Any, attribute: str) -> None:
        if attribute in vars(holder):
            self.watch(f"{name}.{attribute}", functools.partial(vars(holder).get, attribute, _MISSING))

    def visit(self, name: str, value: Any) -> None:
        if isinstance(value, (*_PLAIN, torch.Tensor)) or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            self.function(name, value)
        elif isinstance(value, list | tuple | dict | set):
            self.container(name, value)
        else:
            self.todo += [(name, part) for part in self.parts(name, value)]

    def function(self, name: str, function: types.FunctionType) -> None:
        if hasattr(function, "__wrapped__"):
            self.todo.append((name, function.__wrapped__))
        if function is not self.root and not _is_own(function.__code__.co_filename):
            return
        names = _names(function.__code__)
        self.names |= names
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self.watch(variable, functools.partial(_cell, cell))
        for variable in names & function.__globals__.keys():
            self.watch(variable, functools.partial(function.__globals__.get, variable, _MISSING))
        self.todo += [(name, function.__defaults__), (name, function.__kwdefaults__)]

    def container(self, name: str, container: Any) -> None:
        if len(container) <= _MOST_ITEMS:
            if not isinstance(container, tuple):
                self.guards.append(Guard(name, functools.partial(_items, container), _items(container), contents=True))
            self.todo += [(name, item) for item in _items(container)]

    def parts(self, name: str, value: Any) -> Iterator[Any]:
        if isinstance(value, types.MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, types.ModuleType):
            if _is_own(getattr(value, "__file__", None)):
                self.objects.append((name, value, set()))
        elif isinstance(value, type):
            methods = [m for m in vars(value).values() if isinstance(m, types.FunctionType)]
            if value.__module__ == "__main__" or any(_is_own(method.__code__.co_filename) for method in methods):
                self.objects.append((name, value, set()))
                yield from value.__bases__
        elif hasattr(value, "__dict__") and not type(value).__module__.startswith("shardlang.runtime"):
            self.names |= {"__call__", "__wrapped__"}
            if isinstance(value, torch.nn.Module):
                self.names |= {"forward", *_MODULE_STATE, *(k for k, v in vars(value).items() if isinstance(v, _PLAIN))}
            self.objects.append((name, value, set()))
            yield type(value)


def snapshot(function: Any, statics: Iterable[tuple[str, Any]]) -> list[Guard]:
    """Guards on all that the function and its static arguments reach, as it is now."""
    walk = _Walk()
    walk.run(function, statics)
    return walk.guards


class Guards:
    """Checks many guards at once. Those that the traced function changed itself, such as a counter, are dropped."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self.guards = [guard for guard in guards if guard.holds()]
        self._reads = [guard.read for guard in self.guards if not guard.contents]
        self._values = [guard.value for guard in self.guards if not guard.contents]
        self._containers = [guard for guard in self.guards if guard.contents]

    def broken(self) -> str | None:
        """The name of something that has changed."""
        unchanged = all(map(operator.is_, [read() for read in self._reads], self._values))
        return next(
            (guard.name for guard in (self._containers if unchanged else self.guards) if not guard.holds()), None
        )

"""Finds the Python state that a trace may read, and makes a guard for each part of it.

That is each variable that the function closes over and each global that it names, the same for the user's
functions that it can reach, and the contents of the containers, objects and modules among them. A library's code
is not read, so every setting of its `nn.Module`s is watched.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
import random
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import numpy
import torch

from shardlang import compat
from shardlang.cache.bytecode import name_usage
from shardlang.errors import is_users

_MISSING = object()
_PLAIN = (int, float, complex, str, bytes, bool, type(None), torch.dtype, torch.device)
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)
_MOST_ITEMS = 4096
_DEFAULT = "a default argument"
_MODULE_STATE = ("training", compat.PARAMETERS, compat.BUFFERS, compat.SUBMODULES, *compat.MODULE_HOOKS)
_MODULE_PLUMBING = vars(torch.nn.Module()).keys() - set(_MODULE_STATE)


@attrs.frozen(eq=False)
class Guard:
    name: str
    read: Callable[[], Any]
    value: Any
    write: Callable[[Any], None]
    """Puts back what `read` gave."""
    container: Any = None
    """The container of which `value` is a snapshot, if it is one."""

    def holds(self) -> bool:
        now = self.read()
        if self.container is not None:
            return len(now) == len(self.value) and all(map(_same, now, self.value))
        return _same(now, self.value)


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return a == b if isinstance(a, bytes) else isinstance(a, _PLAIN) and repr(a) == repr(b)


def _cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _assign(holder: Any, attribute: str, value: Any) -> None:
    if value is _MISSING:
        with contextlib.suppress(AttributeError):
            delattr(holder, attribute)
    else:
        setattr(holder, attribute, value)


def _items(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _refill(container: Any, items: tuple[Any, ...]) -> None:
    container.clear()
    if isinstance(container, list | collections.deque):
        container.extend(items)
    else:
        container.update(zip(items, items[len(items) // 2 :]) if isinstance(container, dict) else items)


def _overwrite(array: numpy.ndarray, data: bytes) -> None:
    array[...] = numpy.frombuffer(data, array.dtype).reshape(array.shape)


def _has_slots(value: Any) -> bool:
    return hasattr(type(value), "__slots__") and not type(value).__module__.startswith(("shardlang.", "torch."))


def _is_own(filename: str | None) -> bool:
    return bool(filename) and is_users(str(filename)) and not str(filename).startswith(_INSTALLED)


def _is_own_class(kind: type) -> bool:
    methods = [m for m in vars(kind).values() if isinstance(m, types.FunctionType)]
    return kind.__module__ == "__main__" or any(_is_own(method.__code__.co_filename) for method in methods)


class GuardCollector:
    """What a function and its static arguments reach."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.seen: dict[int, Any] = {}
        self.names: set[str] = set()
        """Every attribute and global that the code met so far names."""
        self.strings: set[str] = set()
        """The strings met so far, any of which `getattr` may be given."""
        self.looked_up: set[str] = set()
        self.read = {_DEFAULT}
        self.advanced: set[str] = set()
        self.compares_identity = False
        self.iterators: list[str] = []
        self.objects: list[tuple[str, Any, set[str]]] = []
        self.todo: list[tuple[str, Any]] = []
        self.generators: list[tuple[str, Any, bytes]] = []
        """Python's and NumPy's random generators, each with its state."""
        self.watched: set[tuple[int, str]] = set()

    def run(self, function: Any, statics: Iterable[tuple[str, Any]]) -> None:
        self.todo += [("the function", function), *statics]
        self.root = function
        while self.todo:
            while self.todo:
                self.visit(*self.todo.pop())
            if self.looked_up:
                self.names |= self.strings
            for name, holder, done in self.objects:
                for attribute in self.names - done:
                    self.attribute(name, holder, attribute)
                done |= self.names

    def watch(self, name: str, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self.guards.append(Guard(name, read, read(), write))
        self.todo.append((name, self.guards[-1].value))

    def attribute(self, name: str, holder: Any, attribute: str) -> None:
        own, of_class = getattr(holder, "__dict__", {}), getattr(type(holder), attribute, _MISSING)
        in_slot = isinstance(of_class, types.MemberDescriptorType) and _has_slots(holder)
        # An instance may come to override a default that its class has.
        known = in_slot or attribute in own or attribute in self.looked_up or isinstance(of_class, _PLAIN)
        if known and (id(holder), attribute) not in self.watched:
            self.watched.add((id(holder), attribute))
            read = functools.partial(functools.partial(getattr, holder) if in_slot else own.get, attribute, _MISSING)
            self.watch(f"{name}.{attribute}", read, functools.partial(_assign, holder, attribute))

    def settings(self, name: str, holder: Any, depth: int = 2) -> None:
        """Watches all that an object holds, and the same in the objects among that, such as a model's config."""
        if (id(holder), "__dict__") in self.watched:
            return
        self.watched.add((id(holder), "__dict__"))
        self.guards.append(Guard(f"an attribute of {name}", vars(holder).__len__, len(vars(holder)), lambda _: None))
        for attribute, value in vars(holder).items():
            if attribute not in _MODULE_PLUMBING:
                self.attribute(name, holder, attribute)
                if depth and hasattr(value, "__dict__") and not callable(value) and not torch.is_tensor(value):
                    self.settings(f"{name}.{attribute}", value, depth - 1)

    def visit(self, name: str, value: Any) -> None:
        if isinstance(value, str) and value.isidentifier():
            self.strings.add(value)
        if isinstance(value, (*_PLAIN, torch.Tensor)) or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        owner = value.__self__ if isinstance(value, types.MethodType | types.BuiltinMethodType) else value
        if type(owner) in _GENERATORS:
            self.generators.append((name, owner, pickle.dumps(owner)))
        elif isinstance(value, types.FunctionType):
            self.function(name, value)
        elif isinstance(value, list | tuple | dict | set | collections.deque):
            self.container(name, value)
        elif isinstance(value, numpy.ndarray):
            if value.size <= _MOST_ITEMS and not value.dtype.hasobject:
                self.watch(name, value.tobytes, functools.partial(_overwrite, value))
        else:
            self.iterators += [name] * isinstance(value, Iterator)
            self.todo += [(name, part) for part in self.parts(name, value)]

    def function(self, name: str, function: types.FunctionType) -> None:
        if hasattr(function, "__wrapped__"):
            self.todo.append((name, function.__wrapped__))
        if function is not self.root and not _is_own(function.__code__.co_filename):
            return
        found = name_usage(function.__code__)
        self.names |= found.names
        self.strings.update(filter(str.isidentifier, found.strings))
        if is_users(function.__code__.co_filename):
            self.looked_up |= found.looked_up
            self.read |= found.read | found.looked_up
            self.advanced |= found.advanced
            self.compares_identity |= found.compares_identity
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self.watch(variable, functools.partial(_cell, cell), functools.partial(_assign, cell, "cell_contents"))
        for variable in function.__globals__.keys() & found.names:
            read = functools.partial(function.__globals__.get, variable, _MISSING)
            self.watch(variable, read, functools.partial(function.__globals__.__setitem__, variable))
        self.todo += [(_DEFAULT, function.__defaults__), (_DEFAULT, function.__kwdefaults__)]
        self.objects.append((name, function, set()))

    def container(self, name: str, container: Any) -> None:
        if len(container) <= _MOST_ITEMS:
            if not isinstance(container, tuple):
                read, write = functools.partial(_items, container), functools.partial(_refill, container)
                self.guards.append(Guard(name, read, read(), write, container))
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
            if _is_own_class(value):
                self.objects.append((name, value, set()))
                yield from value.__bases__
        elif type(value).__module__.startswith(("shardlang.runtime", "shardlang.communication")):
            return
        elif hasattr(value, "__dict__") or _has_slots(value):
            self.names |= {"__call__", "__wrapped__"}
            if isinstance(value, torch.nn.Module):
                self.names |= {"forward", *_MODULE_STATE, *(k for k, v in vars(value).items() if isinstance(v, _PLAIN))}
                forward = getattr(type(value).forward, "__code__", None)
                if forward is None or not _is_own(forward.co_filename):
                    self.settings(name, value)
            self.objects.append((name, value, set()))
            yield type(value)

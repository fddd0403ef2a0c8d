"""Snapshots the closure of the function of `sl.route` or `sl.local`, so that it can run after the trace has ended.

The function must then see the state from when it was passed: local tensors in place of the traced ones, and the
earlier value of a loop variable. So each object through which it reaches a tensor, or that has changed by the end of
the trace, is copied for each run. All other objects are shared with the user's code.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from shardlang import compat
from shardlang.errors import Source, refuse
from shardlang.language.sizes import NeedsNumbers, Size, hides_size

_Parts = dict[Any, Any]
_DICTS = (dict, collections.OrderedDict)
_SEQUENCES = (tuple, list, torch.Size)
_LIBRARIES = {"shardlang", "torch", "numpy", *sys.stdlib_module_names}
_MISSING = object()


class _Open(threading.local):
    closures: list[Closure]


_open = _Open()


@contextlib.contextmanager
def settling_closures() -> Iterator[None]:
    """A context around a trace. On exit, each `Closure` records which of its objects have changed since it was made."""
    _open.closures = closures = list[Closure]()
    try:
        yield
    finally:
        for closure in closures:
            closure.settle()
        closures.clear()


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _is_named_tuple(thing: Any) -> bool:
    return isinstance(thing, tuple) and hasattr(thing, "_make")


def _parts(thing: Any) -> _Parts | None:
    """The objects that `thing` refers to, by key, or None for a kind of object that is not traversed."""
    kind = type(thing)
    if kind in _SEQUENCES or _is_named_tuple(thing):
        return dict(enumerate(thing))
    if kind in _DICTS:
        return dict(thing)
    if kind is types.CellType:
        try:
            return {0: thing.cell_contents}
        except ValueError:
            return {}
    if kind is types.FunctionType:
        named = {name: thing.__globals__.get(name) for name in _global_names(thing.__code__)}
        found: _Parts = {name: value for name, value in named.items() if isinstance(value, torch.Tensor | nn.Module)}
        return found | dict(enumerate([thing.__closure__, thing.__defaults__, thing.__kwdefaults__]))
    if kind is types.MethodType:
        return {0: thing.__func__, 1: thing.__self__}
    if kind is functools.partial:
        return {0: thing.func, 1: thing.args, 2: thing.keywords}
    is_users = kind.__module__.partition(".")[0] not in _LIBRARIES and kind.__new__ is object.__new__
    if isinstance(thing, nn.Module | types.SimpleNamespace) or (is_users and kind.__dictoffset__):
        # Leave out `CALL`, so that the copy of a parallel module runs as an ordinary module.
        return {name: value for name, value in vars(thing).items() if name != compat.CALL}
    return None


def _differences(old: _Parts, new: _Parts) -> set[Any]:
    return {key for key in old.keys() | new.keys() if old.get(key, _MISSING) is not new.get(key, _MISSING)}


class Closure:
    """A snapshot of a function and of the objects that it can reach, taken when it is passed."""

    def __init__(self, function: Any, has_symbols: bool) -> None:
        self.function, self.source = function, Source.here()
        self.tensors: list[torch.Tensor] = []
        """The tensors that the function can reach."""
        self._things: dict[int, tuple[Any, _Parts | None]] = {}
        self._parents: dict[int, list[tuple[int, Any]]] = collections.defaultdict(list)
        self._settled: dict[int, set[Any]] | None = None
        self._kept: set[int] = set()
        self._changed: set[int] = set()
        todo = [function]
        while todo:
            if id(thing := todo.pop()) in self._things:
                continue
            self._things[id(thing)] = thing, (parts := _parts(thing))
            if parts and isinstance(thing, nn.Module):
                # A parallel module's dicts gather each weight on access, which works only in a trace, so read them now.
                tables = [table for table in (compat.PARAMETERS, compat.BUFFERS) if type(parts[table]) not in _DICTS]
                parts.update({table: {name: parts[table][name] for name in parts[table]} for table in tables})
            for key, part in (parts or {}).items():
                self._parents[id(part)].append((id(thing), key))
                todo.append(part)
            if isinstance(thing, torch.Tensor):
                self.tensors.append(thing)
            elif type(thing) is Size:
                int(thing)
            elif has_symbols and parts is None and _may_hold_sizes(thing) and hides_size(thing):
                raise NeedsNumbers
        _open.closures.append(self)

    def keep_own_changes(self) -> None:
        """Call after running the function. Objects that it mutates itself, such as a log, will not be copied."""
        self._kept = {key for key in self._changes() if not isinstance(self._things[key][0], nn.Module)}

    def settle(self) -> None:
        self._settled = self._copies()

    def _changes(self) -> dict[int, set[Any]]:
        looked_into = ((key, thing, parts) for key, (thing, parts) in self._things.items() if parts is not None)
        return {key: keys for key, thing, parts in looked_into if (keys := _differences(parts, _parts(thing) or {}))}

    def _copies(self) -> dict[int, set[Any]]:
        """By `id`, each object to copy, with the keys of the parts that are not to be read from the original."""
        copies = {key: keys for key, keys in self._changes().items() if key not in self._kept}
        self._changed = set(copies)
        for key, (thing, _) in self._things.items():
            if isinstance(thing, torch.Tensor | Size) or (isinstance(thing, nn.Module) and compat.CALL in vars(thing)):
                copies.setdefault(key, set())
        todo = list(copies)
        while todo:
            for parent, key in self._parents[todo.pop()]:
                if parent not in self._kept:
                    todo += [parent] * (parent not in copies)
                    copies.setdefault(parent, set()).add(key)
        return copies

    def with_tensors(self, tensors: Mapping[int, Any]) -> Any:
        """The function, with a replacement for some of `self.tensors`, which are given by their `id`."""
        return _Copier(self, self._copies() if self._settled is None else self._settled, tensors).copy(self.function)


def _may_hold_sizes(thing: Any) -> bool:
    return isinstance(thing, tuple | list | dict | set | slice | torch.SymInt) or hasattr(type(thing), "__slots__")


class _Copier:
    def __init__(self, closure: Closure, copies: Mapping[int, set[Any]], tensors: Mapping[int, Any]) -> None:
        self.closure, self.copies, self.made = closure, copies, dict(tensors)

    def copy(self, thing: Any) -> Any:
        if id(thing) in self.made or id(thing) not in self.copies or isinstance(thing, torch.Tensor):
            return self.made.get(id(thing), thing)
        kind: Any = type(thing)
        made: Any
        if kind is Size:
            return thing.as_traced
        if kind is types.CellType:
            # Register a mutable object before copying its contents, since they may refer back to it.
            made = self.made[id(thing)] = types.CellType()
            for part in self._parts(thing).values():
                made.cell_contents = part
        elif kind is list:
            made = self.made[id(thing)] = []
            made += self._parts(thing).values()
        elif kind in _DICTS:
            made = self.made[id(thing)] = kind()
            made.update(self._parts(thing))
        elif isinstance(thing, tuple) or kind in (types.FunctionType, types.MethodType, functools.partial):
            made = self.made[id(thing)] = _immutable_like(thing, self._parts(thing))
        else:
            made = self.made[id(thing)] = kind.__new__(kind)
            vars(made).update(self._parts(thing))
        return made

    def _parts(self, thing: Any) -> _Parts:
        then, now, keys = self.closure._things[id(thing)][1] or {}, _parts(thing) or {}, self.copies[id(thing)]
        is_unchanged = id(thing) not in self.closure._changed
        for key in keys:
            old = then.get(key)
            if isinstance(old, torch.Tensor) and id(old) in self.made and is_unchanged and now.get(key) is not old:
                what = "A tensor that this function closes over has been replaced since the shard_fn was traced."
                raise refuse(what, "Pass that tensor as an argument.", self.closure.source)
        return {key: self.copy(part) if key in keys else now.get(key, part) for key, part in then.items()}


def _immutable_like(thing: Any, parts: _Parts) -> Any:
    kind = type(thing)
    if kind is types.MethodType:
        return types.MethodType(parts[0], parts[1])
    if kind is functools.partial:
        return functools.partial(parts[0], *parts[1], **parts[2])
    if kind is not types.FunctionType:
        return (kind._make if _is_named_tuple(thing) else kind)(parts.values())
    named = {name: part for name, part in parts.items() if isinstance(name, str)}
    scope = thing.__globals__ | named if named else thing.__globals__
    function = types.FunctionType(thing.__code__, scope, thing.__name__, parts[1], parts[0])
    function.__kwdefaults__ = parts[2]
    return function

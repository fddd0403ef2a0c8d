"""The objects from outside a trace that its function can reach, each as it was before the function touched it.

An object is reached through a variable, an attribute or a container that running code uses. So whatever the function
makes for itself is never reached, and a library costs only as much as the part of it that runs.
"""

from __future__ import annotations

import abc
import array
import contextvars
import ctypes
import dataclasses
import functools
import gc
import io
import logging
import operator
import pickle
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch

from shardlang import compat
from shardlang.cache.guards.bytecode import usage_of
from shardlang.cache.guards.introspection import (
    IMMUTABLE_TYPE,
    hides_state,
    is_dunder,
    is_shardlangs,
    is_special,
    native_attributes,
    position,
)
from shardlang.cache.guards.kinds import (
    CONTAINERS,
    MISSING,
    PLAIN,
    AttributeGuard,
    CallGuard,
    ContentsGuard,
    EntryGuard,
    Guard,
    InstanceGuard,
    builtin_base,
    contents,
    read_attribute,
)
from shardlang.cache.guards.namespaces import NO_DICT, Namespace, Namespaces
from shardlang.cache.keys import leaf_key
from shardlang.runtime.sharded import Sharded
from shardlang.tracing.flex.patch import REDIRECTED
from shardlang.tracing.tracer import Tracer

MOST_ITEMS = 100_000
MOST_BYTES = 2**20
"""A larger container or array would take too long to compare in every call."""

LRU_CACHE: Any = type(functools.lru_cache(len))
_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)
_CTYPES = (ctypes.Array, ctypes.c_int.__base__, ctypes.Structure)
_BUFFERS: Any = (numpy.ndarray, bytearray, array.array, memoryview, *_CTYPES)
_WRAPPERS: tuple[type, ...] = (
    *(types.MethodType, types.MethodWrapperType, types.MappingProxyType, types.CellType, functools.partial),
    *(property, staticmethod, classmethod, operator.attrgetter, operator.methodcaller, operator.itemgetter),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
"""Written in C, and made of the objects that the garbage collector finds in them."""
_IGNORED = (
    logging.Logger,
    logging.Handler,
    types.CodeType,
    types.FrameType,
    dataclasses.Field,
    Tracer,
)
_CONVERSIONS = {"__index__", "__int__", "__float__", "__array__"}
"""PyTorch calls these from inside an op, where calls are not observed."""
_MODULE_TABLES = (compat.PARAMETERS, compat.BUFFERS, compat.SUBMODULES, *compat.MODULE_HOOKS)
_MODULE_STATE = dict.fromkeys((*_MODULE_TABLES, "forward", compat.CALL), False)
_SPARSE = (types.FunctionType, torch.Tensor, torch.nn.Parameter, Sharded)
_NAMES = ("__name__", "__qualname__")
"""Functions and classes keep these outside their dicts."""
_FILE_READS = {"read", "readline", "readlines", "getvalue"}


class OutsideState:
    """Walks from each object that is reached to what it holds, and makes the guards for each kind of object."""

    def __init__(self) -> None:
        self.reached: dict[int, tuple[Any, bool]] = {}
        """By `id`, each object, and whether it is read."""
        self.namespaces = Namespaces(self.reach, self._guard_attribute)
        self.guards: dict[tuple[int, Any], Guard] = {}
        self.generators: list[tuple[str, Any, bytes]] = []
        """Python's and NumPy's random generators, each with its state."""
        self.iterators: list[tuple[str, Any, Any]] = []
        self.unguarded: list[str] = []
        """Mutable state that no guard covers."""
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.abstract_checks: dict[tuple[int, int], tuple[type, type]] = {}
        """Each class that was tested against an abstract base class, with that base."""
        self._functions: dict[int, list[tuple[str, types.FunctionType]]] = {}
        self._ran: dict[int, types.CodeType] = {}
        self._caches: list[tuple[str, Any]] = []
        self._files: list[str] = []
        self._todo: list[tuple[str, Any, bool]] = []
        self._visiting = False

    # What running code reports

    def reach(self, name: str, value: Any, read: bool = True) -> None:
        """Takes in an object, and what it holds that needs no attribute's name to get at."""
        if issubclass(type(value), PLAIN) and type(value).__module__ in ("builtins", "torch", "numpy"):
            return
        self._todo.append((name, value, read))
        if self._visiting:
            return
        self._visiting = True
        try:
            while self._todo:
                self._visit(*self._todo.pop())
        finally:
            self._visiting = False

    def ran(self, code: types.CodeType) -> None:
        self._ran[id(code)] = code
        for name, function in self._functions.pop(id(code), ()):
            self._guard_function(name, function)

    def use(self, value: Any, names: Mapping[str, bool]) -> None:
        """Notes attributes of one object."""
        value = self.namespaces.behind(value)
        is_reached = id(value) in self.reached
        # Functions and tensors are many, and few have attributes of their own, so they get a namespace only now.
        if is_reached and type(value) in _SPARSE and id(value) not in self.namespaces.by_id:
            self._add_sparse(getattr(value, "__name__", "a tensor"), value)
        if (space := self.namespaces.by_id.get(id(value))) is not None:
            self.namespaces.use(space, names)
        elif not is_reached or isinstance(value, torch.Tensor):
            self.namespaces.use_unreached(value, names)

    def use_all(self, value: Any, read: bool) -> None:
        """Notes every attribute of an object, since the name that is looked up is unknown."""
        if (space := self.namespaces.by_id.get(id(self.namespaces.behind(value)))) is None:
            self.use(value, {"__dict__": read})
        else:
            self.namespaces.use_all(space, read)

    def guard_entry(self, name: str, table: dict[Any, Any], key: Any) -> None:
        self.guards.setdefault((id(table), key), EntryGuard(name, table.get(key, MISSING), True, table, key))

    def guard_getter(self, getter: Any) -> None:
        """Guards the result of a built-in function or method that takes no arguments and changes nothing."""
        if (key := (id(getter.__self__), getter.__name__)) not in self.guards:
            read = functools.partial(_result, getter)
            self.guards[key] = CallGuard(f"{getter.__qualname__}()", read(), False, read)

    def finish_run(self) -> list[Namespace]:
        """Takes in what `functools` caches hold now, and returns the namespaces that were new among that."""
        known = len(self.namespaces.by_id)
        for name, cache in self._caches:
            self._guard_cache(name, cache)
        return list(self.namespaces.by_id.values())[known:]

    # What has been found

    def all_guards(self) -> Iterator[Guard]:
        yield from self.guards.values()
        yield from self.namespaces.entry_guards(self._has_run)

    def later_guards(self, inputs: set[int]) -> Iterator[Guard]:
        """The guards whose values are taken once tracing is over."""
        yield from self.namespaces.new_attribute_guards()
        for value, _ in self.reached.values():
            for read in compat.flag_readers(value) if type(value) is types.BuiltinFunctionType else ():
                if isinstance(flag := _flag(read), int | str):
                    name = f"PyTorch's setting {value.__name__}"
                    yield CallGuard(name, flag, False, functools.partial(_flag, read))
        if pairs := [pair for pair in self.abstract_checks.values() if not issubclass(*pair)]:
            # Only `register` can change an answer, and it also changes the token.
            answers = functools.lru_cache(1)(lambda token: tuple(issubclass(*pair) for pair in pairs))
            name = "what is registered with an abstract base class"
            yield CallGuard(name, answers(abc.get_cache_token()), False, lambda: answers(abc.get_cache_token()))
        for name, tensor in self.tensors:
            if id(tensor) not in inputs:
                yield CallGuard(name, leaf_key(tensor), False, functools.partial(leaf_key, tensor))

    def files_read(self, names: set[str]) -> list[str]:
        return [] if _FILE_READS.isdisjoint(names) else self._files

    def _has_run(self, name: str, method: Any) -> bool:
        """Whether a class's entry is a special method, which Python calls with no code naming it, and may have run."""
        if not is_special(name, method) or isinstance(method, types.MethodDescriptorType | types.WrapperDescriptorType):
            return False
        function = method.__func__ if isinstance(method, staticmethod | classmethod) else method
        return type(function) is not types.FunctionType or id(function.__code__) in self._ran

    # The walk

    def _guard_attribute(self, name: str, holder: Any, attribute: str, read: bool) -> None:
        if (guard := self.guards.get((id(holder), attribute))) is None:
            try:
                guard = AttributeGuard(name, read_attribute(holder, attribute), read, holder, attribute)
            except Exception:
                return
            # C code may make a new object for each read.
            if not guard.holds():
                return
            self.guards[id(holder), attribute] = guard
        guard.is_read |= read
        self.reach(name, guard.value, read)

    def _guard_function(self, name: str, function: types.FunctionType) -> None:
        if function is torch.compiler.is_compiling or function in REDIRECTED:
            # Its code is replaced for the length of each trace.
            return
        code = function.__code__
        for variable, cell in zip(code.co_freevars, function.__closure__ or ()):
            if variable == "__class__":
                self.reach(name, read_attribute(cell, "cell_contents"))
            else:
                self._guard_attribute(variable, cell, "cell_contents", usage_of(code).variables.get(variable, False))
        self._guard_attribute(f"the code of {function.__name__}", function, "__code__", True)
        for attribute in ("__defaults__", "__kwdefaults__"):
            if getattr(function, attribute):
                self._guard_attribute(f"a default argument of {function.__name__}", function, attribute, True)

    def _guard_cache(self, name: str, cache: Any) -> None:
        """What the cache holds must stay in it. It may grow."""
        for part in gc.get_referents(cache):
            if type(part) is dict and part is not vars(cache):
                for key, entry in part.items():
                    self.guards[id(part), id(key)] = EntryGuard(f"the cache of {name}", entry, False, part, key)
                    self.reach(f"{name}()", entry)
            elif part is not vars(cache) and not isinstance(part, type):
                self.reach(f"{name}()", part)

    def _visit(self, name: str, value: Any, read: bool) -> None:
        known, kind = self.reached.get(id(value)), type(value)
        if known is not None and (known[1] or not read):
            return
        self.reached[id(value)] = value, read
        if issubclass(kind, CONTAINERS):
            self._visit_container(name, value, read)
        elif issubclass(kind, _BUFFERS):
            self._visit_buffer(name, value, read)
        elif issubclass(kind, _WRAPPERS):
            for part in gc.get_referents(value):
                if kind is types.MappingProxyType or part is not getattr(value, "__dict__", None):
                    self.reach(name, part, read)
            if read and kind is types.MethodWrapperType and value.__name__ == "__next__":
                self.unguarded.append(f"{name}, which advances an iterator")
            if kind is functools.partial and value.func in (getattr, hasattr) and value.args:
                self.use_all(value.args[0], True)
            if kind in (operator.attrgetter, operator.methodcaller):
                self.namespaces.use_anywhere(dict.fromkeys(str(value).replace("'", ".").split("."), True))
        if known is None and kind not in CONTAINERS and kind not in _WRAPPERS:
            self._visit_object(name, value, read)

    def _visit_container(self, name: str, container: Any, read: bool) -> None:
        if container is sys.modules:
            return
        base = builtin_base(type(container))
        if base.__len__(container) > MOST_ITEMS:
            if base not in (tuple, frozenset) and read:
                self.unguarded.append(f"{name}, which has over {MOST_ITEMS:,} items")
            return
        items = contents(container)
        if base not in (tuple, frozenset):
            guard = self.guards.setdefault((id(container), None), ContentsGuard(name, items, read, container))
            # PyTorch reads a module's hooks, in code that is not observed.
            guard.is_read |= read or name.endswith(compat.MODULE_HOOKS)
        keys = items[: len(items) // 2] if issubclass(base, dict) else range(len(items))
        is_module_table = name.endswith(_MODULE_TABLES)
        for key, item in zip((*keys, *keys), items):
            if type(item) not in (int, float, str):
                key = key if type(key) in (int, str) else ...
                label = f"{name.rpartition('.')[0]}.{key}" if is_module_table else f"{name}[{key!r}]"
                self.reach(label, item, read)

    def _visit_buffer(self, name: str, buffer: Any, read: bool) -> None:
        if isinstance(buffer, numpy.ndarray) and buffer.dtype.hasobject:
            self._guard_call(name, buffer, lambda: tuple(buffer.flat), read)
        elif (buffer if isinstance(buffer, numpy.ndarray) else memoryview(buffer)).nbytes > MOST_BYTES:
            if read:
                self.unguarded.append(f"{name}, which has over {MOST_BYTES:,} bytes")
        elif isinstance(buffer, numpy.ndarray):
            self._guard_call(
                name,
                buffer,
                lambda: (buffer.shape, buffer.tobytes(), buffer.dtype.str),
                read,
                functools.partial(_overwrite, buffer),
            )
        else:
            self._guard_call(name, buffer, functools.partial(bytes, buffer), read)

    def _guard_call(self, name: str, holder: Any, call: Callable[[], Any], read: bool, write: Any = None) -> None:
        guard = self.guards.setdefault((id(holder), None), CallGuard(name, call(), read, call, write))
        guard.is_read |= read
        self.reach(name, guard.value, read)

    def _visit_object(self, name: str, value: Any, read: bool) -> None:
        kind = type(value)
        if issubclass(kind, _IGNORED) or issubclass(kind, Sharded):
            return
        if kind is types.FunctionType:
            self._visit_function(name, value)
        elif kind is types.BuiltinFunctionType:
            if not isinstance(value.__self__, types.ModuleType):
                self.reach(name, value.__self__)
        elif issubclass(kind, _GENERATORS):
            if kind is not random.SystemRandom:
                self.generators.append((name, value, pickle.dumps(value)))
        elif kind is contextvars.ContextVar:
            self._guard_call(name, value, functools.partial(_context_value, value), True)
        elif issubclass(kind, weakref.ref):
            self._guard_call(name, value, value, True)
        elif kind in weakref.ProxyTypes:
            self._visit_proxy(name, value, getattr(read_attribute(value, "__repr__"), "__self__", None))
        elif issubclass(kind, io.IOBase):
            self._files.append(name)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, torch.Tensor):
            # Any use of a parameter, even of its shape, makes it an input of the graph.
            if kind is torch.Tensor:
                self.tensors.append((name, value))
            if vars(value):
                self._add_sparse(name, value)
        elif is_shardlangs(kind.__module__) and not issubclass(kind, torch.nn.Module):
            # A nested shard_fn or a sharded module leads on to the user's function or module.
            self._visit_proxy(name, value, getattr(value, "__dict__", {}).get("__wrapped__"))
        else:
            self._visit_instance(name, value)

    def _visit_proxy(self, name: str, proxy: Any, target: Any) -> None:
        self.namespaces.proxies[id(proxy)] = target
        self.reach(name, target)

    def _visit_function(self, name: str, function: types.FunctionType) -> None:
        code = function.__code__
        if is_shardlangs(function.__globals__.get("__name__")):
            for cell in function.__closure__ or ():
                if callable(inner := read_attribute(cell, "cell_contents")):
                    self.reach(name, inner)
            return
        if id(code) in self._ran:
            self._guard_function(name, function)
        else:
            self._functions.setdefault(id(code), []).append((name, function))
        self.reach(name, vars(function).get("__wrapped__"))
        if not all(map(is_dunder, vars(function))):
            self._add_sparse(function.__name__, function)

    def _visit_class(self, kind: type) -> None:
        if kind.__flags__ & IMMUTABLE_TYPE or is_shardlangs(vars(kind).get("__module__")):
            return
        space = Namespace(kind.__name__, gc.get_referents(vars(kind))[0], kind)
        self.namespaces.by_id[id(kind)] = space
        space.native = dict.fromkeys(_NAMES)
        space.classes = self._classes((*kind.__mro__[1:], *type(kind).__mro__))
        if len(kind.__mro__) > 2 and not kind.__module__.startswith("torch"):
            bases = AttributeGuard(f"the bases of {space.name}", kind.__bases__, False, kind, "__bases__")
            self.guards[id(kind), "__bases__"] = bases
        self.namespaces.add(space)
        for name, value in space.before.items():
            if is_special(name, value):
                self.reach(space.label(name), value)

    def _classes(self, kinds: tuple[type, ...]) -> list[Namespace]:
        for kind in kinds:
            if id(kind) not in self.reached:
                self.reached[id(kind)] = kind, True
                self._visit_class(kind)
        return [self.namespaces.by_id[id(kind)] for kind in kinds if id(kind) in self.namespaces.by_id]

    def _visit_instance(self, name: str, value: Any) -> None:
        kind: Any = type(value)
        has_dict = kind.__dictoffset__ or issubclass(kind, threading.local)
        table = read_attribute(value, "__dict__") if has_dict else None
        is_module = issubclass(kind, types.ModuleType)
        space = Namespace(name, table if isinstance(table, dict) else NO_DICT, value)
        space.classes, space.native = self._classes(kind.__mro__), native_attributes(kind)
        if space.table is not NO_DICT and not is_module:
            guard = InstanceGuard(f"the class or the __dict__ of {name}", kind, False, value, space.table)
            self.guards[id(value), "__class__"] = guard
        if kind is LRU_CACHE:
            self._caches.append((name, value))
            self._guard_cache(name, value)
        elif hasattr(kind, "__next__"):
            self.iterators.append((name, value, position(value)))
        elif hides_state(kind):
            self.unguarded.append(f"{name}, a {kind.__name__} whose state is not in Python")
        self.namespaces.add(space)
        if issubclass(kind, torch.nn.Module):
            self.namespaces.use(space, _MODULE_STATE)
        elif is_module:
            self.namespaces.use(space, {"__getattr__": True})
        if any(type(own.before.get(method)) is types.FunctionType for own in space.classes for method in _CONVERSIONS):
            self.use_all(value, True)

    def _add_sparse(self, name: str, value: Any) -> None:
        space = Namespace(name, vars(value), value)
        space.classes = self._classes(type(value).__mro__)
        if type(value) is types.FunctionType:
            space.native = dict.fromkeys((*_NAMES, "__doc__", "__code__", "__defaults__", "__kwdefaults__"))
        self.namespaces.add(space)


def _flag(read: Callable[[], Any]) -> Any:
    """A getter may need arguments, or refuse a mixture of old and new settings."""
    try:
        return read()
    except (TypeError, RuntimeError):
        return MISSING


def _result(getter: Callable[[], Any]) -> Any:
    try:
        return tuple(result) if isinstance(result := getter(), list) else result
    except OSError:  # The working directory has been deleted.
        return MISSING


def _context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _overwrite(target: numpy.ndarray, saved: tuple[Any, bytes, str]) -> None:
    target[...] = numpy.frombuffer(saved[1], target.dtype).reshape(saved[0])

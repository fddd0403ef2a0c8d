"""Observes which Python functions run during a trace, and tells `OutsideState` what each of them can read."""

from __future__ import annotations

import abc
import functools
import gc
import importlib.util
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.cache.guards.bytecode import Path, Usage, usage_of
from shardlang.cache.guards.introspection import is_shardlangs
from shardlang.cache.guards.kinds import CONTAINERS, MISSING, PLAIN, contents
from shardlang.cache.guards.outside_state import LRU_CACHE, MOST_ITEMS, OutsideState
from shardlang.errors import Source
from shardlang.language.sizes import Size
from shardlang.tracing.builder import active
from shardlang.tracing.call_hook import CallHook

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
_REPORTING = ("logging", "warnings", "traceback", "linecache", "pdb", "bdb", "importlib", "_frozen_importlib")
"""What these read has no bearing on a result."""
_MODULE_PLUMBING = {getattr(torch.nn.Module, f"__{verb}attr__").__code__ for verb in ("get", "set", "del")}
"""These look names up in a module's parameters, buffers and submodules, which are always guarded."""
_MOST_STEPS = 3 * MOST_ITEMS
"""A search from names to objects to more names could otherwise take in the whole process."""
_WITHOUT_SETTINGS = (*PLAIN, torch.Tensor, types.CodeType, types.BuiltinFunctionType)
_ENVIRONMENT: Any = os.environ
_OUTSIDE_WORLD = {
    **dict.fromkeys(("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns"), "the time"),
    **dict.fromkeys(("datetime.now", "datetime.today", "date.today"), "the time"),
    **dict.fromkeys(("open", "stat", "listdir"), "a file"),
    "urandom": "the system's random numbers",
}
"""By their qualified names, the built-in functions whose results no guard can cover."""
_GETTERS = {"getcwd", "lock.locked", "SimpleQueue.qsize", "SimpleQueue.empty", "Generator.initial_seed"}
"""Those that a guard can call again, as it can any class's `__subclasses__`."""
_GIVES_SIZES = {"shape", "size", "numel", "stride"}
_ABSTRACT_CHECKS = (abc.ABCMeta.__instancecheck__.__code__, abc.ABCMeta.__subclasscheck__.__code__)


@attrs.frozen
class _Function:
    """What to do whenever one function is entered."""

    code: types.CodeType
    usage: Usage
    of_variables: dict[str, dict[str, bool]]
    """The attributes that it takes from its arguments and closed-over variables."""
    counts_reads: bool
    is_standard: bool
    """Whether it is the standard library's, whose globals are not followed."""
    is_users: bool
    followed: dict[int, set[str]] = attrs.Factory(dict)
    """By `id`, the objects that earlier calls had all guarded, and the names that were followed from each."""


class Observation:
    def __init__(self, function: Callable[..., Any], statics: Iterable[tuple[str, Any]]) -> None:
        self.state = OutsideState()
        self.names: set[str] = set()
        """Every global and attribute named by the code that ran, other than PyTorch's and the standard library's."""
        self.variables: set[str] = set()
        """The names of that code's other variables."""
        self.library_names: set[str] = set()
        """The globals, attributes and closed-over variables that PyTorch and the standard library name."""
        self.assigned: set[str] = set()
        """The attributes that it assigns, outside constructors."""
        self.given_to_next: set[str] = set()
        self.compares_identity = False
        """Whether it may have used `is` on two tensors."""
        self.tests_for_int: Source | None = None
        """A function that may tell a symbolic size from a plain one, as `type(n) is int` does."""
        self.reads_values = False
        """Whether it has read a tensor's values."""
        self.single_use: str | None = None
        """Set where the guards cannot be trusted: the state in question."""
        self._function = function
        self._functions: dict[int, _Function | None] = {}
        self._ignored: list[types.CodeType] = []
        self._uncertain: dict[types.FrameType, _Function] = {}
        """The running frames that look up unknown names on unknown objects."""
        self._imports: list[tuple[str, int, str]] = []
        self._modules: set[str] = set()
        """The names that were imported or looked up in `sys.modules`, whether or not they were found."""
        self._skipped: types.FrameType | None = None
        """The frame of an import, a compilation, a garbage collector's callback or the making of a dataclass.

        What runs within it is not observed.
        """
        self._heard = False
        for name, value in (("the function", function), ("Tensor", torch.Tensor), *statics):
            self.state.reach(name, value)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function, and observes it."""
        hook, self._heard = CallHook(self._listen), False
        try:
            with hook:
                return self._function(*args, **kwargs)
        finally:
            self.reads_values |= bool(active.trace and active.trace.has_read)
            self._uncertain.clear()
            self._skipped = None
            # Python calls no hook from inside another, as at a debugger's prompt.
            if hook.lost or not self._heard:
                self.single_use = "the profiler or debugger"
            for name in self._modules:
                self.state.guard_entry(f"the module {name}", sys.modules, name)
            for space in self.state.finish_run():
                # The object was made during the trace, so what it held at first is unknown.
                if changed := [name for name in self.assigned if space.used.get(name)]:
                    self.single_use = space.label(changed[0])

    def _listen(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._skipped is not None:
            if event == "return" and frame is self._skipped:
                self._skipped = None
                self._reach_imports()
        elif event == "call":
            self._heard = True
            function = self._functions.get(id(frame.f_code), MISSING)
            if function is MISSING:
                function = self._first_call(frame)
            if function is not None:
                self._enter(frame, function)
        elif event == "return":
            if type(argument) is types.ModuleType:
                self.state.reach(argument.__name__, argument)
            if self._uncertain:
                if (caller := self._uncertain.get(frame.f_back)) is not None:  # type: ignore[arg-type]
                    self._use_all_within([argument], caller)
                if (function := self._uncertain.pop(frame, None)) is not None:
                    self._use_all_within(frame.f_locals.values(), function)
        elif event == "c_call" and argument.__name__ in _LAST_NAMES:
            self._note_builtin(frame, argument)

    def _first_call(self, frame: types.FrameType) -> _Function | None:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        package = str(module).partition(".")[0]
        is_import = code.co_name == "_find_and_load" and "importlib" in str(module)
        if is_import:
            self._modules.add(frame.f_locals["name"])
        defines_class = module == "dataclasses" and code.co_name == "_process_class"
        # `torch.compile` only wraps a function, but would lead through the whole compiler.
        compiles = module == "torch" and code.co_name == "compile"
        # The garbage collector may interrupt any code, and Hypothesis and JAX give it callbacks.
        interrupts = any(getattr(callback, "__code__", None) is code for callback in gc.callbacks)
        if is_import or defines_class or compiles or interrupts or str(module).startswith(compat.COMPILER_MODULES):
            self._skipped = frame
            return None
        if package == "os" and frame.f_locals.get("self") is _ENVIRONMENT:
            self._read_environment(frame)
            return None
        if package == "abc" and code in _ABSTRACT_CHECKS:
            base, tested = map(frame.f_locals.get, code.co_varnames[:2])
            kind = type(tested) if code is _ABSTRACT_CHECKS[0] else tested
            if type(base) is abc.ABCMeta and isinstance(kind, type):
                self.state.abstract_checks[id(kind), id(base)] = kind, base
            return None
        is_standard = package in sys.stdlib_module_names and code.co_filename.startswith(_STANDARD_LIBRARY)
        if is_shardlangs(module) or code in _MODULE_PLUMBING or (is_standard and package in _REPORTING):
            # Keeping the code keeps its `id` from being used again.
            self._ignored.append(code)
            self._functions[id(code)] = None
            return None
        usage, state = usage_of(code), self.state
        # PyTorch's own counters and caches change as it runs, and decide no result.
        counts_reads = package != "torch"

        def counted(names: dict[str, bool]) -> dict[str, bool]:
            return names if counts_reads else dict.fromkeys(names, False)

        of_variables = {name: counted(used) for name, used in usage.attributes_of.items() if name not in usage.globals}
        function = _Function(code, usage, of_variables, counts_reads, is_standard, counts_reads and not is_standard)
        self._functions[id(code)] = function
        state.ran(code)
        state.namespaces.use_anywhere(counted(usage.attributes))
        if not is_standard:
            table = frame.f_globals
            every = [name for name in table if not name.startswith("__")] if usage.reads_any_global else ()
            state.namespaces.use_globals(table, counted(usage.globals | dict.fromkeys(every, True)))
            builtins = {name: False for name in usage.globals if name not in table}
            state.namespaces.use_globals(frame.f_builtins, builtins)
            for name in usage.attributes_of.keys() & usage.globals.keys() & table.keys():
                state.use(table[name], counted(usage.attributes_of[name]))
            self._imports += [(name, dots, table.get("__package__") or "") for name, dots in usage.imports]
            if "modules" in code.co_names and "sys" in code.co_names:
                self._imports += [(name, 0, "") for name in (module, *code.co_consts) if isinstance(name, str)]
                self._modules.update(name for name in code.co_consts if isinstance(name, str) and counts_reads)
            self._reach_imports()
        if function.is_users:
            self.names.update(code.co_names)
            self.variables.update(code.co_varnames, code.co_freevars)
            self.given_to_next |= usage.given_to_next
            takes_sizes = not _GIVES_SIZES.isdisjoint(code.co_names)
            if {"type", "int"} <= usage.globals.keys() or (usage.depends_on_exact_types and takes_sizes):
                self.tests_for_int = Source(code.co_filename, code.co_firstlineno)
            if code.co_name not in ("__init__", "__post_init__"):
                self.assigned |= usage.assigned
        else:
            self.library_names.update(code.co_names, code.co_freevars)
        return function

    def _enter(self, frame: types.FrameType, function: _Function) -> None:
        if function.usage.depends_on_exact_types and function.is_users and Size in map(type, frame.f_locals.values()):
            self.tests_for_int = Source(function.code.co_filename, function.code.co_firstlineno)
        if not (function.of_variables or function.usage.lookups or function.usage.identity_tests):
            return
        variables, state = frame.f_locals, self.state
        for variable, names in function.of_variables.items():
            state.use(variables.get(variable), names)
        for paths in function.usage.identity_tests if function.is_users else ():
            operands = [_resolve(frame, variables, path) for path in paths]
            self.compares_identity |= all(each is MISSING or isinstance(each, torch.Tensor) for each in operands)
        for owner_path, name_path in function.usage.lookups:
            owner, name = _resolve(frame, variables, owner_path), _resolve(frame, variables, name_path)
            if isinstance(name, str) and owner is MISSING:
                state.namespaces.use_anywhere({name: function.counts_reads})
            elif isinstance(name, str):
                state.use(owner, {name: function.counts_reads})
            elif owner is not MISSING:
                state.use_all(owner, function.counts_reads)
            elif frame not in self._uncertain:
                self._uncertain[frame] = function
                named = [frame.f_globals.get(name) for name in function.usage.globals if not function.is_standard]
                self._use_all_within([*variables.values(), *named], function)

    def _use_all_within(self, values: Iterable[Any], function: _Function) -> None:
        """Guards all settings of whatever a function can get from these values.

        That is by indexing, by the names in its code, or by the words of a string, as in a path such as "a.b.c".
        """
        # Strings are taken first, so that their words are known before any object is.
        todo = sorted([*values, *function.code.co_consts], key=lambda value: type(value) is str)
        names = set(function.code.co_names)
        seen: dict[int, Any] = {}
        objects: list[Any] = []
        steps = 0
        while todo:
            if (steps := steps + 1) > _MOST_STEPS:
                self.state.unguarded.append(f"computed names on too many objects, in {function.code.co_name}()")
                return
            value = todo.pop()
            if type(value) is str and len(value) < 200 and not names.issuperset(words := value.split(".")):
                names.update(words)
                steps += len(objects)
                todo += [part for each in objects for part in _stored_attributes(each, set(words))]
            if id(value) in seen or issubclass(type(value), _WITHOUT_SETTINGS) or value is sys.modules:
                continue
            # The standard library takes modules and their globals to define things in, as `dataclass` does.
            if function.is_standard and (_is_library(value) or (type(value) is dict and "__builtins__" in value)):
                continue
            seen[id(value)] = value
            if id(value) in self.state.namespaces.by_id:
                if names <= function.followed.get(id(value), set()):
                    continue
                function.followed[id(value)] = set(names)
            if issubclass(type(value), CONTAINERS) and len(items := contents(value)) <= MOST_ITEMS:
                todo += items
            if type(value) in CONTAINERS or is_shardlangs(type(value).__module__):
                continue
            # A whole library is no object's settings, and the function names it for the sake of what it calls.
            if not _is_library(value):
                self.state.use_all(value, function.counts_reads)
            if issubclass(type(value), torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.Sequential):
                todo += vars(value).get(compat.SUBMODULES, {}).values()
            objects.append(value)
            todo += gc.get_referents(value) if type(value) is LRU_CACHE else _stored_attributes(value, names)

    def _read_environment(self, frame: types.FrameType) -> None:
        key = frame.f_locals.get("key")
        if isinstance(key, str):
            self.state.guard_entry(f"os.environ[{key!r}]", _ENVIRONMENT._data, _ENVIRONMENT.encodekey(key))
        else:
            self.state.reach("os.environ", _ENVIRONMENT._data)

    def _reach_imports(self) -> None:
        """A module that a function imports for itself is in no variable until then."""
        waiting, self._imports = self._imports, []
        for name, dots, package in waiting:
            full = importlib.util.resolve_name("." * dots + name, package) if dots and package else name
            if full in sys.modules:
                self._modules.add(full)
                for each in (full, full.partition(".")[0]):
                    self.state.reach(each, sys.modules.get(each))
            else:
                self._imports.append((name, dots, package))

    def _note_builtin(self, frame: types.FrameType, builtin: Any) -> None:
        function = self._functions.get(id(frame.f_code))
        if function and (builtin.__qualname__ in _GETTERS or builtin.__name__ == "__subclasses__"):
            self.state.guard_getter(builtin)
        what = _OUTSIDE_WORLD.get(builtin.__qualname__)
        caller = frame
        # `Path.read_text` and its kin read on behalf of whoever calls them.
        while (function := self._functions.get(id(caller.f_code))) and function.counts_reads and caller.f_back:
            if function.is_users and what:
                self.state.unguarded.append(f"{what}, in {caller.f_code.co_name}()")
            if function.is_users or what == "the time":
                return
            caller = caller.f_back


_LAST_NAMES = {name.rpartition(".")[2] for name in (*_OUTSIDE_WORLD, *_GETTERS, "__subclasses__")}


def _resolve(frame: types.FrameType, variables: Any, path: Path | None) -> Any:
    """The value of `a.b.c` in a frame, if finding it takes no call."""
    if path is None:
        return MISSING
    start = variables[path[0]] if path[0] in variables else frame.f_globals.get(path[0], MISSING)
    return functools.reduce(_attribute, path[1:], start)


def _attribute(value: Any, name: str) -> Any:
    """An attribute that is stored, rather than computed by a descriptor or `__getattr__`."""
    found = inspect.getattr_static(value, name, MISSING)
    if found is MISSING and isinstance(value, torch.nn.Module):
        return vars(value).get(compat.SUBMODULES, {}).get(name, MISSING)
    if type(found) is types.MemberDescriptorType and not isinstance(value, type):
        return getattr(value, name, MISSING)
    return MISSING if hasattr(type(found), "__get__") and not callable(found) else found


def _stored_attributes(value: Any, names: set[str]) -> list[Any]:
    own = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
    # A class that gives its objects a `__dict__` property may have that as its own.
    own = own if isinstance(own, Mapping) else {}
    # A library's `__dict__` would lead to all of it, from any code that names both it and some object's `__dict__`.
    names = names - {"__dict__"} if _is_library(value) else names
    tables = [own, own.get(compat.SUBMODULES) or {}, *map(vars, type(value).__mro__[:-1])]
    return [_attribute(value, name) for table in tables for name in table.keys() & names]


def _is_library(value: Any) -> bool:
    if not isinstance(value, types.ModuleType):
        return False
    package = value.__name__.partition(".")[0]
    return "__path__" in vars(value) or package == "torch" or package in sys.stdlib_module_names

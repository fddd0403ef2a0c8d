"""Questions about Python objects and classes that the guards need answered."""

from __future__ import annotations

import functools
import operator
import sys
import types
from typing import Any

import numpy

_STATEFUL_PACKAGES = ("sqlite3", "mmap", "xml", "_socket", "_hashlib", "_dbm", "_gdbm")
"""The parts of the standard library whose objects, written in C, hold data that changes."""
_HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_shardlangs(module: Any) -> bool:
    """Whether a module's name is that of a part of shardlang. The examples are users."""
    return isinstance(module, str) and module.startswith("shardlang.") and not module.startswith("shardlang.examples")


def position(iterator: Any) -> Any:
    """How far an iterator has come, where Python tells."""
    if isinstance(iterator, types.GeneratorType):
        return iterator.gi_frame and (iterator.gi_frame.f_lasti, *map(id, iterator.gi_frame.f_locals.values()))
    return operator.length_hint(iterator) if type(iterator).__module__ == "builtins" else None


def is_dunder(name: Any) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def is_special(name: Any, value: Any) -> bool:
    return is_dunder(name) and (callable(value) or isinstance(value, staticmethod | classmethod))


@functools.lru_cache(maxsize=1024)
def native_attributes(kind: type) -> dict[str, Any]:
    """The attributes of a class's objects that C code provides, such as slots."""
    found = {}
    for base in kind.__mro__[:-1]:
        for name, value in vars(base).items():
            in_c = isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType)
            in_c |= isinstance(value, property) and isinstance(value.fget, types.BuiltinFunctionType)
            if in_c and not is_dunder(name) and not issubclass(kind, numpy.ndarray):
                found[name] = value
    return found


def hides_state(kind: type) -> bool:
    """Whether a class is from an extension module, other than those whose objects are known to be constants."""
    for base in kind.__mro__[:-1]:
        package = str(base.__module__).partition(".")[0]
        is_known = package in sys.stdlib_module_names or package in ("torch", "numpy", "pybind11_builtins")
        is_known &= package not in _STATEFUL_PACKAGES
        is_native = not base.__flags__ & _HEAP_TYPE or any(
            (isinstance(value, types.MethodDescriptorType) and value.__objclass__ is base)
            or type(value).__name__ == "instancemethod"
            for value in vars(base).values()
        )
        if is_native and not is_known:
            return True
    return False

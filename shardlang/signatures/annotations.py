"""Reads the types out of a function's annotations, however they are written."""

from __future__ import annotations
import __future__

import builtins
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from shardlang.errors import refuse
from shardlang.language.types import Type

_PYTHON_TYPE = re.compile(r"\s*[A-Za-z_][\w.]*\s*(\[.*\])?\s*(\|.*)?", re.DOTALL)
_PLACEMENT = re.compile(r"\s*([IRPSV]|invariant|replicated?|partial|varying)\s*", re.IGNORECASE)


class _Unknown:
    """Stands for a name that is not there at run time, such as one imported only for type checking."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(typing, name, Any)


class _Names(dict[str, Any]):
    """The namespace in which annotations are evaluated. An undefined name gives a placeholder, and no error."""

    def __missing__(self, name: str) -> Any:
        if hasattr(builtins, name) or hasattr(typing, name):
            return getattr(builtins, name, None) or getattr(typing, name)
        return _Unknown() if name.islower() else Any


def read_types(function: Callable[..., Any], scope: Mapping[str, Any]) -> dict[str, Any]:
    """For each annotated parameter, and for "return": a `Type`, a pytree prefix of them, or None.

    `scope` holds the local names where the function was defined.
    """
    code = getattr(function, "__code__", None)
    postponed = bool(code and code.co_flags & __future__.annotations.compiler_flag)
    names = _Names({**getattr(function, "__globals__", {}), **scope})
    return {
        name: _types(_evaluate(annotation, names) if postponed and isinstance(annotation, str) else annotation, names)
        for name, annotation in getattr(function, "__annotations__", {}).items()
    }


def _evaluate(text: str, names: _Names) -> Any:
    try:
        return eval(text, {}, names)
    except (AttributeError, NameError, SyntaxError, TypeError) as error:
        if "'" in text or '"' in text:
            raise refuse(f"The annotation {text} cannot be evaluated: {error}.") from None
        return None


def _types(annotation: Any, names: _Names) -> Any:
    if isinstance(annotation, Type):
        return annotation
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        if _PLACEMENT.fullmatch(annotation) or not _PYTHON_TYPE.fullmatch(annotation):
            return Type(annotation)
        evaluated = _evaluate(annotation, names)
        return None if isinstance(evaluated, str) and evaluated == annotation else _types(evaluated, names)
    if isinstance(annotation, tuple | list):
        return tuple(_types(entry, names) for entry in annotation)
    if isinstance(annotation, dict):
        return {key: _types(entry, names) for key, entry in annotation.items()}
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        marks = [m for m in arguments[1:] if isinstance(m, Type | tuple | dict) or _is_type_text(m)]
        if len(marks) > 1:
            raise refuse(f"The annotation {annotation} gives more than one type.", "Name all the axes in one.")
        return _types(marks[0] if marks else arguments[0], names)
    if origin is None or origin is typing.Literal:
        return None
    entries = [_types(argument, names) for argument in arguments]
    found = [entry for entry in entries if entry is not None and entry != ()]
    if origin is tuple and Ellipsis not in arguments:
        return tuple(entries) if found else None
    if origin in (typing.Union, types.UnionType) and any(entry != found[0] for entry in found):
        raise refuse(f"The annotation {annotation} gives more than one type.")
    return found[-1] if found else None


def _is_type_text(mark: object) -> bool:
    """Whether a piece of `Annotated` metadata looks like a type. Other libraries' strings there are ignored."""
    return isinstance(mark, str) and bool(
        re.search(r"^\s*[<{]|^\s*\w+\s*:|\bS\s*\(", mark) or _PLACEMENT.fullmatch(mark)
    )

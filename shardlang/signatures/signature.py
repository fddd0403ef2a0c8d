"""The types of a function's parameters and results."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from shardlang import trees
from shardlang.errors import Source, refuse
from shardlang.language.types import Type
from shardlang.signatures.annotations import read_types


def parse_tree(types: Any) -> Any:
    """A pytree of types as users give it, with every string parsed."""
    return trees.map_leaves(lambda leaf: None if leaf is None else Type.of(leaf), types)


@attrs.frozen
class Signature:
    name: str
    source: Source
    python: inspect.Signature
    parameters: Mapping[str, Any]
    """A pytree prefix of types for each parameter that has any."""
    result: Any

    @staticmethod
    def of(function: Callable[..., Any], in_types: Any, out_types: Any, scope: Mapping[str, Any]) -> Signature:
        name = getattr(function, "__name__", type(function).__name__)
        inner = inspect.unwrap(function)
        try:
            python = inspect.signature(function)
        except ValueError:  # a builtin has none
            python = inspect.signature(lambda *args, **kwargs: None)
        found = read_types(inner, scope)
        result = found.pop("return", None) if out_types is None else parse_tree(out_types)
        if in_types is not None:
            found = _by_name(name, python, parse_tree(in_types))
        code = getattr(inner, "__code__", None)
        source = Source(code.co_filename, code.co_firstlineno) if code else Source.here()
        return Signature(name, source, python, found, result)

    def bind(self, args: Any, kwargs: Any, function: Callable[[Any, Type | None, str], Any]) -> inspect.BoundArguments:
        """Binds a call's arguments to the parameters, and replaces each leaf with `function(leaf, type, path)`."""
        try:
            bound = self.python.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            bound.arguments[name] = trees.map_with_prefix(function, value, self.parameters.get(name), name)
        return bound


def _by_name(name: str, python: inspect.Signature, in_types: Any) -> dict[str, Any]:
    """`in_types`, in any of its accepted forms, as a dict from parameter names to types."""
    names = list(python.parameters)
    if isinstance(in_types, Type):
        return dict.fromkeys(names, in_types)
    if isinstance(in_types, dict):
        if unknown := [key for key in in_types if key not in names]:
            advice = "Give one entry for each argument, in a tuple or by name."
            raise refuse(f"in_types names {unknown[0]!r}, but the parameters of {name}() are {names}.", advice)
        return in_types
    kinds = [parameter.kind for parameter in python.parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        at = kinds.index(inspect.Parameter.VAR_POSITIONAL)
        return {**dict(zip(names[:at], in_types)), names[at]: tuple(in_types[at:]) or None}
    required = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in python.parameters.values())
    if not required <= len(in_types) <= len(names):
        advice = "Give one entry for each argument, with None for one that stays as it comes."
        raise refuse(f"in_types has {len(in_types)} entries, but {name}() takes {names}.", advice)
    return dict(zip(names, in_types))

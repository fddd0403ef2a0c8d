"""Walks nested arguments and results: tuples, lists, dicts, dataclasses and PyTorch's registered pytrees."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.errors import refuse


@attrs.frozen
class Branch:
    """One level of a tree."""

    keys: Sequence[Hashable]
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]
    context: Hashable = None
    """What else tells two branches of one class apart."""


def branch(node: Any) -> Branch | None:
    """The top level of `node`, or None for a leaf."""
    kind = type(node)
    if kind is tuple or kind is list:
        return Branch(range(len(node)), node, kind)
    if kind is dict:
        keys = tuple(node)
        return Branch(keys, list(node.values()), lambda children: dict(zip(keys, children)))
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return Branch(node._fields, node, lambda children: kind(*children))
    # PyTorch would rebuild a Size as a plain tuple.
    if kind in compat.PYTREE_NODES and kind is not torch.Size:
        entry = compat.PYTREE_NODES[kind]
        children, context = entry.flatten_fn(node)
        names = tuple(node) if isinstance(node, dict) else range(len(children))
        return Branch(names, children, lambda children: entry.unflatten_fn(children, context), repr(context))
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
        return Branch(fields, [getattr(node, f) for f in fields], lambda children: _copy(node, fields, children))
    return None


def _copy(node: Any, fields: Sequence[str], children: Sequence[Any]) -> Any:
    new = copy.copy(node)
    for field, child in zip(fields, children):
        object.__setattr__(new, field, child)
    return new


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    level = branch(tree)
    if level is None:
        return function(tree)
    return level.rebuild([map_leaves(function, child) for child in level.children])


def leaves(tree: Any) -> Iterator[Any]:
    level = branch(tree)
    if level is None:
        yield tree
    else:
        for child in level.children:
            yield from leaves(child)


def map_with_prefix(function: Callable[[Any, Any, str], Any], tree: Any, prefix: Any, path: str) -> Any:
    """Maps `function(leaf, entry, path)`, where an entry of `prefix` covers every leaf beneath its place.

    A dict in `prefix` may leave keys out, and their entry is None.
    """
    level, above = branch(tree), branch(prefix)
    if level is None:
        if above is not None and tree is not None:
            raise refuse(f"The types for {path} are a {type(prefix).__name__}, but {path} is a single value.")
        return function(tree, None if above else prefix, path)
    if above is None:
        entries = [prefix] * len(level.children)
    elif isinstance(prefix, dict):
        if unknown := [key for key in prefix if key not in level.keys]:
            raise refuse(f"The types for {path} name {unknown[0]!r}, but it has only {list(level.keys)[:20]}.")
        entries = [prefix.get(key) for key in level.keys]
    elif len(above.children) == len(level.children):
        entries = list(above.children)
    else:
        raise refuse(f"{path} has {len(level.children)} entries, but its types have {len(above.children)}.")
    return level.rebuild(
        [
            map_with_prefix(function, child, entry, f"{path}[{key!r}]")
            for key, child, entry in zip(level.keys, level.children, entries)
        ]
    )

"""Walks nested arguments and results: tuples, lists, mappings, dataclasses, block masks and PyTorch's pytrees."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.nn.attention.flex_attention import BlockMask

from shardlang import compat
from shardlang.errors import refuse

_SETTINGS = (int, float, str, bytes, type(None), torch.dtype, torch.device)
_LEAVES = frozenset({*_SETTINGS, bool, torch.Tensor})


@attrs.frozen
class Branch:
    """One level of a tree."""

    keys: Sequence[Hashable]
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]
    context: Hashable = None
    """What else tells two branches of one class apart."""
    unkeyed: Sequence[str] = ()
    """The attributes that are neither children nor part of the context, which a rebuilt branch shares."""


def branch(node: Any) -> Branch | None:
    """The top level of `node`, or None for a leaf."""
    kind: Any = type(node)
    if kind in _LEAVES:
        return None
    if kind is tuple or kind is list:
        return Branch(range(len(node)), node, kind)
    if kind is dict:
        keys = tuple(node)
        return Branch(keys, list(node.values()), lambda children: dict(zip(keys, children)))
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return Branch(node._fields, node, lambda children: kind(*children))
    if kind is BlockMask:
        return _block_mask_branch(node)
    # PyTorch would rebuild a Size as a plain tuple.
    if kind in compat.PYTREE_NODES and kind is not torch.Size:
        entry = compat.PYTREE_NODES[kind]
        children, context = entry.flatten_fn(node)
        names = tuple(node) if isinstance(node, dict) else range(len(children))
        return Branch(names, children, lambda children: entry.unflatten_fn(children, context), repr(context))
    if (declared := _fields(kind)) is not None:
        fields = [field for field in declared if hasattr(node, field)]
        children = [getattr(node, field) for field in fields]
        return Branch(
            fields, children, lambda children: _copy(node, fields, children), *_other_attributes(node, fields)
        )
    return _mapping_branch(node) if _is_mapping(kind) else None


def _block_mask_branch(mask: BlockMask) -> Branch:
    """Its children are its tables and what its function closes over, so the next batch's mask needs no new trace."""
    children: list[Any] = []
    context: list[Any] = []

    def take_apart(thing: Any, within: tuple[int, ...]) -> Callable[[Iterator[Any]], Any]:
        found = None if id(thing) in within else _parts_of(thing)
        context.append(found and (type(thing), len(found[0]), found[2]))
        if found is None:
            children.append(thing)
            return next
        makers = [take_apart(part, (*within, id(thing))) for part in found[0]]
        return lambda new: found[1]([make(new) for make in makers])

    make = take_apart(vars(mask), ())

    def rebuild(new: list[Any]) -> BlockMask:
        copied = object.__new__(BlockMask)
        vars(copied).update(make(iter(new)))
        return copied

    return Branch(range(len(children)), children, rebuild, tuple(context))


def _parts_of(thing: Any) -> tuple[Sequence[Any], Callable[[list[Any]], Any], Hashable] | None:
    """What a function or a plain container holds, how to make one that holds other things, and what else it is."""
    kind = type(thing)
    if kind in (tuple, list, dict) and (level := branch(thing)):
        return level.children, level.rebuild, tuple(level.keys)
    if kind is functools.partial and not vars(thing):
        return [thing.func, thing.args, thing.keywords], lambda new: kind(new[0], *new[1], **new[2]), None
    # A function at the top of a module stays the same object from one mask to the next.
    if kind is not types.FunctionType or vars(thing) or "<" not in thing.__qualname__:
        return None
    try:
        contents = [cell.cell_contents for cell in thing.__closure__ or ()]
    except ValueError:  # A variable has not been assigned yet.
        return None
    code, table, name = thing.__code__, thing.__globals__, thing.__qualname__

    def function(new: list[Any]) -> Any:
        made = types.FunctionType(code, table, None, new[0], tuple(map(types.CellType, new[2:])))
        made.__kwdefaults__, made.__qualname__ = new[1], name
        return made

    return [thing.__defaults__, thing.__kwdefaults__, *contents], function, (code, id(table))


@functools.lru_cache(maxsize=1024)
def _fields(kind: type) -> list[str] | None:
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None


@functools.lru_cache(maxsize=1024)
def _is_mapping(kind: type) -> bool:
    # A `Type` is a mapping too, from axes to placements.
    return issubclass(kind, Mapping) and not kind.__module__.startswith("shardlang.")


def _mapping_branch(node: Any) -> Branch | None:
    """A subclass of dict, or a mapping that keeps its items in one, as `UserDict` and `BatchEncoding` do."""
    kind, own = type(node), getattr(node, "__dict__", {})
    keys = tuple(node)
    if kind is types.MappingProxyType or kind is collections.ChainMap:
        return Branch(keys, list(node.values()), lambda children: kind(dict(zip(keys, children))))
    if isinstance(node, dict):
        base: Any = next(b for b in (collections.OrderedDict, collections.defaultdict, dict) if isinstance(node, b))
        keys, items = tuple(base.keys(node)), list(base.values(node))
        # Some classes keep each item in an attribute too.
        mirrored = [key for key, item in zip(keys, items) if key in own and own[key] is item]

        def rebuild(children: list[Any]) -> Any:
            new = base.__new__(kind)
            for key, child in zip(keys, children):
                base.__setitem__(new, key, child)
            if isinstance(node, collections.defaultdict):
                object.__setattr__(new, "default_factory", node.default_factory)
            if own:
                attributes = new if own is node else {**own, **{key: base.__getitem__(new, key) for key in mirrored}}
                object.__setattr__(new, "__dict__", attributes)
            return new

        return Branch(keys, items, rebuild, *_other_attributes(node, mirrored))
    store = next((name for name, value in own.items() if isinstance(value, dict) and tuple(value) == keys), None)
    if store is None or (inner := branch(own[store])) is None:
        return None

    def around(children: list[Any]) -> Any:
        new = object.__new__(kind)
        vars(new).update(own, **{store: inner.rebuild(children)})
        return new

    return Branch(keys, inner.children, around, *_other_attributes(node, [store]))


def _other_attributes(node: Any, children: Sequence[Any]) -> tuple[Hashable, Sequence[str]]:
    """Of the attributes beside a node's children, the plain ones with their values, and the names of the rest."""
    others = {name: value for name, value in getattr(node, "__dict__", {}).items() if name not in children}
    plain = {name: repr(value) for name, value in others.items() if _is_setting(value)}
    return tuple(plain.items()), [name for name in others if name not in plain]


def _is_setting(value: Any) -> bool:
    return isinstance(value, _SETTINGS) or (type(value) in (tuple, list) and all(map(_is_setting, value)))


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


def branches(tree: Any) -> Iterator[tuple[Any, Branch]]:
    """Each container in a tree, with its top level."""
    if level := branch(tree):
        yield tree, level
        for child in level.children:
            yield from branches(child)


def map_with_prefix(function: Callable[[Any, Any, str], Any], tree: Any, prefix: Any, path: str) -> Any:
    """Maps `function(leaf, entry, path)`, where an entry of `prefix` covers every leaf beneath its place.

    A dict in `prefix` may leave keys out, and their entry is None.
    """
    level, above = branch(tree), branch(prefix)
    if level is None:
        if prefix is not None and isinstance(tree, Mapping) and any(map(torch.is_tensor, tree.values())):
            raise refuse(f"{path} is a {type(tree).__name__}, whose tensors cannot be given types.", "Pass dict(...).")
        if above is not None and tree is not None:
            raise refuse(f"The types for {path} are a {type(prefix).__name__}, but {path} is a single value.")
        return function(tree, None if above else prefix, path)
    if above is None:
        entries = [prefix] * len(level.children)
    elif isinstance(prefix, Mapping):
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

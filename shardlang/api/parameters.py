"""Finds the values in what a user hands over to be stepped, clipped or broadcast."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping, MappingView
from typing import Any

import torch

from shardlang import trees
from shardlang.errors import refuse
from shardlang.runtime.sharded import Sharded
from shardlang.signatures.body import is_tensor

_owners: weakref.WeakValueDictionary[int, Sharded] = weakref.WeakValueDictionary()
"""By `id`, the value of which each tensor from `register_shards` is a shard."""


def shards_of(x: Sharded | torch.Tensor) -> list[torch.Tensor]:
    return x.shards if isinstance(x, Sharded) else [x]


def register_shards(x: Sharded) -> list[torch.Tensor]:
    """The shards, which `owner` will know when they come back."""
    x.keeps_gradient = False
    for shard in x.shards:
        _owners[id(shard)] = x
    return x.shards


def owner(leaf: Any) -> Any:
    """The value that a lent shard or an entry of a sharded state dict stands for. Anything else as it is."""
    value = _owners.get(id(leaf))
    if value is not None and any(shard is leaf for shard in value.shards):
        return value
    value = vars(leaf).get("sharded") if isinstance(leaf, torch.Tensor) else None
    return value if isinstance(value, Sharded) else leaf


def values_in(tree: Any, caller: str, buffers: bool = False) -> list[Any]:
    """Each value in a pytree once, in order. Modules, iterators and views of dicts count as lists."""

    def walk(node: Any) -> Iterator[Any]:
        if is_tensor(node):
            yield owner(node)
        elif (parts := _parts(node, buffers)) is not None:
            for part in parts:
                yield from walk(part)
        # The order of a set differs between processes.
        elif node is tree or (isinstance(node, set | frozenset) and any(map(is_tensor, node))):
            raise refuse(f"sl.{caller} takes tensors, modules or pytrees of them, but got a {type(node).__name__}.")

    return list({id(shards_of(value)[0]): value for value in walk(tree)}.values())


def _parts(node: Any, buffers: bool) -> Iterable[Any] | None:
    # A sharded module is no `nn.Module`.
    if hasattr(type(node), "parameters") and hasattr(type(node), "buffers"):
        return (*node.parameters(), *(node.buffers() if buffers else ()))
    if level := trees.branch(node):
        return level.children
    if isinstance(node, Mapping):
        return node.values()
    return node if isinstance(node, Iterator | MappingView | list | tuple) else None  # type: ignore[return-value]

"""The cache key of a call, built in one walk over its arguments."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy
import torch
from torch.distributed.tensor import DTensor

from shardlang import compat, trees
from shardlang.rules.registered import REGISTERED
from shardlang.runtime.sharded import Sharded

_BY_VALUE = {int, str, bool, bytes, type(None), torch.dtype, torch.device}


class Identity:
    """Keys an unhashable object by which object it is, and keeps it alive. Guards watch its contents."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def leaf_key(leaf: Any) -> Any:
    if isinstance(leaf, Sharded):
        return leaf.spec, leaf.shards[0].requires_grad
    if isinstance(leaf, DTensor):
        return compat.dtensor_key(leaf), leaf.requires_grad
    if isinstance(leaf, torch.Tensor):
        return type(leaf), leaf.shape, leaf.dtype, leaf.device, leaf.layout, leaf.requires_grad
    if isinstance(leaf, (float, complex, slice)):
        return type(leaf), repr(leaf)
    if isinstance(leaf, numpy.ndarray):
        return leaf.shape, leaf.dtype, leaf.tobytes()
    if isinstance(leaf, set):
        return set, frozenset(leaf)
    try:
        hash(leaf)
    except TypeError:
        return Identity(leaf)
    return type(leaf), leaf


def leaf_keys(leaves: list[Any]) -> list[Any]:
    """`leaf_key` of each, without a call for each of a model's weights."""
    return [(x.spec, x.shards[0].requires_grad) if type(x) is Sharded else leaf_key(x) for x in leaves]


def flatten(node: Any, key: list[Any], tensors: list[Any]) -> bool:
    """Appends a tree's structure and static leaves to `key`, and its tensors to `tensors` in `trees` order.

    Returns whether any is a DTensor.
    """
    kind = type(node)
    if kind is tuple or kind is list:
        key += kind, len(node)
        children = node
    elif kind is dict:
        key.append(tuple(node))
        children = node.values()
    elif kind in _BY_VALUE:
        key.append((kind, node))
        return False
    elif kind is not torch.Tensor and (level := trees.branch(node)) is not None:
        key.append((kind, tuple(level.keys), level.context))
        children = level.children
    else:
        key.append(leaf_key(node))
        if isinstance(node, torch.Tensor):
            tensors.append(node)
        return isinstance(node, DTensor)
    has_dtensors = False
    for child in children:
        if type(child) is Sharded:
            key += child.spec, child.shards[0].requires_grad
            tensors.append(child)
        elif type(child) in _BY_VALUE:
            key.append((type(child), child))
        elif flatten(child, key, tensors):
            has_dtensors = True
    return has_dtensors


def ambient() -> Hashable:
    """The state that changes what a function computes."""
    autocast = compat.any_autocast() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")
    )
    device = compat.default_device() if compat.function_mode_count() else None
    return torch.is_grad_enabled(), autocast, torch.get_default_dtype(), device, len(REGISTERED)

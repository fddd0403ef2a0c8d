"""Carries any Python object that holds tensors through a distributed checkpoint.

PyTorch flattens dicts and lists, and pickles everything else. That turns keys into strings, drops empty dicts, and
cannot store a sharded tensor inside a tuple or an object. So such a container is pickled here without its tensors,
which become entries of their own.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shardlang.runtime.sharded import Sharded

Path = tuple[str | int, ...]
"""The keys and indices that lead to a leaf."""

_PICKLE = "__pickle__"


def key_of(path: Path) -> str:
    """The key under which a checkpoint stores the leaf at this path."""
    return ".".join(map(str, path))


def storable(value: Any) -> Any:
    """`value` in a form that a checkpoint gives back unchanged. It reduces pending sums, so all ranks must call it."""
    if isinstance(value, Sharded):
        layout = value.spec.layout
        return value.detach().in_layout(layout.with_kind(layout.axes("P"), "I")) if layout.axes("P") else value
    if isinstance(value, torch.Tensor):
        return value
    if type(value) is dict and value and all(type(key) is str for key in value):
        return {key: storable(item) for key, item in value.items()}
    if type(value) is list:
        return [storable(item) for item in value]
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(value)
    if not pickler.tensors and not isinstance(value, Mapping | list):
        return value
    return {_PICKLE: file.getvalue(), "tensors": [storable(tensor) for _, tensor in pickler.tensors.values()]}


def tensors_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each tensor of a `storable` value, with its path."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, (*path, key))


def pickled_tensors(value: Any) -> list[Any]:
    """Each tensor that a pickle of `value` would hold."""
    pickler = _Pickler(io.BytesIO())
    pickler.dump(value)
    return [tensor for _, tensor in pickler.tensors.values()]


def rebuild(leaves: Mapping[Path, Any]) -> Any:
    """The value that was saved, from its leaves by their paths."""
    if () in leaves:
        return leaves[()]
    children: dict[Any, dict[Path, Any]] = {}
    for path, leaf in leaves.items():
        children.setdefault(path[0], {})[path[1:]] = leaf
    items = {key: rebuild(child) for key, child in children.items()}
    if items and all(isinstance(key, int) for key in items):
        # Only an empty dict leaves no entry.
        return [items.get(index, {}) for index in range(max(items) + 1)]
    return _Unpickler(items[_PICKLE], items["tensors"]).load() if _PICKLE in items else items


class _Pickler(pickle.Pickler):
    """Writes a number in place of each tensor."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, torch.Tensor):
            return self.tensors.setdefault(id(obj), (len(self.tensors), obj))[0]
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.tensors = tensors

    def persistent_load(self, pid: Any) -> Any:
        return self.tensors[pid]

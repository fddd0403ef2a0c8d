"""All that a trace knows about a sharded value, interned so that a cache lookup hashes one pointer."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang.communication.backend import Backend
from shardlang.language.layout import Layout, Shape

_interned: weakref.WeakValueDictionary[Any, Spec] = weakref.WeakValueDictionary()
_lock = threading.Lock()


@attrs.frozen(eq=False, repr=False)
class Spec:
    backend: Backend
    layout: Layout
    shapes: tuple[Shape, ...]
    """The shape that each local rank's code sees. They differ only between ragged `V` pieces."""
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(backend: Backend, layout: Layout, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device) -> Spec:
        key = (backend, layout, tuple(shapes), dtype, device)
        if (spec := _interned.get(key)) is not None:
            return spec
        with _lock:
            return _interned.setdefault(key, Spec(*key))

    @functools.cached_property
    def is_whole(self) -> bool:
        """Whether it is `I` on every axis, so that each rank holds the value and finds its whole gradient."""
        return set(self.layout.kinds) == {"I"}

    @functools.cached_property
    def is_pending(self) -> bool:
        """Whether it is `P` on some axis."""
        return "P" in self.layout.kinds

    @functools.cached_property
    def is_one_shard(self) -> bool:
        """Whether this process holds one shard of it, which is no term of a sum."""
        return len(self.shapes) == 1 and not self.is_pending

    @functools.cached_property
    def without_sizes(self) -> Spec:
        """The same for all values that differ only in their sizes."""
        return Spec.of(self.backend, self.layout, (), self.dtype, self.device)

    @functools.cached_property
    def dual(self) -> Spec:
        """That of its gradient."""
        return self.with_layout(self.layout.dual)

    def lies_like(self, other: Spec) -> bool:
        """Whether every rank holds the same indices of both, whatever their dtypes."""
        return self.backend is other.backend and self.shapes == other.shapes and self.layout == other.layout

    def with_dtype_of(self, shard: torch.Tensor) -> Spec:
        """This layout and shape, with the dtype and the device of a local tensor."""
        if shard.dtype is self.dtype and shard.device == self.device:
            return self
        return Spec.of(self.backend, self.layout, self.shapes, shard.dtype, shard.device)

    def with_layout(self, layout: Layout) -> Spec:
        return Spec.of(self.backend, layout, self.shapes, self.dtype, self.device)

    def __deepcopy__(self, memo: Any) -> Spec:
        return self

    def __repr__(self) -> str:
        shapes = " or ".join(str(list(shape)) for shape in dict.fromkeys(self.shapes))
        return f"{self.dtype} {shapes} {self.layout}"

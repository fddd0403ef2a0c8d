"""All that a trace knows about a sharded value, interned so that a cache lookup hashes one pointer."""

from __future__ import annotations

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
        with _lock:
            return _interned.setdefault(key, Spec(*key))

    def with_layout(self, layout: Layout) -> Spec:
        return Spec.of(self.backend, layout, self.shapes, self.dtype, self.device)

    def __deepcopy__(self, memo: Any) -> Spec:
        return self

    def __repr__(self) -> str:
        shapes = " or ".join(str(list(shape)) for shape in dict.fromkeys(self.shapes))
        return f"{self.dtype} {shapes} {self.layout}"

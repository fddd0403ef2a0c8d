"""A module's parameter or buffer on a mesh, with its names."""

from __future__ import annotations

import weakref

import attrs
import torch

from shardlang import compat
from shardlang.language.types import Type
from shardlang.runtime.sharded import Sharded

_from_meta: weakref.WeakValueDictionary[int, Sharded] = weakref.WeakValueDictionary()


@attrs.frozen(eq=False)
class Weight:
    """A parameter or a buffer."""

    names: tuple[str, ...]
    """More than one if it is tied."""
    value: Sharded
    uses: tuple[Type, ...]
    """The types that take it, one after another, from how it is stored to how the module sees it."""
    is_buffer: bool
    saved_as: tuple[str, ...]
    """Those of its names that a state dict has."""
    from_meta: bool

    @property
    def is_blank(self) -> bool:
        """Whether it came from the meta device, and nothing has been written into it since."""
        return self.from_meta and is_blank(self.value)


def mark_blank(value: Sharded) -> None:
    """Records that `value` stands for a tensor of the meta device, and still has to be loaded or initialised."""
    _from_meta[id(value)] = value


def is_blank(value: torch.Tensor) -> bool:
    """Whether `value` came from the meta device, and nothing has been written into it since."""
    if not isinstance(value, Sharded) or id(value) not in _from_meta:
        return False
    # Loaders write into the shards themselves.
    untouched = [shard for shard in value.shards if shard.numel() and not compat.version(shard)]
    # `module.to(...)` counts as a write, but keeps the NaN that the shards were made with.
    if untouched and (not value.writes or all(shard.isnan().all() for shard in untouched)):
        return True
    del _from_meta[id(value)]
    return False

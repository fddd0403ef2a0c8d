"""Remembers which sharded values came from the meta device, and still hold nothing worth reading."""

from __future__ import annotations

import weakref
from typing import Any

from shardlang import compat
from shardlang.errors import refuse

_from_meta: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _WritesSinceMeta(list[int]):
    """The count of writes of such a value. Its views and its entry in a state dict share it, and so find the value."""

    owner: int | None
    """The `id` of the value, until it is known to be filled."""


def mark_blank(value: Any) -> None:
    """Records that a new `Sharded` stands for a tensor of the meta device, and has to be loaded or initialised."""
    _from_meta[id(value)], value.write_count = value, _WritesSinceMeta([0])
    value.write_count.owner = id(value)


def is_blank(value: Any) -> bool:
    """Whether a tensor is such a value or shares its memory, and nothing has been written into that since."""
    count: Any = getattr(value, "write_count", None)
    if owner_id := getattr(count, "owner", None):
        owner = _from_meta.get(owner_id)
        value = owner if owner is not None and owner.write_count is count else value
    elif id(value) not in _from_meta:
        return False
    # Loaders write into the shards themselves.
    untouched = [shard for shard in value.shards if shard.numel() and not compat.version(shard)]
    # `module.to(...)` counts as a write, but keeps the NaN that the shards were made with.
    if untouched and (not value.writes or all(shard.isnan().all() for shard in untouched)):
        return True
    if _from_meta.pop(id(value), None) is not None and owner_id:
        count.owner = None
    return False


def require_filled(value: Any, name: str = "this weight") -> None:
    """Refuses to read a value that `is_blank`."""
    if is_blank(value):
        advice = "Use load_safetensors, load_checkpoint or load_state_dict first, or initialise it."
        raise refuse(f"Nothing has been loaded into {name}, which came from the meta device.", advice)

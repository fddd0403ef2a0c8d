"""Keeps the shards of a bucket next to each other in memory, so that an all-gather sends them without a copy.

Each shard has a storage object of its own, which covers only its part of the allocation. So PyTorch sees separate
tensors: each has its own version counter, and `torch.save` and `deepcopy` take only its own bytes.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

_allocations: weakref.WeakKeyDictionary[Any, tuple[torch.Tensor, int]] = weakref.WeakKeyDictionary()
"""By a shard's storage: the flat tensor that it is a part of, and the index at which it starts."""


class FlatStorage:
    """One allocation with room for tensors of `sizes` elements, one after another."""

    def __init__(self, sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self._starts = list(itertools.accumulate(sizes, initial=0))
        self._flat = torch.empty(self._starts[-1], dtype=dtype, device=device)

    def tensor(self, index: int, shape: Sequence[int], fill: float) -> torch.Tensor:
        """A new tensor in one of the places, that counts as never written. What it leaves unused there is padding."""
        flat, start = self._flat, self._starts[index]
        storage = flat.untyped_storage()[start * flat.itemsize : (start + math.prod(shape)) * flat.itemsize]
        _allocations[storage] = flat, start
        flat[start : self._starts[index + 1]].fill_(fill)
        tensor = flat.new_empty(0)
        tensor.data = flat.new_empty(0).set_(storage).view(shape)
        return tensor


def allocation_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """The storage that owns a tensor's memory: its own, or that of the `FlatStorage` which it lies in."""
    storage = tensor.untyped_storage()
    return _allocations[storage][0].untyped_storage() if storage in _allocations else storage


def as_flat(shards: Sequence[torch.Tensor], sizes: Sequence[int]) -> torch.Tensor | None:
    """The memory of all the shards, each padded to its size, or None unless they lie so in one `FlatStorage`."""
    found = _allocations.get(shards[0].untyped_storage())
    if found is None:
        return None
    flat, start = found
    stop, address, dtype = start, flat.data_ptr(), flat.dtype
    for shard, size in zip(shards, sizes):
        as_stored = shard.dtype is dtype and shard.is_contiguous() and not (shard.is_conj() or shard.is_neg())
        if (
            not as_stored
            or shard.storage_offset()
            or shard.untyped_storage().data_ptr() != address + stop * dtype.itemsize
        ):
            return None
        stop += size
    return flat[start:stop] if stop <= len(flat) else None

"""A sharded value as `torch.distributed.checkpoint` wants it: a tensor that knows which boxes this process holds.

A DTensor would not do, since it holds one box for each process. `blocks` and a simulated mesh need several.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from shardlang import compat
from shardlang.errors import refuse
from shardlang.runtime.boxes import Checkpointable
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec

aten = torch.ops.aten
_SHARD_BY_SHARD = {aten.detach, aten.alias, aten.clone, aten._to_copy, aten.empty_like, aten.zeros_like}


class Chunked(Checkpointable, torch.Tensor):
    """An entry of a sharded state dict. It has the global shape, and shares the memory of the shards in `sharded`."""

    sharded: Sharded
    check_filled: Callable[[], None] | None

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def of(value: Sharded, check_filled: Callable[[], None] | None = None) -> Chunked:
        """`check_filled` raises if the shards hold nothing worth reading yet."""
        self: Any = compat.make_wrapper(Chunked, value.shape, dtype=value.dtype, device=value.device)
        self.sharded, self.check_filled = value.detach(), check_filled
        return self

    def read(self) -> Sharded:
        if self.check_filled:
            self.check_filled()
        return self.sharded

    def full_tensor(self) -> torch.Tensor:
        """The whole value. Every rank must call it."""
        return self.read().full()

    def __create_write_items__(self, name: str, _: Any) -> Any:
        self.read()
        return super().__create_write_items__(name, self)

    spec = property(lambda self: self.sharded.spec)
    shards = property(lambda self: self.sharded.shards)

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Chunked:
        old, shards = self.sharded.spec, [function(shard) for shard in self.read().shards]
        spec = Spec.of(old.backend, old.layout, old.shapes, shards[0].dtype, shards[0].device)
        return Chunked.of(Sharded(self.sharded.mesh, spec, shards))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # An asynchronous save copies the state dict first.
        first = args[0]
        if op.overloadpacket in _SHARD_BY_SHARD:
            return first._map(lambda shard: op(shard, *args[1:], **(kwargs or {})))
        if op is aten.new_empty.default and tuple(args[1]) == first.shape:
            return first._map(lambda shard: op(shard, shard.shape, **(kwargs or {})))
        if op is aten.is_pinned.default:
            return False
        if op is aten.copy_.default and all(isinstance(arg, Chunked) for arg in args[:2]):
            ours, theirs = first.sharded, args[1].read()
            if (ours.mesh, ours.spec.layout, ours.shape) == (theirs.mesh, theirs.spec.layout, theirs.shape):
                for target, source in zip(ours.shards, theirs.shards):
                    target.copy_(source)
                return first
        raise _only_for_checkpoints(compat.op_name(op))

    def __deepcopy__(self, memo: Any) -> Chunked:
        return self._map(torch.clone)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise _only_for_checkpoints("Pickling")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Chunked({self.sharded.spec})"


def _only_for_checkpoints(what: str) -> Exception:
    advice = "It is for torch.distributed.checkpoint and load_state_dict. For whole tensors use full_state_dict()."
    return refuse(f"{what} cannot take an entry of a sharded state dict.", advice)

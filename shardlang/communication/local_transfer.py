"""One rank's part in a transfer: what it hands to the backend, and what it makes of the reply.

Both backends run this same code around their collectives, which see only contiguous buffers of equal size.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from shardlang.communication.chunking import chunker_for
from shardlang.errors import refuse
from shardlang.graph.transfers import Transfer
from shardlang.language.mesh_shape import Coords


class LocalTransfer:
    def __init__(self, transfer: Transfer, coords: Coords) -> None:
        self.transfer, self.coords = transfer, coords
        self.action, self.group, self.communicates = transfer.action, transfer.group, transfer.communicates
        self.result_dtype, self.wire_dtype = transfer.cast or transfer.dtype, transfer.wire_dtype
        self.combine = transfer.combine
        self.as_bits = self.combine != "sum" and transfer.dtype.is_floating_point
        self.member = transfer.source.mesh.rank(coords, self.group)
        self.pairs = _pairs(transfer)
        """The (from, to) members, if the step only copies tensors between ranks."""
        self.gives, self.gets = transfer.source.is_held_at(coords), transfer.target.is_held_at(coords)
        """False where the value is at another stage, before the step and after it."""
        moves = self.action != "none" and (self.gives or self.gets)
        self.old = chunker_for(transfer.source, transfer.shape, self.group, coords) if moves else None
        self.new = chunker_for(transfer.target, transfer.shape, self.group, coords) if moves else None

    @property
    def piece(self) -> list[int]:
        """The shape of one member's part of a buffer."""
        source = self.transfer.source
        shape = list(source.local_shape(self.transfer.shape, {**self.coords, **source.holder}))
        for chunker in (self.old, self.new):
            if chunker:
                shape[chunker.dim] = chunker.chunk
        return shape

    def local(self, x: torch.Tensor) -> torch.Tensor:
        """The whole of a transfer that does not communicate."""
        if not self.gets:
            return self._nothing(x)
        if not self.gives:
            return x.new_zeros(self.piece)
        if self.new:
            return self.new.take(x, self.member).to(self.result_dtype)
        if self.old:
            return self.old.embed(x, self.member)
        drops = self.member and self.action == "keep_one" and not self.transfer.changes_stage
        return torch.zeros_like(x) if drops else x

    def _nothing(self, like: torch.Tensor) -> torch.Tensor:
        return like.new_empty(
            self.transfer.target.local_shape(self.transfer.shape, self.coords), dtype=self.result_dtype
        )

    def chunks(self, x: torch.Tensor) -> torch.Tensor:
        """What `send` gives, but not yet cast."""
        if not self.gives:
            return x.new_empty(self.piece)
        if self.as_bits:
            return _ordered_bits(x, self.wire_dtype, self.combine)
        if self.old:
            x = self.old.pad(x)
        return self.new.stack(x) if self.new else x

    def send(self, x: torch.Tensor) -> torch.Tensor:
        """It may be `x` itself, or a view of it with any strides."""
        x = self.chunks(x)
        if x.dtype != self.wire_dtype:
            return x.to(self.wire_dtype, memory_format=torch.contiguous_format)
        return x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x

    def receive(self, x: torch.Tensor) -> torch.Tensor:
        """It is contiguous, so that a tensor that is gathered again lies as it did the first time."""
        if not self.gets:
            return self._nothing(x)
        if self.as_bits:
            x = _from_ordered_bits(x)
        if x.dtype != self.result_dtype:
            x = x.to(self.result_dtype)
        if self.old:
            x = self.old.join(x)
        return (self.new.trim(x, self.member) if self.new else x).contiguous()


def _pairs(transfer: Transfer) -> Sequence[tuple[int, int]] | None:
    if transfer.action not in ("send", "broadcast"):
        return transfer.pairs if transfer.action == "ppermute" else None
    (axis,) = transfer.group
    receivers = [transfer.target.holder[axis]] if transfer.action == "send" else range(transfer.source.mesh.size(axis))
    return [(transfer.source.holder[axis], receiver) for receiver in receivers]


def _flip_negatives(bits: torch.Tensor) -> torch.Tensor:
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _ordered_bits(x: torch.Tensor, dtype: torch.dtype, combine: str) -> torch.Tensor:
    """Integers in the order of the floats, with NaN winning. Gloo's and NCCL's float maxima may drop a NaN."""
    x = x.to(torch.float64 if dtype == torch.int64 else torch.float32).contiguous()
    return _flip_negatives(x.view(dtype)).masked_fill_(x.isnan(), getattr(torch.iinfo(dtype), combine))


def _from_ordered_bits(bits: torch.Tensor) -> torch.Tensor:
    return _flip_negatives(bits).view(torch.float64 if bits.dtype == torch.int64 else torch.float32)


def check_first_order() -> None:
    """Called in backward, where gradients are on only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise refuse(
            "Double backward (create_graph=True) through a shard_fn is not supported.",
            "It would run collectives that no plan lists.",
        )

"""One rank's part in a transfer: what it hands to the backend, and what it makes of the reply.

Both backends run this same code around their collectives, which see only contiguous buffers of equal size.
"""

from __future__ import annotations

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
        self.pairs = transfer.pairs if self.action == "ppermute" else None
        """The (from, to) members, if the step only copies tensors between ranks."""
        moves = self.action != "none"
        self.old = chunker_for(transfer.source, transfer.shape, self.group, coords) if moves else None
        self.new = chunker_for(transfer.target, transfer.shape, self.group, coords) if moves else None

    @property
    def piece(self) -> list[int]:
        """The shape of one member's part of a buffer."""
        shape = list(self.transfer.source.local_shape(self.transfer.shape, self.coords))
        for chunker in (self.old, self.new):
            if chunker:
                shape[chunker.dim] = chunker.chunk
        return shape

    def local(self, x: torch.Tensor) -> torch.Tensor:
        """The whole of a transfer that does not communicate."""
        if self.new:
            return self.new.take(x, self.member).to(self.result_dtype)
        if self.old:
            return self.old.embed(x, self.member)
        return torch.zeros_like(x) if self.member and self.action == "keep_one" else x

    def chunks(self, x: torch.Tensor) -> torch.Tensor:
        """What `send` gives, but not yet cast."""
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
        if self.as_bits:
            x = _from_ordered_bits(x)
        if x.dtype != self.result_dtype:
            x = x.to(self.result_dtype)
        if self.old:
            x = self.old.join(x)
        return (self.new.trim(x, self.member) if self.new else x).contiguous()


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

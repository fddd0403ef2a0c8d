"""One rank's part in the transfers that share a collective: what it sends, and what it makes of the reply."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.communication.flat_storage import as_flat
from shardlang.communication.local_transfer import LocalTransfer
from shardlang.graph.transfers import Transfer
from shardlang.language.mesh_shape import Coords

Tensors = Sequence[torch.Tensor]


def _nothing() -> None:
    pass


def _pads_at_end(part: LocalTransfer) -> bool:
    """Whether this rank's padded chunk is its shard, followed in memory by any padding."""
    return part.old is not None and (part.old.dim == 0 or part.old.sizes[part.member] == part.old.chunk)


def _joins_as_view(part: LocalTransfer) -> bool:
    """Whether the members' chunks, one after another, are the result already."""
    return part.old is not None and part.old.joins_as_view and part.wire_dtype == part.result_dtype


class BucketBuffer:
    """Packs the tensors that share one collective into a buffer, and unpacks the reply, for one rank."""

    def __init__(self, transfers: Sequence[Transfer], coords: Coords, spare: bool = False) -> None:
        """A `spare` tensor is one that nothing else reads."""
        self.before: Callable[[], Any] = _nothing
        """A backend calls this each time that it is about to run the collective."""
        self.label = ""
        """What the profiler calls the collective."""
        self.parts = [LocalTransfer(transfer, coords) for transfer in transfers]
        self.first, self.spare = self.parts[0], spare
        self.ways = transfers[0].source.mesh.size(*self.first.group)
        self.results = [(t.target.local_shape(t.shape, coords), t.cast or t.dtype) for t in transfers]
        """The shape and dtype of each tensor that comes out."""
        # A buffer has a row for each member where it holds the chunks of a split.
        self._rows_sent = (self.ways,) * (self.first.new is not None)
        self._rows_received = (self.ways,) * (self.first.old is not None)
        pieces = [part.piece for part in self.parts]
        self._sizes = [math.prod(piece) for piece in pieces]
        self._shapes = [(*self._rows_received, *piece) for piece in pieces]
        first = transfers[0]
        as_it_is = first.dtype == first.wire_dtype == self.results[0][1] and first.dtype.is_floating_point
        even = all(chunker.regular and chunker.blocks == 1 for chunker in (self.first.old, self.first.new) if chunker)
        self.plain = len(transfers) == 1 and first.combine == "sum" and as_it_is and first.dtype.itemsize > 1 and even
        """Whether it is one tensor of floats that needs no cast or padding, as most of tensor parallelism is."""
        self._may_lie_flat = self.first.action == "all_gather" and all(map(_pads_at_end, self.parts))
        self._splits_into_results = all(map(_joins_as_view, self.parts))

    def with_hook(self, before: Callable[[], Any], label: str = "") -> BucketBuffer:
        """A copy for one place in a program, since many places share a bucket's layout."""
        hooked = copy.copy(self)
        hooked.before, hooked.label = before, label
        return hooked

    def may_overwrite(self) -> bool:
        # A selective checkpoint around the call keeps products, and hands them out again.
        return self.spare and not compat.saved_tensors_are_hooked()

    def local(self, tensors: Tensors) -> Tensors:
        return [part.local(x) for part, x in zip(self.parts, tensors)]

    def send(self, tensors: Tensors) -> torch.Tensor:
        """A contiguous buffer. That of a collective which works in place is one that nothing else reads."""
        first = self.first
        if len(tensors) > 1:
            flat = as_flat(tensors, self._sizes) if self._may_lie_flat else None
            return self._packed(tensors) if flat is None else flat.to(first.wire_dtype)
        buffer = first.send(tensors[0])
        if buffer is tensors[0] and first.action in ("all_reduce", "broadcast") and not self.may_overwrite():
            return buffer.clone(memory_format=torch.contiguous_format)
        return buffer.contiguous()

    def _packed(self, tensors: Tensors) -> torch.Tensor:
        """Copies each tensor into a new buffer once, whatever its dtype and strides."""
        rows, dtype = self._rows_sent, self.first.wire_dtype
        chunks = [part.chunks(x) for part, x in zip(self.parts, tensors)]
        if all(x.dtype is dtype and x.is_contiguous() for x in chunks):
            return torch.cat([x.view(*rows, n) for x, n in zip(chunks, self._sizes)], -1)
        buffer = chunks[0].new_empty(*rows, sum(self._sizes), dtype=dtype)
        for room, x in zip(buffer.split_with_sizes(self._sizes, -1), chunks):
            room.view(x.shape).copy_(x)
        return buffer

    def receive(self, buffer: torch.Tensor) -> Tensors:
        if len(self.parts) == 1:
            return (self.first.receive(buffer),)
        split: Any = torch.split_with_sizes_copy if self._splits_into_results else torch.split_with_sizes
        pieces = split(buffer, self._sizes, -1)
        results = [e.receive(piece.view(shape)) for e, piece, shape in zip(self.parts, pieces, self._shapes)]
        if self._splits_into_results or not self._rows_received:
            return results
        # Gathered weights are freed one by one, so each gets memory of its own.
        return [x.clone() if compat.same_storage(x, buffer) else x for x in results]

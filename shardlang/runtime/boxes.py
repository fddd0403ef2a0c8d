"""The boxes of a sharded value that this process holds, and `torch.distributed.checkpoint`'s protocol over them.

A DTensor holds one box for each process. `blocks` and a simulated mesh need several.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import attrs
import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from shardlang.errors import refuse
from shardlang.language.chunks import held_ranges
from shardlang.language.mesh_shape import Coords
from shardlang.runtime.blank import require_filled
from shardlang.runtime.spec import Spec

_Span = tuple[tuple[int, slice], ...]
"""For each dimension, where a box starts in the whole value, and where it lies in its shard."""
_known_spans: weakref.WeakKeyDictionary[Spec, list[tuple[int, _Span]]] = weakref.WeakKeyDictionary()


@attrs.frozen(eq=False)
class Box:
    """A rectangle of the whole value, as a view of the shard that holds it."""

    offsets: torch.Size
    view: torch.Tensor

    @staticmethod
    def whole(tensor: torch.Tensor) -> Box:
        """All of a plain tensor."""
        return Box(torch.Size([0] * tensor.ndim), tensor.detach())

    @property
    def index(self) -> tuple[slice, ...]:
        """Where it lies in the whole value."""
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.view.shape))


def boxes(value: Any) -> list[Box]:
    """Every box of a `Sharded` that this process holds, those of simulated replicas included. A plain tensor is one."""
    if not isinstance(value, Checkpointable):
        return [Box.whole(value)]
    sharded: Any = value
    return [_box(sharded.shards[rank], span) for rank, span in _spans(sharded.spec)]


def _box(shard: torch.Tensor, span: _Span) -> Box:
    return Box(torch.Size(start for start, _ in span), shard.detach()[tuple(local for _, local in span)])


def _spans(spec: Spec) -> list[tuple[int, _Span]]:
    """Each box, with the position of its shard among this process's."""
    if spec in _known_spans:
        return _known_spans[spec]
    layout = spec.layout
    if varying := layout.mesh.real(layout.axes("V")):
        what = f"A value that is {layout.type_on(varying)} has no whole, so a checkpoint cannot hold it."
        raise refuse(what, f'Combine its pieces with sl.all_gather over "{varying[0]}".')
    if pending := layout.mesh.real(layout.axes("P")):
        what = f"A value that is {layout.type_on(pending)} is a pending sum, so a checkpoint cannot hold its shards."
        raise refuse(what, f'Use sl.reshard(x, "{layout.with_kind(pending, "I").type_on(pending)}") in its place.')
    spans = [(rank, span) for rank, coords in enumerate(spec.backend.coords) for span in _spans_of_rank(spec, coords)]
    return _known_spans.setdefault(spec, spans)


def _spans_of_rank(spec: Spec, coords: Coords) -> list[_Span]:
    if not spec.layout.is_held_at(coords):
        return []
    dims = []
    for size, splits in zip(spec.shapes[0], spec.layout.splits):
        ranges = held_ranges(size, splits, coords) if size else [(0, 0)]
        places = itertools.accumulate((stop - start for start, stop in ranges), initial=0)
        dims.append([(start, slice(at, at + stop - start)) for (start, stop), at in zip(ranges, places)])
    return list(itertools.product(*dims))


class Checkpointable:
    """The part of `Sharded` with which `torch.distributed.checkpoint` saves from its shards, and loads into them."""

    __slots__ = ()

    def full_tensor(self: Any) -> torch.Tensor:
        """`full()` under DTensor's name, for code that gathers a state dict. Every rank must call it."""
        require_filled(self)
        return self.full()

    def __create_write_items__(self: Any, name: str, _: Any) -> list[WriteItem]:
        require_filled(self, name)
        properties, chunks = TensorProperties(dtype=self.dtype), {chunk.offsets: chunk for chunk in _chunks(self)}
        return [
            WriteItem(
                MetadataIndex(name, offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for offsets, chunk in chunks.items()
        ]

    def __create_chunk_list__(self: Any) -> list[ChunkStorageMetadata]:
        base = self
        while getattr(base, "view_of", None) is not None:
            base = base.view_of.base
        if base is not self and not all(map(_share_memory, self.shards, getattr(base, "shards", [base]))):
            what = "A checkpoint cannot load into this view of a split value, since its shards are copies."
            raise refuse(what, "Load into its clone(), and copy_() that into the view.")
        return _chunks(self)

    def __get_tensor_shard__(self: Any, index: MetadataIndex) -> torch.Tensor:
        # When loading, the hint tells simulated replicas apart. When saving, it counts other ranks' boxes too.
        spans = _spans(self.spec)
        hinted = [] if index.index is None else spans[index.index : index.index + 1]
        rank, span = next(s for s in itertools.chain(hinted, spans) if tuple(at for at, _ in s[1]) == index.offset)
        return _box(self.shards[rank], span).view


def _chunks(value: Any) -> list[ChunkStorageMetadata]:
    if value.spec.backend.kind == "abstract":
        raise refuse("An abstract mesh holds no data to save or load.")
    return [ChunkStorageMetadata(box.offsets, box.view.shape) for box in boxes(value)]


def _share_memory(view: torch.Tensor, base: torch.Tensor) -> bool:
    return not view.numel() or view.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()

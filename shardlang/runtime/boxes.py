"""The boxes of a sharded value that this process holds, and `torch.distributed.checkpoint`'s protocol over them.

A DTensor holds one box for each process. `blocks` and a simulated mesh need several.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from typing import TYPE_CHECKING, Any

import attrs
import torch

from shardlang.errors import refuse
from shardlang.language.chunks import held_ranges

if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
    from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem

    from shardlang.language.mesh_shape import Coords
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
    if not hasattr(value, "spec"):
        return [Box.whole(value)]
    return [_box(value.shards[rank], span) for rank, span in _spans(value.spec)]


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
    dims = []
    for size, splits in zip(spec.shapes[0], spec.layout.splits):
        ranges = held_ranges(size, splits, coords) if size else [(0, 0)]
        places = itertools.accumulate((stop - start for start, stop in ranges), initial=0)
        dims.append([(start, slice(at, at + stop - start)) for (start, stop), at in zip(ranges, places)])
    return list(itertools.product(*dims))


class Checkpointable:
    """Lets `torch.distributed.checkpoint` save from, and load into, the `shards` of a value with a `spec`."""

    __slots__ = ()

    def __create_write_items__(self: Any, name: str, _: Any) -> list[WriteItem]:
        from torch.distributed.checkpoint import metadata, planner

        _let_the_huggingface_writer_take_several_boxes()
        properties = metadata.TensorProperties(dtype=self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in {chunk.offsets: chunk for chunk in self.__create_chunk_list__()}.values()
        ]

    def __create_chunk_list__(self: Any) -> list[ChunkStorageMetadata]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        if self.spec.backend.kind == "abstract":
            raise refuse("An abstract mesh holds no data to save or load.")
        return [ChunkStorageMetadata(box.offsets, box.view.shape) for box in boxes(self)]

    def __get_tensor_shard__(self: Any, index: MetadataIndex) -> torch.Tensor:
        # When loading, the hint tells simulated replicas apart. When saving, it counts other ranks' boxes too.
        spans = _spans(self.spec)
        hinted = [] if index.index is None else spans[index.index : index.index + 1]
        rank, span = next(s for s in itertools.chain(hinted, spans) if tuple(at for at, _ in s[1]) == index.offset)
        return _box(self.shards[rank], span).view


@functools.cache
def _let_the_huggingface_writer_take_several_boxes() -> None:
    """PyTorch's `HuggingFaceStorageWriter` puts a process's boxes in one file by name, so it keeps only the last.

    This gives a tensor's second box a file of its own, and so on, as if further processes had written them.
    """
    from torch.distributed.checkpoint import HuggingFaceStorageWriter

    write_one_file = HuggingFaceStorageWriter.write_data

    @functools.wraps(write_one_file)
    def write_data(writer: Any, plan: SavePlan, planner: SavePlanner) -> Any:
        by_name: dict[str, list[WriteItem]] = {}
        for item in plan.items:
            by_name.setdefault(item.index.fqn, []).append(item)
            if (
                not writer.save_distributed
                and item.tensor_data
                and item.tensor_data.chunk.sizes != item.tensor_data.size
            ):
                what = f"{item.index.fqn} is split, and this HuggingFaceStorageWriter takes only whole tensors."
                raise refuse(what, "Give it save_distributed=True and enable_consolidation=True.")
        if len(by_name) == len(plan.items):
            return write_one_file(writer, plan, planner)
        results = []
        for number, items in enumerate(itertools.zip_longest(*by_name.values())):
            # The index only names the file, and no job has a million processes.
            names = {**plan.storage_data, "shard_index": plan.storage_data["shard_index"] + number * 10**6}
            part = dataclasses.replace(plan, items=list(filter(None, items)), storage_data=names)
            results += write_one_file(writer, part, planner).wait()
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(results)
        return done

    HuggingFaceStorageWriter.write_data = write_data  # type: ignore[method-assign,assignment]

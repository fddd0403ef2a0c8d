"""Writes safetensors files on the first rank, which fetches a slab at a time from the ranks that hold it."""

from __future__ import annotations

import functools
import itertools
import json
import math
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from shardlang.checkpoint.lazy_tensors import Contents, contents_of
from shardlang.checkpoint.safetensors_files import DTYPES
from shardlang.checkpoint.save_folder import on_every_rank
from shardlang.communication.distributed import Distributed
from shardlang.runtime.boxes import Box, boxes
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded

_Index = tuple[slice, ...]


def write(file: pathlib.Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """Like `safetensors.torch.save_file`, which would need every tensor in memory at once. Tensors may be lazy."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    # The widest dtypes come first, so that each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    ends = itertools.accumulate((tensor.numel() * tensor.dtype.itemsize for _, tensor in ordered), initial=0)
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    for (key, tensor), offsets in zip(ordered, itertools.pairwise(ends)):
        header[key] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(file, "wb") as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            for slab in contents_of(tensor).slabs():
                opened.write(slab.view(-1).view(torch.uint8).numpy().data)


def on_first_rank_with(
    values: Mapping[str, torch.Tensor], mesh: Mesh, function: Callable[[dict[str, Contents]], None]
) -> None:
    """Calls `function` on the first rank with the contents of `values`. The others send the boxes that it reads.

    Every rank must call it, and an error in `function` is raised on all of them.
    """
    # A value that has no boxes, such as a pending sum, is refused here, before any rank waits for another.
    backend, own = mesh.backend, {name: boxes(value) for name, value in values.items()}

    def read(name: str, box: Box) -> None:
        if _is_spread(values[name]):
            backend.share([(name, box.index)])
            _gather(values[name], box.index, box)
            return
        for held in own[name]:
            if common := _overlap(held.index, box.index):
                _part(box, common[0]).copy_(_part(held, common[0]))

    def lead() -> None:
        try:
            function({n: Contents(x.shape, x.dtype, functools.partial(read, n), (n,)) for n, x in values.items()})
        finally:
            backend.share([None])

    def follow() -> None:
        request: Any
        while request := backend.share([None])[0]:
            _gather(values[request[0]], request[1], None)

    on_every_rank(mesh, lead if mesh.rank == 0 else follow)


def _is_spread(value: Any) -> bool:
    """Whether other processes hold some of it."""
    if not isinstance(value, Sharded) or value.spec.backend.kind != "distributed":
        return False
    return bool(value.spec.layout.mesh.real(value.spec.layout.axes("SA")))


def _overlap(first: _Index, second: _Index) -> list[_Index]:
    """The box that two have in common, in a list that is empty if there is none."""
    common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second))
    return [common] if all(side.start < side.stop for side in common) else []


def _part(box: Box, index: _Index) -> torch.Tensor:
    return box.view[tuple(slice(side.start - at, side.stop - at) for side, at in zip(index, box.offsets))]


def _gather(value: Any, index: _Index, target: Box | None) -> None:
    """Brings one box of a split value to the first rank, from the ranks of the first replica."""
    layout, device, size = value.spec.layout, value.mesh.device, value.dtype.itemsize
    backend: Distributed = value.spec.backend
    grid, group = layout.mesh, backend.everyone
    first = grid.coords(0) | layout.holder
    senders = {grid.rank(coords): coords for coords in grid.members(first, grid.real(layout.axes("S")))}
    sent, got, parts = [0] * grid.ranks, [0] * grid.ranks, []
    outgoing = value.shards[0].new_empty(0)
    if backend.ranks[0] in senders:
        pieces = [_part(held, common).flatten() for held in boxes(value) for common in _overlap(held.index, index)]
        outgoing = torch.cat([outgoing, *pieces])
        sent[group.order[0]] = outgoing.numel() * size
    for rank in sorted(senders, key=group.order.__getitem__) if target else ():
        sides = [[slice(*r) for r in ranges] for ranges in layout.held_ranges(value.shape, senders[rank])]
        theirs = [common for held in itertools.product(*sides) for common in _overlap(held, index)]
        got[group.order[rank]] = sum(math.prod(side.stop - side.start for side in common) for common in theirs) * size
        parts += theirs
    incoming = torch.empty(sum(got), dtype=torch.uint8, device=device)
    dist.all_to_all_single(incoming, outgoing.to(device).view(torch.uint8), got, sent, group.process_group)
    if target and parts:
        views = [_part(target, common) for common in parts]
        for view, piece in zip(views, incoming.view(value.dtype).split([view.numel() for view in views])):
            view.copy_(piece.view(view.shape))

"""Compares what ranks hold with what their neighbours along each axis hold."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import torch

from shardlang.language.mesh_shape import MeshShape


def checksum(tensor: torch.Tensor) -> str:
    if tensor.is_meta or not tensor.numel():
        return ""
    flat = (
        tensor.detach()
        .resolve_conj()
        .resolve_neg()
        .reshape(-1)
        .to("cpu", copy=True, memory_format=torch.contiguous_format)
    )
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()


def neighbours(mesh: MeshShape) -> Iterator[tuple[str, int, int]]:
    """An axis, the first rank of a group along it, and each other rank of that group."""
    for axis in mesh.axes:
        for first, *others in mesh.groups([axis]):
            for other in others:
                yield axis, first, other

"""Small summaries by which ranks compare tensors: exact checksums, and sketches that allow for rounding."""

from __future__ import annotations

import cmath
import functools
import hashlib
import math
from collections.abc import Iterator, Sequence

import torch

from shardlang import compat
from shardlang.language.mesh_shape import MeshShape

_SLAB = 1 << 18
"""The elements that a sketch converts to float64 at a time."""


def checksum(tensor: torch.Tensor) -> str:
    """A hash of a tensor's bytes."""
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


def sketch(tensor: torch.Tensor) -> list[float]:
    """Two projections of a tensor on fixed, random-looking directions, and its norm. It runs on the tensor's device.

    The projections of two tensors are about as far apart as the tensors are, which a hash would not tell.
    """
    with compat.plain_eager():
        if tensor.is_meta or not tensor.numel() or tensor.layout != torch.strided:
            return [0.0, 0.0, 0.0]
        x = tensor.detach().resolve_conj().resolve_neg()
        flat = (torch.view_as_real(x) if x.is_complex() else x).reshape(-1)
        directions = _directions(min(_SLAB, 1 << (2 * len(flat)).bit_length()), flat.device)
        if not flat.is_floating_point() and flat.itemsize == 8:
            flat = flat.contiguous().as_strided(flat.shape, (1,)).view(torch.int32)
        rows = []
        for slab in flat.split(_SLAB):
            # Infinities and the largest floats, as in masks, would hide every other element.
            slab = slab.double()
            slab = slab.where(slab.abs() < 1e30, slab.sign().nan_to_num(0.5) * math.pi)
            rows.append(torch.cat([directions[:, : len(slab)] @ slab, slab.dot(slab)[None]]))
        slabs = torch.stack(rows).tolist()
    total = sum(complex(a, b) * cmath.exp(1j * index**2) for index, (a, b, _) in enumerate(slabs))
    return [total.real, total.imag, math.sqrt(sum(square for _, _, square in slabs))]


@functools.lru_cache(maxsize=32)
def _directions(size: int, device: torch.device) -> torch.Tensor:
    angles = torch.arange(size, dtype=torch.float64, device=device).square()
    return torch.stack([angles.cos(), angles.sin()])


def tolerances(tensor: torch.Tensor, calls: int) -> tuple[float, float]:
    """How far apart the sketches of replicas may be after some calls: a part of their norm, and a distance.

    GPU kernels add in no fixed order, so replicas drift like a random walk. A weight that starts at zero may hold
    nothing but that noise, so weights also get an absolute tolerance.
    """
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 1e-13, 0.0
    relative = max(1e-4, torch.finfo(tensor.dtype).eps) * math.sqrt(calls + 1)
    return min(relative, 0.1), 1e-4 * math.sqrt(calls * tensor.numel()) * tensor.requires_grad


def are_close(a: Sequence[float], b: Sequence[float], relative: float, absolute: float) -> bool:
    """Whether two sketches are those of one tensor, within `tolerances`."""
    return max(math.dist(a[:2], b[:2]), abs(a[2] - b[2])) <= relative * max(a[2], b[2]) + absolute


def neighbours(mesh: MeshShape) -> Iterator[tuple[str, int, int]]:
    """Yields an axis, the first rank of a group along it, and each other rank of that group."""
    for axis in mesh.axes:
        for first, *others in mesh.groups([axis]):
            for other in others:
                yield axis, first, other

"""Helpers for converting from and to DTensors. Whatever depends only on the layout is computed once, and cached.

On both sides a gradient is that of the whole value, so no conversion scales one.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardlang import compat
from shardlang.dtensor.placements import Placements
from shardlang.language.layout import Shape
from shardlang.language.mesh_shape import MeshShape
from shardlang.runtime.device_meshes import does_not_fit, grid_of, misfit
from shardlang.runtime.mesh import Mesh

REMEMBERED = 4096
"""How many kinds of conversion are cached."""
Lacking = tuple[tuple[str, str], ...]
"""(axis, kind) pairs for the axes that a DTensor's own mesh does not have. An axis that is not listed is `I`."""


def axes_in(device_mesh: DeviceMesh | None, grid: MeshShape) -> tuple[str, ...]:
    """The axes of a DeviceMesh that is part of `grid`, as `grid` spells them."""
    return () if device_mesh is None else tuple(grid.find(name) or name for name in grid_of(device_mesh).axes)


def check_fits(device_mesh: DeviceMesh, mesh: Mesh, subject: str) -> None:
    """Raises, on every rank, unless `device_mesh` is `mesh` or a slice of it."""
    part, grid = grid_of(device_mesh, f"The DeviceMesh of {subject[0].lower()}{subject[1:]}"), mesh.backend.shape
    if reason := misfit(device_mesh, mesh.device_mesh):
        raise does_not_fit(subject, part, grid, reason)


class Wrapper:
    """Makes DTensors of one mesh, placements, shape and dtype from local tensors."""

    def __init__(self, device_mesh: DeviceMesh, placements: Placements, shape: Shape, dtype: torch.dtype) -> None:
        self._facts = device_mesh, placements, shape, dtype
        self._maker = functools.cache(self._make_maker)
        self._contiguous = self._maker(tuple(range(len(shape))))

    def _make_maker(self, order: tuple[int, ...]) -> Any:
        device_mesh, placements, shape, dtype = self._facts
        with compat.plain_eager():
            like = torch.empty_permuted(shape, order, dtype=dtype, device="meta")
        return compat.dtensor_maker(device_mesh, placements, like)

    def __call__(self, local: torch.Tensor) -> DTensor:
        if local.is_contiguous():
            return self._contiguous(local)
        # DTensor decides from its global strides whether a reshape may be a view, so they must have the same order as
        # the local strides.
        order = tuple(sorted(range(local.ndim), key=local.stride, reverse=True))
        if local.permute(order).is_contiguous():
            return self._maker(order)(local)
        return self._contiguous(local.contiguous())

"""Chooses the mesh that DTensors run on."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardlang import compat
from shardlang.runtime.device_meshes import misfit, processes_of, union
from shardlang.runtime.mesh import Mesh, current_mesh


def enclosing_mesh(device_meshes: Sequence[DeviceMesh], also: Iterable[str] = (), in_force: Mesh | None = None) -> Mesh:
    """The mesh on which DTensors on `device_meshes` run.

    That is the current mesh, `in_force`, if they are all slices of it. Otherwise it is the union of their axes and of
    the root mesh's axes in `also`, provided that this covers all processes of `in_force`. If it does not, `in_force` is
    returned, and `check_fits` then reports the mismatch.
    """
    if in_force is None:
        return Mesh.from_device_mesh(union(device_meshes, also))
    if holds(in_force, device_meshes):
        return in_force
    own = union(device_meshes, also)
    return Mesh.from_device_mesh(own) if set(processes_of(in_force.device_mesh)) <= set(processes_of(own)) else in_force


def holds(mesh: Mesh, device_meshes: Iterable[DeviceMesh]) -> bool:
    """Whether each of these is `mesh` or a part of it."""
    return not any(misfit(part, mesh.device_mesh) for part in device_meshes)


def is_part(part: Mesh, mesh: Mesh) -> bool:
    """Whether both are on real ranks, and `part` is `mesh` or a part of it."""
    return part.backend.kind == mesh.backend.kind == "distributed" and holds(mesh, [part.device_mesh])


def mesh_for(device_mesh: DeviceMesh, also: Iterable[str] = ()) -> Mesh:
    """A cached `enclosing_mesh` for a single `DeviceMesh` and the current mesh."""
    in_force = current_mesh()
    mesh = _enclosing_mesh(device_mesh, tuple(also), in_force, compat.root_mesh(device_mesh), dist.group.WORLD)
    return in_force if in_force is not None and in_force.backend is mesh.backend else mesh


@functools.lru_cache(maxsize=1024)
def _enclosing_mesh(device_mesh: DeviceMesh, also: tuple[str, ...], in_force: Mesh | None, *_: Any) -> Mesh:
    """The unused arguments add the root mesh and process group to the cache key: equal meshes may differ there."""
    return enclosing_mesh([device_mesh], also, in_force)

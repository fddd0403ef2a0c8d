"""PyTorch's `DeviceMesh`: its axes and ranks, and how one lies within another. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from shardlang import compat
from shardlang.errors import ShardTypeError, refuse
from shardlang.language.mesh_shape import MeshShape


def grid_of(device_mesh: Any, subject: str = "This DeviceMesh") -> MeshShape:
    if not isinstance(device_mesh, DeviceMesh):
        advice = "A shardlang Mesh has its DeviceMesh in .device_mesh."
        raise refuse(f"Expected a DeviceMesh, but got a {type(device_mesh).__name__}.", advice)
    if not device_mesh.mesh_dim_names:
        advice = 'Types refer to axes by name. Make it with mesh_dim_names=("dp", "tp") or the like.'
        raise refuse(f"{subject} has no axis names.", advice)
    names = device_mesh.mesh_dim_names
    if len(set(names)) < len(names):
        raise refuse(f"{subject} names an axis twice: {names}.")
    return MeshShape.of(dict(zip(names, device_mesh.shape)))


def processes_of(device_mesh: DeviceMesh) -> tuple[int, ...]:
    """The global rank of each of its ranks, row-major."""
    if device_mesh.get_coordinate() is None:
        raise refuse(f"This process is no rank of the DeviceMesh ({grid_of(device_mesh)}).")
    return tuple(device_mesh.mesh.flatten().tolist())


def misfit(part: DeviceMesh, whole: DeviceMesh) -> str:
    """Why `part` is no sub-mesh of `whole`, or "" if it is one.

    The slices that other processes hold are compared too, so that all ranks give one answer.
    """
    own, grid, axes = grid_of(part), grid_of(whole), []
    for name, size in zip(own.axes, own.sizes):
        if (axis := grid.find(name)) is None:
            return f"the second has no axis {name!r}"
        if grid.size(axis) != size:
            return f"the axis {name!r} has size {size} in the first and {grid.size(axis)} in the second"
        axes.append(axis)
    positions = grid.groups(axes)
    groups = {tuple(ranks[i] for i in group) for ranks in compat.sibling_ranks(whole) for group in positions}
    processes = {process for group in groups for process in group}
    for ranks in compat.sibling_ranks(part):
        if tuple(ranks) not in groups and not processes.isdisjoint(ranks):
            return f"they are unrelated, since the processes {ranks[:16]} are no such group in the second"
    return ""


def does_not_fit(subject: str, part: MeshShape, grid: MeshShape, reason: str) -> ShardTypeError:
    return refuse(
        f"{subject} is on the mesh ({part}), which is no part of the mesh ({grid}): {reason}.",
        "Slice both from one DeviceMesh, or move one value with sl.reshard(..., mesh=).",
    )


def sub_mesh(device_mesh: DeviceMesh, names: Iterable[str]) -> DeviceMesh:
    """The part of a mesh along some of its axes, which stay in its own order."""
    grid, wanted = grid_of(device_mesh), {name.casefold() for name in names}
    axes = [axis for axis in grid.axes if axis.casefold() in wanted]
    return device_mesh if len(axes) == len(grid.axes) else _joined([device_mesh[axis] for axis in axes])


def _joined(lines: list[DeviceMesh]) -> DeviceMesh:
    return lines[0] if len(lines) == 1 else compat.concatenate_meshes(lines)


def union(device_meshes: Sequence[DeviceMesh], also: Iterable[str] = ()) -> DeviceMesh:
    """The smallest mesh with the axes of all of these, and with those of `also` that their root mesh has.

    The first mesh that has an axis says what it is. Whether the others agree is for `misfit` to say.
    """
    root = compat.root_mesh(device_meshes[0])
    in_root = {name.casefold(): name for name in root.mesh_dim_names or ()}
    owners = {axis.casefold(): (mesh, axis) for mesh in reversed(device_meshes) for axis in grid_of(mesh).axes}
    for name in {name.casefold() for name in also} & in_root.keys():
        owners.setdefault(name, (root, in_root[name]))
    for mesh in device_meshes:
        if mesh.ndim == len(owners):
            return mesh

    def outermost_first(name: str) -> tuple[int, str]:
        if owners.keys() <= in_root.keys():
            return list(in_root).index(name), name
        first, *rest = compat.sibling_ranks(lines[name])[0]
        return -abs(rest[0] - first) if rest else 0, name

    lines = {name: mesh[axis] for name, (mesh, axis) in owners.items()}
    try:
        return _joined([lines[name] for name in sorted(lines, key=outermost_first)])
    except RuntimeError:
        listed = " and ".join(dict.fromkeys(f"({grid_of(mesh)})" for mesh in [*device_meshes, *lines.values()][:4]))
        raise refuse(
            f"The meshes {listed} are unrelated: they are not separate axes of one root mesh.",
            "Slice them from one DeviceMesh, or move one value with sl.reshard(..., mesh=).",
        ) from None

"""Makes the process groups of a mesh."""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardlang.language.mesh_shape import MeshShape

Groups = dict[tuple[str, ...], tuple[Any, list[int]]]
"""For each set of axes with more than one rank: this rank's process group, and each member's rank in it."""


def _sets_of_axes(shape: MeshShape) -> Iterator[tuple[str, ...]]:
    real = shape.real(shape.axes)
    return (axes for n in range(len(real)) for axes in itertools.combinations(real, n + 1))


def _own(shape: MeshShape, axes: Sequence[str], processes: Sequence[int]) -> list[int]:
    coords = shape.coords(processes.index(dist.get_rank()))
    return [processes[shape.rank(member)] for member in shape.members(coords, axes)]


def _entry(group: Any, members: Sequence[int]) -> tuple[Any, list[int]]:
    return group, [dist.get_group_rank(group, member) for member in members]


def _new_group(shape: MeshShape, axes: Sequence[str], processes: Sequence[int], **options: Any) -> Any:
    """This rank's group along `axes`. Every process of the mesh must call this."""
    if len(processes) < dist.get_world_size():
        # Processes outside the mesh, such as other pipeline stages, may never come here.
        return dist.new_group(_own(shape, axes, processes), use_local_synchronization=True, **options)
    return dist.new_subgroups_by_enumeration(
        [[processes[rank] for rank in ranks] for ranks in shape.groups(axes)], **options
    )[0]


def make_groups(shape: MeshShape, processes: Sequence[int], timeout: datetime.timedelta | None) -> Groups:
    """`processes` gives the global rank of each rank of the mesh. Every one of them must call this.

    All groups are made now, in one order: one made when first needed would hang a rank that hit its cache.
    """
    return {
        axes: _entry(_new_group(shape, axes, processes, timeout=timeout), _own(shape, axes, processes))
        for axes in _sets_of_axes(shape)
    }


def groups_of(device_mesh: DeviceMesh, shape: MeshShape, processes: Sequence[int]) -> Groups:
    """As `make_groups`, but it makes only those that PyTorch lacks: for several axes, short of all processes."""
    groups: Groups = {}
    for axes in _sets_of_axes(shape):
        members = _own(shape, axes, processes)
        group: Any = device_mesh.get_group(shape.axes.index(axes[0]))
        if len(axes) > 1:
            backend = dist.get_backend(group)
            everyone = len(members) == dist.get_world_size() and backend == dist.get_backend()
            other = {} if backend == dist.get_backend() else {"backend": backend}
            group = dist.group.WORLD if everyone else _new_group(shape, axes, processes, **other)
        groups[axes] = _entry(group, members)
    return groups


def group_of_one() -> Any:
    """What a `DeviceMesh` needs for an axis of size 1."""
    return dist.new_group([dist.get_rank()], use_local_synchronization=True)

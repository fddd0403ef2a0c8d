"""`Mesh`, and the mesh in force."""

from __future__ import annotations

import datetime
import functools
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardlang import compat
from shardlang.communication.backend import Backend
from shardlang.communication.distributed import Distributed
from shardlang.communication.process_groups import Groups, lazy_gloo
from shardlang.communication.simulator import Simulator
from shardlang.display.meshes import mesh_html
from shardlang.errors import refuse
from shardlang.language import limits
from shardlang.language.mesh_shape import MeshShape
from shardlang.runtime.device_meshes import grid_of, processes_of
from shardlang.runtime.random import RandomState

# Equal meshes share a backend, and so their values, traces and process groups.
_simulator = functools.cache(Simulator)
_planner = functools.cache(Backend)
_made: weakref.WeakKeyDictionary[Any, dict[Any, Mesh]] = weakref.WeakKeyDictionary()
"""For each default process group, the first mesh made for a grid of processes, and the one for each DeviceMesh."""


class _Outer(threading.local):
    def __init__(self) -> None:
        self.meshes: list[Mesh | None] = []
        """The mesh that each open `with mesh:` puts back when it ends."""


_outer = _Outer()
# Gradient hooks and a checkpoint's recomputation need it too.
_in_force = compat.SharedWithBackward("shardlang.mesh")


class Mesh:
    """Ranks on a grid of named axes, numbered row-major.

    Make one with `Mesh.simulated`, `Mesh.distributed`, `Mesh.from_device_mesh` or `Mesh.abstract`, and put it in
    force with `with mesh:`.
    """

    def __init__(
        self, backend: Backend, check_ranks: bool | None = None, device_mesh: DeviceMesh | None = None
    ) -> None:
        if not isinstance(backend, Backend):
            raise refuse("Say what kind of mesh this is.", "Use Mesh.simulated(...) or Mesh.distributed(...).")
        self.backend, self.check_ranks, self._device_mesh = backend, check_ranks, device_mesh
        self.random = RandomState()

    @staticmethod
    def simulated(shape: Mapping[str, int], device: str | torch.device = "cpu") -> Mesh:
        """A mesh whose ranks all run in this process, on one device."""
        grid = MeshShape.of(shape)
        if grid.ranks > limits.SIMULATED_RANKS:
            what = f"This mesh has {grid.ranks:,} ranks, and the simulator's limit is {limits.SIMULATED_RANKS:,}."
            raise refuse(what, "Plan it on Mesh.abstract(...), which has no limit.")
        return Mesh(_simulator(grid, torch.empty(0, device=device).device))

    @staticmethod
    def abstract(shape: Mapping[str, int]) -> Mesh:
        """A mesh of any size that only plans. Its values hold no data."""
        return Mesh(_planner(MeshShape.of(shape), torch.device("cpu")))

    @staticmethod
    def distributed(
        shape: Mapping[str, int],
        check_ranks: bool | None = None,
        *,
        device: str | torch.device | None = None,
        timeout: float | datetime.timedelta | None = None,
    ) -> Mesh:
        """A mesh with one rank in each process, under torchrun. One size may be -1.

        It starts the process group unless one exists: NCCL for tensors on CUDA, and Gloo for the rest. `device`
        defaults to the GPU of LOCAL_RANK where NCCL is in use. `timeout` is how many seconds a collective
        waits for the other ranks, by default as many as `init_process_group` was given.

        By default, ranks compare their early calls, and each collective outside a `shard_fn`. `check_ranks=True` also
        compares every call exactly, and False compares nothing.
        """
        limit = _time_limit(timeout)
        if not dist.is_initialized() and "RANK" not in os.environ:
            advice = "Start this script with torchrun, or use Mesh.simulated(...) in one process."
            raise refuse("Mesh.distributed needs one process for each rank, but RANK is not set.", advice)
        grid = MeshShape.of(shape, dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"]))
        place = _local_device(device)
        if not dist.is_initialized():
            with lazy_gloo(place):
                dist.init_process_group("cpu:gloo,cuda:nccl" if place.type == "cuda" else "gloo", timeout=limit)
        made, processes = _made.setdefault(dist.group.WORLD, {}), tuple(range(grid.ranks))
        key = (grid, place, processes, limit)
        if key not in made:
            groups = Groups(grid, place, processes, limit)
            lines = [groups[axis,].process_group for axis in grid.axes]
            ranks = torch.tensor(processes, device="cpu").view(grid.sizes)
            device_mesh = DeviceMesh.from_group(lines, place.type, ranks, mesh_dim_names=grid.axes)
            made[key] = Mesh(Distributed(groups), device_mesh=device_mesh)
            made[_identity(device_mesh)] = made[key]
        return Mesh(made[key].backend, check_ranks, made[key].device_mesh)

    @staticmethod
    def from_device_mesh(device_mesh: DeviceMesh, check_ranks: bool | None = None) -> Mesh:
        """The mesh with the axes and ranks of a named `DeviceMesh`, or of a slice of one, on its process groups.

        It communicates nothing. Unless `check_ranks` is True, it is the very mesh on which DTensors of that
        `DeviceMesh` run, so its seed is theirs, and False turns their checks off too.
        """
        grid, processes = grid_of(device_mesh), processes_of(device_mesh)
        made, name = _made.setdefault(dist.group.WORLD, {}), _identity(device_mesh)
        if name not in made:
            place = _device_of(device_mesh)
            key = (grid, place, processes, None)
            if key not in made:
                backend = Distributed(Groups(grid, place, processes, given=_groups_of(device_mesh, grid)))
                made[key] = Mesh(backend, device_mesh=device_mesh)
            made[name] = Mesh(made[key].backend, device_mesh=device_mesh)
        if check_ranks is not None and not check_ranks:
            made[name].check_ranks = False
        return Mesh(made[name].backend, True, device_mesh) if check_ranks else made[name]

    @property
    def device_mesh(self) -> DeviceMesh:
        """This mesh as PyTorch's `DeviceMesh`, on the same process groups. It makes none, so any rank may ask."""
        if self._device_mesh is None:
            raise refuse(
                f"{self} has no DeviceMesh, and holds no DTensors: they need one process for each rank.",
                "Use sl.Mesh.distributed(...) or sl.Mesh.from_device_mesh(...) under torchrun.",
            )
        return self._device_mesh

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis."""
        return dict(zip(self.backend.shape.axes, self.backend.shape.sizes))

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.backend.shape.ranks

    @property
    def rank(self) -> int:
        """This process's rank; 0 on a simulated or abstract mesh."""
        return self.backend.ranks[0]

    @property
    def device(self) -> torch.device:
        """Where this process keeps its shards."""
        return self.backend.device

    @property
    def checks(self) -> bool:
        """Whether ranks check that they agree, as they do unless `check_ranks` is False."""
        return self.check_ranks is None or bool(self.check_ranks)

    def manual_seed(self, seed: int) -> None:
        """Seeds the random ops inside a `shard_fn`. Every process must give the same seed; it starts as 0."""
        self.random = RandomState(int(seed))

    def __enter__(self) -> Mesh:
        _outer.meshes.append(_in_force.get())
        _in_force.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _in_force.set(_outer.meshes.pop())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self.backend is other.backend

    def __hash__(self) -> int:
        return hash(self.backend)

    def __deepcopy__(self, memo: Any) -> Mesh:
        return self

    def __repr__(self) -> str:
        return f"Mesh.{self.backend.kind}({self.shape})"

    def _repr_html_(self) -> str:
        return mesh_html(self.backend.shape, self.backend.kind, self.rank)


def _identity(device_mesh: DeviceMesh) -> tuple[Any, ...]:
    """Equal DeviceMeshes may have different axes beside them, and process groups with different time-outs."""
    return device_mesh, compat.root_mesh(device_mesh), *device_mesh.get_all_groups()


def _groups_of(device_mesh: DeviceMesh, grid: MeshShape) -> dict[tuple[str, ...], Any]:
    """The process groups that PyTorch has already: one for each axis, and the world if the mesh spans it."""
    groups: dict[tuple[str, ...], Any] = {(axis,): device_mesh.get_group(i) for i, axis in enumerate(grid.axes)}
    real = grid.real(grid.axes)
    if (
        len(real) > 1
        and grid.ranks == dist.get_world_size()
        and dist.get_backend(groups[real[:1]]) == dist.get_backend()
    ):
        groups[real] = dist.group.WORLD
    return groups


def _time_limit(timeout: Any) -> datetime.timedelta | None:
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < 1e9):
        raise refuse(f"timeout must be a positive number of seconds, but is {timeout!r}.")
    return None if seconds is None else datetime.timedelta(seconds=seconds)


def _device_of(device_mesh: DeviceMesh) -> torch.device:
    return torch.empty(0, device=device_mesh.device_type).device


def _local_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        nccl = "nccl" in dist.get_backend_config() if dist.is_initialized() else torch.cuda.is_available()
        device = "cuda" if nccl else "cpu"
    place = torch.device(device)
    if place.type == "cuda":
        index = _own_gpu() if place.index is None else place.index
        if index >= torch.cuda.device_count():
            what = f"This process needs GPU {index}, but its machine has {torch.cuda.device_count()}."
            raise refuse(what, 'Start one process for each GPU, or pass device="cpu".')
        place = torch.device("cuda", index)
        torch.cuda.set_device(place)
    return place


def _own_gpu() -> int:
    """The index of this process's GPU."""
    if dist.is_initialized() and (bound := dist.group.WORLD.bound_device_id) is not None:  # type: ignore[union-attr]
        return bound.index
    # Slurm and Ray may show each process only its own GPU. torchrun shows all its processes the same ones.
    shared = dist.is_torchelastic_launched() and "CUDA_VISIBLE_DEVICES" not in os.environ
    if torch.cuda.device_count() == 1 and not shared:
        return 0
    return int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))


def current_mesh() -> Mesh | None:
    """The mesh in force on this thread, or None."""
    return _in_force.get()


def set_mesh(mesh: Mesh | None) -> None:
    """Puts a mesh in force on this thread, until the enclosing `with mesh:` ends, if there is one."""
    _in_force.set(None if mesh is None else required_mesh(mesh))


def required_mesh(mesh: Mesh | DeviceMesh | None) -> Mesh:
    """The given mesh, or else the one in force."""
    mesh = current_mesh() if mesh is None else mesh
    if mesh is None:
        raise refuse("No mesh is in force.", "Pass mesh=, or use `with mesh:` or sl.set_mesh(mesh).")
    if isinstance(mesh, DeviceMesh):
        return Mesh.from_device_mesh(mesh)
    if not isinstance(mesh, Mesh):
        advice = "Make one with sl.Mesh.simulated, sl.Mesh.distributed or sl.Mesh.from_device_mesh."
        raise refuse(f"Expected a Mesh, but got a {type(mesh).__name__}.", advice)
    return mesh

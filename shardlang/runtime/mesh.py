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

from shardlang.errors import refuse
from shardlang.language import limits
from shardlang.language.mesh_shape import MeshShape
from shardlang.runtime.backend import Backend
from shardlang.runtime.distributed import Distributed
from shardlang.runtime.groups import make_groups
from shardlang.runtime.random import RandomState
from shardlang.runtime.simulator import Simulator

# Equal meshes share a backend, and so their values, traces and process groups.
_simulator = functools.cache(Simulator)
_planner = functools.cache(Backend)
_distributed: weakref.WeakKeyDictionary[Any, dict[Any, Distributed]] = weakref.WeakKeyDictionary()


class _InForce(threading.local):
    def __init__(self) -> None:
        self.stack: list[Mesh | None] = [None]


_in_force = _InForce()


class Mesh:
    """Ranks on a grid of named axes, numbered row-major.

    Make one with `Mesh.simulated`, `Mesh.distributed`, `Mesh.from_device_mesh` or `Mesh.abstract`, and put it in
    force with `with mesh:`.
    """

    def __init__(self, backend: Backend, check_ranks: bool = False) -> None:
        if not isinstance(backend, Backend):
            raise refuse("Say what kind of mesh this is.", "Use Mesh.simulated(...) or Mesh.distributed(...).")
        self.backend, self.check_ranks = backend, check_ranks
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
        check_ranks: bool = False,
        *,
        device: str | torch.device | None = None,
        timeout: float | datetime.timedelta | None = None,
    ) -> Mesh:
        """A mesh with one rank in each process, under torchrun. One size may be -1.

        It starts the process group unless one exists: NCCL for tensors on CUDA, and Gloo for the rest. `device`
        defaults to the GPU of LOCAL_RANK where NCCL is in use. `check_ranks` compares the ranks' calls before
        each one runs. `timeout` is how many seconds a collective waits for the other ranks.
        """
        limit = datetime.timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
        if not dist.is_initialized() and "RANK" not in os.environ:
            advice = "Start this script with torchrun, or use Mesh.simulated(...) in one process."
            raise refuse("Mesh.distributed needs one process for each rank, but RANK is not set.", advice)
        grid = MeshShape.of(shape, dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"]))
        place = _local_device(device)
        if not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if place.type == "cuda" else "gloo", timeout=limit)
        backends = _distributed.setdefault(dist.group.WORLD, {})
        if (grid, place, limit) not in backends:
            groups = make_groups(grid, range(grid.ranks), limit)
            backends[grid, place, limit] = Distributed(grid, place, range(grid.ranks), groups)
        return Mesh(backends[grid, place, limit], check_ranks)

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

    def manual_seed(self, seed: int) -> None:
        """Seeds the random ops inside a `shard_fn`. Every process must give the same seed; it starts as 0."""
        self.random = RandomState(int(seed))

    def __enter__(self) -> Mesh:
        _in_force.stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _in_force.stack.pop()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self.backend is other.backend

    def __hash__(self) -> int:
        return hash(self.backend)

    def __deepcopy__(self, memo: Any) -> Mesh:
        return self

    def __repr__(self) -> str:
        return f"Mesh.{self.backend.kind}({self.shape})"


def _local_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        nccl = "nccl" in dist.get_backend_config() if dist.is_initialized() else torch.cuda.is_available()
        device = "cuda" if nccl else "cpu"
    place = torch.device(device)
    if place.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) if place.index is None else place.index
        if index >= torch.cuda.device_count():
            what = f"This process needs GPU {index}, but its machine has {torch.cuda.device_count()}."
            raise refuse(what, 'Start one process for each GPU, or pass device="cpu".')
        place = torch.device("cuda", index)
        torch.cuda.set_device(place)
    return place


def current_mesh() -> Mesh | None:
    """The mesh in force on this thread, or None."""
    return _in_force.stack[-1]


def set_mesh(mesh: Mesh | None) -> None:
    """Puts a mesh in force on this thread, until the enclosing `with mesh:` ends, if there is one."""
    _in_force.stack[-1] = None if mesh is None else required_mesh(mesh)


def required_mesh(mesh: Mesh | None) -> Mesh:
    """The given mesh, or else the one in force."""
    mesh = current_mesh() if mesh is None else mesh
    if mesh is None:
        raise refuse("No mesh is in force.", "Pass mesh=, or use `with mesh:` or sl.set_mesh(mesh).")
    if not isinstance(mesh, Mesh):
        advice = "Make one with sl.Mesh.simulated, sl.Mesh.distributed or sl.Mesh.from_device_mesh."
        raise refuse(f"Expected a Mesh, but got a {type(mesh).__name__}.", advice)
    return mesh

"""`broadcast_`, which makes replicas agree."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardlang import compat
from shardlang.api.parameters import values_in
from shardlang.api.values import outside_a_trace
from shardlang.communication.agreement import digest
from shardlang.communication.call_stacks import users_stack
from shardlang.communication.distributed import Distributed
from shardlang.communication.recording import add_record
from shardlang.dtensor.conversion import axes_in, check_fits
from shardlang.dtensor.importing import widened
from shardlang.dtensor.mesh_selection import enclosing_mesh, holds
from shardlang.dtensor.placements import kind_of
from shardlang.errors import public, refuse
from shardlang.runtime.mesh import Mesh, current_mesh, required_mesh
from shardlang.runtime.sharded import Sharded


@public
def broadcast_(tree: Any, src: int = 0, mesh: Mesh | None = None) -> None:
    """Makes the replicas of every plain tensor, `Sharded` and DTensor in a pytree or module equal, in place.

    Each rank copies from the rank that has `src`'s coordinates on the value's `I` and `R` axes, and its own on the
    others, so shards and pieces stay distinct. `src` is a rank of `mesh`, which defaults to that of the `Sharded`
    values, the one in force, the root mesh of the DTensors, or all processes. Every rank must call it.
    """
    outside_a_trace("broadcast_")
    values = values_in(tree, "broadcast_", buffers=True)
    mesh = _default_mesh(values) if mesh is None else required_mesh(mesh)
    if not hasattr(src, "__index__") or not 0 <= operator.index(src) < mesh.size:
        raise refuse(f"src must be a rank of {mesh}, from 0 to {mesh.size - 1}, but is {src!r}.")
    # Every value is checked before the first is sent.
    work = [_replicas(value, mesh) for value in values]
    if mesh.check_ranks:
        _check_alike(values, operator.index(src), mesh)
    work = [(shards, axes) for shards, axes in work if axes and shards[0].device.type != "meta"]
    if mesh.checks and isinstance(mesh.backend, Distributed):
        for axes in dict.fromkeys(axes for _, axes in work):
            forms = [f"{shards[0].dtype} {shards[0].numel()}" for shards, own in work if own == axes]
            origin = [mesh.backend.shape.coords(operator.index(src))[axis] for axis in axes]
            what = f"sl.broadcast_ of {len(forms)} tensors from position {origin} (hash {digest(forms) % 10**8})"
            mesh.backend.groups[axes].expect(what, users_stack())
    with torch.no_grad():
        for shards, axes in work:
            _broadcast(shards, axes, operator.index(src), mesh)


def _check_alike(values: list[Any], src: int, mesh: Mesh) -> None:
    """Pieces may differ in shape from rank to rank, so only the type of a value with a `V` axis is compared."""
    forms = [
        f"{x.dtype} {x.type if isinstance(x, Sharded) and 'V' in x.spec.layout.kinds else list(x.shape)}"
        for x in values
    ]
    calls = mesh.backend.share([[f"src={src}", *forms]])
    for rank, call in enumerate(calls):
        for first, other in itertools.zip_longest(calls[0], call, fillvalue="nothing"):
            if first != other:
                raise refuse(f"Ranks 0 and {rank} do not broadcast the same: one has {first}, and the other {other}.")


def _default_mesh(values: list[Any]) -> Mesh:
    in_force = current_mesh()
    meshes = [x.mesh for x in values if isinstance(x, Sharded)]
    device_meshes = list(dict.fromkeys(x.device_mesh for x in values if isinstance(x, DTensor)))
    if device_meshes:
        parts = [*device_meshes, *(mesh.device_mesh for mesh in meshes)]
        if in_force is not None:
            return enclosing_mesh(parts, (), in_force)
        root = compat.root_mesh(parts[0])
        own = enclosing_mesh(parts)
        if own.size >= root.size():
            return own
        if not holds(Mesh.from_device_mesh(root), parts):
            raise refuse("Nothing says over which ranks to broadcast these DTensors.", "Pass mesh=.")
        return Mesh.from_device_mesh(root)
    if meshes:
        return max(meshes, key=lambda mesh: mesh.size)
    return Mesh.distributed({"world": -1}) if in_force is None and dist.is_initialized() else required_mesh(None)


def _replicas(value: Any, mesh: Mesh) -> tuple[list[torch.Tensor], tuple[str, ...]]:
    """A value's local tensors, and the axes along which they are copies of each other."""
    grid = mesh.backend.shape
    if isinstance(value, Sharded):
        if value.mesh != mesh and not isinstance(mesh.backend, Distributed):
            raise refuse(f"A value to broadcast is on {value.mesh}, not on {mesh}.")
        return value.shards, grid.real(widened(value, mesh, "A value to broadcast").spec.layout.axes("IR"))
    if isinstance(value, DTensor):
        check_fits(value.device_mesh, mesh, "A DTensor to broadcast")
        axes = axes_in(value.device_mesh, grid)
        distinct = [a for a, p in zip(axes, value.placements) if kind_of(p, a, "A DTensor to broadcast") != "I"]
        return [compat.local_of(value)], grid.real([axis for axis in grid.axes if axis not in distinct])
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise refuse("Sparse, nested and quantised tensors cannot be broadcast.")
    # A simulated mesh has one copy of a plain tensor.
    return [value], grid.real(grid.axes) if isinstance(mesh.backend, Distributed) else ()


def _broadcast(shards: list[torch.Tensor], axes: tuple[str, ...], src: int, mesh: Mesh) -> None:
    backend, grid = mesh.backend, mesh.backend.shape
    origin = {axis: grid.coords(src)[axis] for axis in axes}
    if shards[0].numel():
        add_record("broadcast", axes, shards[0].nbytes, "sl.broadcast_")
    for shard, coords in zip(shards, backend.coords):
        sender = grid.rank(coords | origin)
        if not isinstance(backend, Distributed):
            shard.copy_(shards[sender])
        elif shard.numel():
            receives = sender != mesh.rank
            buffer = torch.empty(shard.shape, dtype=shard.dtype, device=backend.device)
            if not receives:
                buffer.copy_(shard)
            group = backend.groups[axes].process_group
            dist.broadcast(buffer.view(-1).view(torch.uint8), backend.processes[sender], group)
            if receives:
                # An expanded dimension is one element many times over, which copy_ refuses to write.
                first = tuple(slice(1) if stride == 0 else slice(None) for stride in shard.stride())
                shard[first].copy_(buffer[first])

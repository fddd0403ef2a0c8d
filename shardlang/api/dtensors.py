"""`from_dtensor`, `to_dtensor` and `to_placements`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardlang import compat, trees
from shardlang.api.values import outside_a_trace, resharded
from shardlang.dtensor.conversion import check_fits
from shardlang.dtensor.exporting import exporter_on
from shardlang.dtensor.importing import imported, widened
from shardlang.dtensor.mesh_selection import mesh_for
from shardlang.dtensor.placements import placements_of
from shardlang.errors import public, refuse
from shardlang.language.layout import Layout, resolve
from shardlang.language.placement import ONE_BLOCK, Placement
from shardlang.language.types import Type
from shardlang.runtime.device_meshes import grid_of
from shardlang.runtime.mesh import Mesh, required_mesh
from shardlang.runtime.sharded import Sharded
from shardlang.tracing.builder import active

_Function = TypeVar("_Function", bound=Callable[..., Any])


@public
def from_dtensor(dt: Any, mesh: Mesh | None = None, type: Any = None) -> Any:
    """Converts a DTensor, or each one in a pytree, to a `Sharded` that shares its memory. It is differentiable.

    On the axes of the DTensor's own mesh, the value is resharded to `type` if that differs. On the other axes of `mesh`
    it is `I`, unless `type` says `V`, `R` or `P`. `mesh` defaults to the current mesh, or else to the DTensor's own
    mesh plus any axis of its root mesh that `type` names.
    """
    outside_a_trace("from_dtensor")
    if isinstance(dt, DTensor) and type is None:
        return imported(dt, mesh_for(dt.device_mesh) if mesh is None else required_mesh(mesh))
    if not isinstance(dt, DTensor) and trees.branch(dt) is None:
        advice = "Use sl.shard for a whole tensor, and sl.from_local for a local one."
        raise refuse(f"sl.from_dtensor takes a DTensor, but got a {dt.__class__.__name__}.", advice)

    def convert(leaf: Any, entry: Any, path: str) -> Any:
        return _from_dtensor(leaf, mesh, Type.of(entry or ""), path) if isinstance(leaf, DTensor) else leaf

    return trees.map_with_prefix(convert, dt, type, "dt")


def _from_dtensor(dt: DTensor, mesh: Mesh | None, wanted: Type, path: str) -> Sharded:
    mesh = mesh_for(dt.device_mesh, wanted) if mesh is None else required_mesh(mesh)
    own, grid = grid_of(dt.device_mesh), mesh.backend.shape
    lacking = [(a, p.kind) for name, p in wanted.entries if not own.find(name) and (a := grid.find(name))]
    if split := [axis for axis, kind in lacking if kind == "S"]:
        raise refuse(
            f"The mesh of {path} lacks {split[0]!r}, so it cannot be read as split over that axis.",
            "Split it with sl.shard or sl.reshard. If it is one chunk already, say V and then use sl.reinterpret.",
        )
    x = imported(dt, mesh, tuple(entry for entry in lacking if entry[1] in "VRP"))
    return resharded(x, wanted, path)


@public
def to_dtensor(x: Any, device_mesh: DeviceMesh | None = None) -> Any:
    """Converts a `Sharded`, or each one in a pytree, to a DTensor. It is differentiable.

    The DTensor shares the value's memory if DTensor can express its layout. Otherwise the value is resharded, so every
    rank must make this call. That happens for `blocks`, and for splits or pending sums on axes that `device_mesh` does
    not have. `device_mesh` defaults to the value's mesh without its `V` axes. If no axis is left, the result is a plain
    tensor.
    """
    outside_a_trace("to_dtensor")
    if type(x) is Sharded:
        if device_mesh is None:
            return exporter_on(x.spec, x.mesh.device_mesh, True)(x)
        if _is_wider(device_mesh, x.mesh):
            x = widened(x, Mesh.from_device_mesh(device_mesh), "The value")
        return exporter_on(x.spec, device_mesh)(x)
    if trees.branch(x) is None and not isinstance(x, DTensor):
        raise refuse(f"sl.to_dtensor takes a Sharded, but got a {type(x).__name__}.", "Make one with sl.shard.")
    return trees.map_leaves(lambda leaf: to_dtensor(leaf, device_mesh) if type(leaf) is Sharded else leaf, x)


def _is_wider(device_mesh: DeviceMesh, mesh: Mesh) -> bool:
    """Whether `mesh` is a part of `device_mesh`. Otherwise `device_mesh` must be a part of `mesh`."""
    if not isinstance(device_mesh, DeviceMesh):
        grid_of(device_mesh)
    return _compare(device_mesh, mesh)


@functools.lru_cache(maxsize=1024)
def _compare(device_mesh: DeviceMesh, mesh: Mesh) -> bool:
    if device_mesh.ndim > mesh.device_mesh.ndim:
        return True
    check_fits(device_mesh, mesh, "The DTensor asked for")
    return False


@public
def to_placements(type: str | Type, device_mesh: DeviceMesh) -> tuple[Any, ...]:
    """DTensor's placements for a type, one for each axis of `device_mesh`. An axis that `type` omits is `Replicate`."""
    wanted, grid = Type.of(type), grid_of(device_mesh)
    present = [(name, placement) for name, placement in wanted.entries if grid.find(name)]
    for name, placement in present:
        if placement.kind == "V":
            advice = f"A DTensor is one value on all of its mesh. Use a DeviceMesh without {name!r}."
            raise refuse(f"<{name}: V> has no placement.", advice)
        if placement.blocks != ONE_BLOCK or placement.kind == "A":
            raise refuse(f"<{name}: {placement}> has no placement.", "sl.to_dtensor reshards such a value.")
    dims = sorted({placement.dim for _, placement in present if placement.kind == "S"})
    if dims and dims[0] < 0 <= dims[-1] and _may_nest(present, grid.axes):
        advice = "Count every dimension from the same end."
        raise refuse(f"Without a tensor, nothing says whether {wanted} splits one dimension twice.", advice)
    numbered = Type((n, Placement("S", dims.index(p.dim)) if p.kind == "S" else p) for n, p in present)
    layout = resolve(numbered, Layout.whole(grid, len(dims)), (0,) * len(dims), "The value")

    def renumbered(placement: Any) -> Any:
        if isinstance(placement, compat.StridedShard):
            return compat.StridedShard(dims[placement.dim], split_factor=placement.split_factor)
        return Shard(dims[placement.dim]) if isinstance(placement, Shard) else placement

    return tuple(map(renumbered, placements_of(layout, grid.axes)))


def _may_nest(entries: list[tuple[str, Placement]], axes: tuple[str, ...]) -> bool:
    """Whether the placements would change if a negative and a non-negative dimension turned out to be the same."""
    order = [axis.casefold() for axis in axes]
    splits = [(order.index(name.casefold()), p.dim < 0) for name, p in entries if p.kind == "S"]
    return any(a > b and x != y for i, (a, x) in enumerate(splits) for b, y in splits[i + 1 :])


def takes_dtensor(collective: _Function) -> _Function:
    """Lets a named collective take a DTensor, which is this rank's piece along the axes that its mesh lacks."""

    @functools.wraps(collective)
    def call(x: Any, axis: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, DTensor) or active.trace is not None:
            return collective(x, axis, *args, **kwargs)
        own = grid_of(x.device_mesh)
        names = [name.strip() for name in (axis if isinstance(axis, tuple | list) else [axis]) if isinstance(name, str)]
        pieces = Type((name, Placement("V")) for name in names if not own.find(name))
        return to_dtensor(collective(from_dtensor(x, type=pieces), axis, *args, **kwargs))

    return cast(_Function, call)

"""Making `Sharded` values from whole tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardlang import trees
from shardlang.api.deferred import refuse_deferred
from shardlang.communication.chunking import chunk_of
from shardlang.dtensor.importing import imported, widened
from shardlang.dtensor.mesh_selection import enclosing_mesh, is_part, mesh_for
from shardlang.errors import public, refuse
from shardlang.language.layout import Layout, resolve
from shardlang.language.types import Type
from shardlang.language.varying import varying_advice
from shardlang.runtime.mesh import Mesh, current_mesh, required_mesh
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec
from shardlang.signatures.body import is_tensor
from shardlang.signatures.signature import parse_tree
from shardlang.tracing.builder import active


def outside_a_trace(name: str) -> None:
    if active.trace is not None:
        raise refuse(f"sl.{name} makes a new value, and cannot be called inside a shard_fn.", "Use sl.reshard.")


def as_sharded(x: Sharded | torch.Tensor, mesh: Mesh | None = None) -> Sharded:
    """A `Sharded` as it is, a DTensor imported, and a plain tensor as the whole value, without a copy."""
    if isinstance(x, Sharded):
        return x
    refuse_deferred(x, "This")
    if isinstance(x, DTensor):
        return imported(x, mesh_for(x.device_mesh) if mesh is None else required_mesh(mesh))
    mesh = required_mesh(mesh)
    backend = mesh.backend
    spec = Spec.of(
        backend, Layout.whole(backend.shape, x.ndim), [tuple(x.shape)] * len(backend.ranks), x.dtype, x.device
    )
    return Sharded(mesh, spec, backend.fan_out(x))


def resharded_layout(x: Sharded, wanted: Type, subject: str) -> Layout:
    have = x.spec.layout
    layout, *_ = (resolve(wanted, have, shape, subject) for shape in dict.fromkeys(x.spec.shapes))
    for axis in have.mesh.axes:
        if (have.kind(axis) == "V") != (layout.kind(axis) == "V"):
            what = f"{subject} is {have.type_on([axis])}, and cannot be resharded to {layout.type_on([axis])}."
            raise refuse(what, varying_advice(axis, have, layout))
    return layout


def resharded(x: Sharded, wanted: Type, subject: str) -> Sharded:
    return x.in_layout(resharded_layout(x, wanted, subject))


def _leaf(local: torch.Tensor, device: torch.device, requires_grad: bool) -> torch.Tensor:
    return local.to(device, copy=True, memory_format=torch.contiguous_format).requires_grad_(requires_grad)


@public
def shard(x: Any, type: Any, mesh: Mesh | None = None) -> Any:
    """A new `Sharded` leaf that holds a copy of this process's chunks of `x`, and keeps its `requires_grad`.

    `x` is a whole tensor, equal in every process, or a `Sharded` or a DTensor. Those keep the splits that `type` does
    not change, and are split further without communication. `x` may be a pytree, with one type or a pytree prefix
    of types; a tensor that it holds twice stays one value.
    """
    outside_a_trace("shard")
    if not is_tensor(x) and trees.branch(x) is None:
        raise refuse(f"sl.shard takes tensors or pytrees of them, but got a {x.__class__.__name__}.")
    made: dict[int, tuple[Type, Sharded, str]] = {}

    def place(leaf: Any, wanted: Type | None, path: str) -> Any:
        if not is_tensor(leaf):
            return leaf
        wanted = wanted or Type()
        if id(leaf) not in made:
            made[id(leaf)] = (wanted, _shard(leaf, wanted, mesh, path), path)
        first_type, value, first_path = made[id(leaf)]
        if first_type == wanted:
            return value
        if leaf.requires_grad:
            what = f"{first_path} and {path} are one trainable tensor, but their types are {first_type} and {wanted}."
            raise refuse(what, "Give them one type, so that they stay tied, or clone() one.")
        return _shard(leaf, wanted, mesh, path)

    return trees.map_with_prefix(place, x, parse_tree(type), "x")


def _already_sharded(x: Sharded | DTensor, wanted: Type, mesh: Mesh | None, path: str) -> Sharded:
    """`x` without a gradient, on a mesh that may have more axes than its own."""
    if isinstance(x, DTensor):
        return imported(x, mesh_for(x.device_mesh, wanted) if mesh is None else required_mesh(mesh), (), path).detach()
    if mesh is None:
        on_ranks = x.mesh.backend.kind == "distributed"
        lacks = on_ranks and not all(map(x.mesh.backend.shape.find, wanted))
        mesh = enclosing_mesh([x.mesh.device_mesh], wanted, _wider_in_force(x.mesh)) if lacks else x.mesh
    if (mesh := required_mesh(mesh)) != x.mesh and not is_part(x.mesh, mesh):
        raise refuse(f"{path} is on {x.mesh}, not on {mesh}.", "Move it with sl.reshard(..., mesh=).")
    return widened(x.detach(), mesh, path)


def _wider_in_force(mesh: Mesh) -> Mesh | None:
    in_force = current_mesh()
    return in_force if in_force is not None and is_part(mesh, in_force) else None


def _shard(x: Sharded | torch.Tensor, wanted: Type, mesh: Mesh | None, path: str) -> Sharded:
    if isinstance(x, Sharded | DTensor):
        split = resharded(_already_sharded(x, wanted, mesh, path), wanted, path)
        return Sharded(split.mesh, split.spec, [_leaf(s, s.device, x.requires_grad) for s in split.shards])
    refuse_deferred(x, "sl.shard")
    mesh = required_mesh(mesh)
    backend = mesh.backend
    layout = resolve(wanted, Layout.whole(backend.shape, x.ndim), x.shape, path)
    if varying := layout.axes("V"):
        raise refuse(
            f"sl.shard cannot make {path} <{varying[0]}: V>, because nothing says how to cut it.",
            f"Shard it as <{varying[0]}: S(0)>, which a V parameter accepts, or use sl.from_local.",
        )
    whole = x.detach().to("meta") if backend.kind == "abstract" else x.detach()
    device = whole.device if whole.is_meta else backend.device
    shards = [_leaf(chunk_of(whole, layout, coords), device, x.requires_grad) for coords in backend.coords]
    return Sharded(mesh, Spec.of(backend, layout, [tuple(x.shape)] * len(shards), x.dtype, device), shards)

"""`reshard`, `reinterpret` and `typeof`, inside and outside a `shard_fn`."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor

from shardlang import compat, trees
from shardlang.api.deferred import Deferred
from shardlang.api.dtensors import from_dtensor, to_dtensor
from shardlang.api.interception import interceptable
from shardlang.api.shard_fn import ShardFn, builtin
from shardlang.api.values import as_sharded, resharded_layout
from shardlang.cache.dtensor_entry import reach
from shardlang.dtensor.importing import importer_of, piece_axes, widened
from shardlang.dtensor.mesh_selection import holds, is_part, mesh_for
from shardlang.dtensor.placements import exportable
from shardlang.errors import Source, public, refuse
from shardlang.language.layout import Layout, resolve
from shardlang.language.placement import Placement
from shardlang.language.types import Type
from shardlang.runtime.cross_mesh import check_movable, moved
from shardlang.runtime.device_meshes import grid_of
from shardlang.runtime.mesh import Mesh, current_mesh, required_mesh
from shardlang.runtime.sharded import Sharded
from shardlang.signatures.body import is_tensor
from shardlang.signatures.signature import parse_tree
from shardlang.tracing import retyping, vmap
from shardlang.tracing.builder import Trace, active


@public
def reshard(x: Any, type: Any, mesh: Mesh | None = None) -> Any:
    """The same value in another layout. An axis that `type` leaves out stays as it is.

    `x` may be a pytree, with one type or a pytree prefix of types. A DTensor stays a DTensor. It is differentiable.

    Outside a `shard_fn`, `mesh` moves it to another mesh over the same ranks, where an axis left out is `I`. Each
    rank is sent only the elements that it lacks.
    """
    if not (is_tensor(x) or trees.branch(x) or x is None or isinstance(x, numbers.Number)):
        advice = "For a module, pass its state_dict(), or use sl.shard_module." * hasattr(x, "state_dict")
        raise refuse(f"sl.reshard takes tensors or pytrees of them, but got a {x.__class__.__name__}.", advice)
    if active.trace is not None:
        if mesh is not None:
            raise refuse(
                "sl.reshard cannot move a value to another mesh inside a shard_fn.", "Move it before the call."
            )
        return trees.map_with_prefix(functools.partial(_traced, active.trace), x, parse_tree(type), "x")
    if mesh is None and (waiting := next((y for y in trees.leaves(x) if isinstance(y, Deferred)), None)) is not None:
        return waiting.recording.op(reshard, (x, type), {})
    target = None if mesh is None else required_mesh(mesh)
    changes: dict[tuple[int, Type | None], _PendingReshard] = {}

    def prepare(leaf: Any, wanted: Type | None, path: str) -> Any:
        if not is_tensor(leaf) or (wanted is None and target is None):
            return leaf
        if not isinstance(leaf, Sharded | DTensor) and (target or current_mesh()) is None:
            return leaf
        return changes.setdefault((id(leaf), wanted), _PendingReshard(leaf, wanted or Type(), target, path))

    # Every leaf is checked before the first is sent.
    prepared = trees.map_with_prefix(prepare, x, parse_tree(type), "x")
    return trees.map_leaves(lambda leaf: leaf.result if isinstance(leaf, _PendingReshard) else leaf, prepared)


def _traced(trace: Trace, leaf: Any, wanted: Type | None, path: str) -> Any:
    if not is_tensor(leaf) or wanted is None:
        return leaf
    trace.source = Source.here()
    return vmap.typed_as(trace, leaf, wanted, "sl.reshard", "sl.reshard cannot take {} to {}.")


def _on_device_of(value: Any, mesh: Mesh | None) -> Any:
    """Moves a plain tensor to the mesh's GPU, as a call of a `shard_fn` does."""
    if isinstance(value, Sharded) or value.is_meta or (device := required_mesh(mesh).device).type == "cpu":
        return value
    return value.to(device)


class _PendingReshard:
    """The reshard of one value outside a trace, checked but not yet run."""

    def __init__(self, value: Any, wanted: Type, target: Mesh | None, path: str) -> None:
        self._import: Callable[[], Sharded]
        if isinstance(value, DTensor):
            home = _import_mesh(value, wanted, target)
            importer = importer_of(value, home, piece_axes(value, wanted, home), path)
            x, self._import = importer.stand_in(value, home), functools.partial(importer, value, home)
        else:
            x = as_sharded(_on_device_of(value, target), target)
            x = widened(x, target, path) if target is not None and is_part(x.mesh, target) else x
            self._import = lambda: x
        self._mesh, self._exports = target or x.mesh, isinstance(value, DTensor)
        if self._mesh == x.mesh:
            self._layout = resharded_layout(x, wanted, path)
        else:
            self._layout = resolve(wanted, Layout.whole(self._mesh.backend.shape, x.ndim), x.spec.shapes[0], path)
            check_movable(x, self._mesh, self._layout, path)
        if self._exports:
            _check_exportable(self._layout, value, path)

    @functools.cached_property
    def result(self) -> Any:
        x = self._import()
        x = x.in_layout(self._layout) if x.mesh == self._mesh else moved(x, self._mesh, self._layout)
        x = Sharded(self._mesh, x.spec, x.shards)
        return to_dtensor(x) if self._exports else x


def _import_mesh(dt: DTensor, wanted: Type, target: Mesh | None) -> Mesh:
    """The mesh on which to import a DTensor before resharding it.

    A DTensor on a slice that moves to a larger mesh is taken to be replicated over the other slices.
    """
    if target is None:
        return mesh_for(dt.device_mesh, wanted)
    if holds(target, [dt.device_mesh]):
        return target
    own = Mesh.from_device_mesh(dt.device_mesh)
    return own if own.size >= target.size else Mesh.from_device_mesh(compat.root_mesh(dt.device_mesh))


def _check_exportable(layout: Layout, dt: DTensor, path: str) -> None:
    if exportable(layout, tuple(dt.shape), layout.axes("IRPSA")).splits != layout.splits:
        raise refuse(
            f"{path} is a DTensor, which has no placements for {layout} at the shape {list(dt.shape)}.",
            "Convert it with sl.from_dtensor first, and keep it as a Sharded.",
        )


@public
@interceptable
def typeof(x: Any) -> Type:
    """The type of a value; inside a `shard_fn`, the type that it has so far."""
    if not is_tensor(x):
        raise refuse(f"sl.typeof takes a tensor, but got a {type(x).__name__}.")
    if active.trace is not None:
        return vmap.type_of_example(active.trace, x)
    if isinstance(x, DTensor):
        return importer_of(x, mesh_for(x.device_mesh)).spec.layout.type
    return as_sharded(x).type if isinstance(x, Sharded) or current_mesh() else Type()


def _reinterpret(x: Any, wanted: Type, size: int | None) -> Any:
    trace = active.trace
    if trace is None:
        return x.clone()
    trace.source = Source.here()
    return vmap.retyped(trace, x, wanted, lambda tracer, own: retyping.reinterpret(trace, tracer, own, size))


@public
@interceptable
def reinterpret(x: Any, type: str | Type, size: int | None = None) -> Any:
    """The same local data with another meaning, without communication in forward.

    It reads `V` pieces as the terms of a `P` sum, or as the `S(d)` chunks of a dimension of global `size`.
    It reads `S` chunks, and `R` or `I` copies, as `V` pieces.
    """
    wanted = Type.of(type)
    combined = [axis for axis, placement in wanted.entries if placement.kind in "PS"]
    if active.trace is not None:
        reach(combined)
        return _reinterpret(x, wanted, size)
    if isinstance(x, DTensor):
        own = grid_of(x.device_mesh)
        lacking = Type((axis, Placement("V" if axis in combined else "I")) for axis in wanted if not own.find(axis))
        return to_dtensor(reinterpret(from_dtensor(x, type=lacking), wanted, size))
    pending = x.spec.layout.axes("P") if isinstance(x, Sharded) else ()
    return _outside(wanted, pending)(x, wanted, size)


@functools.lru_cache(maxsize=256)
def _outside(wanted: Type, pending: tuple[str, ...]) -> ShardFn:
    """The `shard_fn` that runs `reinterpret` outside a trace. Its signature keeps `P` axes from being reduced."""
    kept = {axis.casefold(): Placement("P") for axis in pending}
    kept |= {axis.casefold(): placement for axis, placement in wanted.entries if placement.kind == "P"}
    return builtin(_reinterpret, Type(kept.items()))

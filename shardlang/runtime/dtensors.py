"""Converts values to and from DTensor. All that depends only on the layout is worked out once, and cached.

On both sides a gradient is that of the whole value, so no conversion scales one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from shardlang import compat
from shardlang.errors import refuse
from shardlang.graph.transfers import Transfer
from shardlang.language.layout import Layout, Shape
from shardlang.language.mesh_shape import MeshShape
from shardlang.runtime.backend import Backend
from shardlang.runtime.device_meshes import does_not_fit, grid_of, misfit, sub_mesh
from shardlang.runtime.exchange import check_first_order
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.placements import Placements, exportable, layout_of, placements_of
from shardlang.runtime.relayout import relayout
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec

Lacking = tuple[tuple[str, str], ...]
"""The kind, where it is not `I`, of each axis that a DTensor's own mesh lacks."""


def axes_in(device_mesh: DeviceMesh | None, grid: MeshShape) -> tuple[str, ...]:
    """The axes of a DeviceMesh that is part of `grid`, as `grid` spells them."""
    return () if device_mesh is None else tuple(grid.find(name) or name for name in grid_of(device_mesh).axes)


def check_fits(device_mesh: DeviceMesh, mesh: Mesh, subject: str) -> None:
    """Refuses, on every rank alike, a DeviceMesh that is not `mesh` or a part of it."""
    part, grid = grid_of(device_mesh, f"The DeviceMesh of {subject[0].lower()}{subject[1:]}"), mesh.backend.shape
    if reason := misfit(device_mesh, mesh.device_mesh):
        raise does_not_fit(subject, part, grid, reason)


class _Wrapper:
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
        # DTensor decides from its global strides whether a reshape may be a view, so they must tell the truth.
        order = tuple(sorted(range(local.ndim), key=local.stride, reverse=True))
        if local.permute(order).is_contiguous():
            return self._maker(order)(local)
        return self._contiguous(local.contiguous())


class Importer:
    """Turns DTensors of one kind into local tensors of `spec`."""

    def __init__(self, key: tuple[Any, ...], backend: Backend, lacking: Lacking, subject: str) -> None:
        device_mesh, placements, order, shape, dtype, device, _ = key
        grid, shape = backend.shape, tuple(shape)
        axes = axes_in(device_mesh, grid)
        layout = layout_of(placements, order, shape, axes, grid, subject)
        for axis, kind in lacking:
            layout = layout.with_kind([axis], kind)
        partials = {axis: p for axis, p in zip(axes, placements) if isinstance(p, Partial)}
        summed = tuple(Replicate() if isinstance(p, Partial) else p for p in placements)
        self.reductions: list[tuple[Transfer, str]] = []
        """The all-reduces that it runs, each with the placement that calls for it."""
        self._reduced, self._divisor = None, 1
        if all(type(p) is Partial and p.reduce_op in ("sum", "avg") for p in partials.values()):
            self._divisor = grid.size(*(axis for axis, p in partials.items() if p.reduce_op == "avg"))
        else:
            self._reduced = summed
            for axis, placement in partials.items():
                before, layout = layout, layout.with_kind([axis], "I")
                if grid.size(axis) > 1:
                    self.reductions.append((Transfer((axis,), before, layout, shape, dtype), repr(placement)))
        if self._divisor > 1 and not (dtype.is_floating_point or dtype.is_complex):
            raise refuse(f"{subject} is an average of {dtype} terms, which that dtype cannot hold.")
        self.spec = Spec.of(backend, layout, [shape], dtype, device)
        self._local_shape, self._subject = layout.local_shape(shape, backend.coords[0]), subject
        self._advice = "Give DTensor.from_local its shape= and stride= when shards are uneven."
        if any(type(p) is compat.StridedShard for p in placements):
            self._advice = "Uneven strided shards are read as fully_shard cuts them. Redistribute others to Shard."
        # An order of splits that the placements do not show has to show in those of the gradient.
        shown = order is None or all(list(entry.mesh_dims) == sorted(entry.mesh_dims) for entry in order)
        if not shown and exportable(layout, shape, axes).splits != layout.splits:
            raise refuse(f"{subject} has its own order of uneven splits, which its gradient could not have.")
        self.gradient = _Wrapper(device_mesh, summed if shown else placements_of(layout.dual, axes), shape, dtype)

    def data(self, dt: DTensor) -> torch.Tensor:
        """The local tensor of `spec`, which may be the very one that `dt` holds."""
        if self._reduced is not None:
            dt = cast(DTensor, dt.detach()).redistribute(placements=self._reduced)
        local = compat.local_of(dt)
        if local.shape != self._local_shape:
            if local.numel() or math.prod(self._local_shape):
                raise refuse(
                    f"{self._subject} has a local tensor of shape {list(local.shape)}, but its shape "
                    f"{list(dt.shape)} and placements {dt.placements} call for {list(self._local_shape)}.",
                    self._advice,
                )
            local = local.reshape(self._local_shape)
        return local if self._divisor == 1 else local / self._divisor

    def local(self, dt: DTensor) -> torch.Tensor:
        """As `data`, but a tensor of its own, outside autograd."""
        data = self.data(dt)
        # A write to a DTensor counts only on the DTensor, and autograd must see it wherever it saved the local tensor.
        return data.detach() if dt.is_inference() or data.is_inference() else compat.with_version_of(dt, data)

    def __call__(self, dt: DTensor, mesh: Mesh) -> Sharded:
        local = _Import.apply(dt, self) if dt.requires_grad and torch.is_grad_enabled() else self.local(dt)
        return Sharded(mesh, self.spec, (local,))

    def stand_in(self, dt: DTensor, mesh: Mesh) -> Sharded:
        """All that a trace needs of the imported value, without data or communication."""
        with compat.plain_eager():
            local = torch.empty(0, dtype=self.spec.dtype, device=self.spec.device, requires_grad=dt.requires_grad)
        return Sharded(mesh, self.spec, (local,))


class _Import(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dt: DTensor, importer: Importer) -> torch.Tensor:
        ctx.importer, ctx.leaf = importer, dt.is_leaf
        return importer.local(dt)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[DTensor, None]:
        check_first_order()
        # Autograd keeps a new DTensor as .grad without a copy, although its local tensor may be another's gradient too.
        if ctx.leaf and compat.shares_memory(gradient):
            gradient = gradient.clone()
        return ctx.importer.gradient(gradient), None


_importers: dict[Any, Importer] = {}
_REMEMBERED = 4096


def importer_of(dt: DTensor, mesh: Mesh, lacking: Lacking = (), subject: str = "The DTensor") -> Importer:
    key = compat.dtensor_key(dt), mesh.backend, lacking
    if (importer := _importers.get(key)) is None:
        with compat.plain_eager():
            check_fits(dt.device_mesh, mesh, subject)
        if len(_importers) >= _REMEMBERED:
            _importers.clear()
        importer = _importers[key] = Importer(*key, subject)
    return importer


def imported(dt: DTensor, mesh: Mesh, lacking: Lacking = (), subject: str = "The DTensor") -> Sharded:
    """A DTensor as a value on `mesh`, of which its own mesh must be a part."""
    return importer_of(dt, mesh, lacking, subject)(dt, mesh)


def closed_over(dt: DTensor, mesh: Mesh, subject: str) -> Sharded:
    """A stand-in for a DTensor that a function under trace closes over."""
    with compat.without_torch_function():
        importer = importer_of(dt, mesh, (), subject)
        if importer.reductions:
            raise refuse(f"{subject} is a DTensor with the placements {dt.placements}.", "Pass it as an argument.")
        return importer.stand_in(dt, mesh)


class Exporter:
    """Turns values of one spec into DTensors on `device_mesh`, or into plain tensors if that is None."""

    def __init__(self, spec: Spec, device_mesh: DeviceMesh | None) -> None:
        axes = axes_in(device_mesh, spec.layout.mesh)
        if varying := [axis for axis in axes if spec.layout.kind(axis) == "V"]:
            raise refuse(
                f"A DTensor cannot be {spec.layout.type_on(varying)}, since it is one value on all of its mesh.",
                f'Export it on a DeviceMesh without "{varying[0]}", as the default is, or combine the pieces first.',
            )
        self._source, shape = spec, spec.shapes[0]
        self.spec = spec.with_layout(exportable(spec.layout, shape, axes))
        self.lacking = tuple((axis, "V") for axis in spec.layout.axes("V"))
        placements = placements_of(self.spec.layout, axes)
        self.wrap = None if device_mesh is None else _Wrapper(device_mesh, placements, shape, spec.dtype)

    def __call__(self, x: Sharded) -> torch.Tensor:
        local = (x.shards if self.spec is self._source else relayout(self._source, x.shards, self.spec.layout))[0]
        if self.wrap is None:
            return local
        if local.requires_grad and torch.is_grad_enabled():
            return _Export.apply(local, self, x.mesh)
        return self.wrap(local.detach())


class _Export(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, exporter: Any, mesh: Mesh) -> DTensor:
        ctx.exporter, ctx.mesh = exporter, mesh
        ctx.set_materialize_grads(False)
        dt = exporter.wrap(local.detach())
        nothing = local.new_empty(0)
        ctx.versions = compat.with_version_of(dt, nothing), compat.with_version_of(local, nothing)
        return dt

    @staticmethod
    def backward(ctx: Any, gradient: DTensor | None) -> tuple[torch.Tensor | None, None, None]:
        check_first_order()
        of_dtensor, of_local = ctx.versions
        if compat.version(of_dtensor):
            # The DTensor was written to. An op that saved the local tensor must now refuse to use it.
            torch.autograd.graph.increment_version(of_local)
        if gradient is None:
            return None, None, None
        # DTensor's ops may hand back a gradient in any placements.
        given = importer_of(gradient, ctx.mesh, ctx.exporter.lacking, "The gradient")
        return relayout(given.spec, [given.data(gradient)], ctx.exporter.spec.layout.dual)[0], None, None


def without_varying(layout: Layout, device_meshes: Sequence[DeviceMesh]) -> DeviceMesh | None:
    """The mesh of the axes that are not `V`, cut from the first of `device_meshes` that has them all."""
    axes = layout.axes("IRPS")
    if not axes:
        return None
    return sub_mesh(next(mesh for mesh in device_meshes if set(axes) <= set(axes_in(mesh, layout.mesh))), axes)


def exporter_on(spec: Spec, device_mesh: DeviceMesh | None, cut: bool = False) -> Exporter:
    """`cut` takes the axes that are `V` out of the mesh."""
    return _exporter(spec, device_mesh, cut, None if device_mesh is None else compat.root_mesh(device_mesh))


@functools.lru_cache(maxsize=_REMEMBERED)
def _exporter(spec: Spec, device_mesh: Any, cut: bool, root: DeviceMesh | None) -> Exporter:
    return Exporter(spec, without_varying(spec.layout, [device_mesh]) if cut else device_mesh)


class Widener:
    """Turns values like `x`, which is on a part of `mesh`, into values on all of it, `I` on the further axes."""

    def __init__(self, x: Sharded, mesh: Mesh, subject: str) -> None:
        check_fits(x.mesh.device_mesh, mesh, subject)
        grid, old = mesh.backend.shape, x.spec.layout
        kinds = tuple(old.kind(axis) if (axis := old.mesh.find(name)) else "I" for name in grid.axes)
        splits = tuple(tuple(attrs.evolve(s, axis=grid.find(s.axis) or s.axis) for s in nest) for nest in old.splits)
        self.spec = Spec.of(mesh.backend, Layout(grid, kinds, splits), x.spec.shapes, x.dtype, x.spec.device)

    def __call__(self, x: Sharded, mesh: Mesh) -> Sharded:
        return Sharded(mesh, self.spec, x.shards)

    stand_in = __call__


def widened(x: Sharded, mesh: Mesh, subject: str) -> Sharded:
    return x if x.mesh == mesh else Widener(x, mesh, subject)(x, mesh)

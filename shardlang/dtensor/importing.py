"""Converts DTensors, and `Sharded` values on a slice of a mesh, to `Sharded` values on that mesh."""

from __future__ import annotations

import math
from typing import Any, cast

import attrs
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from shardlang import compat
from shardlang.communication.backend import Backend
from shardlang.communication.local_transfer import check_first_order
from shardlang.communication.recording import add_record
from shardlang.communication.shared_memory import shares_memory
from shardlang.dtensor.conversion import REMEMBERED, Lacking, Wrapper, axes_in, check_fits
from shardlang.dtensor.placements import exportable, layout_of, placements_of
from shardlang.errors import refuse
from shardlang.graph.transfers import Transfer
from shardlang.language.layout import Layout
from shardlang.language.types import Type
from shardlang.runtime.device_meshes import grid_of
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec


class Importer:
    """Converts DTensors that have one mesh, placements, shape and dtype to the local tensors of `spec`."""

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
        # If the DTensor has a shard order that its placements do not express, its gradient's placements must express
        # it.
        shown = order is None or all(list(entry.mesh_dims) == sorted(entry.mesh_dims) for entry in order)
        if not shown and exportable(layout, shape, axes).splits != layout.splits:
            raise refuse(f"{subject} has its own order of uneven splits, which its gradient could not have.")
        self.gradient = Wrapper(device_mesh, summed if shown else placements_of(layout.dual, axes), shape, dtype)

    def data(self, dt: DTensor) -> torch.Tensor:
        """The DTensor's local data in the layout of `spec`. It may be the same tensor object that `dt` holds."""
        for transfer, placement in self.reductions:
            add_record("all_reduce", transfer.group, transfer.bytes, f"{placement} to Replicate")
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
        """Like `data`, but returns a new, detached tensor object that shares the memory."""
        data = self.data(dt)
        # An in-place write bumps only the DTensor's version counter. Share that counter, so that autograd notices the
        # write wherever it saved the local tensor.
        return data.detach() if dt.is_inference() or data.is_inference() else compat.with_version_of(dt, data)

    def __call__(self, dt: DTensor, mesh: Mesh) -> Sharded:
        local = _Import.apply(dt, self) if dt.requires_grad and torch.is_grad_enabled() else self.local(dt)
        return Sharded(mesh, self.spec, (local,))

    def stand_in(self, dt: DTensor, mesh: Mesh) -> Sharded:
        """A `Sharded` with the imported value's spec and no data, for tracing. It never communicates."""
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
        # Autograd stores a new DTensor as .grad without a copy, even if its local tensor is also another gradient.
        if ctx.leaf and shares_memory(gradient):
            gradient = gradient.clone()
        return ctx.importer.gradient(gradient), None


_importers: dict[Any, Importer] = {}


def importer_of(dt: DTensor, mesh: Mesh, lacking: Lacking = (), subject: str = "The DTensor") -> Importer:
    key = compat.dtensor_key(dt), mesh.backend, lacking
    if (importer := _importers.get(key)) is None:
        with compat.plain_eager():
            check_fits(dt.device_mesh, mesh, subject)
        if len(_importers) >= REMEMBERED:
            _importers.clear()
        importer = _importers[key] = Importer(*key, subject)
    return importer


def imported(dt: DTensor, mesh: Mesh, lacking: Lacking = (), subject: str = "The DTensor") -> Sharded:
    """Converts a DTensor to a `Sharded` on `mesh`. The DTensor's own mesh must be `mesh` or a slice of it."""
    return importer_of(dt, mesh, lacking, subject)(dt, mesh)


def closed_over(dt: DTensor, mesh: Mesh, subject: str) -> Sharded:
    """A stand-in for a DTensor that a function under trace closes over."""
    with compat.without_torch_function():
        importer = importer_of(dt, mesh, (), subject)
        if importer.reductions:
            raise refuse(f"{subject} is a DTensor with the placements {dt.placements}.", "Pass it as an argument.")
        return importer.stand_in(dt, mesh)


class Widener:
    """Converts values like `x`, which is on a slice of `mesh`, to values on `mesh` that are `I` on the added axes."""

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


def piece_axes(dt: DTensor, wanted: Type | None, mesh: Mesh) -> Lacking:
    """The axes on which a DTensor counts as a `V` piece: those that `wanted` types as `V` and its own mesh lacks."""
    own, grid = grid_of(dt.device_mesh), mesh.backend.shape
    names = [name for name, placement in (wanted or Type()).entries if placement.kind == "V" and not own.find(name)]
    return tuple((axis, "V") for name in names if (axis := grid.find(name)))

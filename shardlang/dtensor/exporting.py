"""Converts `Sharded` values to DTensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardlang import compat
from shardlang.communication.local_transfer import check_first_order
from shardlang.dtensor.conversion import REMEMBERED, Wrapper, axes_in
from shardlang.dtensor.importing import importer_of
from shardlang.dtensor.placements import exportable, placements_of
from shardlang.errors import refuse
from shardlang.language.layout import Layout
from shardlang.runtime.device_meshes import sub_mesh
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.relayout import relayout
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec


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
        self.wrap = None if device_mesh is None else Wrapper(device_mesh, placements, shape, spec.dtype)

    def __call__(self, x: Sharded) -> torch.Tensor:
        same = self.spec is self._source
        local = (x.shards if same else relayout(self._source, x.shards, self.spec.layout, x.mesh.checks))[0]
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
        layout = ctx.exporter.spec.layout.dual
        return relayout(given.spec, [given.data(gradient)], layout, ctx.mesh.checks)[0], None, None


def without_varying(layout: Layout, device_meshes: Sequence[DeviceMesh]) -> DeviceMesh | None:
    """The sub-mesh of the axes that are not `V`, sliced from the first of `device_meshes` that has them all."""
    axes = layout.axes("IRPSA")
    if not axes:
        return None
    return sub_mesh(next(mesh for mesh in device_meshes if set(axes) <= set(axes_in(mesh, layout.mesh))), axes)


def exporter_on(spec: Spec, device_mesh: DeviceMesh | None, cut: bool = False) -> Exporter:
    """The cached `Exporter` for a spec and a mesh. With `cut`, the spec's `V` axes are first removed from the mesh."""
    return _exporter(spec, device_mesh, cut, None if device_mesh is None else compat.root_mesh(device_mesh))


@functools.lru_cache(maxsize=REMEMBERED)
def _exporter(spec: Spec, device_mesh: Any, cut: bool, root: DeviceMesh | None) -> Exporter:
    return Exporter(spec, without_varying(spec.layout, [device_mesh]) if cut else device_mesh)

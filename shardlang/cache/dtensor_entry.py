"""The cache entry of a call that has DTensor arguments, and so returns DTensors."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardlang import compat, trees
from shardlang.cache.entry import CacheEntry
from shardlang.cache.reads.tracing import ReadTracing
from shardlang.cache.trace_call import Argument, name_arguments
from shardlang.dtensor.conversion import axes_in
from shardlang.dtensor.exporting import exporter_on, without_varying
from shardlang.dtensor.importing import Importer, Widener, importer_of, piece_axes
from shardlang.dtensor.mesh_selection import enclosing_mesh, holds
from shardlang.dtensor.placements import exportable
from shardlang.graph.collective import Collective
from shardlang.runtime.device_meshes import grid_of
from shardlang.runtime.mesh import Mesh, current_mesh
from shardlang.runtime.sharded import Sharded
from shardlang.signatures.body import Body, is_tensor
from shardlang.tracing.builder import Trace
from shardlang.tracing.retyping import convert
from shardlang.tracing.tracer import Tracer


class _Beyond(threading.local):
    axes: frozenset[str] = frozenset()
    """During a trace, the axes that the DTensors' root mesh has and the call's mesh does not."""


_beyond = _Beyond()


class _Reached(BaseException):
    """Aborts a trace whose mesh needs more axes. It is not an `Exception`, so the user's code will not catch it."""


def reach(names: Iterable[str]) -> None:
    """Declares that the traced function uses these axes. If the call's mesh omits one, the trace restarts with it."""
    if reached := _beyond.axes.intersection(name.casefold() for name in names):
        raise _Reached(*reached)


@attrs.frozen(eq=False)
class _Exporting(Body):
    """A body that finally reshards its results to layouts that DTensor can express, so that the plan lists that too."""

    device_meshes: Sequence[DeviceMesh] = attrs.field(kw_only=True)

    def enter(self, trace: Trace, args: Any, kwargs: Any) -> Any:
        def export(leaf: Any) -> Any:
            if not isinstance(leaf, Tracer):
                return leaf
            value = leaf.value
            with compat.plain_eager():
                axes = axes_in(without_varying(value.layout, self.device_meshes), trace.mesh)
            layout, trace.source = exportable(value.layout, value.shape, axes), trace.origins[value]
            return Tracer.of(trace, convert(trace, value, layout, "to a DTensor"))

        trace.updated_arguments = None
        return trees.map_leaves(export, Body.enter(self, trace, args, kwargs))


class DTensorEntry(CacheEntry):
    """Runs on the current mesh, or on the union of the axes of the arguments' meshes.

    An axis that only the signature names is dropped: under FSDP2, which reduces gradients over its own axis, summing
    them here too would count them twice.
    """

    def __init__(self, body: Body, args: Any, kwargs: Any, reads: ReadTracing) -> None:
        _, arguments, _ = name_arguments(body, args, kwargs)
        subjects = [f"The argument {argument.path} of {body.signature.name}()" for argument in arguments]
        parts = _device_meshes(arguments, subjects)
        sharded = any(isinstance(argument.value, Sharded) for argument in arguments)
        in_force = None if sharded else current_mesh()
        root = {name.casefold() for name in compat.root_mesh(parts[0]).mesh_dim_names or ()}
        reachable, reached = set() if in_force is not None and holds(in_force, parts) else root, set[str]()
        while True:
            self._mesh = enclosing_mesh(parts, reached, in_force)
            _beyond.axes = frozenset(name for name in reachable - reached if not self._mesh.backend.shape.find(name))
            try:
                self._entries = [_entry(a, self._mesh, subject) for a, subject in zip(arguments, subjects)]
                self._trace(body, args, kwargs, arguments, [*parts, self._mesh.device_mesh], reads)
                break
            except _Reached as axes:
                reached.update(axes.args)
            finally:
                _beyond.axes = frozenset()
        self.reductions = [
            Collective("all_reduce", transfer.group, "forward", transfer.bytes, body.signature.source, reason)
            for argument, entry in zip(arguments, self._entries)
            if isinstance(entry, Importer)
            for transfer, placement in entry.reductions
            for reason in [f"argument {argument.path} of {self.name}(): {placement} to Replicate"]
        ]
        """The all-reduces that import arguments whose `Partial` placement is neither a sum nor an average."""

    def _trace(
        self, body: Body, args: Any, kwargs: Any, arguments: list[Argument], parts: list[DeviceMesh], reads: ReadTracing
    ) -> None:
        made = {
            (id(a.value), a.wanted): e.stand_in(a.value, self._mesh) if e else a.value
            for e, a in zip(self._entries, arguments)
        }
        stand_ins = iter(made[id(a.value), a.wanted] for a in arguments)
        args, kwargs = trees.map_leaves(lambda leaf: next(stand_ins) if is_tensor(leaf) else leaf, (args, kwargs))
        exporting = _Exporting(**attrs.asdict(body, recurse=False), device_meshes=parts)
        super().__init__(exporting, self._mesh, args, kwargs, reads)
        exporters: list[Any] = [exporter_on(spec, without_varying(spec.layout, parts)) for spec in self.specs]
        exporters = [(lambda x: x) if plain else export for export, plain in zip(exporters, self._plain)]
        build = self.build
        self.build = lambda values: build([export(value) for export, value in zip(exporters, values)])

    def enter(self, mesh: Mesh | None, tensors: list[Any]) -> tuple[Mesh, list[Any]]:
        """Returns the call's mesh, and its tensors converted to values on that mesh.

        If `mesh` equals the entry's own, it is used instead, so that its seed and its `check_ranks` apply.
        """
        mesh = mesh if mesh is not None and mesh.backend is self.backend else self._mesh
        return mesh, [entry(tensor, mesh) if entry else tensor for entry, tensor in zip(self._entries, tensors)]


def _device_meshes(arguments: list[Argument], subjects: list[str]) -> list[DeviceMesh]:
    """The arguments' `DeviceMesh`es. Those of DTensors come first, because results are returned on them."""
    for argument, subject in zip(arguments, subjects):
        if isinstance(argument.value, DTensor):
            grid_of(argument.value.device_mesh, f"The DeviceMesh of t{subject[1:]}")
    values = [argument.value for argument in arguments]
    own = [value.device_mesh for value in values if isinstance(value, DTensor)]
    return list(dict.fromkeys(own + [value.mesh.device_mesh for value in values if isinstance(value, Sharded)]))


def _entry(argument: Argument, mesh: Mesh, subject: str) -> Importer | Widener | None:
    """The converter from an argument to a `Sharded` on `mesh`, or None if it needs no conversion."""
    value = argument.value
    if isinstance(value, Sharded):
        return None if value.mesh == mesh else Widener(value, mesh, subject)
    if not isinstance(value, DTensor):
        return None
    return importer_of(value, mesh, piece_axes(value, argument.wanted, mesh), subject)

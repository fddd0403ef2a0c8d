"""Writes and reads the entries of a `torch.distributed.checkpoint` with the processes of a mesh."""

from __future__ import annotations

import collections
import functools
import os
import pathlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from shardlang.checkpoint import nested_state, save_folder
from shardlang.checkpoint.checksums import CheckingReader
from shardlang.communication.distributed import Distributed
from shardlang.errors import ShardTypeError, refuse
from shardlang.language.layout import Layout, resolve
from shardlang.language.types import Type
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec


def random_state(mesh: Mesh) -> dict[str, Any]:
    """The state of the mesh's random streams."""
    random = mesh.random
    # A checkpoint stores a tuple as one object, so this loads on a mesh that has drawn nothing yet.
    whole = tuple((device.type, generator.clone()) for device, generator in random.whole.items())
    return {"seed": random.seed, "calls": random.calls, "whole": whole}


def load_random_state(mesh: Mesh, saved: Mapping[str, Any]) -> None:
    """Continues the mesh's random streams from a `random_state`."""
    mesh.manual_seed(saved["seed"])
    mesh.random.calls = saved["calls"]
    for kind, generator in saved["whole"]:
        mesh.random.whole[mesh.device if kind == mesh.device.type else torch.device(kind)] = generator.clone()


def save(state: dict[str, Any], folder: str | os.PathLike[str], mesh: Mesh, keep: int) -> str:
    """Writes `state` into a new subfolder, and returns its path."""
    return str(save_folder.write(_root(folder, mesh), mesh, keep, lambda path: _run(dcp.save, state, path, mesh)))


def placement(tensor: torch.Tensor) -> str:
    """What `Checkpoint.empty` needs to place a tensor again: the splits of a `Sharded`, or the kind of device."""
    if isinstance(tensor, Sharded):
        return str(tensor.spec.layout.type_on(tensor.spec.layout.axes("SA")))
    return tensor.device.type


class Checkpoint:
    """A distributed checkpoint, or the newest complete one in a folder of them.

    Its keys are flat: each is the path to a leaf of the nested state that was saved, joined by dots.
    """

    def __init__(self, folder: str | os.PathLike[str], mesh: Mesh) -> None:
        self.mesh = mesh
        self.path, metadata = save_folder.newest(_root(folder, mesh), mesh)
        self.stored: Mapping[str, Any] = metadata.state_dict_metadata
        self.is_own = "random.calls" in self.stored
        """Whether it has the keys that `save_checkpoint` writes."""
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        self.paths = {key: tuple(paths.get(key, (key,))) for key in (*paths, *self.stored) if key in self.stored}
        below: dict[str, dict[str, nested_state.Path]] = collections.defaultdict(dict)
        for key, path in self.paths.items():
            for depth in range(len(path) + 1):
                below[nested_state.key_of(path[:depth])][key] = path[depth:]
        self.below = dict(below)
        """For each leaf or container of the nested state, the keys in it, each with the rest of its path."""
        self.placements: Mapping[str, str] = {}
        """The `placement` of each saved tensor that is neither a weight nor laid out like one."""
        if self.has_own("placements"):
            self.placements = self.read_tree("placements")[0]

    def has_own(self, key: str) -> bool:
        """Whether `save_checkpoint` wrote this, with that key."""
        return self.is_own and key in self.stored

    def shape(self, key: str) -> list[int] | None:
        """The shape of a stored tensor, or None for any other object."""
        return list(self.stored[key].size) if hasattr(self.stored[key], "size") else None

    def empty(self, key: str, placement: str = "cpu") -> Any:
        """Room for an entry. On a mesh that the saved splits do not fit, it is whole."""
        if (shape := self.shape(key)) is None:
            return None
        if not placement.startswith("<"):
            device = "cpu" if placement == "cpu" else self.mesh.device
            return torch.empty(shape, dtype=self.stored[key].properties.dtype, device=device)
        whole = Layout.whole(self.mesh.backend.shape, len(shape))
        try:
            layout = resolve(Type(placement), whole, shape, key)
        except ShardTypeError:
            layout = whole
        return self.empty_sharded(key, self.mesh, layout)

    def empty_sharded(self, key: str, mesh: Mesh, layout: Layout) -> Sharded:
        """Room for this process's share of a stored tensor."""
        backend, shape, dtype = mesh.backend, tuple(self.stored[key].size), self.stored[key].properties.dtype
        shards = [torch.empty(layout.local_shape(shape, at), dtype=dtype, device=mesh.device) for at in backend.coords]
        return Sharded(mesh, Spec.of(backend, layout, [shape] * len(shards), dtype, mesh.device), shards)

    def read(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        """Fills the tensors among these entries in place, and returns them with the other objects."""
        state = dict(entries)
        try:
            _run(functools.partial(dcp.load, storage_reader=CheckingReader(self.path)), state, self.path, self.mesh)
        except ShardTypeError:
            raise
        except Exception as error:
            # Above all, a file that has just vanished must not look like a folder without a checkpoint.
            raise refuse(f"Cannot read the checkpoint {str(self.path)!r}: {error!r}.") from error
        return state

    def read_tree(self, root: str) -> Any:
        """One leaf or container of the nested state, with tensors placed as they were."""
        keys = self.below[root]
        entries = self.read({key: self.empty(key, self.placements.get(key, "cpu")) for key in keys})
        return nested_state.rebuild({path: entries[key] for key, path in keys.items()})


def _root(folder: str | os.PathLike[str], mesh: Mesh) -> pathlib.Path:
    if mesh.backend.kind == "abstract":
        raise refuse("An abstract mesh holds no data to save or load.")
    return pathlib.Path(folder).expanduser()


def _run(step: Callable[..., Any], state: dict[str, Any], path: pathlib.Path, mesh: Mesh) -> None:
    """Calls `dcp.save` or `dcp.load` with the processes of the mesh."""
    backend = mesh.backend
    group = None
    if isinstance(backend, Distributed) and mesh.size > 1:
        group = backend.everyone.process_group
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            step(state, checkpoint_id=path, process_group=group, no_dist=group is None)
    except dcp.CheckpointException as error:
        # That is no `Exception`, so a handler for a full disk would miss it.
        raise next(iter(error.failures.values()))[0] from error

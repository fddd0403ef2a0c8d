"""Saves and resumes training with `torch.distributed.checkpoint`, so that a killed save loses nothing.

Each save goes into a new subfolder. PyTorch writes a checkpoint's `.metadata` last, and by renaming it, so a
subfolder that has one is complete.
"""

from __future__ import annotations

import os
import pathlib
import re
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardlang.checkpoint import optimizer_state
from shardlang.checkpoint.state_dicts import listed, view
from shardlang.communication.distributed import Distributed
from shardlang.errors import nearest_names, refuse
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.weight import Weight

_METADATA = ".metadata"


def random_state(mesh: Mesh) -> dict[str, Any]:
    random = mesh.random
    # A checkpoint stores a tuple as one object, so this loads on a mesh that has drawn nothing yet.
    whole = tuple((device.type, generator.clone()) for device, generator in random.whole.items())
    return {"seed": random.seed, "calls": random.calls, "whole": whole}


def load_random_state(mesh: Mesh, saved: Mapping[str, Any]) -> None:
    mesh.manual_seed(saved["seed"])
    mesh.random.calls = saved["calls"]
    for kind, generator in saved["whole"]:
        mesh.random.whole[mesh.device if kind == mesh.device.type else torch.device(kind)] = generator.clone()


def _saves(folder: pathlib.Path) -> dict[int, pathlib.Path]:
    """The subfolders that `save` has started, oldest first."""
    found = {int(m[1]): p for p in folder.glob("save-*") if (m := re.fullmatch(r"save-([0-9]{6,})", p.name))}
    return dict(sorted(found.items()))


def _is_complete(path: pathlib.Path) -> bool:
    return (path / _METADATA).is_file()


def _run(step: Callable[..., Any], state: dict[str, Any], path: pathlib.Path, mesh: Mesh) -> None:
    """Calls `dcp.save` or `dcp.load` with the processes of the mesh."""
    from torch.distributed.checkpoint import CheckpointException

    backend = mesh.backend
    if backend.kind == "abstract":
        raise refuse("An abstract mesh holds no data to save or load.")
    group = None
    if isinstance(backend, Distributed) and mesh.size > 1:
        group = backend.everyone.process_group
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            step(state, checkpoint_id=path, process_group=group, no_dist=group is None)
    except CheckpointException as error:
        # That is no `Exception`, so a handler for a full disk would miss it.
        raise next(iter(error.failures.values()))[0] from error


def save(state: dict[str, Any], folder: str | os.PathLike[str], mesh: Mesh, keep: int) -> str:
    """Writes `state` into a new subfolder, and only then removes all but the newest `keep`."""
    import torch.distributed.checkpoint as dcp

    root = pathlib.Path(folder).expanduser()
    if not isinstance(keep, int) or keep < 1:
        raise refuse(f"keep is how many checkpoints stay, so it must be at least 1, but is {keep!r}.")
    if root.is_file():
        raise refuse(f"{str(root)!r} is a file, and checkpoints need a folder.")
    # Every rank looks at the folder before any rank writes to it.
    number = max(mesh.backend.share([max(_saves(root), default=0)])) + 1
    path = root / f"save-{number:06d}"
    _run(dcp.save, state, path, mesh)
    if mesh.rank == 0:
        kept = [old for old in _saves(root).values() if _is_complete(old)][-keep:]
        for old in set(_saves(root).values()) - set(kept):
            (old / _METADATA).unlink(missing_ok=True)
            shutil.rmtree(old)
    return str(path)


class Checkpoint:
    """A distributed checkpoint, or the newest complete one in a folder of them."""

    def __init__(self, folder: str | os.PathLike[str], mesh: Mesh) -> None:
        import torch.distributed.checkpoint as dcp

        root = pathlib.Path(folder).expanduser()
        complete = [path for path in (root, *_saves(root).values()) if _is_complete(path)]
        found = set(mesh.backend.share([complete[-1].name if complete else None]))
        if found == {None}:
            raise FileNotFoundError(f"There is no complete checkpoint in {str(root)!r}.")
        if len(found) > 1:
            advice = "Use a folder that all of them share."
            raise refuse(f"The ranks see different checkpoints in {str(root)!r}.", advice)
        self.path, self.mesh = complete[-1], mesh
        self.stored: Mapping[str, Any] = dcp.FileSystemReader(self.path).read_metadata().state_dict_metadata
        self.is_own = "random.calls" in self.stored
        """Whether it has the keys that `save_checkpoint` writes."""

    def read(self, state: dict[str, Any]) -> dict[str, Any]:
        """Fills a state dict in place, and returns it."""
        import torch.distributed.checkpoint as dcp

        _run(dcp.load, state, self.path, self.mesh)
        return state

    def weight_entries(self, weights: Sequence[Weight]) -> dict[str, Any]:
        """A view of each weight under the checkpoint's key for it. Any one name of a tied weight is enough."""
        # A checkpoint from elsewhere may be a bare state dict.
        names = [name for weight in weights for name in weight.saved_as]
        prefix = max("model.", "", key=lambda prefix: sum(prefix + name in self.stored for name in names))
        keys = {weight: prefix + n for weight in weights for n in weight.saved_as if prefix + n in self.stored}
        if missing := [prefix + weight.saved_as[0] for weight in weights if weight.saved_as and weight not in keys]:
            raise refuse(f"The checkpoint lacks {listed(missing)}.", nearest_names(missing[0], self.stored))
        known = {prefix + name for name in names}
        if self.is_own and (odd := [key for key in self.stored if key.startswith(prefix) and key not in known]):
            advice = "To load a part of it, give this module's state_dict() to torch.distributed.checkpoint.load."
            raise refuse(f"The checkpoint has {listed(odd)}, which the module lacks.", advice)
        for weight, key in keys.items():
            ours, theirs = list(weight.value.shape), list(self.stored[key].size)
            if ours != theirs:
                raise refuse(f"{key} has shape {ours}, but the checkpoint's has {theirs}.")
        return {key: view(weight) for weight, key in keys.items()}

    def optimizer_entries(self, params: Mapping[str, Sharded], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """The optimiser's state dict with the saved settings in it, once it is known that the rest will fit."""
        if "optimizer.stepped" not in self.stored:
            raise refuse(f"{str(self.path)!r} holds no optimiser.", "Leave it out to load only the weights.")
        entries = optimizer_state.state_dict(params, optimizer)
        entries |= self.read({"optimizer": {"param_groups": (), "stepped": ()}})["optimizer"]
        optimizer_state.check_fits_optimizer(params, optimizer, entries)
        entries["state"] = {name: entries["state"][name] for name in entries["stepped"]}
        ours = {f"optimizer.state.{name}.{key}" for name, state in entries["state"].items() for key in state}
        owners = {f"optimizer.state.{name}" for name in entries["state"]}
        theirs = {key for key in self.stored if key.rpartition(".")[0] in owners}
        if odd := sorted({key.rpartition(".")[2] for key in ours ^ theirs}):
            what = f"This optimiser and the checkpoint's keep different state: only one has {listed(odd)}."
            raise refuse(what, "Use the kind of optimiser that was saved, with the same options.")
        return entries

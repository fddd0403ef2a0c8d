"""Saves and resumes training with `torch.distributed.checkpoint`, so that a killed save loses nothing.

Each save goes into a new subfolder. PyTorch writes a checkpoint's `.metadata` last, and by renaming it, so a
subfolder that has one is complete.
"""

from __future__ import annotations

import contextlib
import os
import pathlib
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from shardlang.errors import refuse
from shardlang.modules.patterns import near
from shardlang.modules.state import listed
from shardlang.runtime.distributed import Distributed
from shardlang.runtime.mesh import Mesh

if TYPE_CHECKING:
    from shardlang.modules.sharded_module import ShardedModule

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


@contextlib.contextmanager
def _on(mesh: Mesh) -> Iterator[dict[str, Any]]:
    """The options that tell PyTorch which processes take part."""
    if mesh.backend.kind == "abstract":
        raise refuse("An abstract mesh holds no data to save or load.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        backend = mesh.backend
        if isinstance(backend, Distributed) and mesh.size > 1:
            yield {"process_group": backend.groups[backend.shape.real(backend.shape.axes)].process_group}
        else:
            yield {"no_dist": True}


def save(
    module: ShardedModule,
    folder: str | os.PathLike[str],
    optimizer: torch.optim.Optimizer | None,
    extra: Any,
    keep: int,
) -> str:
    import torch.distributed.checkpoint as dcp

    root, mesh = pathlib.Path(folder).expanduser(), module.mesh
    if not isinstance(keep, int) or keep < 1:
        raise refuse(f"keep is how many checkpoints stay, so it must be at least 1, but is {keep!r}.")
    if root.is_file():
        raise refuse(f"{str(root)!r} is a file, and checkpoints need a folder.")
    state = {"model": module.state_dict(), "random": module.random_state_dict(), "extra": (extra,)}
    if optimizer is not None:
        state["optimizer"] = module.optimizer_state_dict(optimizer)
    # Every rank looks at the folder before any rank writes to it.
    number = max(mesh.backend.share([max(_saves(root), default=0)])) + 1
    path = root / f"save-{number:06d}"
    with _on(mesh) as options:
        dcp.save(state, checkpoint_id=path, **options)
    if mesh.rank == 0:
        kept = [old for old in _saves(root).values() if _is_complete(old)][-keep:]
        for old in set(_saves(root).values()) - set(kept):
            (old / _METADATA).unlink(missing_ok=True)
            shutil.rmtree(old)
    return str(path)


def load(module: ShardedModule, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None) -> Any:
    import torch.distributed.checkpoint as dcp

    root = pathlib.Path(folder).expanduser()
    complete = [path for path in (root, *_saves(root).values()) if _is_complete(path)]
    found = set(module.mesh.backend.share([complete[-1].name if complete else None]))
    if found == {None}:
        raise FileNotFoundError(f"There is no complete checkpoint in {str(root)!r}.")
    if len(found) > 1:
        raise refuse(f"The ranks see different checkpoints in {str(root)!r}.", "Use a folder that all of them share.")
    stored = dcp.FileSystemReader(complete[-1]).read_metadata().state_dict_metadata
    weights = module.state_dict()
    # A checkpoint from elsewhere may be a bare state dict.
    bare = weights.keys() <= stored.keys()
    state: dict[str, Any] = dict(weights) if bare else {"model": weights}
    _check_weights({name if bare else f"model.{name}": tensor for name, tensor in weights.items()}, stored)
    if "random.calls" in stored:
        state["random"] = module.random_state_dict()
    if "extra" in stored and not bare:
        state["extra"] = (None,)
    if optimizer is not None:
        if "optimizer.stepped" not in stored:
            raise refuse(f"{str(complete[-1])!r} holds no optimiser.", "Leave it out to load only the weights.")
        state["optimizer"] = module.optimizer_state_dict(optimizer)
        entries = state["optimizer"]["state"]
        if odd := [f"{k} of {n}" for n in entries for k in entries[n] if f"optimizer.state.{n}.{k}" not in stored]:
            advice = "Use the kind of optimiser that was saved, on the same trainable parameters."
            raise refuse(f"The checkpoint's optimiser has no {listed(odd)}.", advice)
    with _on(module.mesh) as options:
        dcp.load(state, checkpoint_id=complete[-1], **options)
    if optimizer is not None:
        module.load_optimizer_state_dict(optimizer, state["optimizer"])
    if "random.calls" in stored:
        module.load_random_state_dict(state["random"])
    return state["extra"][0] if "extra" in state and not bare else None


def _check_weights(wanted: Mapping[str, torch.Tensor], stored: Mapping[str, Any]) -> None:
    if missing := [key for key in wanted if key not in stored]:
        raise refuse(f"The checkpoint lacks {listed(missing)}.", near(missing[0], stored))
    for key, tensor in wanted.items():
        if stored[key].size != tensor.shape:
            raise refuse(f"{key} has shape {list(tensor.shape)}, but the checkpoint's has {list(stored[key].size)}.")

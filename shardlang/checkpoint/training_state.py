"""Saves and restores a training run: the weights, the optimiser, the mesh's random streams and the user's `extra`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch

from shardlang.checkpoint import distributed_checkpoint, optimizer_state, state_dicts
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.weight import Weight

Path = str | os.PathLike[str]


def save(
    weights: Sequence[Weight], mesh: Mesh, folder: Path, optimizer: torch.optim.Optimizer | None, extra: Any, keep: int
) -> str:
    params = {w.names[0]: w.value for w in weights if not w.is_buffer}
    # A checkpoint stores a tuple as one object, whatever is inside it.
    saved = {
        "model": state_dicts.views(weights),
        "random": distributed_checkpoint.random_state(mesh),
        "extra": (extra,),
    }
    if optimizer is not None:
        saved["optimizer"] = optimizer_state.state_dict(params, optimizer)
    return distributed_checkpoint.save(saved, folder, mesh, keep)


def load(weights: Sequence[Weight], mesh: Mesh, folder: Path, optimizer: torch.optim.Optimizer | None) -> Any:
    params = {w.names[0]: w.value for w in weights if not w.is_buffer}
    checkpoint = distributed_checkpoint.Checkpoint(folder, mesh)
    saved = checkpoint.weight_entries(weights)
    if checkpoint.is_own:
        saved["random"] = distributed_checkpoint.random_state(mesh)
    has_extra = checkpoint.is_own and "extra" in checkpoint.stored
    extra = checkpoint.read({"extra": ()})["extra"][0] if has_extra else None
    if optimizer is not None:
        saved["optimizer"] = checkpoint.optimizer_entries(params, optimizer)
    checkpoint.read(saved)
    if optimizer is not None:
        optimizer_state.load_state_dict(params, optimizer, saved["optimizer"])
    if checkpoint.is_own:
        distributed_checkpoint.load_random_state(mesh, saved["random"])
    return extra

"""Saves, resumes and loads a module whose weights are `Sharded`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardlang.checkpoint import safetensors_loading, training_state
from shardlang.checkpoint.state_dicts import Mismatch
from shardlang.checkpoint.training_state import ModuleState, Optimizers, Path
from shardlang.errors import public, refuse
from shardlang.modules.sharded_module import ShardedModule
from shardlang.runtime.mesh import current_mesh
from shardlang.runtime.sharded import Sharded


@public
def save_checkpoint(
    folder: Path, module: nn.Module | ShardedModule, optimizer: Optimizers = None, extra: Any = None, keep: int = 2
) -> str:
    """Saves weights, optimiser, random state and a picklable `extra` in a new subfolder, and returns its path.

    Only once that is complete are all but the newest `keep` removed. `optimizer` may be a list of optimisers.
    Every rank must call it.
    """
    if isinstance(module, ShardedModule):
        return module.save_checkpoint(folder, optimizer, extra, keep)
    return training_state.save(_module_state(module, "save_checkpoint(folder, module)"), folder, optimizer, extra, keep)


@public
def load_checkpoint(folder: Path, module: nn.Module | ShardedModule, optimizer: Optimizers = None) -> Any:
    """Loads a distributed checkpoint, or the newest complete one in a folder, and returns its `extra`.

    It raises `FileNotFoundError` if nothing was saved there, and `ShardTypeError` if what was saved is damaged or
    does not fit. Every rank must call it.
    """
    if isinstance(module, ShardedModule):
        return module.load_checkpoint(folder, optimizer)
    state = _module_state(module, "load_checkpoint(folder, module)")
    return training_state.load(attrs.evolve(state, weights=_loadable(state.weights)), folder, optimizer)


@public
def load_safetensors(
    module: nn.Module | ShardedModule, path: Path, strict: bool = True, rename: Callable[[str], str] | None = None
) -> Mismatch:
    """Reads this process's share of a module's weights from a safetensors file, an index, or a folder.

    With `strict`, a weight that the files lack is an error. What else they hold is only listed in the result.
    `rename` gives the module's name for each name in the files.
    """
    if isinstance(module, ShardedModule):
        return module.load_safetensors(path, strict, rename)
    weights = _loadable(_weights_and_extra_state(module, "load_safetensors(module, path)")[0])
    if odd := [name for name, weight in weights.items() if isinstance(weight, DTensor)]:
        raise refuse(f"sl.load_safetensors cannot fill {odd[0]}, which is a DTensor.", "Use sl.load_checkpoint.")
    mismatch = safetensors_loading.load(weights, path, getattr(module, "base_model_prefix", ""), strict, rename)
    missing = {id(weights[name]) for name in mismatch.missing_keys}
    # A state-dict hook may have given out copies, and a load hook may have work to do.
    _load_state_dict(module, {name: w for name, w in weights.items() if id(w) not in missing}, strict=False)
    return mismatch


def _weights_and_extra_state(module: Any, usage: str) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(module, nn.Module):
        raise refuse(f"Expected a module, but got a {type(module).__name__}.", f"It reads like sl.{usage}.")
    state = module.state_dict(keep_vars=True)
    extra = {n: entry for n, entry in state.items() if not torch.is_tensor(entry) or n.endswith("_extra_state")}
    return {name: entry for name, entry in state.items() if name not in extra}, extra


def _module_state(module: Any, usage: str) -> ModuleState:
    weights, extra_state = _weights_and_extra_state(module, usage)
    meshes = [tensor.mesh for tensor in (*module.parameters(), *module.buffers()) if isinstance(tensor, Sharded)]
    if (mesh := max(meshes, key=lambda mesh: mesh.size, default=current_mesh())) is None:
        raise refuse("This module has no sharded weight, and no mesh is in force.", "Use sl.parallelize on it first.")
    # A wrapper's hooks change names in the state dict. Those are the ones to store, since they outlast the wrapper.
    params = {name: weight for name, weight in weights.items() if isinstance(weight, nn.Parameter)}
    params |= {name: p for name, p in module.named_parameters(remove_duplicate=False) if name not in params}
    return ModuleState(mesh, weights, params, extra_state, functools.partial(_load_state_dict, module))


def _load_state_dict(module: nn.Module, entries: dict[str, Any], strict: bool = True) -> None:
    # The module's own dict carries its submodules' versions, without which they take the entries for an old format.
    state = module.state_dict(keep_vars=True)
    state.clear()
    state.update(entries)
    module.load_state_dict(state, strict=strict)


def _loadable(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Memory to read each weight into. A view that a state-dict hook gave out need not share its base's."""
    if odd := [name for name, weight in weights.items() if not isinstance(weight, Sharded) and weight.is_meta]:
        advice = "Use sl.parallelize on the module first, or make that weight on a real device."
        raise refuse(f"{odd[0]} is on the meta device, where nothing can be loaded into it.", advice)
    return {name: w.detach().clone() if isinstance(w, Sharded) and w.view_of else w for name, w in weights.items()}

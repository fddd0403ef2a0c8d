"""Saves and restores a training run: the weights, the optimiser, the mesh's random streams and the user's `extra`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.distributed.tensor import DTensor

from shardlang.checkpoint import distributed_checkpoint, optimizer_state, state_dicts
from shardlang.checkpoint.distributed_checkpoint import Checkpoint, placement
from shardlang.checkpoint.nested_state import key_of, pickled_tensors, storable, tensors_in
from shardlang.checkpoint.save_folder import on_every_rank, on_first_rank
from shardlang.checkpoint.state_dicts import listed, tied_names
from shardlang.checkpoint.stored_optimizer import StoredOptimizer
from shardlang.errors import nearest_names, refuse
from shardlang.runtime.blank import require_filled
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.weight import Weight

Path = str | os.PathLike[str]
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


@attrs.frozen(eq=False)
class ModuleState:
    """What a checkpoint needs of a module."""

    mesh: Mesh
    weights: Mapping[str, Any]
    """The tensors of its state dict, which are loaded in place. A tied one is one object under several names."""
    params: optimizer_state.Params
    extra_state: Mapping[str, Any] = attrs.field(factory=dict)
    """The rest of its state dict, which is loaded into new objects."""
    finish_loading: Callable[[dict[str, Any]], object] = lambda state_dict: None
    """Takes the state dict once it has been read."""

    @staticmethod
    def of_weights(weights: Sequence[Weight], mesh: Mesh) -> ModuleState:
        """The state of a `ShardedModule`."""
        params = {name: weight.value for weight in weights if not weight.is_buffer for name in weight.names}
        return ModuleState(mesh, state_dicts.views(weights), params)


def save(module: ModuleState, folder: Path, optimizer: Optimizers, extra: Any, keep: int) -> str:
    """Writes a new checkpoint in `folder`, and returns its path."""
    # A rank with an empty shard cannot tell, so the ranks decide together.
    on_every_rank(module.mesh, lambda: _require_filled(module.weights))
    model = {name: storable(entry) for name, entry in {**module.weights, **module.extra_state}.items()}
    saved: dict[str, Any] = {"model": model, "random": distributed_checkpoint.random_state(module.mesh)}
    on_first_rank(module.mesh, lambda: _require_whole(extra))
    # Of a key that all ranks have, PyTorch stores the value of whichever has least to write.
    if module.mesh.rank == 0:
        # A checkpoint stores a tuple as one object, whatever is inside it.
        saved["extra"] = (extra,)
    placed = [found for name in module.extra_state for found in tensors_in(model[name], ("model", name))]
    if optimizers := _listed(optimizer):
        state = saved["optimizer"] = optimizer_state.state_dict(module.params, *optimizers)
        for name, entries in state["state"].items():
            state["state"][name], param = storable(entries), module.params[name]
            found = tensors_in(state["state"][name], ("optimizer", "state", name)) if isinstance(param, Sharded) else ()
            placed += [(path, tensor) for path, tensor in found if _needs_placement(tensor, param, optimizers)]
        if "other" in state:
            state["other"] = storable(state["other"])
            placed += tensors_in(state["other"], ("optimizer", "other"))
    if placed:
        saved["placements"] = ({key_of(path): placement(tensor) for path, tensor in placed},)
    return distributed_checkpoint.save(saved, folder, module.mesh, keep)


def load(module: ModuleState, folder: Path, optimizer: Optimizers) -> Any:
    """Loads the newest complete checkpoint, and returns its `extra`. Nothing is written unless everything fits."""
    checkpoint = Checkpoint(folder, module.mesh)
    prefix = _model_prefix(checkpoint, [*module.weights, *module.extra_state])
    keys = _weight_keys(checkpoint, module, prefix)
    optimizers = _listed(optimizer)
    stored_optimizer = StoredOptimizer(checkpoint, module.params, optimizers) if optimizers else None
    extra = checkpoint.read_tree("extra")[0] if checkpoint.has_own("extra") else None
    extra_state = {name: checkpoint.read_tree(prefix + name) for name in module.extra_state}
    checkpoint.read({key: module.weights[name] for name, key in keys.items()})
    module.finish_loading({**module.weights, **extra_state})
    if stored_optimizer is not None:
        stored_optimizer.load()
    if checkpoint.is_own:
        distributed_checkpoint.load_random_state(module.mesh, checkpoint.read_tree("random"))
    return extra


def _require_filled(weights: Mapping[str, Any]) -> None:
    for name, weight in weights.items():
        require_filled(weight, name)


def _require_whole(extra: Any) -> None:
    """`extra` is one pickle, and that of a DTensor holds only the local shard."""
    for tensor in pickled_tensors(extra):
        if isinstance(tensor, DTensor) and not all(
            placed.is_replicate() or size == 1 for placed, size in zip(tensor.placements, tensor.device_mesh.shape)
        ):
            advice = "Put its full_tensor() there, or save it with torch.distributed.checkpoint."
            raise refuse(f"extra holds a DTensor that is {tensor.placements}, so it is one rank's part.", advice)


def _listed(optimizer: Optimizers) -> list[Any]:
    return [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]


def _needs_placement(tensor: Any, param: Sharded, optimizers: Sequence[torch.optim.Optimizer]) -> bool:
    """Whether an entry of an optimiser's state would be placed otherwise, going by its shape alone."""
    if isinstance(tensor, Sharded):
        return (tensor.spec.layout, tensor.shape) != (param.spec.layout, param.shape)
    # An optimiser of shards keeps plain tensors only, which says nothing of one that holds the parameter.
    return (tensor.ndim > 0 or param.ndim == 0) and any(param in optimizer.state for optimizer in optimizers)


def _model_prefix(checkpoint: Checkpoint, names: Sequence[str]) -> str:
    """What the keys of the model start with. A checkpoint from elsewhere may have it bare, or in any nested dict."""
    if checkpoint.is_own:
        return "model."
    wanted = set(names)
    parents = {key_of(path[:-1]) + "." for path in checkpoint.paths.values() if len(path) > 1 and path[-1] in wanted}
    scores = {
        prefix: (sum(prefix + name in checkpoint.below for name in names), prefix.endswith("model."), prefix == "")
        for prefix in ("model.", "", *sorted(parents))
    }
    best = [prefix for prefix in scores if scores[prefix] == max(scores.values())]
    if len(best) > 1 and "model." not in best:
        advice = "Load the one that you want with torch.distributed.checkpoint.load."
        raise refuse(f"The checkpoint holds several such models: {listed([prefix[:-1] for prefix in best])}.", advice)
    return best[0]


def _weight_keys(checkpoint: Checkpoint, module: ModuleState, prefix: str) -> dict[str, str]:
    """The checkpoint's key for each weight. Any one name of a tied weight is enough, and the last wins."""
    tied = tied_names(module.weights)
    keys = {names[0]: prefix + name for names in tied for name in names if prefix + name in checkpoint.stored}
    missing = [prefix + names[0] for names in tied if names[0] not in keys]
    missing += [prefix + name for name in module.extra_state if prefix + name not in checkpoint.below]
    if missing:
        raise refuse(f"The checkpoint lacks {listed(missing)}.", nearest_names(missing[0], checkpoint.stored))
    known = {key for name in (*module.weights, *module.extra_state) for key in checkpoint.below.get(prefix + name, ())}
    if checkpoint.is_own and (odd := [key for key in checkpoint.paths if key.startswith(prefix) and key not in known]):
        advice = "To load a part of it, give this module's state_dict() to torch.distributed.checkpoint.load."
        raise refuse(f"The checkpoint has {listed(odd)}, which the module lacks.", advice)
    for name, key in keys.items():
        weight, shape = module.weights[name], checkpoint.shape(key)
        if list(weight.shape) != shape:
            raise refuse(f"{key} has shape {list(weight.shape)}, but the checkpoint's has {shape}.")
        dtype, parent = checkpoint.stored[key].properties.dtype, key[: key.rfind(".") + 1]
        if dtype.itemsize == 1 and dtype != torch.bool:
            beside = (k for k in checkpoint.stored if k.startswith(parent) and "." not in k[len(parent) :])
            if left := [other for other in beside if other not in known]:
                what = f"The checkpoint is quantised: {key} is stored as {dtype}, and {left[0]} would be left out."
                raise refuse(what, "Load it into the module that saved it, and dequantise that.")
    return keys

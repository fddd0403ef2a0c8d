"""The state of an elementwise optimiser, by parameter name and laid out as the parameter is."""

from __future__ import annotations

import collections
import copy
from collections.abc import Mapping
from typing import Any

import torch

from shardlang.checkpoint.dcp_tensor import Chunked
from shardlang.checkpoint.state_dicts import check_fits, copy_into, listed
from shardlang.errors import refuse
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec


def _names(params: Mapping[str, Sharded], optimizer: torch.optim.Optimizer) -> list[list[str]]:
    """The names of the parameters in each group."""
    if not hasattr(optimizer, "param_groups"):
        advice = "Other state, such as a scheduler's or a step count, goes in extra=."
        raise refuse(f"Expected an optimiser, but got a {type(optimizer).__name__}.", advice)
    owners = {id(shard): name for name, value in params.items() for shard in value.shards}
    if any(id(tensor) not in owners for group in optimizer.param_groups for tensor in group["params"]):
        advice = "Make it from the sharded module's parameters(), not from the original's."
        raise refuse("The optimiser holds a tensor that is no parameter of this sharded module.", advice)
    return [list(dict.fromkeys(owners[id(t)] for t in group["params"])) for group in optimizer.param_groups]


def _like(value: Sharded, shards: list[torch.Tensor]) -> Sharded:
    spec = value.spec
    return Sharded(value.mesh, Spec.of(spec.backend, spec.layout, spec.shapes, shards[0].dtype, spec.device), shards)


def _trial_state(optimizer: torch.optim.Optimizer, group: Mapping[str, Any], like: Sharded) -> dict[str, Any]:
    """What the optimiser keeps for a parameter, found by stepping a copy of it on a small matrix."""
    trial = copy.copy(optimizer)
    probe = torch.zeros(2, 3, dtype=like.dtype, device=like.device, requires_grad=True)
    probe.grad = torch.zeros_like(probe)
    trial.param_groups = [{**group, "params": [probe]}]
    trial.state = collections.defaultdict(dict)
    trial.step()
    return trial.state[probe]


def _is_array(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor | Sharded) and entry.ndim > 0


def _entries(name: str, value: Sharded, states: list[dict[str, Any]]) -> dict[str, Any]:
    entries = {}
    for key, first in states[0].items():
        if isinstance(first, list) or (_is_array(first) and first.shape != value.shards[0].shape):
            advice = "Only an elementwise optimiser, such as AdamW or SGD, can step the shards of a parameter."
            raise refuse(f"The optimiser's {key} is not shaped like the parameter {name}.", advice)
        entries[key] = Chunked.of(_like(value, [state[key] for state in states])) if _is_array(first) else first
    return entries


def state_dict(params: Mapping[str, Sharded], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A parameter that has not been stepped gets zeros, since a checkpoint loads only into entries that exist."""
    state, stepped, groups = {}, {}, []
    for names, group in zip(_names(params, optimizer), optimizer.param_groups):
        trials: dict[torch.dtype, dict[str, Any]] = {}
        for name in names:
            value = params[name]
            states = [optimizer.state.get(shard, {}) for shard in value.shards]
            stepped[name] = any(states)
            if not stepped[name] and value.requires_grad:
                if value.dtype not in trials:
                    trials[value.dtype] = _trial_state(optimizer, group, value)
                states = [
                    {key: _blank(entry, shard) for key, entry in trials[value.dtype].items()} for shard in value.shards
                ]
            if any(states):
                state[name] = _entries(name, value, states)
        settings = {key: setting for key, setting in group.items() if key not in ("params", "param_names")}
        groups.append({**settings, "params": names})
    # A checkpoint stores a tuple as one object, so this loads whatever keys a scheduler has added.
    return {"state": state, "param_groups": tuple(groups), "stepped": tuple(name for name in stepped if stepped[name])}


def _blank(entry: Any, shard: torch.Tensor) -> Any:
    elementwise = _is_array(entry) and entry.shape == (2, 3)
    return torch.zeros_like(shard, dtype=entry.dtype) if elementwise else copy.deepcopy(entry)


def check_fits_optimizer(
    params: Mapping[str, Sharded], optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]
) -> None:
    if not {"state", "param_groups", "stepped"} <= saved.keys():
        raise refuse("This is no state dict from optimizer_state_dict.")
    ours = _names(params, optimizer)
    theirs = [group["params"] for group in saved["param_groups"]]
    if list(map(set, ours)) != list(map(set, theirs)):
        odd = sorted({name for a, b in zip(ours, theirs) for name in set(a) ^ set(b)})
        what = f"they differ in {listed(odd)}" if odd else f"there are {len(ours)}, and it has {len(theirs)}"
        raise refuse(f"The optimiser's parameter groups are not those of the state dict: {what}.")
    if lost := [name for name in saved["stepped"] if name not in saved["state"]]:
        advice = "Use the kind of optimiser that was saved, and load it before you freeze a parameter."
        raise refuse(f"The saved optimiser had state for {listed(lost)}, and this one keeps none.", advice)


def load_state_dict(params: Mapping[str, Sharded], optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    check_fits_optimizer(params, optimizer, saved)
    plain = optimizer.state_dict()
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
    plain["state"] = collections.defaultdict(dict)
    for name in saved["stepped"]:
        for key, entry in saved["state"][name].items():
            for shard, local in zip(params[name].shards, _local_entries(f"{key} of {name}", params[name], entry)):
                plain["state"][numbers[id(shard)]][key] = local
    for group, settings in zip(plain["param_groups"], saved["param_groups"]):
        group.update({key: setting for key, setting in settings.items() if key != "params"})
    optimizer.load_state_dict(plain)


def _local_entries(name: str, value: Sharded, entry: Any) -> list[Any]:
    if not _is_array(entry):
        return [copy.deepcopy(entry) for _ in value.shards]
    check_fits(name, value, entry)
    if isinstance(entry, Chunked) and entry.sharded.spec is value.spec:
        # As in PyTorch, the optimiser takes these tensors over, so that they are not in memory twice.
        return entry.sharded.shards
    target = _like(value, [torch.empty_like(shard, dtype=entry.dtype) for shard in value.shards])
    copy_into(target, entry)
    return target.shards

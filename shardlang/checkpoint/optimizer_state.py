"""An optimiser's state by parameter name, which is the form that can move to another mesh.

It has the keys `state`, `param_groups`, and `stepped`, the names that really have state. An optimiser holds either
the `Sharded` parameters themselves or, if it is elementwise, their shards, whose states are joined here.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang.checkpoint.nested_state import storable, tensors_in
from shardlang.checkpoint.state_dicts import check_fits, copy_into, listed
from shardlang.errors import ShardTypeError, refuse
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec

Params = Mapping[str, Any]
"""A module's parameters by name. A tied one may come under several, of which the first is used."""

# PyTorch has added these to its optimisers over time, so an older checkpoint may lack them.
_LATER_SETTINGS = {"foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay"}


@attrs.frozen(eq=False)
class Group:
    """A parameter group of an optimiser."""

    optimizer: torch.optim.Optimizer
    settings: dict[str, Any]
    params: dict[str, Any]
    by_shards: set[str]
    """The parameters whose shards it holds."""


def groups_of(params: Params, optimizers: Sequence[torch.optim.Optimizer]) -> list[Group]:
    """The parameter groups of the optimisers, one after another."""
    names: dict[int, str] = {}
    for name, value in params.items():
        for tensor in (value, *(value.shards if isinstance(value, Sharded) else ())):
            names.setdefault(id(tensor), name)
    groups = []
    for optimizer in optimizers:
        if not hasattr(optimizer, "param_groups"):
            advice = "Other state, such as a scheduler's or a step count, goes in extra=."
            raise refuse(f"Expected an optimiser, but got a {type(optimizer).__name__}.", advice)
        for group in optimizer.param_groups:
            if any(id(tensor) not in names for tensor in group["params"]):
                advice = "Make it from the sharded module's parameters(), not from the original's."
                raise refuse("The optimiser holds a tensor that is no parameter of this sharded module.", advice)
            held = {names[id(tensor)]: tensor for tensor in group["params"]}
            settings = {key: setting for key, setting in group.items() if key not in ("params", "param_names")}
            by_shards = {name for name, tensor in held.items() if tensor is not params[name]}
            groups.append(Group(optimizer, settings, {name: params[name] for name in held}, by_shards))
    return groups


def state_dict(params: Params, *optimizers: torch.optim.Optimizer) -> dict[str, Any]:
    """The state of the optimisers together. `other` has what each keeps for no parameter, if any does.

    Shards that have not been stepped get zeros, since `dcp.load` fills only entries that exist.
    """
    groups, state, stepped, other = groups_of(params, optimizers), {}, [], []
    for optimizer in optimizers:
        plain = optimizer.state_dict()
        numbers, left = _numbers(optimizer, plain), dict(plain["state"])
        for group in (group for group in groups if group.optimizer is optimizer):
            probes = _StateProbe(group)
            for name, value in group.params.items():
                held = value.shards if name in group.by_shards else [value]
                states = [left.pop(numbers.get(id(tensor)), {}) for tensor in held]
                if any(states):
                    stepped.append(name)
                elif name in group.by_shards and value.requires_grad:
                    states = [probes.zeros(name, shard) for shard in held]
                if any(states):
                    state[name] = _joined(name, value, states) if name in group.by_shards else states[0]
        rest = {key: entry for key, entry in plain.items() if key not in ("state", "param_groups")}
        other.append({**rest, "state": left} if left else rest)
    # A checkpoint stores a tuple as one object, so this loads whatever keys a scheduler has added.
    saved_groups = tuple({**_whole(group.settings), "params": list(group.params)} for group in groups)
    saved = {"state": state, "param_groups": saved_groups, "stepped": tuple(stepped)}
    return {**saved, "other": other} if any(other) else saved


def check(groups: Sequence[Group], saved_groups: Sequence[Any], saved_keys: Mapping[str, Any], params: Params) -> None:
    """Refuses a saved optimiser of another kind, or over other parameters. Frozen ones may have come or gone.

    `saved_keys` has the keys of each stepped parameter's state.
    """
    if len(groups) != len(saved_groups):
        raise _other_groups(f"there are {len(groups)}, and it has {len(saved_groups)}")
    for group, saved in zip(groups, saved_groups):
        odd = sorted(name for name in group.params.keys() ^ set(saved["params"]) if _is_trained(params.get(name)))
        if odd:
            raise _other_groups(f"they differ in {listed(odd)}")
    advice = "Use the kind of optimiser that was saved, with the same options."
    for group, saved in zip(groups, saved_groups):
        probes = _StateProbe(group)
        for name in (name for name in group.params if name in group.by_shards and name in saved_keys):
            # In PyTorch 2.11, Adagrad makes its state when it is built, and a probe's step would find none.
            if not (ours := group.optimizer.state.get(group.params[name].shards[0]) or probes.state(name)):
                raise refuse(f"The saved optimiser had state for {name}, and this one keeps none.", advice)
            if odd := sorted(map(str, ours.keys() ^ set(saved_keys[name]))):
                what = f"This optimiser and the checkpoint's keep different state: only one has {listed(odd)}."
                raise refuse(what, advice)
        defaults = getattr(group.optimizer, "defaults", {})
        has_state = not saved_keys.keys().isdisjoint(group.params)
        if has_state and (odd := sorted(defaults.keys() & group.settings.keys() - saved.keys() - _LATER_SETTINGS)):
            raise refuse(f"The saved optimiser is of another kind: it has no {listed(odd)}.", advice)


def load_state_dict(params: Params, optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """Gives an optimiser the state of a `state_dict` from any layout."""
    if not {"state", "param_groups", "stepped"} <= saved.keys():
        raise refuse("This is no state dict from optimizer_state_dict.")
    groups = groups_of(params, [optimizer])
    check(
        groups, saved["param_groups"], {n: saved["state"][n] for n in saved["stepped"] if n in saved["state"]}, params
    )
    if lost := [name for name in saved["stepped"] if name not in saved["state"]]:
        advice = "Use the kind of optimiser that was saved. Freeze parameters after loading, or use load_checkpoint."
        raise refuse(f"The saved optimiser had state for {listed(lost)}, and this one keeps none.", advice)
    restore(groups, saved)


def restore(groups: Sequence[Group], saved: Mapping[str, Any]) -> None:
    """Loads a state that has passed `check`, through each optimiser's own `load_state_dict`."""
    optimizers, stepped = {id(group.optimizer): group.optimizer for group in groups}.values(), set(saved["stepped"])
    for optimizer, other in zip(optimizers, saved.get("other") or [{}] * len(optimizers)):
        plain = {**optimizer.state_dict(), **other, "state": dict(other.get("state", {}))}
        numbers = _numbers(optimizer, plain)
        pairs = [pair for pair in zip(groups, saved["param_groups"]) if pair[0].optimizer is optimizer]
        for plain_group, (group, settings) in zip(plain["param_groups"], pairs):
            plain_group.update({key: value for key, value in settings.items() if key not in ("params", "param_names")})
            for name in filter(stepped.__contains__, group.params):
                value, state = group.params[name], saved["state"][name]
                pieces = zip(value.shards, _parted(name, value, state)) if name in group.by_shards else [(value, state)]
                plain["state"].update((numbers[id(tensor)], piece) for tensor, piece in pieces if id(tensor) in numbers)
        optimizer.load_state_dict(plain)


def _numbers(optimizer: torch.optim.Optimizer, plain: Mapping[str, Any]) -> dict[int, int]:
    """By `id`, the number of each tensor in the optimiser's own state dict."""
    pairs = zip(optimizer.param_groups, plain["param_groups"])
    return {id(tensor): number for ours, theirs in pairs for tensor, number in zip(ours["params"], theirs["params"])}


def _whole(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.detach().full() if isinstance(value, Sharded) else value for key, value in settings.items()}


def _is_trained(param: Any) -> bool:
    return param is None or param.requires_grad


def _other_groups(what: str) -> ShardTypeError:
    return refuse(f"The optimiser's parameter groups are not those of the state dict: {what}.")


def _is_array(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and entry.ndim > 0


def _is_split(value: Sharded) -> bool:
    return bool(value.spec.layout.mesh.real(value.spec.layout.axes("SA")))


def _like(value: Sharded, shards: list[torch.Tensor]) -> Sharded:
    spec = value.spec
    return Sharded(value.mesh, Spec.of(spec.backend, spec.layout, spec.shapes, shards[0].dtype, spec.device), shards)


def _not_elementwise(key: str, name: str) -> ShardTypeError:
    advice = "Only an elementwise optimiser, such as AdamW or SGD, can step the shards of a parameter."
    return refuse(f"The optimiser's {key} is not shaped like the parameter {name}.", advice)


def _joined(name: str, value: Sharded, states: list[dict[str, Any]]) -> dict[str, Any]:
    """One state for a parameter, from those of its shards."""
    joined = {}
    for key, first in states[0].items():
        if _is_array(first) and first.shape == value.shards[0].shape:
            joined[key] = _like(value, [state[key] for state in states])
        elif _is_split(value) and any(_is_array(tensor) for _, tensor in tensors_in(storable(first))):
            raise _not_elementwise(key, name)
        else:
            joined[key] = first
    return joined


def _parted(name: str, value: Sharded, state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A state for each shard of a parameter."""
    states: list[dict[str, Any]] = [{} for _ in value.shards]
    for key, entry in state.items():
        if isinstance(entry, Sharded) and entry.spec is value.spec:
            # As in PyTorch, the optimiser takes these tensors over, so that they are not in memory twice.
            pieces = entry.shards
        elif _is_array(entry) and (_is_split(value) or entry.shape == value.shape):
            check_fits(f"{key} of {name}", value, entry)
            pieces = [torch.empty_like(shard, dtype=entry.dtype) for shard in value.shards]
            copy_into(_like(value, pieces), entry)
        else:
            pieces = [copy.deepcopy(entry) for _ in value.shards]
        for piece_state, piece in zip(states, pieces):
            piece_state[key] = piece
    return states


class _StateProbe:
    """What an optimiser keeps for a shard, found by stepping a copy of it on a tensor of shape [2, 3, ...]."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.known: dict[tuple[torch.dtype, int], dict[str, Any]] = {}

    def state(self, name: str) -> dict[str, Any]:
        value = self.group.params[name]
        if (kind := (value.dtype, value.ndim)) not in self.known:
            self.known[kind] = self._step(value)
        for key, entry in self.known[kind].items():
            if _is_split(value) and _is_array(entry) and entry.shape != tuple(range(2, value.ndim + 2)):
                raise _not_elementwise(key, name)
        return self.known[kind]

    def zeros(self, name: str, shard: torch.Tensor) -> dict[str, Any]:
        """A state for `shard`, whose sizes take the place of the probe's."""
        sizes = dict(enumerate(shard.shape, 2))
        return {
            key: entry.new_zeros([sizes.get(n, n) for n in entry.shape]) if _is_array(entry) else copy.deepcopy(entry)
            for key, entry in self.state(name).items()
        }

    def _step(self, like: Sharded) -> dict[str, Any]:
        optimizer = self.group.optimizer
        copied = copy.copy(optimizer)
        # That copy has only the state and the groups. A step also reads flags, but must not run the original's hooks.
        vars(copied).update(
            (key, value) for key, value in vars(optimizer).items() if isinstance(value, int | float | str)
        )
        probe = torch.zeros(tuple(range(2, like.ndim + 2)), dtype=like.dtype, device=like.device, requires_grad=True)
        probe.grad = torch.zeros_like(probe)
        copied.param_groups = [{**self.group.settings, "params": [probe]}]
        copied.state = collections.defaultdict(dict)
        copied.step()
        return copied.state[probe]

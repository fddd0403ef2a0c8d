"""Reads an optimiser's state from a checkpoint of ours or of PyTorch's, into an optimiser that has taken no step.

The checkpoint's metadata says which entries there are, so this works for any optimiser.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardlang.checkpoint import optimizer_state
from shardlang.checkpoint.distributed_checkpoint import Checkpoint
from shardlang.checkpoint.nested_state import Path, rebuild
from shardlang.checkpoint.state_dicts import listed, tied_names
from shardlang.errors import refuse
from shardlang.runtime.sharded import Sharded


class StoredOptimizer:
    """The optimiser in a checkpoint. Making one checks that it fits, and changes nothing."""

    def __init__(
        self, checkpoint: Checkpoint, params: optimizer_state.Params, optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        self.checkpoint, self.prefix = checkpoint, _prefix(checkpoint)
        self.groups = optimizer_state.groups_of(params, optimizers)
        self.first_names = {name: names[0] for names in tied_names(params) for name in names}
        if f"{self.prefix}param_groups" in checkpoint.below:
            self.saved_groups = self._named(checkpoint.read_tree(f"{self.prefix}param_groups"))
            paths = checkpoint.below.get(f"{self.prefix}state", {})
        else:
            self.saved_groups, paths = self._flattened_groups(), self._flattened("state")
        held = {name for group in self.groups for name in group.params}
        if checkpoint.has_own("optimizer.stepped"):
            held &= {self.first_names.get(name) for name in checkpoint.read_tree("optimizer.stepped")}
        self.paths: dict[str, dict[str, Path]] = {}
        """For each parameter with state, the keys of that state, each with its path in it."""
        for key, (saved_name, *path) in paths.items():
            if (name := self.first_names.get(str(saved_name))) in held:
                self.paths.setdefault(name, {})[key] = tuple(path)
        keys = {name: {path[0] for path in paths.values()} for name, paths in self.paths.items()}
        optimizer_state.check(self.groups, self.saved_groups, keys, params)

    def load(self) -> None:
        """Replaces the optimisers' state and settings."""
        for group in self.groups:
            # Otherwise the old state and the new would both be in memory.
            group.optimizer.state.clear()
        entries = self.checkpoint.read(
            {
                key: self._empty(key, path, value, name in group.by_shards)
                for group in self.groups
                for name, value in group.params.items()
                for key, path in self.paths.get(name, {}).items()
            }
        )
        state = {
            name: rebuild({path: entries[key] for key, path in paths.items()}) for name, paths in self.paths.items()
        }
        saved = {"state": state, "param_groups": self.saved_groups, "stepped": tuple(state)}
        if self.checkpoint.is_own and "optimizer.other" in self.checkpoint.below:
            saved["other"] = self.checkpoint.read_tree("optimizer.other")
        optimizer_state.restore(self.groups, saved)

    def _empty(self, key: str, path: Path, param: Any, by_shards: bool) -> Any:
        """Room for an entry: placed as it was, or else like its parameter if it has that shape, or else whole."""
        checkpoint, shape = self.checkpoint, self.checkpoint.shape(key)
        holds_sharded = isinstance(param, Sharded) and not by_shards
        if holds_sharded and key in checkpoint.placements:
            return checkpoint.empty(key, checkpoint.placements[key])
        if shape == list(param.shape) and (shape or (holds_sharded and path != ("step",))):
            if isinstance(param, Sharded):
                return checkpoint.empty_sharded(key, param.mesh, param.spec.layout)
            return torch.empty_like(param, dtype=checkpoint.stored[key].properties.dtype)
        return checkpoint.empty(key, "<>" if holds_sharded and shape else "cpu")

    def _named(self, saved_groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The saved groups with the module's names. `optimizer.state_dict()` has numbers, which go by position."""
        for group, saved in zip(self.groups, saved_groups):
            if len(group.params) == len(saved["params"]) and all(isinstance(n, int) for n in saved["params"]):
                self.first_names.update(zip(map(str, saved["params"]), group.params))
        names = self.first_names
        return [{**saved, "params": [names.get(n, n) for n in map(str, saved["params"])]} for saved in saved_groups]

    def _flattened(self, part: str) -> dict[str, Path]:
        """The keys that `flatten_optimizer_state_dict` makes of "state" or "param_groups", with their true paths."""
        start, paths = f"{self.prefix}{part}.", dict[str, Path]()
        for key in self.checkpoint.stored:
            words = key.removeprefix(start).split(".") if key.startswith(start) else []
            if ends := [n for n in range(1, len(words)) if ".".join(words[:n]) in self.first_names]:
                paths[key] = (".".join(words[: ends[-1]]), *words[ends[-1] :])
        return paths

    def _flattened_groups(self) -> list[dict[str, Any]]:
        """In that format each parameter has settings of its own, and groups are not recorded."""
        paths = self._flattened("param_groups")
        entries = self.checkpoint.read({key: self.checkpoint.empty(key) for key in paths})
        by_name = rebuild({path: entries[key] for key, path in paths.items()})
        settings = {self.first_names[name]: dict(sorted(found.items())) for name, found in by_name.items()}
        saved_groups = []
        for group in self.groups:
            names = [name for name in group.params if name in settings]
            if odd := [name for name in names if repr(settings[name]) != repr(settings[names[0]])]:
                raise refuse(f"{names[0]} and {odd[0]} are in one parameter group, but were saved with other settings.")
            saved_groups.append({**(settings[names[0]] if names else {}), "params": names})
        return saved_groups


def _prefix(checkpoint: Checkpoint) -> str:
    """What the keys of the optimiser start with, such as "optimizer." or "app.optim."."""
    pattern = re.compile(r"((?:.*?\.)?)param_groups(?:\.|$)")
    prefixes = sorted({match[1] for key in checkpoint.stored if (match := pattern.match(key))})
    if not prefixes:
        raise refuse(f"{str(checkpoint.path)!r} holds no optimiser.", "Leave it out to load only the weights.")
    if len(prefixes) > 1 and not checkpoint.is_own:
        advice = "Load the one that you want with torch.distributed.checkpoint.load."
        raise refuse(
            f"{str(checkpoint.path)!r} holds several optimisers: {listed([p[:-1] for p in prefixes])}.", advice
        )
    return "optimizer." if checkpoint.is_own else prefixes[0]

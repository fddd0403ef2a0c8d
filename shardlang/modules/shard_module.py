"""`shard_module`: checks what the user asks for, and puts a module's weights on a mesh."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardlang import trees
from shardlang.api.local_tensors import note_originals
from shardlang.api.values import outside_a_trace
from shardlang.checkpoint import state_dicts
from shardlang.errors import refuse
from shardlang.modules.forward import Forward
from shardlang.modules.patterns import match_inputs, match_types
from shardlang.modules.sharded_module import ShardedModule
from shardlang.modules.weights import named_tensors, place_weights
from shardlang.runtime.mesh import Mesh, required_mesh


def shard_module(
    module: nn.Module | ShardedModule,
    types: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    fsdp: str | Sequence[str] | None = None,
    mesh: Mesh | None = None,
    **options: Any,
) -> ShardedModule:
    """Puts a copy of a module's weights on a mesh, and runs its `forward` as a `shard_fn`.

    Args:
        module: Equal in every process, or on the meta device. A `ShardedModule` brings its present weights.
        types: Maps globs of parameter and buffer names to types, and globs of submodule names to
            "<in> -> <out>" for their first tensor in and out. The last match wins, and the rest stays whole.
        inputs: Maps the names of `forward`'s arguments to types.
        fsdp: The axis or axes over which parameters are also stored split, to be gathered where they are used.
        options: Those of `shard_fn`, such as `reduce_dtype` and `rng`.
    """
    outside_a_trace("shard_module")
    source = module if isinstance(module, ShardedModule) else None
    module = _with_own_settings(module.module) if isinstance(module, ShardedModule) else module
    if not isinstance(module, nn.Module):
        raise refuse(f"sl.shard_module takes an nn.Module, but got a {type(module).__name__}.", "Use sl.shard_fn.")
    if any(kind.__name__ == "FSDPModule" for part in module.modules() for kind in type(part).__mro__):
        advice = "Shard a module that has not been through fully_shard, and give it this one's state_dict()."
        raise refuse("sl.shard_module cannot take a module that FSDP2 runs.", advice)
    if odd := {"in_types", "out_types"} & options.keys():
        raise refuse(f"sl.shard_module has no {min(odd)}.", 'Use inputs=, or {"": "<in> -> <out>"} in types.')
    tensors = named_tensors(module) if source is None else state_dicts.on_meta(source._forward.weights)
    placed, boundaries = match_types(module, tensors, {} if types is None else types)
    typed = match_inputs(module, {} if inputs is None else inputs)
    entries = [entry for wanted in trees.leaves(typed) if wanted for entry in wanted.entries]
    batch_axes = {axis.casefold(): p.kind for axis, p in entries if p.kind in "SV"}
    mesh = required_mesh(mesh)
    with torch.inference_mode(False):
        weights = place_weights(module, tensors, placed, _axes(fsdp), batch_axes, mesh)
    note_originals(module.parameters())
    if source is not None:
        state_dicts.load(
            weights, {w.names[0]: w.value for w in source._forward.weights if not w.is_blank}, strict=False
        )
    return ShardedModule(Forward(module, weights, boundaries), typed, mesh, options)


def _with_own_settings(module: nn.Module) -> nn.Module:
    """A copy that shares the module's tensors, so that `eval()` on a generator leaves its trainer training."""
    attributes = [value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value)]
    return copy.deepcopy(module, {id(t): t for t in (*attributes, *module.parameters(), *module.buffers())})


def _axes(fsdp: str | Sequence[str] | None) -> list[str]:
    names = re.findall(r"[^\s,]+", fsdp) if isinstance(fsdp, str) else () if fsdp is None else fsdp
    if not isinstance(names, tuple | list) or not all(isinstance(n, str) and n.strip().isidentifier() for n in names):
        raise refuse(f"fsdp names mesh axes, but is {fsdp!r}.", 'It reads like fsdp="dp" or fsdp=("dp", "cp").')
    return list(dict.fromkeys(name.strip().casefold() for name in names))

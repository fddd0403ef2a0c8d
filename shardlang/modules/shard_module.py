"""`shard_module`: puts a copy of a module's weights on a mesh, and leaves the module as it is."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from shardlang.api.local_tensors import note_originals
from shardlang.errors import refuse
from shardlang.language.types import Type
from shardlang.modules.forward import Forward
from shardlang.modules.parallel import is_parallel
from shardlang.modules.patterns import match_types
from shardlang.modules.settings import Settings
from shardlang.modules.sharded_module import ShardedModule
from shardlang.modules.torchtitan import leave_gradients_to_autograd
from shardlang.modules.weights import (
    attributes,
    computed_buffers,
    named_tensors,
    one_type,
    place,
    saved_names,
    stored_layout,
    tied,
    uses_of,
)
from shardlang.runtime.blank import is_blank
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.weight import Weight


def shard_module(
    module: nn.Module | ShardedModule,
    types: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    fsdp: str | Sequence[str] | None = None,
    mesh: Mesh | None = None,
    **options: Any,
) -> ShardedModule:
    """Puts a copy of a module's weights on a mesh, and runs its `forward` as a `shard_fn`.

    The arguments are those of `parallelize`, except `pipeline`, `param_dtype` and `remat`. `parallelize` shards the
    module itself, and so suits most programs better. A `ShardedModule` given as `module` brings its present weights.
    """
    source = module if isinstance(module, ShardedModule) else None
    module = _with_own_settings(module.module) if isinstance(module, ShardedModule) else module
    settings = Settings.of("shard_module", module, types, inputs, fsdp, mesh, options)
    if is_parallel(module):
        advice = "To give it other types or another mesh, call sl.parallelize on it again."
        raise refuse("sl.shard_module cannot take a module that sl.parallelize has sharded.", advice)
    found = list(attributes(module))
    sources = computed_buffers(module)
    if source is not None:
        sources = {name: weight.value for weight in source._forward.weights for name in weight.names}
        found = [attrs.evolve(a, tensor=sources.get(a.name, a.tensor)) for a in found]
    placed, boundaries = match_types(module, [a.name for a in found], settings.types)
    saved = saved_names(module)
    originals = named_tensors(module)
    if odd := saved.keys() - set(map(id, originals.values())):
        advice = "Keep state in parameters and buffers, or use sl.parallelize."
        raise refuse(f"The module's state dict has {saved[min(odd)][0]!r}, which is no parameter or buffer.", advice)
    weights = []
    for group in tied(found):
        first, names = group[0], [a.name for a in group]
        wanted = one_type(names, placed) or Type()
        layout = stored_layout(first, wanted, settings.fsdp, settings.mesh, evenly=False)
        value = place(sources.get(first.name, first.tensor), layout, settings.mesh)
        uses = uses_of(layout, wanted, *(((), {}) if first.is_buffer else (settings.fsdp, settings.batch_axes)))
        saved_as = dict.fromkeys(key for name in names for key in saved.get(id(originals[name]), ()))
        every_name = tuple(dict.fromkeys([*names, *saved_as]))
        weights.append(Weight(every_name, value, uses, first.is_buffer, tuple(saved_as), is_blank(value)))
    note_originals(module.parameters())
    leave_gradients_to_autograd(module)
    return ShardedModule(Forward(module, weights, boundaries), settings)


def _with_own_settings(module: nn.Module) -> nn.Module:
    """A copy that shares the module's tensors, so that `eval()` on a generator leaves its trainer training."""
    attributes = [value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value)]
    return copy.deepcopy(module, {id(t): t for t in (*attributes, *module.parameters(), *module.buffers())})

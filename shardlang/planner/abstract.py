"""Plans a module on an abstract mesh without changing it, by working on a copy whose weights hold no data."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardlang import compat, trees
from shardlang.api.plan import Plan
from shardlang.errors import refuse
from shardlang.modules.parallelize import parallelize, plan
from shardlang.modules.weights import attributes
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded

Batch = Mapping[str, Any] | tuple[Any, ...]
"""The arguments of one call of a module, by name or by position."""


def arguments_of(batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A batch as `args` and `kwargs`. A `Sharded` belongs to another mesh, so only its shape is kept."""
    if isinstance(batch, Mapping) and all(isinstance(name, str) for name in batch):
        arguments: Any = (), dict(batch)
    elif isinstance(batch, tuple | list):
        arguments = tuple(batch), {}
    else:
        what = f"batch must be a dict of forward's arguments by name, or a tuple, but is a {type(batch).__name__}."
        raise refuse(what, 'It reads like {"input_ids": ids, "labels": ids}, or (x,).')
    return trees.map_leaves(lambda leaf: _without_data(leaf) if isinstance(leaf, Sharded) else leaf, arguments)


def _without_data(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)


def meta_copy(module: nn.Module) -> nn.Module:
    """A copy of a module with its parameters and buffers on the meta device. Tied weights stay tied."""
    if not isinstance(module, nn.Module):
        raise refuse(f"Only an nn.Module can be planned, but got a {type(module).__name__}.")
    # Tensors in plain attributes are shared, since they may be large, and no leaves.
    copies = {id(x): x for part in module.modules() for x in vars(part).values() if torch.is_tensor(x)}
    with torch.inference_mode(False):
        for attribute in attributes(module):
            blank = _without_data(attribute.tensor)
            copies[id(attribute.tensor)] = blank if attribute.is_buffer else nn.Parameter(blank, blank.requires_grad)
        copied = copy.deepcopy(module, copies)
    for part in copied.modules():
        # `parallelize` would compute the meta buffers that no checkpoint holds, and a plan needs no values.
        vars(part)[compat.UNSAVED_BUFFERS].clear()
    return copied


def abstract_plan(module: nn.Module, batch: Batch, shape: Mapping[str, int], **options: Any) -> Plan:
    """The plan that `module` would have after `parallelize(module, **options)` on a mesh of this shape."""
    args, kwargs = arguments_of(batch)
    return plan(parallelize(meta_copy(module), mesh=Mesh.abstract(shape), **options), *args, **kwargs)

"""`clip_grad_norm_`, over any mix of plain tensors, `Sharded` values and DTensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

import attrs
import torch
from torch.distributed.tensor import DTensor

from shardlang import compat
from shardlang.api.local_tensors import parameters_in
from shardlang.api.parameters import shards_of
from shardlang.api.values import as_sharded
from shardlang.errors import public, refuse
from shardlang.language.chunks import Split
from shardlang.language.layout import Layout
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.pending_gradients import reduce_pending
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec


@public
@torch.no_grad()
def clip_grad_norm_(tree: Any, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """Scales the gradients in a pytree or module to a norm of at most `max_norm`, and returns the norm before.

    Each element counts once, whatever the types. Every rank must call it: it makes one all-gather of a scalar,
    after it has summed any gradients that `no_sync` has left pending.
    """
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise refuse(f"norm_type must be positive, but is {norm_type}.")
    leaves = parameters_in(tree, "clip_grad_norm_")
    reduce_pending(x for x in leaves if isinstance(x, Sharded))
    plain = [t.grad for t in leaves if not isinstance(t, Sharded | DTensor)]
    spread = [_gradient(x) for x in leaves if isinstance(x, Sharded) or (isinstance(x, DTensor) and x.grad is not None)]
    norms = [_norm(plain, norm_type)]
    for mesh in dict.fromkeys(gradient.mesh for gradient in spread):
        norms.append(_norm_on(mesh, [gradient for gradient in spread if gradient.mesh == mesh], norm_type))
    total = _norm(norms, norm_type)
    if total is None:
        return torch.tensor(0.0)
    holders = [_holder(shard) for leaf in leaves for shard in shards_of(leaf) if shard.grad is not None]
    torch.nn.utils.clip_grads_with_norm_(holders, max_norm, total)
    return total


@attrs.frozen
class _Gradient:
    """The local tensors of a gradient that is only `S`, `V` and `I`. A rank may have None."""

    mesh: Mesh
    spec: Spec
    shards: Sequence[torch.Tensor | None]


def _gradient(x: Any) -> _Gradient:
    if isinstance(x, Sharded):
        return _Gradient(x.mesh, x.spec, [shard.grad for shard in x.shards])
    # DTensor's ops may leave a gradient as a pending sum.
    given = as_sharded(x.grad)
    summed = given.in_layout(given.spec.layout.with_kind(given.spec.layout.axes("P"), "I"))
    return _Gradient(summed.mesh, summed.spec, summed.shards)


def _holder(tensor: Any) -> torch.Tensor:
    """A plain tensor whose `.grad` is this one's local gradient, since plain tensors and DTensors do not mix."""
    if not isinstance(tensor, DTensor):
        return tensor
    local = compat.local_of(cast(DTensor, tensor.grad))
    holder = local.detach()
    holder.grad = local
    return holder


def _norm(tensors: Sequence[torch.Tensor | None], norm_type: float) -> torch.Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None and tensor.numel()]
    return torch.nn.utils.get_total_norm(present, norm_type) if present else None


def _norm_on(mesh: Mesh, values: Sequence[_Gradient], norm_type: float) -> torch.Tensor:
    backend, grid = mesh.backend, mesh.backend.shape
    dtype = functools.reduce(torch.promote_types, {x.spec.dtype.to_real() for x in values}, torch.float32)
    replicated = [x.spec.layout.axes("I") for x in values]
    norms = []
    for index, coords in enumerate(backend.coords):
        own = [x.shards[index] for x, axes in zip(values, replicated) if not any(coords[a] for a in axes)]
        norm = _norm(own, norm_type)
        norms.append(torch.zeros(1, dtype=dtype, device=mesh.device) if norm is None else norm.to(dtype).reshape(1))
    layout = Layout(grid, ("S",) * len(grid.axes), (tuple(map(Split, grid.axes, grid.sizes)),))
    spec = Spec.of(backend, layout, [(grid.ranks,)] * len(norms), dtype, mesh.device)
    return torch.linalg.vector_norm(Sharded(mesh, spec, norms).full(), norm_type)

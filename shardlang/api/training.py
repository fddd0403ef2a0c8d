"""Gradients, optimisers and clipping over pytrees of sharded values."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import attrs
import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardlang import compat, trees
from shardlang.api.entering import is_tensor
from shardlang.api.refusals import public
from shardlang.api.values import as_sharded
from shardlang.errors import refuse
from shardlang.language.chunks import Split
from shardlang.language.layout import Layout
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec
from shardlang.tracing.builder import active

_owners: weakref.WeakValueDictionary[int, Sharded] = weakref.WeakValueDictionary()
"""By `id`, the value of which each tensor from `local_tensors` is a shard."""


def owner(leaf: Any) -> Any:
    """The value that a tensor from `local_tensors` stands for, since it is no whole tensor. Anything else as it is."""
    value = _owners.get(id(leaf))
    return value if value is not None and any(shard is leaf for shard in value.shards) else leaf


@functools.cache
def _watch_optimizers() -> None:
    """From now on, an optimiser that is known not to be elementwise refuses to step shards."""

    def check(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        kinds = {kind.__name__ for kind in type(optimizer).__mro__}
        if not kinds & {"Adafactor", "LBFGS", "Muon"}:
            return
        for x in (owner(tensor) for group in optimizer.param_groups for tensor in group["params"]):
            # L-BFGS takes products over all its tensors, so it would also count simulated replicas.
            if isinstance(x, Sharded) and (is_split(x) or ("LBFGS" in kinds and len(x.shards) > 1)):
                what = f"{type(optimizer).__name__} is not elementwise, so it cannot step the shards of {x.spec}."
                raise refuse(what, "Use one that is, such as AdamW or SGD, or write the update as a shard_fn.")

    register_optimizer_step_pre_hook(check)


def is_split(x: Sharded) -> bool:
    return bool(x.spec.layout.mesh.real(x.spec.layout.axes("S")))


def _shards(x: Sharded | torch.Tensor) -> list[torch.Tensor]:
    return x.shards if isinstance(x, Sharded) else [x]


def value_and_grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Any:
    """A function that returns `(value, grads)`, with `grads` shaped like the argument at `argnums`.

    `fn` returns a scalar, or with `has_aux` a pair of a scalar and anything else. Along a `V` axis the gradient is
    that of the sum of the pieces. A leaf that cannot have a gradient gets None, and no `.grad` is touched.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @public
    @functools.wraps(fn, updated=())
    def with_gradients(*args: Any, **kwargs: Any) -> Any:
        if active.trace is not None:
            raise refuse("value_and_grad cannot be called inside a shard_fn.", "Wrap the shard_fn instead.")
        if any(not -len(args) <= position < len(args) for position in positions):
            raise refuse(f"argnums is {argnums}, but the call has {len(args)} positional arguments.")
        leaves: dict[int, Any] = {}

        def track(leaf: Any) -> Any:
            if not is_tensor(leaf) or not (leaf.dtype.is_floating_point or leaf.dtype.is_complex):
                return leaf
            return leaves.setdefault(id(leaf), leaf.detach().requires_grad_())

        tracked = list(args)
        for position in positions:
            tracked[position] = trees.map_leaves(track, args[position])
        with torch.enable_grad():
            returned = fn(*tracked, **kwargs)
        found = _gradients(returned[0] if has_aux else returned, leaves)
        grads = [trees.map_leaves(lambda leaf: found.get(id(leaf)), args[position]) for position in positions]
        value = trees.map_leaves(lambda leaf: leaf.detach() if is_tensor(leaf) else leaf, returned)
        return value, grads[0] if isinstance(argnums, int) else tuple(grads)

    return with_gradients


def _gradients(value: Any, leaves: dict[int, Any]) -> dict[int, Any]:
    if not is_tensor(value):
        advice = "Return one scalar, or pass has_aux=True and return (scalar, anything)."
        raise refuse(f"value_and_grad needs a scalar, but the function returns a {type(value).__name__}.", advice)
    inputs = [shard for leaf in leaves.values() for shard in _shards(leaf)]
    seeds = value.seeds(None) if isinstance(value, Sharded) else None
    if value.requires_grad and inputs:
        flat = iter(torch.autograd.grad(_shards(value), inputs, seeds, materialize_grads=True))
    else:
        flat = map(torch.zeros_like, inputs)
    return {
        key: leaf.cotangent([next(flat) for _ in leaf.shards]) if isinstance(leaf, Sharded) else next(flat)
        for key, leaf in leaves.items()
    }


def _parameters(tree: Any, caller: str) -> list[Any]:
    """Each tensor of a tree once."""
    found = {id(_shards(leaf)[0]): leaf for leaf in trees.leaves(tree) if is_tensor(leaf)}
    for leaf in found.values():
        if isinstance(leaf, Sharded) and (axes := leaf.spec.layout.axes("RP")):
            layout = leaf.spec.layout
            raise refuse(
                f"sl.{caller} cannot take a value that is {layout.type_on(axes)}.",
                "Each rank holds only one term of it or of its gradient, so it would be stepped wrongly.\n"
                f"Store it as {layout.with_kind(axes, 'I').type_on(axes)}, and say R in the signature that uses it.",
            )
    return list(found.values())


@public
def local_tensors(tree: Any) -> list[torch.Tensor]:
    """This process's tensors of every value in a pytree, for an elementwise optimiser of `torch.optim`.

    Plain tensors and DTensors, which an optimiser takes as they are, stay as they are.
    """
    _watch_optimizers()
    tensors: list[torch.Tensor] = []
    for leaf in _parameters(tree, "local_tensors"):
        if not isinstance(leaf, Sharded):
            tensors.append(leaf)
            continue
        # Simulated replicas from sl.from_local may share memory, which each of them would step again.
        seen = set()
        for shard in leaf.shards:
            if shard.data_ptr() in seen and shard.is_leaf:
                shard.data = shard.detach().clone()
            seen.add(shard.data_ptr())
            _owners[id(shard)] = leaf
            tensors.append(shard)
    return tensors


@public
@torch.no_grad()
def clip_grad_norm_(tree: Any, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """Scales the gradients in a pytree so that their norm is at most `max_norm`, and returns the norm before.

    Each element counts once, whatever the types. Every rank must call it: it makes one all-gather of a scalar.
    """
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise refuse(f"norm_type must be positive, but is {norm_type}.")
    leaves = _parameters(map(owner, trees.leaves(tree)), "clip_grad_norm_")
    plain = [t.grad for t in leaves if not isinstance(t, Sharded | DTensor)]
    spread = [_gradient(x) for x in leaves if isinstance(x, Sharded) or (isinstance(x, DTensor) and x.grad is not None)]
    norms = [_norm(plain, norm_type)]
    for mesh in dict.fromkeys(gradient.mesh for gradient in spread):
        norms.append(_norm_on(mesh, [gradient for gradient in spread if gradient.mesh == mesh], norm_type))
    total = _norm(norms, norm_type)
    if total is None:
        return torch.tensor(0.0)
    holders = [_holder(shard) for leaf in leaves for shard in _shards(leaf) if shard.grad is not None]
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

"""The ops on lists of tensors that optimisers, gradient clipping and `GradScaler` use."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.api.collectives import all_reduce
from shardlang.eager.local import is_scalar, wrap_pieces
from shardlang.eager.views import note_write
from shardlang.errors import refuse
from shardlang.language.chunks import Split
from shardlang.language.layout import Layout
from shardlang.runtime.sharded import Sharded, wrap
from shardlang.runtime.spec import Spec

Function = Callable[..., Any]
_SEQUENCES = (list, tuple)
_spec, _view_of, _own_strides = map(operator.attrgetter, ("spec", "view_of", "own_strides"))
_ndim, _requires_grad = map(operator.attrgetter, ("ndim", "requires_grad"))

_ONE_TENSOR: dict[str, Function] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": lambda x, src, non_blocking=False: src,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": lambda x, ord=2, dtype=None: x.to(dtype or x.dtype).abs().pow(ord).sum(),
    "zero": torch.zeros_like,
}
"""What a `_foreach_` op does to one tensor, where `torch` has no such function of the same name."""


def _is_list(arg: Any) -> bool:
    return type(arg) in _SEQUENCES and len(arg) > 0


def _lead(args: Sequence[Any]) -> Sequence[Any]:
    """The list that the op writes, or is shaped like. Only `_foreach_pow` may start with a number."""
    return args[0] if _is_list(args[0]) else args[1]


def _is_local(args: Sequence[Any], kwargs: Mapping[str, Any], writes: bool) -> bool:
    """Whether the op can run on the shards as they are."""
    lead = _lead(args)
    if set(map(type, lead)) != {Sharded}:
        return False
    specs = list(map(_spec, lead))
    kinds = set(specs)
    if len({spec.backend for spec in kinds}) > 1 or any(spec.is_pending for spec in kinds):
        return False
    if any(map(_view_of if writes else _own_strides, lead)):
        return False
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, torch.Tensor):
            # A list of scalars may come as one plain tensor.
            if not is_scalar(arg, specs[0]) and (type(arg) is Sharded or arg.requires_grad):
                return False
        elif arg is not lead and _is_list(arg) and isinstance(arg[0], torch.Tensor) and not _meets(arg, specs):
            return False
    return True


def _meets(tensors: Sequence[Any], specs: list[Spec]) -> bool:
    """Whether each tensor lies like the value beside it, or is a scalar. The usual cases are tested in bulk."""
    kinds = set(map(type, tensors))
    if kinds == {Sharded} and list(map(_spec, tensors)) == specs:
        return True
    if kinds == {torch.Tensor} and not any(map(_ndim, tensors)) and not any(map(_requires_grad, tensors)):
        return True
    return all((type(x) is Sharded and x.spec.lies_like(spec)) or is_scalar(x, spec) for x, spec in zip(tensors, specs))


def _on_rank(arg: Any, rank: int) -> Any:
    if type(arg) in _SEQUENCES:
        return [x.shards[rank] if type(x) is Sharded else x for x in arg]
    return arg.shards[rank] if type(arg) is Sharded else arg


def _on_each_rank(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Any]) -> Any:
    ranks = len(_lead(args)[0].spec.shapes)
    for x in written if ranks > 1 else ():
        x.unshare()
    calls = [([_on_rank(a, r) for a in args], {n: _on_rank(a, r) for n, a in kwargs.items()}) for r in range(ranks)]
    results = [function(*local, **options) for local, options in calls]
    if torch.is_grad_enabled() or compat.in_function_forward() or any(map(_view_of, written)):
        for x in written:
            note_write(x)
    else:
        compat.count_write(written)
        for x in written:
            x.write_count[0] += 1
    return results


def foreach(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An elementwise `_foreach_` op: one kernel on each rank where layouts agree, and else tensor by tensor."""
    writes, lead = function.__name__.endswith("_"), _lead(args)
    if not _is_local(args, kwargs, writes):
        return tensor_by_tensor(function, args, kwargs)
    results = _on_each_rank(function, args, kwargs, lead if writes else ())
    if writes:
        return lead
    return tuple(wrap(x.mesh, x.spec.with_dtype_of(shards[0]), shards) for x, shards in zip(lead, zip(*results)))


def tensor_by_tensor(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name, lead = function.__name__.removeprefix("_foreach_"), _lead(args)
    op = _ONE_TENSOR.get(name.rstrip("_")) or getattr(torch, name.rstrip("_"))
    if name.startswith("addc") and len(args) > 3 and isinstance(args[3], torch.Tensor):
        args = [*args[:3], args[3].tolist()]
    results = []
    for index, x in enumerate(lead):
        result = op(*(arg[index] if _is_list(arg) else arg for arg in args), **kwargs)
        results.append(x.copy_(result) if name.endswith("_") else result)
    return lead if name.endswith("_") else tuple(results)


def fused_optimizer(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """`_fused_adamw_` and its kin. Parameters that are plain, or on another mesh, get a call of their own."""
    groups: dict[Any, list[int]] = {}
    for index, x in enumerate(args[0]):
        groups.setdefault(x.spec.backend if type(x) is Sharded else None, []).append(index)
    for indices in groups.values():
        own = args if len(groups) == 1 else [[arg[i] for i in indices] if _is_list(arg) else arg for arg in args]
        lists = [arg for arg in own if _is_list(arg) and Sharded in map(type, arg)]
        if not lists:
            function(*own, **kwargs)
        elif _is_local(own, kwargs, writes=False):
            _on_each_rank(function, own, kwargs, [x for arg in lists for x in arg])
        else:
            advice = "Store parameters as S or I, or pass fused=False."
            raise refuse("A fused optimiser needs each gradient and state laid out as its parameter is.", advice)


def norms(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`_foreach_norm`, with one all-gather of the shards' norms for the whole list."""
    tensors, order = args[0], args[1] if len(args) > 1 else kwargs.get("ord", 2)
    lead = tensors[0]
    alike = all(
        type(x) is Sharded
        and (x.spec.backend, x.dtype, x.spec.device) == (lead.spec.backend, lead.dtype, lead.spec.device)
        and not x.spec.layout.axes("RPV")
        and 0 not in x.spec.shapes[0]
        and not (x.requires_grad and torch.is_grad_enabled())
        for x in tensors
    )
    if not alike or not order > 0:
        return tensor_by_tensor(function, args, kwargs)
    backend, grid = lead.spec.backend, lead.spec.layout.mesh
    split = {spec: spec.layout.axes("SA") for spec in {x.spec for x in tensors}}
    axes = grid.real([axis for own in split.values() for axis in own])
    dtype = (args[2] if len(args) > 2 else kwargs.get("dtype")) or lead.dtype
    wide = torch.promote_types(dtype, torch.float32)
    nothing, rows = torch.zeros(1, dtype=lead.dtype, device=lead.device), []
    for rank, coords in enumerate(backend.coords):
        # Of the replicas of a shard, only the first counts.
        counts = {spec: not any(coords[axis] for axis in axes if axis not in own) for spec, own in split.items()}
        shards = [x.shards[rank] if counts[x.spec] and x.shards[rank].numel() else nothing for x in tensors]
        rows.append(torch.stack(function(shards, order, wide))[None])
    layout = Layout.whole(grid, 2)
    for axis in axes:
        layout = layout.with_split(0, Split(axis, grid.size(axis)))
    spec = Spec.of(backend, layout, [(grid.size(*axes), len(tensors))] * len(rows), rows[0].dtype, rows[0].device)
    whole = wrap(lead.mesh, spec, rows).in_layout(Layout.whole(grid, 2))
    totals = [torch.linalg.vector_norm(shard, order, dim=0).to(dtype.to_real()).unbind() for shard in whole.shards]
    scalar = wrap_pieces(lead, Layout.whole(grid, 0), [total[0] for total in totals]).spec
    return tuple(wrap(lead.mesh, scalar, shards) for shards in zip(*totals))


def check_and_unscale(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """`GradScaler`'s check for overflow. If any rank finds one, every rank skips the step."""
    gradients, found, inverse_scale = args
    if plain := [x for x in gradients if type(x) is not Sharded]:
        function(plain, found, inverse_scale)
    for mesh in dict.fromkeys(x.mesh for x in gradients if type(x) is Sharded):
        values = [x for x in gradients if type(x) is Sharded and x.mesh == mesh]
        grid = mesh.backend.shape
        pieces = Layout.whole(grid, found.ndim).with_kind(grid.axes, "V")
        flags = wrap_pieces(values[0], pieces, [found.clone() for _ in mesh.backend.ranks])
        _on_each_rank(function, (values, flags, inverse_scale), kwargs, values)
        found.copy_(all_reduce(flags, grid.axes, op="max").shards[0])

"""Ops that go straight to the local tensors: elementwise ones on equal layouts, and any on whole values.

Nothing is traced, so a Python number that changes in every step, such as a learning rate, costs nothing. Each function
here answers `NotImplemented` for a call that it cannot run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardlang import compat, trees
from shardlang.communication.chunking import chunk_of
from shardlang.eager.views import View, note_write
from shardlang.errors import refuse
from shardlang.language.layout import Layout
from shardlang.runtime.relayout import relayout
from shardlang.runtime.sharded import Sharded, wrap
from shardlang.runtime.spec import Spec

Function = Callable[..., Any]
_Tensor = torch.Tensor


def is_scalar(x: torch.Tensor, spec: Spec) -> bool:
    """Whether every rank can use `x` as it is beside values of `spec`: one whole number whose gradient needs no sum."""
    if type(x) is Sharded:
        if not x.spec.is_whole or x.spec.backend is not spec.backend:
            return False
    elif isinstance(x, DTensor):
        return False
    return not x.ndim and not (x.requires_grad and torch.is_grad_enabled())


def _fits(lead: Sharded, operands: Any) -> bool:
    spec = lead.spec
    for x in operands:
        if type(x) is Sharded:
            if x.spec is not spec and not x.spec.lies_like(spec) and not is_scalar(x, spec):
                return False
        elif isinstance(x, _Tensor) and not is_scalar(x, spec):
            return False
    return not spec.is_pending


def _on_each_rank(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], ranks: int) -> list[Any]:
    """The function's result on each local rank. No argument is nested."""
    results = []
    for rank in range(ranks):
        local = [x.shards[rank] if type(x) is Sharded else x for x in args]
        options = kwargs and {name: x.shards[rank] if type(x) is Sharded else x for name, x in kwargs.items()}
        results.append(function(*local, **options))
    return results


def elementwise(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An elementwise op that writes nothing."""
    lead: Any = None
    for x in args:
        if type(x) is Sharded:
            if x.own_strides is not None:
                return NotImplemented
            if lead is None or not lead.spec.layout.splits:
                lead = x if lead is None or lead.spec.is_whole else lead
    if lead is None or not _fits(lead, args):
        return NotImplemented
    if kwargs and ("out" in kwargs or kwargs.get("inplace") or not _fits(lead, kwargs.values())):
        return NotImplemented
    if kwargs and kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
        return NotImplemented
    shards = lead.shards
    results = _on_each_rank(function, args, kwargs, len(shards))
    first = results[0]
    if not isinstance(first, _Tensor):
        return first
    if first is shards[0] and all(result is shard for result, shard in zip(results, shards)):
        return lead
    return wrap(lead.mesh, lead.spec.with_dtype_of(first), results)


def convert(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`x.to(y)` and `x.type_as(y)`, which read only the dtype and the device of `y`."""

    def blank(y: Any) -> Any:
        return torch.empty((), dtype=y.dtype, device=y.device) if type(y) is Sharded else y

    args, kwargs = (args[0], *map(blank, args[1:])), {name: blank(y) for name, y in kwargs.items()}
    return elementwise(function, args, kwargs) if type(args[0]) is Sharded else function(*args, **kwargs)


def contiguous(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A value that is contiguous on one device is returned itself, whatever strides each rank's shard has."""
    default = len(args) == 1 and kwargs.get("memory_format", torch.contiguous_format) is torch.contiguous_format
    return args[0] if default and args[0].own_strides is None else NotImplemented


def elementwise_in_place(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An elementwise op that writes into its first argument."""
    target = args[0] if args else None
    if type(target) is not Sharded or (target.view_of is not None and torch.is_grad_enabled()):
        return NotImplemented
    if not _fits(target, args):
        if not all(_can_lie_like(x, target) for x in args if isinstance(x, _Tensor)) or target.spec.is_pending:
            return NotImplemented
        args = [_laid_like(x, target) if isinstance(x, _Tensor) and x.ndim == target.ndim else x for x in args]
    if kwargs and not _fits(target, kwargs.values()):
        return NotImplemented
    if (ranks := len(target.spec.shapes)) > 1:
        target.unshare()
        # Writing one rank's shard makes views of the target stale, so they are read first.
        args = [target.shards, *(x.shards if type(x) is Sharded else [x] * ranks for x in args[1:])]
        for rank, local in enumerate(zip(*args)):
            function(*local, **{name: x.shards[rank] if type(x) is Sharded else x for name, x in kwargs.items()})
    else:
        _on_each_rank(function, args, kwargs, 1)
    note_write(target)
    return target


def _can_lie_like(x: torch.Tensor, target: Sharded) -> bool:
    """Whether an operand needs at most a reshard, through which no gradient flows, to meet the target's shards."""
    spec = target.spec
    if x is target or is_scalar(x, spec):
        return True
    if isinstance(x, DTensor) or (x.requires_grad and torch.is_grad_enabled()) or "V" in spec.layout.kinds:
        return False
    if type(x) is not Sharded:
        return x.shape == spec.shapes[0] and x.layout is torch.strided
    return x.spec.backend is spec.backend and x.spec.shapes == spec.shapes and "V" not in x.spec.layout.kinds


def _laid_like(x: torch.Tensor, target: Sharded) -> Sharded:
    spec = target.spec
    if x is target:
        return target
    if type(x) is Sharded:
        shards = relayout(x.spec, [shard.detach() for shard in x.shards], spec.layout, x.mesh.checks)
    else:
        shards = [chunk_of(x.detach(), spec.layout, coords) for coords in spec.backend.coords]
    return wrap(target.mesh, spec.with_dtype_of(shards[0]), shards)


def on_whole_values(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A deterministic op that writes nothing, where every rank holds every operand."""
    tensors = [x for x in trees.leaves((args, kwargs)) if isinstance(x, _Tensor)]
    values = [x for x in tensors if type(x) is Sharded]
    if not values or kwargs.get("out") is not None:
        return NotImplemented
    backend = values[0].spec.backend
    if not all(x.spec.is_whole and x.spec.backend is backend and x.own_strides is None for x in values):
        return NotImplemented
    # Strides decide whether `reshape` gives a view, and a shard's need not be those of one device.
    if not all(shard.is_contiguous() for x in values for shard in x.shards):
        return NotImplemented
    # Simulated ranks would each add their gradient to a plain tensor's.
    flows = backend.lock_step and torch.is_grad_enabled()
    if any(isinstance(x, DTensor) or (flows and x.requires_grad) for x in tensors if type(x) is not Sharded):
        return NotImplemented
    results = run_per_rank(function, args, kwargs, len(backend.ranks))
    numbers = iter(range(len(results[0][1])))

    def rebuilt(first: Any) -> Any:
        index = next(numbers)
        if not isinstance(first, _Tensor):
            return first
        locals_ = [x.shards[0] if type(x) is Sharded else x for x in tensors]
        if (same := next((x for x, local in zip(tensors, locals_) if local is first), None)) is not None:
            return same
        value = wrap_pieces(values[0], Layout.whole(backend.shape, first.ndim), [flat[index] for _, flat in results])
        if (base := next((x for x, t in zip(tensors, locals_) if compat.same_storage(t, first)), None)) is not None:
            View(base, function, args, kwargs, index, bool).attach(value)
        return value

    return trees.map_leaves(rebuilt, results[0][0])


def run_per_rank(function: Function, args: Any, kwargs: Any, ranks: int) -> list[tuple[Any, list[Any]]]:
    """The function's result on each local rank, with its leaves. Arguments may be nested."""

    def run(rank: int) -> Any:
        local, options = trees.map_leaves(lambda x: x.shards[rank] if type(x) is Sharded else x, (args, kwargs))
        return function(*local, **options)

    return [(result, list(trees.leaves(result))) for result in map(run, range(ranks))]


def wrap_pieces(like: Sharded, layout: Layout, shards: Sequence[torch.Tensor]) -> Sharded:
    """A value on the mesh of `like`, in a layout that splits nothing, with the shapes and strides of its shards."""
    first = shards[0]
    if first.layout is not torch.strided or first.is_nested or first.is_quantized:
        raise refuse("A Sharded cannot be sparse, nested or quantised.", "Take .full() first.")
    spec = Spec.of(like.spec.backend, layout, [tuple(shard.shape) for shard in shards], first.dtype, first.device)
    return wrap(like.mesh, spec, shards, None if first.is_contiguous() else first.stride())


def new_tensor(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`x.new_zeros` and its kin, which read only the dtype and the device of `x`. Pieces give pieces."""
    like, *rest = args
    if type(like) is not Sharded or any(isinstance(x, Sharded) for x in trees.leaves((rest, kwargs))):
        return NotImplemented
    shards = [function(shard, *rest, **kwargs) for shard in like.shards]
    if function.__name__ == "new" and all(isinstance(arg, int | torch.Size) for arg in rest):
        # Given sizes it leaves the memory uninitialised, and replicas would differ.
        shards = [shard.zero_() for shard in shards]
    layout = like.spec.layout
    return wrap_pieces(like, Layout.whole(layout.mesh, shards[0].ndim).with_kind(layout.axes("V"), "V"), shards)

"""`torch.vmap` inside a trace, and types and collectives that apply to one example of it.

PyTorch's own batching rules turn each op on an example into ops on the whole batch, and the trace sees only those. So a
batch dimension is split like any other. Only shardlang's own calls get the example, a wrapper that hides the batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch.nn.functional as F

from shardlang import compat
from shardlang.errors import refuse
from shardlang.language.types import Type
from shardlang.rules.table import aten
from shardlang.tracing.builder import Trace
from shardlang.tracing.lifting import lift
from shardlang.tracing.retyping import enforce
from shardlang.tracing.tracer import Tracer


def call_on_examples(trace: Trace, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls one of PyTorch's functions on examples. The dispatch mode then gets the ops on their batches."""
    if function is F.scaled_dot_product_attention:
        given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args), **kwargs)
        if not given.get("dropout_p") and given["query"].ndim == 4:
            return _attention(trace, given)
    if args and compat.is_plain_indexing(args[0]):
        return aten.index.Tensor(*args[1:])
    return function(*args, **kwargs)


def _attention(trace: Trace, given: Mapping[str, Any]) -> Any:
    """One call for all the examples. PyTorch would choose a kernel first, and on the CPU loop over the batch."""
    tensors = {name: given[name] for name in ("query", "key", "value", "attn_mask") if given.get(name) is not None}
    levels = sorted({level for x in tensors.values() for level, _ in compat.unbatched(x)[1]})
    batches = {name: _batch_in_front(trace, x, levels, 4) for name, x in tensors.items()}
    leading = [next((n for n in sizes if n != 1), 1) for sizes in zip(*(x.shape[:-3] for x in batches.values()))]
    # Fused kernels take one batch dimension. Merging several keeps their splits if all chunks are equal.
    splits = [(n, own) for x in batches.values() for n, own in zip(leading, x.sharding.splits) if own]
    if merges := all(n == math.prod(leading) or n % math.prod(s.ways for s in own) == 0 for n, own in splits):
        for name, x in batches.items():
            shared = name == "attn_mask" and math.prod(x.shape[:-3]) == 1
            batches[name] = (x if shared else x.expand(*leading, *x.shape[-3:])).flatten(0, -4)
    with compat.temporarily_clear_interpreter_stack():
        result = F.scaled_dot_product_attention(**{**given, **batches})
    return compat.batched(result.unflatten(0, leading) if merges else result, [(level, 0) for level in levels[::-1]])


def _batch_in_front(trace: Trace, x: Any, levels: Sequence[int], ndim: int) -> Any:
    """The batch behind `x`, with a leading dimension for each level of vmap, and then `ndim` for one example."""
    for _ in range(ndim - x.ndim):
        x = x.unsqueeze(0)
    batch, own = compat.unbatched(x)
    names: list[int | None] = [None] * x.ndim
    for level, hidden in own:
        names.insert(hidden, level)
    batch = lift(trace, batch).permute(sorted(range(len(names)), key=lambda dim: names[dim] or math.inf))
    return batch[tuple(slice(None) if level in names else None for level in levels)]


def batch_of(trace: Trace, x: Any) -> tuple[Tracer, list[int]]:
    """The tracer of all the examples that `x` stands for, and the place among its dimensions of each of those of `x`.

    Outside `torch.vmap`, that is `x` itself.
    """
    dims, (batch, levels) = list(range(x.ndim)), compat.unbatched(x)
    for _, hidden in levels:
        dims = [dim + (dim >= hidden) for dim in dims]
    return lift(trace, batch), dims


def on_batch(trace: Trace, x: Any, function: Callable[[Tracer, list[int]], Any]) -> Any:
    """`function(*batch_of(x))`, as an example again. The function must keep the number of dimensions."""
    batch, dims = batch_of(trace, x)
    result = function(batch, dims)
    if result is batch and len(dims) < batch.ndim:
        return x
    for dim in set(range(batch.ndim)).difference(dims):
        if any(result.sharding.kind(split.axis) == "V" for split in batch.sharding.splits[dim]):
            what = f"The examples of this torch.vmap are {batch.sharding}, so one of them has no piece on each rank."
            raise refuse(what, "Make the batch V before the torch.vmap.")
    return compat.batched(result, compat.unbatched(x)[1])


def type_of_batch(wanted: Type, dims: Sequence[int]) -> Type:
    """An example's type, with its dimensions numbered as those of the batch."""
    for axis, placement in wanted.entries:
        if placement.kind == "S" and not -len(dims) <= placement.dim < len(dims):
            what = f"<{axis}: {placement}> does not fit one example of torch.vmap, which has {len(dims)} dimensions."
            raise refuse(what, "Inside torch.vmap, a type does not count the batch dimensions.")
    return Type((axis, attrs.evolve(p, dim=dims[p.dim]) if p.kind == "S" else p) for axis, p in wanted.entries)


def type_of_example(trace: Trace, x: Any) -> Type:
    """The type of `x`, without the axes that split the batch."""
    batch, dims = batch_of(trace, x)
    kept = [(axis, p) for axis, p in batch.sharding.type.entries if p.kind != "S" or p.dim in dims]
    return Type((axis, attrs.evolve(p, dim=dims.index(p.dim)) if p.kind == "S" else p) for axis, p in kept)


def retyped(trace: Trace, x: Any, wanted: Type, change: Callable[[Tracer, Type], Tracer]) -> Any:
    """`change(tracer, type)` for any tensor, which may be an example."""
    if not compat.is_batched(x):
        return change(lift(trace, x), wanted)
    return on_batch(trace, x, lambda batch, dims: change(batch, type_of_batch(wanted, dims)))


def typed_as(trace: Trace, x: Any, wanted: Type, subject: str, mismatch: str, parameter: bool = False) -> Any:
    """`enforce` for any tensor, which may be an example."""
    return retyped(trace, x, wanted, lambda tracer, own: enforce(trace, tracer, own, subject, mismatch, parameter))

"""Traces in-place ops as pure ones, and writes the result back through the chain of views."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.rules.table import aten
from shardlang.tracing.builder import Trace
from shardlang.tracing.lifting import lift
from shardlang.tracing.tracer import Tracer, View

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "alias", "view_as", "reshape_as"}


@functools.cache
def written(op: compat.OpOverload) -> tuple[str, ...]:
    """The names of the arguments that an op writes into."""
    return tuple(p.name for p in compat.schema(op).arguments if p.alias_info and p.alias_info.is_write)


@functools.cache
def _pure_form(op: compat.OpOverload) -> compat.OpOverload | None:
    def parameters(overload: compat.OpOverload) -> list[str]:
        return [str(p.type) for p in compat.schema(overload).arguments if not p.is_out]

    name = compat.op_name(op)
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    namespace = getattr(torch.ops, op.namespace)
    packets = [getattr(namespace, n) for n in (f"{name}_functional", name) if hasattr(namespace, n)]
    overloads = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return next((o for o in overloads if not written(o) and parameters(o) == parameters(op)), None)


def mutate(trace: Trace, op: compat.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name, names = compat.op_name(op), written(op)
    if op is aten.detach_.default and not args[0].requires_grad:
        return args[0]
    pure = _pure_form(op)
    targets = [kwargs[n] for n in names if n in kwargs] or [args[0]]
    simple = len(targets) == len(names) and all(isinstance(target, torch.Tensor) for target in targets)
    if pure is None or not simple or torch.Tag.inplace_view in op.tags:
        raise trace.error(f"{name} changes a tensor in a way that cannot be traced.", "Use its out-of-place form.")
    tracers = [lift(trace, target) for target in targets]
    results = pure(*args, **{key: arg for key, arg in kwargs.items() if key not in names})
    for tracer, result in zip(tracers, results if isinstance(results, tuple) else [results]):
        if result.shape != tracer.shape:
            raise trace.error(f"{name} writes shape {list(result.shape)} into shape {list(tracer.shape)}.")
        compares = result.dtype == torch.bool
        if not compares and not torch.can_cast(result.dtype, tracer.dtype):
            raise trace.error(f"{name} writes {result.dtype} into a tensor of {tracer.dtype}.")
        write(trace, tracer, result.to(tracer.dtype), name)
    return tracers[0] if len(tracers) == 1 else tuple(tracers)


def write(trace: Trace, target: Tracer, new: Any, name: str) -> None:
    """Makes `new` the contents of `target`, and so changes every tensor that shares its memory."""
    memory = target.memory
    if memory.owner:
        advice = "A shard_fn is pure: clone() the tensor first, and return the new value."
        raise trace.error(f"{name} writes into {memory.owner}.", advice)
    if any(stride == 0 and n > 1 for stride, n in zip(target.strides, target.shape)):
        raise trace.error(f"{name} writes into an expanded tensor, whose elements share memory.", "clone() it first.")
    if memory.value.requires_grad and not (torch.is_grad_enabled() and target.requires_grad):
        advice = "Compute a new tensor instead."
        raise trace.error(f"{name} writes, without a gradient, into a tensor that has one.", advice)
    if target.views:
        for view, base in reversed(list(zip(target.views, target.ancestry()))):
            new = _put_back(trace, view, base, new)
    memory.value = lift(trace, new).value
    memory.writes += 1


def _put_back(trace: Trace, view: View, base: Any, new: Any) -> Any:
    """`base` with `new` in the place of its view."""
    if view.op is None:
        return new
    name = compat.op_name(view.op) if isinstance(view.op, compat.OpOverload) else ""
    if not name or new.dtype != base.dtype or name in ("conj", "_conj", "_neg_view", "as_strided"):
        raise trace.error("Writing through this kind of view cannot be traced.", "clone() the view first.")
    if name == "detach":
        return new.detach()
    if name in _RESHAPES:
        return new.reshape(base.shape)
    if name in ("slice", "select"):
        return getattr(aten, f"{name}_scatter").default(base, new, *view.args)
    if name in ("t", "transpose"):
        return view.take(new)
    # Any other view is undone by taking the same view of the elements' numbers.
    numbers = view.take(torch.arange(base.numel(), device=base.device).reshape(base.shape))
    return base.reshape(-1).index_put((numbers.reshape(-1),), new.reshape(-1)).reshape(base.shape)

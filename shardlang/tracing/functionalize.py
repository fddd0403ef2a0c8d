"""Traces in-place ops as pure ones, and writes the result back through the chain of views."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.graph.nodes import Value
from shardlang.rules.factoring import named
from shardlang.rules.reductions import with_gradient_of
from shardlang.rules.table import aten
from shardlang.tracing.builder import Trace
from shardlang.tracing.constants import tensors_in
from shardlang.tracing.lifting import lift
from shardlang.tracing.tracer import Tracer, View

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "alias", "view_as", "reshape_as"}
_SLICES = {"narrow", "split", "split_with_sizes", "chunk", "tensor_split", "unbind"}
_TRANSPOSES = {"t", "transpose", "swapaxes", "swapdims", "mT", "numpy_T"}
_COMPLEX_INVERSES: dict[str, Callable[[Any, Any], Any]] = {
    "real": lambda base, new: torch.complex(new, base.imag),
    "imag": lambda base, new: torch.complex(base.real, new),
    "view_as_real": lambda base, new: torch.complex(new[..., 0], new[..., 1]),
    "view_as_complex": lambda base, new: torch.stack([new.real, new.imag], -1),
}


@functools.cache
def written(op: compat.OpOverload) -> tuple[str, ...]:
    """The names of the arguments that an op writes into."""
    return tuple(p.name for p in compat.schema(op).arguments if p.alias_info and p.alias_info.is_write)


@functools.cache
def _pure_form(op: compat.OpOverload) -> compat.OpOverload | None:
    """The out-of-place overload that matches an in-place or `out=` op, if there is one."""

    def parameters(overload: compat.OpOverload) -> list[str]:
        # With `out=`, a factory takes these from that tensor.
        options = ("dtype", "layout", "device", "pin_memory") if _takes(overload, "pin_memory") else ()
        return [str(p.type) for p in compat.schema(overload).arguments if not p.is_out and p.name not in options]

    name = compat.op_name(op)
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    namespace = getattr(torch.ops, op.namespace)
    packets = [getattr(namespace, n) for n in (f"{name}_functional", name) if hasattr(namespace, n)]
    overloads = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return next((o for o in overloads if not written(o) and parameters(o) == parameters(op)), None)


def mutate(trace: Trace, op: compat.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Traces an in-place or `out=` op: runs its out-of-place form, and writes the result into the target."""
    name, names, pure = compat.op_name(op), written(op), _pure_form(op)
    if op is aten.fill_diagonal_.default and args[0].ndim == 2 and not named(op, args, kwargs).wrap:
        args[0].diagonal().fill_(args[1])
        return args[0]
    outs = [kwargs[n] for n in names if n in kwargs]
    if pure is None or len(outs or args[:1]) != len(names) or name.startswith(("resize", "set_")):
        raise trace.error(f"{name} changes a tensor in a way that cannot be traced.", "Use its out-of-place form.")
    targets = [lift(trace, target) for target in tensors_in(outs or args[0])]
    kwargs = {key: arg for key, arg in kwargs.items() if key not in names}
    # The pure form may lack a default that this one has.
    args = [*args, *(p.default_value for p in compat.schema(op).arguments[len(args) :] if not p.kwarg_only)]
    for option in ("dtype", "device") if len(outs) == 1 else ():
        # A reduction accumulates in the dtype of `out`, and a factory makes it.
        if _takes(pure, option) and kwargs.get(option) is None:
            kwargs = {**kwargs, option: getattr(targets[0], option)}
    for target, result in zip(targets, tensors_in(pure(*args, **kwargs)), strict=True):
        if op is aten.detach_.default or torch.Tag.inplace_view in op.tags:
            _rebind(trace, target, result, name)
        elif outs and not target.numel() and not target.views:
            _rebind(trace, target, _cast_for_write(trace, target, result, name).clone(), name)
        elif result.shape != target.shape:
            raise trace.error(f"{name} writes shape {list(result.shape)} into shape {list(target.shape)}.")
        elif result is not target:
            write(trace, target, _cast_for_write(trace, target, result, name), name)
    if not compat.schema(op).returns:
        return None
    return targets[0] if len(targets) == 1 else tuple(targets)


def _takes(op: compat.OpOverload, option: str) -> bool:
    return any(p.name == option and p.kwarg_only for p in compat.schema(op).arguments)


def _cast_for_write(trace: Trace, target: Tracer, result: Any, name: str) -> Any:
    if not torch.can_cast(result.dtype, target.dtype):
        raise trace.error(f"{name} writes {result.dtype} into a tensor of {target.dtype}.")
    return result.to(target.dtype)


def _rebind(trace: Trace, target: Tracer, new: Any, name: str) -> None:
    """Rebinds `target` to `new`, as `unsqueeze_` or `detach_` does. Existing views of `target` do not change."""
    if name == "detach_" and not target.value.requires_grad:
        return
    # A resharded argument is still the caller's own tensor on one device.
    if target.views[-1].op is None if target.views else target.memory.owner:
        raise trace.error(f"{name} changes {target.memory.owner or 'an argument'}.", "Use its out-of-place form.")
    target.become(new)


def raw_data(x: Tracer) -> Any:
    """Traces `x.data`: a `detach()` that is marked, because autograd does not notice writes through it."""
    data: Any = x.detach()
    data.views = (*data.views[:-1], attrs.evolve(data.views[-1], unseen=True))
    return data


def write(trace: Trace, target: Tracer, new: Any, name: str) -> None:
    """Makes `new` the contents of `target`, and so changes every tensor that shares its memory."""
    memory = target.memory
    if memory.owner and not memory.is_updatable:
        advice = "A shard_fn is pure: clone() the tensor first, and return the new value."
        error = trace.error(f"{name} writes into {memory.owner}.", advice)
        error.is_write = True
        raise error
    if _overlaps(target):
        what = f"{name} writes into an expanded or unfolded tensor, whose elements share memory."
        raise trace.error(what, "clone() it first.")
    if any(view.unseen for view in target.views) and _may_be_saved(trace, memory.value):
        what = f"{name} writes into the .data of a tensor that autograd may have saved."
        raise trace.error(what, "Write under torch.no_grad(), or compute a new tensor.")
    detached = any(_name(view) == "detach" or (trace.grad_enabled and not view.grad_enabled) for view in target.views)
    if detached and lift(trace, new).value.requires_grad:
        what = f"{name} writes a value with a gradient into a tensor that was detached, or viewed under no_grad."
        raise trace.error(what, "clone() it first: it still shares its memory.")
    chain = target.ancestry()
    # An overlapping view, such as `expand`, cannot be inverted alone. Invert it together with the later views.
    at = next((i for i, tracer in enumerate(chain[1:]) if _overlaps(tracer)), len(target.views))
    if target.views[at:]:
        new = _invert_by_indices(trace, target.views[at:], chain[at], new)
    for view, base in reversed(list(zip(target.views[:at], chain))):
        new = _invert_view(trace, view, base, new)
    if memory.value.requires_grad and (detached or not torch.is_grad_enabled()):
        # Autograd does not see this write, so the gradient goes where it went before.
        with torch.enable_grad():
            new = with_gradient_of(new.detach(), chain[0])
    memory.value = lift(trace, new).value
    memory.writes += 1


def _may_be_saved(trace: Trace, value: Value) -> bool:
    """Whether autograd may have saved `value`: it requires a gradient, or some later value does."""
    since = itertools.takewhile(lambda node: value not in node.outputs, reversed(trace.nodes))
    return value.requires_grad or any(output.requires_grad for node in since for output in node.outputs)


def _overlaps(x: Tracer) -> bool:
    """Whether several elements of `x` may share one memory location, as after `expand` or `unfold`."""
    extent = 1
    for stride, n in sorted((stride, n) for stride, n in zip(x.strides, x.shape) if n > 1):
        if stride < extent:
            return bool(x.numel())
        extent += stride * (n - 1)
    return False


def _name(view: View) -> str:
    return compat.op_name(view.op) if isinstance(view.op, compat.OpOverload) else ""


def _invert_view(trace: Trace, view: View, base: Any, new: Any) -> Any:
    """Inverts one view: returns `base` with the viewed elements replaced by `new`."""
    name = _name(view)
    if view.op is None or name == "detach":
        return new
    if view.put is not None:
        return view.put(base, new)
    if new.dtype != base.dtype and name in _COMPLEX_INVERSES:
        return _COMPLEX_INVERSES[name](base, new)
    if new.dtype != base.dtype:
        return _invert_by_indices(trace, [view], base, new)
    if name in _RESHAPES:
        return new.reshape(base.shape)
    if name in ("slice", "select", "diagonal"):
        return getattr(aten, f"{name}_scatter").default(base, new, *view.args)
    if name in _TRANSPOSES:
        return view.take(new)
    if name == "permute":
        return new.permute(sorted(range(new.ndim), key=lambda dim: view.args[0][dim] % new.ndim))
    if name in _SLICES and base.numel() and not tensors_in(view.args):
        return _invert_slice(view, base, new)
    return _invert_by_indices(trace, [view], base, new)


def _invert_by_indices(trace: Trace, views: Sequence[View], base: Any, new: Any) -> Any:
    """Inverts any views that only select elements, by applying them to an `arange` and scattering to those indices."""
    numbers = torch.arange(base.numel(), device=base.device).reshape(base.shape)
    for view in (view for view in views if view.op is not None):
        conjugates = base.is_complex() and _name(view) in ("conj", "_conj", "mH", "matrix_H", "adjoint")
        if _name(view) in ("", "_neg_view") or new.dtype != base.dtype or conjugates:
            raise trace.error("Writing through this kind of view cannot be traced.", "clone() the view first.")
        numbers = view.take(numbers)
    return base.reshape(-1).index_put((numbers.reshape(-1),), new.reshape(-1)).reshape(base.shape)


def _invert_slice(view: View, base: Any, new: Any) -> Any:
    """Inverts a view that is a range of one dimension.

    Unlike a general scatter, it keeps the other dimensions split.
    """
    dim = named(view.op, (base, *view.args), {}).dim % base.ndim
    with compat.plain_eager():
        whole = torch.empty(base.shape, device="meta")
        start = tensors_in(view.op(whole, *view.args))[view.index].storage_offset() // whole.stride(dim)
    new = new.unsqueeze(dim) if new.ndim < base.ndim else new
    return base.slice_scatter(new, dim, start, start + new.shape[dim])

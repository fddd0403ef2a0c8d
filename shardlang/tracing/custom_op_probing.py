"""Traces an `autograd.Function` or a custom op, whose inside is not traced, by probing it on example tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph import probing
from shardlang.rules.factoring import named
from shardlang.rules.table import RULES, look_up
from shardlang.tracing.apply import apply
from shardlang.tracing.builder import Trace
from shardlang.tracing.constants import tensors_in, with_leaves
from shardlang.tracing.custom_ops import CustomOpCall, Output
from shardlang.tracing.functionalize import write, written
from shardlang.tracing.lifting import lift
from shardlang.tracing.random_ops import as_on_one_device
from shardlang.tracing.tracer import Tracer, needs_data

_RETURNABLE = (torch.Tensor, int, float, complex, str, type(None), torch.Size, torch.dtype, torch.device)


class _Watch(compat.DispatchMode):
    """Notes random ops, and stops what would reach beyond the function's own arguments."""

    def __init__(self, name: str, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.name, self.random = name, False
        self.own = {id(storage): storage for storage in map(_storage, tensors)}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, tensors = named(op, args, kwargs or {}), tensors_in(args, kwargs)
        if op.namespace in compat.COLLECTIVE_NAMESPACES:
            advice = "Leave its collectives out, and let the signature or sl.reshard ask for them."
            raise refuse(f"{self.name} calls torch.distributed, which no plan could list.", advice)
        if any(isinstance(tensor, Tracer) for tensor in tensors):
            advice = "Pass that tensor as an argument of its own."
            raise refuse(f"{self.name} reads a traced tensor that is not one of its arguments.", advice)
        if any(id(_storage(t)) not in self.own for t in tensors_in([getattr(given, name) for name in written(op)])):
            advice = "A shard_fn is pure: return the new value instead."
            raise refuse(f"{self.name} writes into a tensor from outside the function.", advice)
        if torch.Tag.nondeterministic_seeded in op.tags and getattr(given, "dropout_p", None) != 0:
            if getattr(given, "generator", None) is not None:
                raise refuse(f"{self.name} cannot use a generator inside a shard_fn.", "Use mesh.manual_seed(n).")
            self.random = True
        returned = op(*args, **(kwargs or {}))
        read = set() if op is torch.ops.aten.lift_fresh.default else {id(_storage(tensor)) for tensor in tensors}
        self.own |= {id(s): s for s in map(_storage, tensors_in(returned)) if id(s) not in read}
        return returned


def _storage(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


@contextlib.contextmanager
def _isolated(trace: Trace, name: str, devices: set[torch.device]) -> Iterator[None]:
    """Isolates a probe, and refuses a kernel that reached back into the trace."""
    inputs = len(trace.inputs)
    try:
        with probing.isolated({torch.device("cpu"), *devices}):
            yield
    finally:
        if len(trace.inputs) > inputs:
            advice = "Call it before or after the function; each collective brings its own backward."
            raise trace.error(f"{name} calls a shard_fn or a collective, which cannot be traced there.", advice)


def _probe(
    trace: Trace, custom: CustomOpCall, given: Any, operands: Sequence[Tracer], fill: int | None
) -> CustomOpCall:
    """Runs the forward and the backward once, on tensors full of `fill` or on meta ones, and records what they did."""
    flags = [torch.is_grad_enabled() and operand.value.requires_grad for operand in operands]
    with _isolated(trace, custom.name, {operand.device for operand in operands}):
        examples = [_example(operand, flag, fill) for operand, flag in zip(operands, flags)]
        versions, rest = [compat.version(tensor) for tensor in examples], iter(examples)
        args, kwargs = with_leaves(lambda arg: next(rest) if isinstance(arg, torch.Tensor) else arg, *given)
        with _Watch(custom.name, examples) as watch:
            returned = custom.call(args, kwargs)
        if custom.autocast:
            # Under a dispatch mode, a custom op's kernel runs without autocast.
            returned = custom.call(args, kwargs)
        flat = list(returned) if isinstance(returned, tuple | list) else [returned]
        changed = [tensor for tensor, version in zip(examples, versions) if compat.version(tensor) != version]
        dirty = {
            i: j for i, a in enumerate(args) for j, o in enumerate(flat) if a is o and any(a is c for c in changed)
        }
        if len(dirty) != len(changed):
            raise refuse(f"{custom.name} writes into an argument.", "Call ctx.mark_dirty on it, and return it.")
        if others := [type(out).__name__ for out in flat if not isinstance(out, _RETURNABLE)]:
            advice = "Return a flat tuple of tensors, numbers and strings."
            raise refuse(f"{custom.name} returns a {others[0]}, a container or object that cannot be traced.", advice)
        sources = [None if any(tensor is c for c in changed) else tensor for tensor in examples]
        outputs = [_describe(out, sources) if isinstance(out, torch.Tensor) else out for out in flat]
        _watch_backward(custom.name, tensors_in(flat), examples)
    described = outputs if isinstance(returned, list) else tuple(outputs) if isinstance(returned, tuple) else outputs[0]
    return attrs.evolve(custom, returned=described, random=watch.random, dirty=dirty)


def _example(operand: Tracer, requires_grad: bool, fill: int | None) -> torch.Tensor:
    tensor = probing.meta_tensor(operand.shape, operand.dtype, operand.strides)
    if fill is not None:
        tensor = probing.constant_like(tensor, operand.device, fill)
    # A leaf could not be written in place.
    return tensor.requires_grad_().clone() if requires_grad else tensor


def _describe(out: torch.Tensor, sources: Sequence[torch.Tensor | None]) -> Output:
    view_of = probing.aliased_input(out, [t if t is not None and t.dtype == out.dtype else None for t in sources])
    return Output(tuple(out.shape), out.stride(), out.dtype, out.requires_grad, view_of)


def _watch_backward(name: str, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
    roots = [out for out in outputs if out.requires_grad]
    if not roots:
        return
    seeds = [torch.ones_like(root) for root in roots]
    watch = _Watch(f"The backward of {name}", [*inputs, *outputs, *seeds])
    try:
        with watch:
            torch.autograd.grad(roots, [t for t in inputs if t.requires_grad], seeds, allow_unused=True)
    except ShardTypeError:
        raise
    except Exception:
        # A backward may need real values, or never be meant to run. Its faults show when it does.
        return
    finally:
        if watch.random:
            advice = "Replicas would draw different ones. Draw them in forward, and save them for backward."
            raise refuse(f"The backward of {name} draws random numbers.", advice)


def _attempt(
    trace: Trace, custom: CustomOpCall, given: Any, operands: Sequence[Tracer], fill: int | None
) -> CustomOpCall | None:
    try:
        return _probe(trace, custom, given, operands, fill)
    except ShardTypeError:
        raise
    except Exception:
        return None


def _flat(custom: CustomOpCall) -> list[Any]:
    flat = custom.returned if isinstance(custom.returned, tuple | list) else [custom.returned]
    return [out for out in flat if out is not None]


def _observe(trace: Trace, custom: CustomOpCall, given: Any, operands: Sequence[Tracer]) -> CustomOpCall:
    on_meta = _attempt(trace, custom, given, operands, None)
    # Autocast does not act on meta tensors.
    if on_meta and not custom.autocast:
        return on_meta
    try:
        on_ones = _probe(trace, custom, given, operands, 1)
    except ShardTypeError:
        raise
    except Exception as error:
        raise trace.error(
            f"{custom.name} fails on meta tensors, and on stand-ins full of ones (zeros for integers): {error}",
            "If it needs real values, make it a torch.library.custom_op and give its shapes with register_fake.",
        ) from error
    if on_meta:
        return on_ones
    if not all(isinstance(out, Output) for out in _flat(on_ones)):
        what = f"{custom.name} reads values and returns a Python object, which a trace would hold fixed."
        raise trace.error(what, "Return tensors only.")
    shapes, on_zeros = [out.shape for out in _flat(on_ones)], _attempt(trace, custom, given, operands, 0)
    if on_zeros and [out.shape for out in _flat(on_zeros)] != shapes:
        raise needs_data(f"The shape of what {custom.name} returns")
    return on_ones if look_up(RULES, custom.function) else attrs.evolve(on_ones, shapes=shapes)


def _format(operand: Tracer) -> torch.memory_format | None:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    with compat.plain_eager():
        like = _example(operand, False, None)
        return next((format for format in formats if like.is_contiguous(memory_format=format)), None)


def apply_custom(trace: Trace, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The results of an `autograd.Function` or of a custom op."""
    autocast = dict(trace.autocast) if trace.depth == 1 else {}
    name = compat.op_name(function) if isinstance(function, compat.OpOverload) else function.__name__
    operands = [lift(trace, tensor) for tensor in tensors_in(args, kwargs)]
    custom = _observe(trace, CustomOpCall(function, name, autocast), (args, kwargs), operands)
    varying = any(operand.sharding.axes("V") for operand in operands)
    on_shards = varying or bool(look_up(RULES, function))
    custom = attrs.evolve(custom, on_shards=on_shards, formats=[_format(operand) for operand in operands])
    whole = custom.random and trace.options.whole_rng and not varying
    returned = apply(trace, custom, *(as_on_one_device(trace, args, kwargs) if whole else (args, kwargs)))
    results = list(returned) if isinstance(returned, tuple) else [returned]
    for argument, result in custom.dirty.items():
        write(trace, lift(trace, args[argument]), results[result], name)
        results[result] = args[argument]
    if not isinstance(returned, tuple):
        return results[0]
    return type(custom.returned)(results)

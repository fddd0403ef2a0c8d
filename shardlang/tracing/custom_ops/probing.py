"""Traces an `autograd.Function` or a custom op, whose inside is not traced, by probing it on example tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph import probing
from shardlang.graph.eager_ops import autocasting
from shardlang.language.layout import Shape
from shardlang.language.sizes import NeedsNumbers, as_dimension, hides_size, hinted, is_symbolic, resolved, sizes_in
from shardlang.rules.factoring import Call, named
from shardlang.rules.registered import Pattern
from shardlang.rules.table import RULES, look_up
from shardlang.tracing.apply import apply, operands_of, with_plain_sizes
from shardlang.tracing.builder import Trace
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.constants import tensors_in, with_leaves
from shardlang.tracing.custom_ops.calls import CustomOpCall, Output
from shardlang.tracing.custom_ops.elementwise import is_elementwise
from shardlang.tracing.custom_ops.shapes import LocalShapes
from shardlang.tracing.functionalize import write, written
from shardlang.tracing.lifting import lift
from shardlang.tracing.random_ops import as_on_one_device
from shardlang.tracing.strides import DimOrder
from shardlang.tracing.tracer import Tracer, needs_data

_RETURNABLE = (torch.Tensor, int, float, complex, str, type(None), torch.Size, torch.dtype, torch.device)
_USE_A_FAKE = "Make it a torch.library.custom_op, and give its shapes with register_fake."


class _Watch(compat.DispatchMode):
    """Notes random ops, and stops what would reach beyond the function's own arguments."""

    def __init__(self, name: str, tensors: Sequence[torch.Tensor], autocast: Mapping[str, torch.dtype] = {}) -> None:
        """`autocast` is turned on again for each op, since a dispatch mode runs a custom op's kernel without it."""
        super().__init__()
        self.name, self.autocast, self.random, self.calls_custom_ops = name, autocast, False, False
        self.own: dict[int, Any] = {}
        """The storages of the function's arguments, and of the tensors that it has made."""
        self._adopt(tensors)

    def _adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self.own[id(_storage(tensor))] = _storage(tensor)
            if tensor.is_meta and tensor.layout == torch.strided:
                # A kernel that was launched on its null pointer would end the process.
                compat.forbid_data_access(tensor)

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
        self.calls_custom_ops |= op.namespace != "aten"
        with autocasting(self.autocast):
            returned = op(*args, **(kwargs or {}))
        read = set() if op is torch.ops.aten.lift_fresh.default else {id(_storage(tensor)) for tensor in tensors}
        self._adopt(tensor for tensor in tensors_in(returned) if id(_storage(tensor)) not in read)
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
    trace: Trace,
    custom: CustomOpCall,
    given: Any,
    operands: Sequence[Tracer],
    shapes: Sequence[Shape] | None = None,
    fill: int = 1,
) -> CustomOpCall:
    """Runs the forward and the backward once, and records what they did.

    They run on meta tensors of the global shapes, or on real tensors of `shapes` that are full of `fill`.
    """
    flags = [torch.is_grad_enabled() and operand.value.requires_grad for operand in operands]
    is_op = isinstance(custom.function, compat.OpOverload)
    with _isolated(trace, custom.name, {operand.device for operand in operands}):
        examples = [_example(o, flags[i], None if shapes is None else shapes[i], fill) for i, o in enumerate(operands)]
        versions, rest = [compat.version(tensor) for tensor in examples], iter(examples)
        args, kwargs = with_leaves(lambda arg: next(rest) if isinstance(arg, torch.Tensor) else arg, *given)
        with _Watch(custom.name, examples, custom.autocast if is_op else {}) as watch:
            returned = custom.call(args, kwargs)
        if custom.autocast and watch.calls_custom_ops and not is_op and shapes is not None:
            # Only the function knows whether autocast is on around each of those ops.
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


def _example(operand: Tracer, requires_grad: bool, shape: Shape | None, fill: int) -> torch.Tensor:
    tensor = probing.meta_tensor(operand.shape, operand.dtype, operand.strides)
    if shape is not None:
        if shape != tensor.shape:
            tensor = probing.meta_tensor(
                shape, operand.dtype, DimOrder.of(tensor.shape, tensor.stride()).strides(shape)
            )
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
        # On another thread, a backward that calls a shard_fn would not find the trace, and would run it.
        with watch, torch.autograd.set_multithreading_enabled(False):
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


def _attempt(*arguments: Any) -> CustomOpCall | Exception:
    """The result of `_probe`, or the error that the kernel raised."""
    try:
        return _probe(*arguments)
    except ShardTypeError:
        raise
    except Exception as error:
        return error


def _flat(custom: CustomOpCall) -> list[Any]:
    flat = custom.returned if isinstance(custom.returned, tuple | list) else [custom.returned]
    return [out for out in flat if out is not None]


def _observe(trace: Trace, custom: CustomOpCall, given: Any, operands: Sequence[Tracer]) -> CustomOpCall:
    """Describes a call from meta tensors if that is enough, and otherwise from real ones of one rank's sizes."""
    on_meta = _attempt(trace, custom, given, operands)
    is_op = isinstance(custom.function, compat.OpOverload)
    if isinstance(on_meta, Exception):
        if compat.is_data_access_error(on_meta) and not trace.has_memory:
            what = f"{custom.name} launches a kernel on a tensor's memory, and this call's tensors have none."
            raise trace.error(what, _USE_A_FAKE)
        return _from_real_tensors(trace, custom, given, operands)
    # Autocast does not act on meta tensors, so it takes real ones to learn the dtypes.
    if not any(operand.device.type in custom.autocast for operand in operands):
        return on_meta
    if is_op and (not trace.has_memory or all(compat.has_autocast_rule(custom.function, d) for d in custom.autocast)):
        return on_meta
    local = LocalShapes.of(trace, on_meta, *given)
    real = _on_ones(trace, custom, given, operands, local)
    if isinstance(real, Exception):
        if is_op:
            # The fake's dtypes are checked when the kernel first runs.
            return on_meta
        raise _fails_on_ones(trace, custom, real) from real
    return local.made_global(trace, real)


def _observe_symbolic(
    trace: Trace, custom: CustomOpCall, given: Any, operands: Sequence[Tracer]
) -> CustomOpCall | None:
    """Describes a call with symbolic sizes. None if it has none, or if its results' shapes are not known in them."""
    if hides_size([hinted(given), [getattr(custom.function, name, None) for name in ("forward", "backward")]]):
        raise NeedsNumbers
    if not sizes_in(given) and not any(is_symbolic((*o.shape, *o.strides)) for o in operands):
        return None
    at_hints = [Tracer.of(trace, *hinted((operand.value, operand.strides))) for operand in operands]
    rest = iter(at_hints)
    plain = with_leaves(lambda arg: next(rest) if isinstance(arg, torch.Tensor) else hinted(arg), *given)
    custom = _observe(trace, custom, plain, at_hints)
    expected = list(custom.returned) if isinstance(custom.returned, tuple | list) else [custom.returned]
    found = _forward_on_symbolic(trace, custom, given, operands) or _shapes_by_rule(trace, custom, given, expected)
    if custom.shapes is not None or found is None or len(found) != len(expected):
        return None
    outputs: list[Any] = []
    for have, want in zip(found, expected):
        if isinstance(want, Output):
            order = DimOrder.of(want.shape, want.stride)
            shape = tuple(map(resolved, have.shape)) if isinstance(have, torch.Tensor | Output) else None
            if shape is None or hinted(shape) != want.shape or not order.dense:
                return None
            shape = tuple(map(as_dimension, shape))
            outputs.append(attrs.evolve(want, shape=shape, stride=order.strides(shape)))
        else:
            outputs.append(torch.Size(map(resolved, have)) if isinstance(have, torch.Size) else resolved(have))
            if hinted(outputs[-1]) != want:
                return None
    many = isinstance(custom.returned, tuple | list)
    return attrs.evolve(custom, returned=type(custom.returned)(outputs) if many else outputs[0])


def _forward_on_symbolic(trace: Trace, custom: CustomOpCall, given: Any, operands: Sequence[Tracer]) -> Any:
    """The results on meta tensors of the symbolic shapes, as a list. None if the forward cannot run on those."""
    flags = [torch.is_grad_enabled() and operand.value.requires_grad for operand in operands]
    with _isolated(trace, custom.name, set()), compat.symbolic_meta_kernels():
        try:
            examples = [_example(operand, flag, None, 1) for operand, flag in zip(operands, flags)]
            rest = iter(examples)
            args, kwargs = with_leaves(lambda arg: next(rest) if isinstance(arg, torch.Tensor) else arg, *given)
            with _Watch(custom.name, examples):
                returned = custom.call(args, kwargs)
        except Exception:
            return None
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _shapes_by_rule(trace: Trace, custom: CustomOpCall, given: Any, expected: Sequence[Any]) -> list[Any] | None:
    """The results as the user's rule gives them, if it names each of their dimensions after an operand's."""
    rule = look_up(RULES, custom.function)
    if not isinstance(rule, Pattern) or not all(isinstance(out, Output) for out in expected):
        return None
    known = {name for term in rule.operands for name in term} - {"_"}
    if any(name not in known for term in rule.results for name in term):
        return None
    local, operands, _ = operands_of(trace, custom, *given)
    shapes = rule.expected_shapes(Call(custom, named(custom, *given), tuple(operands), (), local))
    return [attrs.evolve(out, shape=shape) for out, shape in zip(expected, shapes)]


def _on_ones(
    trace: Trace, custom: CustomOpCall, given: Any, operands: Sequence[Tracer], local: LocalShapes
) -> CustomOpCall | Exception:
    if not isinstance(custom.function, compat.OpOverload):
        # Unlike an op, an `autograd.Function` may take any object, and read any state.
        return _attempt(trace, custom, given, operands, local.operands)

    def form(arg: Any) -> Any:
        return (arg.dtype, arg.device) if isinstance(arg, torch.Tensor) else arg

    tensors = [(o.strides, o.value.requires_grad and torch.is_grad_enabled()) for o in operands]
    key = custom.function, repr((with_leaves(form, *given), tensors, local.operands, custom.autocast))
    if key not in trace.probed:
        trace.probed[key] = _attempt(trace, custom, given, operands, local.operands)
    return trace.probed[key]


def _fails_on_ones(trace: Trace, custom: CustomOpCall, error: Exception) -> ShardTypeError:
    what = f"{custom.name} cannot be traced on meta tensors, and fails on tensors of ones (zeros for integers): {error}"
    return trace.error(what, _USE_A_FAKE)


def _from_real_tensors(trace: Trace, custom: CustomOpCall, given: Any, operands: Sequence[Tracer]) -> CustomOpCall:
    """Describes a kernel that reads memory, and so might choose its results' shapes from values."""
    local = LocalShapes.of(trace, custom, *given)
    if isinstance(on_ones := _on_ones(trace, custom, given, operands, local), Exception):
        raise _fails_on_ones(trace, custom, on_ones) from on_ones
    if not all(isinstance(out, Output) for out in _flat(on_ones)):
        what = f"{custom.name} reads values and returns a Python object, which a trace would hold fixed."
        raise trace.error(what, "Return tensors only.")
    shapes = [out.shape for out in _flat(on_ones)]
    on_zeros = _attempt(trace, custom, given, operands, local.operands, 0)
    if not isinstance(on_zeros, Exception) and [out.shape for out in _flat(on_zeros)] != shapes:
        raise needs_data(f"The shape of what {custom.name} returns")
    return (
        local.made_global(trace, on_ones) if look_up(RULES, custom.function) else attrs.evolve(on_ones, shapes=shapes)
    )


@unobserved
def apply_custom(trace: Trace, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The results of an `autograd.Function` or of a custom op."""
    autocast = dict(trace.autocast) if trace.depth == 1 else {}
    name = compat.op_name(function) if isinstance(function, compat.OpOverload) else function.__name__
    operands = [lift(trace, tensor) for tensor in tensors_in(args, kwargs)]
    custom = CustomOpCall(function, name, autocast)
    if trace.sizes.symbols and (symbolic := _observe_symbolic(trace, custom, (args, kwargs), operands)):
        custom = symbolic
    else:
        args, kwargs = with_plain_sizes(args, kwargs) if trace.sizes.symbols else (args, kwargs)
        custom = _observe(trace, custom, (args, kwargs), operands)
    varying = any(operand.sharding.axes("V") for operand in operands)
    has_rule, split = bool(look_up(RULES, function)), any(operand.sharding.axes("S") for operand in operands)
    if split and not has_rule and not kwargs and is_elementwise(custom, args):
        custom = attrs.evolve(custom, elementwise=True)
    on_shards = varying or has_rule or custom.elementwise
    custom = attrs.evolve(custom, on_shards=on_shards, dim_orders=[DimOrder.of(o.shape, o.strides) for o in operands])
    whole = custom.random and trace.options.whole_rng and not varying
    returned = apply(trace, custom, *(as_on_one_device(trace, args, kwargs) if whole else (args, kwargs)))
    results = list(returned) if isinstance(returned, tuple) else [returned]
    for argument, result in custom.dirty.items():
        write(trace, lift(trace, args[argument]), results[result], name)
        results[result] = args[argument]
    if not isinstance(returned, tuple):
        return results[0]
    return type(custom.returned)(results)

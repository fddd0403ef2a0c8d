"""Routes everything that the user's function does with tensors to the trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardlang import compat, trees
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph.nodes import map_args
from shardlang.language.sizes import NeedsNumbers, resolved
from shardlang.rules.table import REWRITES, RULES, STAND_INS, aten
from shardlang.tracing.apply import apply
from shardlang.tracing.builder import Trace, active
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.closures import settling_closures
from shardlang.tracing.constants import tensors_in, with_leaves
from shardlang.tracing.custom_ops.probing import apply_custom
from shardlang.tracing.data_dependent.ops import ASSERTIONS, trace_assertion, trace_by_reading
from shardlang.tracing.data_dependent.reads import may_read
from shardlang.tracing.data_dependent.tensor_indices import from_tensors, subscript, with_constant_masks
from shardlang.tracing.effects import check_linalg_errors
from shardlang.tracing.functionalize import mutate, raw_data, written
from shardlang.tracing.higher_order import TRACERS
from shardlang.tracing.lifting import check_arrays, lift, literal
from shardlang.tracing.patches.install import patched
from shardlang.tracing.patches.is_compiling import note_attention
from shardlang.tracing.random_ops import draw_whole
from shardlang.tracing.reshaping import VIEW_OR_COPY, note_view_or_copy
from shardlang.tracing.tracer import Tracer, needs_data
from shardlang.tracing.vmap import call_on_examples

BEFORE_RUNNING: list[Callable[[], None]] = []
"""Called at the start of each trace, so that a library that has been imported by then can be adapted."""

_Tensor: Any = torch.Tensor
_READS_DATA = {getattr(_Tensor, name) for name in ["tolist", "numpy", "__array__", "__float__", "__int__", "__index__"]}
_SHARES_DATA = {_Tensor.__dlpack__, _Tensor.apply_, _Tensor.map_}
_FROM_PYTHON = {torch.tensor, torch.as_tensor, torch.asarray, _Tensor.new_tensor}
_OUTSIDE = "Differentiate outside the shard_fn, with backward() or sl.value_and_grad."
_UNTRACEABLE = {
    _Tensor.register_hook: ("A tensor hook", "Use a custom autograd.Function."),
    _Tensor.register_post_accumulate_grad_hook: ("A tensor hook", "Register it outside the shard_fn."),
    _Tensor.retain_grad: ("retain_grad", "Return the tensor, and call sl.value_and_grad."),
    _Tensor.backward: ("backward", _OUTSIDE),
    torch.autograd.backward: ("backward", _OUTSIDE),
    torch.autograd.grad: ("torch.autograd.grad", _OUTSIDE),
    _Tensor.data.__set__: ("Assigning to .data", "Compute a new tensor instead."),
    _Tensor.grad.__get__: ("Reading .grad", "Pass the gradient as an argument."),
    _Tensor.grad.__set__: ("Assigning to .grad", "Return the gradient instead."),
}
_SETS_FLAG = {_Tensor.requires_grad_, _Tensor.requires_grad.__set__}
_USES_STRIDES = {aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter}


class _FunctionMode(TorchFunctionMode):
    """The torch function mode. It intercepts Python-level calls, where autocast's state can still be read."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    @unobserved
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            returned = self._call(function, types, args, kwargs or {})
        except Exception as error:
            # The cause may be a symbolic size, and then the user's code must not get to handle the error.
            if self.trace.sizes.symbols and not isinstance(error, ShardTypeError):
                raise NeedsNumbers from error
            raise
        return resolved(returned) if self.trace.sizes.symbols else returned

    def _call(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        trace = self.trace
        if function in _UNTRACEABLE:
            what, advice = _UNTRACEABLE[function]
            raise refuse(f"{what} cannot be traced inside a shard_fn.", advice)
        if (in_vmap := compat.functorch_is_active()) and not compat.only_vmap_is_active():
            raise refuse("A torch.func transform other than vmap cannot be traced inside a shard_fn.", _OUTSIDE)
        if isinstance(function, compat.HigherOrderOperator) and function.name() in TRACERS:
            with self:
                return TRACERS[function.name()](*args, **kwargs)
        if any(kind is not Tracer and kind is not torch.Tensor for kind in types):
            args, kwargs = trees.map_leaves(self._lift_sharded, (args, kwargs))
        if in_vmap and any(map(compat.is_batched, tensors_in(args, kwargs))):
            trace.note_autocast()
            return call_on_examples(trace, function, args, kwargs)
        if function in _READS_DATA:
            what = f"{function.__name__}()"
            return lift(trace, args[0]).read(lambda tensor: _read_only(function(tensor, *args[1:], **kwargs)), what)
        if function in _SHARES_DATA:
            raise needs_data(f"{function.__name__}()")
        if function == _Tensor.requires_grad.__get__ and isinstance(args[0], Tracer):
            return args[0].requires_grad
        if function in _SETS_FLAG:
            return lift(trace, args[0]).requires_grad_(*args[1:], **kwargs)
        if function == _Tensor.data.__get__:
            return raw_data(lift(trace, args[0]))
        trace.note_autocast()
        if kwargs.get("requires_grad"):
            return self.__torch_function__(function, (), args, {**kwargs, "requires_grad": False}).requires_grad_()
        if function in _FROM_PYTHON:
            return from_tensors(function, args, kwargs, bool(trace.sizes.symbols))
        if function is _Tensor.__getitem__ or function is _Tensor.__setitem__:
            return subscript(trace, function, *args)
        if function in STAND_INS and (returned := STAND_INS[function](*args, **kwargs)) is not NotImplemented:
            return returned
        returned = function(*args, **kwargs)
        if function in VIEW_OR_COPY and isinstance(returned, Tracer):
            note_view_or_copy(function, lift(trace, args[0] if args else kwargs["input"]), returned, kwargs)
        return returned

    def _lift_sharded(self, leaf: Any) -> Any:
        foreign = hasattr(type(leaf), "__torch_function__") and type(leaf) is not torch.Tensor
        return lift(self.trace, leaf) if foreign else leaf


def _read_only(data: Any) -> Any:
    """Makes a NumPy array read-only.

    It is a copy here, so a write would not reach the tensor as it does on one device.
    """
    if hasattr(data, "setflags"):
        data.setflags(write=False)
    return data


class _DispatchMode(compat.DispatchMode):
    """The dispatch mode. It intercepts each aten op after autocast, and before autograd would decompose it."""

    supports_higher_order_operators = True

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, kwargs = self.trace, kwargs or {}
        if not isinstance(op, compat.OpOverload):
            advice = "Write it in plain ops; for a branch, compute both sides and use torch.where."
            raise refuse(f"The higher-order op {op.name()} cannot be traced inside a shard_fn.", advice)
        if op.namespace == "profiler":
            if op.overloadpacket is compat.ENTER_RANGE:
                trace.ranges += ((args[0], len(trace.nodes)),)
            elif op.overloadpacket is compat.EXIT_RANGE:
                trace.ranges = trace.ranges[:-1]
            return op(*args, **kwargs)
        if op.namespace in compat.COLLECTIVE_NAMESPACES:
            advice = (
                "Use sl.all_reduce and its kin on a V value, or sl.reshard. "
                "Call a module under fully_shard or DistributedDataParallel outside the shard_fn."
            )
            raise refuse("torch.distributed cannot be called inside a shard_fn.", advice)
        if op is aten.lift_fresh.default and not isinstance(args[0], Tracer):
            with trace:
                return literal(trace, args[0])
        if op.overloadpacket in _USES_STRIDES:
            raise refuse("as_strided depends on how a tensor lies in memory, which sharding changes.")
        if compat.op_name(op) == "_make_dual":
            raise refuse("Forward-mode differentiation cannot be traced inside a shard_fn.", _OUTSIDE)
        if trace.sizes.symbols:
            args, kwargs = with_leaves(resolved, args, kwargs)
        # Expansions call ops of their own, so the mode is entered again.
        with self, trace:
            return _trace_op(trace, op, args, kwargs)


def _trace_op(trace: Trace, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if trace.options.whole_rng and (drawn := draw_whole(trace, op, args, kwargs)) is not NotImplemented:
        return drawn
    if op is compat.CHECK_LINALG_ERRORS and trace.depth == 1:
        return check_linalg_errors(trace, *args, **kwargs)
    if written(op) and op not in REWRITES:
        return mutate(trace, op, args, kwargs)
    if op.namespace not in ("aten", "prims", "shardlang") and op.name() != compat.VARLEN_ATTENTION:
        if op in RULES or not compat.is_composite(op):
            return apply_custom(trace, op, args, kwargs)
        return compat.decompose(op, *args, **kwargs)
    if op is aten.scaled_dot_product_attention.default:
        note_attention(trace, *args)
    if op in ASSERTIONS:
        return trace_assertion(trace, op, args)
    if trace.selections and (returned := trace.selections.put_back(op, args)) is not NotImplemented:
        return returned
    args = with_constant_masks(trace, op, args)
    try:
        returned = apply(trace, op, args, kwargs)
    except ShardTypeError as error:
        # An op whose result depends on values is computed now if those are known, and otherwise reads them.
        tensors = tensors_in(args, kwargs)
        if not tensors or torch.Tag.nondeterministic_seeded in op.tags:
            raise
        if all(tensor in trace.constants for tensor in tensors):
            computed = trace.constants.call(op, args, kwargs)
            return map_args(lambda out: literal(trace, out) if isinstance(out, torch.Tensor) else out, computed)
        if not (error.needs_data and may_read(trace, within=1)):
            raise
        if (returned := trace_by_reading(trace, op, args, kwargs)) is NotImplemented:
            raise
        return returned
    if op not in REWRITES:
        trace.constants.note(op, args, kwargs, returned)
    return returned


@contextlib.contextmanager
def running(trace: Trace) -> Iterator[None]:
    """In this context, the thread's tensor ops are recorded in `trace`, and are not run."""
    if compat.functorch_is_active():
        advice = "Put torch.vmap inside the function. For gradients, use sl.value_and_grad."
        raise refuse("A shard_fn cannot run under a torch.func transform.", advice)
    # Autocast's cache would hand a tracer to code that runs after the trace, or the reverse.
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()
    active.trace = trace
    try:
        for prepare in BEFORE_RUNNING:
            prepare()
        with settling_closures(), patched(), compat.below_autograd(), _FunctionMode(trace), _DispatchMode(trace):
            yield
        check_arrays(trace)
    except Exception:
        if not (trace.reads and trace.reads.interrupt):
            raise
    finally:
        active.trace = None
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(cached)
    if trace.reads and trace.reads.interrupt:
        raise trace.reads.interrupt()

"""Routes everything that the user's function does with tensors to the trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardlang import compat, trees
from shardlang.errors import refuse
from shardlang.rules.factoring import named
from shardlang.rules.table import aten
from shardlang.tracing.apply import apply
from shardlang.tracing.builder import Trace, active
from shardlang.tracing.lifting import lift, literal
from shardlang.tracing.mutation import mutate, written
from shardlang.tracing.patches import patched
from shardlang.tracing.tracer import Tracer, needs_data

_Tensor: Any = torch.Tensor
_READS_DATA = {_Tensor.tolist, _Tensor.numpy, _Tensor.__array__, _Tensor.__dlpack__, _Tensor.apply_, _Tensor.map_}
_OUTSIDE = "Differentiate outside the shard_fn, with backward() or sl.value_and_grad."
_UNTRACEABLE = {
    _Tensor.register_hook: ("A tensor hook", "Use a custom autograd.Function."),
    _Tensor.retain_grad: ("retain_grad", "Return the tensor, and call sl.value_and_grad."),
    _Tensor.backward: ("backward", _OUTSIDE),
    torch.autograd.backward: ("backward", _OUTSIDE),
    torch.autograd.grad: ("torch.autograd.grad", _OUTSIDE),
    _Tensor.data.__set__: ("Assigning to .data", "Compute a new tensor instead."),
    _Tensor.grad.__get__: ("Reading .grad", "Pass the gradient as an argument."),
}
_USES_STRIDES = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}


class _Functions(TorchFunctionMode):
    """Sees Python-level calls, while autocast's state can still be read."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, kwargs = self.trace, kwargs or {}
        if function in _READS_DATA:
            raise needs_data(f"{function.__name__}()")
        if function in _UNTRACEABLE:
            what, advice = _UNTRACEABLE[function]
            raise refuse(f"{what} cannot be traced inside a shard_fn.", advice)
        if compat.functorch_is_active():
            raise refuse("A torch.func transform cannot be traced inside a shard_fn.", "Use a batch dimension.")
        if any(kind is not Tracer and kind is not torch.Tensor for kind in types):
            args, kwargs = trees.map_leaves(self._lift_sharded, (args, kwargs))
        if not trace.depth:
            on = ("cpu", "cuda") if compat.any_autocast() else ()
            trace.autocast = {d: torch.get_autocast_dtype(d) for d in on if torch.is_autocast_enabled(d)}
        return function(*args, **kwargs)

    def _lift_sharded(self, leaf: Any) -> Any:
        foreign = hasattr(type(leaf), "__torch_function__") and type(leaf) is not torch.Tensor
        return lift(self.trace, leaf) if foreign else leaf


class _Ops(compat.DispatchMode):
    """Sees each aten op whole, after autocast and before autograd would decompose it."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, kwargs = self.trace, kwargs or {}
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op.namespace in ("c10d", "_c10d_functional"):
            advice = "Use sl.all_reduce and its kin on a V value, or sl.reshard."
            raise refuse("torch.distributed cannot be called inside a shard_fn.", advice)
        if op is aten.lift_fresh.default and not isinstance(args[0], Tracer):
            with trace:
                return literal(trace, args[0])
        if op.overloadpacket in _USES_STRIDES:
            raise refuse("as_strided depends on how a tensor lies in memory, which sharding changes.")
        if "_norm" in compat.op_name(op) and _updates_statistics(named(op, args, kwargs)):
            raise refuse(f"{compat.op_name(op)} writes into its running statistics.", "Call eval() on the module.")
        # Expansions call ops of their own, so the mode is entered again.
        with self, trace:
            return (mutate if written(op) else apply)(trace, op, args, kwargs)


def _updates_statistics(a: Any) -> bool:
    training = getattr(a, "training", False) or getattr(a, "use_input_stats", False)
    return bool(training) and getattr(a, "running_mean", None) is not None


@contextlib.contextmanager
def running(trace: Trace) -> Iterator[None]:
    """Within this, the thread's tensor ops build `trace` instead of computing."""
    # Autocast's cache would hand a tracer to code that runs after the trace.
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    active.trace = trace
    try:
        with patched(), compat.below_autograd(), _Functions(trace), _Ops(trace):
            yield
    finally:
        active.trace = None
        torch.set_autocast_cache_enabled(cached)

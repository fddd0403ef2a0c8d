"""Random ops under `rng="whole"`, where every rank draws the whole tensor's numbers.

Kernels draw numbers in memory order, so each is given tensors with the strides that they would have on one device.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.graph.nodes import Op, Value
from shardlang.language.layout import Layout, Shape
from shardlang.language.sizes import structure
from shardlang.rules.factoring import named
from shardlang.rules.table import aten, ops_named
from shardlang.tracing.apply import apply
from shardlang.tracing.builder import Trace
from shardlang.tracing.constants import tensors_in, with_leaves
from shardlang.tracing.functionalize import write, written
from shardlang.tracing.lifting import lift
from shardlang.tracing.tracer import Tracer

_FILLS = ops_named("uniform_ normal_ exponential_ random_ cauchy_ log_normal_ geometric_ bernoulli_")
_LIKES = ops_named("rand_like randn_like randint_like")
_MASKS = [aten.dropout, aten.feature_dropout]


@attrs.frozen
class _OnOnes:
    """Runs a random op on a tensor of ones with the operand's shape and strides.

    The numbers that the op draws do not depend on its operand's values, so the operand need not be gathered.
    """

    op: Any
    shape: Shape = attrs.field(eq=structure)
    strides: tuple[int, ...] = attrs.field(eq=structure)
    dtype: torch.dtype
    device: torch.device

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        extent = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(self.shape, self.strides))
        ones = torch.ones(extent, dtype=self.dtype, device=self.device).as_strided(self.shape, self.strides)
        return self.op(ones, *args, **kwargs)


def draw_whole(trace: Trace, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Traces a random aten op. Returns `NotImplemented` if the call can be traced in the ordinary way."""
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded not in op.tags:
        return NotImplemented
    given, packet = named(op, args, kwargs), op.overloadpacket
    tensors = [lift(trace, tensor) for tensor in tensors_in(args, kwargs)]
    idle = getattr(given, "train", None) is False or getattr(given, "dropout_p", None) == 0
    refused = getattr(given, "generator", None) is not None or any(t.sharding.axes("V") for t in tensors)
    if idle or refused or not tensors or (packet in _MASKS and not given.p):
        return NotImplemented
    x = tensors[0]
    if len(tensors) == 1 and packet in _FILLS:
        write(trace, x, aten.copy.default(x, _drawn(trace, op, x, args[1:], kwargs)), compat.op_name(op))
        return args[0]
    if written(op):
        return NotImplemented
    if len(tensors) == 1 and (packet in _LIKES or op is aten.bernoulli.p):
        return _drawn(trace, op, x, args[1:], kwargs)
    if packet in _MASKS:
        return x * _drawn(trace, op, x, args[1:], kwargs)
    return apply(trace, op, *as_on_one_device(trace, args, kwargs))


def _drawn(trace: Trace, op: Any, x: Tracer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tracer:
    target = _OnOnes(op, tuple(x.shape), x.strides, x.dtype, x.device)
    device = kwargs.get("device") or x.device
    with compat.plain_eager():
        on_meta = {**kwargs, "device": "meta"} if "device" in kwargs else kwargs
        like = attrs.evolve(target, device=torch.device("meta"))(*args, **on_meta)
    value = Value(tuple(x.shape), like.dtype, device, Layout.whole(trace.mesh, x.ndim), False)
    call: dict[str, Any] = {"target": target, "args": tuple(args), "kwargs": tuple(kwargs.items()), "random": "whole"}
    place: dict[str, Any] = {"source": trace.source, "region": trace.region}
    trace.add(Op(inputs=(), outputs=(value,), name=compat.op_name(op), reaches=((),), **call, **place))
    return Tracer.of(trace, value, like.stride())


def as_on_one_device(trace: Trace, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Gathers a random op's arguments, and gives them the memory order that they would have on one device."""

    def whole(arg: Any) -> Any:
        if not isinstance(arg, torch.Tensor) or arg.ndim < 2:
            return arg
        x = lift(trace, arg)
        layout = x.sharding.with_kind([*x.sharding.axes("S"), *x.sharding.axes("P")], "I")
        fix = f'Pass sl.reshard(..., "{layout.type_on(x.sharding.differing(layout))}").'
        gathered = Tracer.of(trace, trace.convert(x.value, layout, 'rng="whole" draws for the whole tensor', fix))
        order = sorted(range(x.ndim), key=lambda dim: -x.strides[dim]) if all(x.strides) else list(range(x.ndim))
        dense = gathered.permute(order).clone(memory_format=torch.contiguous_format)
        return dense.permute([order.index(dim) for dim in range(x.ndim)])

    return with_leaves(whole, args, kwargs)

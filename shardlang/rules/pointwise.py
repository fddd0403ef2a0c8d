"""Ops that work element by element, with broadcasting."""

from __future__ import annotations

import cmath
from typing import Any

import torch

from shardlang import compat
from shardlang.rules.factoring import Args, Call, Factoring, Operand, trailing
from shardlang.rules.table import aten, expansion_for, meta_kernel_for, ops_named, rewrite_for, rule_for

_UNTAGGED = """
    alias contiguous detach to _to_copy positive resolve_conj resolve_neg where masked_fill rsub dropout
    native_dropout gelu silu mish softplus elu leaky_relu hardtanh hardswish hardsigmoid log_sigmoid
    floor_divide __and__ __or__ __xor__ __lshift__ __rshift__ complex polar _conj _neg_view _conj_physical
    _prelu_kernel hardshrink softshrink threshold celu rrelu_with_noise_functional normal isclose
    bernoulli uniform normal_functional exponential random cauchy log_normal geometric poisson binomial
"""
_KEEP_SUMS = {"alias", "clone", "contiguous", "detach", "neg", "positive", "to", "_to_copy"}

meta_kernel_for("binomial")(lambda a: a.count + a.prob)
meta_kernel_for("_standard_gamma")(lambda a: a.self.clone())


@rule_for(torch.Tag.pointwise, *ops_named(_UNTAGGED))
def pointwise(call: Call) -> Factoring:
    operands = {operand: trailing(operand.ndim) for operand in call.operands}
    linear = call.operands if isinstance(call.op, compat.OpOverload) and _is_linear(call) else ()
    return Factoring(operands, [trailing(result.ndim) for result in call.results], linear=linear)


def _is_linear(call: Call) -> bool:
    name, other = compat.op_name(call.op), call.get("other")
    numbers = [arg for arg in (call.get("self"), other) if isinstance(arg, int | float | complex)]
    if name in ("add", "sub", "rsub"):
        return all(number == 0 for number in numbers)
    if name == "mul":
        # A term of zero times infinity is NaN, where the sum times infinity need not be.
        return bool(numbers) and (isinstance(numbers[0], int) or cmath.isfinite(numbers[0]))
    if name == "div":
        return not isinstance(other, Operand) and other != 0 and call.get("rounding_mode") is None
    return name in _KEEP_SUMS


@expansion_for(aten.type_as)
def type_as(a: Args) -> Any:
    return a.self.to(a.other.device, a.other.dtype)


@expansion_for(aten.to.other)
def to_other(a: Args) -> Any:
    return a.self.to(a.other.device, a.other.dtype, copy=a.copy)


def _overwritten(old: Any, new: Any) -> Any:
    """The result of overwriting `old` with `new`.

    It still depends on `old` where that matters: `old` gets a zero gradient instead of None, and its `V` axes stay `V`.
    """
    new = new.to(old.device, old.dtype).expand(old.shape)
    if not old.requires_grad and set(old.sharding.axes("V")) <= set(new.sharding.axes("V")):
        return new
    return torch.where(torch.ones((), dtype=torch.bool, device=old.device), new, old)


@expansion_for(aten.copy)
def copy(a: Args) -> Any:
    return _overwritten(a.self, a.src).clone() if isinstance(a.src, torch.Tensor) else torch.fill(a.self, a.src)


@expansion_for(aten.fill)
def fill(a: Args) -> Any:
    if isinstance(a.value, torch.Tensor):
        return _overwritten(a.self, a.value).clone()
    return _overwritten(a.self, torch.full_like(a.self, a.value))


@rewrite_for(aten.zero.default)
def zero(a: Args) -> Any:
    """Uses `fill`, because the out-of-place `zero` has no gradient for complex numbers, although `zero_` has."""
    return torch.fill(a.self, 0)

"""Sums, means, extremes and other reductions."""

from __future__ import annotations

import math
from typing import Any

import torch

from shardlang import compat
from shardlang.rules.factoring import Args, Call, Expansion, Factoring, dims_of
from shardlang.rules.pointwise import pointwise
from shardlang.rules.table import aten, rule_for


def widened(x: Any) -> Any:
    """`x` in the dtype that PyTorch's own kernels accumulate in."""
    return x.float() if x.is_floating_point() and x.dtype.itemsize < 4 else x


def reduced_dims(a: Args) -> list[int]:
    return dims_of(getattr(a, "dim", None), a.self.ndim)


def reduction(call: Call, across: Expansion | None = None, *, whole: bool = False, **options: Any) -> Factoring:
    """A reduction over `dim`. `across` computes it when a reduced dimension is split."""
    dims, gone = range(call.x.ndim), reduced_dims(call.args)
    result = [None if d in gone else d for d in dims if d not in gone or call.get("keepdim")]
    return Factoring(
        {call.x: dims},
        [result] * len(call.results),
        whole=gone if whole else (),
        when_split=[(gone, across)] if across else (),
        **options,
    )


@rule_for(aten.sum)
def sum_(call: Call) -> Factoring:
    return reduction(call, linear=[call.x])


@rule_for(aten.mean)
def mean(call: Call) -> Factoring:
    def across(a: Args) -> Any:
        dims, x = reduced_dims(a), a.self.to(call.out.dtype)
        total = widened(x).sum(dims, getattr(a, "keepdim", False))
        return (total / math.prod(x.shape[d] for d in dims)).to(x.dtype)

    return reduction(call, across, linear=[call.x])


class _WithGradientOf(torch.autograd.Function):
    """The first argument's value, whose gradient goes to the second."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, surrogate: torch.Tensor) -> torch.Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


rule_for(_WithGradientOf)(pointwise)
with_gradient_of = _WithGradientOf.apply


def lowest(dtype: torch.dtype, negate: bool = False) -> float:
    """The identity of a maximum, or with `negate` of a minimum."""
    if dtype.is_floating_point:
        return math.inf if negate else -math.inf
    if dtype == torch.bool:
        return negate
    return torch.iinfo(dtype).max if negate else torch.iinfo(dtype).min


@rule_for(aten.amax, aten.amin, aten.max.default, aten.min.default)
def extreme(call: Call) -> Factoring:
    combine = compat.op_name(call.op)[-3:]
    if not call.out.reaches:
        return reduction(call, combine=combine, identity=lowest(call.x.dtype, negate=combine == "min"))

    def across(a: Args) -> Any:
        # Ties share the gradient equally, on whichever ranks they lie.
        dims = reduced_dims(a)
        best = getattr(a.self.detach(), f"a{combine}")(dims, True)
        ties = a.self == best
        share = torch.where(ties, a.self, 0).sum(dims, True) / ties.sum(dims, True)
        return with_gradient_of(best, share).reshape(call.out.shape)

    return reduction(call, across)


@rule_for(aten.any, aten.all)
def any_all(call: Call) -> Factoring | None:
    def across(a: Args) -> Any:
        extreme = torch.amax if compat.op_name(call.op) == "any" else torch.amin
        return extreme(a.self != 0, reduced_dims(a), getattr(a, "keepdim", False)).to(call.out.dtype)

    return None if call.get("dim") == [] else reduction(call, across, whole=0 in call.x.shape)


@rule_for(aten.logsumexp)
def logsumexp(call: Call) -> Factoring:
    def across(a: Args) -> Any:
        dims, x = reduced_dims(a), widened(a.self.to(call.out.dtype))
        shift = x.detach().real.amax(dims, True).nan_to_num(0.0, 0.0, 0.0)
        return ((x - shift).exp().sum(dims, True).log() + shift).reshape(call.out.shape).to(call.out.dtype)

    return reduction(call, across, whole=0 in call.x.shape)


@rule_for(aten.var.correction, aten.std.correction)
def variance(call: Call) -> Factoring:
    def across(a: Args) -> Any:
        dims, x = reduced_dims(a), widened(a.self)
        count = math.prod(x.shape[d] for d in dims) - (1 if a.correction is None else a.correction)
        result = (x - x.mean(dims, True)).abs().square().sum(dims, a.keepdim) / count
        return (safe_sqrt(result) if compat.op_name(call.op) == "std" else result).to(call.out.dtype)

    few = math.prod(call.x.shape[d] for d in reduced_dims(call.args)) <= max(1, call.args.correction or 0)
    return reduction(call, across, whole=few)


def safe_sqrt(x: Any) -> Any:
    """A square root whose gradient at zero is zero, as that of PyTorch's norms is."""
    zero = x == 0
    return x.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


@rule_for(aten.linalg_vector_norm)
def vector_norm(call: Call) -> Factoring:
    def across(a: Args) -> Any:
        x = widened(a.self.to(a.dtype or a.self.dtype))
        return safe_sqrt(x.abs().square().sum(reduced_dims(a), a.keepdim)).to(call.out.dtype)

    return reduction(call, across, whole=call.args.ord != 2)


@rule_for(aten.argmax, aten.argmin, aten.max.dim, aten.min.dim, aten.prod)
def along_whole_dims(call: Call) -> Factoring:
    return reduction(call, whole=True)

"""Sums, means, extremes and other reductions."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from shardlang import compat
from shardlang.rules.factoring import Args, Call, Expansion, Factoring, dims_of
from shardlang.rules.pointwise import pointwise
from shardlang.rules.table import aten, expansion_for, meta_kernel_for, ops_named, rule_for


def widened(x: Any) -> Any:
    """`x` in the dtype that PyTorch's own kernels accumulate in."""
    return x.float() if x.is_floating_point() and x.dtype.itemsize < 4 else x


def reduced_dims(a: Args) -> list[int]:
    return dims_of(getattr(a, "dim", None), a.self.ndim)


def reduction(call: Call, across: Expansion | None = None, *, whole: bool = False, **options: Any) -> Factoring:
    """The rule for a reduction over `dim`. The expansion `across` replaces the op if a reduced dimension is split."""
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
    """Returns its first argument in forward, and passes the gradient to its second in backward."""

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
        # A NaN takes the gradient of `max` and `min`, and makes that of `amax` and `amin` NaN.
        ties = ties | a.self.isnan() if compat.op_name(call.op) == combine else ties
        share = (a.self * ties).sum(dims, True) / ties.sum(dims, True)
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


@rule_for(aten.nansum, aten.count_nonzero)
def sum_of_a_function(call: Call) -> Factoring:
    return reduction(call)


@rule_for(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def variance(call: Call) -> Factoring:
    def across(a: Args) -> Any:
        dims, x = reduced_dims(a), widened(a.self)
        count = math.prod(x.shape[d] for d in dims) - (1 if a.correction is None else a.correction)
        mean = x.mean(dims, True)
        spread = (x - mean).abs().square().sum(dims, True) / count
        spread = _root(spread, 2) if compat.op_name(call.op).startswith("std") else spread
        return [t.reshape(result.shape).to(result.dtype) for t, result in zip((spread, mean), call.results)]

    few = math.prod(call.x.shape[d] for d in reduced_dims(call.args)) <= max(1, call.args.correction or 0)
    return reduction(call, across, whole=few)


def _root(x: Any, degree: float) -> Any:
    """A root whose gradient at zero is zero, as that of PyTorch's norms is."""
    zero = x == 0
    return x.masked_fill(zero, 1).pow(1 / degree).masked_fill(zero, 0)


@rule_for(aten.linalg_vector_norm)
def vector_norm(call: Call) -> Factoring:
    def across(a: Args) -> Any:
        x, dims = widened(a.self.to(a.dtype or a.self.dtype)).abs(), reduced_dims(a)
        if math.isinf(a.ord):
            return (x.amax if a.ord > 0 else x.amin)(dims, a.keepdim).to(call.out.dtype)
        return _root(x.pow(a.ord).sum(dims, a.keepdim), a.ord).to(call.out.dtype)

    return reduction(call, across, whole=-math.inf < call.args.ord < 1 or 0 in call.x.shape)


def _norm_on_meta(op: Any, a: Args) -> Any:
    """PyTorch 2.11's meta kernels keep a dimension of size 1 if its number is negative."""
    return op(a.self, a.ord, [dim + a.self.ndim if dim < 0 else dim for dim in a.dim], a.keepdim, dtype=a.dtype)


def _counts_from_the_end(a: Args) -> bool:
    return -a.self.ndim <= min(a.dim or [0]) < 0


for _name in ("linalg_vector_norm", "linalg_matrix_norm", "linalg_norm"):
    meta_kernel_for(_name, _counts_from_the_end)(functools.partial(_norm_on_meta, getattr(aten, _name)))


@expansion_for(aten.norm)
def norm(a: Args) -> Any:
    if not any(a.self.sharding.splits) or not a.self.numel():
        return NotImplemented
    order, keepdim = 2 if a.p is None else a.p, getattr(a, "keepdim", False)
    return torch.linalg.vector_norm(a.self, order, reduced_dims(a), keepdim, dtype=getattr(a, "dtype", None))


@rule_for(aten.aminmax.default)
def aminmax(call: Call) -> Factoring:
    def across(a: Args) -> Any:
        return [extreme(a.self, reduced_dims(a), a.keepdim) for extreme in (torch.amin, torch.amax)]

    return reduction(call, across)


@rule_for(torch.Tag.reduction, *ops_named("prod median nanmedian mode kthvalue norm hash_tensor"))
def along_whole_dims(call: Call) -> Factoring | None:
    """Any other reduction. One that PyTorch defines by other ops is decomposed instead."""
    if call.get("self") is not call.x or len(call.operands) > 1 or compat.is_composite(call.op):
        return None
    rule = reduction(call, whole=True)
    return rule if all(len(factors) == result.ndim for factors, result in zip(rule.results, call.results)) else None

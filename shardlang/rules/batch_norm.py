"""Batch, instance and group normalisation. Statistics are those of the whole tensor, however it is split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from shardlang.rules.factoring import Args, Call, Expansion, Factor, Factoring
from shardlang.rules.reductions import widened
from shardlang.rules.table import aten, rewrite_for, rule_for


def _standardised(x: Any, dims: Sequence[int], eps: float) -> tuple[Any, Any, Any]:
    """Normalises `x` over `dims`. Returns the result, and the mean and variance of `x`."""
    x = widened(x)
    mean = x.mean(dims, True)
    centred = x - mean
    variance = centred.square().mean(dims, True)
    return centred * (variance + eps).rsqrt(), mean, variance


def _affine(x: Any, a: Args) -> Any:
    shape = (-1, *[1] * (x.ndim - 2))
    x = x if a.weight is None else x * a.weight.reshape(shape)
    return (x if a.bias is None else x + a.bias.reshape(shape)).to(a.input.dtype)


def _statistics_dims(a: Args) -> list[int]:
    """The dimensions that statistics are taken over: none when the running ones are used."""
    if hasattr(a, "use_input_stats"):
        return list(range(2, a.input.ndim)) if a.use_input_stats else []
    return [0, *range(2, a.input.ndim)] if getattr(a, "training", True) else []


def _update_running_stats(a: Args, mean: Any, variance: Any) -> None:
    count = math.prod(a.input.shape[d] for d in _statistics_dims(a))
    unbiased = variance.detach() + (variance.detach() / (count - 1) if count > 1 else math.nan)
    for running, new in ((a.running_mean, mean.detach()), (a.running_var, unbiased)):
        if running is not None:
            # Instance norm has statistics for each sample, and keeps their mean.
            new = new.flatten(1).mean(0) if new.shape[0] > 1 else new.flatten()
            running.copy_(widened(running.detach()) * (1 - a.momentum) + new * a.momentum)


def _updates_running_stats(a: Args) -> bool:
    return bool(_statistics_dims(a)) and (a.running_mean is not None or a.running_var is not None)


def _without_running(op: Any, a: Args) -> Any:
    return op(**{**vars(a), "running_mean": None, "running_var": None})


def _register_running_stats_rewrite(op: Any) -> None:
    @rewrite_for(op)
    def with_visible_writes(a: Args) -> Any:
        """Updates the running statistics with explicit in-place ops, because the op's schema hides those writes."""
        if not _updates_running_stats(a):
            return NotImplemented
        dims = _statistics_dims(a)
        if not a.input.numel():
            return _without_running(op, a)
        if any(split.ways > 1 for d in dims for split in a.input.sharding.splits[d]):
            x, mean, variance = _standardised(a.input, dims, a.eps)
            result = _affine(x, a)
        else:
            result = _without_running(op, a)
            variance, mean = torch.var_mean(widened(a.input.detach()), dims, correction=0, keepdim=True)
        _update_running_stats(a, mean, variance)
        return result


_register_running_stats_rewrite(aten.batch_norm.default)
_register_running_stats_rewrite(aten.instance_norm.default)


@rule_for(aten.batch_norm.default, aten.instance_norm.default)
def channel_norm(call: Call) -> Factoring:
    def across(a: Args) -> Any:
        return _affine(_standardised(a.input, _statistics_dims(a), a.eps)[0], a)

    dims = range(call.x.ndim)
    factors = {call.x: dims, **{operand: [1] for operand in call.operands[1:]}}
    return Factoring(factors, [dims], when_split=[(_statistics_dims(call.args), across)])


@rewrite_for(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
@rewrite_for(aten._native_batch_norm_legit.no_stats)
def native_batch_norm(a: Args) -> Any:
    a = Args(**{"running_mean": None, "running_var": None, **vars(a)})
    dtype = next(t for t in (a.weight, a.running_mean, a.input) if t is not None).dtype
    if not _statistics_dims(a):
        result = torch.batch_norm(a.input, a.weight, a.bias, a.running_mean, a.running_var, False, 0.0, a.eps, False)
        if a.input.device.type == "cpu":
            return result, *(a.input.new_zeros(0, dtype=dtype) for _ in range(2))
        return result, a.running_mean.clone(), (a.running_var + a.eps).rsqrt()
    x, mean, variance = _standardised(a.input, _statistics_dims(a), a.eps)
    _update_running_stats(a, mean, variance)
    saved = (t.detach().flatten() for t in (mean, (variance + a.eps).rsqrt()))
    return _affine(x, a), *(t.to(dtype) if a.input.device.type == "cpu" else t for t in saved)


@rewrite_for(aten._batch_norm_with_update.default)
def batch_norm_with_update(a: Args) -> Any:
    return *native_batch_norm(a), a.input.new_zeros(0, dtype=torch.uint8)


def _in_groups(a: Args, groups: int) -> tuple[Any, Any, Any]:
    x, mean, variance = _standardised(a.input.unflatten(1, (groups, -1)), [*range(2, a.input.ndim + 1)], a.eps)
    return _affine(x.flatten(1, 2), a), mean.flatten(1), variance.flatten(1)


def _by_groups(call: Call, across: Expansion, **options: Any) -> Factoring:
    dims = range(call.x.ndim)
    factors = {call.x: dims, **{operand: [1] for operand in call.operands[1:]}}
    results: list[Sequence[Factor]] = [dims, *[[0, None]] * (len(call.results) - 1)]
    whole = dims[1:] if 0 in call.x.shape else ()
    return Factoring(factors, results, whole=whole, when_split=[(dims[1:], across)], **options)


@rule_for(aten.group_norm)
def group_norm(call: Call) -> Factoring:
    return _by_groups(call, lambda a: _in_groups(a, a.num_groups)[0])


@rule_for(aten.native_group_norm.default)
def native_group_norm(call: Call) -> Factoring | None:
    def across(a: Args) -> Any:
        result, mean, variance = _in_groups(a, a.group)
        if result.requires_grad and not mean.requires_grad:
            # In PyTorch, the statistics require a gradient even if only the weight does. Their gradient is zero.
            nothing = sum(t[:0].sum() for t in (a.weight, a.bias) if t is not None)
            mean, variance = mean + nothing, variance + nothing
        return result, *(t.to(call.results[1].dtype) for t in (mean, (variance + a.eps).rsqrt()))

    if call.x.shape[:2] != (call.args.N, call.args.C):
        return None
    return _by_groups(call, across, local=lambda solution: call.replace(N=solution.local_shape(call)[0]))

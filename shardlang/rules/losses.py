"""Losses. A mean divides the whole sum by the whole count, and over split classes no logits move."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardlang.rules.factoring import Args, Call, Factor, Factoring, Operand, trailing
from shardlang.rules.reductions import widened
from shardlang.rules.table import aten, ops_named, rule_for

NONE, MEAN, SUM = range(3)


def _reduced(call: Call, factors: Mapping[Operand, Sequence[Factor]], batch: Sequence[Factor]) -> Factoring:
    """A loss with one term for each index of `batch`, which `reduction` keeps, sums or averages."""

    def from_terms(a: Args) -> Any:
        terms = call.op(*{**vars(a), "reduction": NONE}.values())
        return terms.mean() if a.reduction == MEAN else terms.sum()

    if call.args.reduction == NONE:
        return Factoring(factors, [batch])
    return Factoring(factors, [[]], when_split=[(batch, from_terms)])


@rule_for(*ops_named("mse_loss smooth_l1_loss huber_loss soft_margin_loss"))
@rule_for(aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits)
def elementwise_loss(call: Call) -> Factoring:
    factors = {operand: trailing(operand.ndim) for operand in call.operands}
    return _reduced(call, factors, trailing(max(operand.ndim for operand in call.operands)))


@rule_for(aten.multi_margin_loss, aten.multilabel_margin_loss)
def margin_loss(call: Call) -> Factoring:
    x, target = call.operands[:2]
    if x.ndim < 2 or not target.ndim:
        return Factoring({}, [[None] * call.out.ndim])
    return _reduced(call, {x: ["n", None], target: ["n", None][: target.ndim]}, ["n"])


@rule_for(aten.cross_entropy_loss, aten.nll_loss_nd, aten.nll_loss, aten.nll_loss2d)
def class_loss(call: Call) -> Factoring:
    x, target, *weight = call.operands
    dim = min(1, x.ndim - 1)
    dims: list[Factor] = ["class" if d == dim else d for d in range(x.ndim)]
    batch = [factor for factor in dims if factor != "class"]
    soft = target.dtype.is_floating_point

    def mean_of_sum(a: Args) -> Any:
        if a.reduction != MEAN:
            return NotImplemented
        total = call.op(**{**vars(a), "reduction": SUM})
        return (total / _count(a, dim)).to(call.out.dtype)

    def across_classes(a: Args) -> Any:
        losses = _losses(a, dim, logits=call.op.overloadpacket is aten.cross_entropy_loss)
        if a.reduction != NONE:
            losses = losses.sum() / _count(a, dim) if a.reduction == MEAN else losses.sum()
        return losses.to(call.out.dtype)

    return Factoring(
        {x: dims, target: dims if soft else batch or [None] * target.ndim, **{w: ["class"] for w in weight}},
        [batch if call.args.reduction == NONE else []],
        whole=["class"] if not soft and target.ndim != len(batch) else (),
        when_split=[(["class"], across_classes), (batch, mean_of_sum)],
    )


def _target_weights(a: Args) -> tuple[Any, Any]:
    """The class indices with ignored ones set to 0, and what each counts for."""
    ignored = a.target == a.ignore_index
    classes = a.target.long().masked_fill(ignored, 0)
    if a.weight is None:
        return classes, ~ignored
    weights = torch.embedding(a.weight.unsqueeze(1), classes).squeeze(-1)
    return classes, weights.masked_fill(ignored, 0)


def _count(a: Args, dim: int) -> Any:
    if a.target.is_floating_point():
        return a.self.numel() // a.self.shape[dim]
    return _target_weights(a)[1].sum()


def _losses(a: Args, dim: int, logits: bool) -> Any:
    """The loss of each target, from sums over the classes: -log p is `log_total - x`."""
    x, smoothing = widened(a.self), getattr(a, "label_smoothing", 0.0)
    log_total = 0.0
    if logits:
        x = x - x.detach().amax(dim, True)
        log_total = x.exp().sum(dim).log()

    def weighted(probabilities: Any) -> Any:
        if a.weight is not None:
            probabilities = probabilities * a.weight.reshape(-1, *[1] * (x.ndim - dim - 1))
        return log_total * probabilities.sum(dim) - (probabilities * x).sum(dim)

    uniform = smoothing / x.shape[dim]
    if a.target.is_floating_point():
        return weighted(a.target * (1 - smoothing) + uniform)
    classes, weights = _target_weights(a)
    losses = log_total - x.gather(dim, classes.unsqueeze(dim)).squeeze(dim)
    if a.weight is not None:
        losses = losses * weights
    if smoothing:
        losses = losses * (1 - smoothing) + weighted(torch.full_like(x, uniform))
    return losses.masked_fill(a.target == a.ignore_index, 0)

"""Losses. A mean is the global sum over the global count. If classes are split, the logits are never gathered."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from shardlang.rules.factoring import Args, Call, Factor, Factoring, Operand, trailing
from shardlang.rules.pointwise import pointwise
from shardlang.rules.reductions import widened, with_gradient_of
from shardlang.rules.table import aten, local_op, meta_kernel_for, ops_named, rewrite_for, rule_for, stand_in_for

NONE, MEAN, SUM = range(3)


def _reduced(call: Call, factors: Mapping[Operand, Sequence[Factor]], batch: Sequence[Factor]) -> Factoring:
    """The rule for a loss with one term for each index of `batch`, which `reduction` keeps, sums or averages."""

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


@local_op("(Tensor self) -> Tensor")
def checked_variance(variance: torch.Tensor) -> torch.Tensor:
    if not variance.is_meta and (variance < 0).any():
        raise ValueError("var has negative entry/entries")
    return variance.clone()


rule_for(checked_variance)(pointwise)


@stand_in_for(F.gaussian_nll_loss)
def gaussian_nll(input: Any, target: Any, var: Any, full: bool, eps: float, reduction: str) -> Any:
    """PyTorch's version reads the variances to validate them, which cannot be traced. Here each rank checks its own."""
    if not isinstance(var, torch.Tensor):
        var = torch.full_like(input, var)
    elif var.shape == input.shape[:-1] != input.shape:
        var = var.unsqueeze(-1)
    if var.ndim != input.ndim or sum(m for n, m in zip(input.shape, var.shape) if n != m) > 1:
        raise ValueError("var is of incorrect size")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not valid")
    var = with_gradient_of(checked_variance(var.detach()).clamp_min(eps), var)
    losses = 0.5 * (var.log() + (input - target) ** 2 / var)
    losses = losses + 0.5 * math.log(2 * math.pi) if full else losses
    return losses if reduction == "none" else getattr(losses, reduction)()


@meta_kernel_for("ctc_loss")
def ctc_shapes(a: Args) -> Any:
    if a.log_probs.ndim not in (2, 3):
        raise RuntimeError(f"log_probs must have 2 or 3 dimensions, but has {a.log_probs.ndim}")
    losses = a.log_probs.sum((0, -1))
    if {a.input_lengths.numel(), a.target_lengths.numel()} != {losses.numel()}:
        raise RuntimeError("input_lengths and target_lengths must be of size batch_size")
    return losses if a.reduction == NONE else losses.sum()


@rewrite_for(aten.ctc_loss.IntList)
def ctc_with_tensors(a: Args) -> Any:
    """Converts the lists of lengths to tensors, so that they can be split with the batch."""
    lengths = {name: torch.tensor(getattr(a, name), dtype=torch.int64) for name in ("input_lengths", "target_lengths")}
    return aten.ctc_loss.Tensor(**{**vars(a), **lengths})


@rewrite_for(aten.ctc_loss.Tensor)
def ctc_with_padded_targets(a: Args) -> Any:
    if a.targets.ndim != 1:
        return NotImplemented
    lengths, count = a.target_lengths.to(a.targets.device).reshape(-1, 1), len(a.targets)
    places = lengths.cumsum(0) - lengths + torch.arange(count, device=lengths.device)
    return aten.ctc_loss.Tensor(**{**vars(a), "targets": a.targets[places.clamp_max(count - 1)]})


@rule_for(aten.ctc_loss.Tensor)
def ctc(call: Call) -> Factoring:
    def from_terms(a: Args) -> Any:
        if a.reduction != MEAN:
            return NotImplemented
        terms = call.op(**{**vars(a), "reduction": NONE})
        return (terms / a.target_lengths.to(terms).clamp_min(1)).mean()

    x, targets, *lengths = call.operands
    if x.ndim != 3 or any(operand.ndim != 1 for operand in lengths):
        return Factoring({}, [[None] * call.out.ndim])
    factors: dict[Operand, list[Factor]] = {x: [None, "n", None], targets: ["n", None]}
    factors |= {operand: ["n"] for operand in lengths}
    return Factoring(factors, [["n"] * call.out.ndim], when_split=[(["n"], from_terms)])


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
        # The kernel would round each rank's total to half precision, where it may also overflow.
        half = call.out.dtype.itemsize < 4
        total = call.op(**{**vars(a), "reduction": NONE if half else SUM})
        total = widened(total).sum() if half else total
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


def target_weights(a: Args) -> tuple[Any, Any]:
    """The class indices, with ignored ones set to 0, and the weight of each target in the loss."""
    ignored = a.target == a.ignore_index
    classes = a.target.long().masked_fill(ignored, 0)
    if a.weight is None:
        return classes, ~ignored
    weights = torch.embedding(a.weight.unsqueeze(1), classes).squeeze(-1)
    return classes, weights.masked_fill(ignored, 0)


def _count(a: Args, dim: int) -> Any:
    if a.target.is_floating_point():
        return a.self.numel() // a.self.shape[dim]
    return widened(target_weights(a)[1]).sum()


def _losses(a: Args, dim: int, logits: bool) -> Any:
    """The unreduced loss, computed with reductions over the classes so that they may be split.

    For logits, `-log p = log_total - x`.
    """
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
        return weighted(widened(a.target) * (1 - smoothing) + uniform)
    classes, weights = target_weights(a)
    losses = log_total - x.gather(dim, classes.unsqueeze(dim)).squeeze(dim)
    if a.weight is not None:
        losses = losses * weights
    if smoothing:
        losses = losses * (1 - smoothing) + weighted(torch.full_like(x, uniform))
    return losses.masked_fill(a.target == a.ignore_index, 0)

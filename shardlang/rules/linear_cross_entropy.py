"""`F.linear_cross_entropy` in chunks: it stays split by row and by class, and never holds all its logits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from shardlang.graph.flops import Flops, flop_formula_for, product_flops
from shardlang.graph.per_rank import Positions
from shardlang.language.chunks import Split, Splits
from shardlang.rules.factoring import Args, Assignment, Call, Factor, Factoring, Local, Operand, Solution
from shardlang.rules.losses import target_weights
from shardlang.rules.reductions import widened
from shardlang.rules.table import local_op, rule_for, stand_in_for

Tensor = torch.Tensor


@local_op(
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, int ignore_index, bool retain,"
    " int? chunk, str? method, str policy, ScalarType? dtype) -> Tensor"
)
def summed_losses(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    retain: bool,
    chunk: int | None,
    method: str | None,
    policy: str,
    dtype: torch.dtype | None,
) -> Tensor:
    """PyTorch's own kernel on a rank's rows. It finds the gradients in forward, and so computes the logits once."""
    options = torch.nn.LinearCrossEntropyOptions(retain, chunk, method, policy, dtype)  # type: ignore[arg-type]
    keywords: dict[str, Any] = {"linear_bias": bias, "weight": class_weight, "ignore_index": ignore_index}
    return widened(F.linear_cross_entropy(x, weight, target, reduction="sum", options=options, **keywords))


@rule_for(summed_losses)
def by_rows(call: Call) -> Factoring:
    return Factoring({call.args.x: ["row", None], call.args.target: ["row"]}, [[]], opaque=True)


class _LogitStatistics(torch.autograd.Function):
    """For each row, the log-sum-exp of its logits and its target's logit. Backward computes the logits again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, rows: int) -> Any:
        totals = widened(x.new_full((len(x), 1), -math.inf))
        picked = torch.zeros_like(totals)
        for part, logits in _chunks(x, weight, bias, rows):
            totals[part] = logits.logsumexp(1, True)
            picked[part] = logits.gather(1, target[part].clamp_min(0)).masked_fill_(target[part] < 0, 0)
        ctx.save_for_backward(x, weight, bias, target, totals)
        ctx.rows = rows
        return totals, picked

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_totals: Tensor, of_picked: Tensor) -> Any:  # type: ignore[override, unused-ignore]
        x, weight, bias, target, totals = ctx.saved_tensors
        of_x, of_weight, of_bias = (
            torch.zeros_like(t, dtype=x.dtype if t is x else totals.dtype) if needed else None
            for t, needed in zip((x, weight, bias), ctx.needs_input_grad)
        )
        for part, logits in _chunks(x, weight, bias, ctx.rows):
            # A rank whose logits are all -inf has no share of the total.
            shares = logits.sub_(totals[part].nan_to_num(math.nan, math.inf, 0)).exp_().mul_(of_totals[part])
            shares.scatter_add_(1, target[part].clamp_min(0), of_picked[part].masked_fill(target[part] < 0, 0))
            of_logits = shares.to(x.dtype)
            if of_x is not None:
                of_x[part] = of_logits @ weight
            if of_weight is not None:
                of_weight += of_logits.T @ x[part]
            if of_bias is not None:
                of_bias += shares.sum(0)
        return of_x, of_weight, of_bias, None, None


def _chunks(x: Tensor, weight: Tensor, bias: Tensor | None, rows: int) -> Iterator[tuple[slice, Tensor]]:
    for start in range(0, len(x), rows) if len(weight) and not x.is_meta else ():
        part = slice(start, start + rows)
        yield part, widened(F.linear(x[part], weight, bias))


@local_op(
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, int? chunk, str? method, int parts, Tensor? positions)"
    " -> (Tensor, Tensor)"
)
def logit_statistics(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    chunk: int | None,
    method: str | None,
    parts: int,
    positions: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Both results have a column for each of the `parts` ranks that share the classes, and a rank makes its own."""
    places = torch.arange(len(weight), device=x.device) if positions is None else positions
    # By default, a chunk's logits are about half as large as `x`.
    rows = chunk or max(1, x.numel() // max(2 * len(weight), 1) if method else len(x))
    totals, picked = _LogitStatistics.apply(x, weight, bias, places.index_select(0, target).unsqueeze(1), rows)
    return F.pad(totals, (0, parts - 1), value=-math.inf), F.pad(picked, (0, parts - 1))


@rule_for(logit_statistics)
def by_rows_and_classes(call: Call) -> Factoring:
    a = call.args
    factors: dict[Operand, list[Factor]] = {a.x: ["row", None], a.weight: ["class", None], a.target: ["row"]}
    factors |= {a.bias: ["class"]} if a.bias else {}

    def arrange(splits: Assignment) -> list[list[Splits]] | None:
        columns = tuple(Split(split.axis, split.ways) for split in splits.get("class", ()))
        return None if a.parts % _ways(columns) else [[splits.get("row", ()), columns]] * 2

    def local(solution: Solution) -> Local:
        classes = solution.splits.get("class", ())
        return call.replace(parts=a.parts // _ways(classes), positions=Positions(a.weight.shape[0], classes))

    return Factoring(factors, [["row", None]] * 2, weight=a.weight, arrange=arrange, local=local, opaque=True)


@flop_formula_for(summed_losses)
def _flops(x: Tensor, weight: Tensor, *_: Any) -> Flops:
    return product_flops(len(x) * weight.numel(), x, weight)


@flop_formula_for(logit_statistics)
def _flops_with_recomputation(x: Tensor, weight: Tensor, *_: Any) -> Flops:
    forward, backward = _flops(x, weight)
    return forward, backward + forward


def _ways(splits: Splits) -> int:
    return math.prod(split.ways for split in splits)


def linear_cross_entropy(
    x: Any,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any,
    weight: Any,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    options: Any,
) -> Any:
    """Covers the calls that PyTorch runs in chunks. The others are a `linear` and a `cross_entropy`, or an error."""
    if options is None or label_smoothing or target.dtype != torch.int64 or reduction not in ("mean", "sum", "none"):
        return NotImplemented
    if x.ndim != 2 or linear_weight.shape[1:] != x.shape[1:] or target.shape != x.shape[:1] or not x.numel():
        return NotImplemented
    if any(t is not None and (t.shape, t.dtype) != (linear_weight.shape[:1], x.dtype) for t in (linear_bias, weight)):
        return NotImplemented
    if linear_weight.dtype != x.dtype or (weight is not None and weight.requires_grad):
        return NotImplemented
    ignore_index = -100 if ignore_index is None else ignore_index
    classes, weights = target_weights(Args(target=target, weight=weight, ignore_index=ignore_index))
    # A tensor from an enclosing scope has no layout until an op has read it.
    parts = _ways(linear_weight.detach().sharding.splits[0])
    chunking = options.batch_chunk_size, options.chunking_method
    # A rank's sum may overflow float16, where the mean does not.
    if parts == 1 and reduction != "none" and x.dtype != torch.float16:
        given = (x, linear_weight, linear_bias, target, weight, ignore_index, options.allow_retain_graph, *chunking)
        losses = summed_losses(*given, options.acc_policy, options.acc_dtype)
    else:
        totals, picked = logit_statistics(x, linear_weight, linear_bias, classes, *chunking, parts, None)
        losses = ((totals.logsumexp(1) - picked.sum(1)) * weights).masked_fill(target == ignore_index, 0)
        losses = losses if reduction == "none" else losses.sum()
    return (losses / widened(weights).sum() if reduction == "mean" else losses).to(x.dtype)


if hasattr(F, "linear_cross_entropy"):
    stand_in_for(F.linear_cross_entropy)(linear_cross_entropy)

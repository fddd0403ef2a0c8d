"""Scaled dot-product attention, split by batch, by head or by query."""

from __future__ import annotations

import math
from typing import Any

import torch

from shardlang.graph.flops import Flops, attention_flops, flop_formula_for
from shardlang.language.chunks import Splits
from shardlang.rules.factoring import Args, Assignment, Call, Factoring, keeps_groups, trailing
from shardlang.rules.table import aten, expansion_for, rule_for

_attention = aten.scaled_dot_product_attention.default


@flop_formula_for(_attention)
def _flops(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, is_causal: bool = False, **_: Any
) -> Flops:
    """A fused kernel skips the scores that `is_causal` hides, and none that a mask does."""
    rows, columns = query.shape[-2], key.shape[-2]
    side = min(rows, columns)
    scores = side * (side + 1) // 2 + (rows - side) * columns if is_causal else rows * columns
    return attention_flops(math.prod(query.shape[:-2]) * scores, query, key, value)


def _grouped(a: Args) -> list[Any]:
    """Those of the key and the value that have several heads, but fewer than the query."""
    return [t for t in (a.key, a.value) if a.enable_gqa and t.shape[-3] not in (1, a.query.shape[-3])]


@expansion_for(_attention)
def repeat_heads(a: Args) -> Any:
    """Repeats the key and value heads, if the query's split would separate the heads of one GQA group."""
    if all(keeps_groups(a.query.sharding.splits[-3], t.shape[-3]) for t in _grouped(a)):
        return NotImplemented
    key, value = (t.repeat_interleave(a.query.shape[-3] // t.shape[-3], -3) for t in (a.key, a.value))
    return _attention(a.query, key, value, a.attn_mask, a.dropout_p, a.is_causal, scale=a.scale)


def _with_causal_mask(a: Args) -> Any:
    """Replaces `is_causal` with an explicit mask, because the kernel would number each rank's queries from 0."""
    if not a.is_causal:
        return NotImplemented
    rows, columns = (torch.arange(t.shape[-2], device=t.device) for t in (a.query, a.key))
    mask = rows[:, None] >= columns
    return _attention(a.query, a.key, a.value, mask, a.dropout_p, scale=a.scale, enable_gqa=a.enable_gqa)


@rule_for(_attention)
def attention(call: Call) -> Factoring:
    a = call.args
    head = trailing(1)[0]
    batch = [trailing(t.ndim - 2) for t in (a.query, a.key, a.value)]
    factors = {a.query: [*batch[0], "q", None], a.key: [*batch[1], None, None], a.value: [*batch[2], None, None]}
    if a.attn_mask is not None:
        factors[a.attn_mask] = [*trailing(a.attn_mask.ndim - 2), "q", None][-a.attn_mask.ndim :]
    result = [*trailing(call.out.ndim - 2), "q", None]

    def arrange(splits: Assignment) -> list[list[Splits]] | None:
        fits = all(keeps_groups(splits.get(head, ()), t.shape[-3]) for t in _grouped(a))
        return [[splits.get(factor, ()) for factor in result]] if fits else None

    sizes = dict(zip(result, call.out.shape))
    unbroadcast = {
        t: [f if n == sizes.get(f) or n != 1 else None for f, n in zip(fs, t.shape)] for t, fs in factors.items()
    }
    return Factoring(unbroadcast, [result], arrange=arrange, when_split=[(["q"], _with_causal_mask)])

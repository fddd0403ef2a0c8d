"""The rule of `scaled_dot_product_attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from shardlang.graph.flops import Flops, attention_flops, flop_formula_for
from shardlang.graph.per_rank import HeldRanges
from shardlang.rules.attention import heads
from shardlang.rules.attention.causal_rows import causal_rows
from shardlang.rules.factoring import Args, Call, Factor, Factoring, Local, Operand, Solution, trailing
from shardlang.rules.table import aten, expansion_for, rule_for

_attention = aten.scaled_dot_product_attention.default


@expansion_for(_attention)
def by_heads(a: Args) -> Any:
    def attend(query: Any, key: Any, value: Any, mask: Any) -> Any:
        return [_attention(query, key, value, mask, a.dropout_p, a.is_causal, scale=a.scale, enable_gqa=a.enable_gqa)]

    if a.enable_gqa and any(heads.separates_groups(a.query, t, -3) for t in (a.key, a.value)):
        key, value = (heads.head_for_each_query_head(a.query, t, -3) for t in (a.key, a.value))
        return attend(a.query, key, value, a.attn_mask)[0]
    if a.dropout_p or min(t.ndim for t in (a.query, a.key, a.value)) < 3:
        return NotImplemented
    if (rounds := heads.gather_rounds(a.query, a.key, a.value, -3, -2)) == 1:
        return NotImplemented
    return heads.in_rounds(attend, [(t, -3) for t in (a.query, a.key, a.value, a.attn_mask)], [-3], rounds)[0]


@rule_for(_attention)
def attention(call: Call) -> Factoring:
    a = call.args
    factors: dict[Operand, Sequence[Factor]] = {t: [*trailing(t.ndim - 2), None, None] for t in (a.key, a.value)}
    factors[a.query] = [*trailing(a.query.ndim - 2), "q", None]
    if a.attn_mask is not None:
        factors[a.attn_mask] = [*trailing(a.attn_mask.ndim - 2), "q", None][-a.attn_mask.ndim :]
    result = [*trailing(call.out.ndim - 2), "q", None]

    def local(solution: Solution) -> Local:
        splits = solution.splits.get("q", ())
        if not a.is_causal or all(split.ways == 1 for split in splits):
            return call.given
        # The op itself would number each rank's queries from 0.
        rows = HeldRanges(a.query.shape[-2], splits)
        return Local(causal_rows, (a.query, a.key, a.value, rows, a.dropout_p, a.scale))

    return heads.attention_factoring(factors, [result], dict(zip(result, call.out.shape)), trailing(1)[0], local=local)


def causal_scores(ranges: Sequence[tuple[int, int]], most: int) -> int:
    """How many scores the queries in `ranges` have, if each sees the keys up to its own, and at most `most` of them."""

    def up_to(rows: int) -> int:
        side = min(rows, most)
        return side * (side + 1) // 2 + (rows - side) * most

    return sum(up_to(stop) - up_to(start) for start, stop in ranges)


@flop_formula_for(_attention)
def _flops(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, is_causal: bool = False, **_: Any
) -> Flops:
    """A fused kernel skips the scores that `is_causal` hides, and none that a mask does."""
    if is_causal:
        return _causal_flops(query, key, value, [(0, query.shape[-2])])
    return attention_flops(math.prod(query.shape[:-1]) * key.shape[-2], query, key, value)


@flop_formula_for(causal_rows)
def _causal_flops(query: Any, key: Any, value: Any, ranges: Sequence[tuple[int, int]], *_: Any) -> Flops:
    return attention_flops(math.prod(query.shape[:-2]) * causal_scores(ranges, key.shape[-2]), query, key, value)

"""Variable-length attention over packed documents, as `torch.nn.attention.varlen` has it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardlang import compat
from shardlang.graph.flops import Flops, attention_flops, flop_formula_for
from shardlang.graph.per_rank import HeldRanges
from shardlang.rules.attention import heads
from shardlang.rules.attention.scaled_dot_product import causal_scores
from shardlang.rules.factoring import Args, Call, Factor, Factoring, Local, Operand, Solution
from shardlang.rules.table import expansion_for, rule_for


@expansion_for(compat.VARLEN_ATTENTION)
def by_heads(a: Args) -> Any:
    states = []

    def attend(query: Any, key: Any, value: Any) -> Any:
        *results, state = compat.varlen_attention(**{**vars(a), "query": query, "key": key, "value": value})
        states.append(state)
        return results

    if heads.separates_groups(a.query, a.key, -2):
        results = attend(a.query, *(heads.head_for_each_query_head(a.query, t, -2) for t in (a.key, a.value)))
    elif (rounds := heads.gather_rounds(a.query, a.key, a.value, -2, 0)) > 1:
        results = heads.in_rounds(attend, [(t, -2) for t in (a.query, a.key, a.value)], [-2, 0], rounds)
    else:
        return NotImplemented
    return *results, states[0]


@rule_for(compat.VARLEN_ATTENTION)
def varlen(call: Call) -> Factoring:
    a = call.args
    factors: dict[Operand, Sequence[Factor]] = {t: [*[None] * (t.ndim - 2), "h", None] for t in (a.key, a.value)}
    factors[a.query] = ["q", "h", None]
    from_cache = call.get("seqused_k") is not None or call.get("block_table") is not None

    def local(solution: Solution) -> Local:
        splits = solution.splits.get("q", ())
        rows = HeldRanges(a.query.shape[0], splits) if any(split.ways > 1 for split in splits) else None
        return Local(varlen_rows, (rows,), vars(a))

    # The third result is the state of a dropout that the op does not have. No caller gets it.
    results: list[list[Factor]] = [["q", "h", None], ["h", "q"], [None]]
    sizes = dict(zip(results[0], a.query.shape))
    return heads.attention_factoring(factors, results, sizes, "h", whole=["q"] * from_cache, local=local)


def _window(a: Args) -> Sequence[int]:
    return a.window_size or (-1, 0 if a.is_causal else -1)


def varlen_rows(ranges: Sequence[tuple[int, int]] | None, **arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The op for the queries in `ranges`, which `query` holds end to end, or for all. It reads no value on the host."""
    if ranges is None:
        return compat.varlen_attention(**arguments)
    a = Args(**arguments)
    left, right = _window(a)
    # The kernel aligns a document's last query with its last key. Blank queries let the real ones see further.
    blank = min(right, a.max_q) if right >= 0 else a.max_q if left >= 0 else 0
    outs, sums = [], []
    for query, (start, stop) in zip(a.query.split([stop - start for start, stop in ranges]), ranges):
        queries, keys = a.cu_seq_q, a.cu_seq_k
        if (left, right) != (-1, -1):
            queries, keys = _with_boundary(queries, keys, stop + blank)
        own = {
            "query": F.pad(query, (0, 0, 0, 0, 0, blank)) if blank else query,
            "cu_seq_q": queries.clamp(start, stop + blank) - start,
            "cu_seq_k": keys,
            "max_q": min(a.max_q, stop + blank - start),
        }
        out, lse, state = compat.varlen_attention(**{**arguments, **own})
        outs.append(out[: stop - start])
        sums.append(lse[:, : stop - start])
    return (torch.cat(outs), torch.cat(sums, 1), state) if len(outs) > 1 else (outs[0], sums[0], state)


def _with_boundary(queries: Tensor, keys: Tensor, row: int) -> tuple[Tensor, Tensor]:
    """The documents' offsets, after the document that holds a row is cut in front of it, in its queries and its keys.

    Every key stays in some document, since the kernel's backward leaves the gradients of any others uninitialised.
    """
    cut = queries[-1:].clamp(max=row)
    end = (queries < cut).sum().view(1)
    key_cut = torch.maximum(keys[end] - (queries[end] - cut), keys[(end - 1).clamp(min=0)])
    return torch.cat([queries, cut]).sort().values, torch.cat([keys, key_cut]).sort().values


@flop_formula_for(varlen_rows)
def _flops(ranges: Sequence[tuple[int, int]] | None, **arguments: Any) -> Flops:
    """An upper bound, since the documents' lengths are not known: each query sees as many keys as it can."""
    a = Args(**arguments)
    left, right = _window(a)
    most = min(a.max_k, left + right + 1) if min(left, right) >= 0 else a.max_k
    causal = right == 0 and a.max_q == a.max_k
    scores = causal_scores(ranges or [(0, len(a.query))], most) if causal else len(a.query) * most
    return attention_flops(a.query.shape[1] * scores, a.query, a.key, a.value)

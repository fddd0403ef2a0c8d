"""The ops into which `flex_attention` and `create_block_mask` are traced. `flex_kernels.py` explains their arguments.

`dims` has a string for each tensor that a score or mask function reads, with a letter for each dimension: `b`, `h` or
`q` if it is only ever indexed by that argument, and may be split as the query is; otherwise `_`.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardlang.graph.flops import Flops, attention_flops, flop_formula_for
from shardlang.language.chunks import ceil_div
from shardlang.rules.attention import flex_kernels as kernels
from shardlang.rules.attention import heads
from shardlang.rules.factoring import Args, Call, Factor, Factoring, Local, Operand
from shardlang.rules.table import expansion_for, local_op, rule, rule_for


def _factors(tensors: Sequence[Operand], dims: Sequence[str]) -> dict[Operand, Sequence[Factor]]:
    return {tensor: [None if letter == "_" else letter for letter in own] for tensor, own in zip(tensors, dims)}


@local_op(
    "(Tensor query, Tensor key, Tensor value, Tensor[] indices, Tensor? blocks, str score_mod, Tensor[] score_tensors, "
    "str mask_mod, Tensor[] mask_tensors, str settings, str[] dims) -> Tensor[]"
)
def flex_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> list[Tensor]:
    """Gives only the shapes of the results, and the flow of their gradients. Ranks call `flex_rows`."""
    *_, score_tensors, _, _, settings, _ = rest
    asked, wide = json.loads(settings), torch.promote_types(query.dtype, torch.float32)
    scores = sum(t.sum() for t in (query, key, *score_tensors) if t.requires_grad)
    out = query.new_empty(*query.shape[:3], value.shape[3]) + (scores + value.sum()).to(query.dtype)
    lse = query.new_empty(query.shape[:3], dtype=wide) + scores
    return [out, *[lse] * asked["lse"], *[lse.detach().clone()] * asked["max_scores"]]


@expansion_for(flex_attention)
def by_heads(a: Args) -> Any:
    tensors, count = [*a.score_tensors, *a.mask_tensors], len(a.score_tensors)

    def attend(query: Any, key: Any, value: Any, own_heads: Any, blocks: Any, *read: Any) -> Any:
        indices, modifications = [a.indices[0], own_heads, a.indices[2]], (a.score_mod, read[:count], a.mask_mod)
        return flex_attention(query, key, value, indices, blocks, *modifications, read[count:], a.settings, a.dims)

    if heads.separates_groups(a.query, a.key, 1):
        key, value = (heads.head_for_each_query_head(a.query, t, 1) for t in (a.key, a.value))
        return attend(a.query, key, value, a.indices[1], a.blocks, *tensors)
    if (rounds := heads.gather_rounds(a.query, a.key, a.value, 1, 2)) == 1:
        return NotImplemented
    operands = [(a.query, 1), (a.key, 1), (a.value, 1), (a.indices[1], 0), (a.blocks, 1)]
    read = [(tensor, dims.index("h") if "h" in dims else None) for tensor, dims in zip(tensors, a.dims)]
    return heads.in_rounds(attend, [*operands, *read], [1, 1, 1], rounds)


@rule_for(flex_attention)
def _flex_attention(call: Call) -> Factoring:
    a = call.args
    factors = _factors([a.query, a.key, a.value, *a.indices], ["bhq_", "bh__", "bh__", *"bhq"])
    factors |= _factors([*a.score_tensors, *a.mask_tensors], a.dims)
    factors |= _factors([a.blocks] if a.blocks else [], ["bhq_"])
    results: list[Sequence[Factor]] = [["b", "h", "q", None][: result.ndim] for result in call.results]
    local, sizes = Local(kernels.flex_rows, call.given.args[:-1]), dict(zip(results[0], a.query.shape))
    return heads.attention_factoring(factors, results, sizes, "h", weight=a.query, local=lambda _: local)


@flop_formula_for(kernels.flex_rows)
def _flops(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Flops:
    """An upper bound, since the blocks that the kernel skips follow from values."""
    return attention_flops(math.prod(query.shape[:3]) * key.shape[2], query, key, value)


@local_op("(Tensor[] indices, str source, Tensor[] tensors, int keys, int block_size, str[] dims) -> Tensor")
def blocks_of_mask(indices: list[Tensor], source: str, tensors: Any, keys: int, block_size: int, dims: Any) -> Tensor:
    """Gives only the shape of the result."""
    return indices[0].new_empty(*map(len, indices), ceil_div(keys, block_size), dtype=torch.int8)


@rule_for(blocks_of_mask)
def _blocks_of_mask(call: Call) -> Factoring:
    a, local = call.args, Local(kernels.blocks_of_mask, call.given.args[:-1])
    factors = _factors([*a.indices, *a.tensors], [*"bhq", *a.dims])
    return Factoring(factors, [["b", "h", "q", None]], weight=a.indices[2], local=lambda _: local)


blocks_of_tables = local_op("(Tensor queries, Tensor[] tables, int block_size, int columns) -> Tensor")(
    kernels.blocks_of_tables
)
rule(blocks_of_tables, "q, b h _, b h _ _, b h _, b h _ _ -> b h q _", weight="queries")

tables_of_blocks = local_op("(Tensor blocks, int block_size) -> Tensor[]")(kernels.tables_of_blocks)
rule(tables_of_blocks, "b h _ _ -> " + ", ".join(["b h _, b h _ _"] * 4))

kernels.flex_rows.runs_eagerly = kernels.blocks_of_mask.runs_eagerly = True  # type: ignore[attr-defined]

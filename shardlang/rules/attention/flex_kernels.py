"""What one rank runs for flex attention: the fused kernel on a GPU, and otherwise its dense equivalent.

A score or mask function arrives as the source that `tracing/flex/recording.py` wrote, with the tensors that it reads.
`indices` are the global indices of the rank's batch rows, heads and queries. `blocks` is `[batch, heads, queries, key
blocks]`, and says whether a query sees none, some or all of the keys in a block. With a row for each query, it can be
split wherever the queries are.
"""

from __future__ import annotations

import functools
import json
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from shardlang import compat

NONE, SOME, ALL = 0, 1, 2
_MOST_SCORES = 2**25
"""How many scores, or entries of a mask, the dense code makes at a time."""


def _index_under_vmap(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    """`x[index]` would read a scalar index as a number."""
    if not all(isinstance(item, Tensor | int) for item in index):
        return x[index]
    return torch.ops.aten.index.Tensor(x, [torch.as_tensor(item, device=x.device) for item in index])


@functools.lru_cache(maxsize=1024)
def _defined(source: str, fused: bool) -> Callable[..., Tensor]:
    scope: dict[str, Any] = {"torch": torch, "index": operator.getitem if fused else _index_under_vmap}
    exec(source, scope)
    return scope["modify"]


def _on_own_rows(source: str, tensors: Sequence[Tensor], indices: Sequence[Tensor], fused: bool) -> Any:
    """The user's function as one of `(score, b, h, q, kv)`, where `b`, `h` and `q` count the rank's own rows."""
    modify, index = _defined(source, fused), operator.getitem if fused else _index_under_vmap
    batches, heads, queries = indices

    def on_own_rows(score: Any, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return modify(score, index(batches, (b,)), index(heads, (h,)), index(queries, (q,)), kv, b, h, q, *tensors)

    return on_own_rows


def _for_all(function: Any, scores: Tensor | None, positions: Sequence[Tensor]) -> Tensor:
    """`function` for every combination of the four `positions`."""
    for dim in reversed(range(4)):
        function = torch.vmap(function, (None if scores is None else 0, *(0 if d == dim else None for d in range(4))))
    return function(scores, *positions)


def _in_tiles(sizes: Sequence[int], device: torch.device) -> list[list[Tensor]]:
    """The positions along batch, heads, queries and keys, for a few queries at a time."""
    b, h, q, kv = (torch.arange(n, device=device) for n in sizes)
    return [[b, h, rows, kv] for rows in q.split(max(1, _MOST_SCORES // max(1, len(b) * len(h) * len(kv))))]


def _merged(states: Tensor, dim: int, size: int) -> Tensor:
    """One state for each `size` entries along a dimension. A block that reaches past the end is never `ALL`."""
    n = states.shape[dim]
    size = min(size, n + 1)
    padded = F.pad(states, (0, 0) * (states.ndim - 1 - dim) + (0, -n % size)).unflatten(dim, (-1, size))
    return (padded.amax(dim + 1) > NONE).to(torch.int8) + (padded.amin(dim + 1) == ALL)


def blocks_of_mask(indices: list[Tensor], source: str, tensors: list[Tensor], keys: int, block_size: int) -> Tensor:
    """`blocks`, from a mask function."""
    mask = _on_own_rows(source, tensors, indices, fused=False)
    tiles = _in_tiles([*map(len, indices), keys], indices[0].device)
    return torch.cat([_merged(_for_all(mask, None, tile).to(torch.int8) * ALL, 3, block_size) for tile in tiles], 2)


def blocks_of_tables(queries: Tensor, tables: list[Tensor], block_size: int, columns: int) -> Tensor:
    """`blocks`, from a `BlockMask`'s counts and indices of partial blocks, and perhaps of full ones."""
    states = tables[0].new_zeros(*tables[0].shape, columns + 1, dtype=torch.int8)
    for state, counts, listed in zip((SOME, ALL), tables[::2], tables[1::2]):
        used = torch.arange(listed.shape[-1], device=listed.device) < counts.unsqueeze(-1)
        states = states.scatter(-1, torch.where(used, listed, columns).long(), state)
    return states[..., :columns].index_select(2, queries // block_size)


def tables_of_blocks(blocks: Tensor, block_size: int) -> list[Tensor]:
    """The eight tables of a `BlockMask`, in the order in which its constructor takes them."""
    states, tables = _merged(blocks, 2, block_size), []
    for side in (states, states.mT):
        for state in (SOME, ALL):
            chosen = (side == state).to(torch.int32)
            tables += [chosen.sum(-1), chosen.argsort(dim=-1, descending=True, stable=True)]
    return [table.to(torch.int32).contiguous() for table in tables]


def _within_blocks(mask: Any, blocks: Tensor, block_size: int, fused: bool) -> Any:
    """A rank's blocks of queries may straddle those of the user's tables, so the mask applies those tables exactly."""
    index = operator.getitem if fused else _index_under_vmap

    def within_blocks(score: None, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        state = index(blocks, (b % blocks.shape[0], h % blocks.shape[1], q, kv // block_size))
        return (state == ALL) | ((state == SOME) & mask(score, b, h, q, kv))

    return within_blocks


def has_fused_kernel(query: Tensor) -> bool:
    """The CPU's has no backward and no log-sum-exp."""
    return not query.is_cpu


def flex_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: list[Tensor],
    blocks: Tensor | None,
    score_mod: str,
    score_tensors: list[Tensor],
    mask_mod: str,
    mask_tensors: list[Tensor],
    settings: str,
) -> list[Tensor]:
    """The result, followed by those of the log-sum-exp and the largest scores that `settings`, in JSON, asks for."""
    s = types.SimpleNamespace(**json.loads(settings))
    fused = s.compiled and has_fused_kernel(query)
    score = _on_own_rows(score_mod, score_tensors, indices, fused)
    mask = _on_own_rows(mask_mod, mask_tensors, indices, fused)
    if blocks is not None:
        mask = _within_blocks(mask, blocks, s.block_size[1], fused)
    if not fused:
        out, lse, largest = _dense(query, key, value, score, mask, s.scale)
        return [out, *[lse] * s.lse, *[largest] * s.max_scores]
    block_mask = None
    if blocks is not None:
        lengths, tables = (query.shape[2], key.shape[2]), tables_of_blocks(blocks, s.block_size[0])
        block_mask = flex.BlockMask(lengths, *tables, tuple(s.block_size), lambda b, h, q, kv: mask(None, b, h, q, kv))  # type: ignore[call-arg, arg-type]
    elif len(key) != len(query):
        key, value = (t.expand(len(query), -1, -1, -1) for t in (key, value))
    request, grouped = flex.AuxRequest(lse=s.lse, max_scores=s.max_scores), query.shape[1] != key.shape[1]
    # PyTorch indexes by scalars through a torch function mode, and `compile=True` runs this with such modes off.
    with compat.with_torch_function():
        out, aux = _compiled(score_mod, mask_mod)(
            query, key, value, score, block_mask, s.scale, grouped, kernel_options=s.kernel_options, return_aux=request
        )
    return [out, *[aux.lse] * s.lse, *[aux.max_scores] * s.max_scores]


def _attend(*args: Any, **kwargs: Any) -> Any:
    return flex.flex_attention(*args, **kwargs)


@functools.cache
def _compiled(score_mod: str, mask_mod: str) -> Any:
    """Dynamo limits the recompiles of a code object, so each pair of functions gets one. Layers share it."""
    return torch.compile(types.FunctionType(_attend.__code__.replace(), globals()), fullgraph=True)


def _dense(query: Tensor, key: Tensor, value: Tensor, score: Any, mask: Any, scale: float) -> list[Tensor]:
    wide, results = torch.promote_types(query.dtype, torch.float32), []
    groups, keys, values = (key.shape[1], -1), key.to(wide).mT.unsqueeze(2), value.to(query.dtype).unsqueeze(2)
    tiles = _in_tiles([*query.shape[:3], key.shape[2]], query.device)
    for rows, tile in zip(query.split([len(tile[2]) for tile in tiles], 2), tiles):
        scores = (rows.to(wide).unflatten(1, groups) @ keys).flatten(1, 2) * scale
        scores = torch.where(_for_all(mask, None, tile), _for_all(score, scores, tile).to(wide), -math.inf)
        largest = scores.detach().amax(-1, keepdim=True)
        # A query that sees no key gives zeros.
        blind = largest == -math.inf
        scores = scores.masked_fill(blind, 0)
        weights = scores.softmax(-1).masked_fill(blind, 0).to(query.dtype)
        lse = scores.logsumexp(-1, keepdim=True).masked_fill(blind, -math.inf)
        results.append([(weights.unflatten(1, groups) @ values).flatten(1, 2), lse.squeeze(-1), largest.squeeze(-1)])
    return [torch.cat(parts, 2) for parts in zip(*results)]

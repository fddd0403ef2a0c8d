"""What runs in place of `flex_attention` and `create_block_mask` while a function is traced."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch.nn.attention import flex_attention as flex

from shardlang import compat
from shardlang.errors import refuse
from shardlang.language.chunks import ceil_div
from shardlang.rules.attention import flex as ops
from shardlang.rules.attention.heads import arange_like
from shardlang.tracing.builder import Trace
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.flex.recording import Recorded, record
from shardlang.tracing.lifting import lift


@attrs.define
class _Masks:
    """What one trace knows of block masks, each by the values of its tables."""

    made: dict[Any, Recorded] = attrs.Factory(dict)
    """The function from which the trace made each mask. A rank evaluates it for its own queries only."""
    blocks: dict[Any, Any] = attrs.Factory(dict)
    """Each mask's `blocks` for each layout of the queries, which all layers share."""


def _masks(trace: Trace) -> _Masks:
    return trace.probed.setdefault(_Masks, _Masks())


def _values(trace: Trace, tables: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(lift(trace, table).value for table in tables if table is not None)


def create_block_mask(
    trace: Trace,
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
) -> flex.BlockMask:
    """The whole tables that it returns are dead code, unless something other than `flex_attention` reads them."""
    device = torch.empty(0, device=device or trace.device).device
    sizes, keys = [int(B or 1), int(H or 1), int(Q_LEN)], int(KV_LEN)
    rows, columns = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    mask = record(trace, mask_mod, None, sizes, device)
    indices = [torch.arange(n, device=device) for n in sizes]
    blocks = ops.blocks_of_mask(indices, mask.source, mask.tensors, keys, columns, mask.dims)
    tables = ops.tables_of_blocks(blocks if separate_full_blocks else blocks.clamp(max=1), rows)
    if not separate_full_blocks:
        tables[2:4] = tables[6:8] = None, None
    _masks(trace).made[_values(trace, tables[:4])] = mask
    return flex.BlockMask((sizes[2], keys), *tables, (rows, columns), mask_mod)  # type: ignore[call-arg, arg-type]


def flex_attention(
    trace: Trace,
    query: Any,
    key: Any,
    value: Any,
    score_mod: Callable[..., Any] | None = None,
    block_mask: flex.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: flex.AuxRequest | None = None,
) -> Any:
    query, key, value = (_autocast(lift(trace, tensor)) for tensor in (query, key, value))
    _check_operands(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("Cannot specify both return_lse and return_aux.")
    request = return_aux or flex.AuxRequest(lse=return_lse)
    sizes, blocks, block_size = [int(n) for n in query.shape[:3]], None, list[int]()
    mask_mod: Any = flex.noop_mask
    # PyTorch's unfused implementation ignores a mask's tables, and its fused one skips the blocks that they leave out.
    compiled = trace.compiled or compat.called_through_compile()
    if block_mask is not None:
        # The cache guards the attributes that PyTorch's code reads, and not those that ours does.
        fields = block_mask.as_tuple()
        lengths, tables, (*block_size, mask_mod) = fields[:2], fields[2:6], fields[-3:]
        _check_mask(query, key, lengths, tables, block_size)
        blocks = _blocks(trace, query, int(key.shape[2]), tables, block_size) if compiled else None
    score = record(trace, score_mod or (lambda score, *_: score), query.dtype, sizes, query.device)
    mask = record(trace, mask_mod, None, sizes, query.device)
    settings = {
        "scale": query.shape[3] ** -0.5 if scale is None else float(scale),
        "compiled": compiled,
        "block_size": block_size,
        "lse": bool(request.lse),
        "max_scores": bool(request.max_scores),
        "kernel_options": kernel_options and dict(kernel_options),
    }
    indices = [torch.arange(n, device=query.device) for n in sizes]
    modifications = score.source, score.tensors, mask.source, mask.tensors
    out, *extra = ops.flex_attention(
        query, key, value, indices, blocks, *modifications, json.dumps(settings), score.dims + mask.dims
    )
    if return_aux is not None:
        return out, flex.AuxOutput(extra[0] if request.lse else None, extra[-1] if request.max_scores else None)
    return (out, extra[0]) if return_lse else out


def _autocast(tensor: Any) -> Any:
    device = tensor.device.type
    casts = torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if casts else tensor


def _check_operands(query: Any, key: Any, value: Any, enable_gqa: bool) -> None:
    given = ", ".join(f"{t.dtype} {list(t.shape)} on {t.device}" for t in (query, key, value))
    if any(t.ndim != 4 for t in (query, key, value)):
        need = "four dimensions each: batch, heads, length and width"
    elif key.shape[:3] != value.shape[:3] or query.shape[3] != key.shape[3] or key.shape[0] not in (1, query.shape[0]):
        need = "keys as wide as the queries, one value for each key, and the same batch"
    elif query.shape[1] % key.shape[1] if enable_gqa else query.shape[1] != key.shape[1]:
        need = "the same number of heads, or enable_gqa=True and key heads that divide the query's"
    elif any(t.device != query.device or (t.dtype != query.dtype and t.itemsize > 1) for t in (key, value)):
        need = "one dtype and one device"
    else:
        return
    raise refuse(f"flex_attention needs a query, a key and a value with {need}.", f"It got {given}.")


def _check_mask(query: Any, key: Any, lengths: Sequence[int], tables: Sequence[Any], block_size: list[int]) -> None:
    made, wanted = [*[1, 1, *tables[0].shape[:-1]][-2:], *lengths], [*query.shape[:3], key.shape[2]]
    fits = all(n in (1, m) for n, m in zip(made[:2], wanted)) and made[2:] == wanted[2:]
    # PyTorch's own mask that hides nothing has one huge block, and fits any lengths.
    if not fits and min(block_size) < 2**30:
        what = f"The block mask was made for a batch, heads, queries and keys of {made}, but is used with {wanted}."
        raise refuse(what, "Make it at the whole tensors' sizes. Each rank then takes its own part.")
    if tables[0].device != query.device:
        raise refuse(f"The block mask is on {tables[0].device}, but the query is on {query.device}.")


@unobserved
def _blocks(trace: Trace, query: Any, keys: int, tables: Sequence[Any], block_size: Sequence[int]) -> Any:
    """The mask as `flex_kernels.py` takes it, split as the query is."""
    masks, values = _masks(trace), _values(trace, tables)
    use = (values, query.sharding.splits[:3], tuple(map(int, query.shape[:3])), keys, *block_size)
    if use not in masks.blocks:
        tables = [table[(None,) * (3 + i % 2 - table.ndim)] for i, table in enumerate(tables) if table is not None]
        with trace:
            trace.outer_name = "flex_attention"
            b, h, q = (arange_like(query, dim) for dim in range(3))
        if (mask := masks.made.get(values)) is None:
            masks.blocks[use] = ops.blocks_of_tables(q, tables, block_size[0], ceil_div(keys, block_size[1]))
        else:
            b, h = (own if n > 1 else torch.arange(1, device=own.device) for own, n in zip((b, h), tables[0].shape))
            masks.blocks[use] = ops.blocks_of_mask([b, h, q], mask.source, mask.tensors, keys, block_size[1], mask.dims)
    return masks.blocks[use]

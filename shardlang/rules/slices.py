"""Slicing and concatenation. Along a split dimension they need no communication if they cut or join whole blocks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from shardlang.graph.per_rank import Extent
from shardlang.language import limits
from shardlang.language.chunks import Split, Splits
from shardlang.language.placement import proportions
from shardlang.rules.factoring import (
    Args,
    Assignment,
    Call,
    Expansion,
    Factor,
    Factoring,
    Local,
    Solution,
    keeps_groups,
)
from shardlang.rules.resplitting import LONG, scattered_evenly, sliced_evenly
from shardlang.rules.table import aten, rule_for


def _along(dim: int, ndim: int, splits: Assignment, own: Splits) -> list[Splits]:
    return [own if d == dim else splits.get(d, ()) for d in range(ndim)]


def _blocks_between(n: int, splits: Splits, start: int, stop: int) -> Splits | None:
    """The splits of the part [start, stop) of a dimension, if that part is made of whole blocks."""
    if not splits or (start, stop) == (0, n):
        return splits
    sizes = splits[0].block_sizes(n)
    edges = [0, *itertools.accumulate(sizes)]
    if len(splits) > 1 or start not in edges or stop not in edges:
        return None
    return (
        Split(splits[0].axis, splits[0].ways, proportions(splits[0].blocks[edges.index(start) : edges.index(stop)])),
    )


def _parts(call: Call, dim: int, spans: Sequence[tuple[int, int]], splits: Assignment) -> list[list[Splits]] | None:
    found = [_blocks_between(call.x.shape[dim], splits.get(dim, ()), *span) for span in spans]
    return None if None in found else [_along(dim, call.x.ndim, splits, own or ()) for own in found]


def _unless_whole_blocks(call: Call, dim: int, spans: Sequence[tuple[int, int]], step: int = 1) -> Expansion | None:
    """The expansion for slices that cut across the chunks of a split dimension."""
    n, splits = call.x.shape[dim], call.x.layout.splits[dim]
    if not splits or (step == 1 and all(_blocks_between(n, splits, *span) is not None for span in spans)):
        return None
    return lambda a: sliced_evenly(a.self, dim, spans, step)


def _clamped(index: int, n: int) -> int:
    """An end of a slice as `slice.indices` gives it, which would pin a symbolic size."""
    return max(index + n, 0) if index < 0 else min(index, n)


def _holds_whole_steps(n: int, splits: Splits, step: int) -> bool:
    """Whether a dimension is split, in equal chunks that `step` divides."""
    return bool(splits) and n > 0 and n % step == 0 and keeps_groups(splits, n // step)


@rule_for(aten.slice.Tensor)
def slice_(call: Call) -> Factoring:
    a, dims = call.args, range(call.x.ndim)
    dim = dims[a.dim]
    n = call.x.shape[dim]
    start, stop = _clamped(a.start or 0, n), n if a.end is None else _clamped(a.end, n)
    if a.step != 1 and start < a.step and stop == n and _holds_whole_steps(n, call.x.layout.splits[dim], a.step):
        # As in `x[..., 1::2]`, where each rank takes the same from its own chunk.
        every = Local(aten.slice.Tensor, (call.x, dim, start, None, a.step))
        return Factoring(
            {call.x: dims},
            [dims],
            linear=[call.x],
            arrange=lambda splits: [_along(dim, len(dims), splits, splits.get(dim, ()))],
            local=lambda _: every,
        )

    def local(solution: Solution) -> Local:
        if dim not in solution.splits:
            return call.given
        first, last = (Extent(end, _blocks_between(n, solution.splits[dim], 0, end) or ()) for end in (start, stop))
        return Local(aten.slice.Tensor, (call.x, dim, first, last))

    return Factoring(
        {call.x: dims},
        [dims],
        whole=[dim] if a.step != 1 or stop <= start else [],
        linear=[call.x],
        arrange=lambda splits: _parts(call, dim, [(start, stop)], splits),
        local=local,
        when_gathered=_unless_whole_blocks(call, dim, [(start, max(start, stop))], a.step),
    )


@rule_for(aten.split, aten.split_with_sizes, aten.chunk, aten.unsafe_split, aten.unsafe_chunk)
def split(call: Call) -> Factoring:
    dims = range(call.x.ndim)
    dim = dims[call.args.dim]
    spans = list(itertools.pairwise([0, *itertools.accumulate(result.shape[dim] for result in call.results)]))

    def local(solution: Solution) -> Local:
        sizes = [solution.local_shape(call, i)[dim] for i in range(len(spans))]
        return Local(aten.split_with_sizes.default, (call.x, sizes, dim))

    return Factoring(
        {call.x: dims},
        [dims] * len(spans),
        linear=[call.x],
        arrange=lambda splits: _parts(call, dim, spans, splits),
        local=local,
        when_gathered=_unless_whole_blocks(call, dim, spans),
    )


def _select_by_lookup(a: Args) -> Any:
    dim = a.dim % a.self.ndim
    shape = [1 if d == dim else n for d, n in enumerate(a.self.shape)]
    index = torch.full(shape, a.index % a.self.shape[dim], device=a.self.device)
    return a.self.gather(dim, index).squeeze(dim)


def _select_scatter_by_mask(a: Args) -> Any:
    n, dim = a.self.shape[a.dim], a.dim % a.self.ndim
    chosen = torch.arange(n, device=a.self.device) == a.index % n
    return torch.where(chosen.view(n, *[1] * (a.self.ndim - dim - 1)), a.src.unsqueeze(dim).to(a.self.dtype), a.self)


@rule_for(aten.select.int, aten.unbind.int)
def select(call: Call) -> Factoring:
    dims = range(call.x.ndim)
    dim = dims[call.args.dim]
    kept = [d for d in dims if d != dim]
    if call.op is aten.select.int and call.x.layout.splits[dim] and call.x.shape[dim] >= LONG:
        return Factoring({call.x: dims}, [kept], linear=[call.x], when_split=[([dim], _select_by_lookup)])
    return Factoring({call.x: dims}, [kept] * len(call.results), whole=[dim], linear=[call.x])


@rule_for(aten.slice_scatter, aten.select_scatter)
def scatter_back(call: Call) -> Factoring:
    base, part = call.operands
    dims = range(base.ndim)
    dim = dims[call.args.dim]
    factors = {base: dims, part: [d for d in dims if d != dim or part.ndim == base.ndim]}
    if part.ndim < base.ndim and base.shape[dim] >= LONG:
        return Factoring(factors, [dims], linear=call.operands, when_split=[([dim], _select_scatter_by_mask)])

    def evenly(a: Args) -> Any:
        return (
            scattered_evenly(a.self, a.src, dim, a.start, a.end, a.step) if part.ndim == base.ndim else NotImplemented
        )

    return Factoring(factors, [dims], whole=[dim], linear=call.operands, when_gathered=evenly)


@rule_for(aten.cat.default)
def cat(call: Call) -> Factoring:
    dims = range(call.out.ndim)
    dim = dims[call.args.dim]
    # A tensor of shape [0] may stand beside tensors of any shape, and adds nothing.
    parts = [operand for operand in call.operands if operand.ndim == len(dims)]

    def arrange(splits: Assignment) -> list[list[Splits]] | None:
        own = splits.get(dim, ())
        if own and len(parts) > 1:
            blocks = proportions(size for part in parts for size in own[0].block_sizes(part.shape[dim]))
            if len(own) > 1 or len(blocks) > limits.BLOCKS:
                return None
            own = (Split(own[0].axis, own[0].ways, blocks),)
        return [_along(dim, len(dims), splits, own)]

    return Factoring(dict.fromkeys(parts, dims), [dims], linear=call.operands, arrange=arrange)


@rule_for(aten.stack)
def stack(call: Call) -> Factoring:
    dims = range(call.x.ndim)
    result: list[Factor] = list(dims)
    result.insert(call.args.dim % call.out.ndim, None)
    return Factoring(dict.fromkeys(call.operands, dims), [result], linear=call.operands)

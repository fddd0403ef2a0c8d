"""Traces `masked_scatter` on a split batch without moving its source, as vision-language models need.

In general any rank's places may take any rank's part of the source. One read of the mask tells whether each rank's
places take exactly its own chunk, and the op is then local.
"""

from __future__ import annotations

import math
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.graph.nodes import Op, Ref, Value
from shardlang.graph.per_rank import Extent
from shardlang.language.layout import Layout
from shardlang.language.placement import ONE_BLOCK
from shardlang.rules.selected_rows import count_differs
from shardlang.rules.table import aten
from shardlang.tracing.builder import Trace
from shardlang.tracing.data_dependent.reads import may_read, values_of
from shardlang.tracing.lifting import lift
from shardlang.tracing.tracer import Tracer


def scatter_locally(trace: Trace, *operands: torch.Tensor) -> Any:
    """`x.masked_scatter(mask, source)`, or `NotImplemented` if some rank may need another's part of the source."""
    x, mask, source = (lift(trace, operand) for operand in operands)
    if trace.options.explicit or not may_read(trace, within=1) or not _may_be_local(trace, x, mask, source):
        return NotImplemented
    splits = source.sharding.splits[0]

    def by_rows(tracer: Tracer) -> Value:
        layout = Layout.whole(trace.mesh, tracer.ndim)
        for split in splits:
            layout = layout.with_split(0, split)
        return trace.convert(tracer.value, layout, f"masked_scatter: {tracer.sharding.change_to(layout)}")

    def add(name: str, target: Any, inputs: tuple[Value, ...], result: Value, *args: Any) -> Any:
        reaches = tuple(i for i, value in enumerate(inputs) if value.requires_grad and result.requires_grad)
        call: dict[str, Any] = {"name": name, "target": target, "args": args, "reaches": (reaches,)}
        trace.add(Op(inputs=inputs, outputs=(result,), source=trace.source, region=trace.region, **call))
        return Tracer.of(trace, result)

    pending = Layout.whole(trace.mesh, 0).with_kind([split.axis for split in splits], "P")
    repeats = math.prod(n for n, m in zip(x.shape[1:], mask.shape[1:]) if m == 1)
    sizes = repeats, Extent(source.shape[0], splits), math.prod(source.shape[1:])
    terms = Value((), torch.int64, mask.device, pending, False)
    misfits = add("count_differs", count_differs, (by_rows(mask),), terms, Ref(0), *sizes)
    all_fit = values_of(trace, (misfits == 0).value, "masked_scatter", assumed=True)
    with compat.plain_eager():
        if not all_fit:
            return NotImplemented
    inputs = by_rows(x), by_rows(mask), by_rows(source)
    flows = torch.is_grad_enabled() and any(value.requires_grad for value in inputs)
    result = attrs.evolve(inputs[0], requires_grad=flows)
    return add("masked_scatter", aten.masked_scatter.default, inputs, result, Ref(0), Ref(1), Ref(2))


def _may_be_local(trace: Trace, x: Tracer, mask: Tracer, source: Tracer) -> bool:
    """Whether the call is valid, and `x` and `source` are cut into one run of elements a rank, in the same order."""
    if not (x.ndim and source.ndim and mask.ndim == x.ndim):
        return False
    splits, selected = source.sharding.splits[0], trace.selections.pieces if trace.selections else {}
    return (
        any(split.ways > 1 for split in splits)
        and all(split.blocks == ONE_BLOCK for split in splits)
        and x.sharding.splits[0] == splits
        and not any(x.sharding.splits[1:])
        and not any(t.sharding.axes("V") or t.value in selected for t in (x, mask, source))
        and (mask.dtype, source.dtype, mask.device, source.device) == (torch.bool, x.dtype, x.device, x.device)
        and mask.shape[0] == x.shape[0]
        and all(m == 1 or m == n for n, m in zip(x.shape[1:], mask.shape[1:]))
    )

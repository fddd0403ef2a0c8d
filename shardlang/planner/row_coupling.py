"""The ways in which a row's part of a loss can depend on the rest of the batch, so that microbatches change it."""

from __future__ import annotations

import collections
from typing import Any

import torch

from shardlang.cache.trace_call import RankTrace
from shardlang.errors import Source
from shardlang.graph.flow import computed_from
from shardlang.graph.nodes import Graph, Op, Reshard, Value
from shardlang.graph.provenance import inputs_read
from shardlang.planner.batches import GlobalBatch
from shardlang.tracing.data_dependent.reads import makes_masks

_RANGES = ("arange", "linspace", "logspace", "eye")
_LOOKUPS = ("index", "index_row_by_row", "gather")
_FILLS = ("full", "full_like", "new_full", "fill", "scalar_tensor")


def reads_the_batch(traced: RankTrace, batch: GlobalBatch) -> bool:
    """Whether Python sees values of the batch, other than to assert something or to drop a mask that hides nothing."""
    return any(
        stage.taken or not inputs_read(stage.checked).union(stage.checked.outputs).isdisjoint(rows)
        for stage in traced.stages
        if stage.read.assumed is not True and not makes_masks(stage.read.source.file)
        for rows in [stage.checked.inputs[: len(batch.split)]]
    )


def depends_on_row_numbers(whole: Graph, one_row: Graph, batch: GlobalBatch) -> bool:
    """Whether the loss computes with the number of rows, or with a row's position other than to index the batch."""
    if _numbers(whole) != _numbers(one_row):
        return True
    alike = _ranges(one_row)
    positions = {value for key, value in _ranges(whole).items() if key not in alike}
    from_batch = computed_from(whole.nodes, whole.inputs[: len(batch.split)])
    for node in whole.nodes:
        looks_up = isinstance(node, Op) and node.name in _LOOKUPS and node.inputs[0] in from_batch
        if not positions.isdisjoint(node.inputs[:1] if looks_up else node.inputs):
            positions.update(node.outputs)
    return whole.outputs[0] in positions


def mixes_rows(graph: Graph) -> bool:
    """Whether ranks that have different rows exchange anything for the loss but its own sum, as batch norm does."""
    exchanged: set[Value] = set()
    mixed: set[Value] = set()
    for node in graph.nodes:
        if (isinstance(node, Reshard) and node.transfer.communicates) or not exchanged.isdisjoint(node.inputs):
            exchanged.update(node.outputs)
            if any(value.shape for value in node.outputs) or not mixed.isdisjoint(node.inputs):
                mixed.update(node.outputs)
    return graph.outputs[0] in mixed


def _ops(graph: Graph) -> list[Op]:
    return [node for node in graph.nodes if isinstance(node, Op)]


def _ranges(graph: Graph) -> dict[Any, Value]:
    """Each range of numbers that the graph makes, by its line, how many that line has made before, and its shape."""
    found, counts = {}, collections.Counter[Source]()
    for op in _ops(graph):
        if op.name in _RANGES:
            found[op.source, counts[op.source], op.outputs[0].shape] = op.outputs[0]
            counts[op.source] += 1
    return found


def _numbers(graph: Graph) -> set[Any]:
    """The Python numbers and constant scalars that the graph computes with."""
    found = set[Any]()
    for op in _ops(graph):
        computes = op.name in _FILLS or torch.Tag.pointwise in getattr(op.target, "tags", ())
        for arg in (*op.args, *dict(op.kwargs).values()):
            if isinstance(arg, torch.Tensor) and not arg.ndim and not arg.is_meta:
                found.add(repr(arg.item()))
            elif computes and type(arg) in (int, float) and op.outputs[0].dtype.is_floating_point:
                found.add((op.name, repr(arg)))
    return found

"""The sentences with which a plan points at waste."""

from __future__ import annotations

from shardlang.display.units import byte_size, tensor_name
from shardlang.graph.nodes import Op
from shardlang.graph.waste import RepeatedWork, WholeTensor


def fallback_note(op: Op) -> str:
    """Says that an op runs on gathered operands."""
    why = "" if op.fallback else f", whose rule cannot keep the split over {', '.join(op.gathered)}"
    return f"{op.name} at {op.source}{why}"


def waste_note(waste: RepeatedWork | WholeTensor) -> str:
    ranks = f"{waste.source}: every rank along {', '.join(waste.axes)}"
    if isinstance(waste, RepeatedWork):
        return f"{ranks} does the same work, which is {waste.share:.0%} of its FLOPs"
    return f"{ranks} holds the same {byte_size(waste.bytes)} of {tensor_name(waste.value.dtype, waste.value.shape)}"

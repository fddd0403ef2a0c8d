"""Changes of type that the user asks for: signatures, `reshard` and `reinterpret`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shardlang.graph.nodes import Value
from shardlang.graph.per_rank import Extent
from shardlang.language.chunks import Split, local_sizes
from shardlang.language.layout import Layout, resolve
from shardlang.language.types import Type
from shardlang.language.varying import varying_advice
from shardlang.tracing.builder import Trace
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.tracer import Tracer, View


def note_axes(trace: Trace, wanted: Type) -> None:
    for name, placement in wanted.entries:
        trace.named_axes.setdefault(trace.mesh.find(name) or name, set()).add(placement.kind)


@unobserved
def enforce(trace: Trace, x: Tracer, wanted: Type, subject: str, mismatch: str, parameter: bool = False) -> Tracer:
    """Reshards `x` to the type `wanted`.

    If that would convert to or from `V`, it raises `mismatch`, a format string that takes the two types. For a
    `parameter`, a split may become `V`.
    """
    note_axes(trace, wanted)
    value = x.value
    varying = [axis for name, p in wanted.entries if p.kind == "V" and (axis := trace.mesh.find(name))]
    if parameter:
        value = _chunks_as_pieces(trace, value, varying, subject)
    layout = resolve(wanted, value.layout, value.shape, subject)
    for axis in trace.mesh.axes:
        if (value.layout.kind(axis) == "V") != (layout.kind(axis) == "V"):
            what = mismatch.format(value.layout.type_on([axis]), layout.type_on([axis]))
            raise trace.error(what, varying_advice(axis, value.layout, layout))
    if value is not x.value:
        return Tracer.of(trace, convert(trace, value, layout, subject), owner=subject)
    if layout == value.layout:
        return x

    def again(base: Tracer) -> Tracer:
        return enforce(trace, base, wanted, subject, mismatch)

    return x.viewed(convert(trace, value, layout, subject), x.strides, View(again))


def convert(trace: Trace, value: Value, layout: Layout, subject: str, fix: str = "") -> Value:
    return trace.convert(value, layout, f"{subject}: {value.layout.change_to(layout)}", fix)


def _chunks_as_pieces(trace: Trace, value: Value, axes: Iterable[str], subject: str) -> Value:
    """Retypes as `V` each of `axes` that is the outermost split of a dimension, repeating until none is."""
    while outermost := [s[0].axis for s in value.layout.splits if s and s[0].axis in axes]:
        value = to_varying(trace, value, outermost[0], subject)
    return value


def to_varying(trace: Trace, value: Value, axis: str, reason: str) -> Value:
    """Retypes an `S`, `R` or `I` axis as `V`, so that each rank's chunk or copy becomes its piece."""
    kind, shape = value.layout.kind(axis), value.shape
    if kind == "I":
        value = convert(trace, value, value.layout.with_kind([axis], "R"), reason)
    if kind == "S":
        dim, split = value.layout.split(axis)
        if value.layout.splits[dim][0] != split:
            raise trace.error(*_not_outermost(axis, value.layout))
        shape = (*shape[:dim], trace.size_here(Extent(shape[dim], (split,))), *shape[dim + 1 :])
    return trace.step(value, [axis], value.layout.with_kind([axis], "V"), reason, shape=shape)


def _not_outermost(axis: str, layout: Layout) -> tuple[str, str]:
    return f"{layout} cannot be read as <{axis}: V>.", varying_advice(axis, layout, layout.with_kind([axis], "V"))


def to_split(trace: Trace, value: Value, dim: int, split: Split, size: int, reason: str) -> Value:
    """Retypes the `V` pieces along an axis as the chunks of dimension `dim`, whose global size is `size`."""
    expected = trace.size_here(Extent(size, (split,))) if local_sizes(size, (split,)) else None
    if expected != value.shape[dim]:
        raise trace.error(
            f"Rank {trace.coords[split.axis]} along {split.axis!r} holds {value.shape[dim]} of dimension {dim}, "
            + (
                f"but the chunk rule gives it {expected} of {size}."
                if expected is not None
                else f"but the blocks do not divide {size}."
            )
        )
    shape = (*value.shape[:dim], size, *value.shape[dim + 1 :])
    return trace.step(value, [split.axis], value.layout.with_split(dim, split, outermost=True), reason, shape=shape)


def to_pending(trace: Trace, value: Value, axes: Sequence[str], reason: str) -> Value:
    """Retypes the `V` pieces along `axes` as the terms of a `P` sum."""
    return trace.step(value, axes, value.layout.with_kind(axes, "P"), reason)


def reinterpret(trace: Trace, x: Tracer, wanted: Type, size: int | None) -> Tracer:
    note_axes(trace, wanted)
    value = x.value
    resolve(
        Type(e for e in wanted.entries if e[1].blocks == (1,)),
        value.layout.with_kind(trace.mesh.axes, "I"),
        value.shape,
        "The value",
    )
    entries = [(axis, p) for name, p in wanted.entries if (axis := trace.mesh.find(name)) and p.kind != "*"]
    value = _chunks_as_pieces(trace, value, [axis for axis, p in entries if p.kind == "V"], "reinterpret")
    splits: list[Split] = []
    dims = set()
    for axis, placement in entries:
        have = value.layout.placement(axis)
        if placement.kind == "S":
            placement = type(placement)("S", placement.dim % len(value.shape), placement.blocks)
        if have == placement:
            continue
        if placement.kind == "V" and have.kind in "IRS":
            value = to_varying(trace, value, axis, "reinterpret")
        elif (have.kind, placement.kind) == ("V", "P"):
            value = to_pending(trace, value, [axis], "reinterpret")
        elif (have.kind, placement.kind) == ("V", "S"):
            splits.append(Split(axis, trace.mesh.size(axis), placement.blocks))
            dims.add(placement.dim)
        else:
            raise trace.error(
                f"reinterpret cannot read <{axis}: {have}> as <{axis}: {placement}>.",
                "It goes from V to P or S, and from S, R or I to V. For the same value in another layout use "
                "sl.reshard, and to combine pieces use sl.all_reduce or sl.all_gather.",
            )
    if splits and (size is None or len(dims) > 1):
        advice = "No rank can tell it from its own piece. Pass size=, and take one dimension at a time."
        raise trace.error("reinterpret from V to S needs the global size of the dimension.", advice)
    for depth, split in reversed(list(enumerate(splits))):
        outer = trace.size_here(Extent(size or 0, tuple(splits[:depth])))
        value = to_split(trace, value, min(dims), split, outer, "reinterpret")
    return Tracer.of(trace, value)

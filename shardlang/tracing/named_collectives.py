"""Traces the named collectives. Each retypes the `V` pieces as `S` or `P`, reshards them, and retypes the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang.graph.nodes import Op, Ref, Value
from shardlang.graph.per_rank import Held
from shardlang.language.chunks import Split, local_sizes
from shardlang.language.layout import Layout
from shardlang.rules.reductions import with_gradient_of
from shardlang.tracing.builder import Trace
from shardlang.tracing.retyping import to_pending, to_split, to_varying
from shardlang.tracing.tracer import Tracer


def present(trace: Trace, names: Sequence[str]) -> list[str]:
    """Records `names` as used by a collective, and returns those that the mesh has, in the order given."""
    for name in names:
        trace.named_axes.setdefault(trace.mesh.find(name) or name, set()).add("collective")
    return [axis for name in names if (axis := trace.mesh.find(name))]


def require_varying(trace: Trace, name: str, x: Tracer, axes: Sequence[str]) -> None:
    for axis in axes:
        if x.sharding.kind(axis) != "V":
            raise trace.error(
                f"sl.{name} takes a value that is <{axis}: V>, but got {x.sharding.type_on([axis])}.",
                f'This is one value, not a piece on each rank. Change its layout with sl.reshard(..., "<{axis}: I>").',
            )


def copied_if_returned(trace: Trace, x: Tracer) -> Tracer:
    """What a collective over one rank starts from. It costs nothing, unless a result would share the memory of `x`."""
    before, after = x.value, attrs.evolve(x.value, requires_grad=x.value.requires_grad and torch.is_grad_enabled())
    call: dict[str, Any] = {"name": "alias", "target": torch.ops.aten.alias.default, "args": (Ref(0),), "copies": True}
    reaches = ((0,) * after.requires_grad,)
    trace.add(Op(inputs=(before,), outputs=(after,), reaches=reaches, source=trace.source, region=trace.region, **call))
    return Tracer.of(trace, after)


def _splits(trace: Trace, axes: Sequence[str]) -> list[Split]:
    return [Split(axis, trace.mesh.size(axis)) for axis in axes]


def _joined(trace: Trace, value: Value, axes: Sequence[str], dim: int, reason: str) -> Value:
    """Retypes equal `V` pieces as the chunks of one tensor that is split on `dim`."""
    for split in reversed(_splits(trace, axes)):
        value = to_split(trace, value, dim, split, value.shape[dim] * split.ways, reason)
    return value


def _scattered(trace: Trace, value: Value, axes: Sequence[str], dim: int, reason: str) -> Tracer:
    """Reshards `value` so that `axes` split `dim`, and retypes each rank's chunk as a `V` piece."""
    layout = value.layout
    for split in reversed(_splits(trace, axes)):
        layout = layout.with_split(dim, split, outermost=True)
    if local_sizes(value.shape[dim], layout.splits[dim]) is None:
        # Another axis cuts this dimension block by block, and its blocks do not divide the new chunks.
        for split in layout.splits[dim][len(axes) :]:
            layout = layout.with_split(dim, Split(split.axis, split.ways))
    value = trace.convert(value, layout, reason)
    for axis in axes:
        value = to_varying(trace, value, axis, reason)
    return Tracer.of(trace, value)


def all_reduce(trace: Trace, x: Tracer, axes: Sequence[str], op: str) -> Any:
    reason = "sl.all_reduce"
    if op in ("sum", "mean"):
        terms = to_pending(trace, x.value, axes, reason)
        total = Tracer.of(trace, trace.convert(terms, terms.layout.with_kind(axes, "I"), reason))
        return total / trace.mesh.size(*axes) if op == "mean" else total
    value = x.value
    value = trace.convert(value, value.layout.with_kind(value.layout.axes("P"), "I"), reason)
    x = Tracer.of(trace, value)
    terms = to_pending(trace, x.detach().value, axes, reason)  # type: ignore[attr-defined]
    best = Tracer.of(trace, trace.step(terms, axes, terms.layout.with_kind(axes, "I"), reason, combine=op))
    if not (x.requires_grad and torch.is_grad_enabled()):
        return best
    # Ties share the gradient equally, as in amax.
    ties: Any = x == best
    count = all_reduce(trace, ties.int(), axes, "sum")
    return with_gradient_of(best, all_reduce(trace, torch.where(ties, x, 0) / count, axes, "sum"))  # type: ignore[arg-type]


def all_gather(trace: Trace, x: Tracer, axes: Sequence[str], dim: int) -> Tracer:
    value = _joined(trace, x.value, axes, dim, "sl.all_gather")
    return Tracer.of(trace, trace.convert(value, value.layout.with_kind(axes, "R"), "sl.all_gather"))


def reduce_scatter(trace: Trace, x: Tracer, axes: Sequence[str], dim: int) -> Tracer:
    return _scattered(trace, to_pending(trace, x.value, axes, "sl.reduce_scatter"), axes, dim, "sl.reduce_scatter")


def all_to_all(trace: Trace, x: Any, axes: Sequence[str], split_dim: int, concat_dim: int) -> Any:
    reason, ways = "sl.all_to_all", trace.mesh.size(*axes)
    if split_dim != concat_dim:
        return _scattered(trace, _joined(trace, x.value, axes, concat_dim, reason), axes, split_dim, reason)
    if x.shape[split_dim] % ways:
        what = f"sl.all_to_all along one dimension needs its size, {x.shape[split_dim]}, to divide by {ways}."
        raise trace.error(what)
    parts = x.unflatten(split_dim, (1, ways, x.shape[split_dim] // ways))
    return all_to_all(trace, parts, axes, split_dim + 1, split_dim).reshape(x.shape)


def ppermute(trace: Trace, x: Tracer, axes: Sequence[str], pairs: Sequence[tuple[int, int]]) -> Any:
    mesh = trace.mesh
    numbers = [mesh.rank(member, mesh.real(axes)) for member in mesh.members({}, axes)]
    renumbered = tuple((numbers[start], numbers[to]) for start, to in pairs)
    return Tracer.of(trace, trace.step(x.value, axes, x.sharding, "sl.ppermute", pairs=renumbered))


def axis_index(trace: Trace, axes: Sequence[str]) -> Tracer:
    value = Value((), torch.int64, trace.device, Layout.whole(trace.mesh, 0).with_kind(axes, "V"), False)
    held = Held(trace.mesh.size(*axes), tuple(_splits(trace, axes)))
    place: dict[str, Any] = {"source": trace.source, "region": trace.region}
    trace.add(
        Op(inputs=(), outputs=(value,), name="axis_index", target=torch.sum, args=(held,), reaches=((),), **place)
    )
    return Tracer.of(trace, value)

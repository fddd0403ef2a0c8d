"""Traces `sl.route` and `sl.local`: chooses their operands' layouts axis by axis, and adds one node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang.graph.eager_ops import LocalCall, Route
from shardlang.graph.nodes import Ref, Value
from shardlang.language.chunks import Split, Splits, local_size, local_sizes
from shardlang.language.layout import Layout, Shape, latest_stages
from shardlang.language.sizes import pinned
from shardlang.tracing.builder import Trace
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.closures import Closure
from shardlang.tracing.expert_function import ExpertTrace, other_numbers_of_experts, trace_experts
from shardlang.tracing.lifting import lift
from shardlang.tracing.row_independence import check_independence, depends_on_counts
from shardlang.tracing.tracer import Tracer

Form = tuple[Shape, torch.dtype]
Bind = Callable[[Sequence[torch.Tensor]], Callable[..., Any]]
"""Makes a node's target, given the tensors of the closure that the target takes as its last arguments."""


def _varying(trace: Trace, name: str, values: Sequence[Value], shared: Sequence[Value]) -> list[str]:
    """The axes along which any of `values` is `V`. Along them, none of `shared` may be split or a pending sum."""
    axes = [axis for axis in trace.mesh.axes if any(value.layout.kind(axis) == "V" for value in values)]
    for axis in axes:
        if other := next((value.layout for value in shared if value.layout.kind(axis)[0] in "SPA"), None):
            advice = (
                f'Use sl.reinterpret(..., "<{axis}: V>") for each rank\'s chunk, or sl.reshard(..., "<{axis}: R>").'
            )
            raise trace.error(f"sl.{name} mixes <{axis}: V> with {other.type_on([axis])}.", advice)
    return axes


def _layout(value: Value, working: Sequence[str], *splits: Splits) -> Layout:
    """The value's layout with `splits` for its first dimensions, and no others. Along `V` axes it stays `V`.

    Where ranks do different work, a whole operand must be `R`, so that its gradient is summed.
    """
    layout = value.layout.with_kind(value.layout.axes("IRPS"), "I")
    layout = layout.with_kind([axis for axis in working if layout.kind(axis) == "I"], "R")
    for dim, nest in enumerate(splits):
        for split in nest:
            layout = layout.with_split(dim, split)
    return layout


def _converted(trace: Trace, value: Value, layout: Layout, varying: Sequence[str], subject: str) -> Value:
    reason = f"{subject}: {value.layout.change_to(layout)}"
    fix = f'For {subject}, pass sl.reshard(..., "{layout.type_on(value.layout.differing(layout))}").'
    # All uses of the value then share one reduction of its gradient along the V axes.
    if first := [axis for axis in varying if value.layout.kind(axis) == "I"]:
        value = trace.convert(value, value.layout.with_kind(first, "R"), reason, fix)
    return trace.convert(value, layout, reason, fix)


def _at_latest_stage(trace: Trace, values: Sequence[Value], among: Sequence[Value], subject: str) -> list[Value]:
    """Sends `values` to the latest pipeline stage that any of `among` is at, which is where an op on those runs."""
    stages = latest_stages(value.layout for value in among)
    return [_converted(trace, value, value.layout.with_stages(stages), (), subject) for value in values]


def _reshaped(value: Value, shape: Shape, **changes: Any) -> Value:
    """A new value of another shape, with the same kinds on the axes that do not split it, and `I` on the others."""
    layout = value.layout.with_kind(value.layout.axes("S"), "I")
    return attrs.evolve(value, shape=shape, layout=attrs.evolve(layout, splits=((),) * len(shape)), **changes)


def _call_fields(trace: Trace, name: str, inputs: Sequence[Value]) -> dict[str, Any]:
    return {
        "name": name,
        "inputs": tuple(inputs),
        "args": tuple(map(Ref, range(len(inputs)))),
        "autocast": tuple(trace.autocast.items()),
        "source": trace.source,
        "region": trace.region,
    }


@unobserved
def trace_local(trace: Trace, closure: Closure, bind: Bind, args: Sequence[Any], forms: Sequence[Form]) -> list[Tracer]:
    """Adds the node of `sl.local`. Split operands are gathered, so that the function sees what one device would."""
    trace.note_autocast()
    with trace:
        tensors = list({id(tensor): tensor for tensor in (*args, *closure.tensors)}.values())
        values = [lift(trace, tensor).value for tensor in tensors]
        varying = _varying(trace, "local", values, values[: len(args)])
        # Drop closed-over tensors that are `S`, `P` or `At` along a `V` axis. If the function uses one, it fails.
        usable = [all(value.layout.kind(axis)[0] not in "SPA" for axis in varying) for value in values]
        captured = [tensor for tensor, flag in zip(tensors, usable) if flag]
        values = [value for value, flag in zip(values, usable) if flag]
        values = _at_latest_stage(trace, values, values, "an operand of sl.local")
        inputs = [_converted(trace, v, _layout(v, varying), varying, "an operand of sl.local") for v in values]
        flows = tuple(i for i, value in enumerate(inputs) if value.requires_grad and torch.is_grad_enabled())
        like = attrs.evolve(inputs[0], layout=inputs[0].layout.with_kind(varying, "V"))
        device = next((value.device for value in inputs if value.device.type != "cpu"), like.device)
        outputs = [
            _reshaped(like, shape, dtype=dtype, device=device, requires_grad=bool(flows) and _is_inexact(dtype))
            for shape, dtype in forms
        ]
        node = LocalCall(
            **_call_fields(trace, "local", inputs),
            outputs=tuple(outputs),
            target=bind(captured),
            picks=tuple(range(len(outputs))),
            reaches=tuple(flows * value.requires_grad for value in outputs),
            axes=trace.mesh.real(varying),
            grad_enabled=torch.is_grad_enabled(),
            random="whole" if trace.options.whole_rng and not varying else "local",
            may_draw=not (trace.options.whole_rng and varying),
            gathered=trace.mesh.real([axis for value in values for axis in value.layout.axes("S")]),
        )
        trace.add(node)
    return [Tracer.of(trace, value) for value in outputs]


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _without(splits: Splits, axes: Sequence[str], n: int) -> Splits:
    """Removes the splits over `axes` from a dimension of size `n`. The rest lose `blocks` that no longer divide it."""
    kept = tuple(split for split in splits if split.axis not in axes)
    return kept if kept == splits or local_sizes(n, kept) else tuple(Split(s.axis, s.ways) for s in kept)


def _axes(splits: Splits) -> list[str]:
    return [split.axis for split in splits]


class _Routing:
    """One call of `sl.route`. `tokens` are the tensors that have a row for each token: `x`, the choices, any gates."""

    def __init__(self, trace: Trace, closure: Closure, bind: Bind, tokens: Sequence[Any], weights: Sequence[Any]):
        self.trace, self.closure, self.bind = trace, closure, bind
        self.tokens, self.weights = ([lift(trace, t).value for t in tensors] for tensors in (tokens, weights))
        self.experts = int(self.weights[0].shape[0])
        _varying(trace, "route", self.weights, [*self.weights, *self.tokens])
        self.varying = _varying(trace, "route", [*self.tokens, *self.weights], self.tokens)
        given = [*self.tokens, *self.weights]
        self.tokens = _at_latest_stage(trace, self.tokens, given, "a token of sl.route")
        self.weights = _at_latest_stage(trace, self.weights, given, "a weight of sl.route")
        self.splits = pinned(next(filter(None, (weight.layout.splits[0] for weight in self.weights)), ()))
        inner = {axis for weight in self.weights for nest in weight.layout.splits[1:] for axis in _axes(nest)}
        self.inner = trace.mesh.real(list(inner.difference(self.varying, _axes(self.splits))))
        """The axes of tensor parallelism, which split the weights within each expert."""
        self.splits_experts = bool(trace.mesh.real(_axes(self.splits)))
        dividing = [axis for value in (*self.tokens, *self.weights) for axis in _axes(value.layout.splits[0])]
        self.is_divided = bool(trace.mesh.real(dividing))
        """Whether a rank's function may get only some of the rows or experts that one device's would."""

    def inner_splits(self, weight: Value, axes: Sequence[str]) -> list[Splits]:
        others = [axis for axis in self.trace.mesh.axes if axis not in axes]
        return [_without(nest, others, n) for n, nest in zip(weight.shape[1:], weight.layout.splits[1:])]

    def example(
        self, inner: Sequence[str], as_local: bool = False, experts: int = 0, again: bool = False
    ) -> ExpertTrace:
        """Traces the function on example weights split over `inner`, or with `as_local` on whole ones of local shape.

        `experts` defaults to the number that the first rank has. With `again`, the example counts are different.
        """
        trace = self.trace
        held = experts or local_size(self.experts, self.splits, dict.fromkeys(trace.mesh.axes, 0))

        def stand_in(like: Any, shape: Shape, *splits: Splits) -> Value:
            flows = like.requires_grad and torch.is_grad_enabled()
            whole = Value(shape, like.dtype, like.device, Layout.whole(trace.mesh, len(shape)), flows)
            layout = _layout(whole, inner, *splits)
            if as_local:
                return attrs.evolve(whole, shape=layout.largest_shape(shape))
            return attrs.evolve(whole, layout=layout)

        weights = [stand_in(w, (held, *w.shape[1:]), (), *self.inner_splits(w, inner)) for w in self.weights]
        others = [stand_in(tensor, tuple(tensor.shape)) for tensor in self.closure.tensors]
        row = stand_in(self.tokens[0], self.tokens[0].shape)
        traced = trace_experts(trace, self.bind(self.closure.tensors), row, weights, others, again)
        self.closure.keep_own_changes()
        return traced

    def tensor_parallel(self) -> ExpertTrace | None:
        """The tensor-parallel trace, or None unless each rank can run the function on its shards with no collective."""
        split = self.example(self.inner)
        if any(split.result.layout.kind(axis) not in "SP" for axis in self.inner) or split.result.layout.splits[0]:
            return None
        try:
            whole = self.example(self.inner, as_local=True)
        except Exception:
            # The function relies on the weights' global shapes.
            return None
        return split if split.is_local_form_of(whole) and not split.outside() else None

    def variations(self, inner: Sequence[str]) -> list[ExpertTrace]:
        """Traces on whole weights with other counts, and with other numbers of experts if a rank has only some."""
        if not self.splits_experts:
            return [self.example((), again=again) for again in (False, True) if self.is_divided and (again or inner)]
        one_of_each = [attrs.evolve(value, shape=value.shape[1:]) for value in (self.tokens[0], *self.weights)]
        few, many = other_numbers_of_experts(self.experts, [*one_of_each, *self.closure.tensors])
        try:
            return [self.example((), experts=few), self.example((), experts=many, again=True)]
        except (LookupError, RuntimeError, AssertionError) as error:
            raise depends_on_counts(f"With other numbers of those, it raises {error!r}.") from error

    def check(self, traced: ExpertTrace, others: Sequence[ExpertTrace], captured: Sequence[Value]) -> None:
        trace = self.trace
        for value in traced.outside():
            if value.requires_grad or value not in trace.inputs or trace.mesh.real(value.layout.axes("SPVA")):
                what = "The function of sl.route uses a tensor that is neither an argument nor one of its variables."
                raise trace.error(what, "Name that tensor in the function itself, or pass it as a weight.")
        if self.splits_experts and any(v.shape[:1] == (self.experts,) for v in (*captured, *traced.outside())):
            what = f"The function of sl.route closes over a tensor with a row for each of the {self.experts} experts."
            raise trace.error(what, "A rank is given only its own experts, so pass that tensor as a weight.")
        if others:
            check_independence([traced, *others], self.splits_experts)
        if (self.is_divided or self.varying) and traced.draws and trace.options.whole_rng:
            what = 'The function of sl.route draws random numbers, which cannot be those of one device (rng="whole").'
            raise trace.error(what, 'Draw them outside sl.route, or use rng="local".')

    def add(self, traced: ExpertTrace, others: Sequence[ExpertTrace], inner: Sequence[str]) -> Value:
        trace, x, read = self.trace, self.tokens[0], traced.read()
        count = 1 + len(self.weights)
        used = [value in read for value in traced.graph.inputs[count:]]
        closed = [tensor for tensor, flag in zip(self.closure.tensors, used) if flag]
        captured = [lift(trace, tensor).value for tensor in closed]
        staying = set(self.varying).difference(_axes(self.splits))
        if strays := {axis for value in captured for axis in value.layout.axes("V")} - staying:
            what = f"The function of sl.route closes over a tensor that is <{min(strays)}: V>, and runs other tokens."
            raise trace.error(what, "It may close over values that all ranks share.")
        # Ranks that share an expert need the same tokens, so a split sequence is gathered along those axes.
        rows = _without(next(filter(None, (v.layout.splits[0] for v in self.tokens)), ()), inner, x.shape[0])
        own = [*_axes(rows), *self.varying]
        working = [*own, *_axes(self.splits), *inner]
        self.check(traced, others, captured)

        def operand(value: Value, subject: str, *splits: Splits) -> Value:
            return _converted(trace, value, _layout(value, working, *splits), self.varying, f"{subject} of sl.route")

        inputs = [operand(value, name, rows) for value, name in zip(self.tokens, ("x", "choices", "gates"))]
        inputs += [operand(w, "a weight", self.splits, *self.inner_splits(w, inner)) for w in self.weights]
        stages = x.layout.stages
        for value in captured:
            moved = value.layout.with_kind(value.layout.stages, "I").with_stages(stages)
            subject = "a tensor in the function"
            inputs.append(operand(_converted(trace, value, moved, (), f"{subject} of sl.route"), subject))
        gated, reached = len(self.tokens) == 3, traced.reached()
        flows = [reached[0], False, *[self.tokens[-1].requires_grad and torch.is_grad_enabled()] * gated]
        flows += [*reached[1:count], *(flag for flag, is_used in zip(reached[count:], used) if is_used)]
        result, leading = traced.result, self.tokens[1].shape[: 2 - gated]
        if gated and not _is_inexact(result.dtype):
            raise trace.error(f"The gates of sl.route weigh floats, but its function returns {result.dtype}.")
        output = _reshaped(inputs[0], (*leading, *result.shape[1:]), dtype=result.dtype, requires_grad=any(flows))
        layout = output.layout.with_kind([axis for axis in working if axis not in own], "P").with_kind(
            self.varying, "V"
        )
        for dim, nest in [(0, rows), *enumerate(result.layout.splits[1:], len(leading))]:
            for split in nest:
                layout = layout.with_split(dim, split)
        output = attrs.evolve(output, layout=layout)
        node = Route(
            **_call_fields(trace, "route", inputs),
            outputs=(output,),
            target=self.bind(closed),
            reaches=(tuple(index for index, flag in enumerate(flows) if flag),),
            axes=trace.mesh.real([axis for axis in _axes(self.splits) if axis in own]),
            random=("whole" if trace.options.whole_rng else "local") if traced.draws else "",
            gathered=tuple(axis for axis in self.inner if axis not in inner),
            gated=gated,
            experts=self.experts,
            splits=self.splits,
            cost=traced.cost(),
        )
        # Under `compile=True` a checkpoint recomputes every op that is opaque to the compiler, so this is not kept.
        keeps, trace.keeps = trace.keeps, None if trace.compiled else trace.keeps
        trace.add(node)
        trace.keeps = keeps
        return output


@unobserved
def trace_route(trace: Trace, closure: Closure, bind: Bind, tokens: Sequence[Any], weights: Sequence[Any]) -> Tracer:
    with trace:
        routing = _Routing(trace, closure, bind, tokens, weights)
    split = routing.tensor_parallel() if routing.inner else None
    inner = routing.inner if split else ()
    traced = split or routing.example(inner)
    others = routing.variations(inner)
    trace.note_autocast()
    with trace:
        return Tracer.of(trace, routing.add(traced, others, inner))

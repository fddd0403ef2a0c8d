"""Traces one op that mutates nothing: by an expansion, by its rule, by its decomposition, or on gathered operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.errors import ShardTypeError
from shardlang.graph.nodes import Op, Ref, Value, map_args
from shardlang.language.sizes import is_symbolic, pinned, resolved
from shardlang.rules.factoring import Local, Operand, Result, named
from shardlang.rules.table import REWRITES, aten
from shardlang.tracing.builder import Trace
from shardlang.tracing.constants import tensors_in
from shardlang.tracing.data_dependent.local_scatter import scatter_locally
from shardlang.tracing.inference.sharding_propagation import Choice, ShardingDecision, decide
from shardlang.tracing.lifting import lift
from shardlang.tracing.tracer import Tracer, View

_VIEW_OR_COPY = (aten.reshape.default, aten.contiguous.default)


def operands_of(
    trace: Trace, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Local, list[Operand], list[Tracer]]:
    """The call with an `Operand` in place of each tensor, and those tensors as operands and as tracers."""
    tracers: list[Tracer] = []
    operands: list[Operand] = []
    grad_enabled = torch.is_grad_enabled()

    def operand(arg: Any) -> Any:
        if not isinstance(arg, torch.Tensor):
            return arg
        tracers.append(lift(trace, arg))
        v = tracers[-1].value
        flows = v.requires_grad and grad_enabled
        shape, strides = v.shape, tracers[-1].strides
        if trace.sizes.symbols:
            shape, strides = tuple(map(resolved, shape)), tuple(map(resolved, strides))
        operands.append(Operand(len(operands), shape, strides, v.dtype, v.device, v.layout, flows))
        return operands[-1]

    target = op if isinstance(op, compat.OpOverload) else op.apply
    given = Local(target, map_args(operand, tuple(args)), {k: map_args(operand, a) for k, a in kwargs.items()})
    return given, operands, tracers


def apply(trace: Trace, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Traces a call of an aten op or an `autograd.Function`. The results alias each other as on one device."""
    if trace.frozen_gradients and torch.is_grad_enabled():
        advice = "Call the shard_fn with gradients enabled, and use no_grad inside it where they are not needed."
        raise trace.error("enable_grad cannot be honoured in a shard_fn that is called under no_grad.", advice)
    if op is aten.masked_scatter.default and (returned := scatter_locally(trace, *args)) is not NotImplemented:
        return returned
    given, operands, tracers = operands_of(trace, op, args, kwargs)
    if op in REWRITES:
        trace.outer_name = compat.op_name(op) if trace.depth == 1 else trace.outer_name
        if (returned := REWRITES[op](named(op, *_with_tracers(given, tracers)))) is not NotImplemented:
            return returned
    if getattr(getattr(op, "function", op), "namespace", "") == "prims" or op is aten._linalg_check_errors.default:
        # A prims op has no gradient formula, and an error check has no result, so it would be removed as dead code.
        raise trace.error(f"{op} cannot be traced.")
    try:
        decision = decide(op, given, operands, trace.mesh)
    except RuntimeError:
        if (device := _autocast_inside(trace, op, operands)) is None:
            raise
        return _decompose_under_autocast(trace, device, trace.autocast, op, *_with_tracers(given, tracers))
    results = decision.call.results
    if not results:
        return decision.inferred.returned
    if len(results) == 1 and results[0].unchanged and isinstance(decision.inferred.returned, Result):
        return tracers[results[0].view_of or 0]
    if trace.depth == 1:
        trace.outer_name = decision.name
    values = iter(enumerate(_OpCall(trace, decision, tracers).values()))

    def wrap(result: Any) -> Any:
        if not isinstance(result, Result):
            return result
        index, value = next(values)
        if result.view_of is None:
            return Tracer.of(trace, value, result.stride)
        take = functools.partial(_replay_view, trace, decision, tracers, result.view_of, index)
        return tracers[result.view_of].viewed(value, result.stride, View(take, op, tuple(args[1:]), index))

    return map_args(wrap, decision.inferred.returned)


def with_plain_sizes(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """Pins the sizes of a call's tensors, and returns its arguments with a number for each size among them."""
    for tensor in tensors_in(args, kwargs):
        if isinstance(tensor, Tracer):
            tensor.pin_sizes()
    return pinned((args, kwargs))


def _autocast_inside(trace: Trace, op: Any, operands: Sequence[Operand]) -> str | None:
    """The device type whose autocast may reconcile the operands' dtypes inside a composite op, as in `inner`."""
    mixed = len({operand.dtype for operand in operands if operand.dtype.is_floating_point}) > 1
    if not mixed or not isinstance(op, compat.OpOverload) or not compat.is_composite(op):
        return None
    devices = (operand.device.type for operand in operands)
    return next((d for d in devices if d in trace.autocast and not compat.has_autocast_rule(op, d)), None)


def _decompose_under_autocast(
    trace: Trace, device: str, autocast: dict[str, torch.dtype], op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Traces the parts of a composite op, with the casts that autocast gives them."""
    if op is aten.einsum.default:
        # Its own decomposition would merge dimensions, and lose their splits.
        return op(args[0], [t.to(autocast[device]) if t.is_floating_point() and t.itemsize < 8 else t for t in args[1]])
    trace.autocast = autocast
    with torch.autocast(device, autocast[device], cache_enabled=False):
        return compat.decompose(op, *args, **kwargs)


def _with_tracers(given: Local, tracers: Sequence[Tracer]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call's `args` and `kwargs`, with each `Operand` replaced by its tracer."""

    def fill(args: Any) -> Any:
        return map_args(lambda arg: tracers[arg.index] if isinstance(arg, Operand) else arg, args)

    return fill(given.args), {name: fill(arg) for name, arg in given.kwargs.items()}


def _tensors(returned: Any) -> list[Any]:
    flat = returned if isinstance(returned, tuple | list) else [returned]
    return [entry for entry in flat if isinstance(entry, torch.Tensor)]


def _replay_view(
    trace: Trace, decision: ShardingDecision, tracers: list[Tracer], at: int, index: int, base: Tracer
) -> Any:
    """Replays a view op with `base` in place of operand number `at`, and returns result number `index`."""
    args, kwargs = _with_tracers(decision.call.given, [*tracers[:at], base, *tracers[at + 1 :]])
    return _tensors(apply(trace, decision.call.op, args, kwargs))[index]


@attrs.frozen
class _OpCall:
    """One call of an op. `values` chooses how to trace it, adds its nodes, and returns its results."""

    trace: Trace
    decision: ShardingDecision
    tracers: list[Tracer]

    def values(self) -> list[Value]:
        trace, decision = self.trace, self.decision
        if trace.autocast and decision.call.out.device.type in trace.autocast and decision.hides_autocast:
            return self.under_autocast()
        if decision.expansion and (values := self.expand(decision.expansion)):
            return values
        if decision.random and trace.options.whole_rng:
            if decision.has("V"):
                raise trace.error(f'{decision.name} of a V value has no whole to draw for with rng="whole".')
            return self.on_all_stages() if decision.has("A") else self.emit(decision.gathered)
        choice = decision.by_rule
        if choice is None:
            is_view = decision.call.out.view_of is not None
            worthwhile = decision.has("S") or (is_view and decision.has("P"))
            return (worthwhile and self.decompose()) or self.emit(decision.gathered, fallback=decision.has("S"))
        if choice.rule.linear and decision.has("P") and (values := self.on_reduced_operands()):
            return values
        for factors, expansion in choice.rule.when_split:
            splits = [split for factor in factors for split in choice.solution.splits.get(factor, ())]
            # An axis of size 1 splits nothing, so the op's own kernel is right.
            needed = any(split.ways > 1 or trace.options.explicit for split in splits)
            if needed and (values := self.expand(expansion)):
                return values
        if choice.gathered and choice.rule.when_gathered and (values := self.expand(choice.rule.when_gathered)):
            return values
        return self.emit(choice)

    def on_reduced_operands(self) -> list[Value] | None:
        """Traces the op on already reduced versions of its `P` operands, to avoid a second all-reduce.

        None if none exist.
        """
        taken = [min(self.trace.versions(t.value), key=lambda v: v.layout.kinds.count("P")) for t in self.tracers]
        if all(value is tracer.value for value, tracer in zip(taken, self.tracers)):
            return None
        return self.on(taken)

    def on_all_stages(self) -> list[Value]:
        """Traces the op on every stage, each of which must advance the generator that stands for one device's."""
        reason, fix = 'rng="whole" draws on every stage', "Reshard the operands to I."
        layouts = [t.sharding.with_kind(t.sharding.axes("A"), "I") for t in self.tracers]
        return self.on([self.trace.convert(t.value, layout, reason, fix) for t, layout in zip(self.tracers, layouts)])

    def on(self, values: Sequence[Value]) -> list[Value]:
        """Traces the op with `values` in place of its operands."""
        tracers = [Tracer.of(self.trace, value, t.strides) for value, t in zip(values, self.tracers)]
        returned = apply(self.trace, self.decision.call.op, *_with_tracers(self.decision.call.given, tracers))
        return [tracer.value for tracer in _tensors(returned)]

    def expand(self, expansion: Callable[..., Any]) -> list[Value] | None:
        args = named(self.decision.call.op, *_with_tracers(self.decision.call.given, self.tracers))
        return self.trace_substitute(lambda: expansion(args))

    def decompose(self) -> list[Value] | None:
        op = self.decision.call.op
        if not self.decision.is_aten:
            return None
        if compat.is_composite(op):
            parts = functools.partial(compat.decompose, op)
        elif self.decision.random or not (parts := compat.python_decomposition(op)):
            return None
        args, kwargs = _with_tracers(self.decision.call.given, self.tracers)
        try:
            values = self.trace_substitute(lambda: parts(*args, **kwargs))
        except Exception as error:
            if any(is_symbolic((*tracer.shape, *tracer.strides)) for tracer in self.tracers):
                # With plain sizes it may work, and other ranks may have traced it so.
                with_plain_sizes(args, kwargs)
                return self.decompose()
            if not isinstance(error, ShardTypeError | RuntimeError):
                raise
            # The decomposition reads values or strides, which the op itself does not. Any nodes that it has added are
            # dead code.
            return None
        flows = all(v.requires_grad == bool(r.reaches) for v, r in zip(values or (), self.decision.call.results))
        return values if flows else None

    def under_autocast(self) -> list[Value]:
        call, autocast = self.decision.call, self.trace.autocast
        args, kwargs = _with_tracers(call.given, self.tracers)
        run = functools.partial(
            _decompose_under_autocast, self.trace, call.out.device.type, autocast, call.op, args, kwargs
        )
        return self.trace_substitute(run, same_dtypes=False) or []

    def trace_substitute(self, function: Callable[[], Any], same_dtypes: bool = True) -> list[Value] | None:
        """Traces `function` in place of the op, and checks its results' shapes. None if it returns `NotImplemented`."""
        trace = self.trace
        saved = trace.autocast, trace.outer_fix
        trace.autocast = {}
        if trace.options.explicit and not trace.outer_fix:
            trace.outer_fix = self.fix(self.decision.gathered)
        try:
            returned = function()
        finally:
            trace.autocast, trace.outer_fix = saved
        if returned is NotImplemented:
            return None
        values = [lift(trace, tensor).value for tensor in _tensors(returned)]
        got, wanted = ([(t.shape, same_dtypes and t.dtype) for t in ts] for ts in (values, self.decision.call.results))
        if got != wanted:
            raise RuntimeError(f"shardlang expanded {self.decision.name} to {got}, where PyTorch gives {wanted}")
        results = self.decision.call.results
        return [self.detached(v) if v.requires_grad and not r.reaches else v for v, r in zip(values, results)]

    def label(self, operand: Operand) -> str:
        name = next((name for name, arg in vars(self.decision.call.args).items() if arg is operand), "self")
        return f"operand {operand.index + 1}" if name in ("self", "other") or name.startswith("arg") else name

    def fix(self, choice: Choice) -> str:
        """Advice for `collectives="explicit"`: the `sl.reshard` calls after which the op needs no collective."""
        return "\n".join(
            f"For {self.label(operand)} of {self.decision.name}, "
            f'pass sl.reshard(..., "{layout.type_on(operand.layout.differing(layout))}").'
            for operand, layout in zip(self.decision.call.operands, choice.solution.operands)
            if operand.layout != layout
        )

    def operand_values(self, choice: Choice) -> list[Value]:
        """The operands, resharded to the layouts that `choice` needs."""
        trace, values = self.trace, []
        varying = [axis for axis in trace.mesh.axes if choice.solution.results[0].kind(axis) == "V"]
        fix = self.fix(choice) if trace.options.explicit else ""
        for operand, tracer, layout in zip(self.decision.call.operands, self.tracers, choice.solution.operands):
            value = tracer.value
            if value.layout != layout:
                subject = "a step of" if trace.depth > 1 else f"{self.label(operand)} of"
                reason = f"{subject} {trace.outer_name}: {value.layout.change_to(layout)}"
                # Cast to R first, so that all uses of the value share one gradient reduction along the V axes.
                if first := [axis for axis in varying if value.layout.kind(axis) == "I"]:
                    value = trace.convert(value, value.layout.with_kind(first, "R"), reason, fix)
                value = trace.convert(value, layout, reason, fix)
            values.append(self.detached(value) if value.requires_grad and not operand.requires_grad else value)
        return values

    def detached(self, value: Value) -> Value:
        result = attrs.evolve(value, requires_grad=False)
        self.add((value,), (result,), name="detach", target=aten.detach.default, args=(Ref(0),), reaches=((),))
        return result

    def add(self, inputs: Sequence[Value], outputs: Sequence[Value], **fields: Any) -> None:
        trace = self.trace
        trace.add(Op(inputs=tuple(inputs), outputs=tuple(outputs), source=trace.source, region=trace.region, **fields))

    def emit(self, choice: Choice, fallback: bool = False) -> list[Value]:
        """Adds the op's node with the layouts of `choice`. A max or min across ranks is reduced at once."""
        decision, trace = self.decision, self.trace
        results, returned = decision.call.results, decision.inferred.returned
        outputs = [
            Value(result.shape, result.dtype, result.device, layout, bool(result.reaches))
            for result, layout in zip(results, choice.solution.results)
        ]
        many = isinstance(returned, tuple | list)
        self.add(
            self.operand_values(choice),
            outputs,
            name=decision.name,
            target=choice.local.target,
            args=choice.local.args,
            kwargs=tuple(choice.local.kwargs.items()),
            picks=tuple(i for i, entry in enumerate(returned) if isinstance(entry, Result)) if many else None,
            reaches=tuple(result.reaches for result in results),
            contracted=choice.solution.contracted,
            identity=choice.rule.identity,
            random=("whole" if trace.options.whole_rng else "local") if decision.random else "",
            fallback=fallback,
            gathered=choice.gathered,
            copies=choice.local.target in _VIEW_OR_COPY and results[0].view_of is None,
        )
        combine = choice.rule.combine
        if combine != "sum" and (axes := outputs[0].layout.axes("P")):
            fix = self.fix(decision.gathered) if trace.options.explicit else ""
            reason = f"the {combine} over ranks in {trace.outer_name}"
            return [trace.step(v, axes, v.layout.with_kind(axes, "I"), reason, fix, combine=combine) for v in outputs]
        return outputs

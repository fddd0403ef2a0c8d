"""Calls a module as a `shard_fn`: names its arguments, and carries objects and kept tensors in and out."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from shardlang import trees
from shardlang.api.plan import Plan
from shardlang.api.shard_fn import ShardFn, shard_fn
from shardlang.cache.updates import check_contiguous
from shardlang.eager.pieces import as_piece, mark
from shardlang.errors import Source, refuse
from shardlang.language.types import Type
from shardlang.modules.buckets import grouped_weights
from shardlang.modules.forward import Forward, typed
from shardlang.modules.kept import KeptTensors, Snapshot
from shardlang.modules.mixed_precision import Casts
from shardlang.modules.objects import Objects, Packed, differs
from shardlang.modules.patterns import positional_names
from shardlang.modules.retrace import Retrace
from shardlang.modules.settings import Settings
from shardlang.modules.writable import WritableArguments
from shardlang.tracing.builder import Trace, active
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.tracer import Tracer


class TracedCall:
    """`call`, which is `module` or a `forward` of it, as a `shard_fn` that closes over the weights.

    Args:
        describe: Gives the module's weights and boundaries. It is asked once for each trace.
        in_place: Whether the module is one of `parallelize`. Then whole results are plain tensors, and tensors
            that `forward` keeps are put where it kept them.
        strict: Whether `settings.inputs` was written for this `forward`. If not, a type applies only where it fits.
        last_step: Is traced on the result of `call`.
    """

    __slots__ = (
        "_function",
        "_positions",
        "_typed",
        "call",
        "in_place",
        "kept",
        "module",
        "overwritten",
        "settings",
        "strict",
    )

    def __init__(
        self,
        module: nn.Module,
        call: Callable[..., Any],
        describe: Callable[[], Forward],
        settings: Settings,
        in_place: bool = False,
        strict: bool = True,
        last_step: Callable[[Any], Any] | None = None,
    ) -> None:
        self.module, self.call, self.settings, self.in_place, self.strict = module, call, settings, in_place, strict
        forward = module.forward if call is module else call
        # A wrapper that takes `*args` hands them to the class's own `forward`.
        self._positions = positional_names(forward) or positional_names(types.MethodType(type(module).forward, module))
        self._typed = dict.fromkeys(settings.inputs) if strict else {}
        self.kept = KeptTensors()
        self.overwritten: set[str] = set()
        """The names of the tensor arguments that `forward` writes into, as `nn.ReLU(inplace=True)` does."""
        self._function = _as_shard_fn(self, describe, forward, last_step)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        objects = Objects()
        changes, result, stores, written, has_objects = self._run(self._function, objects, args, kwargs)
        if changes and active.trace is not None:
            what = f"The module changes a {changes[0].kind.__name__}, which it cannot do inside another shard_fn."
            raise refuse(what, "Call the sharded module directly, and pass its result to the shard_fn.")
        if has_objects:
            _, result, stores = objects.unpack((changes, result, stores))
        if self.in_place and self.settings.piece_axes and active.trace is None:
            mark((result, stores), self.settings.piece_axes)
        if stores:
            self.kept.replay(stores)
        if written is not None:
            new, is_returned, needs_contiguous = written
            argument = next(x for x in (*args, *kwargs.values()) if torch.is_tensor(x))
            if needs_contiguous:
                check_contiguous(argument, "its argument")
            argument.copy_(new)
            return argument if is_returned else result
        return result

    def plan(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Plan:
        return self._run(self._function.plan, Objects(), args, kwargs)

    def _run(self, function: Any, objects: Objects, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        names = self._positions[: len(args)] + tuple(f"args[{i}]" for i in range(len(self._positions), len(args)))
        if twice := kwargs.keys() & names:
            raise TypeError(f"{type(self.module).__name__}.forward() got multiple values for argument {min(twice)!r}")
        inputs = objects.pack({**self._typed, **dict(zip(names, args)), **kwargs})
        outermost = self.in_place and active.trace is None
        if outermost and self.settings.piece_axes:
            inputs = {n: self._as_pieces(x) if type(x) is Packed or not self.strict else x for n, x in inputs.items()}
        causes: list[Any] = []
        while True:
            hidden = self.kept.hide() if outermost else ()
            # Backward may need what an argument held before it is overwritten.
            for name in self.overwritten if outermost else ():
                if torch.is_tensor(inputs.get(name)):
                    inputs[name] = inputs[name].clone()
            try:
                with self.settings.mesh:
                    return function(inputs, names, tuple(kwargs), self.module, self.call, active.trace is None)
            except Retrace as signal:
                if not outermost or signal.cause in causes:
                    raise signal.refusal from None
                causes.append(signal.cause)
                signal.prepare()
            finally:
                if hidden:
                    self.kept.reveal(hidden)

    def _as_pieces(self, tree: Any) -> Any:
        """Marks each plain tensor as `V`. This process's pieces leave the module as plain tensors, and come back so."""
        mesh, axes = self.settings.mesh, self.settings.piece_axes
        return trees.map_leaves(lambda x: as_piece(x, mesh, axes) if type(x) is torch.Tensor else x, tree)


def _only_tensor(inputs: Mapping[str, Any]) -> str | None:
    """The name of the one tensor among the arguments. It may be written into, since it can alias no other."""
    names = [name for name, value in inputs.items() for leaf in trees.leaves(value) if isinstance(leaf, Tracer)]
    return names[0] if len(names) == 1 and isinstance(inputs[names[0]], Tracer) else None


def _typed_where_it_fits(trace: Trace, x: Any, wanted: Any, name: str) -> Any:
    if not isinstance(x, Tracer) or not isinstance(wanted, Type):
        return x

    def fits(axis: str | None, kind: str, dim: int) -> bool:
        have = x.sharding.kind(axis) if axis else ""
        return (kind == "V" and have == "S") or (kind == "S" and have != "V" and -x.ndim <= dim < x.ndim)

    fitting = Type((axis, p) for axis, p in wanted.entries if fits(trace.mesh.find(axis), p.kind, p.dim))
    return typed(trace, x, fitting, f"the argument {name}", parameter=True)


def _as_shard_fn(
    traced: TracedCall,
    describe: Callable[[], Forward],
    forward: Callable[..., Any],
    last_step: Callable[[Any], Any] | None,
) -> ShardFn:
    settings = traced.settings

    @unobserved
    def run(
        inputs: dict[str, Any], by_position: Any, by_name: Any, module: nn.Module, call: Any, outermost: bool
    ) -> Any:
        # `module` and `call` are arguments so that the guards watch them.
        trace, objects = active.trace, Objects()
        assert trace is not None
        keep, given = outermost and traced.in_place, WritableArguments(trace, outermost)
        inputs = objects.unpack(inputs, given.attribute)
        if not traced.strict:
            others = settings.inputs.get("*")
            inputs = {n: _typed_where_it_fits(trace, x, settings.inputs.get(n, others), n) for n, x in inputs.items()}
        if settings.param_dtype is not None:
            inputs = trees.map_leaves(Casts(trace, settings.param_dtype), inputs)
        before, contents = objects.snapshot(), {name: list(trees.leaves(value)) for name, value in inputs.items()}
        args, kwargs = [inputs[n] for n in by_position], {n: inputs[n] for n in by_name}
        target = _only_tensor(inputs) if keep else None
        if target is not None:
            inputs[target].memory.owner = ""
        given.allow({name: value for name, value in inputs.items() if keep and name != target})
        with Snapshot(trace, [module, call] if keep else [], traced.kept) as state:
            described = describe()
            result = described.run(trace, call, args, kwargs, state.weights)
        trace.weight_groups += grouped_weights(trace, described.weights, settings.options.get("bucket_mb"))
        result = last_step(result) if last_step and keep else result
        written, updated = None, given.updated()
        if target is not None and inputs[target].memory.writes:
            if target not in traced.overwritten:
                refusal = refuse(f"forward writes into its argument {target}.")
                raise Retrace(lambda: traced.overwritten.add(target), target, refusal)
            written = (new := inputs.pop(target)), new is result, new.memory.counts_on_strides
            result = None if new is result else result
        for name, value in inputs.items():
            if value is not result and differs(value, contents[name], updated):
                advice = "It works on a copy. Return the new value, or keep it in an attribute of an object."
                raise refuse(f"forward changes the {type(value).__name__} that it is given as {name}.", advice)
        changes, result, stores = objects.changes(before, updated), objects.pack(result), objects.pack(state.stores)
        return changes, result, stores, written, bool(objects.by_number)

    run.__name__ = run.__qualname__ = type(traced.module).__name__
    code = getattr(inspect.unwrap(forward), "__code__", None)
    in_types = {"inputs": dict(settings.inputs) if traced.strict else {}}
    body = shard_fn(run, in_types=in_types, **settings.function_options)._body
    source = Source(code.co_filename, code.co_firstlineno) if code else body.signature.source
    signature = attrs.evolve(body.signature, source=source)
    return ShardFn(
        attrs.evolve(body, signature=signature, plain_results=traced.in_place, piece_axes=settings.piece_axes)
    )

"""Runs a module inside a trace, with sharded weights in the place of its own and types on its submodules."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from shardlang import compat, trees
from shardlang.api.local_tensors import replaced_name
from shardlang.errors import Source, refuse
from shardlang.language.types import Type
from shardlang.modules.mixed_precision import Casts
from shardlang.modules.patterns import Boundary
from shardlang.modules.remat import checkpointed, checkpoints_hooked
from shardlang.modules.retrace import Retrace
from shardlang.modules.stages import Stage, StageInForce
from shardlang.modules.weights import named_tensors
from shardlang.runtime.weight import Weight
from shardlang.signatures.body import verbatim
from shardlang.tracing.builder import Trace, active
from shardlang.tracing.call_hook import observed
from shardlang.tracing.functionalize import write
from shardlang.tracing.lifting import lift
from shardlang.tracing.tracer import Tracer
from shardlang.tracing.vmap import typed_as

_swapping = threading.RLock()


class _Slots(dict[str, Any]):
    """A submodule's parameters or buffers. One is gathered when it is read, so no sooner than it is needed."""

    def __init__(self, stored: Mapping[str, Any], read: Callable[[Any], Any], cast: Callable[[Any], Any]) -> None:
        super().__init__(stored)
        self._read, self._cast = read, cast
        self._handed_out: list[tuple[str, Any, Any]] = []

    def __getitem__(self, name: str) -> Any:
        stored = super().__getitem__(name)
        self._handed_out.append((name, used := self._read(stored), stored))
        return used

    def items(self) -> Any:
        # `parameters()` reads these. Models take their dtype from the first.
        return [(name, self._cast(stored)) for name, stored in super().items()]

    def __setitem__(self, name: str, new: Any) -> None:
        # `functional_call` puts back what it read.
        known = (stored for key, used, stored in self._handed_out if key == name and used is new)
        super().__setitem__(name, next(known, new))


def is_being_traced(module: nn.Module) -> bool:
    """Whether a `Forward` has put tracers in the place of this module's weights."""
    return type(vars(module)[compat.PARAMETERS]) is _Slots


@contextlib.contextmanager
def _conversions_caught(trace: Trace) -> Iterator[None]:
    """Has the real weights converted where `forward` calls `self.head.to(dtype)`, unless that changes nothing."""
    real = getattr(nn.Module, compat.CONVERT)

    def convert(module: nn.Module, function: Callable[[Any], Any], recurse: bool = True) -> nn.Module:
        if active.trace is not trace or not is_being_traced(module):
            return real(module, function, recurse)
        if any(function(x) is not x for x in (*module.parameters(recurse), *module.buffers(recurse))):
            what = f"forward changes the dtype or the device of the weights of a {type(module).__name__}."
            advice = "Convert them before the call, or use a converted copy, such as self.weight.to(dtype)."
            raise Retrace(lambda: getattr(module, compat.CONVERT)(function, recurse), module, refuse(what, advice))
        return module

    setattr(nn.Module, compat.CONVERT, convert)
    try:
        yield
    finally:
        setattr(nn.Module, compat.CONVERT, real)


def typed(trace: Trace, x: Any, wanted: Type, subject: str, parameter: bool = False) -> Tracer:
    trace.source = Source.here()
    mismatch = f"{verbatim(subject[0].upper() + subject[1:])} is {{}}, but its type says {{}}."
    return typed_as(trace, x, wanted, subject, mismatch, parameter)


def _type_first_tensor(trace: Trace, tree: Any, wanted: Type, subject: str, parameter: bool) -> Any:
    first = next((leaf for leaf in trees.leaves(tree) if isinstance(leaf, torch.Tensor)), None)
    if first is None:
        raise refuse(f"There is no tensor in {subject}, which has the type {wanted}.")
    # Every use of the tensor is replaced, because attention modules test `query is key`.
    new = typed(trace, first, wanted, subject, parameter)
    return trees.map_leaves(lambda leaf: new if leaf is first else leaf, tree)


@attrs.frozen(eq=False)
class Forward:
    """A module with everything that its types say."""

    module: nn.Module
    weights: Sequence[Weight]
    boundaries: Mapping[str, Boundary]
    param_dtype: torch.dtype | None = None
    remat: Mapping[nn.Module, Any] = attrs.field(factory=dict)
    """The policy of each submodule that is checkpointed."""
    stages: Mapping[nn.Module, Stage] = attrs.field(factory=dict)
    """The stage that runs each layer of a pipeline."""

    def run(self, trace: Trace, call: Callable[..., Any], args: Any, kwargs: Any, seen: dict[int, Any]) -> Any:
        """Runs `call`, which is the module or its `forward`.

        `seen` gains an entry for each tracer that stands for a weight: its `id`, and the tracer with that weight.
        """
        own, name = self.boundaries.get(""), type(self.module).__name__
        stage = StageInForce(trace, self.stages, typed)
        with (
            _swapping,
            self._weights_swapped(trace, seen, stage),
            self._boundaries_hooked(trace),
            checkpoints_hooked(trace, self.remat),
            stage.hooked(self.module),
            checkpointed(trace, self.remat.get(self.module)),
            _conversions_caught(trace),
        ):
            if own is None or call is self.module:
                return observed(call, *args, **kwargs)
            # `forward` by itself runs no hooks.
            if own.entering:
                args, kwargs = _type_first_tensor(trace, (args, kwargs), own.entering, f"the input of {name}", True)
            result = observed(call, *args, **kwargs)
            return (
                _type_first_tensor(trace, result, own.leaving, f"the output of {name}", False)
                if own.leaving
                else result
            )

    @contextlib.contextmanager
    def _weights_swapped(self, trace: Trace, seen: dict[int, Any], stage: StageInForce) -> Iterator[None]:
        known = set(trace.closed_over).union(id(weight.value) for weight in self.weights)
        tracers = {name: lift(trace, weight.value) for weight in self.weights for name in weight.names}
        originals = named_tensors(self.module)
        if odd := [name for name in originals if name not in tracers] + [
            weight.names[0] for weight in self.weights if weight.names[0] not in originals
        ]:
            what = f"{min(odd)} has been added to the module, or taken from it, since it was sharded."
            raise refuse(what, "Call sl.shard_module again, or use sl.parallelize, which follows such changes.")
        by_tracer = {id(tracers[weight.names[0]]): weight for weight in self.weights}
        for weight in self.weights:
            tracers[weight.names[0]].memory.owner = "" if weight.is_buffer else f"the parameter {weight.names[0]}"
        casts = Casts(trace, self.param_dtype)

        def cast(x: Any) -> Any:
            weight = by_tracer.get(id(x))
            return casts(x) if weight and not weight.is_buffer else x

        def read(x: Any) -> Any:
            if weight := by_tracer.get(id(x)):
                x = x if weight.is_buffer else stage.weight(x, weight.value, weight.names[0])
                for wanted in weight.uses:
                    x = typed(trace, x, wanted, f"the weight {weight.names[0]}")
                x = x if weight.is_buffer else casts(x)
                seen[id(x)] = x, weight.value
            return x

        swaps = []
        for path, submodule in self.module.named_modules():
            prefix = f"{path}." if path else ""
            for table in (compat.PARAMETERS, compat.BUFFERS):
                own = vars(submodule)[table]
                slots = _Slots({name: tracers.get(prefix + name) for name in own}, read, cast)
                swaps.append((vars(submodule), table, own, slots, prefix))
        try:
            for holder, table, _, slots, _ in swaps:
                holder[table] = slots
            yield
        finally:
            for holder, table, own, _, _ in swaps:
                holder[table] = own
        stale = {id(t): name for name, t in originals.items()}
        for key, (tensor, _) in trace.closed_over.items():
            if key not in known and (name := stale.get(key) or replaced_name(tensor)):
                advice = "That is the original's tensor, not the sharded one. Read it as an attribute of its module."
                raise refuse(f"forward reaches {name} through a reference of its own, such as a list.", advice)
        # An assignment may read what another one replaces, so all are read before any is written.
        assigned = [
            (prefix + name, _assignable(prefix + name, tracers.get(prefix + name), new))
            for _, _, _, slots, prefix in swaps
            for name, new in dict.items(slots)
            if new is not tracers.get(prefix + name)
        ]
        for name, new in assigned:
            write(trace, tracers[name], new, "An assignment")

    @contextlib.contextmanager
    def _boundaries_hooked(self, trace: Trace) -> Iterator[None]:
        def entering(name: str, wanted: Type, _: nn.Module, args: Any, kwargs: Any) -> Any:
            return _type_first_tensor(trace, (args, kwargs), wanted, f"the input of {name}", True)

        def leaving(name: str, wanted: Type, _: nn.Module, args: Any, result: Any) -> Any:
            return _type_first_tensor(trace, result, wanted, f"the output of {name}", False)

        with contextlib.ExitStack() as hooks:
            for path, boundary in self.boundaries.items():
                submodule, name = self.module.get_submodule(path), path or type(self.module).__name__
                if boundary.entering:
                    hook = functools.partial(entering, name, boundary.entering)
                    hooks.enter_context(submodule.register_forward_pre_hook(hook, with_kwargs=True))
                if boundary.leaving:
                    hook = functools.partial(leaving, name, boundary.leaving)
                    hooks.enter_context(submodule.register_forward_hook(hook))
            yield


def _assignable(name: str, old: Tracer | None, new: Any) -> torch.Tensor:
    if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
        advice = "A buffer keeps the shape and dtype that it has when the module is sharded. Register it at full size."
        raise refuse(f"forward gives {name} another shape or dtype.", advice)
    return new.clone()

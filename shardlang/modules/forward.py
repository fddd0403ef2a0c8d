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
from shardlang.errors import Source, refuse
from shardlang.language.types import Type
from shardlang.modules.patterns import Boundary
from shardlang.modules.weights import named_tensors
from shardlang.runtime.weight import Weight
from shardlang.signatures.body import verbatim
from shardlang.tracing.builder import Trace
from shardlang.tracing.functionalize import write
from shardlang.tracing.lifting import lift
from shardlang.tracing.retyping import enforce
from shardlang.tracing.tracer import Tracer

_swapping = threading.RLock()


class _Slots(dict[str, Any]):
    """A submodule's parameters or buffers. One is gathered when it is read, so no sooner than it is needed."""

    def __init__(self, stored: Mapping[str, Any], read: Callable[[Any], Any]) -> None:
        super().__init__(stored)
        self.read = read

    def __getitem__(self, name: str) -> Any:
        return self.read(super().__getitem__(name))


def _typed(trace: Trace, x: Any, wanted: Type, subject: str, parameter: bool = False) -> Tracer:
    trace.source = Source.here()
    mismatch = f"{verbatim(subject[0].upper() + subject[1:])} is {{}}, but its type says {{}}."
    return enforce(trace, lift(trace, x), wanted, subject, mismatch, parameter)


def _type_first_tensor(trace: Trace, tree: Any, wanted: Type, subject: str, parameter: bool) -> Any:
    first = next((leaf for leaf in trees.leaves(tree) if isinstance(leaf, torch.Tensor)), None)
    if first is None:
        raise refuse(f"There is no tensor in {subject}, which has the type {wanted}.")
    # Every use of the tensor is replaced, because attention modules test `query is key`.
    typed = _typed(trace, first, wanted, subject, parameter)
    return trees.map_leaves(lambda leaf: typed if leaf is first else leaf, tree)


@attrs.frozen(eq=False)
class Forward:
    """A module with everything that its types say."""

    module: nn.Module
    weights: Sequence[Weight]
    boundaries: Mapping[str, Boundary]

    def run(self, trace: Trace, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with _swapping, self._weights_swapped(trace), self._boundaries_hooked(trace):
            return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def _weights_swapped(self, trace: Trace) -> Iterator[None]:
        tracers = {name: lift(trace, weight.value) for weight in self.weights for name in weight.names}
        originals = named_tensors(self.module)
        if odd := tracers.keys() ^ originals.keys():
            what = f"{min(odd)} has been added to the module, or taken from it, since it was sharded."
            raise refuse(what, "Call sl.shard_module again.")
        by_tracer = {id(tracers[weight.names[0]]): weight for weight in self.weights}
        for weight in self.weights:
            tracers[weight.names[0]].memory.owner = "" if weight.is_buffer else f"the parameter {weight.names[0]}"

        def read(x: Any) -> Any:
            if weight := by_tracer.get(id(x)):
                for wanted in weight.uses:
                    x = _typed(trace, x, wanted, f"the weight {weight.names[0]}")
            return x

        swaps = []
        for path, submodule in self.module.named_modules():
            prefix = f"{path}." if path else ""
            for table in (compat.PARAMETERS, compat.BUFFERS):
                own = vars(submodule)[table]
                slots = _Slots({name: tracers.get(prefix + name) for name in own}, read)
                swaps.append((vars(submodule), table, own, slots, prefix))
        try:
            for holder, table, _, slots, _ in swaps:
                holder[table] = slots
            yield
        finally:
            for holder, table, own, _, _ in swaps:
                holder[table] = own
        if stale := [name for name, tensor in originals.items() if id(tensor) in trace.closed_over]:
            advice = "That is the original's tensor, not the sharded one. Read it as an attribute of its module."
            raise refuse(f"forward reaches {stale[0]} through a reference of its own, such as a list.", advice)
        # An assignment may read what another one replaces, so all are read before any is written.
        assigned = [
            (prefix + name, _assignable(prefix + name, tracers.get(prefix + name), new))
            for _, _, _, slots, prefix in swaps
            for name, new in slots.items()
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

"""Checks the guards of a trace, so that a change to what it read causes a new trace, and an impure one is refused."""

from __future__ import annotations

import itertools
import operator
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardlang import trees
from shardlang.cache.guard_discovery import Guard, GuardCollector
from shardlang.errors import ShardTypeError, refuse
from shardlang.tracing.tracer import Tracer


def _last_name(path: str) -> str:
    return path.rpartition(".")[2]


def _holds_tracer(guard: Guard) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in trees.leaves(guard.read()))


class Snapshot:
    """All that a function and its static arguments reach, as it is before the function is traced."""

    def __init__(self, function: Any, statics: Iterable[tuple[str, Any]]) -> None:
        collector = GuardCollector()
        collector.run(function, statics)
        self.guards, self._generators = collector.guards, collector.generators
        self.compares_identity = collector.compares_identity
        self._read = [guard for guard in collector.guards if _last_name(guard.name) in collector.read]
        self._consumed = [name for name in collector.iterators if _last_name(name) in collector.advanced]
        reaches_generator = "default_generator" in collector.names or id(torch.default_generator) in collector.seen
        self.seeds = reaches_generator and not collector.names.isdisjoint(("manual_seed", "seed", "set_state"))
        """Whether it seeds PyTorch's generator by that object's own method, which cannot be intercepted."""

    def advanced(self) -> list[Guard]:
        """The state that the function both reads and has changed, such as a step count that scales its result."""
        return [guard for guard in self._read if not guard.holds() and not _holds_tracer(guard)]

    def rewind(self) -> None:
        """Puts that state back, since one call may be traced several times, and a plan is no call."""
        for guard in self.advanced():
            guard.write(guard.value)

    def check_pure(self, name: str, trace_again: Callable[[], Any]) -> None:
        """Refuses a function whose trace drew a random number in Python, or stored a tensor for its next call."""
        for subject, generator, state in self._generators:
            if pickle.dumps(generator) != state:
                advice = "Use PyTorch's random ops, or draw outside and pass the number in."
                raise refuse(f"{name}() draws from {subject}, which would happen only once, when it is traced.", advice)
        if self._consumed:
            what = f"{name}() calls next({self._consumed[0]}), which would happen only once, when it is traced."
            raise refuse(what, "Take the item outside, and pass it in.")
        changed = [guard for guard in self.guards if not guard.holds()]
        stores = [guard for guard in changed if _holds_tracer(guard)]
        if not stores:
            return
        try:
            trace_again()
        except ShardTypeError:
            for guard in changed:
                guard.write(guard.value)
            raise refuse(
                f"{name}() stores a tensor in {stores[0].name}, which its next call would read.",
                "A shard_fn is pure: take it as an argument, and return the new value. "
                "Under shard_module, keep it in a buffer.",
            ) from None


class Guards:
    """Checks many guards at once. Those that the traced function changed itself are dropped."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self.guards = [guard for guard in guards if guard.holds()]
        self._reads = [guard.read for guard in self.guards if guard.container is None]
        self._containers = [guard.container for guard in self.guards if guard.container is not None]
        self._filled = [container for container in self._containers if container]
        self._filled += [container.values() for container in self._filled if isinstance(container, dict)]
        self._sizes, self._objects = self._now()

    def _now(self) -> tuple[list[int], list[Any]]:
        objects = [read() for read in self._reads]
        objects += itertools.chain.from_iterable(self._filled)
        return list(map(len, self._containers)), objects

    def broken(self) -> str | None:
        """The name of something that has changed."""
        if not self.guards:
            return None
        sizes, objects = self._now()
        if sizes == self._sizes and all(map(operator.is_, objects, self._objects)):
            return None
        name = next((guard.name for guard in self.guards if not guard.holds()), None)
        if name is None:
            # Equal numbers or strings have taken the place of the old ones.
            self._objects = objects
        return name

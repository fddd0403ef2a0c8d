"""What a function did to the Python state around it while it was traced, and the guards that follow from that."""

from __future__ import annotations

import itertools
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy
import torch

from shardlang import compat, trees
from shardlang.cache.guards.check import Guards
from shardlang.cache.guards.introspection import position
from shardlang.cache.guards.kinds import ContentsGuard, EntryGuard, Guard, ParametersGuard, contents, same
from shardlang.cache.guards.observation import Observation
from shardlang.errors import ShardTypeError, refuse
from shardlang.language.sizes import NeedsNumbers, hides_size, hinted, pinned, sizes_in
from shardlang.tracing.tracer import Tracer

_DATA = (int, float, complex, str, numpy.generic, numpy.ndarray)


class Snapshot:
    """The state that a function reaches, as it was before the first of a call's traces."""

    def __init__(self, function: Any, statics: Sequence[tuple[str, Any]], arguments: Any) -> None:
        containers = [
            (node, level) for node, level in trees.branches(arguments) if type(node) not in (tuple, list, dict)
        ]
        classes = [(type(node).__name__, type(node)) for node, _ in containers]
        self._unkeyed = {name: type(node).__name__ for node, level in containers for name in level.unkeyed}
        self._statics = {id(value) for _, value in statics}
        self.observation = Observation(function, [*statics, *classes])
        self._state = self.observation.state
        self._guards: list[Guard] = []
        self._changed: list[Guard] = []

    def compare(self) -> None:
        """Finds what has changed. It is called after each trace."""
        self._guards = list(self._state.all_guards())
        self._changed = [guard for guard in self._guards if not guard.holds()]

    def check_sizes(self) -> None:
        """Leaves plain numbers where a symbolic trace has stored sizes, or else asks for a trace that has none."""
        if self.observation.tests_for_int:
            raise NeedsNumbers(self.observation.tests_for_int)
        for guard in self._changed:
            if sizes_in(now := guard.now()):
                # A list that is only appended to is a log of traces. Other state must follow each new size.
                is_log = isinstance(guard, ContentsGuard) and type(guard.container) is list and not guard.is_read
                attrs.evolve(guard, value=(hinted if is_log else pinned)(now)).restore()
            if hides_size(guard.now()):
                raise NeedsNumbers
        # A size may have taken the place of the same number, which later calls must then find there.
        self._changed = [guard for guard in self._changed if not guard.holds()]

    def _records(self) -> list[Guard]:
        """Where the user's code has stored data, which may be what it read, as in `losses.append(loss.item())`."""
        others = self.observation.library_names - self.observation.names - self.observation.variables
        return [guard for guard in self._changed if _gained_data(guard) and _last_name(guard) not in others]

    def advanced(self, reads: bool = False) -> list[Guard]:
        """The state that must change once in each call, such as a step count that scales the function's result.

        It is what the function both reads and has changed. If the function `reads` values, it is also what it records.
        """
        records = self._records() if reads or self.observation.reads_values else ()
        return [guard for guard in self._changed if (guard.is_read or guard in records) and not _holds_tracer(guard)]

    def rewind(self, reads: bool = False) -> None:
        """Puts that state back, since one call may be traced several times."""
        for guard in self.advanced(reads):
            guard.restore()

    def single_use(self) -> str | None:
        """The state, if any, that keeps the trace from serving a second call."""
        unkeyed = [f"{kind}.{name}" for name, kind in self._unkeyed.items() if name in self.observation.names]
        iterators = [name for name, iterator, _ in self._state.iterators if id(iterator) in self._statics]
        changed = [*self.advanced(), *(self._records() if self.observation.reads_values else ())]
        return next(iter([guard.name for guard in changed] + unkeyed + iterators), self.observation.single_use)

    def seeds(self) -> bool:
        """Whether the function seeds PyTorch's generator by that object's own method, which cannot be intercepted."""
        reaches_generator = id(torch.default_generator) in self._state.reached
        return reaches_generator and not self.observation.names.isdisjoint(("manual_seed", "seed", "set_state"))

    def unguarded(self) -> list[str]:
        """The mutable state that the function reached and no guard covers."""
        files = [f"the file {name}" for name in self._state.files_read(self.observation.names)]
        return list(dict.fromkeys([*self._state.unguarded, *files]))

    def check_pure(self, name: str, trace_again: Callable[[], Any]) -> None:
        """Refuses a function whose trace drew a random number in Python, or stored a tensor for its next call."""
        for subject, generator, state in self._state.generators:
            if pickle.dumps(generator) != state:
                advice = "Use PyTorch's random ops, or draw outside and pass the number in."
                raise refuse(f"{name}() draws from {subject}, which would happen only once, when it is traced.", advice)
        for subject, iterator, before in self._state.iterators:
            has_moved = id(iterator) not in self._statics and position(iterator) != before
            if has_moved or subject.rpartition(".")[2] in self.observation.given_to_next:
                what = f"{name}() calls next({subject}), which would happen only once, when it is traced."
                raise refuse(what, "Take the item outside, and pass it in.")
        changed = self._changed
        stores = [guard for guard in changed if _holds_tracer(guard)]
        if not stores:
            return
        try:
            trace_again()
        except ShardTypeError:
            for guard in changed:
                guard.restore()
            raise refuse(
                f"{name}() stores a tensor in {stores[0].name}, which its next call would read.",
                "A shard_fn is pure: take it as an argument, and return the new value. "
                "Under shard_module, keep it in a buffer.",
            ) from None

    def guards(self, inputs: Sequence[Any]) -> Guards:
        """The guards for later calls. `inputs` are the closed-over tensors, which the cache entry checks itself."""
        changed = set(self._changed)
        kept = [_without_parameters(guard) for guard in self._guards if guard not in changed]
        parts = [part for guard in self._changed for part in _unchanged_parts(guard)]
        return Guards([*kept, *parts, *self._state.later_guards({id(tensor) for tensor in inputs})])


def _gained_data(guard: Guard) -> bool:
    pairs = [(guard.now(), guard.value)]
    if isinstance(guard, ContentsGuard):
        pairs = list(itertools.zip_longest(*pairs[0]))
    return any(isinstance(leaf, _DATA) for new, old in pairs if not same(new, old) for leaf in trees.leaves(new))


def _last_name(guard: Guard) -> str:
    """Such as `log` for `self.log['loss']`."""
    return re.sub(r"\[.*?\]", "", guard.name).rpartition(".")[2]


def _holds_tracer(guard: Guard) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in trees.leaves(guard.now()))


def _without_parameters(guard: Guard) -> Guard:
    """A guard must not keep a module's old parameters in memory."""
    is_table = guard.name.endswith(f".{compat.PARAMETERS}")
    if is_table and isinstance(guard, ContentsGuard) and type(guard.container) is dict and guard.container:
        return ParametersGuard(guard.name, list(map(id, guard.value)), False, guard.container, tuple(guard.container))
    return guard


def _unchanged_parts(guard: Guard) -> Iterator[Guard]:
    """What is still to be guarded in a container that the function both reads and stores in."""
    if isinstance(guard, ContentsGuard) and guard.is_read:
        if isinstance(guard.container, dict):
            for key, value in zip(guard.value, guard.value[len(guard.value) // 2 :]):
                if same(dict.get(guard.container, key), value):
                    yield EntryGuard(f"{guard.name}[{key!r}]", value, True, guard.container, key)
        else:
            yield ContentsGuard(guard.name, contents(guard.container), True, guard.container)

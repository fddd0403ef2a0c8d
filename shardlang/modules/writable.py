"""Lets a module write into the tensors that it is given, as into a static key-value cache."""

from __future__ import annotations

from typing import Any

from shardlang import trees
from shardlang.graph.nodes import Value
from shardlang.tracing.builder import Trace
from shardlang.tracing.tracer import Memory, Tracer


class WritableArguments:
    """The tensors of one traced call. Only the `outermost` call can update the caller's own."""

    def __init__(self, trace: Trace, outermost: bool) -> None:
        self._trace = trace
        self._inputs = set(trace.inputs) if outermost and trace.updated_arguments is not None else set()
        self._attributes: dict[Memory, Value] = {}
        self._others: dict[Memory, Value] = {}
        """The memory of each tensor that an object holds, and of each other one, with the input that it began as."""

    def attribute(self, leaf: Any) -> Any:
        """Makes a tensor that an object holds writable. If it cannot be updated, the object will get a new one."""
        if not isinstance(leaf, Tracer):
            return leaf
        if leaf.value not in self._inputs:
            return Tracer.of(leaf.builder, leaf.value)
        leaf.memory.owner, self._attributes[leaf.memory] = "", leaf.value
        return leaf

    def allow(self, arguments: Any) -> None:
        """Makes the tensors of a pytree writable."""
        for leaf in trees.leaves(arguments):
            if isinstance(leaf, Tracer) and leaf.memory.value in self._inputs:
                leaf.memory.is_updatable, self._others[leaf.memory] = True, leaf.memory.value

    def updated(self) -> dict[Memory, Value]:
        """Has the call end by updating the tensors that were written, and returns those."""
        attributes = {memory: old for memory, old in self._attributes.items() if _fits(memory.value, old)}
        written = {memory: old for memory, old in (attributes | self._others).items() if memory.writes}
        if written:
            self._trace.updated_arguments = {old: memory.value for memory, old in written.items()}
        return written


def _fits(new: Value, old: Value) -> bool:
    """Whether `new` can be stored in `old` without a collective, and without losing a gradient."""
    new_layout, old_layout = (value.layout.with_kind(value.layout.axes("R"), "I") for value in (new, old))
    return new_layout == old_layout and not (new.requires_grad or old.requires_grad)

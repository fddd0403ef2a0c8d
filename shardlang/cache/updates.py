"""The tensors that a module's call writes into: its buffers, and arguments such as a static key-value cache.

Their new contents are the last outputs of the graph. Where the graph has made them in place, nothing is left to copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.errors import refuse
from shardlang.graph.nodes import Graph, Value
from shardlang.graph.provenance import inputs_read
from shardlang.passes.update_in_place import update_in_place
from shardlang.planning.alias_analysis import escaping
from shardlang.runtime.sharded import Sharded, wrap
from shardlang.tracing.builder import Trace
from shardlang.tracing.reshaping import Copy
from shardlang.tracing.retyping import convert

Tensors = Sequence[torch.Tensor]


@attrs.frozen
class Update:
    index: int
    """The tensor's place among the graph's inputs."""
    needs_copy: bool
    """Whether the graph must be given a copy, because backward or a result would see the update."""
    needs_contiguous: bool = False
    """Whether the writes are those of one device only if the caller's tensor is contiguous."""


def check_contiguous(tensor: torch.Tensor, name: str) -> None:
    if not tensor.is_contiguous():
        raise refuse(
            f"This call writes into {name} after reshape(), flatten() or contiguous(), but it is not contiguous, so "
            "on one device those may make a copy.",
            "Pass a contiguous() copy of it.",
        )


def check_copies(copies: Sequence[tuple[int, Copy]], tensors: Tensors, paths: Sequence[str]) -> None:
    for place, copy in copies:
        if copy.is_view_of(tensors[place]):
            raise refuse(
                f"This call makes a write after a view(), reshape() or contiguous() of {_name(paths, place)}. That "
                "tensor is not contiguous, so one device may take a view where a trace makes a copy.",
                "Pass a contiguous() copy of it.",
            )


def _name(paths: Sequence[str], place: int) -> str:
    return paths[place] if place < len(paths) else "a buffer or a tensor from outside the module"


def new_contents(trace: Trace) -> dict[Value, Value]:
    """Maps each input that the function has written into to its last contents, in the layout that it is kept in."""
    found = {old: _as_stored(trace, old, new, "an argument") for old, new in (trace.updated_arguments or {}).items()}
    closed_over = trace.inputs[len(trace.inputs) - len(trace.closed_over) :]
    for old, (_, tracer) in zip(closed_over, trace.closed_over.values()):
        if tracer.memory.writes:
            found[old] = _as_stored(trace, old, tracer.value, "a buffer")
    return found


def _as_stored(trace: Trace, old: Value, new: Value, what: str) -> Value:
    trace.source = trace.origins[new]
    if varying := [axis for axis in new.layout.axes("V") if old.layout.kind(axis) != "V"]:
        raise trace.error(
            f"This updates {what}, which all ranks share, with a value that is {new.layout.type_on(varying)}.",
            f'Type the input as "<{varying[0]}: S(0)>", so that the update is that of the whole batch.',
        )
    if new.requires_grad or old.requires_grad:
        advice = "A gradient cannot flow from one call into another. Use detach() or torch.no_grad() for the update."
        raise trace.error(f"This updates {what} with a value that has a gradient.", advice)
    return convert(trace, new, old.layout, f"the update of {what}")


def in_place(graph: Graph, updated: Sequence[Value], earlier: Sequence[Graph]) -> tuple[Graph, tuple[Update, ...]]:
    """Has an optimised graph write into its `updated` inputs. The `earlier` graphs run first, for reads of values."""
    if not updated:
        return graph, ()
    # What an earlier graph hands on may be a view of an input.
    viewed = {value for each in earlier for value in escaping(each)}
    pairs = zip(updated, graph.outputs[len(graph.outputs) - len(updated) :])
    graph, as_they_are = update_in_place(graph, {old: new for old, new in pairs if old not in viewed})
    return graph, tuple(Update(graph.inputs.index(old), old not in as_they_are) for old in updated)


class Updates:
    """Carries out the updates of one cache entry. A call's tensors are its arguments, then what it closes over."""

    def __init__(self, traces: Sequence[Any], places: Sequence[int], paths: Sequence[str]) -> None:
        """`places` gives, for each input of the first trace, its place among the call's tensors."""
        first, self._paths = traces[0], paths
        self._places = [places[update.index] for update in first.updates]
        self._copied = [any(traced.updates[i].needs_copy for traced in traces) for i in range(len(self._places))]
        used = inputs_read(first.checked).union(first.checked.outputs)
        # A model has many parameters, and comparing them would slow down each token.
        owners = [*[""] * len(paths), *first.owners]
        others = zip(places, first.checked.inputs, owners)
        read = [place for place, value, owner in others if value in used and not owner.startswith("the parameter")]
        self._compared = list(dict.fromkeys([*self._places, *read]))
        self._contiguous = [place for place, update in zip(self._places, first.updates) if update.needs_contiguous]

    def prepare(self, tensors: Sequence[Any], columns: list[Any]) -> None:
        """Replaces, among the shards of the call's `tensors`, those that the graph must not write into."""
        for place in self._contiguous:
            check_contiguous(tensors[place], _name(self._paths, place))
        firsts = [columns[place][0] for place in self._compared]
        if len(set(map(torch.Tensor.untyped_storage, firsts))) < len(firsts):
            self._refuse_overlap(firsts)
        for place, copied in zip(self._places, self._copied):
            simulated = len(columns[place]) > 1
            if simulated and type(tensors[place]) is Sharded:
                tensors[place].unshare()
                columns[place] = tensors[place].shards
            elif simulated and not copied:
                # All simulated ranks were given the one plain tensor.
                columns[place] = [columns[place][0], *(shard.clone() for shard in columns[place][1:])]
            if copied:
                columns[place] = [shard.clone() for shard in columns[place]]

    def finish(self, tensors: Sequence[Any], outputs: Sequence[Tensors]) -> None:
        """Stores the new contents, which are the last of each local rank's `outputs`."""
        for index, place in enumerate(self._places, -len(self._places)):
            target = tensors[place]
            if type(target) is not Sharded:
                _store(target, outputs[0][index])
            elif target.view_of is not None:
                target.copy_(wrap(target.mesh, target.spec, [own[index].clone() for own in outputs]))
            else:
                for shard, own in zip(target.shards, outputs):
                    _store(shard, own[index])

    def _refuse_overlap(self, firsts: Tensors) -> None:
        """A trace takes its tensors to be apart, so one that shared memory with another would miss its update."""
        for index, written in enumerate(firsts[: len(self._places)]):
            for other in range(index + 1, len(firsts)):
                if _overlap(written, firsts[other]):
                    pair = (self._compared[index], self._compared[other])
                    names = [_name(self._paths, place) for place in pair]
                    what = f"This call writes into {names[0]}, which shares its memory with {names[1]}."
                    raise refuse(what, "Pass a clone() of one of them.")


def _store(target: torch.Tensor, new: torch.Tensor) -> None:
    if new is not target and not compat.same_storage(new, target):
        target.copy_(new)
    elif new is not target and (new.data_ptr() != target.data_ptr() or _steps(new) != _steps(target)):
        target.copy_(new.clone())
    else:
        # The graph has made the write, but perhaps below autograd.
        compat.count_write((target,))


def _steps(x: torch.Tensor) -> list[tuple[int, int]]:
    return [(stride, n) for stride, n in zip(x.stride(), x.shape) if n > 1]


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors may have an element in common. Slices of one tensor, such as `kv[:, 0]`, are told apart."""
    if not compat.same_storage(a, b) or not a.numel() or not b.numel():
        return False
    a, b = sorted((a, b), key=torch.Tensor.data_ptr)
    gap, extent = b.data_ptr() - a.data_ptr(), (1 + sum(stride * (n - 1) for stride, n in _steps(a))) * a.itemsize
    if gap >= extent:
        return False
    if a.itemsize != b.itemsize or _steps(a) != _steps(b) or gap % a.itemsize:
        return True
    # They meet if the gap is a sum of whole steps, forward or back.
    gaps = {gap // a.itemsize}
    for stride, n in sorted(_steps(a), reverse=True):
        counts = ((rest, rest // max(stride, 1) + more) for rest in gaps for more in (0, 1))
        gaps = {rest - count * stride for rest, count in counts if abs(count) < n}
    return 0 in gaps

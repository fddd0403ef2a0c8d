"""Keeps gathered tensors out of what autograd saves, and gathers them again in backward.

When to gather follows from the graph alone, never from what a rank saved: one with an empty shard saves nothing.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from shardlang import compat
from shardlang.communication.autograd_functions import Runner, Wait
from shardlang.communication.bucket_buffer import Tensors
from shardlang.communication.local_transfer import check_first_order
from shardlang.errors import refuse

_released: weakref.WeakKeyDictionary[Any, tuple[Released, int, torch.dtype, int]] = weakref.WeakKeyDictionary()
"""By storage: who can make it again, which of its tensors it is, and that tensor's dtype and offset."""


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else compat.version(tensor)


def check_unchanged(tensor: torch.Tensor, version: int) -> None:
    if version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} {list(tensor.shape)} is at version {version_of(tensor)}; expected version {version}"
        )


class Released:
    """The results of one gather, held as the shards that they came from."""

    def __init__(self, runner: Runner, shards: Tensors, once: bool) -> None:
        self.runner, self.once = runner, once
        self.shards = [(shard.detach(), version_of(shard)) for shard in shards]
        self.readers = len(runner.buckets)
        """The local ranks whose backward would still find it gathered."""
        self.saved: set[int] = set()
        """Which of its tensors autograd has asked to save."""
        self.changed: dict[int, tuple[torch.Tensor, int]] = {}
        """For each tensor that was gathered again from a shard that had been written into, that shard."""
        self.backward_pass: int | None = None
        self.wait: Wait | None = None
        self.tensors: Tensors = ()

    def start(self) -> None:
        if self.backward_pass == compat.graph_task_id():
            return
        if not self.shards:
            advice = "Pass retain_graph=True to the first one."
            raise refuse("Trying to backward through the graph a second time, after its tensors were freed.", advice)
        self.wait, self.backward_pass = self.runner.start([shard for shard, _ in self.shards]), compat.graph_task_id()
        for index, (shard, version) in enumerate(self.shards):
            if version_of(shard) != version:
                self._note_change(index)
        if self.once and not compat.backward_keeps_graph():
            self.shards = []

    def _note_change(self, index: int) -> None:
        """A backward from some results gathers weights that it never reads, so only a read is an error."""
        parts = len(self.shards) // len(self.runner.buckets)
        copies = range(index % parts, len(self.shards), parts)
        if self.saved.isdisjoint(copies):
            # Another rank may read it, and cannot tell.
            check_unchanged(*self.shards[index])
        self.changed |= dict.fromkeys(copies, self.shards[index])

    def get(self, index: int) -> torch.Tensor:
        if index in self.changed:
            check_unchanged(*self.changed[index])
        if self.wait:
            self.tensors, self.wait = self.wait(), None
        if not self.tensors:
            raise refuse("This tensor was freed after forward, and exists again only while backward reads it.")
        return self.tensors[index]

    def free(self) -> None:
        if self.wait:
            self.wait()
        self.tensors, self.wait = (), None


def _release(once: bool, forward: Runner, backward: None, *tensors: torch.Tensor) -> tuple[Released]:
    """`tensors` are each shard, followed by what was gathered from it."""
    released = Released(forward, tensors[::2], once)
    for index, whole in enumerate(tensors[1::2]):
        _released[whole.untyped_storage()] = (released, index, whole.dtype, int(whole.storage_offset()))
    return (released,)


RELEASES = {once: functools.partial(_release, once) for once in (False, True)}


def _pack(outer: Any, events: _Events, tensor: torch.Tensor) -> Any:
    found = _released.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
    if found and found[0].readers and tensor.dtype == found[2] and not (tensor.is_conj() or tensor.is_neg()):
        found[0].saved.add(found[1])
        place = tensor.shape, tensor.stride(), tensor.storage_offset() - found[3]
        return _view_of, events, len(events.calls), *found[:2], *place
    if outer:
        return outer[1], outer[0](tensor)
    # Autograd does not check what passes through hooks.
    return _as_saved, tensor.detach(), version_of(tensor)


def _view_of(
    events: _Events, position: int, released: Released, index: int, shape: Any, stride: Any, offset: int
) -> torch.Tensor:
    # A write into a result that is a view takes the marked node out of the graph.
    if not (released.wait or released.tensors) and compat.in_backward():
        events.rewind(position, None)
    whole = released.get(index)
    return whole.as_strided(shape, stride, whole.storage_offset() + offset)


def _as_saved(tensor: torch.Tensor, version: int) -> torch.Tensor:
    check_unchanged(tensor, version)
    return tensor


def _unpack(packed: Any) -> torch.Tensor:
    return packed[0](*packed[1:])


class _Events:
    """What one rank's backward has to do about released tensors, in the order of one call's forward."""

    def __init__(self) -> None:
        self.calls: list[Callable[[], None]] = []
        self.released: list[Released] = []
        self.backward_pass: int | None = None
        self.position = 0

    def rewind(self, position: int, _: Any) -> None:
        check_first_order()
        if self.backward_pass != compat.graph_task_id():
            self.backward_pass, self.position = compat.graph_task_id(), len(self.calls)
            compat.at_end_of_backward(self._free_all)
        while self.position > position:
            self.position -= 1
            self.calls[self.position]()

    def _free_all(self) -> None:
        for released in self.released:
            released.free()


class Tape:
    """Records the events of one call. Its hooks hold the events and not the tape, so that no cycle keeps shards."""

    def __init__(self) -> None:
        self.events = _Events()
        pack = functools.partial(_pack, compat.saved_tensors_hooks_in_force(), self.events)
        self.reading = torch.autograd.graph.saved_tensors_hooks(pack, _unpack)
        """A context for the ops that read a released tensor."""

    def free_here(self, released: Released) -> None:
        self.events.released.append(released)
        self.events.calls.append(released.free)

    def gather_here(self, released: Released) -> None:
        released.readers -= 1
        self.events.calls.append(released.start)

    def mark(self, *results: torch.Tensor) -> None:
        """Has the backward of these results first do all that comes later on the tape."""
        hook = functools.partial(self.events.rewind, len(self.events.calls))
        for result in results:
            if result.grad_fn is not None:
                result.grad_fn.register_prehook(hook)

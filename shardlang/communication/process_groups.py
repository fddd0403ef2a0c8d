"""The process groups of a mesh. A rank makes only the groups that it belongs to, when it first needs them."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardlang import compat
from shardlang.communication.agreement import Agreement, Intent, Step, digest, is_capturing
from shardlang.communication.call_stacks import Frame, innermost
from shardlang.communication.rendezvous import Rendezvous
from shardlang.errors import Source
from shardlang.language.mesh_shape import MeshShape

_groups: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
"""For each default process group, the groups that were made here, by name."""
_agreements: weakref.WeakKeyDictionary[Any, dict[str, Agreement]] = weakref.WeakKeyDictionary()
"""Likewise the checks of each group, which all the meshes that use the group share."""


@contextlib.contextmanager
def lazy_gloo(device: torch.device) -> Iterator[None]:
    """Beside NCCL, the Gloo half of a group made here connects to a peer only when a CPU tensor is sent to it."""
    unset = device.type != "cpu" and "TORCH_GLOO_LAZY_INIT" not in os.environ
    if unset:
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    try:
        yield
    finally:
        if unset:
            os.environ.pop("TORCH_GLOO_LAZY_INIT", None)


class Groups(dict[tuple[str, ...], "Group"]):
    """This rank's `Group` along each tuple of axes, in mesh order. Looking one up communicates nothing.

    `processes` has the global rank of each rank of the mesh. `given` has process groups that exist already.
    """

    def __init__(
        self,
        shape: MeshShape,
        device: torch.device,
        processes: Sequence[int],
        timeout: datetime.timedelta | None = None,
        given: Mapping[tuple[str, ...], Any] | None = None,
    ) -> None:
        self.shape, self.device, self.processes, self.given = shape, device, tuple(processes), given or {}
        self.process = dist.get_rank()
        self.rank = self.processes.index(self.process)
        self.timeout = timeout or compat.timeout_of(dist.group.WORLD)
        self.key = digest(shape.axes, shape.sizes, self.processes, device.type, str(timeout))
        """Tells this mesh from others, alike in all its processes."""

    def __missing__(self, axes: tuple[str, ...]) -> Group:
        return self.setdefault(axes, Group(self, axes))

    def members(self, axes: Sequence[str]) -> list[int]:
        """The global ranks that differ from this one only along `axes`, row-major."""
        ranks, coords = [self.rank], self.shape.coords(self.rank)
        for axis in axes:
            stride = self.shape.size(*self.shape.axes[self.shape.axes.index(axis) + 1 :])
            ranks = [rank + (i - coords[axis]) * stride for rank in ranks for i in range(self.shape.size(axis))]
        return [self.processes[rank] for rank in ranks]


class Group:
    """The ranks that differ from this one only along some axes."""

    def __init__(self, groups: Groups, axes: tuple[str, ...]) -> None:
        self.axes, self.device, self._process = axes, groups.device, groups.process
        self._members, self._given = groups.members(axes), groups.given.get(axes)
        self._lines = {axis: groups.members([axis]) for axis in axes}
        like = self._given or groups.given.get(axes[:1]) or dist.group.WORLD
        self._backend = dist.get_backend(like)
        ranks = dist.get_process_group_ranks(self._given) if self._given else sorted(self._members)
        places = {process: place for place, process in enumerate(ranks)}
        self.order = [places[member] for member in self._members]
        """The process group's rank for each member. They differ where a mesh's ranks are not in increasing order."""
        self.in_order = self.order == sorted(self.order)
        self._timeout = compat.timeout_of(self._given) if self._given else groups.timeout
        identity = self._given.group_name if self._given else (groups.key, axes)
        self._name = f"shardlang_{digest(identity, ranks):016x}"

    @functools.cached_property
    def process_group(self) -> Any:
        """Read it only where all members do, such as at a collective: making a Gloo group waits for them."""
        return self._given or self._made(self._name)

    def _made(self, name: str) -> Any:
        made = _groups.setdefault(dist.group.WORLD, {})
        if name not in made:
            with lazy_gloo(self.device):
                description = f"mesh_{'_'.join(self.axes)}"
                made[name] = compat.new_group(sorted(self._members), name, self._backend, self._timeout, description)
        return made[name]

    @functools.cached_property
    def agreement(self) -> Agreement | None:
        """None on PyTorch's fake process group, which has no other ranks to ask."""
        if "fake" in self._backend:
            return None
        store = dist.PrefixStore(f"{self._name}_checks", compat.default_store())
        own_group = functools.partial(self._made, f"{self._name}_checks")
        seconds = self._timeout.total_seconds()
        rendezvous = Rendezvous(store, self._process, len(self._members), seconds, self.device, own_group)
        return _agreements.setdefault(dist.group.WORLD, {}).setdefault(self._name, Agreement(rendezvous, self._process))

    def check(self, intent: Intent, source: Source | None = None) -> None:
        """Waits for all members, and raises on all of them unless they have the same intent."""
        if self.agreement and not is_capturing(self.device):
            self.agreement.check(intent, self._lines, source)

    def expect(self, what: str, stack: Sequence[Frame]) -> None:
        """Checks that all members are about to run the collective that `what` describes, from the same `stack`."""
        source = innermost(stack) or Source.here()
        self.check(Intent(what, [Step(what, origin=f", at {source}")], stack=stack), source)

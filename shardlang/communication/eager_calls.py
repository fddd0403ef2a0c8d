"""The base class that runs an `EagerOp` (`sl.route` or `sl.local`) for all the ranks of a group in this process."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import attrs
import torch

from shardlang.communication.backend import Backend, Joint
from shardlang.communication.bucket_buffer import Tensors
from shardlang.communication.uneven import Watcher, Wire
from shardlang.graph.eager_ops import EagerOp, autocasting
from shardlang.language.layout import Shape
from shardlang.language.mesh_shape import Coords

_Node = TypeVar("_Node", bound=EagerOp)


@attrs.frozen(eq=False, slots=False)
class EagerCall(Joint, Generic[_Node]):
    """One rank's call of an `EagerOp`.

    Its arguments are the random streams, the `Slot` of a selective checkpoint or None, and then the input tensors.
    """

    node: _Node
    backend: Backend
    coords: Coords
    shapes: Sequence[Shape]
    """The local shape of each output."""
    draw: operator.methodcaller | None
    """Given the call's random streams, returns the context that sets the generator for the user's function."""
    watchers: Mapping[tuple[int, str], Watcher] | None
    """The hooks for each all-to-all, by its index and phase. None on a rank whose collectives are not recorded."""

    @property
    def axes(self) -> tuple[str, ...]:
        return self.node.axes

    def count(self) -> int:
        return len(self.shapes)

    def wire(self, axes: tuple[str, ...]) -> Wire:
        return Wire(self.backend, axes, self.backend.shape.rank(self.coords, axes))

    def as_traced(self, streams: Any) -> contextlib.AbstractContextManager[Any]:
        """A context with the traced autocast state and the rank's random stream, for running the user's function."""
        stream = self.draw(streams) if self.draw and streams is not None else contextlib.nullcontext()
        return self._with_autocast(stream) if self.node.autocast else stream

    @contextlib.contextmanager
    def _with_autocast(self, stream: Any) -> Iterator[None]:
        with autocasting(dict(self.node.autocast)), stream:
            yield

    @classmethod
    def run(cls, calls: Sequence[Any], streams: Any, inputs: Sequence[Tensors]) -> Tensors:
        """Runs the calls of the group's local ranks, and returns all their outputs in one flat list, rank by rank."""
        raise NotImplementedError

    @classmethod
    def run_flat(cls, calls: Sequence[Any], streams: Any, *tensors: torch.Tensor) -> Tensors:
        rest = iter(tensors)
        return cls.run(calls, streams, [[next(rest) for _ in call.node.inputs] for call in calls])

    def together(self, calls: Sequence[Any], given: Sequence[Sequence[Any]]) -> Tensors:
        streams, slot = given[0][:2]
        if slot is None:
            return self.run(calls, streams, [args[2:] for args in given])
        flags = [index in call.node.reaches[0] for call in calls for index in range(len(call.node.inputs))]
        # The ranks run as one op, so the first rank's slot saves the results that any of them needs.
        slot = attrs.evolve(slot, needed=[needed for args in given for needed in args[1].needed])
        tensors = [tensor for args in given for tensor in args[2:]]
        return slot.op(functools.partial(self.run_flat, calls), flags, streams, *tensors)

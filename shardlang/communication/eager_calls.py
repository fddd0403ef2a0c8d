"""One rank's part in an `EagerOp`, and how the ranks in this process run theirs together."""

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
    """It is given the call's random streams, the `Slot` of a selective checkpoint or None, and then its tensors."""

    node: _Node
    backend: Backend
    coords: Coords
    shapes: Sequence[Shape]
    """The local shape of each output."""
    draw: operator.methodcaller | None
    """Maps the call's random streams to the context in which the user's function draws."""
    watchers: Mapping[tuple[int, str], Watcher] | None
    """By the number of an exchange and the phase. None on a rank whose collectives are not recorded."""

    @property
    def axes(self) -> tuple[str, ...]:
        return self.node.axes

    def count(self) -> int:
        return len(self.shapes)

    def wire(self, axes: tuple[str, ...]) -> Wire:
        return Wire(self.backend, axes, self.backend.shape.rank(self.coords, axes))

    def as_traced(self, streams: Any) -> contextlib.AbstractContextManager[Any]:
        """The autocast state and the random stream for the user's function."""
        stream = self.draw(streams) if self.draw and streams is not None else contextlib.nullcontext()
        return self._with_autocast(stream) if self.node.autocast else stream

    @contextlib.contextmanager
    def _with_autocast(self, stream: Any) -> Iterator[None]:
        with autocasting(dict(self.node.autocast)), stream:
            yield

    @classmethod
    def run(cls, calls: Sequence[Any], streams: Any, inputs: Sequence[Tensors]) -> Tensors:
        """The outputs of one member after another's."""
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
        # The first member's slot keeps what all of them need.
        slot = attrs.evolve(slot, needed=[needed for args in given for needed in args[1].needed])
        tensors = [tensor for args in given for tensor in args[2:]]
        return slot.op(functools.partial(self.run_flat, calls), flags, streams, *tensors)

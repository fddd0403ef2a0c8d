"""The tensor that the user's function sees while it is traced. It has a global shape and no data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import torch

from shardlang import compat
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph.nodes import Value
from shardlang.language.layout import Layout
from shardlang.tracing.builder import Trace


@attrs.define(eq=False)
class Memory:
    """What a tensor and its views share on one device. Writing in place replaces `value`."""

    value: Value
    stride: tuple[int, ...]
    owner: str = ""
    """Set where the memory is the caller's and must not be written: whose it is."""
    writes: int = 0


@attrs.frozen
class View:
    """How a view comes from its base."""

    take: Callable[[Any], Any]
    op: Any = None
    """The op behind `take`; None for a change of layout."""
    args: tuple[Any, ...] = ()
    index: int = 0
    """Which of the op's results the view is."""


def needs_data(what: str) -> ShardTypeError:
    return refuse(
        f"{what} needs a tensor's values, which are not known while a shard_fn is traced.",
        "Keep shapes and control flow independent of values (torch.where, masks, padding to a fixed size), "
        "or do this outside the shard_fn.",
    )


def escaped() -> ShardTypeError:
    return refuse(
        "This tensor was made while a shard_fn was traced, and has outlived that trace, so it holds no data.",
        "A shard_fn must be pure: return the tensor instead of storing it in a cache, a list or an attribute.",
    )


class Tracer(torch.Tensor):
    builder: Trace
    memory: Memory
    views: tuple[View, ...]
    strides: tuple[int, ...]
    _value: Value
    _writes: int

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def of(trace: Trace, value: Value, stride: Sequence[int] | None = None, owner: str = "") -> Tracer:
        """A tracer with memory of its own."""
        self: Any = compat.make_wrapper(Tracer, value.shape, stride, dtype=value.dtype, device=value.device)
        self.builder, self._value, self._writes, self.views = trace, value, 0, ()
        self.strides = _row_major(value.shape) if stride is None else tuple(stride)
        self.memory = Memory(value, self.strides, owner)
        return self

    def viewed(self, value: Value, stride: Sequence[int], view: View) -> Tracer:
        """A tracer that shares this one's memory."""
        other = Tracer.of(self.builder, value, stride)
        other.memory, other.views, other._writes = self.memory, (*self.views, view), self.memory.writes
        return other

    @property
    def value(self) -> Value:
        """The graph's value for this tensor, after every in-place write so far."""
        if self._writes != self.memory.writes:
            # A view keeps its base's gradient even if it is next read under no_grad.
            with torch.set_grad_enabled(self.builder.grad_enabled):
                self._value = self.ancestry()[-1]._value
            self._writes = self.memory.writes
        return self._value

    def ancestry(self) -> list[Tracer]:
        """The present contents of the base, and of each view on the way from it to this tensor."""
        chain = [Tracer.of(self.builder, self.memory.value, self.memory.stride)]
        for view in self.views:
            chain.append(view.take(chain[-1]))
        return chain

    @property
    def sharding(self) -> Layout:
        return self.value.layout

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return self.value.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tracer:  # type: ignore[override]
        # A new leaf's gradient could not be read from outside, so there is nothing to record.
        if self.requires_grad and not requires_grad:
            raise refuse("requires_grad cannot be switched off inside a shard_fn.", "Use detach().")
        return self

    def item(self) -> NoReturn:
        raise needs_data("item(), float() or int()")

    __float__ = __int__ = __index__ = __complex__ = item

    def __bool__(self) -> NoReturn:
        raise needs_data("Branching on a tensor")

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"traced({self._value.dtype}, {list(self._value.shape)}, {self._value.layout})"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        # Within its trace, the trace's mode takes every op first.
        raise escaped()


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)

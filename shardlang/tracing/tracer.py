"""The tensor that the user's function sees while it is traced. It has a global shape and no data."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import torch

from shardlang import compat
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph.nodes import Value
from shardlang.language.layout import Layout
from shardlang.language.sizes import as_dimension, hinted, is_symbolic, pinned, resolved
from shardlang.tracing.builder import Trace, active
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.data_dependent.reads import integers_of, may_read, values_of

_MOST_SYMBOLS = 512
"""A longer list of integers is never symbolic."""


@attrs.define(eq=False)
class Memory:
    """Models the storage that a tensor and its views would share on one device. An in-place write replaces `value`."""

    value: Value
    stride: tuple[int, ...]
    owner: str = ""
    """If the memory is the caller's, and so read-only, a description of its owner for error messages."""
    writes: int = 0
    is_updatable: bool = False
    """Whether it may be written although it has an owner, because the call ends by updating the caller's tensor."""
    reshaped_after: int | None = None
    """How many writes it had when `reshape` or the like first took a view, which with other strides may be a copy."""
    copies: list[tuple[Sequence[Any], Memory, int]] | None = None
    """Of an input and its copies: the steps to each copy that `reshape` or the like made, and the writes until then."""

    @property
    def counts_on_strides(self) -> bool:
        """Whether its writes would reach other tensors if it were not contiguous."""
        return self.reshaped_after is not None and self.writes > self.reshaped_after


@attrs.frozen
class View:
    """One step from a base tensor to a view of it. `take` replays the step on another base."""

    take: Callable[[Any], Any]
    op: Any = None
    """The op behind `take`; None for a change of layout."""
    args: tuple[Any, ...] = ()
    index: int = 0
    """Which of the op's results the view is."""
    put: Callable[[Any, Any], Any] | None = None
    """The inverse, `put(base, new_view) -> new_base`, for views whose inverse does not follow from `op` and `args`."""
    unseen: bool = False
    """Whether it is `.data`, through which autograd would not notice a write."""
    grad_enabled: bool = attrs.field(factory=torch.is_grad_enabled)
    """The grad mode in which the view was taken. A replay of the view uses the same mode."""


def needs_data(what: str) -> ShardTypeError:
    error = refuse(
        f"{what} needs a tensor's values in a way that cannot be traced.",
        "Read them first with item() or tolist(), or pad to a fixed size, or do this outside the shard_fn.",
    )
    error.needs_data = True
    return error


def escaped() -> ShardTypeError:
    return refuse(
        "This tensor was made while a shard_fn was traced, and has outlived that trace or left its thread, so it "
        "holds no data.",
        "A shard_fn must be pure: return the tensor instead of storing it in a cache, a list or an attribute.",
    )


NO_DTENSORS = (
    "The body sees whole tensors, and sl.reshard lays them out. For a submodule that parallelize_module or "
    "fully_shard has hooked, pass its weights and call the op itself, such as F.linear."
)


class Tracer(torch.Tensor):
    builder: Trace
    memory: Memory
    views: tuple[View, ...]
    strides: tuple[int, ...]
    strides_were_read: bool = False
    marked: bool = False
    """Whether `requires_grad` reads as True although the graph tracks no gradient, as for a leaf made in the body."""
    _shape: torch.Size
    _value: Value
    _writes: int

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def of(trace: Trace, value: Value, stride: Sequence[int] | None = None, owner: str = "") -> Tracer:
        """A tracer with memory of its own."""
        shape = value.shape
        if trace.sizes.symbols:
            shape = tuple(map(as_dimension, shape))
            stride = _row_major(shape) if stride is None else tuple(map(resolved, stride))
        self: Any = compat.make_wrapper(Tracer, shape, stride, dtype=value.dtype, device=value.device)
        compat.forbid_data_access(self)
        self.builder, self._value, self._writes, self.views = trace, value, 0, ()
        self._shape, self.strides = torch.Size(shape), _row_major(shape) if stride is None else tuple(stride)
        self.memory = Memory(value, self.strides, owner)
        if trace.reads and trace.reads.tracers is not None:
            trace.reads.tracers.append(weakref.ref(self))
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
            self._value = self.ancestry()[-1]._value
            self._writes = self.memory.writes
        return self._value

    def held(self) -> tuple[Value, Value]:
        """The values that a later use of this tensor may start from."""
        return self._value, self.memory.value

    def ancestry(self) -> list[Tracer]:
        """Replays this tensor's views on the current base. Returns the base and each view, ending with this one."""
        chain = [Tracer.of(self.builder, self.memory.value, self.memory.stride)]
        for view in self.views:
            with torch.set_grad_enabled(view.grad_enabled), self.builder:
                chain.append(view.take(chain[-1]))
            if isinstance(view.op, compat.OpOverload) and view.put is None:
                self.builder.constants.note(view.op, (chain[-2], *view.args), {}, chain[-1], view.index)
        return chain

    def become(self, other: Tracer) -> None:
        """Takes on another tracer's shape, memory and value in place, as `unsqueeze_` and similar ops require."""
        with compat.plain_eager():
            torch.Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        vars(self).update(vars(other), marked=False)

    def pin_sizes(self) -> None:
        """Gives it plain sizes and strides, for C++ code that cannot take symbolic ones."""
        if is_symbolic((*self._shape, *self.strides)):
            self._shape, self.strides = pinned((self._shape, self.strides))
            with compat.plain_eager():
                torch.Tensor.data.__set__(self, Tracer.of(self.builder, self._value, self.strides))  # type: ignore[attr-defined]

    # PyTorch's own would give a bare `SymInt` for each `Size`.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._shape

    def size(self, dim: Any = None) -> Any:
        return self._shape if dim is None else self._shape[self._checked(dim)]

    def stride(self, dim: Any = None) -> Any:
        self.strides_were_read = True
        return self.strides if dim is None else self.strides[self._checked(dim)]

    def numel(self) -> int:
        return math.prod(self._shape)

    nelement = numel

    def _checked(self, dim: int) -> int:
        if not -len(self._shape) <= dim < len(self._shape):
            raise IndexError(
                f"Dimension out of range: a tensor of {len(self._shape)} dimensions has no dimension {dim}"
            )
        return dim

    @property
    def sharding(self) -> Layout:
        return self.value.layout

    def with_sharding(self, layout: Layout) -> Tracer:
        """This tensor resharded, as one step of an expansion."""
        trace, changed = self.builder, self.sharding.differing(layout)
        reason = f"a step of {trace.outer_name}: {self.sharding.type_on(changed)} to {layout.type_on(changed)}"
        return Tracer.of(trace, trace.convert(self.value, layout, reason), self.strides)

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return self.marked or self.value.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tracer:  # type: ignore[override]
        if requires_grad == self.requires_grad:
            return self
        if self.value.requires_grad:
            raise refuse("requires_grad cannot be switched off inside a shard_fn.", "Use detach().")
        if self.memory.owner and not any(view.op for view in self.views):
            advice = "Set it before the call, or on a detach() of the tensor."
            raise refuse(f"requires_grad_() changes {self.memory.owner}.", advice)
        # A new leaf's gradient could not be read from outside, so the graph records nothing.
        self.marked = requires_grad
        self.builder.made_leaves = True
        return self

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        if self.value.requires_grad:
            advice = "Test requires_grad instead; for a backward hook, use a custom autograd.Function."
            raise refuse("grad_fn, which a backward hook needs, does not exist inside a shard_fn.", advice)

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        if self.value.requires_grad:
            raise refuse("is_leaf is not known inside a shard_fn.", "Test requires_grad instead.")
        return True

    @unobserved
    def read(self, how: Callable[[torch.Tensor], Any], what: str) -> Any:
        """Returns `how(tensor)` for the real tensor. Unless that is a constant, the trace then depends on it."""
        trace = self.builder
        if active.trace is not trace:
            raise escaped()
        if self in trace.constants:
            return trace.constants.call(how, (self,), {})
        if not may_read(trace):
            raise needs_data(what)
        if how in (torch.Tensor.item, torch.Tensor.tolist) and self.dtype in (torch.int64, torch.int32):
            if how is torch.Tensor.item and self.numel() == 1:
                return integers_of(trace, (self.reshape(()) if self.ndim else self).value, what)  # type: ignore[attr-defined]
            if how is torch.Tensor.tolist and 0 < self.numel() <= _MOST_SYMBOLS:
                return integers_of(trace, self.value, what)
        # All true numbers take one branch, and so share a trace.
        wanted: Any = self != 0 if how is bool and self.dtype != torch.bool else self
        tensor = values_of(trace, wanted.value, what)
        with compat.plain_eager():
            return how(tensor)

    def item(self) -> Any:
        return self.read(torch.Tensor.item, "item()")

    def tolist(self) -> Any:
        return self.read(torch.Tensor.tolist, "tolist()")

    def __float__(self) -> float:
        return self.read(float, "float()")

    def __int__(self) -> int:
        return self.read(int, "int()")

    def __complex__(self) -> complex:
        return self.read(complex, "complex()")

    def __index__(self) -> int:
        return self.read(operator.index, "A tensor used as an integer")

    def __bool__(self) -> bool:
        return self.read(bool, "A branch")

    def _in_memory(self, *_: Any) -> NoReturn:
        raise refuse("A tensor has no address or storage while a shard_fn is traced.", "Pass the tensor itself.")

    data_ptr = untyped_storage = storage = storage_offset = is_set_to = _in_memory  # type: ignore[assignment]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"traced({self._value.dtype}, {hinted(list(self._shape))}, {self._value.layout})"

    def __format__(self, spec: str) -> str:
        # An integer may become part of a name, as in f"expert_{index}". Other values are only ever shown.
        is_number = active.trace is self.builder and not (self.ndim or self.is_floating_point() or self.is_complex())
        reads = is_number or self in self.builder.constants
        return self.read(lambda t: format(t, spec), "format()") if reads else repr(self)

    def __getattr__(self, name: str) -> NoReturn:
        # It stays an AttributeError, so that code which asks `hasattr` takes its path for plain tensors.
        if name in ("to_local", "full_tensor", "redistribute", "placements", "device_mesh"):
            raise AttributeError(f"A tensor inside a shard_fn is no DTensor, and has no {name!r}.\n{NO_DTENSORS}")
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        # While its trace runs, the dispatch mode handles every op first. So this tracer has outlived its trace.
        raise escaped()


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)

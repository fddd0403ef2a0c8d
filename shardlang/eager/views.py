"""Views and in-place writes.

On one device a view shares its base's memory. A view of a split value often cannot, because taking it communicates. So
a view remembers the call that made it. It repeats that call when its base has been written, and a write to the view
is written back to the base. Every view works this way, so that all ranks decide alike.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat, trees
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.wrapper_autograd import Shards
from shardlang.tracing.builder import active


@attrs.define(eq=False)
class View:
    """The result at `index` of `function(*args, **kwargs)`, which on one device shares the memory of `base`."""

    base: torch.Tensor
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    index: int
    communicates: Callable[[], bool]
    grad_enabled: bool = attrs.field(factory=torch.is_grad_enabled)
    seen: tuple[int, int] = (0, 0)
    """The writes to the memory that the view's shards reflect."""
    base_view: View | None = None
    """What the base was a view of when this view was taken."""

    def attach(self, value: Sharded) -> None:
        """Makes `value` this view."""
        if isinstance(self.base, Sharded):
            value.write_count, self.base_view = self.base.write_count, self.base.view_of
        self.args, self.kwargs = trees.map_leaves(self._as_it_is_now, (self.args, self.kwargs))
        self.seen, value.view_of = self._writes(), self
        if value.requires_grad and not self.grad_enabled:
            # PyTorch's own view under no_grad would raise when it is next looked at after a write.
            value.shards = [shard.detach() for shard in value.shards]
            value.link()
        value.defer(_refreshed)
        if compat.in_function_forward():
            value.expect_history()

    def _as_it_is_now(self, arg: Any) -> Any:
        """A copy of a tensor that may say where the view lies, as in `x[i]`. It may be written later."""
        positions = isinstance(arg, torch.Tensor) and arg.ndim < 2 and not arg.dtype.is_floating_point
        return arg.clone() if positions and arg is not self.base else arg

    def follow_base(self) -> None:
        """An op such as `t_` makes the base a view of what it was. This view is then one of that too."""
        while self._parent is not None and self._parent is not self.base_view:
            swap = functools.partial(_replaced, self.base, self._parent.base)
            self.base, self.args, self.kwargs = trees.map_leaves(swap, (self.base, self.args, self.kwargs))

    @property
    def _parent(self) -> View | None:
        return self.base.view_of if isinstance(self.base, Sharded) else None

    def _writes(self) -> tuple[int, int]:
        """Our own count sees writes through `data`, and PyTorch's sees those made on a shard directly."""
        if self._parent is not None:
            return self._parent._writes()
        count, tensor = (self.base.writes, self.base.shards[0]) if isinstance(self.base, Sharded) else (0, self.base)
        return count, 0 if tensor.is_inference() else compat.version(tensor)

    def is_stale(self) -> bool:
        return self._writes() != self.seen

    def is_local(self) -> bool:
        """Whether taking it again sends nothing."""
        return not self.communicates() and (self._parent is None or self._parent.is_local())

    def write_back(self, value: Sharded) -> None:
        # The view's own shards are the new contents, so they must not be refreshed from the base.
        new = Sharded(value.mesh, value.spec, value.stored_shards, join=False)
        flows = torch.is_grad_enabled() and self.grad_enabled and not new.is_leaf
        with torch.set_grad_enabled(flows):
            Sharded.dispatch(_write_into_view, (new, self.function, self.args, self.kwargs, self.index), {})
        self.seen = self._writes()


def _replaced(old: Any, new: Any, leaf: Any) -> Any:
    return new if leaf is old else leaf


def _result(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], index: int) -> Any:
    return list(trees.leaves(function(*args, **kwargs)))[index]


def _write_into_view(new: torch.Tensor, function: Callable[..., Any], args: Any, kwargs: Any, index: int) -> None:
    if function is torch.Tensor.view and new.dtype != args[0].dtype:
        # The same bits as another dtype, as in stochastic rounding. A trace cannot write through such a view.
        args[0].copy_(new.view(args[0].dtype))
    else:
        _result(function, args, kwargs, index).copy_(new)


def _refreshed(value: Sharded) -> Shards:
    """A view's shards, taken from its base again if that has been written since. A trace needs only their types."""
    view = value.view_of
    view.follow_base()
    if isinstance(view.base, Sharded) and view.base.write_count is not value.write_count:
        # The base has been given other memory, and the view keeps the old.
        value.view_of, value.shards = None, value.stored_shards
    elif view.is_stale() and active.trace is None:
        with torch.set_grad_enabled(view.grad_enabled):
            fresh = _result(view.function, view.args, view.kwargs, view.index).shards
        view.seen = view._writes()
        if value.stored_shards[0].requires_grad and value.stored_shards[0].is_leaf and not fresh[0].requires_grad:
            for shard, new in zip(value.stored_shards, fresh):
                shard.data = new
        else:
            value.stored_shards = fresh
            value.link(join=False)
    return value.stored_shards


def reshape_in_place(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`unsqueeze_`, `t_` and their kin. The value becomes a view of what it was, so it goes on sharing that memory."""
    x = args[0]
    if not isinstance(x, Sharded) or (x.requires_grad and x.is_leaf):
        return NotImplemented
    before = Sharded(x.mesh, x.spec, x.shards, x.own_strides, join=False)
    before.write_count, before.view_of = x.write_count, x.view_of
    if x.view_of is not None:
        before.defer(_refreshed)
    with torch.set_grad_enabled(torch.is_grad_enabled() or x.requires_grad):
        after = getattr(torch.Tensor, function.__name__.removesuffix("_"))(before, *args[1:], **kwargs)
    if after is not before:
        x.become(after)
        x.view_of = after.view_of
        x.defer(_refreshed)
    return x


def note_write(value: Sharded) -> None:
    """Called after an in-place op on a value's shards."""
    value.write_count[0] += 1
    compat.count_write((value,))
    if (view := value.view_of) is not None:
        view.write_back(value)
    if torch.is_grad_enabled():
        if not value.shards[0].is_leaf:
            value.link()
    elif compat.in_function_forward():
        value.expect_history()


def write(target: torch.Tensor, new: Sharded) -> None:
    """Makes `new`, which has the layout of `target`, its contents. For a plain tensor that is the whole value."""
    if not isinstance(target, Sharded):
        target.copy_(new.full())
        return
    if target.view_of is not None and new.requires_grad and not (target.requires_grad and target.is_leaf):
        # Its base gets the history. Writing here too could change what the op has saved for backward.
        target.stored_shards = new.shards
    else:
        if len(new.shards) > 1:
            target.unshare()
        # Writing one shard makes a view stale, so all are read first.
        for shard, contents in list(zip(target.shards, new.shards)):
            shard.copy_(contents)
    note_write(target)

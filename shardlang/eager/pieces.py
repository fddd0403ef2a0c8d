"""Ops between a module's weights and plain tensors, where each process has a batch of its own.

With `<dp: V>` inputs on real ranks, a parallel module takes and returns this process's pieces as plain tensors. An op
such as `F.linear(hidden, model.lm_head.weight)` must not take `hidden` as whole. So the weights are marked, the mark
passes to what is computed from them, and a plain tensor that meets a marked value is a piece. The weight's gradient is
then summed over the processes, as it is inside the module.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardlang import trees
from shardlang.language.layout import Layout
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded, wrap
from shardlang.runtime.spec import Spec


class _Thread(threading.local):
    suspended = False


_thread = _Thread()


@attrs.frozen
class OwnBatch:
    """The mark of a value that meets plain tensors as pieces along `varying`. It is kept in the value's `own_batch`."""

    varying: tuple[str, ...]
    in_use: ClassVar[bool] = False
    """Whether this process has marked anything. If not, ops need not look for marks."""

    @property
    def axes(self) -> tuple[str, ...]:
        return () if _thread.suspended else self.varying


def mark(tree: Any, axes: tuple[str, ...]) -> None:
    """Marks each `Sharded` of a pytree. Without axes, it takes the marks away."""
    OwnBatch.in_use |= bool(axes)
    for x in trees.leaves(tree):
        if type(x) is Sharded:
            x.set_own_batch(OwnBatch(axes) if axes else None)


@contextlib.contextmanager
def plain_tensors_are_whole(whole: bool = True) -> Iterator[None]:
    """Within this, marks have no effect on this thread."""
    before, _thread.suspended = _thread.suspended, _thread.suspended or whole
    try:
        yield
    finally:
        _thread.suspended = before


def as_piece(x: torch.Tensor, mesh: Mesh, axes: tuple[str, ...]) -> Sharded:
    """A plain tensor as this process's piece of a value that is `V` on `axes`."""
    layout = Layout.whole(mesh.backend.shape, x.ndim).with_kind(axes, "V")
    return wrap(mesh, Spec.of(mesh.backend, layout, [tuple(x.shape)], x.dtype, x.device), [x])


def marked_operand(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sharded | None:
    for arg in (*args, *kwargs.values()):
        for x in arg if type(arg) in (list, tuple) else (arg,):
            if type(x) is Sharded and x.own_batch and x.own_batch.axes:
                return x
    return None


def as_weight(x: Any) -> Any:
    """A value that is stored as a weight is whole, as a plain tensor is there, although plain tensors made it `V`."""
    if not _is_marked_piece(x):
        return x
    spec = x.spec
    layout = spec.layout.with_kind(x.own_batch.axes, "I")
    return wrap(x.mesh, Spec.of(spec.backend, layout, spec.shapes, spec.dtype, x.device), x.detach().shards)


def _is_marked_piece(x: Any) -> bool:
    return type(x) is Sharded and bool(x.own_batch) and {x.spec.layout.kind(a) for a in x.own_batch.axes} == {"V"}


def run_on_pieces(op: Callable[..., Any], args: Any, kwargs: Any, marked: Sharded, target: Any) -> Any:
    """Runs `op(args, kwargs)`, which writes into `target` unless that is None, with its plain tensors as pieces."""
    axes = marked.own_batch.axes
    tensors = [x for x in trees.leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    # Optimisers scale weights by plain scalars, which must cost no gather.
    has_pieces = any(_may_be_piece(x) and (x.ndim or differentiated) for x in tensors)
    has_pieces |= {"V", "S"} <= {x.spec.layout.kind(a) for x in tensors if type(x) is Sharded for a in axes}
    if not differentiated and isinstance(target, Sharded | nn.Parameter) and not _is_marked_piece(target):
        # It writes a weight, as loading and merging an adapter do.
        has_pieces, (args, kwargs) = False, trees.map_leaves(as_weight, (args, kwargs))

    def operand(x: Any) -> Any:
        if type(x) is not Sharded:
            return as_piece(x, marked.mesh, axes) if _may_be_piece(x) else x
        layout = x.spec.layout
        split = [axis for axis in axes if layout.kind(axis) == "S"]
        return x.in_layout(layout.with_kind(split, "R")) if split and x is not target else x

    def local(x: Any) -> Any:
        if type(x) is not Sharded:
            return x
        layout = x.spec.layout
        shared = [axis for axis in axes if layout.kind(axis) != "V"]
        return x.in_layout(layout.with_kind(layout.axes("SPRA"), "I").with_kind(shared, "R")).local

    def plain_if_own(x: Any) -> Any:
        own = type(x) is Sharded and x is not target and not x.spec.layout.mesh.real(x.spec.layout.axes("SPA"))
        return local(x) if own else x

    with plain_tensors_are_whole():
        if not has_pieces:
            result = op(args, kwargs)
        elif _may_be_piece(target):
            result = op(*trees.map_leaves(local, (args, kwargs)))
        else:
            result = trees.map_leaves(plain_if_own, op(*trees.map_leaves(operand, (args, kwargs))))
    mark([x for x in trees.leaves(result) if not any(x is given for given in tensors)], axes)
    return result


def _may_be_piece(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not isinstance(x, Sharded | DTensor | nn.Parameter)

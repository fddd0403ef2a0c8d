"""Traces calls in which PyTorch would read a tensor's values, although the result's shape does not depend on them.

Examples are indexing with a scalar tensor, and `torch.tensor` of a list of tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardlang.language.sizes import Size, sizes_in
from shardlang.rules.table import aten
from shardlang.tracing.builder import Trace
from shardlang.tracing.constants import tensors_in
from shardlang.tracing.lifting import lift, literal
from shardlang.tracing.tracer import Tracer, View


def from_tensors(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], symbolic: bool) -> Any:
    """Traces `torch.tensor`, `as_tensor` and the like. A list with tensors or symbolic sizes becomes a stack."""
    at = int(function is torch.Tensor.new_tensor)
    data = args[at] if len(args) > at else kwargs.get("data", kwargs.get("obj"))
    tensors = tensors_in(data) if isinstance(data, list | tuple) else []
    if not tensors and not (symbolic and sizes_in(data)):
        return function(*args, **kwargs)
    wanted = kwargs.get("dtype") or (args[0].dtype if at else None)

    def stacked(item: Any) -> torch.Tensor:
        if isinstance(item, list | tuple):
            return torch.stack([stacked(part) for part in item])
        if isinstance(item, torch.Tensor):
            return item.detach().reshape(())
        if type(item) is Size:
            return torch.full((), item, dtype=wanted or torch.int64, device=place)  # type: ignore[call-overload]
        return torch.tensor(item, dtype=wanted, device=place)

    device = kwargs.get("device") or (args[0].device if at else "cpu" if tensors else None)
    place = tensors[0].device if tensors else device
    return torch.as_tensor(stacked(data), dtype=wanted, device=device)


def _is_position(trace: Trace, item: Any) -> bool:
    """Whether an index is an integer scalar whose value is not known."""
    scalar = isinstance(item, torch.Tensor) and not item.ndim
    return scalar and item.dtype in (torch.int64, torch.int32) and item not in trace.constants


def subscript(trace: Trace, function: Any, x: Any, index: Any, *value: Any) -> Any:
    """`x[index]`, or an assignment to it, where the index may hold integer scalars such as `sl.axis_index`."""
    items = list(index) if isinstance(index, tuple) else [index]
    if any(type(item) is slice and tensors_in(item.start, item.stop) for item in items):
        # PyTorch would ask for a plain number, where a symbol may do.
        index = tuple(items := [_with_numbers(item) if type(item) is slice else item for item in items])
    positions = [i for i, item in enumerate(items) if type(item) is Size or _is_position(trace, item)]
    plain = all(item is None or item is ... or type(item) in (int, slice) for item in _without(items, positions))
    if not positions or not plain:
        return function(x, index, *value)
    at = positions[0]
    if any(item is ... for item in items[:at]):
        dim = x.ndim - sum(item is not None for item in items[at:])
    else:
        dim = sum(item is not None for item in items[:at])
    # PyTorch's own indexing would pin a symbolic size.
    row = x.select(dim, items[at]) if type(items[at]) is Size else _selected(lift(trace, x), dim, items[at])
    return subscript(trace, function, row, tuple(_without(items, [at])), *value)


def _with_numbers(span: slice) -> slice:
    def number(bound: Any) -> Any:
        is_integer = isinstance(bound, Tracer) and bound.dtype in (torch.int64, torch.int32) and not bound.ndim
        return bound.item() if is_integer else bound

    return slice(number(span.start), number(span.stop), span.step)


def _without(items: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    return [item for i, item in enumerate(items) if i not in positions]


def _selected(x: Tracer, dim: int, position: torch.Tensor) -> Tracer:
    """`x.select(dim, position)`, which is a view."""
    index = (*(None,) * dim, position.reshape(1).clone())

    def take(base: Any) -> Any:
        return aten.index.Tensor(base, index).squeeze(dim)

    def put(base: Any, new: Any) -> Any:
        return aten.index_put.default(base, index, new.unsqueeze(dim))

    return x.viewed(take(x).value, _without(x.strides, [dim]), View(take, aten.select.int, put=put))


def with_constant_masks(trace: Trace, op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments of an indexing op, with each constant boolean mask replaced by the indices that it selects."""
    if op is not aten.index.Tensor and op is not aten.index_put.default:
        return args
    indices: list[Any] = []
    for index in args[1]:
        is_mask = index is not None and index.dtype == torch.bool and index.ndim and index in trace.constants
        # PyTorch itself reports a mask of the wrong shape.
        if is_mask and index.shape == args[0].shape[len(indices) : len(indices) + index.ndim]:
            indices += literal(trace, trace.constants.call(torch.nonzero, (index,), {})).unbind(1)
        elif index is not None and index.dtype in (torch.bool, torch.uint8):
            return args
        else:
            indices.append(index)
    return (args[0], indices, *args[2:])

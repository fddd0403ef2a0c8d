"""Tensors whose numbers are read only when a box of them is asked for.

Code that converts a checkpoint, by joining, splitting, transposing or casting tensors, runs on them unchanged. Each op
returns a lazy tensor that knows which boxes of its operands make up a box of itself. So a rank reads its share of the
result straight into its shard. Any other op is computed from whole operands when its result is read.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat, trees
from shardlang.checkpoint.safetensors_files import SLAB_ELEMENTS
from shardlang.errors import refuse
from shardlang.runtime.boxes import Box

aten = torch.ops.aten
Read = Callable[[Box], None]
"""Fills `box.view`, in the view's dtype, with the part of a tensor that starts at `box.offsets`."""


@attrs.frozen(eq=False)
class Contents:
    """How to get a tensor's numbers."""

    shape: torch.Size
    dtype: torch.dtype
    read: Read
    keys: tuple[str, ...] = ()
    """The names of the stored tensors that it comes from."""
    reads_all: bool = False
    """Whether reading any box computes the whole tensor."""

    def copy_of(self, offsets: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
        """One box, as a new tensor on the CPU."""
        tensor = torch.empty(tuple(shape), dtype=self.dtype, device="cpu")
        if tensor.numel():
            self.read(Box(torch.Size(offsets), tensor))
        return tensor

    def whole(self) -> torch.Tensor:
        return self.copy_of([0] * len(self.shape), self.shape)

    def slabs(self) -> Iterator[torch.Tensor]:
        """The whole tensor in row-major order, a small box at a time."""
        whole = Box.whole(torch.empty(self.shape, device="meta"))
        return (self.copy_of(box.offsets, box.view.shape) for box in ([whole] if self.reads_all else _slabs(whole)))


class LazyTensor(torch.Tensor):
    """A tensor without memory. `contents` reads its numbers."""

    contents: Contents
    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls: Any, contents: Contents, device: str | torch.device = "cpu") -> LazyTensor:
        tensor = compat.make_wrapper(cls, contents.shape, dtype=contents.dtype, device=torch.device(device))
        tensor.contents = contents
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.contents = contents_of(value)
        compat.take_metadata(self, LazyTensor(self.contents, self.device))

    def __deepcopy__(self, memo: Any) -> LazyTensor:
        copied = LazyTensor(self.contents, self.device)
        vars(copied).update(vars(self))
        return memo.setdefault(id(self), copied.requires_grad_(self.requires_grad))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"


def contents_of(tensor: torch.Tensor) -> Contents:
    """The contents of a lazy tensor, or of a plain one."""
    if isinstance(tensor, LazyTensor):
        return tensor.contents
    return Contents(tensor.shape, tensor.dtype, functools.partial(_copy_from, tensor.detach()))


def _copy_from(tensor: torch.Tensor, box: Box) -> None:
    if tensor.is_meta:
        raise refuse("A weight is computed from a tensor on the meta device, which holds no data.")
    box.view.copy_(tensor[box.index])


def _dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = [x for x in trees.leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if op.overloadpacket.__name__.endswith("_") and isinstance(args[0], LazyTensor):
        advice = "Load the model whole, and pass it to sl.parallelize."
        raise refuse(f"{op} writes into a weight while its checkpoint is converted, before it has been read.", advice)
    if op is aten.equal.default:
        return _are_equal(*map(contents_of, args))

    def run(operand: Callable[[torch.Tensor], torch.Tensor], device: str) -> Any:
        given, named = trees.map_leaves(lambda x: operand(x) if isinstance(x, torch.Tensor) else x, (args, kwargs))
        return op(*given, **(named | {"device": torch.device(device)} if "device" in named else named))

    if _NEEDS_DATA & set(op.tags) or op.overloadpacket.__name__.endswith("_"):
        return run(lambda x: x.contents.whole() if isinstance(x, LazyTensor) else x, "cpu")
    found = run(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), "meta")
    results, operands = list(trees.leaves(found)), {id(x): contents_of(x) for x in tensors}
    keys = tuple(key for operand in operands.values() for key in operand.keys)
    reads = None if any(x.reads_all for x in operands.values()) else _reads_of_boxes(op, args, kwargs, results)

    def compute(index: int, box: Box) -> None:
        _copy_from(list(trees.leaves(run(lambda x: operands[id(x)].whole(), "cpu")))[index], box)

    device = kwargs.get("device") or next(x.device for x in tensors if isinstance(x, LazyTensor))
    every_read = reads or [functools.partial(compute, index) for index in range(len(results))]
    lazy = [LazyTensor(Contents(x.shape, x.dtype, r, keys, not reads), device) for x, r in zip(results, every_read)]
    return lazy[0] if isinstance(found, torch.Tensor) else type(found)(lazy)


_NEEDS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}


def _reads_of_boxes(op: Any, args: Sequence[Any], kwargs: dict[str, Any], results: list[Any]) -> list[Read] | None:
    """For an op that only moves or casts numbers, how to read a box of each result."""
    kind, result = op.overloadpacket, results[0]

    def argument(position: int, default: Any = 0) -> Any:
        return args[position] if position < len(args) and args[position] is not None else default

    if kind in (aten.cat, aten.stack):
        parts, dim = [contents_of(x) for x in args[0] if x.numel()], argument(1) % result.ndim
        if any(part.dtype != result.dtype for part in parts):
            return None
        return [functools.partial(_read_cat if kind is aten.cat else _read_stack, parts, dim)]
    if not isinstance(args[0], LazyTensor):
        return None
    x = args[0].contents
    if kind in (aten.alias, aten.detach, aten.clone):
        return [x.read]
    if kind is compat.TO_COPY.overloadpacket:
        return [functools.partial(_read_cast, attrs.evolve(x, dtype=result.dtype))]
    if op is aten.view.default or kind in (aten._unsafe_view, aten.squeeze, aten.unsqueeze):
        return [functools.partial(_read_reshaped, x, result.shape)]
    if kind in (aten.t, aten.transpose, aten.permute):
        # Each dimension's size names it, so the result's shape is the permutation.
        order = op(torch.empty(tuple(range(len(x.shape))), device="meta"), *args[1:]).shape
        return [functools.partial(_read_permuted, x, [order.index(dim) for dim in range(len(order))])]
    if kind is aten.slice and argument(4, 1) == 1:
        start = slice(argument(2), None).indices(x.shape[argument(1)])[0]
        return [functools.partial(_read_slice, x, argument(1), start)]
    if kind in (aten.split, aten.split_with_sizes):
        starts = itertools.accumulate((part.shape[argument(2)] for part in results[:-1]), initial=0)
        return [functools.partial(_read_slice, x, argument(2), start) for start in starts]
    if kind in (aten.select, aten.unbind):
        dim = argument(1) % len(x.shape)
        indices = [args[2] % x.shape[dim]] if kind is aten.select else range(len(results))
        return [functools.partial(_read_selected, x, dim, index) for index in indices]
    return None


def _shifted(box: Box, dim: int, distance: int, view: torch.Tensor) -> Box:
    offsets = list(box.offsets)
    offsets[dim] += distance
    return Box(torch.Size(offsets), view)


def _read_slice(x: Contents, dim: int, start: int, box: Box) -> None:
    x.read(_shifted(box, dim, start, box.view))


def _read_selected(x: Contents, dim: int, index: int, box: Box) -> None:
    x.read(Box(torch.Size([*box.offsets[:dim], index, *box.offsets[dim:]]), box.view.unsqueeze(dim)))


def _read_permuted(x: Contents, inverse: list[int], box: Box) -> None:
    x.read(Box(torch.Size(box.offsets[dim] for dim in inverse), box.view.permute(inverse)))


def _read_cast(rounded: Contents, box: Box) -> None:
    if box.view.dtype == rounded.dtype:
        rounded.read(box)
    else:
        for slab in _slabs(box):
            slab.view.copy_(rounded.copy_of(slab.offsets, slab.view.shape))


def _read_cat(parts: Sequence[Contents], dim: int, box: Box) -> None:
    wanted = box.index[dim]
    for part, at in zip(parts, itertools.accumulate((part.shape[dim] for part in parts), initial=0)):
        if (start := max(wanted.start, at)) < (stop := min(wanted.stop, at + part.shape[dim])):
            view = box.view.narrow(dim, start - wanted.start, stop - start)
            part.read(_shifted(box, dim, start - wanted.start - at, view))


def _read_stack(parts: Sequence[Contents], dim: int, box: Box) -> None:
    for index, part in enumerate(parts[box.index[dim]]):
        part.read(Box(box.offsets[:dim] + box.offsets[dim + 1 :], box.view.select(dim, index)))


def _read_reshaped(x: Contents, shape: Sequence[int], box: Box) -> None:
    """Reads the smallest box of `x` that holds this box of `x.reshape(shape)`, or its halves if that one is large."""
    if not box.view.numel():
        return
    old, new = ([math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))] for sizes in (x.shape, shape))
    offsets, sizes = [0] * len(old), list(x.shape)
    strides, position, scale = [0] * len(new), 0, 1
    # Between two strides that both shapes have, dimensions are merged or split only with each other.
    for unit, limit in itertools.pairwise([*sorted(set(old) & set(new)), math.prod(shape) + 1]):
        steps = {dim: stride // unit for dim, stride in enumerate(new) if unit <= stride < limit}
        first = sum(box.offsets[dim] * step for dim, step in steps.items())
        last = sum((box.index[dim].stop - 1) * step for dim, step in steps.items())
        start, length = 0, 1
        for dim, step in ((dim, stride // unit) for dim, stride in enumerate(old) if unit <= stride < limit):
            if length == 1:
                offsets[dim] = first // step % x.shape[dim]
                sizes[dim] = last // step % x.shape[dim] + 1 - offsets[dim]
            start, length = start + offsets[dim] * step, length * sizes[dim]
        for dim, step in steps.items():
            strides[dim] = step * scale
        position, scale = position + (first - start) * scale, scale * length
    if scale > SLAB_ELEMENTS:
        for half in _halves(box):
            _read_reshaped(x, shape, half)
    else:
        box.view.copy_(x.copy_of(offsets, sizes).as_strided(box.view.shape, strides, position))


def _halves(box: Box) -> tuple[Box, Box]:
    dim, size = next((dim, size) for dim, size in enumerate(box.view.shape) if size > 1)
    first, second = box.view.narrow(dim, 0, size // 2), box.view.narrow(dim, size // 2, size - size // 2)
    return Box(box.offsets, first), _shifted(box, dim, size // 2, second)


def _slabs(box: Box) -> list[Box]:
    return [box] if box.view.numel() <= SLAB_ELEMENTS else [slab for half in _halves(box) for slab in _slabs(half)]


def _are_equal(first: Contents, second: Contents) -> bool:
    if first.shape != second.shape:
        return False
    if first.reads_all or second.reads_all:
        return first.whole().equal(second.whole())
    return all(map(torch.equal, first.slabs(), second.slabs()))

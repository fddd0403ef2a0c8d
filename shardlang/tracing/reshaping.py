"""Finds the writes whose effect depends on how the caller's tensors lie in memory.

`reshape`, `flatten` and `contiguous` give a view or a copy, as the strides allow. A trace takes every input to be
contiguous, so with other strides a later write may reach other tensors on one device than it does here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.language.layout import Shape
from shardlang.language.sizes import hinted
from shardlang.tracing.constants import tensors_in
from shardlang.tracing.strides import DimOrder
from shardlang.tracing.tracer import Memory, Tracer, View

_Tensor: Any = torch.Tensor
_ONLY_VIEW = {_Tensor.view, _Tensor.view_as}
"""One device raises where these cannot give a view. A trace makes a copy there."""
VIEW_OR_COPY = {_Tensor.contiguous, _Tensor.reshape_as, *_ONLY_VIEW} | {
    getattr(owner, name) for owner in (torch, _Tensor) for name in ("reshape", "flatten", "ravel")
}
Step = Callable[[torch.Tensor], torch.Tensor]


@attrs.frozen(eq=False)
class Copy:
    """A copy that the trace has made of an input, after which one of the two was written."""

    shape: Shape
    """The input's shape in the traced call."""
    steps: tuple[Step, ...]

    def is_view_of(self, tensor: torch.Tensor) -> bool:
        """Whether on one device the steps may give a view of `tensor`."""
        if (is_contiguous := tensor.is_contiguous()) or _unknown in self.steps:
            return not is_contiguous
        strides = DimOrder.of(tensor.shape, tensor.stride()).strides(self.shape)
        result = base = torch.empty_strided(self.shape, strides, dtype=tensor.dtype, device="meta")
        for step in self.steps:
            result = step(result)
        return compat.same_storage(result, base)


def note_view_or_copy(function: Any, x: Tracer, result: Tracer, kwargs: Mapping[str, Any]) -> None:
    memory, shape = x.memory, hinted(tuple(result.shape))
    if result.memory is memory:
        if memory.reshaped_after is None and function not in _ONLY_VIEW:
            memory.reshaped_after = memory.writes
    elif memory.copies is not None and result.dtype == x.dtype:
        order = kwargs.get("memory_format", torch.contiguous_format)
        is_dense = function in (_Tensor.contiguous, _Tensor.ravel, torch.ravel)
        last: Step = lambda t: (t.contiguous(memory_format=order) if is_dense else t).reshape(shape)  # noqa: E731
        memory.copies.append(((*(_step(view) for view in x.views if view.op), last), result.memory, memory.writes))
        result.memory.copies = []


def _step(view: View) -> Step:
    if view.put or tensors_in(view.args):
        return _unknown
    op, args, index = view.op, hinted(view.args), view.index
    return lambda base: tensors_in(op(base, *args))[index]


def _unknown(base: torch.Tensor) -> torch.Tensor:
    """Stands for a view that depends on another tensor, and so cannot be taken again."""
    raise NotImplementedError


def written_copies(tracer: Tracer) -> list[Copy]:
    """The copies of an input that would change a result if they were views."""
    return [Copy(hinted(tuple(tracer.shape)), tuple(steps)) for steps in _written(tracer.memory)]


def _written(memory: Memory) -> Iterator[Sequence[Step]]:
    for steps, copy, writes in memory.copies or ():
        if copy.writes or memory.writes > writes:
            yield steps
        else:
            yield from ((*steps, *more) for more in _written(copy))

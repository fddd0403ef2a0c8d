"""The order of a tensor's dimensions in memory. A kernel may depend on it, and a collective does not keep it."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import torch


@attrs.frozen
class DimOrder:
    dims: tuple[int, ...]
    """From the largest stride to the smallest: (0, 1) is row-major, and (1, 0) column-major."""
    dense: bool
    """Whether the elements fill their memory, with no gap and no overlap."""
    unit_stride: bool
    """Whether the innermost dimension has a stride of 1."""

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int]) -> DimOrder:
        natural = tuple(range(len(shape)))
        by_stride = tuple(sorted(natural, key=lambda dim: (-strides[dim], shape[dim] == 1)))
        for dims in (natural, by_stride):
            order = DimOrder(dims, dense=True, unit_stride=True)
            if 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, order.strides(shape))):
                return order
        return DimOrder(by_stride, dense=False, unit_stride=strides[by_stride[-1]] == 1)

    def strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The strides of a dense tensor with this order."""
        strides, step = [0] * len(shape), 1
        for dim in reversed(self.dims):
            strides[dim], step = step, step * max(shape[dim], 1)
        return tuple(strides)

    def holds_for(self, tensor: torch.Tensor) -> bool:
        if not self.dense:
            return not self.unit_stride or tensor.stride(self.dims[-1]) == 1 or tensor.size(self.dims[-1]) <= 1
        return tensor.stride() == self.strides(tensor.shape) or tensor.detach().permute(self.dims).is_contiguous()

    def applied_to(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` if it has this order already, and otherwise a copy that does."""
        if self.holds_for(tensor):
            return tensor
        return tensor.permute(self.dims).contiguous().movedim(tuple(range(tensor.ndim)), self.dims)

"""The scaled and grouped matrix products, whose kernels accept only certain strides.

A gather returns a row-major tensor whatever it was given, so each rank restores the strides before the call.
PyTorch's meta kernels make a GPU's demands on strides and dtypes for every device, so the shapes are given here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardlang import compat
from shardlang.graph.flops import Flops, flop_formula_for, product_flops
from shardlang.rules.factoring import Args
from shardlang.rules.table import KERNEL_WRAPPERS, meta_kernel_for, ops_named


def _row_major(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _column_major(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-2) == 1 else x.mT.contiguous().mT


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """Row-major or column-major, whichever starts each row or column at a multiple of 16 bytes."""
    inner, outer = sorted(x.stride()[-2:])
    if inner == 1 and outer * x.itemsize % 16 == 0:
        return x
    return x.contiguous() if x.size(-1) * x.itemsize % 16 == 0 else x.mT.contiguous().mT


def _restriding(op: Any, left: Callable[..., Any], right: Callable[..., Any]) -> Callable[..., Any]:
    def call(a: torch.Tensor, b: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return op(left(a), right(b), *args, **kwargs)

    call.__name__ = compat.op_name(op)
    return call


for _op in ops_named("_scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2"):
    KERNEL_WRAPPERS[_op] = _restriding(_op.default, _row_major, _column_major)
for _op in ops_named("_grouped_mm"):
    KERNEL_WRAPPERS[_op] = _restriding(_op.default, _aligned, _aligned)


@flop_formula_for(*KERNEL_WRAPPERS.values())
def _gemm_flops(left: torch.Tensor, right: torch.Tensor, *_: Any, **__: Any) -> Flops:
    """An operand that is cut into groups meets one matrix of the other in each. Every row is taken to be in a group."""
    groups = len(left) if left.ndim == right.ndim == 3 else 1
    return product_flops(groups * left.shape[-2] * left.shape[-1] * right.shape[-1], left, right)


@meta_kernel_for("_scaled_mm _scaled_mm_v2")
def scaled_shapes(a: Args) -> Any:
    return torch.mm(a.self.float(), a.mat2.float()).to(a.out_dtype or a.self.dtype)


@meta_kernel_for("_grouped_mm")
def grouped_shapes(a: Args) -> Any:
    """An operand with 3 dimensions has a matrix for each group. One with 2 is cut into groups at `offs`."""
    left, right = a.self, a.mat2
    if not {left.ndim, right.ndim} <= {2, 3} or (a.offs is None) != (left.ndim == right.ndim == 3):
        raise RuntimeError("_grouped_mm takes operands of 2 or 3 dimensions, and offsets if either has 2")
    if left.dtype != right.dtype:
        raise RuntimeError(f"_grouped_mm takes operands of one dtype, but got {left.dtype} and {right.dtype}")
    if len({len(x) for x in (left, right, a.offs) if x is not None and x.ndim != 2}) > 1:
        raise RuntimeError("The operands and the offsets of _grouped_mm must have the same number of groups")
    product = left @ right
    if left.ndim != right.ndim:
        product = product.sum(0)
    elif left.ndim == 2:
        product = product.repeat(len(a.offs), 1, 1)
    return product.to(a.out_dtype or left.dtype)

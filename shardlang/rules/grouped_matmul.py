"""Multiplies each expert's rows by that expert's matrix. Rows and experts stay whole, and the matrices may be split."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from shardlang.graph.flops import Flops, flop_formula_for, product_flops
from shardlang.rules.factoring import Call, Factoring, Local
from shardlang.rules.table import local_op, ops_named, rule_for

_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _is_aligned(x: torch.Tensor) -> bool:
    """The kernel takes matrices whose rows or columns start at multiples of 16 bytes, and so does its backward."""
    inner, outer = sorted(x.stride()[-2:])
    starts = (outer, x.shape[-1], x.stride(0) * (x.ndim == 3), x.storage_offset())
    return inner == 1 and all(n * x.itemsize % 16 == 0 for n in starts) and x.numel() > 0


class _DenseGradient(torch.autograd.Function):
    """Makes the gradient contiguous, because the kernel's backward rejects an expanded one, such as a sum's."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.contiguous()


def grouped_product(rows: torch.Tensor, counts: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """PyTorch's grouped kernel where it takes the operands, and otherwise one product for each expert."""
    if rows.is_meta:
        return rows @ matrices[0]
    has_kernel = rows.is_cpu or (rows.is_cuda and torch.cuda.get_device_capability(rows.device) >= (8, 0))
    if has_kernel and rows.dtype in _FUSED_DTYPES and _is_aligned(rows) and _is_aligned(matrices):
        product = F.grouped_mm(rows, matrices, offs=counts.cumsum(0, dtype=torch.int32))
        return _DenseGradient.apply(product) if product.requires_grad else product
    return torch.cat([own @ matrix for own, matrix in zip(rows.split(counts.tolist()), matrices.unbind())])


grouped_product.runs_eagerly = True  # type: ignore[attr-defined]


@local_op("(Tensor rows, Tensor counts, Tensor matrices) -> Tensor")
def grouped_matmul(rows: torch.Tensor, counts: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    return grouped_product(rows, counts, matrices)


@flop_formula_for(grouped_product)
def _flops(rows: torch.Tensor, counts: torch.Tensor, matrices: torch.Tensor) -> Flops:
    return product_flops(rows.numel() * matrices.shape[-1], rows, matrices)


@rule_for(grouped_matmul)
def split_matrices(call: Call) -> Factoring:
    rows, _, matrices = call.operands
    factors = {rows: [None, "k"], matrices: [None, "k", "n"]}
    return Factoring(factors, [[None, "n"]], weight=matrices, local=lambda _: Local(grouped_product, call.operands))


@rule_for(*ops_named("_grouped_mm"))
def split_kernel_operands(call: Call) -> Factoring | None:
    """Splits a matrix dimension only if each shard's rows stay aligned to 16 bytes, as the kernel requires."""
    rows, matrices, *_ = call.operands
    if (rows.ndim, matrices.ndim) != (2, 3) or call.get("bias") is not None:
        return None
    ways = rows.layout.mesh.size(*{axis for x in (rows, matrices) for axis in x.layout.axes("S")})
    units = max((split.units for nest in matrices.layout.splits for split in nest), default=1)
    whole = [f for f, n in zip("kn", matrices.shape[1:]) if n * rows.dtype.itemsize % (16 * ways) or n % units]
    return Factoring({rows: [None, "k"], matrices: [None, "k", "n"]}, [[None, "n"]], whole=whole, weight=matrices)

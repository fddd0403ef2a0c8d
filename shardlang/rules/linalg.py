"""Linear algebra and Fourier transforms. A batch of them splits freely; each matrix or signal stays on one rank."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from shardlang.errors import refuse
from shardlang.rules.batches import along, batched, in_last
from shardlang.rules.factoring import Args, Call, Factoring, Local
from shardlang.rules.table import aten, expansion_for, needs_values, ops_named, rule, rule_for

batched("cholesky cholesky_inverse linalg_cholesky linalg_inv linalg_matrix_exp linalg_matrix_power", [2], [2])
batched("linalg_cholesky_ex linalg_inv_ex", [2], [2, 0])
batched("linalg_det logdet linalg_slogdet", [2], [0, 0])
batched("linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_svdvals", [2], [1, 2])
batched("linalg_svd", [2], [2, 1, 2])
batched("linalg_qr linalg_lu", [2], [2, 2, 2])
batched("geqrf linalg_lu_factor linalg_lu_factor_ex linalg_ldl_factor linalg_ldl_factor_ex", [2], [2, 1, 0])
batched("lu_unpack", [2, 1], [2, 2, 2])
batched("linalg_pinv", [2, 0, 0], [2])
batched("linalg_matrix_rank", [2, 0, 0], [0])
batched("linalg_householder_product", [2, 1], [2])
batched("ormqr linalg_lu_solve linalg_ldl_solve", [2, 1, 2], [2])
batched("cholesky_solve triangular_solve linalg_solve_triangular", [2, 2], [2, 2])
rule(aten.cdist, "... m _, ... n _ -> ... m n")
needs_values("geqrf istft cov corrcoef")


def _solve_for_matrices(op: Any, matrix: torch.Tensor, right: torch.Tensor, **options: Any) -> Any:
    return op(matrix, right.unsqueeze(0), **options)


@rule_for(aten.linalg_solve.default, aten.linalg_solve_ex.default)
def solve(call: Call) -> Factoring | None:
    matrix, right = call.operands
    if right.ndim == 1 or right.shape == matrix.shape[:-1]:
        return in_last(call, [2, 1], [1, 0])
    # PyTorch decides from the shapes whether the right side is a batch of vectors, and a shard's shapes could look like
    # that by accident.
    local = Local(_solve_for_matrices, (call.op, matrix, right), call.given.kwargs)
    return in_last(call, [2, 2], [2, 0], local=(lambda _: local) if right.ndim == matrix.ndim - 1 else None)


def _residuals_are_known(a: Args) -> bool:
    """Whether the shape of `lstsq`'s residuals is known.

    For a tall matrix it depends on its rank, except with "gels".
    """
    driver = (a.driver or ("gelsy" if a.self.device.type == "cpu" else "gels")).lower()
    if driver == "gelsy":
        what = "linalg.lstsq's driver 'gelsy' rounds differently from run to run, so replicas would differ."
        raise refuse(what, 'Pass driver="gels", or use linalg.pinv.')
    return driver == "gels" or a.self.shape[-2] <= a.self.shape[-1]


needs_values("linalg_lstsq", _residuals_are_known)


@rule_for(aten.linalg_cross)
def cross(call: Call) -> Factoring:
    dims = range(call.out.ndim)
    return Factoring(dict.fromkeys(call.operands, dims), [dims], whole=[dims[call.args.dim]])


@rule_for(*ops_named("_fft_c2c _fft_r2c _fft_c2r"))
def fourier(call: Call) -> Factoring:
    return along(call, call.args.dim)


@rule_for(aten.stft, aten.istft)
def short_time_fourier(call: Call) -> Factoring:
    signal = call.x if call.op.overloadpacket is aten.stft else call.out
    batch = ["n"] * (signal.ndim - 1)
    inputs, result = ([*batch, *[None] * (tensor.ndim - len(batch))] for tensor in (call.x, call.out))
    return Factoring({call.x: inputs}, [result])


@expansion_for(aten.trace.default)
def trace(a: Args) -> Any:
    if a.self.ndim != 2 or not any(a.self.sharding.splits):
        return NotImplemented
    diagonal = torch.arange(min(a.self.shape), device=a.self.device)
    return a.self[diagonal, diagonal].sum()


@expansion_for(aten.block_diag.default)
def block_diag(a: Args) -> Any:
    blocks = [torch.atleast_2d(tensor) for tensor in a.tensors]
    if not any(any(block.sharding.splits) for block in blocks):
        return NotImplemented
    rows, before, width = [], 0, sum(block.shape[1] for block in blocks)
    for block in blocks:
        rows.append(F.pad(block, (before, width - before - block.shape[1])))
        before += block.shape[1]
    return torch.cat(rows)

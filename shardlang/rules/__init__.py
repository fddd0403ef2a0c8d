"""One solver, and a table of rules with one file for each family of ops. Importing a family fills the table."""

from shardlang.rules import (  # noqa: F401
    attention,
    batch_norm,
    convolution,
    embeddings,
    factories,
    gemm_kernels,
    indexing,
    linalg,
    linear_cross_entropy,
    losses,
    matmul,
    norms,
    pointwise,
    reductions,
    reshapes,
    rnn,
    scans_and_sorts,
    scattering,
    slices,
    views,
)

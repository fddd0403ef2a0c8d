"""One solver, and a table of rules with one file for each family of ops. Importing a family fills the table."""

from shardlang.rules import (  # noqa: F401
    attention,
    contractions,
    factories,
    images,
    indexing,
    lookups,
    losses,
    matrices,
    norms,
    orders,
    pointwise,
    recurrences,
    reductions,
    reshapes,
    scattering,
    slices,
    statistics,
    views,
)

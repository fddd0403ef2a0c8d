"""Symbolic sizes: integers that stand for a length which changes between calls.

Shapes hold plain ints and `Size`s side by side, and code may treat both alike. Whatever it learns about a `Size` is
recorded as a guard, so its result is right for all the sizes that the guards admit.
"""

from shardlang.language.sizes.environment import NeedsNumbers, SizeEnv, SizeGuard, Values
from shardlang.language.sizes.size import Size, as_dimension, cached_by_size, distinct, is_symbolic, resolved, structure
from shardlang.language.sizes.substitution import Template, at_sizes, hides_size, hinted, pinned, sizes_in

__all__ = [
    "NeedsNumbers",
    "Size",
    "SizeEnv",
    "SizeGuard",
    "Template",
    "Values",
    "as_dimension",
    "at_sizes",
    "cached_by_size",
    "distinct",
    "hides_size",
    "hinted",
    "is_symbolic",
    "pinned",
    "resolved",
    "sizes_in",
    "structure",
]

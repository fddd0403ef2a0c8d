"""Turns the names of weights and submodules into short globs, which tie a model's repeated layers."""

from __future__ import annotations

import functools
import glob
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar

from shardlang.modules.patterns import matching, outermost

_Setting = TypeVar("_Setting")


def as_globs(settings: Mapping[str, _Setting], names: Collection[str]) -> dict[str, _Setting]:
    """Globs that give each name in `settings` its setting, and match no other of `names`.

    `names` are all that the globs will be matched against: a module's parameters and buffers, or its submodules. As in
    `parallelize`, only a glob's outermost matches count.
    """
    matches = functools.cache(lambda pattern: outermost(matching(pattern, names)))

    def is_exact(pattern: str, name: str) -> bool:
        found = matches(pattern)
        alike = all(other in settings and settings[other] == settings[name] for other in found)
        return alike and name in found and len(found) > 1

    globs: dict[str, _Setting] = {}
    covered: set[str] = set()
    for name, setting in settings.items():
        if name not in covered:
            pattern = next((pattern for pattern in _patterns(name) if is_exact(pattern, name)), None)
            globs[pattern or glob.escape(name)] = setting
            covered.update(matches(pattern) if pattern else ())
    return globs


def _patterns(name: str) -> Iterator[str]:
    """`name` with a star for all of its indices, and then for ever fewer of them."""
    parts = [glob.escape(part) for part in name.split(".")]
    indices = [at for at, part in enumerate(parts) if part.isdigit()]
    for count in range(len(indices), 0, -1):
        for starred in itertools.combinations(indices, count):
            yield ".".join("*" if at in starred else part for at, part in enumerate(parts))

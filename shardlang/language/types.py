"""A type: a placement for each of some named mesh axes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping

from shardlang.errors import refuse
from shardlang.language.parser import parse
from shardlang.language.placement import Placement

_parse = functools.lru_cache(maxsize=1024)(parse)


class Type(Mapping[str, Placement]):
    """How a tensor lies on a mesh, such as `Type("<dp: V, tp: S(0)>")`.

    It maps axis names, in any letter case, to placements, and `str` of it parses back. Axes that split
    one dimension nest in the order written, and no other order matters to equality.
    """

    def __init__(self, text: str | Type | Iterable[tuple[str, Placement]] = "") -> None:
        self.entries: tuple[tuple[str, Placement], ...] = (
            _parse(text) if isinstance(text, str) else text.entries if isinstance(text, Type) else tuple(text)
        )
        self._by_name = {axis.casefold(): placement for axis, placement in self.entries}

    @staticmethod
    def of(value: object) -> Type:
        """`value` as a type, or an error that says what a type looks like."""
        if not isinstance(value, str | Type):
            raise refuse(f"Expected a type, but got a {type(value).__name__}.", 'A type reads like "<tp: S(0)>".')
        return value if isinstance(value, Type) else Type(value)

    def __getitem__(self, axis: str) -> Placement:
        return self._by_name[axis.casefold()]

    def __iter__(self) -> Iterator[str]:
        return (axis for axis, _ in self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    @functools.cached_property
    def _canonical(self) -> tuple[tuple[str, Placement], ...]:
        return tuple(sorted(self._by_name.items(), key=lambda e: ("", e[1].dim) if e[1].kind == "S" else (e[0], 0)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Type) and self._canonical == other._canonical

    def __hash__(self) -> int:
        return hash(self._canonical)

    def __str__(self) -> str:
        return "<" + ", ".join(f"{axis}: {placement}" for axis, placement in self.entries) + ">"

    def __repr__(self) -> str:
        return f"Type({str(self)!r})"

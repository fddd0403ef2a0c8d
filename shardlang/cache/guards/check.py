"""Checks a cache entry's guards in each call. A model has thousands, so most are checked without a Python call."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from shardlang import compat
from shardlang.cache.guards.kinds import (
    CONTAINERS,
    MISSING,
    AttributeGuard,
    ContentsGuard,
    EntryGuard,
    Guard,
    InstanceGuard,
    NewAttributeGuard,
    ParametersGuard,
)


class Guards:
    """The guards of one cache entry."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self.guards = list(guards)
        for guard in self.guards:
            # Such a guard has seen one of the tracer's own patches, which has been taken off since.
            if type(guard) in (EntryGuard, AttributeGuard) and not guard.holds():
                guard.value = guard.now()
        self._check = _Check(self.guards)

    def broken(self) -> str | None:
        """The name of some state that has changed, or None."""
        check = self._check
        versions = [*map(compat.dict_version, check.tables)]
        if versions != check.versions:
            for index in itertools.compress(itertools.count(), map(operator.ne, versions, check.versions)):
                if (name := _first_broken(check.of_table[index])) is not None:
                    return name
                if not check.tables[index]:
                    versions[index] = None
            check.versions = versions
        if check.rest_is_untouched():
            return None
        if (name := _first_broken(check.rest)) is None:
            # Equal numbers have taken the place of the old ones, or an empty dict has gained what is not read.
            self._check = _Check(self.guards)
        return name


class _Check:
    """The present state of guards that hold, in the form that is quickest to compare.

    The guards of a dict are skipped while it has the same version. An empty dict can be filled without getting a new
    version, so none is relied on for it.
    """

    def __init__(self, guards: Iterable[Guard]) -> None:
        self.rest: list[Guard] = []
        """The guards that no version covers."""
        self._attributes: dict[str, tuple[list[Any], list[Any]]] = {}
        """By an attribute's name, the objects that have it, and its value on each."""
        self._instances: list[tuple[Any, type, Any]] = []
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        self._others: list[Guard] = []
        by_table: dict[int, tuple[dict[Any, Any], list[Guard]]] = {}
        for guard in guards:
            if table := _plain_dict(guard):
                by_table.setdefault(id(table), (table, []))[1].append(guard)
            else:
                self._add_to_rest(guard, table)
        self.tables = [table for table, _ in by_table.values()]
        self.of_table = [own for _, own in by_table.values()]
        self.versions: list[Any] = list(map(compat.dict_version, self.tables))
        self._views = self._filled + [container.values() for container in self._filled if isinstance(container, dict)]
        self._sizes, self._items = list(map(len, self._filled)), list(itertools.chain(*self._views))

    def _add_to_rest(self, guard: Guard, empty_table: dict[Any, Any] | None) -> None:
        self.rest.append(guard)
        if empty_table is not None:
            self._empty.append(empty_table)
        elif type(guard) is AttributeGuard and (now := guard.now()) is guard.now() and now is not MISSING:
            holders, values = self._attributes.setdefault(guard.attribute, ([], []))
            holders.append(guard.holder)
            values.append(now)
        elif type(guard) is InstanceGuard:
            self._instances.append((guard.holder, guard.value, guard.table))
        elif type(guard) is ContentsGuard and type(guard.container) in CONTAINERS:
            (self._filled if guard.container else self._empty).append(guard.container)
        else:
            self._others.append(guard)

    def rest_is_untouched(self) -> bool:
        try:
            for attribute, (holders, values) in self._attributes.items():
                if not all(map(operator.is_, map(getattr, holders, itertools.repeat(attribute)), values)):
                    return False
            for holder, kind, table in self._instances:
                if type(holder) is not kind or holder.__dict__ is not table:
                    return False
        except (AttributeError, ValueError):
            return False
        if self._filled and (
            list(map(len, self._filled)) != self._sizes
            or not all(map(operator.is_, itertools.chain(*self._views), self._items))
        ):
            return False
        for guard in self._others:
            if not guard.holds():
                return False
        return not (self._empty and any(self._empty))


def _plain_dict(guard: Guard) -> dict[Any, Any] | None:
    """The dict that alone decides whether a guard holds. An `OrderedDict` can be reordered without a new version."""
    if isinstance(guard, EntryGuard | NewAttributeGuard):
        table = guard.table
    elif isinstance(guard, ContentsGuard | ParametersGuard):
        table = guard.container
    else:
        return None
    return table if type(table) is dict else None


def _first_broken(guards: Iterable[Guard]) -> str | None:
    for guard in guards:
        if not guard.holds():
            added = guard.added() if isinstance(guard, NewAttributeGuard) else ()
            return ".".join([guard.name, *map(str, added[:1])])
    return None

"""The part of a function's cache that serves calls which differ only in their sizes and integers."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from shardlang.cache.call_sizes import Numbers, SizeHistory, Symbols, split_key
from shardlang.cache.entry import CacheEntry
from shardlang.cache.reads.call import ReadingCall, Resumed
from shardlang.cache.sized_entry import SizedEntry
from shardlang.errors import Source, is_users
from shardlang.language import limits
from shardlang.language.sizes import NeedsNumbers, SizeGuard, Values

_VARIANTS = 4
"""Entries kept for one key, which differ in the Python state that they read."""


class _Family:
    """The calls whose keys are equal but for their numbers."""

    def __init__(self, numbers: Sequence[Numbers]) -> None:
        self.history = SizeHistory(numbers)
        self.entries: list[CacheEntry] = []
        self.pin = ""
        """What kept the latest symbolic trace from serving all sizes, for the warning about retracing."""


class Lookup:
    """One call's search for a symbolic entry. If it finds none, `trace` makes the next entry."""

    def __init__(self, cache: SymbolicCache, key: Hashable, family: _Family, numbers: Sequence[Numbers]) -> None:
        self._cache, self._key, self._family, self._numbers = cache, key, family, numbers
        self.changed: str | None = None
        """The name of some state that kept an entry from being used."""
        self._broken: tuple[Any, SizeGuard] | None = None

    def find(self, tensors: Sequence[Any], call: ReadingCall) -> SizedEntry | Resumed | None:
        for entry in self._family.entries:
            assert entry.symbols
            if (values := entry.symbols.values(self._numbers)) is None:
                continue
            if broken := entry.broken_size_guard(values):
                self._broken = self._broken or broken
            elif entry.rounds or call.rounds:
                if isinstance(found := call.follow(entry, tensors, values), list):
                    return self._cache.resume(call, entry, found)
                self.changed = found or call.last_read
            elif changed := entry.stale(tensors):
                self.changed = changed
            else:
                return self._cache.keep(self._key, SizedEntry(entry, values))
        return None

    def trace(self, make: Callable[[Symbols | None], CacheEntry]) -> CacheEntry:
        """A new entry, which is a `SizedEntry` if some of the call's numbers are symbolic, unless it reads values."""
        family = self._family
        if (symbols := family.history.symbols_for(self._numbers)) is None:
            return make(None)
        entry = None
        try:
            entry = make(symbols)
            entry.close()
        except (Exception, NeedsNumbers) as error:
            # If it is the user's own error, it comes again with plain numbers, and reads as it does on one device.
            if entry:
                entry.rewind()
            family.pin = _needs("their values", _source_of(error))
            self._cache.failure = "".join(traceback.format_exception(error))
        else:
            pins = [(t.sizes, guard) for t in dict.fromkeys(entry.traces) for guard in t.sizes.guards if guard.pins]
            family.pin = _explained(*pins[0]) if pins else ""
            fixed = {symbol for sizes, guard in pins for symbol in guard.symbols if not sizes.free()[symbol]}
            family.history.note_pins(symbols, fixed)
            family.entries = [entry, *family.entries][: limits.CACHED_TRACES]
            if entry.rounds:
                return entry
            return self._cache.keep(self._key, SizedEntry(entry, symbols.values(self._numbers) or ()))
        entry = make(None)
        family.history.note_pins(symbols, set(range(len(symbols.groups))))
        return entry

    def cause(self) -> str:
        """Why sizes keep the function from having one trace, or nothing if they do not."""
        return self._family.pin or (_explained(*self._broken) if self._broken else "")


def _source_of(error: BaseException) -> Source:
    if isinstance(error, NeedsNumbers):
        return error.source
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return Source(frames[-1].filename, frames[-1].lineno or 0) if frames else Source.here()


def _needs(what: str, source: Source) -> str:
    return f"Sizes that change are symbolic, but this line needs {what}:\n  {source}    {source.text}"


def _explained(sizes: Any, guard: SizeGuard) -> str:
    labels = [sizes.labels[symbol] for symbol in sorted(guard.symbols)]
    if guard.pins:
        return _needs(f"the value of {' and '.join(labels)}", guard.source)
    names = " and ".join(f"s{symbol} is {label}" for symbol, label in zip(sorted(guard.symbols), labels))
    return _needs(f"to know whether {sizes.describe(guard)}, where {names}", guard.source)


class SymbolicCache:
    def __init__(self) -> None:
        self.sized: dict[Hashable, list[SizedEntry]] = {}
        """By whole key, the entries for the latest sizes. They are cheap, so no static trace makes way for them."""
        self.failure = ""
        """The traceback of the latest symbolic trace that failed."""
        self._families: dict[Hashable, _Family] = {}
        self._lock = threading.Lock()

    def look_up(self, key: Sequence[Any], ranks: int) -> Lookup:
        rest, numbers = split_key(key, ranks)
        if (family := self._families.get(rest)) is None:
            with self._lock:
                family = self._families[rest] = _Family(numbers)
                _trim(self._families)
        return Lookup(self, key, family, numbers)

    def resume(self, call: ReadingCall, entry: CacheEntry, values: Sequence[Values]) -> Resumed:
        """The rest of a call whose reads have led to `entry`, and have given its last symbols their values."""
        sized = entry
        if any(values):
            with call.explaining_differences():
                key = entry, *values
                sized = next(iter(self.sized.get(key, ())), None) or self.keep(key, SizedEntry(entry, values))
        return call.finish(entry, sized, values)

    def keep(self, key: Hashable, entry: SizedEntry) -> SizedEntry:
        with self._lock:
            known = self.sized.setdefault(key, [])
            known[:] = [entry, *known][:_VARIANTS]
            _trim(self.sized)
        return entry


def _trim(table: dict[Any, Any]) -> None:
    if len(table) > limits.CACHED_TRACES:
        del table[next(iter(table))]

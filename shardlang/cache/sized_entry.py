"""A cache entry with symbolic sizes, as it runs at one set of sizes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import attrs

from shardlang import trees
from shardlang.cache.compare_traces import check_traces
from shardlang.cache.entry import CacheEntry
from shardlang.cache.trace_call import RankTrace
from shardlang.cache.unsynced import Unsynced
from shardlang.language.sizes import Size, Values, at_sizes
from shardlang.runtime.spec import Spec


class SizedEntry(CacheEntry):
    """It shares the guards and the generated code of `entry`. `values` has those of each local rank's symbols."""

    def __init__(self, entry: CacheEntry, values: Sequence[Values]) -> None:
        vars(self).update(vars(entry), values=values, _unsynced={}, _unsynced_programs={})
        del self.traces, self.keys
        self.symbolic = entry
        if len(set(zip(entry.traces, values))) > 1:
            check_traces(self.name, self.backend.shape, self.traces)
        self.program, self.specs = entry.program.at(values), list(entry.specs)
        for shapes, outputs in entry.symbolic_outputs:
            spec = entry.specs[outputs[0]]
            sized = [tuple([n.at(own) if type(n) is Size else n for n in shape]) for shape, own in zip(shapes, values)]
            spec = Spec.of(spec.backend, spec.layout, sized, spec.dtype, spec.device)
            for output in outputs:
                self.specs[output] = spec
        self.build = lambda results: entry.build([*results, values[0]])

    @functools.cached_property
    def traces(self) -> list[RankTrace]:  # type: ignore[override]
        """The traces with plain numbers. Only plans and checks need them."""
        pairs = list(zip(self.symbolic.traces, self.values))
        plain = {pair: _with_numbers(*pair) for pair in set(pairs)}
        return [plain[pair] for pair in pairs]

    @functools.cached_property
    def keys(self) -> dict[str, Any]:  # type: ignore[override]
        integers = self.symbols.integers if self.symbols else {}
        return self.symbolic.keys | {path: (int, self.values[0][i]) for path, i in integers.items()}

    def symbolic_sizes(self, rank: int) -> dict[str, int]:
        traced, values = self.symbolic.traces[rank], self.values[rank]
        return {label: n for label, n, free in zip(traced.sizes.labels, values, traced.sizes.free()) if free}

    def _make_unsynced(self, leaves: tuple[int, ...]) -> Unsynced | None:
        entry = self.symbolic
        # Passes run again, and may ask more of the sizes than this call's satisfy.
        with contextlib.ExitStack() as stack:
            for traced in set(entry.traces):
                stack.enter_context(traced.sizes.reopened())
            form = entry.unsynced_form(leaves)
            program = form and entry.unsynced_program(form)
        if entry.broken_size_guard(self.values):
            return super()._make_unsynced(leaves)
        if form and program:
            self._unsynced_programs[form] = program.at(self.values)
        return form


def _with_numbers(traced: RankTrace, values: Values) -> RankTrace:
    results = trees.map_leaves(lambda leaf: at_sizes(leaf, values), traced.results)
    return at_sizes(attrs.evolve(traced, results=results), values)

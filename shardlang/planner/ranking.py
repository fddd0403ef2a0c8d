"""Decides which strategy to plan next, from the estimates and from how wrong those have been so far."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy as np

from shardlang.planner.estimates import Estimate
from shardlang.planner.strategies import Strategy
from shardlang.simulation.results import Simulation

_RIDGE = 0.3
_VARIETY = 0.015
"""Each strategy that has been planned makes the others on its mesh seem this much slower."""
_FAILED = 4.0
"""A strategy that cannot be planned counts as this many times slower than its estimate."""


def _features(s: Strategy) -> tuple[Hashable, ...]:
    """Each is false where it is as on one device, for which the estimates are right."""
    return (
        *(size > 1 for size in (s.pp, s.ep, s.cp, s.tp)),
        *(size - 1 for size in (s.pp, s.ep, s.cp, s.tp, s.overlap_chunks)),
        s.tp > 1 and not s.sequence_parallel,
        s.remat and (s.remat, s.pp > 1),
        s.pp == 1 and (s.fsdp and "dp" in s.fsdp, s.regather_weights, s.sums_once, s.microbatches > 1),
        s.pp > 1 and (s.microbatches // s.pp).bit_length() + 1,
    )


class Ranking:
    """Ridge regression on the strategies' settings predicts the logarithm of a planned figure over its estimate."""

    def __init__(self, strategies: Sequence[Strategy], estimates: Sequence[Estimate], capacity: float) -> None:
        self.strategies, self._capacity = strategies, capacity
        columns: dict[Hashable, int] = {None: 0}
        meshes: dict[Hashable, int] = {}
        rows = ([(at, f) if f else None for at, f in enumerate(_features(s))] for s in strategies)
        self._columns = np.array([[columns.setdefault(key, len(columns)) for key in row] for row in rows])
        """For each strategy, the numbers of its features. Those that are false have 0, whose coefficient stays 0."""
        self._meshes = np.array([meshes.setdefault(s.sizes, len(meshes)) for s in strategies])
        self._is_plain = np.array([s.dp == math.prod(s.sizes) for s in strategies])
        figures = np.array([(e.least_seconds, e.least_bytes, e.seconds, e.state, e.working + 1) for e in estimates])
        self._least_seconds, self._least_bytes, self._seconds, self._state, self._working = figures.T
        self._open, self._visits = np.ones(len(strategies), bool), np.zeros(len(meshes))
        self._normal, self._errors = _RIDGE * np.eye(len(columns)), np.zeros((len(columns), 2))

    def _predicted(self) -> tuple[np.ndarray, np.ndarray]:
        slower, larger = (np.exp(own[self._columns].sum(1)) for own in np.linalg.solve(self._normal, self._errors).T)
        return np.maximum(self._seconds * slower, self._least_seconds), self._state + self._working * larger

    def fastest(self, within: float) -> int | None:
        """The index of the most promising strategy whose bounds let it fit, and take less than `within` seconds."""
        seconds, memory = self._predicted()
        over = np.maximum(memory / self._capacity - 1, 0)
        # One that seems a little too large is still worth a plan, if it is fast.
        score = seconds * (1 + _VARIETY * self._visits[self._meshes]) * (1 + over / 3 + 10 * over**2)
        among = (self._least_bytes <= self._capacity) & (self._least_seconds < within)
        # Plain data parallelism goes first, since its estimates are the best, and the others must beat it.
        plain = among & self._is_plain & (over == 0) & self._open.all()
        return self._least(score, plain if plain.any() else among)

    def smallest(self) -> int | None:
        return self._least(self._predicted()[1], self._open)

    def _least(self, score: np.ndarray, among: np.ndarray) -> int | None:
        indices = np.flatnonzero(self._open & among)
        # Rounding keeps the order the same under any library for linear algebra.
        return int(indices[np.log(score[indices]).round(6).argmin()]) if len(indices) else None

    def record(self, index: int, found: Simulation | None) -> None:
        self._open[index] = False
        self._visits[self._meshes[index]] += 1
        errors = [math.log(_FAILED)] * 2
        if found:
            working = max(found.peak_bytes - self._state[index], 1)
            errors = [math.log(found.seconds / self._seconds[index]), math.log(working / self._working[index])]
        own = self._columns[index][self._columns[index] > 0]
        self._normal[np.ix_(own, own)] += 1
        self._errors[own] += errors

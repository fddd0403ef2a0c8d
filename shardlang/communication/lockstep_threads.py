"""Runs a function once for each `V` piece, in threads that take turns and can exchange tensors."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


class _Abandoned(Exception):
    """Another thread failed, and its error is the one to report."""


class Turns:
    """Runs threads one at a time, and switches between them only in `swap`.

    Each thread sees `generator` as its own: it begins in the state `start`, and is restored after each switch.
    """

    def __init__(self, generator: torch.Generator, start: torch.Tensor) -> None:
        self._generator, self._start = generator, start
        self._turn = threading.Condition()
        self._posted: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
        self._counts: collections.Counter[Any] = collections.Counter()
        self._waiting: dict[int, Callable[[], bool]] = {}
        self._alive = 0
        self._error: BaseException | None = None

    def run(self, function: Callable[[int], Any], ranks: Sequence[int]) -> list[Any]:
        """Calls `function(rank)` for each of `ranks`, and returns the results, or raises the first error."""

        def turn(rank: int) -> Any:
            with self._turn:
                try:
                    self._generator.set_state(self._start)
                    return function(rank)
                except BaseException as error:
                    self._error = self._error or error
                finally:
                    self._alive -= 1
                    self._turn.notify_all()

        self._alive = len(ranks)
        if len(ranks) == 1:
            results = [turn(ranks[0])]
        else:
            with ThreadPoolExecutor(len(ranks)) as pool:
                results = list(pool.map(turn, ranks))
        if self._error is not None:
            raise self._error
        return results

    def swap(self, rank: int, group: tuple[int, ...], value: Any) -> list[Any]:
        """An all-gather between threads: waits until all of `group` make this call, and returns their values."""
        self._counts[rank, group] += 1
        posted = self._posted[group, self._counts[rank, group]]
        posted[rank], state = value, self._generator.get_state()
        self._waiting[rank] = lambda: len(posted) == len(group)
        self._turn.notify_all()
        while len(posted) < len(group):
            if self._error is not None:
                raise _Abandoned
            if len(self._waiting) == self._alive and not any(ready() for ready in self._waiting.values()):
                raise AssertionError(f"Ranks {sorted(self._waiting)} wait for a collective that others skip.")
            self._turn.wait()
        del self._waiting[rank]
        self._generator.set_state(state)
        return [posted[member] for member in group]

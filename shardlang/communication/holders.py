"""The ranks of this process that are at one stage of a pipeline."""

from __future__ import annotations

import functools

from shardlang.communication.backend import Backend
from shardlang.communication.simulator import Simulator
from shardlang.language.layout import Layout


def holders(backend: Backend, layout: Layout) -> tuple[Backend, tuple[int, ...]]:
    """A backend for the local ranks that hold values of `layout`, and their indices among all local ranks."""
    places = tuple(place for place, coords in enumerate(backend.coords) if layout.is_held_at(coords))
    return backend if len(places) in (0, len(backend.ranks)) else _simulator(backend, places), places


@functools.lru_cache(maxsize=1024)
def _simulator(whole: Backend, places: tuple[int, ...]) -> Simulator:
    return Simulator(whole.shape, whole.device, [whole.ranks[place] for place in places])

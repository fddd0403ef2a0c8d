"""Keeps the function of `sl.accumulate` from reading a buffer that a deferred call has yet to update."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from shardlang.api.deferred import too_early
from shardlang.errors import Source
from shardlang.runtime.sharded import Sharded

_ADVICE = "Such a buffer may be read only by tensor ops in the model, or in an op with one of its results."


class StaleBuffers:
    """The buffers that deferred calls will update. Between `hide` and `reveal`, reading their shards raises."""

    def __init__(self) -> None:
        self._buffers: dict[int, Sharded] = {}
        self._hidden: list[tuple[Sharded, Any]] = []
        """Each hidden buffer, with the function that lazily computed its shards before it was hidden, if any."""

    def __bool__(self) -> bool:
        return bool(self._buffers)

    def hide(self, more: Iterable[Any] = ()) -> None:
        for x in more:
            if type(x) is not Sharded:
                raise too_early("The update of a plain buffer", "Shard the buffer, as sl.parallelize does.")
            self._buffers[id(x)] = x
        for x in self._buffers.values():
            self._hidden.append((x, None if "shards" in vars(x) else x.compute_shards))
            x.defer(_refuse_shards)

    def reveal(self) -> None:
        while self._hidden:
            x, compute = self._hidden.pop()
            if compute is None:
                x.shards = x.stored_shards
            else:
                x.defer(compute)

    def check(self, tensors: Iterable[Any], reader: str, source: Source) -> None:
        if any(id(x) in self._buffers for x in tensors):
            raise too_early(f"{reader} reads a buffer that an earlier call updates, so it", _ADVICE, source)


def _refuse_shards(_: Sharded) -> NoReturn:
    raise too_early("This reads a buffer that an earlier call updates, so it", _ADVICE)

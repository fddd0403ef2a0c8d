"""Random streams: equal on replicas, independent on shards, and the same again when recomputed."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator

import attrs
import torch

from shardlang import compat

_REMEMBERED_CALLS = 4096
_default_generators = threading.RLock()


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@attrs.frozen
class Streams:
    """The randomness of one call."""

    seed: int

    @contextlib.contextmanager
    def draw(self, op: int, shard: int, device: torch.device) -> Iterator[None]:
        """Seeds the default generator for one op on one shard, and puts its state back afterwards."""
        generator = default_generator(device)
        with _default_generators:
            state = generator.get_state()
            generator.manual_seed(hash((self.seed, op, shard)) % 2**63)
            try:
                yield
            finally:
                generator.set_state(state)


class RandomState:
    """A mesh's seed and its count of calls, which are the same in every process."""

    def __init__(self, seed: int = 0) -> None:
        self.seed, self.calls = seed, 0
        self._recent: collections.OrderedDict[int, Streams] = collections.OrderedDict()

    def next_call(self) -> Streams:
        with _default_generators:
            # A checkpoint around the call restores PyTorch's generator before it recomputes, so this draw
            # recognises the call that is being repeated.
            token = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
            if not (compat.in_backward() and token in self._recent):
                self.calls += 1
                self._recent[token] = Streams(hash((self.seed, self.calls)))
                self._recent.move_to_end(token)
                if len(self._recent) > _REMEMBERED_CALLS:
                    self._recent.popitem(last=False)
            return self._recent[token]

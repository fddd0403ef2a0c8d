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


@contextlib.contextmanager
def _borrowed(device: torch.device) -> Iterator[torch.Generator]:
    """The device's default generator, whose state is put back afterwards."""
    generator = default_generator(device)
    with _default_generators:
        state = generator.get_state()
        try:
            yield generator
        finally:
            generator.set_state(state)


@attrs.frozen(eq=False)
class Streams:
    """The randomness of one call."""

    mesh: RandomState
    seed: int
    _before: dict[int, torch.Tensor] = attrs.field(factory=dict)

    @contextlib.contextmanager
    def draw(self, op: int, shard: int, device: torch.device) -> Iterator[None]:
        """Runs one op on one shard with a stream of their own."""
        with _borrowed(device) as generator:
            generator.manual_seed(hash((self.seed, op, shard)) % 2**63)
            yield

    @contextlib.contextmanager
    def draw_whole(self, op: int, device: torch.device) -> Iterator[None]:
        """Runs one op on the stream that one device would use. Only its first run advances that stream."""
        with _borrowed(device) as generator:
            first, whole = op not in self._before, self.mesh.whole
            if device not in whole:
                whole[device] = generator.manual_seed(self.mesh.seed).get_state()
            self._before.setdefault(op, whole[device])
            generator.set_state(self._before[op])
            yield
            if first:
                whole[device] = generator.get_state()


class RandomState:
    """A mesh's seed and its count of calls, which are the same in every process."""

    def __init__(self, seed: int = 0) -> None:
        self.seed, self.calls = seed, 0
        self.whole: dict[torch.device, torch.Tensor] = {}
        """The generator state that one device would have by now."""
        self._recent: collections.OrderedDict[int, Streams] = collections.OrderedDict()

    def next_call(self) -> Streams:
        with _default_generators:
            # A checkpoint around the call restores PyTorch's generator before it recomputes, so this draw
            # recognises the call that is being repeated.
            token = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
            if not (compat.in_backward() and token in self._recent):
                self.calls += 1
                self._recent[token] = Streams(self, hash((self.seed, self.calls)))
                self._recent.move_to_end(token)
                if len(self._recent) > _REMEMBERED_CALLS:
                    self._recent.popitem(last=False)
            return self._recent[token]

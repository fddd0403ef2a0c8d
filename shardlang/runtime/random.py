"""Random streams: equal on replicas, independent on shards, and the same again when recomputed."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Hashable, Iterator

import attrs
import torch

from shardlang import compat
from shardlang.errors import refuse

States = dict[torch.device, torch.Tensor]
"""The state that each of one device's generators would be in. One that is missing has just been seeded."""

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

    seed: int
    call: int
    whole: States
    _before: dict[Hashable, torch.Tensor] = attrs.field(factory=dict)

    @contextlib.contextmanager
    def draw(self, op: Hashable, shard: int, device: torch.device) -> Iterator[None]:
        """Runs one op on one shard with a stream of their own. `op` is made of integers, whose hash is fixed."""
        with _borrowed(device) as generator:
            generator.manual_seed(hash((self.seed, self.call, op, shard)) % 2**63)
            yield

    @contextlib.contextmanager
    def draw_whole(self, op: Hashable, device: torch.device) -> Iterator[None]:
        """Runs one op on the stream that one device would use. Only its first run advances that stream."""
        with _borrowed(device) as generator:
            first = op not in self._before
            if device not in self.whole:
                self.whole[device] = generator.manual_seed(self.seed).get_state()
            generator.set_state(self._before.setdefault(op, self.whole[device]))
            yield
            if first:
                self.whole[device] = generator.get_state()


@attrs.frozen
class _Call:
    """What it takes to repeat a call's draws, for a checkpoint around it."""

    token: int
    clock: int
    seed: int
    number: int
    whole: States


_recent: collections.deque[_Call] = collections.deque(maxlen=_REMEMBERED_CALLS)


def _repeated(token: int) -> _Call | None:
    """The call that backward is recomputing. Calls share a token if PyTorch was seeded again between them."""
    calls = [call for call in _recent if call.token == token]
    name, clock = compat.running_node()
    # A reentrant checkpoint's node is made before its calls. In the other kind, a later node asks for them.
    if name == "CheckpointFunctionBackward":
        nearest = [call for call in calls if call.clock > clock][:1]
    else:
        nearest = [call for call in calls if call.clock <= clock][-1:]
    return next(iter(nearest or reversed(calls)), None)


class RandomState:
    """A mesh's seed and its count of calls, which are the same in every process."""

    def __init__(self, seed: int = 0) -> None:
        self.seed, self.calls = seed, 0
        self.whole: States = {}

    def next_call(self) -> Streams:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            # A replay runs no Python, so it cannot seed each op. A graph-safe generator only moves forward, by an
            # amount that depends on the shard's size, so a checkpoint could not repeat its draws either.
            raise refuse(
                "A shard_fn that draws random numbers cannot be captured in a CUDA graph: "
                "replicas would draw different ones when it is replayed.",
                "Draw them in a shard_fn outside the graph and pass them as an argument, or turn dropout off.",
            )
        with _default_generators:
            # A checkpoint around the call restores PyTorch's generator before it recomputes, so this draw
            # recognises the call that is being repeated.
            token = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
            if compat.in_backward() and (call := _repeated(token)):
                return Streams(call.seed, call.number, dict(call.whole))
            self.calls += 1
            _recent.append(_Call(token, compat.autograd_clock(), self.seed, self.calls, dict(self.whole)))
            return Streams(self.seed, self.calls, self.whole)

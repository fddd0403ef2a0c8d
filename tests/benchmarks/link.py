"""A model of one rank's network link, on which the fake process group's collectives take time but no CPU."""

import contextlib
import math
import time
from unittest import mock

import attrs
import torch.distributed as dist

from shardlang import compat


def _all_reduce(ranks, tensors, *_):
    return 2 * (ranks - 1) / ranks * sum(tensor.nbytes for tensor in tensors)


def _all_gather(ranks, whole, piece, *_):
    return whole.nbytes - piece.nbytes


def _reduce_scatter(ranks, piece, whole, *_):
    return whole.nbytes - piece.nbytes


# The bytes that a rank sends around a ring, for each method of a process group. PyTorch 2.13 renamed two of them.
RENAMED = compat.ALL_GATHER == "all_gather_single"
BYTES_SENT = {
    "allreduce": _all_reduce,
    "all_gather_single" if RENAMED else "_allgather_base": _all_gather,
    "reduce_scatter_single" if RENAMED else "_reduce_scatter_base": _reduce_scatter,
}


@attrs.define
class Link:
    """Carries one collective at a time, in the order in which they start. Each takes `latency + bytes / rate` seconds.

    By the "wall" clock, a wait really lasts until the collective ends. The "cpu" clock counts this process's CPU time,
    and a wait only moves it forward, so that other programs on the machine do not disturb it.
    """

    clock: str = "wall"
    rate: float = math.inf
    latency: float = 0.0
    calls: int = 0
    sent: float = 0.0
    waits: list[float] = attrs.Factory(list)
    """How long each wait has lasted, in order."""
    idle_from: float = 0.0
    skipped: float = 0.0

    def now(self):
        return time.perf_counter() if self.clock == "wall" else time.process_time() + self.skipped

    def send(self, size):
        self.calls, self.sent = self.calls + 1, self.sent + size
        self.idle_from = max(self.idle_from, self.now()) + self.latency + size / self.rate
        return _Work(self, self.idle_from)

    def wait_until(self, end):
        self.waits.append(max(end - self.now(), 0.0))
        if self.clock == "cpu":
            self.skipped += self.waits[-1]
        # It spins, because a sleep ends late and lets the core go cold.
        while self.clock == "wall" and self.now() < end:
            pass

    @contextlib.contextmanager
    def installed(self):
        """Sends the collectives of every process group over this link."""
        with contextlib.ExitStack() as stack:
            for name, size in BYTES_SENT.items():
                method = self._delayed(getattr(dist.ProcessGroup, name), size)
                stack.enter_context(mock.patch.object(dist.ProcessGroup, name, method))
            yield self

    def _delayed(self, method, size):
        def delayed(group, *args):
            method(group, *args)
            work = self.send(size(group.size(), *args))
            if args[-1].asyncOp:
                return work
            work.wait()
            return None

        return delayed


class _Work(dist.Work):
    def __init__(self, link, end):
        super().__init__()
        self.link, self.end = link, end

    def wait(self, timeout=None):
        self.link.wait_until(self.end)
        return True

"""Lets the ranks of a group wait for each other and add up a number, without using the group's own collectives."""

from __future__ import annotations

import datetime
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

PROCESSES_ON_THE_STORE = 128
"""A job of more processes than this counts as large."""
_PATIENCE = 0.9
"""The part of the time-out that a rank waits. Its error then comes before NCCL's watchdog ends the job."""


class Absent(Exception):
    """Some ranks did not come to a rendezvous. The argument says how long this one waited."""


class Rendezvous:
    """All `size` ranks call `sum` the same number of times.

    It uses c10d's key-value store, which needs no GPU and no new connection. That is one server for all processes, so
    a large job uses it only for the first rendezvous, and after that an all-reduce on a process group of its own.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: float,
        device: torch.device,
        new_group: Callable[[], Any],
    ) -> None:
        self._shared, self._rank, self._size, self._seconds = store, rank, size, _PATIENCE * timeout
        self._device, self._new_group = device, new_group
        self._count_bits = size.bit_length()
        self.modulus = 1 << (63 - 2 * self._count_bits)
        """Sums are taken modulo this, so that they fit in 64 bits beside a count of the ranks."""
        self.completed = 0
        self._large = dist.get_world_size() > PROCESSES_ON_THE_STORE

    @functools.cached_property
    def store(self) -> dist.Store:
        """Keys that only this group uses. A store can outlive `destroy_process_group`, and so hold an earlier job's."""
        return dist.PrefixStore(f"job {self._shared.add(f'jobs of rank {self._rank}', 1)}", self._shared)

    def sum(self, number: int) -> int:
        """Returns the sum of all ranks' numbers, modulo `modulus`. Raises `Absent` if they do not all come in time."""
        start, term = time.monotonic(), (number % self.modulus << self._count_bits) + 1
        try:
            total = self._all_reduce(term) if self._large and self.completed else self._through_the_store(term)
        except RuntimeError as error:
            raise Absent(time.monotonic() - start) from error
        self.completed += 1
        return (total >> self._count_bits) % self.modulus

    def _is_complete(self, total: int) -> bool:
        return total % (1 << self._count_bits) == self._size

    def _through_the_store(self, term: int) -> int:
        start, key = time.monotonic(), f"sum {self.completed}"
        total = self.store.add(key, term)
        if self._is_complete(total) and self.completed:
            self.store.delete_key(f"sum {self.completed - 1}")
        # `store.wait` would keep this process's other threads from the store, and a FileStore's sleeps for 10 ms.
        while not self._is_complete(total):
            waited = time.monotonic() - start
            if waited > self._seconds:
                # Leave, so that a rank that comes later does not go on into the collective.
                if not self._is_complete(self.store.add(key, -term) + term):
                    raise Absent(waited)
                return self.store.add(key, term)
            time.sleep(min(waited / 8, 0.05) + 1e-5 * dist.get_world_size())
            total = self.store.add(key, 0)
        return total

    def _all_reduce(self, term: int) -> int:
        total = torch.tensor([term], device=self._device)
        self._new_group().allreduce([total]).wait(datetime.timedelta(seconds=self._seconds))
        return int(total)

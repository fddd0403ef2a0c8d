"""Carries activations and their gradients between stages."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist

from shardlang.communication.backend import Backend
from shardlang.communication.distributed import Distributed, movable
from shardlang.graph.nodes import Value
from shardlang.language.layout import Shape

_connected: weakref.WeakSet[Any] = weakref.WeakSet()
_LAG = 4
"""A send is waited for this many ticks later, when its receiver has had time for a forward and a backward."""


class Mailbox:
    """Passes tensors directly between local ranks, and to other processes in one batch of sends for each tick."""

    def __init__(self, backend: Backend, axis: str) -> None:
        self._group = backend.groups[axis,] if isinstance(backend, Distributed) else None
        self._device, self._ways = backend.device, backend.shape.size(axis)
        self._arrived: dict[Hashable, tuple[torch.Tensor, list[Any]]] = {}
        self._batch: list[tuple[Any, torch.Tensor, int, list[Any]]] = []
        self._sending: collections.deque[list[tuple[torch.Tensor, list[Any]]]] = collections.deque()
        if self._group and self._device.type != "cpu" and self._group.process_group not in _connected:
            # NCCL needs all ranks of a group to join its first call, but a send involves only two.
            dist.all_reduce(torch.zeros(1, device=self._device), group=self._group.process_group)
            _connected.add(self._group.process_group)

    def hand_over(self, key: Hashable, tensor: torch.Tensor) -> None:
        self._arrived[key] = tensor, []

    def send(self, tensor: torch.Tensor, stage: int) -> None:
        if tensor.numel():
            self._batch.append(
                (dist.isend, tensor.to(self._device).resolve_conj().resolve_neg().contiguous(), stage, [])
            )

    def expect(self, key: Hashable, shape: Shape, like: Value, stage: int) -> None:
        tensor, works = torch.empty(shape, dtype=like.dtype, device=self._device), list[Any]()
        self._arrived[key] = tensor, works
        if tensor.numel():
            self._batch.append((dist.irecv, tensor, stage, works))

    def post(self) -> None:
        """Starts this tick's sends and receives. It waits for the sends of a few ticks ago, to free their tensors."""
        batch, self._batch = self._batch, []
        if batch and (group := self._group):
            calls = [
                dist.P2POp(op, movable(x), group=group.process_group, group_peer=group.order[stage % self._ways])
                for op, x, stage, _ in batch
            ]
            works = dist.batch_isend_irecv(calls)
            # NCCL gives one work for the whole batch.
            for index, (*_, own) in enumerate(batch):
                own += works[index : index + 1] if len(works) == len(batch) else works
        self._sending.append([(x, works) for op, x, _, works in batch if op is dist.isend])
        if len(self._sending) > _LAG:
            self._wait_for_oldest()

    def take(self, key: Hashable, device: torch.device) -> torch.Tensor:
        tensor, works = self._arrived.pop(key)
        for work in works:
            work.wait()
        return tensor.to(device)

    def close(self) -> None:
        while self._sending:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        for _, works in self._sending.popleft():
            for work in works:
                work.wait()

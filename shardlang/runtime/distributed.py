"""Runs one rank in this process, over torch.distributed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs
import torch
import torch.distributed as dist

from shardlang import compat
from shardlang.graph.transfers import Transfer
from shardlang.language.mesh_shape import Coords, MeshShape
from shardlang.runtime.backend import Backend
from shardlang.runtime.exchange import Exchange, check_first_order
from shardlang.runtime.groups import Groups

_T = TypeVar("_T")
_COMBINE = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_MOVABLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8}


def _flat(buffer: torch.Tensor) -> torch.Tensor:
    """A flat view that Gloo and NCCL can move: other dtypes go as bytes."""
    flat = buffer.view(-1)
    return flat if flat.dtype in _MOVABLE else flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _real(buffer: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(buffer) if buffer.is_complex() else buffer).view(-1)


@attrs.frozen(eq=False)
class Group:
    """The collectives of one process group, on contiguous buffers whose first dimension counts members."""

    process_group: Any
    order: list[int]
    """The process group's rank for each member. They differ where a mesh's ranks are not in increasing order."""

    def _by_rank(self, stacked: torch.Tensor) -> torch.Tensor:
        in_order = self.order == sorted(self.order)
        return stacked if in_order else stacked[[self.order.index(i) for i in range(len(self.order))]].contiguous()

    def _by_member(self, stacked: torch.Tensor) -> torch.Tensor:
        return stacked if self.order == sorted(self.order) else stacked[self.order]

    def all_reduce(self, exchange: Exchange, buffer: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(buffer, _COMBINE[exchange.combine], self.process_group)
        return buffer

    def all_gather(self, exchange: Exchange, buffer: torch.Tensor) -> torch.Tensor:
        out = buffer.new_empty(len(self.order), *buffer.shape)
        getattr(dist, compat.ALL_GATHER)(_flat(out), _flat(buffer), group=self.process_group)
        return self._by_member(out)

    def reduce_scatter(self, exchange: Exchange, buffer: torch.Tensor) -> torch.Tensor:
        out = buffer.new_empty(buffer.shape[1:])
        getattr(dist, compat.REDUCE_SCATTER)(_real(out), _real(self._by_rank(buffer)), group=self.process_group)
        return out

    def all_to_all(self, exchange: Exchange, buffer: torch.Tensor) -> torch.Tensor:
        out = buffer.new_empty(buffer.shape)
        dist.all_to_all_single(_flat(out), _flat(self._by_rank(buffer)), group=self.process_group)
        return self._by_member(out)

    def ppermute(self, exchange: Exchange, buffer: torch.Tensor) -> torch.Tensor:
        # One all-to-all with empty parts, because NCCL's first send or receive in a group needs every rank.
        out, sent = buffer.new_zeros(buffer.shape), _flat(buffer)
        sends, receives = [0] * len(self.order), [0] * len(self.order)
        for start, to in exchange.transfer.pairs:
            sends[self.order[to]] += len(sent) * (start == exchange.member)
            receives[self.order[start]] += len(sent) * (to == exchange.member)
        dist.all_to_all_single(_flat(out)[: sum(receives)], sent[: sum(sends)], receives, sends, self.process_group)
        return out


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.dual = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        check_first_order()
        return None, None, ctx.dual(gradient)


class Distributed(Backend):
    kind = "distributed"

    def __init__(self, shape: MeshShape, device: torch.device, processes: Sequence[int], groups: Groups) -> None:
        """`processes` gives the global rank of each rank of the mesh."""
        super().__init__(shape, device, [list(processes).index(dist.get_rank())])
        self.processes = tuple(processes)
        self.groups = {axes: Group(*group) for axes, group in groups.items()}

    def _function(self, transfer: Transfer, coords: Coords) -> Callable[[torch.Tensor], torch.Tensor]:
        exchange = Exchange(transfer, coords)
        if not exchange.communicates:
            return exchange.local
        collective = getattr(self.groups[exchange.group], exchange.action)
        return lambda x: exchange.receive(collective(exchange, exchange.send(x)))

    def step(self, transfer: Transfer, differentiable: bool, coords: Coords) -> Any:
        forward = self._function(transfer, coords)
        if not differentiable:
            return forward
        return functools.partial(_Step.apply, forward, self._function(transfer.dual, coords))

    def run(self, functions: Sequence[Callable[..., Any]], inputs: Sequence[Sequence[Any]]) -> list[Any]:
        return [functions[0](*inputs[0])]

    def share(self, local: Sequence[_T]) -> list[_T]:
        if not self.groups:
            return list(local)
        everyone = self.groups[self.shape.real(self.shape.axes)]
        shared: list[Any] = [None] * self.shape.ranks
        dist.all_gather_object(shared, local[0], everyone.process_group)
        return [shared[rank] for rank in everyone.order]

"""Applies a function to whole matrices, each on its owner: one all-to-all takes the shards there, and one back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist

from shardlang.communication.backend import Backend, Shards
from shardlang.communication.call_stacks import innermost, users_stack
from shardlang.communication.distributed import Distributed
from shardlang.communication.recording import add_record
from shardlang.language.mesh_shape import Coords
from shardlang.optim.owners import Matrix, Owners, choose_owners
from shardlang.runtime.cross_mesh import Selection

Tensors = Mapping[int, torch.Tensor]
"""One rank's tensor for each of some matrices, by the matrix's index."""


@attrs.frozen
class _Message:
    """One shard of a matrix, as the rank at one end sees it."""

    peer: int
    """The rank at the other end, by its position in the buffers of the all-to-all."""
    index: int
    part: Selection
    """Where it lies in this rank's tensor, which is the whole matrix or that shard."""


class _Messages:
    """All that one rank sends, or receives, in one all-to-all. `shapes` are those of its tensors."""

    def __init__(self, messages: Sequence[_Message], shapes: Mapping[int, Sequence[int]], peers: int) -> None:
        self.messages = sorted((m for m in messages if m.part.numel), key=lambda m: (m.peer, m.index))
        self.shapes, self.counts = shapes, [0] * peers
        for message in self.messages:
            self.counts[message.peer] += message.part.numel

    def _views(self, buffer: torch.Tensor) -> Iterator[tuple[_Message, torch.Tensor]]:
        pieces = buffer.split_with_sizes([message.part.numel for message in self.messages])
        return ((message, piece.view(message.part.shape)) for message, piece in zip(self.messages, pieces))

    def pack(self, tensors: Callable[[int], torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        buffer = like.new_empty(sum(self.counts))
        for message, view in self._views(buffer):
            view.copy_(message.part.read(tensors(message.index)))
        return buffer

    def unpack(self, buffer: torch.Tensor) -> dict[int, torch.Tensor]:
        tensors = {}
        for message, view in self._views(buffer):
            if list(view.shape) == list(shape := self.shapes[message.index]):
                tensors[message.index] = view
                continue
            if message.index not in tensors:
                tensors[message.index] = buffer.new_empty(shape)
            message.part.write(tensors[message.index], view)
        return {index: buffer.new_empty(shape) for index, shape in self.shapes.items() if 0 in shape} | tensors


@attrs.frozen
class _Leg:
    """One rank's part in one all-to-all."""

    sends: _Messages
    receives: _Messages
    position: int
    """Its own position in the buffers."""


def _legs(backend: Backend, matrices: Sequence[Matrix], owners: Owners, coords: Coords) -> list[tuple[_Leg, _Leg]]:
    """For each round, one rank's way to the owners and its way back."""
    grid, team = backend.shape, owners.team(coords)
    peers, ways, me = grid.size(*owners.axes), grid.size(*owners.split), team.index(dict(coords))
    order = backend.groups[owners.axes].order if isinstance(backend, Distributed) else range(peers)
    positions = [order[grid.rank(member, owners.axes)] for member in team]
    replica = range(me // ways * ways, me // ways * ways + ways)

    @functools.cache
    def held(matrix: Matrix, member: int) -> Selection:
        return Selection(matrix.layout.held_ranges(matrix.shape, team[member]))

    legs = []
    for owned in owners.rounds:
        shapes = {index: held(matrices[index], me).shape for index, _ in owned}
        mine = {index: matrices[index].shape for index, owner in owned if owner == me}
        shards = [(o, _Message(positions[o], i, Selection([[(0, n)] for n in shapes[i]]))) for i, o in owned]
        parts = [(m, _Message(positions[m], i, held(matrices[i], m))) for i in mine for m in range(len(team))]
        # An owner collects a matrix from its own replica, and hands the result to every replica of its team.
        there, back = (
            (
                _Messages([message for member, message in shards if member in members], shapes, peers),
                _Messages([message for member, message in parts if member in members], mine, peers),
            )
            for members in (replica, range(len(team)))
        )
        legs.append((_Leg(*there, positions[me]), _Leg(back[1], back[0], positions[me])))
    return legs


@functools.lru_cache(maxsize=16)
def _routes(backend: Backend, matrices: tuple[Matrix, ...]) -> tuple[Owners, list[list[tuple[_Leg, _Leg]]]]:
    """The owners, and the legs of each local rank. There are none if each rank is a team by itself."""
    owners = choose_owners(matrices)
    return owners, [_legs(backend, matrices, owners, coords) for coords in backend.coords if owners.axes]


def _all_to_all(backend: Backend, axes: tuple[str, ...], legs: Sequence[_Leg], sent: Shards) -> Callable[[], Shards]:
    """Starts the collective for the local ranks, and returns the function that waits for what each receives."""
    if isinstance(backend, Distributed):
        ((leg,), group) = legs, backend.groups[axes].process_group
        reply = sent[0].new_empty(sum(leg.receives.counts))
        work: Any = dist.all_to_all_single(reply, sent[0], leg.receives.counts, leg.sends.counts, group, async_op=True)

        # It holds the buffer that is being sent, which NCCL reads on a stream of its own.
        def wait(_: Shards = sent) -> Shards:
            work.wait()
            return [reply]

        return wait
    grid = backend.shape
    pieces = {rank: buffer.split_with_sizes(leg.sends.counts) for rank, buffer, leg in zip(backend.ranks, sent, legs)}
    replies = [
        torch.cat([pieces[grid.rank(member)][leg.position] for member in grid.members(coords, axes)])
        for coords, leg in zip(backend.coords, legs)
    ]
    return lambda: replies


def map_on_owners(
    backend: Backend,
    checks: bool,
    matrices: Sequence[Matrix],
    shards_of: Callable[[int], Shards],
    function: Callable[[int, torch.Tensor], torch.Tensor],
    like: torch.Tensor,
    purpose: str,
    details: int,
) -> Iterator[tuple[int, Shards]]:
    """Yields each matrix's index, and the local shards of `function(index, whole matrix)`. Every rank must exhaust it.

    Args:
        backend: That of the local ranks that hold the matrices.
        matrices: They are split over the same axes, and are at the same stage.
        shards_of: Gives a matrix's local shards. It is asked only when they are about to be sent.
        function: Keeps the shape, and may overwrite its argument.
        like: Has the dtype and the device in which matrices travel.
        purpose: Names the exchange in records and errors.
        details: A hash of anything else that ranks must agree on.
    """
    stack = users_stack()
    owners, routes = _routes(backend, tuple(matrices))
    if not owners.axes:
        for index in range(len(matrices)):
            yield index, [function(index, shard.to(like.dtype, copy=True)) for shard in shards_of(index)]
        return
    if checks and isinstance(backend, Distributed):
        what = f"the all_to_all of {len(matrices)} matrices for {purpose} (hash {details % 10**8})"
        backend.groups[owners.axes].expect(what, stack)

    def start(number: int, back: bool, tensors: Callable[[int, int], torch.Tensor]) -> Callable[[], list[Tensors]]:
        legs = [route[number][back] for route in routes]
        sent = [leg.sends.pack(functools.partial(tensors, rank), like) for rank, leg in enumerate(legs)]
        size = (len(sent[0]) - legs[0].sends.counts[legs[0].position]) * like.itemsize
        reason = f"{purpose}: {len(owners.rounds[number])} matrices {'back from' if back else 'to'} their owners"
        add_record("all_to_all", owners.axes, size, reason, innermost(stack))
        wait = _all_to_all(backend, owners.axes, legs, sent)
        return lambda: [leg.receives.unpack(reply) for leg, reply in zip(legs, wait())]

    def to_owners(number: int) -> Callable[[], list[Tensors]]:
        known = functools.cache(shards_of) if len(routes) > 1 else shards_of
        return start(number, False, lambda rank, index: known(index)[rank])

    def from_owners(number: int, wholes: Sequence[Tensors]) -> Callable[[], list[Tensors]]:
        results = [{index: function(index, whole) for index, whole in own.items()} for own in wholes]
        return start(number, True, lambda rank, index: results[rank][index])

    def arrived(wait: Callable[[], list[Tensors]]) -> Iterator[tuple[int, Shards]]:
        by_rank = wait()
        return ((index, [own[index] for own in by_rank]) for index in by_rank[0])

    # While the owners compute one round, the next is on its way to them, and the one before on its way back.
    coming, leaving = [to_owners(0)], []
    for number in range(len(owners.rounds)):
        if number + 1 < len(owners.rounds):
            coming.append(to_owners(number + 1))
        leaving.append(from_owners(number, coming.pop(0)()))
        if number:
            yield from arrived(leaving.pop(0))
    yield from arrived(leaving.pop())

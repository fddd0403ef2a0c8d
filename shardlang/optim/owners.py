"""Gives each of some matrices to one rank, its owner, so that all ranks have about the same work."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

import attrs

from shardlang.language.layout import Layout, Shape
from shardlang.language.mesh_shape import Coords, MeshShape

ROUND_ELEMENTS = 2**26
"""The elements that a rank sends in one all-to-all, unless one matrix has more. This bounds the buffers."""


@attrs.frozen(cache_hash=True)
class Matrix:
    """A value that is only `S`, `At` and `I`, and the work to be done on the whole of it."""

    layout: Layout
    shape: Shape
    work: int


@attrs.frozen
class Owners:
    """Who owns what, among matrices that are split over the same axes and are at the same stage.

    The ranks along `split` hold each matrix once between them, and are called a replica. A team is `replicas` of
    those, and has one owner for each matrix. With few matrices there are several teams, which repeat the work: it
    would end no sooner otherwise, and an owner would have to send its result to more ranks.
    """

    mesh: MeshShape
    split: tuple[str, ...]
    others: tuple[str, ...]
    """The axes along which ranks hold copies."""
    replicas: int
    rounds: tuple[tuple[tuple[int, int], ...], ...]
    """For each exchange there and back: the index of each matrix in it, and its owner's position in the team."""

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes along which a team communicates."""
        return self.mesh.real(self.split + self.others * (self.replicas > 1))

    def team(self, coords: Coords) -> list[dict[str, int]]:
        """The members of a rank's team, one replica after another."""
        first = self.mesh.rank(coords, self.others) // self.replicas * self.replicas
        replicas = list(self.mesh.members(coords, self.others))[first : first + self.replicas]
        return [member for replica in replicas for member in self.mesh.members(replica, self.split)]


def choose_owners(matrices: Sequence[Matrix]) -> Owners:
    """Takes the matrices from most work to least, and gives each to the rank that has the least so far."""
    mesh = matrices[0].layout.mesh
    split, others = (mesh.real(matrices[0].layout.axes(kind)) for kind in "SI")
    ways, works = mesh.size(*split), [matrix.work for matrix in matrices]
    available = mesh.size(*others)
    sizes = (n for n in range(1, available + 1) if available % n == 0 and n * ways * max(works) >= sum(works))
    replicas = next(sizes, available)
    loads = [(0, owner) for owner in range(ways * replicas)]
    rounds: list[list[tuple[int, int]]] = [[]]
    sent: dict[int, int] = {}
    for index in sorted(range(len(matrices)), key=lambda index: -works[index]):
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + works[index], owner))
        elements = math.prod(matrices[index].shape) * replicas
        if owner in sent and sent[owner] + elements > ROUND_ELEMENTS:
            rounds.append([])
            sent.clear()
        rounds[-1].append((index, owner))
        sent[owner] = sent.get(owner, 0) + elements
    return Owners(mesh, split, others, replicas, tuple(map(tuple, rounds)))

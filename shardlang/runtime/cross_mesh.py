"""Moves a value to another mesh over the same ranks, in one exchange in which each gets only what it lacks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardlang.communication.backend import Backend, Shards
from shardlang.communication.call_stacks import Frame, innermost, users_stack
from shardlang.communication.distributed import Distributed
from shardlang.communication.local_transfer import check_first_order
from shardlang.communication.recording import add_record, logs
from shardlang.errors import refuse
from shardlang.language.chunks import Ranges
from shardlang.language.layout import Layout
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec


def _processes(backend: Backend) -> Sequence[int]:
    return backend.processes if isinstance(backend, Distributed) else range(backend.shape.ranks)


def _overlap(have: Ranges, want: Ranges) -> tuple[Ranges, Ranges]:
    """Where the indices that two ranks both hold lie in each one's local tensor. Ranges are in increasing order."""
    there: Ranges = []
    here: Ranges = []
    i = j = have_offset = want_offset = 0
    while i < len(have) and j < len(want):
        (a, b), (c, d) = have[i], want[j]
        if (start := max(a, c)) < (stop := min(b, d)):
            there.append((have_offset + start - a, have_offset + stop - a))
            here.append((want_offset + start - c, want_offset + stop - c))
        if b <= d:
            i, have_offset = i + 1, have_offset + b - a
        else:
            j, want_offset = j + 1, want_offset + d - c
    return there, here


class Selection:
    """Some ranges of each dimension of a local tensor."""

    def __init__(self, ranges: Sequence[Ranges]) -> None:
        self.ranges = ranges
        self.shape = [sum(stop - start for start, stop in dim) for dim in ranges]
        self.numel = math.prod(self.shape)

    def _index(self, device: torch.device) -> tuple[Any, ...]:
        if all(len(dim) == 1 for dim in self.ranges):
            return tuple(slice(*dim[0]) for dim in self.ranges)
        lines = [torch.cat([torch.arange(*span, device=device) for span in dim]) for dim in self.ranges]
        return torch.meshgrid(*lines, indexing="ij")

    def read(self, local: torch.Tensor) -> torch.Tensor:
        return local[self._index(local.device)]

    def write(self, local: torch.Tensor, part: torch.Tensor) -> None:
        local[self._index(local.device)] = part


class _Route:
    """Who sends what, between two specs that are only `S`, `At` and `I`.

    A rank gets its data from the ranks that differ from it only along the axes that split the source. They hold
    the value exactly once between them, and include itself, so replicas share the sending evenly.
    """

    def __init__(self, source: Spec, target: Spec) -> None:
        self.source, self.target = source, target
        grid, processes = source.layout.mesh, _processes(source.backend)
        self.axes = grid.real(source.layout.axes("SA"))
        in_target = {process: rank for rank, process in enumerate(_processes(target.backend))}
        shape = source.shapes[0]

        def held(layout: Layout, rank: int) -> list[Ranges]:
            return layout.held_ranges(shape, layout.mesh.coords(rank))

        @functools.cache
        def common(sender: int, receiver: int) -> tuple[Selection, Selection]:
            have, want = held(source.layout, sender), held(target.layout, in_target[processes[receiver]])
            pairs = list(map(_overlap, have, want)) if all(have + want) else [([], [])]
            return Selection([pair[0] for pair in pairs]), Selection([pair[1] for pair in pairs])

        self.common = common
        self.peers = [[grid.rank(m) for m in grid.members(coords, self.axes)] for coords in source.backend.coords]
        self.shapes = [target.layout.local_shape(shape, coords) for coords in target.backend.coords]
        self.communicates = any(
            common(rank, rank)[1].numel
            < math.prod(target.layout.local_shape(shape, target.layout.mesh.coords(in_target[processes[rank]])))
            for rank in self.peers[0]
        )

    def run(self, shards: Shards, stack: Sequence[Frame], checks: bool) -> tuple[torch.Tensor, ...]:
        """Returns the target's shards. `stack` is where the user asked for the move."""
        backend, device = self.source.backend, self.target.device
        communicates = self.communicates and not shards[0].is_meta
        what = f"the move of {self.source} to {self.target.layout} on ({self.target.layout.mesh})"
        if communicates and checks and isinstance(backend, Distributed):
            backend.groups[self.axes].expect(what, stack)
        if communicates and logs:
            first, *_ = backend.ranks
            sent = sum(self.common(first, peer)[0].numel for peer in self.peers[0] if peer != first)
            add_record("all_to_all", self.axes, sent * self.source.dtype.itemsize, what, innermost(stack))
        results = tuple(shards[0].new_empty(shape, device=device) for shape in self.shapes)
        for rank, peers, result in zip(backend.ranks, self.peers, results):
            for peer, shard in ((p, shards[backend.ranks.index(p)]) for p in peers if p in backend.ranks):
                there, here = self.common(peer, rank)
                if here.numel:
                    here.write(result, there.read(shard).to(device))
        if isinstance(backend, Distributed) and communicates:
            self._exchange(backend, shards[0], results[0])
        return results

    def _exchange(self, backend: Distributed, shard: torch.Tensor, result: torch.Tensor) -> None:
        group, rank = backend.groups[self.axes], backend.ranks[0]
        peers = [peer for _, peer in sorted(zip(group.order, self.peers[0]))]
        sends, receives = [self.common(rank, p)[0] for p in peers], [self.common(p, rank)[1] for p in peers]
        sent, got = ([part.numel * (p != rank) for part, p in zip(parts, peers)] for parts in (sends, receives))
        outgoing, incoming = shard.new_empty(sum(sent)), shard.new_empty(sum(got))
        for part, buffer in zip(sends, outgoing.split(sent)):
            if buffer.numel():
                buffer.view(part.shape).copy_(part.read(shard))
        size = shard.element_size()
        dist.all_to_all_single(
            incoming.view(torch.uint8),
            outgoing.view(torch.uint8),
            [n * size for n in got],
            [n * size for n in sent],
            group.process_group,
        )
        for part, buffer in zip(receives, incoming.split(got)):
            if buffer.numel():
                part.write(result, buffer.view(part.shape).to(result.device))


_route = functools.lru_cache(maxsize=1024)(_Route)


class _Move(torch.autograd.Function):
    """`S` and `I` are their own duals, so the gradient takes the opposite route."""

    @staticmethod
    def forward(ctx: Any, source: Spec, target: Spec, checks: bool, *shards: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.specs, ctx.stack, ctx.checks = (target, source), users_stack(), checks
        return _route(source, target).run(shards, ctx.stack, checks)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        check_first_order()
        return None, None, None, *_route(*ctx.specs).run(gradients, ctx.stack, ctx.checks)


def check_movable(x: Sharded, mesh: Mesh, layout: Layout, subject: str) -> None:
    here, there = x.mesh.backend, mesh.backend
    if here.kind != there.kind or here.shape.ranks != there.shape.ranks:
        raise refuse(f"{subject} cannot move from {x.mesh} to {mesh}.", "The meshes must be over the same ranks.")
    if isinstance(here, Distributed) and set(here.processes) != set(_processes(there)):
        what = f"{subject} cannot move from {x.mesh} to {mesh}, which is over other processes."
        raise refuse(what, "The meshes must be over the same ranks.")
    for end in (x.spec.layout, layout):
        if varying := end.axes("V"):
            raise refuse(
                f"{subject} cannot move between meshes as {end.type_on(varying)}.",
                "Nothing says how the pieces on one mesh relate to the ranks of another. Use S, or combine them.",
            )


def moved(x: Sharded, mesh: Mesh, layout: Layout) -> Sharded:
    """The same value in `layout` on `mesh`, which `check_movable` has passed. Differentiable."""
    x = x.in_layout(x.spec.layout.with_kind(x.spec.layout.axes("RP"), "I"))
    device = x.spec.device if x.spec.device.type == "meta" else mesh.device
    spec = Spec.of(mesh.backend, layout.with_kind(layout.axes("RP"), "I"), x.spec.shapes, x.dtype, device)
    if mesh.backend.kind == "abstract":
        shards = [x.shards[0].new_empty(layout.largest_shape(x.shape)).requires_grad_(x.requires_grad)]
    else:
        shards = _Move.apply(x.spec, spec, x.mesh.checks and mesh.checks, *x.shards)
    return Sharded(mesh, spec, shards).in_layout(layout)

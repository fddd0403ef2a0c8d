"""`Strategy`, one point of the search, and all those that a model and a cluster allow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import attrs

AXES = ("pp", "dp", "ep", "cp", "tp")
"""In the order of a mesh, whose last axes share a node."""
DATA_AXES = ("dp", "ep", "cp")
REMAT = (None, "selective", "full")


@attrs.frozen(kw_only=True)
class Strategy:
    pp: int = 1
    dp: int = 1
    ep: int = 1
    cp: int = 1
    tp: int = 1
    fsdp: tuple[str, ...] = ()
    sequence_parallel: bool = False
    remat: str | None = None
    overlap_chunks: int = 1
    regather_weights: bool = True
    microbatches: int = 1
    sums_once: bool = True
    """Whether gradients are summed over ranks once in a step, by `sl.accumulate`, or after each microbatch."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.pp, self.dp, self.ep, self.cp, self.tp

    @property
    def mesh(self) -> dict[str, int]:
        return {axis: size for axis, size in zip(AXES, self.sizes) if size > 1} or {"dp": 1}


@attrs.frozen
class Pipeline:
    schedule: str
    starts: tuple[str, ...]
    """The first layer of each stage but the first."""


def divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]


def meshes(gpus: int, rows: int, allowed: Mapping[str, Sequence[int]]) -> Iterator[Strategy]:
    """The meshes that use all GPUs, and give each rank as many rows."""
    others = [axis for axis in AXES if axis != "dp"]
    for sizes in itertools.product(*(allowed[axis] for axis in others)):
        dp, rest = divmod(gpus, math.prod(sizes))
        mesh = dict(zip(others, sizes), dp=dp)
        if not rest and dp in allowed["dp"] and rows % (dp * mesh["ep"]) == 0:
            yield Strategy(**mesh)  # type: ignore[arg-type]


def strategies(
    mesh: Strategy,
    microbatches: Sequence[int],
    sequence_parallel: Sequence[bool],
    remat: Sequence[str | None],
    overlap_chunks: Sequence[int],
    regather_weights: Sequence[bool],
) -> Iterator[Strategy]:
    """Every strategy on a mesh, without those that differ only in a setting that has no effect."""
    data = tuple(axis for axis in DATA_AXES if getattr(mesh, axis) > 1)
    # Weights are stored whole, or split over all that share them, or only over the axes that lie closest together.
    stores = dict.fromkeys([(), data, tuple(axis for axis in data if axis != "dp")])
    chunks, sizes = overlap_chunks if mesh.tp > 1 else overlap_chunks[:1], dict(zip(AXES, mesh.sizes))
    for fsdp, count in itertools.product(stores, microbatches):
        gathers_each_time = bool(fsdp) and mesh.pp == 1
        sums = (True, False) if gathers_each_time and count > 1 else (True,)
        regathers = regather_weights if gathers_each_time else regather_weights[:1]
        for split, policy, n, regather, once in itertools.product(sequence_parallel, remat, chunks, regathers, sums):
            yield Strategy(
                **sizes,
                fsdp=fsdp,
                sequence_parallel=split,
                remat=policy,
                overlap_chunks=n,
                regather_weights=regather,
                microbatches=count,
                sums_once=once,
            )

"""Checks that ranks which traced a function separately will run the same collectives."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardlang import trees
from shardlang.cache.trace_call import RankTrace
from shardlang.communication.checksums import neighbours
from shardlang.errors import Source, refuse
from shardlang.graph.fingerprint import fingerprint
from shardlang.language.mesh_shape import MeshShape
from shardlang.planning.schedule import agreed_calls

Fingerprints = Mapping[str, Sequence[tuple[str, Source]]]


@functools.lru_cache(maxsize=64)
def fingerprints_of(traced: RankTrace) -> Fingerprints:
    statics = (f"return {[printed(leaf) for leaf in trees.leaves(traced.results)]}", Source.here())
    return {
        axis: [*fingerprint(traced.checked, axis), statics, *agreed_calls(traced.graph, axis)]
        for axis in traced.checked.mesh.axes
    }


def printed(value: Any) -> str:
    """Its repr, without what differs between processes: an object's address, and a GPU's index."""
    if isinstance(value, torch.device):
        return value.type
    return "an object" if " at 0x" in repr(value) else repr(value)


def check_traces(name: str, mesh: MeshShape, traces: Sequence[RankTrace]) -> None:
    """Compares the traces of all the ranks of a simulated mesh."""
    compare_traces(name, mesh, [fingerprints_of(traced) for traced in traces])


def compare_traces(name: str, mesh: MeshShape, ranks: Sequence[Fingerprints]) -> None:
    for axis, a, b in neighbours(mesh):
        if ranks[a] is ranks[b]:
            continue
        for (mine, source), (theirs, _) in zip(ranks[a][axis], ranks[b][axis]):
            if mine != theirs:
                raise refuse(
                    f"{name}() does not come out the same on ranks {a} and {b}, which differ only along {axis!r}.",
                    f"Rank {a} has: {mine}\nRank {b} has: {theirs}\n"
                    "The size of a V piece may reach only V values, and a named collective needs pieces of equal "
                    "shape.\nApply the size to the V operand, as in x / x.shape[0] * w, or pad the pieces.",
                    source if source.file else None,
                )

"""Makes the process groups of a mesh."""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from shardlang.language.mesh_shape import MeshShape

Groups = dict[tuple[str, ...], tuple[Any, list[int]]]
"""For each set of axes with more than one rank: this rank's process group, and each member's rank in it."""


def make_groups(shape: MeshShape, processes: Sequence[int], timeout: datetime.timedelta | None) -> Groups:
    """`processes` gives the global rank of each rank of the mesh. Every process must call this.

    All groups are made now, in one order: one made when first needed would hang a rank that hit its cache.
    """
    groups: Groups = {}
    real = shape.real(shape.axes)
    for axes in (axes for n in range(len(real)) for axes in itertools.combinations(real, n + 1)):
        for ranks in shape.groups(axes):
            members = [processes[rank] for rank in ranks]
            group = dist.new_group(members, timeout)
            if dist.get_rank() in members:
                groups[axes] = (group, [sorted(members).index(member) for member in members])
    return groups

"""How a trainer's batch meets the mesh. Every process holds the global batch, and the model's call splits it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import nn

from shardlang import trees
from shardlang.communication.checksums import checksum
from shardlang.errors import refuse
from shardlang.language.placement import Placement
from shardlang.language.types import Type
from shardlang.modules.parallel import part_of, settings_of
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded

_ROWS = Placement("S", 0)


@attrs.frozen
class BatchSplit:
    """How the arguments of a parallel model are split while a trainer calls it."""

    inputs: Mapping[str, Type]
    """The type of each argument, and under "*" that of any other."""
    data_ranks: int
    """Into how many parts the rows are split."""

    @staticmethod
    def of(model: nn.Module) -> BatchSplit:
        settings = settings_of(model)
        grid = settings.mesh.backend.shape
        inputs = {name: _as_split(wanted) for name, wanted in settings.inputs.items() if isinstance(wanted, Type)}
        if settings.inputs:
            named = (_as_split(wanted) for wanted in trees.leaves(settings.inputs) if wanted)
            axes = [axis for wanted in named for axis, placement in wanted.entries if placement == _ROWS]
        else:
            used = {grid.find(axis) for wanted in _types_in(model) for axis in wanted}
            axes = [axis for axis in grid.axes if axis.casefold() in settings.fsdp or axis not in used]
        found = dict.fromkeys(filter(None, map(grid.find, axes)))
        rows = Type((axis, _ROWS) for axis in found)
        return BatchSplit(inputs | {"*": rows}, math.prod(settings.mesh.shape[axis] for axis in found))


def _as_split(wanted: Type) -> Type:
    return Type((axis, _ROWS if placement.kind == "V" else placement) for axis, placement in wanted.entries)


def _types_in(model: nn.Module) -> list[Type]:
    parts = list(filter(None, map(part_of, model.modules())))
    boundaries = [side for part in parts if part.boundary for side in (part.boundary.entering, part.boundary.leaving)]
    return [*boundaries, *(wanted for part in parts for wanted in part.types.values())]


def gathered(tree: Any, up_to: float = math.inf) -> Any:
    """A pytree in which each `Sharded` of at most `up_to` elements is a whole, plain tensor."""

    def is_due(x: Any) -> bool:
        return isinstance(x, Sharded) and x.shape.numel() <= up_to

    if not any(map(is_due, trees.leaves(tree))):
        return tree
    return trees.map_leaves(lambda x: x.full() if is_due(x) else x, tree)


def tensors_of(batch: Any) -> list[torch.Tensor]:
    # A tokenizer's batch is a mapping, but no dict.
    leaves = trees.leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def require_alike(batches: list[Any], mesh: Mesh) -> None:
    """Refuses batches that differ between processes, which would feed the ranks along `tp` different rows."""
    if mesh.backend.kind != "distributed":
        return
    loaded = mesh.backend.share([[(x.shape, checksum(x)) for batch in batches for x in tensors_of(batch)]])
    if odd := [rank for rank, own in enumerate(loaded) if own != loaded[0]]:
        advice = (
            "Give every process the whole dataset, since the model splits each batch itself. If the data is random, "
            "seed every process alike, and draw nothing from the global generators on only some of them."
        )
        raise refuse(f"Ranks 0 and {odd[0]} loaded different batches.", advice)

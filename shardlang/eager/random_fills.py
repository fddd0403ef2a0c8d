"""Random fills such as `normal_`, which give the same whole tensor on any mesh.

The whole tensor is cut into tiles by its shape alone, and each tile has a seed of its own. A rank draws only the tiles
that meet its shard, one at a time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.eager.views import note_write
from shardlang.language.chunks import Ranges, ceil_div
from shardlang.runtime.mesh import current_mesh
from shardlang.runtime.sharded import Sharded

TILE_ELEMENTS = 2**18
Function = Callable[..., Any]


def _tile_shape(shape: Sequence[int]) -> list[int]:
    """Halves the longest side until a tile is small enough, so that a split of any dimension meets few tiles."""
    tile = list(shape)
    while math.prod(tile) > TILE_ELEMENTS:
        longest = tile.index(max(tile))
        tile[longest] = ceil_div(tile[longest], 2)
    return tile


def _overlaps(held: Ranges, side: int) -> dict[int, list[tuple[slice, slice]]]:
    """Along one dimension, for each tile that a rank meets: the parts of the tile, with their places in the shard."""
    found: dict[int, list[tuple[slice, slice]]] = {}
    offset = 0
    for start, stop in held:
        for tile in range(start // side, ceil_div(stop, side)):
            first, last = max(start, tile * side), min(stop, (tile + 1) * side)
            part = slice(first - tile * side, last - tile * side), slice(offset + first - start, offset + last - start)
            found.setdefault(tile, []).append(part)
        offset += stop - start
    return found


def _fill_shards(x: Sharded, draw: Callable[[torch.Tensor, torch.Generator], Any], seed: tuple[int, ...]) -> None:
    layout = x.spec.layout
    for shard, shape, coords in zip(x.shards, x.spec.shapes, x.spec.backend.coords):
        if shard.is_meta or not shard.numel():
            continue
        if any(coords[axis] for axis in layout.axes("P")):
            shard.zero_()
            continue
        tile, generator = shard.new_empty(_tile_shape(shape)), torch.Generator(shard.device)
        piece = layout.mesh.rank(coords, layout.axes("V"))
        sides = list(map(_overlaps, layout.held_ranges(shape, coords), tile.shape))
        for position in itertools.product(*sides):
            draw(tile, generator.manual_seed(hash((*seed, piece, *position)) % 2**63))
            for parts in itertools.product(*(side[index] for side, index in zip(sides, position))):
                shard[tuple(place for _, place in parts)] = tile[tuple(part for part, _ in parts)]


def _seed(x: Sharded, generator: torch.Generator | None) -> tuple[int, ...]:
    """A fill follows the mesh's seed, unless it is given a generator."""
    if generator is not None:
        return (int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)),)
    in_force = current_mesh()
    streams = (in_force if in_force is not None and in_force == x.mesh else x.mesh).random.next_call()
    return streams.seed, streams.call


def fill(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`x.normal_(...)` and its kin, where the distribution's parameters are numbers."""
    x, *rest = args
    if type(x) is not Sharded or any(isinstance(a, torch.Tensor) and a.ndim for a in (*rest, *kwargs.values())):
        return NotImplemented
    if x.requires_grad and torch.is_grad_enabled():
        return x.copy_(fill(function, (torch.empty_like(x), *rest), kwargs))
    rest = [arg.item() if isinstance(arg, torch.Tensor) else arg for arg in rest]
    options: Any = {name: arg.item() if isinstance(arg, torch.Tensor) else arg for name, arg in kwargs.items()}
    seed = _seed(x, options.pop("generator", None))
    x.unshare()
    _fill_shards(x, lambda tile, generator: function(tile, *rest, **options, generator=generator), seed)
    note_write(x)
    return x


def random_like(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`rand_like`, `randn_like` and `randint_like`."""
    if not args or type(args[0]) is not Sharded:
        return NotImplemented
    options = dict(kwargs)
    generator, requires_grad = options.pop("generator", None), options.pop("requires_grad", False)
    bounds = [*args[1:], *(options.pop(name) for name in ("low", "high") if name in options)]
    method = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}[function.__name__]
    return getattr(torch.empty_like(args[0], **options), method)(*bounds, generator=generator).requires_grad_(
        requires_grad
    )


class _RecordedWrites(compat.DispatchMode):
    """Lists the in-place ops that are called, and runs none."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append((compat.op_name(op), args[1:], kwargs or {}))
        return args[0]


def initialiser(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A function of `torch.nn.init` that arrives as one call. It runs on a meta tensor to show which fill it is."""
    options = dict(kwargs)
    x = options.pop("tensor")
    blank = torch.empty(x.shape, dtype=x.dtype, device="meta")
    with _RecordedWrites() as recorded:
        function(blank, **options)
    with torch.no_grad():
        for name, rest, keywords in recorded.calls:
            getattr(x, name)(*rest, **keywords)
    return x

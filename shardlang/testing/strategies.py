"""Hypothesis strategies for meshes, types and sharded values. Each imports Hypothesis when it is called."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from shardlang.errors import refuse
from shardlang.language.chunks import Split, local_sizes
from shardlang.language.layout import Layout, resolve
from shardlang.language.placement import ONE_BLOCK, Placement
from shardlang.language.types import Type
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded
from shardlang.testing.pieces import scatter

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_BLOCKS = ((1, 1), (1, 1, 1), (2, 1), (1, 2, 1), (4, 1, 1))


def _hypothesis() -> Any:
    try:
        from hypothesis import strategies
    except ImportError as error:
        raise ImportError('The strategies of sl.testing need Hypothesis: pip install "shardlang[testing]"') from error
    return strategies


def meshes(
    axes: Sequence[str] = ("dp", "tp", "cp"), *, max_size: int = 4, max_ranks: int = 12, device: Any = "cpu"
) -> SearchStrategy[Mesh]:
    """Simulated meshes with one or more of `axes`, in any order, each of 1 to `max_size` ranks."""
    st, names = _hypothesis(), (axes,) if isinstance(axes, str) else tuple(axes)
    if not names or min(max_size, max_ranks) < 1:
        raise refuse("A mesh needs at least one axis and one rank.")
    Mesh.abstract(dict.fromkeys(names, 1))

    def mesh(draw: Any) -> Mesh:
        shape, room = {}, max_ranks
        for axis in draw(st.permutations(names))[: draw(st.integers(1, len(names)))]:
            # Hypothesis favours the first choice, and one rank shows little.
            shape[axis] = draw(st.sampled_from([*range(2, min(max_size, room) + 1), 1]))
            room //= shape[axis]
        return Mesh.simulated(shape, device)

    return st.composite(mesh)()


def types(mesh: Mesh, ndim: int | Sequence[int], *, kinds: str = "IRPS") -> SearchStrategy[Type]:
    """Types that place every axis of `mesh` on a tensor of `ndim` dimensions, with splits nested in any order.

    `kinds` has the letters of the placements to draw. Given a shape in place of `ndim`, it also draws `blocks`
    that fit the shape.
    """
    st = _hypothesis()
    shape = None if isinstance(ndim, int) else tuple(ndim)
    count = ndim if isinstance(ndim, int) else len(ndim)
    if not set(kinds) <= set("IRPSV"):
        raise refuse(f'kinds takes letters of "IRPSV", but is {kinds!r}.')
    choices = [kind for kind in "ISRSPVS" if kind in kinds and (count or kind != "S")]
    if not choices:
        raise refuse(f"No placement of kinds={kinds!r} fits a tensor of {count} dimensions.")

    def type_(draw: Any) -> Type:
        entries, nests = [], dict[int, tuple[Split, ...]]()
        for axis in draw(st.permutations(list(mesh.shape))):
            placement = Placement(draw(st.sampled_from(choices)))
            if placement.kind == "S":
                dim, blocks = draw(st.integers(0, count - 1)), ONE_BLOCK
                nest, split = nests.get(dim, ()), functools.partial(Split, axis, mesh.shape[axis])
                if fitting := [b for b in _BLOCKS if shape and local_sizes(shape[dim], (*nest, split(b)))]:
                    blocks = draw(st.sampled_from([ONE_BLOCK] * (2 * len(fitting)) + fitting))
                placement, nests[dim] = Placement("S", dim, blocks), (*nest, split(blocks))
            entries.append((axis, placement))
        return Type(entries)

    return st.composite(type_)()


def sharded(
    mesh: Mesh,
    shape: Sequence[int],
    type: str | Type | None = None,
    *,
    dtype: torch.dtype = torch.float64,
    requires_grad: bool | None = None,
) -> SearchStrategy[Sharded]:
    """`Sharded` leaves of `shape` with random elements, in `type` or in any type without `V`.

    The terms of a `P` value differ, and along a `V` axis each rank has a piece of `shape`. Floats are standard
    normal and require a gradient unless told otherwise; integers run from 0 to 9.
    """
    st, grid, shape = _hypothesis(), mesh.backend.shape, tuple(shape)
    inexact = dtype.is_floating_point or dtype.is_complex

    def value(wanted: Type, seed: int) -> Sharded:
        layout = resolve(wanted, Layout.whole(grid, len(shape)), shape, "The value")
        options: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed), "dtype": dtype, "device": "cpu"}
        draw: Any = torch.randn if inexact else functools.partial(torch.randint, 2 if dtype == torch.bool else 10)
        places = itertools.product(*(range(grid.size(axis)) for axis in layout.axes("V")))
        pieces = {at: draw(shape, **options) for at in places}
        return scatter(pieces, layout, mesh, inexact if requires_grad is None else requires_grad)

    return st.builds(value, types(mesh, shape) if type is None else st.just(Type.of(type)), st.integers(0, 2**16))

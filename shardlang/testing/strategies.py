"""Hypothesis strategies for meshes, types and sharded values. Each imports Hypothesis when it is called."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from shardlang.errors import refuse
from shardlang.language.chunks import Split, local_sizes
from shardlang.language.layout import Layout, Shape, resolve
from shardlang.language.placement import ONE_BLOCK, Placement
from shardlang.language.types import Type
from shardlang.runtime.mesh import Mesh, required_mesh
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


def _shape(sizes: int | Sequence[int]) -> Shape:
    shape = tuple(map(operator.index, [sizes] if isinstance(sizes, int) else sizes))
    if min(shape, default=0) < 0:
        raise refuse(f"A size or a number of dimensions cannot be negative, but got {sizes}.")
    return shape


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
            # Hypothesis favours the first choice, so put size 1, which tests little, last.
            shape[axis] = draw(st.sampled_from([*range(2, min(max_size, room) + 1), 1]))
            room //= shape[axis]
        return Mesh.simulated(shape, device)

    return st.composite(mesh)()


def types(mesh: Mesh, ndim: int | Sequence[int], *, kinds: str = "IRPS") -> SearchStrategy[Type]:
    """Types that place every axis of `mesh` on a tensor of `ndim` dimensions, with splits nested in any order.

    `kinds` has the letters of the placements to draw, with `A` for `At`. Given a shape in place of `ndim`, it also
    draws `blocks` that fit the shape.
    """
    st, mesh = _hypothesis(), required_mesh(mesh)
    sizes: Sequence[int | None] = [None] * _shape(ndim)[0] if isinstance(ndim, int) else _shape(ndim)
    if not set(kinds) <= set("IRPSVA"):
        raise refuse(f'kinds takes letters of "IRPSVA", but is {kinds!r}.')
    if not kinds or (set(kinds) == {"S"} and not sizes):
        raise refuse(f"No placement of kinds={kinds!r} fits a tensor of {len(sizes)} dimensions.")

    def type_(draw: Any) -> Type:
        return chosen_type(lambda options: draw(st.sampled_from(options)), mesh.shape, sizes, kinds)

    return st.composite(type_)()


def chosen_type(
    choose: Callable[[list[Any]], Any], ways: Mapping[str, int], sizes: Sequence[int | None], kinds: str
) -> Type:
    """Draws a type for the axes whose sizes are in `ways`. A dimension whose size is None gets no `blocks`."""
    entries, nests, axes = [], dict[int, tuple[Split, ...]](), list(ways)
    while axes:
        axes.remove(axis := choose(axes.copy()))
        placement = Placement(choose([kind for kind in "ISRSPVSA" if kind in kinds and (sizes or kind != "S")]))
        if placement.kind == "S":
            dim, split = choose(list(range(len(sizes)))), functools.partial(Split, axis, ways[axis])
            nest, size = nests.get(dim, ()), sizes[dim]
            fitting = [b for b in _BLOCKS if size is not None and local_sizes(size, (*nest, split(b)))]
            blocks = choose([ONE_BLOCK] * (2 * len(fitting) or 1) + fitting)
            placement, nests[dim] = Placement("S", dim, blocks), (*nest, split(blocks))
        if placement.kind == "A":
            placement = Placement.at(choose(list(range(ways[axis] + 1))), ways[axis])
        entries.append((axis, placement))
    return Type(entries)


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
    st, mesh, shape = _hypothesis(), required_mesh(mesh), _shape(shape)
    if mesh.backend.kind == "abstract":
        raise refuse("An abstract mesh holds no data.", "Use sl.Mesh.simulated(...).")
    if type is not None:
        resolve(Type.of(type), Layout.whole(mesh.backend.shape, len(shape)), shape, "The value")
    value = functools.partial(random_value, mesh, shape, dtype, requires_grad)
    return st.builds(value, types(mesh, shape) if type is None else st.just(Type.of(type)), st.integers(0, 2**16))


def random_value(
    mesh: Mesh, shape: Shape, dtype: torch.dtype, requires_grad: bool | None, wanted: Type, seed: int
) -> Sharded:
    """Makes one value for the `sharded` strategy. A seed gives the same value on real ranks and in the simulator."""
    grid, inexact = mesh.backend.shape, dtype.is_floating_point or dtype.is_complex
    layout = resolve(wanted, Layout.whole(grid, len(shape)), shape, "The value")
    options: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed), "dtype": dtype, "device": "cpu"}
    draw: Any = torch.randn if inexact else functools.partial(torch.randint, 2 if dtype == torch.bool else 10)
    places = itertools.product(*(range(grid.size(axis)) for axis in layout.axes("V")))
    pieces = {at: draw(shape, **options) for at in places}
    return scatter(pieces, layout, mesh, inexact if requires_grad is None else requires_grad)

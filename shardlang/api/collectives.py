"""The named collectives, which combine `V` pieces. An axis that the mesh does not have counts as one of size 1."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch

from shardlang.api.dtensors import takes_dtensor
from shardlang.api.interception import interceptable
from shardlang.api.shard_fn import builtin
from shardlang.cache.dtensor_entry import reach
from shardlang.errors import public, refuse
from shardlang.language.parser import AXIS_NAME
from shardlang.runtime.mesh import current_mesh
from shardlang.signatures.body import is_tensor
from shardlang.tracing import named_collectives
from shardlang.tracing.builder import active
from shardlang.tracing.vmap import on_batch

Axis = str | Sequence[str]
_REDUCTIONS = ("sum", "mean", "max", "min")


def axis_names(axis: Axis) -> tuple[str, ...]:
    names = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not all(isinstance(name, str) and AXIS_NAME.fullmatch(name.strip()) for name in names):
        raise refuse(f"{axis!r} does not name mesh axes.", 'Pass a name such as "dp", or a tuple such as ("dp", "tp").')
    if len({name.strip().casefold() for name in names}) < len(names):
        raise refuse(f"{axis!r} names an axis twice.")
    names = tuple(name.strip() for name in names)
    reach(names)
    return names


def _dim(x: Any, dim: int) -> int:
    if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
        raise refuse(f"The value has {x.ndim} dimensions, so it has no dimension {dim!r}.")
    return dim % x.ndim


@builtin
def _collective(function: Callable[..., Any], x: Any, names: tuple[str, ...], *options: Any) -> Any:
    """The integers among `options` are dimensions of `x`."""
    trace = active.trace
    if trace is None:
        return x.clone()

    def traced(x: Any, dims: list[int]) -> Any:
        axes = named_collectives.present(trace, names)
        named_collectives.require_varying(trace, function.__name__, x, axes)
        trace.outer_name = f"sl.{function.__name__}"
        # The user asked for this collective, so collectives="explicit" allows all of its steps.
        options_before, trace.options = trace.options, attrs.evolve(trace.options, explicit=False)
        try:
            x = x if trace.mesh.real(axes) else named_collectives.copied_if_returned(trace, x)
            return function(trace, x, axes, *(dims[o] if type(o) is int else o for o in options)) if axes else x
        finally:
            trace.options = options_before

    with trace:
        return on_batch(trace, x, traced)


def _checked(x: Any) -> Any:
    if not is_tensor(x):
        raise refuse(f"A collective takes a tensor, but got a {type(x).__name__}.")
    return x


@public
@interceptable
@takes_dtensor
def all_reduce(x: Any, axis: Axis, op: str = "sum") -> Any:
    """Combines the pieces along `axis` by "sum", "mean", "max" or "min": `V` to `I`."""
    if not isinstance(op, str) or op.lower() not in _REDUCTIONS:
        raise refuse(f"op must be one of {', '.join(map(repr, _REDUCTIONS))}, but is {op!r}.")
    reduced = _collective(named_collectives.all_reduce, _checked(x), axis_names(axis), op.lower())
    exact = reduced.dtype.is_floating_point or reduced.dtype.is_complex
    return reduced / 1 if op.lower() == "mean" and not exact else reduced


@public
@interceptable
@takes_dtensor
def all_gather(x: Any, axis: Axis, dim: int = 0) -> Any:
    """Concatenates the pieces along `axis` in dimension `dim`: `V` to `R`."""
    return _collective(named_collectives.all_gather, _checked(x), axis_names(axis), _dim(x, dim))


@public
@interceptable
@takes_dtensor
def reduce_scatter(x: Any, axis: Axis, dim: int = 0) -> Any:
    """Sums the pieces along `axis`, and gives each rank its chunk of dimension `dim`: `V` to `V`."""
    return _collective(named_collectives.reduce_scatter, _checked(x), axis_names(axis), _dim(x, dim))


@public
@interceptable
@takes_dtensor
def all_to_all(x: Any, axis: Axis, split_dim: Any = None, concat_dim: Any = None, *, counts: Any = None) -> Any:
    """Sends chunk `i` of `split_dim` to rank `i`, which concatenates what it gets in `concat_dim`: `V` to `V`.

    Inside `sl.local` it takes `counts` in their place, and sends the next `counts[i]` rows to rank `i`. It then returns
    the rows that it gets, in the order of their senders, and a tensor of how many came from each.
    """
    if counts is not None:
        if axis_size(axis) > 1 or active.trace is not None:
            advice = "Call it in the function of sl.local(fn, out_like=...), and give that V values."
            raise refuse("sl.all_to_all with counts= gives a shape that follows values, so it needs sl.local.", advice)
        return to_itself(x, row_counts(x, counts, 1, split_dim, concat_dim))
    return _collective(
        named_collectives.all_to_all, _checked(x), axis_names(axis), _dim(x, split_dim), _dim(x, concat_dim)
    )


def row_counts(x: Any, counts: Any, ways: int, *dims: Any) -> list[int] | None:
    """The counts of an uneven all-to-all as a list, or None if they do not divide `x` among `ways` ranks."""
    if not _checked(x).ndim or any(dim is not None for dim in dims):
        raise refuse("sl.all_to_all with counts= sends the rows of a tensor, and takes no split_dim or concat_dim.")
    try:
        listed = [operator.index(n) for n in (counts.tolist() if is_tensor(counts) else counts)]
    except TypeError:
        return None
    return listed if len(listed) == ways and min(listed) >= 0 and sum(listed) == len(x) else None


def to_itself(x: torch.Tensor, counts: list[int] | None) -> tuple[torch.Tensor, torch.Tensor]:
    """An uneven all-to-all in a group of one rank."""
    if counts is None:
        raise refuse(f"The axis has one rank here, so the counts of sl.all_to_all must be [{len(x)}].")
    return x.clone(), torch.tensor(counts, device=x.device)


@public
@interceptable
@takes_dtensor
def ppermute(x: Any, axis: Axis, pairs: Iterable[tuple[int, int]]) -> Any:
    """Sends pieces along `axis` by (from, to) pairs: `V` to `V`. A rank that is sent nothing gets zeros."""
    try:
        listed = tuple((operator.index(start), operator.index(to)) for start, to in pairs)
    except (TypeError, ValueError):
        raise refuse(f"pairs must be (from, to) pairs of ranks, as in [(0, 1), (1, 0)], but is {pairs!r}.") from None
    return _ppermute(_checked(x), axis_names(axis), listed)


@builtin
def _ppermute(x: Any, names: tuple[str, ...], pairs: tuple[tuple[int, int], ...]) -> Any:
    size = axis_size(names)
    for role, ranks in zip(("sends", "receives"), zip(*pairs)):
        if stray := [rank for rank in ranks if not 0 <= rank < size]:
            raise refuse(f"pairs names rank {stray[0]}, but {', '.join(names)} has ranks 0 to {size - 1}.")
        if len(set(ranks)) < len(ranks):
            raise refuse(f"In the pairs {list(pairs)}, a rank {role} twice.")
    moved = _collective(named_collectives.ppermute, x, names, pairs)
    return moved if pairs or size > 1 else moved.masked_fill(torch.ones((), dtype=torch.bool, device=x.device), 0)


@builtin
def _axis_index(names: tuple[str, ...]) -> Any:
    trace = active.trace
    if trace is None:
        return torch.zeros((), dtype=torch.int64)
    with trace:
        return named_collectives.axis_index(trace, named_collectives.present(trace, names))


@public
@interceptable
def axis_index(axis: Axis) -> Any:
    """Each rank's position along `axis`, as a `V` scalar."""
    return _axis_index(axis_names(axis))


@public
@interceptable
def axis_size(axis: Axis) -> int:
    """The number of ranks along `axis`; 1 if the mesh lacks it."""
    mesh = current_mesh()
    grid = active.trace.mesh if active.trace is not None else mesh and mesh.backend.shape
    return math.prod(grid.size(found) for name in axis_names(axis) if grid and (found := grid.find(name)))

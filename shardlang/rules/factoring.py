"""The interface of a sharding rule, which is a function from a `Call` to a `Factoring`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.graph.per_rank import Extent
from shardlang.language.chunks import Splits
from shardlang.language.layout import Layout, Shape
from shardlang.language.placement import ONE_BLOCK
from shardlang.language.sizes import structure

Factor = Hashable
"""A name that dimensions share, as in einsum. None marks a dimension that stays whole."""

Assignment = Mapping[Factor, Splits]
"""How each split factor is split."""

Args = SimpleNamespace
"""An op's arguments by their names in its schema, defaults included."""

Expansion = Callable[[Args], Any]
"""A function that computes an op from simpler ops. It receives tracers, whose `sharding` is their `Layout`."""


@attrs.frozen(cache_hash=True)
class Operand:
    """A tensor argument. `index` is its position among the call's tensor arguments."""

    index: int
    shape: Shape = attrs.field(eq=structure)
    stride: tuple[int, ...] = attrs.field(eq=structure)
    dtype: torch.dtype
    device: torch.device
    layout: Layout
    requires_grad: bool

    @property
    def ndim(self) -> int:
        return len(self.shape)


@attrs.frozen
class Result:
    """One tensor that the op returns, as it would be on one device."""

    shape: Shape
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    reaches: tuple[int, ...]
    """The operands that its gradient flows to."""
    view_of: int | None = None
    """The operand whose memory it shares on one device."""
    unchanged: bool = False
    """Whether the op returns that operand itself, as `contiguous()` may."""

    @property
    def ndim(self) -> int:
        return len(self.shape)


@attrs.frozen
class Local:
    """The call that each rank makes. Its arguments may hold `Operand`s and `PerRank` values."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = attrs.field(factory=dict)


def named(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Args:
    """A call's arguments by their names in the op's schema, with defaults filled in."""
    if not isinstance(op, compat.OpOverload):
        return Args(**{f"arg{i}": arg for i, arg in enumerate(args)}, **kwargs)
    parameters = compat.schema(op).arguments
    values = {p.name: p.default_value for p in parameters}
    return Args(**{**values, **{p.name: arg for p, arg in zip(parameters, args)}, **kwargs})


@attrs.frozen(eq=False)
class Call:
    """One call of an op, with an `Operand` in place of each tensor. `given` has the arguments as they were passed."""

    op: Any
    args: Args
    operands: tuple[Operand, ...]
    results: tuple[Result, ...]
    given: Local

    @property
    def x(self) -> Operand:
        """The first tensor argument."""
        return self.operands[0]

    @property
    def out(self) -> Result:
        """The first result."""
        return self.results[0]

    def get(self, name: str, default: Any = None) -> Any:
        """An argument that only some overloads have."""
        return getattr(self.args, name, default)

    def replace(self, **changes: Any) -> Local:
        """This call with some arguments changed, by name."""
        names = [p.name for p in compat.schema(self.op).arguments]
        args = tuple(changes.pop(name, arg) for name, arg in zip(names, self.given.args))
        return Local(self.op, args, {**self.given.kwargs, **changes})


@attrs.frozen
class Solution:
    """The layouts that the solver chose for one call."""

    splits: Assignment
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    contracted: tuple[Extent, ...]

    def local_shape(self, call: Call, result: int = 0) -> list[Extent | int]:
        pairs = zip(call.results[result].shape, self.results[result].splits)
        return [Extent(n, splits) if splits else n for n, splits in pairs]


@attrs.frozen(eq=False)
class Factoring:
    """A rule's answer: a factor for each dimension of each operand and result, as in einsum.

    Dimensions with the same factor are split alike. If a factor is split and a result does not have it, that result is
    a pending sum. A dimension of size 1 whose factor is larger elsewhere is broadcast, and stays whole. So do the
    factors in `whole`, and any operand that is left out.
    """

    operands: Mapping[Operand, Sequence[Factor]]
    results: Sequence[Sequence[Factor]]
    whole: Collection[Factor] = ()
    linear: Collection[Operand] = ()
    """The operands in which the op is jointly linear. If all of them are `P`, the result is `P` with no reduction."""
    weight: Operand | None = None
    """The operand that keeps its split when the operands' splits conflict."""
    unread: Collection[Operand] = ()
    """The operands whose values are not read: only their shape, dtype or device matters."""
    combine: str = "sum"
    """How ranks' partial results are combined. "max" and "min" are reduced at once, and have no gradient."""
    identity: float = 0
    """The partial result of a rank whose chunk of a reduced dimension is empty."""
    arrange: Callable[[Assignment], Sequence[Sequence[Splits]] | None] | None = None
    """For ops in which a factor's size differs between tensors, such as reshape.

    It maps the proposed splits to each result's splits, or to None if the op cannot run with them.
    """
    local: Callable[[Solution], Local] | None = None
    """Gives the call that each rank makes, if that differs from the original call."""
    when_split: Sequence[tuple[Collection[Factor], Expansion]] = ()
    """(factors, expansion) pairs. The first pair with a factor that the solver splits is traced in place of the op."""
    when_gathered: Expansion | None = None
    """Traced in place of the op, if the op would give up a split."""
    opaque: bool = False
    """Whether the op's backward may be nonlinear, so that it must not be given a gradient that is a pending sum."""


def dims_of(dim: int | Sequence[int] | None, ndim: int) -> list[int]:
    """The dimensions that a reduction's `dim` means, sorted and non-negative. None and [] mean all."""
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    return sorted(d % ndim for d in dims) if ndim else []


def trailing(ndim: int) -> list[Factor]:
    """Factors for dimensions that broadcast from the right."""
    return [("...", i) for i in range(-ndim, 0)]


def keeps_groups(splits: Splits, groups: int) -> bool:
    """Whether splits of a dimension made of equal groups give each rank whole groups, in order."""
    return all(s.blocks == ONE_BLOCK for s in splits) and groups % math.prod(s.ways for s in splits) == 0

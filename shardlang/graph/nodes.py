"""The values and nodes of a traced function. Passes make new graphs and change none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import torch

from shardlang.errors import Source
from shardlang.graph.per_rank import Extent
from shardlang.graph.transfers import Transfer
from shardlang.graph.tuning import Tuning
from shardlang.language.layout import Layout, Shape
from shardlang.language.mesh_shape import MeshShape


@attrs.frozen(eq=False)
class Value:
    """A tensor in one layout. Its shape is global, or the piece's along a `V` axis."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    layout: Layout
    requires_grad: bool


@attrs.frozen(eq=False, kw_only=True)
class Node:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    source: Source
    region: int = 0
    """The activation checkpoint that the node is in, or 0. A region's nodes stand together."""
    rereads: bool = False
    """Whether its backward reads a value that is released, and gathered again."""


@attrs.frozen
class Ref:
    """Stands for the input at `index` in the arguments of an `Op`."""

    index: int


@attrs.frozen(eq=False, kw_only=True)
class Op(Node):
    """A call that each rank makes on its own local tensors."""

    name: str
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    picks: tuple[int, ...] | None = None
    """Where the outputs stand in the sequence that the call returns; None if it returns one tensor."""
    reaches: tuple[tuple[int, ...], ...] = ()
    """For each output, the inputs that its gradient flows to."""
    contracted: tuple[Extent, ...] = ()
    """A rank that holds nothing of one of these skips the call, and its outputs are full of `identity`."""
    identity: float = 0
    random: str = ""
    """For a random op, the stream that it draws from: "local" or "whole"."""
    fallback: bool = False
    """Whether its operands were gathered for want of a rule."""
    copies: bool = False
    """Whether one device copies, where a shard's own shape and strides may allow a view."""


@attrs.frozen(eq=False, kw_only=True)
class Reshard(Node):
    """One step between layouts, with one input and one output."""

    transfer: Transfer
    reason: str
    fix: str = ""
    """Set where `collectives="explicit"` forbids this step to communicate: how to ask for it."""
    spare: tuple[bool, bool] = (False, False)
    """Whether nothing else reads its input, and its output's gradient, so that they may be reduced in place."""

    @property
    def parts(self) -> tuple[Reshard, ...]:
        return (self,)


@attrs.frozen(eq=False, kw_only=True)
class ReshardGroup(Node):
    """What the passes make of reshards that are alike. The parts share one collective in each phase."""

    parts: tuple[Reshard, ...]


@attrs.frozen(eq=False, kw_only=True)
class Bucket(ReshardGroup):
    """Runs its parts, and has their inputs and outputs."""


@attrs.frozen(eq=False, kw_only=True)
class Start(ReshardGroup):
    """Starts on its parts' inputs, and gives a handle. In backward it waits for their gradients."""


@attrs.frozen(eq=False, kw_only=True)
class Finish(ReshardGroup):
    """Takes a handle, and waits for its parts' outputs. In backward it starts on their gradients."""


@attrs.frozen(eq=False, kw_only=True)
class Release(ReshardGroup):
    """Takes the input and the output of each gather, and gives a handle. Backward will not keep the outputs."""

    once: bool
    """Whether one backward pass does all the reading, so that it can let go of the inputs too."""


@attrs.frozen(eq=False, kw_only=True)
class Regather(ReshardGroup):
    """Takes the handle of a `Release`. When backward gets here, it starts to gather the parts again."""


def handle(like: Value, requires_grad: bool) -> Value:
    """A value that holds no data, and only ties two nodes together."""
    return Value((0,), like.dtype, like.device, Layout.whole(like.layout.mesh, 1), requires_grad)


@attrs.frozen(eq=False)
class Graph:
    mesh: MeshShape
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    tuning: Tuning = attrs.field(factory=Tuning)
    constants: tuple[Node, ...] = ()
    """Nodes that read no input. They run once, before the first call."""


def map_args(function: Callable[[Any], Any], args: Any) -> Any:
    """Applies a function to the leaves of an op's arguments, which nest only in tuples and lists."""
    if type(args) in (tuple, list):
        return type(args)([map_args(function, arg) for arg in args])
    return function(args)

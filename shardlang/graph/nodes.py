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


@attrs.frozen(eq=False, kw_only=True)
class Reshard(Node):
    """One step between layouts, with one input and one output."""

    transfer: Transfer
    reason: str
    fix: str = ""
    """Set where `collectives="explicit"` forbids this step to communicate: how to ask for it."""


@attrs.frozen(eq=False)
class Graph:
    mesh: MeshShape
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    tuning: Tuning = attrs.field(factory=Tuning)


def map_args(function: Callable[[Any], Any], args: Any) -> Any:
    """Applies a function to the leaves of an op's arguments, which nest only in tuples and lists."""
    if type(args) in (tuple, list):
        return type(args)([map_args(function, arg) for arg in args])
    return function(args)

"""The values and nodes of a traced function. They are immutable, so a pass builds a new graph."""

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
    """The number of the activation checkpoint that contains the node, or 0. A checkpoint's nodes are contiguous."""
    rereads: bool = False
    """Whether its backward reads a gathered value that is freed after forward, and so must be gathered again."""
    keep: bool = False
    """Whether its selective checkpoint keeps its results from forward, and so does not run it again."""


@attrs.frozen
class Ref:
    """A placeholder, in the arguments of an `Op`, for the op's input number `index`."""

    index: int


ATTENTION = ("scaled_dot_product_attention", "flex_attention", "_varlen_attn")
"""The names of the ops whose first three inputs are a query, a key and a value."""


class Effect:
    """The target of an `Op` that is run for what it does, and so is never dead code. Its one output is a mere token."""

    def run(self, *args: Any) -> None:
        raise NotImplementedError

    def on_one_stage(self, axis: str) -> Effect:
        """The same effect, where only the ranks of one stage along `axis` will run it."""
        return self

    def __call__(self, *args: Any) -> torch.Tensor:
        self.run(*args)
        return torch.empty((), dtype=torch.bool, device="cpu")


@attrs.frozen(eq=False, kw_only=True)
class Op(Node):
    """A call that each rank makes on its own local tensors."""

    name: str
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    picks: tuple[int, ...] | None = None
    """The index of each output in the sequence that the call returns, or None if it returns a single tensor."""
    reaches: tuple[tuple[int, ...], ...] = ()
    """For each output, the inputs that its gradient flows to."""
    contracted: tuple[Extent, ...] = ()
    """The split dimensions that the op reduces over.

    If one is empty on a rank, that rank skips the call and fills its outputs with `identity`.
    """
    identity: float = 0
    random: str = ""
    """For a random op, the stream that it draws from: "local" or "whole"."""
    fallback: bool = False
    """Whether the op has no sharding rule, so that its operands were gathered."""
    gathered: tuple[str, ...] = ()
    """The axes along which an operand was split, and the op runs whole."""
    copies: bool = False
    """Whether the op returns a copy on one device. On a shard, with other sizes and strides, it may return a view."""


@attrs.frozen(eq=False, kw_only=True)
class Reshard(Node):
    """One step between layouts, with one input and one output."""

    transfer: Transfer
    reason: str
    fix: str = ""
    """If `collectives="explicit"` forbids this step to communicate, the advice on how to request it."""
    spare: tuple[bool, bool] = (False, False)
    """For forward and for backward: whether the tensor to reduce has no other reader, and may be overwritten."""

    @property
    def parts(self) -> tuple[Reshard, ...]:
        return (self,)


@attrs.frozen(eq=False, kw_only=True)
class ReshardGroup(Node):
    """Base class of the nodes that passes make from reshards. The `parts` share one collective in each direction."""

    parts: tuple[Reshard, ...]


@attrs.frozen(eq=False, kw_only=True)
class Bucket(ReshardGroup):
    """Runs several reshards as one collective. Its inputs and outputs are those of its parts."""


@attrs.frozen(eq=False, kw_only=True)
class Start(ReshardGroup):
    """Launches the collective asynchronously, and outputs a handle. In backward, it waits for the gradients."""


@attrs.frozen(eq=False, kw_only=True)
class Finish(ReshardGroup):
    """Takes the handle of a `Start`, and waits for the results. In backward, it launches the gradients' collective."""


@attrs.frozen(eq=False, kw_only=True)
class Release(ReshardGroup):
    """Marks all-gather results that are not to be saved for backward, and outputs a handle for the `Regather`.

    Its inputs are the input and the output of each all-gather, alternating.
    """

    once: bool
    """Whether a single backward pass makes all reads of the gathered values, so that it may free the shards too."""


@attrs.frozen(eq=False, kw_only=True)
class Regather(ReshardGroup):
    """Takes the handle of a `Release`. When backward reaches this node, it starts to all-gather the parts again."""


def handle(like: Value, requires_grad: bool) -> Value:
    """An empty value that only expresses a dependency between two nodes."""
    return Value((0,), like.dtype, like.device, Layout.whole(like.layout.mesh, 1), requires_grad)


@attrs.frozen(eq=False)
class Graph:
    mesh: MeshShape
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    tuning: Tuning = attrs.field(factory=Tuning)
    constants: tuple[Node, ...] = ()
    """Nodes that do not depend on the graph's inputs. They run once, before the first call."""
    weight_groups: tuple[tuple[Value, ...], ...] = ()
    """The inputs that may share buckets. Those of one group, such as a layer's, are kept together and in this order."""


def map_args(function: Callable[[Any], Any], args: Any) -> Any:
    """Applies a function to the leaves of an op's arguments, which nest only in tuples and lists."""
    if type(args) in (tuple, list):
        return type(args)([map_args(function, arg) for arg in args])
    return function(args)

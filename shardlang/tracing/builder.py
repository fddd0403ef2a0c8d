"""Collects the nodes of one trace, and inserts the reshards between them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.errors import ShardTypeError, Source, refuse
from shardlang.graph.nodes import Graph, Node, Reshard, Value
from shardlang.graph.per_rank import Extent
from shardlang.graph.profiler_ranges import Ranges, SourceInRanges
from shardlang.graph.transfers import Transfer
from shardlang.language import limits
from shardlang.language.layout import Layout, Shape
from shardlang.language.mesh_shape import Coords, MeshShape
from shardlang.language.sizes import SizeEnv
from shardlang.planning.alias_analysis import CASTS
from shardlang.planning.reshard_paths import cost, path
from shardlang.tracing.constants import Constants

Describe = Callable[[Any], tuple[torch.Tensor, Shape, Layout]]
"""Gives the local tensor, global shape and layout of a plain or sharded value."""


@attrs.frozen
class Options:
    """What `shard_fn`'s options mean to the tracer."""

    explicit: bool = False
    reduce_dtype: torch.dtype | None = None
    whole_rng: bool = False
    grad_reduce_dtype: torch.dtype | None = None

    def within(self, outer: Options) -> Options:
        return Options(*(own or other for own, other in zip(attrs.astuple(self), attrs.astuple(outer))))


class Trace:
    """One run of a function, as the rank at `coords` sees it."""

    def __init__(self, mesh: MeshShape, coords: Coords, device: torch.device, describe: Describe) -> None:
        self.mesh, self.coords, self.device, self.describe = mesh, coords, device, describe
        self.options = Options()
        self.grad_enabled = torch.is_grad_enabled()
        self.frozen_gradients = False
        """Whether an input requires a gradient, but the call is made under `no_grad`."""
        self.autocast: dict[str, torch.dtype] = {}
        """The dtype for each device type that has autocast on."""
        self.made_leaves = False
        """Whether the function has called `requires_grad_()`."""
        self.has_memory = True
        """False if an input is a meta tensor, as on an abstract mesh. A kernel then has no device to run on."""
        self.compiled = False
        """Whether the program will be handed to `torch.compile`."""
        self.probed: dict[Any, Any] = {}
        """What custom ops did on real tensors, by op and arguments, so that repeated layers run them once."""
        self.sizes = SizeEnv()
        """The symbolic sizes, and the guards on them. A static trace has none."""
        self.constants = Constants()
        self.reads: Any = None
        """Its `Reads`, or None if the function may not read values."""
        self.has_read = False
        self.selections: Any = None
        """The `Selections` of a function that has indexed a split tensor by a mask."""
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.closed_over: dict[int, tuple[Any, Any]] = {}
        """The tensors that the function uses but was not passed, as `id(tensor): (tensor, tracer)`."""
        self.weight_groups: list[list[Value]] = []
        """The weights of the modules that have run, by bucket."""
        self.updated_arguments: dict[Value, Value] | None = {}
        """The arguments that a module has written into, and their last contents. None if they are only copies."""
        self.arrays: list[tuple[torch.Tensor, torch.Tensor, Source]] = []
        """Each tensor that shares a NumPy array's memory, a copy of it, and where it was made."""
        self.size_guards: dict[Extent, int] = {}
        """The local sizes that this trace depends on. It is valid for every rank that has the same ones."""
        self.named_axes: dict[str, set[str]] = {}
        """Each axis that a type or a collective names, and the kinds that it is given."""
        self.origins: dict[Value, Source] = {}
        self.source = Source.here()
        self.ranges: Ranges = ()
        """The `record_function` ranges that are open."""
        self.region = 0
        self.keeps: Callable[[Node], bool] | None = None
        """Within a selective checkpoint, this says whether a node's results are kept from forward."""
        self.depth = 0
        """How many ops are being traced, one inside another. The user's own are at depth 1."""
        self.outer_name = ""
        self.outer_fix = ""
        """Inside an expansion, the advice for `collectives="explicit"` about the op that is being expanded."""
        self.gradient_dtypes: dict[Value, torch.dtype] = {}
        """The `grad_reduce_dtype` that was in force for the result of each reshard."""
        self.under_autocast: set[Value] = set()
        """The results of the casts that were traced while autocast was on."""
        self._versions: dict[Value, list[Value]] = {}
        self._parents: dict[Value, Value] = {}
        self._regions: dict[Value, int] = {}
        self._reduce_dtypes: dict[Value, torch.dtype] = {}
        """The `reduce_dtype` of the function that produced each `P` value.

        It holds even if a caller does the reduction.
        """

    def __enter__(self) -> None:
        """Enters one op. If the user called it directly, records the user's source line."""
        if not self.depth:
            self.source = Source.here()
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1

    def note_autocast(self) -> None:
        """Records autocast's state before an op that the user calls. Inside an op's dispatch, it reads as off."""
        if not self.depth:
            on = ("cpu", "cuda") if compat.any_autocast() else ()
            self.autocast = {d: torch.get_autocast_dtype(d) for d in on if torch.is_autocast_enabled(d)}

    def add(self, node: Node) -> None:
        if self.selections and self.selections.replaces(node):
            return
        if len(self.nodes) >= limits.TRACED_OPS:
            advice = "Call the shard_fn from the loop instead of looping inside it."
            raise refuse(f"This function runs more than {limits.TRACED_OPS:,} ops, which is the limit.", advice)
        if self.keeps and self.keeps(node):
            node = attrs.evolve(node, keep=True)
        source = self.ranges and SourceInRanges(node.source.file, node.source.line, self.ranges)
        self.nodes.append(attrs.evolve(node, source=source) if source else node)
        if self.autocast and getattr(node, "target", None) in CASTS and len(node.inputs) == 1:
            self.under_autocast.update(node.outputs)
        for value in node.outputs:
            self.origins[value] = node.source
            if "P" in value.layout.kinds and (dtype := self._reduce_dtype(node.inputs)):
                self._reduce_dtypes[value] = dtype

    def _reduce_dtype(self, values: Sequence[Value]) -> torch.dtype | None:
        return next(filter(None, map(self._reduce_dtypes.get, values)), self.options.reduce_dtype)

    def size_here(self, extent: Extent) -> int:
        """This rank's size of a split dimension. Records that the trace depends on it."""
        self.size_guards[extent] = extent.at(self.coords)
        return self.size_guards[extent]

    def versions(self, value: Value) -> list[Value]:
        """The value, followed by the results of earlier reshards of it that can be reused here."""
        # Reusing a result from another checkpoint would keep it in memory.
        return [value, *(v for v in self._versions.get(value, ()) if self._regions[v] in (0, self.region))]

    def whole_version(self, value: Value, axes: Sequence[str]) -> Value:
        """The value as it was before reshards split it along `axes`, or else itself."""
        earlier = value
        while earlier in self._parents and any(earlier.layout.kind(axis) not in "IR" for axis in axes):
            earlier = self._parents[earlier]
        return earlier if all(earlier.layout.kind(axis) in "IR" for axis in axes) else value

    def convert(self, value: Value, target: Layout, reason: str, fix: str = "") -> Value:
        """Reshards `value` to `target`, reusing earlier reshards of it. Both layouts must be `V` on the same axes.

        `fix` is empty if the user asked for this reshard. Otherwise it is the advice on how to ask for it.
        """
        if value.layout == target:
            return value
        # On a tie, use the latest version, so that gradients are added together before they are reduced.
        value = min(reversed(self.versions(value)), key=lambda version: cost(version.layout, target))
        for axes, layout in path(value.layout, target):
            before, value = value, self.step(value, axes, layout, reason, fix)
            self._parents[value], self._regions[value] = before, self.region
            self.constants.note_copy(value, before)
            ancestor = value
            while ancestor in self._parents:
                ancestor = self._parents[ancestor]
                self._versions.setdefault(ancestor, []).append(value)
        return value

    def step(
        self,
        value: Value,
        axes: Sequence[str],
        layout: Layout,
        reason: str,
        fix: str = "",
        shape: Shape | None = None,
        **details: Any,
    ) -> Value:
        """Adds one `Reshard`. `details` are fields of its `Transfer`."""
        result = Value(value.shape if shape is None else shape, value.dtype, value.device, layout, value.requires_grad)
        if self.options.grad_reduce_dtype:
            self.gradient_dtypes[result] = self.options.grad_reduce_dtype
        transfer = Transfer(
            tuple(axes), value.layout, layout, value.shape, value.dtype, self._reduce_dtype([value]), **details
        )
        self.add(
            Reshard(
                inputs=(value,),
                outputs=(result,),
                source=self.source,
                region=self.region,
                transfer=transfer,
                reason=reason,
                fix=(self.outer_fix or fix) if self.options.explicit else "",
            )
        )
        return result

    def error(self, what: str, advice: str = "") -> ShardTypeError:
        return refuse(what, advice, self.source)

    def graph(self, outputs: Sequence[Value]) -> Graph:
        return Graph(self.mesh, tuple(self.inputs), tuple(self.nodes), tuple(outputs))


class _Active(threading.local):
    trace: Trace | None = None


active = _Active()
"""The trace that this thread is running, if any."""

"""The nodes of `sl.route` and `sl.local`, which run the user's Python on local tensors whose shapes follow values.

Shapes are static at their inputs and outputs, so passes treat each as one opaque op that may communicate.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch

from shardlang.graph.nodes import Op, Reshard, Value
from shardlang.graph.transfers import Transfer
from shardlang.language.chunks import Splits, ceil_div, local_size
from shardlang.language.layout import Layout, Shape
from shardlang.language.mesh_shape import Coords


@contextlib.contextmanager
def autocasting(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Turns autocast on for each device type in `dtypes`."""
    with contextlib.ExitStack() as stack:
        for device, dtype in dtypes.items():
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield


@attrs.frozen(kw_only=True)
class Exchange(Transfer):
    """An uneven all-to-all. `shape` is that of one row, since ranks differ in how many rows they send."""

    rows: Value | None = None
    """The number of rows is this value's number of elements on the first rank. None means one row."""
    even: tuple[tuple[int, int], tuple[int, int]]
    """The fraction of the rows that the busiest rank sends at an even load: (numerator, denominator) for each phase."""
    worst: tuple[int, int]
    """The most that a rank sends at any load, as a multiple of the rows, in forward and in backward."""

    @property
    def action(self) -> str:  # type: ignore[override]
        return "all_to_all"

    @property
    def dual(self) -> Exchange:  # type: ignore[override]
        return attrs.evolve(self, even=self.even[::-1], worst=self.worst[::-1])

    @property
    def _all_bytes(self) -> int:
        rows = math.prod(self.rows.layout.largest_shape(self.rows.shape)) if self.rows else 1
        return rows * math.prod(self.shape) * self.dtype.itemsize

    @property
    def piece_bytes(self) -> int:  # type: ignore[override]
        sent, of = self.even[0]
        return ceil_div(self._all_bytes * sent, of * (self.source.mesh.size(*self.group) - 1))

    @property
    def worst_bytes(self) -> int:
        return max(self._all_bytes * self.worst[0], self.bytes)


@attrs.frozen(eq=False, kw_only=True)
class EagerOp(Op):
    axes: tuple[str, ...]
    """The axes over which it may communicate, in mesh order. Each has more than one rank."""
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    """The dtype for each device type that has autocast on while the user's function runs."""

    def exchange(self, axes: tuple[str, ...], what: str, shape: Shape, dtype: torch.dtype, **load: Any) -> Reshard:
        """Describes one of this op's all-to-alls as a `Reshard`, for the plan. The result is not added to the graph."""
        layout = Layout.whole(self.outputs[0].layout.mesh, len(shape)).with_kind(axes, "V")
        transfer = Exchange(axes, layout, layout, shape, dtype, **load)
        place: dict[str, Any] = {"source": self.source, "region": self.region, "keep": self.keep}
        reason = f"sl.{self.name}: {what}"
        return Reshard(inputs=self.inputs[:1], outputs=self.outputs[:1], transfer=transfer, reason=reason, **place)

    def counts_exchange(self, axes: tuple[str, ...], numbers: int) -> Reshard:
        """The even all-to-all in which a rank sends `numbers` integers to each other one."""
        others = self.outputs[0].layout.mesh.size(*axes) - 1
        return self.exchange(axes, "counts", (numbers,), torch.int64, even=((others, 1),) * 2, worst=(others,) * 2)


@attrs.frozen(eq=False, kw_only=True)
class LocalCall(EagerOp):
    """`sl.local`. Its target takes the rank's `Peers` and then its inputs, and returns a list of its outputs."""

    grad_enabled: bool
    """Whether gradients were on where the function made the call."""
    may_draw: bool
    """Whether the function may draw random numbers. False for `V` operands under `rng="whole"`."""


@attrs.frozen
class RowCost:
    """What the user's function of a `Route` costs a rank, found from a trace of it on `rows` rows."""

    rows: int
    flops: tuple[int, int]
    """The FLOPs of forward and of backward."""
    saved_bytes: int
    """The bytes saved for backward that grow with the number of rows."""
    fixed_bytes: int
    """The other saved bytes, such as those of weights that the function has cast."""


@attrs.frozen(eq=False, kw_only=True)
class Route(EagerOp):
    """`sl.route`. Its inputs are the tokens, the choices, any gates, the weights, and what the function closes over.

    Its target takes the rows, their counts, and the inputs from the weights on. Tokens travel along `axes`. Along any
    other axis that splits the experts, each rank has all the tokens, and leaves out those for other ranks' experts.
    """

    gated: bool
    experts: int
    splits: Splits
    """How the experts' dimension is split over the mesh."""
    cost: RowCost

    @property
    def first_weight(self) -> int:
        return 2 + self.gated

    def row_shape(self, coords: Coords) -> Shape:
        """The local shape of one row of the function's result."""
        result = self.outputs[0]
        return result.layout.local_shape(result.shape, coords)[1 if self.gated else 2 :]

    def members(self, coords: Coords) -> Iterator[Coords]:
        return self.outputs[0].layout.mesh.members(coords, self.axes)

    def _choices(self, coords: Coords) -> int:
        return math.prod(self.inputs[1].layout.local_shape(self.inputs[1].shape, coords))

    def even_rows(self, coords: Coords) -> int:
        """The rows that a rank's experts get if all experts are chosen equally often."""
        chosen = sum(map(self._choices, self.members(coords)))
        return ceil_div(chosen * local_size(self.experts, self.splits, coords), self.experts)

    def flops(self, coords: Coords) -> tuple[int, int]:
        """A rank's FLOPs in forward and in backward, at an even load."""
        forward, backward = (flops * self.even_rows(coords) // self.cost.rows for flops in self.cost.flops)
        return forward, backward

    def saved_bytes(self, coords: Coords) -> int:
        """What a rank keeps for backward at an even load, apart from its inputs."""
        rows, choices, result = self.even_rows(coords), self._choices(coords), self.outputs[0]
        permutations = 2 * torch.int64.itemsize * (choices + rows * bool(self.axes))
        answers = self.gated * choices * math.prod(self.row_shape(coords)) * result.dtype.itemsize
        return self.cost.saved_bytes * rows // self.cost.rows + self.cost.fixed_bytes + permutations + answers

    def exchanges(self) -> tuple[Reshard, ...]:
        """The op's all-to-alls: counts, rows to the experts, and results back. Empty if no token leaves its rank."""
        if not self.axes:
            return ()
        (x, choices, *_), result = self.inputs, self.outputs[0]
        first = dict.fromkeys(result.layout.mesh.axes, 0)
        held = [local_size(self.experts, self.splits, member) for member in self.members(first)]
        others = len(held) - 1
        # The rank with the fewest experts sends the most rows away, and the one with the most returns the most.
        even, worst = ((sum(held) - min(held), self.experts), (others * max(held), self.experts)), (1, others)
        there: dict[str, Any] = {"rows": choices, "even": even, "worst": worst}
        back: dict[str, Any] = {"rows": choices, "even": even[::-1], "worst": worst[::-1]}
        return (
            self.counts_exchange(self.axes, local_size(self.experts, self.splits, first)),
            self.exchange(self.axes, "rows to their experts", x.shape[1:], x.dtype, **there),
            self.exchange(self.axes, "results to their tokens", self.row_shape(first), result.dtype, **back),
        )

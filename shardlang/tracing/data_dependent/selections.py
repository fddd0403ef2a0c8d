"""Traces `x[mask]` on a split batch so that each rank keeps the rows that it selects.

The result is typed as split by the chunk rule, but the ranks select different numbers of rows. So it is defined twice:
as each rank's own rows, a `V` piece, and by nodes that move those rows to their chunks. An op that treats rows one by
one, or sums over them, is right for any division of the rows, and so runs on the pieces. The moves are then dead code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.graph.nodes import Node, Op, Ref, Reshard, Value, map_args
from shardlang.graph.per_rank import Extent, PerRank
from shardlang.language.chunks import Split, Splits
from shardlang.language.layout import Layout
from shardlang.rules.embeddings import sum_into_rows
from shardlang.rules.indexing import index_row_by_row
from shardlang.rules.linear_cross_entropy import logit_statistics, summed_losses
from shardlang.rules.selected_rows import count_rows, put_rows, spread_rows, take_rows
from shardlang.rules.table import aten
from shardlang.tracing.builder import Trace
from shardlang.tracing.data_dependent.reads import sizes_of
from shardlang.tracing.tracer import Tracer

_WHAT = "Indexing by a mask"
_ROW_BY_ROW = (index_row_by_row, sum_into_rows, summed_losses, logit_statistics)
"""Other local ops may count on the chunk rule, as a cumulative sum within each chunk does."""
_SAME_START = {"view", "reshape", "unsqueeze", "expand", "expand_as", "broadcast_to", "alias"}


@attrs.frozen(eq=False)
class _Selection:
    """What one mask selects."""

    given: Tracer
    """The mask, as the function has it."""
    mask: Tracer
    """The mask, split as the tensors that it selects from."""
    splits: Splits
    """Those of the selected rows' dimension."""
    total: int
    own: int
    places: Tracer
    """For each of this rank's rows, its index among all."""

    @property
    def axes(self) -> list[str]:
        return [split.axis for split in self.splits]

    def dim_of(self, value: Value) -> int | None:
        """The dimension of `value` that is as long as the selection and split as it is."""
        dim = next((dim for dim, splits in enumerate(value.layout.splits) if splits == self.splits), None)
        return dim if dim is not None and value.shape[dim] == self.total else None

    def piece_like(self, value: Value, dim: int) -> Value:
        shape = (*value.shape[:dim], self.own, *value.shape[dim + 1 :])
        return attrs.evolve(value, shape=shape, layout=value.layout.with_kind(self.axes, "V"))


class Selections:
    """The selections of one trace, and the values that follow from them row by row."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.pieces: dict[Value, tuple[_Selection, Value]] = {}
        self._by_mask: dict[tuple[Value, Layout], _Selection] = {}

    def select(self, x: Tracer, dim: int, mask: Tracer) -> Any:
        """`x[mask]` from dimension `dim` on. `NotImplemented` if no rank has rows of its own to keep."""
        trace, stop = self.trace, dim + mask.ndim
        nests = x.sharding.splits[dim:stop] if any(x.sharding.splits[dim:stop]) else mask.sharding.splits
        axes = [split.axis for nest in nests for split in nest]
        varying, others = set(x.sharding.axes("V")), {s.axis for nest in x.sharding.splits for s in nest}
        if not trace.mesh.real(axes) or not varying.issuperset(mask.sharding.axes("V")) or varying.intersection(axes):
            return NotImplemented
        if not any(x.sharding.splits[dim:stop]) and others.intersection(axes):
            return NotImplemented
        base = mask.sharding.with_kind(mask.sharding.axes("SPA"), "I")
        selection = self._selection(mask, _split_from(base, 0, nests))
        value = self._converted(x.value, _split_from(x.sharding, dim, nests))
        layout = _rows_layout(value.layout, dim, stop, selection.splits)
        flows = value.requires_grad and torch.is_grad_enabled()
        result = Value((*x.shape[:dim], selection.total, *x.shape[stop:]), x.dtype, x.device, layout, flows)
        piece = selection.piece_like(result, dim)
        self._add(take_rows, (value, selection.mask.value), piece, Ref(0), dim, Ref(1), selection.own)
        self._define(result, selection, piece, dim)
        return Tracer.of(trace, result)

    def _selection(self, given: Any, layout: Layout) -> _Selection:
        if (key := (given.value, layout)) in self._by_mask:
            return self._by_mask[key]
        trace, whole = self.trace, layout.with_kind(layout.axes("S"), "I")
        mask = Tracer.of(trace, self._converted(given.value, layout))
        splits = tuple(Split(split.axis, split.ways) for nest in layout.splits for split in nest)
        varying = Layout(trace.mesh, layout.with_kind(layout.axes("S"), "V").kinds, ((),))
        total = given.sum().value
        total = self._converted(total, total.layout.with_kind(total.layout.axes("PA"), "I"))
        counts = Value((2,), torch.int64, mask.device, varying, False)
        self._add(count_rows, (mask.value, total), counts, Ref(0), Ref(1))
        most = [mask.numel(), math.prod(layout.local_shape(mask.shape, trace.coords))]
        total, own = sizes_of(trace, counts, _WHAT, assumed=most, private=layout.axes("S"))
        everyones: Any = Tracer.of(trace, self._converted(given.value, whole))
        numbers = (everyones.reshape(-1).cumsum(0) - 1).reshape(mask.shape)
        places = Value((own,), torch.int64, mask.device, varying, False)
        self._add(take_rows, (self._converted(numbers.value, layout), mask.value), places, Ref(0), 0, Ref(1), own)
        # The function may go on to write into its mask.
        as_given = Tracer.of(trace, given.value, given.strides)
        as_given.views, as_given.memory = given.views, attrs.evolve(given.memory, writes=0)
        self._by_mask[key] = _Selection(as_given, mask, splits, total, own, Tracer.of(trace, places))
        return self._by_mask[key]

    def put_back(self, op: Any, args: Sequence[Any]) -> Any:
        """Traces `x[mask] = rows` or `masked_scatter` on the pieces, if that mask selected `rows`."""
        if op is aten.index_put.default and not any(args[3:]) and all(index is None for index in args[1][:-1]):
            x, dim, mask, rows = args[0], len(args[1]) - 1, args[1][-1], args[2]
        elif op is aten.masked_scatter.default:
            (x, mask, rows), dim = args, 0
        else:
            return NotImplemented
        if not all(isinstance(t, Tracer) for t in (x, mask, rows)) or rows.value not in self.pieces:
            return NotImplemented
        selection = self.pieces[rows.value][0]
        stop = dim + selection.mask.ndim
        fits = (
            mask.ndim == (x.ndim if op is aten.masked_scatter.default else selection.mask.ndim)
            and _is_broadcast_of(mask, selection.given)
            and all(n in (1, m) for n, m in zip(mask.shape[stop:], x.shape[stop:]))
            and x.shape[dim:stop] == selection.mask.shape
            and tuple(rows.shape) == (*x.shape[:dim], selection.total, *x.shape[stop:])
            and (rows.dtype, rows.device, rows.sharding.axes("V")) == (x.dtype, x.device, x.sharding.axes("V"))
        )
        if not fits:
            return NotImplemented
        layout = _split_from(x.sharding.with_kind(x.sharding.axes("P"), "I"), dim, selection.mask.sharding.splits)
        source = self._converted(rows.value, _rows_layout(layout, dim, stop, selection.splits))
        if source not in self.pieces:
            return NotImplemented
        inputs = (self._converted(x.value, layout), selection.mask.value, self.pieces[source][1])
        flows = torch.is_grad_enabled() and any(value.requires_grad for value in inputs)
        result = attrs.evolve(inputs[0], requires_grad=flows)
        self._add(put_rows, inputs, result, Ref(0), dim, Ref(1), Ref(2))
        return Tracer.of(self.trace, result)

    def replaces(self, node: Node) -> bool:
        """Adds the node's counterpart on the pieces in place of the node, if it has one."""
        selected = [value for value in node.inputs if value in self.pieces]
        if not selected:
            return False
        largest = max(selected, key=lambda value: math.prod(value.shape))
        selection = self.pieces[largest][0]
        dims = [selection.dim_of(value) for value in node.outputs]
        if any(dim is None and _is_split(value, selection) for value, dim in zip(node.outputs, dims)):
            return False
        outputs = tuple(v if dim is None else selection.piece_like(v, dim) for v, dim in zip(node.outputs, dims))
        if isinstance(node, Op):
            counterpart: Node | None = self._op_on_pieces(node, selection, largest)
        elif isinstance(node, Reshard) and dims[0] is not None and set(selection.axes).isdisjoint(node.transfer.axes):
            piece = self.pieces[largest][1]
            step = attrs.evolve(node.transfer, source=piece.layout, target=outputs[0].layout, shape=piece.shape)
            counterpart = attrs.evolve(node, inputs=(piece,), transfer=step)
        else:
            counterpart = None
        if counterpart is None:
            return False
        self.trace.add(attrs.evolve(counterpart, outputs=outputs))
        for value, piece, dim in zip(node.outputs, outputs, dims):
            if dim is not None:
                self._define(value, selection, piece, dim)
        return True

    def _op_on_pieces(self, node: Op, selection: _Selection, largest: Value) -> Op | None:
        if getattr(node.target, "namespace", "") == "shardlang" and node.target not in _ROW_BY_ROW:
            return None
        dependent = list[PerRank]()

        def local(arg: Any) -> Any:
            if isinstance(arg, PerRank) and any(split.axis in selection.axes for split in arg.splits):
                # Sizes are compared by value, since one rank may hold as a symbol what another holds as a number.
                is_rows = isinstance(arg, Extent) and arg.splits == selection.splits and arg.n == selection.total
                dependent.extend([arg] * (not is_rows))
                return selection.own
            return arg

        args, kwargs = map_args(local, node.args), map_args(local, node.kwargs)
        contracted = tuple(extent for extent in node.contracted if local(extent) is extent)
        foreign = [
            v for v in node.inputs if _is_split(v, selection) and self.pieces.get(v, (None,))[0] is not selection
        ]
        # Another operand with a row for each is gathered if that is cheaper than moving the selected rows.
        if dependent or any(selection.dim_of(v) is None or len(v.shape) >= len(largest.shape) > 1 for v in foreign):
            return None
        picked = {value: self._picked(value, selection) for value in foreign}
        inputs = tuple(picked.get(v) or (self.pieces[v][1] if _is_split(v, selection) else v) for v in node.inputs)
        reads_rows = any(kind in "SP" for value in node.outputs for kind in map(value.layout.kind, selection.axes))
        if reads_rows and selection.own == 0:
            contracted += (Extent(0, ()),)
        return attrs.evolve(node, inputs=inputs, args=args, kwargs=kwargs, contracted=contracted)

    def _picked(self, value: Value, selection: _Selection) -> Value:
        """This rank's rows of a value that has one for each selected row, but does not follow from the selection."""
        dim, shared = selection.dim_of(value) or 0, value.layout.with_kind(selection.axes, "R")
        whole = self._converted(self.trace.whole_version(value, selection.axes), shared)
        piece = selection.piece_like(value, dim)
        self._add(aten.index_select.default, (whole, selection.places.value), piece, Ref(0), dim, Ref(1))
        return piece

    def _define(self, value: Value, selection: _Selection, piece: Value, dim: int) -> None:
        """Adds the nodes that make `value` from the pieces, for the ops that need its chunks."""
        terms = attrs.evolve(value, layout=value.layout.with_kind(selection.axes, "P"))
        self._add(spread_rows, (piece, selection.places.value), terms, Ref(0), dim, Ref(1), selection.total)
        fix = 'Select from each rank\'s piece instead, after sl.reinterpret(..., "<axis: V>").'
        moved = self.trace.convert(terms, value.layout, "evening out the rows that a mask selected", fix)
        self._add(aten.alias.default, (moved,), value, Ref(0))
        self.pieces[value] = selection, piece

    def _converted(self, value: Value, layout: Layout) -> Value:
        changed = value.layout.differing(layout)
        reason = f"indexing by a mask: {value.layout.type_on(changed)} to {layout.type_on(changed)}"
        return self.trace.convert(value, layout, reason, f'Pass sl.reshard(..., "{layout.type_on(changed)}").')

    def _add(self, target: Any, inputs: tuple[Value, ...], result: Value, *args: Any) -> None:
        trace = self.trace
        name = compat.op_name(target) if isinstance(target, compat.OpOverload) else target.__name__
        reaches = tuple(i for i, value in enumerate(inputs) if value.requires_grad and result.requires_grad)
        call: dict[str, Any] = {"name": name, "target": target, "args": args, "reaches": (reaches,)}
        trace.add(Op(inputs=inputs, outputs=(result,), source=trace.source, region=trace.region, **call))


def _is_split(value: Value, selection: _Selection) -> bool:
    return any(value.layout.kind(axis) == "S" for axis in selection.axes)


def _split_from(layout: Layout, dim: int, nests: Sequence[Splits]) -> Layout:
    """`layout`, with the dimensions from `dim` on split as `nests` says."""
    layout = layout.with_kind([split.axis for nest in layout.splits[dim : dim + len(nests)] for split in nest], "I")
    for offset, nest in enumerate(nests):
        for split in nest:
            layout = layout.with_split(dim + offset, split)
    return layout


def _rows_layout(layout: Layout, dim: int, stop: int, splits: Splits) -> Layout:
    """`layout`, with the dimensions from `dim` to `stop` replaced by one."""
    return Layout(layout.mesh, layout.kinds, (*layout.splits[:dim], splits, *layout.splits[stop:]))


def _is_broadcast_of(x: Tracer, mask: Tracer) -> bool:
    """Whether `x` is `mask`, or a view of it with more dimensions at the end, along which it does not change."""
    if x.value is mask.value:
        return True
    start, more = x.views[: len(mask.views)], x.views[len(mask.views) :]
    if x.memory.value is not mask.memory.value or list(map(id, start)) != list(map(id, mask.views)):
        return False
    if not all(isinstance(view.op, compat.OpOverload) and compat.op_name(view.op) in _SAME_START for view in more):
        return False
    strides = [*mask.strides, *[0] * x.ndim]
    return x.shape[: mask.ndim] == mask.shape and all(n == 1 or a == b for n, a, b in zip(x.shape, x.strides, strides))

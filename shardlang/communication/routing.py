"""Runs `sl.route`: sorts the rows by expert, sends them to their experts, and brings the results back.

The host reads the counts at most once in a call. Where it can, it permutes rows by gathers in forward and in
backward, so that a gradient needs neither a zeroed buffer nor atomic additions.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.communication.bucket_buffer import Tensors
from shardlang.communication.eager_calls import EagerCall
from shardlang.communication.local_transfer import check_first_order
from shardlang.communication.uneven import Wire, all_to_all, attach
from shardlang.errors import ShardTypeError, Source, refuse
from shardlang.graph.eager_ops import Route
from shardlang.graph.per_rank import Held
from shardlang.language.chunks import local_size
from shardlang.language.layout import Shape

_COUNTS, _THERE, _BACK = range(3)
_BAGGED = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def out_of_range(experts: int, source: Source | None = None) -> ShardTypeError:
    what = f"sl.route was given a choice outside 0 to {experts - 1}, which are the experts that its weights have."
    return refuse(what, "To skip a choice, give it any expert and a gate of 0.", source)


class _Permutation:
    """The permutation that stably sorts `keys`. Sorted row `i` is row `order[i]`, and `inverse` undoes the sort."""

    def __init__(self, keys: torch.Tensor, limit: int) -> None:
        # A radix sort takes time in proportion to the keys' width.
        narrow = torch.uint8 if limit < 2**8 else torch.int32
        self.order = keys.to(narrow).argsort(stable=True)
        places = torch.arange(keys.numel(), device=keys.device)
        self.inverse = places.scatter(0, self.order, places)


def _sum_of_rows(rows: torch.Tensor, places: torch.Tensor, shape: Shape, gates: torch.Tensor | None = None) -> Any:
    """`rows[places.view(shape)].sum(1)`, with each row times its gate, but without the copy that indexing makes."""
    if rows.dtype not in _BAGGED or not rows.numel():
        taken = rows[places.view(shape)]
        return (taken if gates is None else taken * _spread(gates, taken)).sum(1)
    if rows.ndim != 2:
        # A view that is made inside an autograd function could not be written into.
        return _sum_of_rows(rows.reshape(len(rows), -1), places, shape, gates).view(shape[0], *rows.shape[1:]).clone()
    starts = torch.arange(0, places.numel(), shape[1], device=places.device)
    # For operands that require gradients, the kernel would also compute what its own backward needs.
    weights = None if gates is None else gates.detach().reshape(-1)
    return torch.embedding_bag(rows.detach() if rows.requires_grad else rows, places, starts, False, 0, False, weights)[
        0
    ]


def _spread(gates: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return gates.reshape(*gates.shape, *[1] * (like.ndim - gates.ndim))


def gated_sum(results: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """From `[tokens, k, ...]` to `[tokens, ...]`. It is summed in the wider dtype, and has that of `results`."""
    return (results * _spread(gates, results)).sum(1).to(results.dtype)


class _Permute(torch.autograd.Function):
    """Permutes rows. Any further tensors only get an autograd edge, as in `attach`."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor, *_: Any) -> torch.Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient.index_select(0, *ctx.saved_tensors), *[None] * (len(ctx.needs_input_grad) - 1)


class _Dispatch(torch.autograd.Function):
    """Copies each rank's tokens to the ranks of their experts, sorted by expert. Frees each buffer early."""

    @staticmethod
    def forward(ctx: Any, wire: Wire | None, members: Sequence[_Member], *_: torch.Tensor) -> Any:
        rows: Tensors
        if wire is None:
            (member,) = members
            member.sort()
            member.read(member.counts)
            rows, ctx.back = [member.take_rows()], None
        else:
            # Overlap the sorts with the all-to-alls of the counts and of the rows.
            call, counts = members[0].call, [member.counts for member in members]
            for member, own in zip(members, wire.swap(counts, call.watching(_COUNTS)[0], _each(_Member.sort, members))):
                member.read(own)
            sent, received = [member.sent for member in members], [member.received for member in members]
            (there, back), regroup = call.watching(_THERE), _each(_Member.regroup, members)
            rows = wire.send([member.take_rows() for member in members], sent, received, there, regroup)
            rows = [own.index_select(0, m.regrouping.order) if m.regrouping else own for m, own in zip(members, rows)]
            ctx.back = functools.partial(wire.send, sent=received, received=sent, watcher=back)
        ctx.leaves_out, ctx.shapes = members[0].call.leaves_out, [member.shape for member in members]
        by_token = [member.sorting.order if ctx.leaves_out else member.sorting.inverse for member in members]
        ctx.save_for_backward(*by_token, *(member.regrouping and member.regrouping.inverse for member in members))
        return tuple(rows)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        check_first_order()
        saved, rows = ctx.saved_tensors, list(gradients)
        if ctx.back:
            regrouped = zip(rows, saved[len(rows) :])
            rows = ctx.back([own if inverse is None else own.index_select(0, inverse) for own, inverse in regrouped])
        return None, None, *map(_sum_of_some_rows if ctx.leaves_out else _sum_of_rows, rows, saved, ctx.shapes)


def _tokens(order: torch.Tensor, shape: Shape) -> torch.Tensor:
    """The index of the token that each sorted row is a copy of. `shape` is the shape of the choices."""
    return order.floor_divide(max(shape[1], 1))


def _sum_of_some_rows(rows: torch.Tensor, order: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Sums the rows of each token. `rows` is only a prefix of the sorted rows: those of this group's experts."""
    return rows.new_zeros(shape[0], *rows.shape[1:]).index_add_(0, _tokens(order[: len(rows)], shape), rows)


class _Combine(torch.autograd.Function):
    """The gated sum of each token's results, straight from the sorted rows."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, gates: torch.Tensor, order: torch.Tensor, places: torch.Tensor) -> Any:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, gates, order, places)
        return _sum_of_rows(rows, places, gates.shape, gates)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        check_first_order()
        rows, gates, order, places = ctx.saved_tensors
        of_rows, of_gates = gradient.contiguous().index_select(0, _tokens(order, gates.shape)), None
        if rows is not None:
            n, width = rows.shape[0], math.prod(rows.shape[1:])
            of_gates = torch.bmm(of_rows.view(n, 1, width), rows.reshape(n, width, 1)).take(places).view_as(gates)
        return of_rows.mul_(_spread(gates.take(order), of_rows)), of_gates, None, None


_permute, _dispatch, _combine = map(compat.apply_directly, (_Permute, _Dispatch, _Combine))


@attrs.frozen(eq=False, slots=False)
class RouteCall(EagerCall[Route]):
    @functools.cached_property
    def held(self) -> int:
        """How many experts this rank has."""
        return local_size(self.node.experts, self.node.splits, self.coords)

    @functools.cached_property
    def grid(self) -> tuple[int, int]:
        """The shape of the table of counts: (ranks in the group, most experts on a rank). Each cell is a slot."""
        mesh = self.backend.shape
        return mesh.size(*self.axes), local_size(self.node.experts, self.node.splits, dict.fromkeys(mesh.axes, 0))

    @functools.cached_property
    def group(self) -> Wire | None:
        return self.wire(self.axes) if self.axes else None

    @functools.cached_property
    def leaves_out(self) -> bool:
        """Whether ranks outside the group, which have the same tokens, may hold some experts."""
        return any(split.ways > 1 and split.axis not in self.axes for split in self.node.splits)

    @functools.cached_property
    def slots(self) -> torch.Tensor:
        """Maps each expert to its slot, which is the sort key of its rows.

        An expert outside the group maps to one past the last slot, and a choice that is out of range to two past it.
        """
        node, (ways, room) = self.node, self.grid
        with compat.plain_eager():
            table = torch.full((node.experts + 1,), ways * room, device="cpu")
            table[-1] += 1
            for index, member in enumerate(node.members(self.coords)):
                held = Held(node.experts, node.splits).at(member)
                table[held] = torch.arange(len(held), device="cpu") + index * room
            return table.to(node.inputs[0].device)

    def watching(self, exchange: int) -> tuple[Any, Any]:
        watchers = self.watchers or {}
        return watchers.get((exchange, "forward")), watchers.get((exchange, "backward"))

    def apply(self, streams: Any, rows: torch.Tensor, member: _Member) -> torch.Tensor:
        """Runs the user's function on this rank's rows, and returns its results ordered by the rank that sent them.

        Backward reaches the same inputs on every rank, whichever of them the function has read.
        """
        node, weights, counts = self.node, member.weights, member.counts.sum(0)
        shape, dtype = (rows.shape[0], *self.shapes[0][1 if node.gated else 2 :]), node.outputs[0].dtype
        if not shape[0]:
            # A kernel may reject empty operands. The weights' gradients are zeros.
            return attach(rows.new_empty(shape, dtype=dtype), rows, *(attach(weight) for weight in weights))
        with self.as_traced(streams):
            result = node.target(rows, counts if self.held == self.grid[1] else counts[: self.held], *weights)
        if not isinstance(result, torch.Tensor) or (result.shape, result.dtype) != (shape, dtype):
            got = f"{result.dtype} {list(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
            what = f"The function of sl.route returns {got}, where its trace promised {dtype} {list(shape)}."
            raise refuse(what, "It must return one row for each that it gets, of a fixed shape.", node.source)
        if member.regrouping:
            return _permute(result, member.regrouping.inverse, member.regrouping.order, rows, *weights)
        return attach(result, rows, *weights) if torch.is_grad_enabled() else result

    @classmethod
    def run(cls, calls: Sequence[RouteCall], streams: Any, inputs: Sequence[Tensors]) -> Tensors:
        first, members = calls[0], list(map(_Member, calls, inputs))
        rows = _dispatch(first.group, members, *[member.x for member in members])
        rows = [member.call.apply(streams, own, member) for member, own in zip(members, rows)]
        if first.group:
            sent, received = [member.sent for member in members], [member.received for member in members]
            rows = all_to_all(first.group, received, sent, first.watching(_BACK), *rows)
        return list(map(_Member.unsorted, members, rows))


def _count(keys: torch.Tensor, bins: int) -> torch.Tensor:
    if keys.is_cpu:
        return keys.bincount(minlength=bins)
    # `bincount` would make the host wait for the largest key.
    return keys.new_zeros(bins).scatter_add_(0, keys, torch.ones_like(keys))


def _each(step: Callable[[_Member], object], members: Sequence[_Member]) -> Callable[[], Any]:
    return lambda: [step(member) for member in members]


class _Member:
    """One rank's state during one call."""

    sorting: _Permutation
    regrouping: _Permutation | None = None
    """Reorders the received rows from sender order to expert order. None if the two are the same."""
    rows: torch.Tensor | None = None
    sent: Sequence[int] = ()
    received: Sequence[int] = ()

    def __init__(self, call: RouteCall, inputs: Tensors) -> None:
        node, slots = call.node, math.prod(call.grid)
        self.call, self.x, self.shape = call, inputs[0], inputs[1].shape
        self.gates, self.weights = inputs[2] if node.gated else None, inputs[node.first_weight :]
        keys = inputs[1].reshape(-1)
        # If the host does not read the counts, only the device assertion in `scatter_add_` catches an invalid choice.
        self.reads = bool(node.axes) or call.leaves_out or keys.is_cpu
        self.keys = call.slots.take(keys.long().clamp(-1, node.experts)) if self.reads else keys.long()
        counts = _count(self.keys, slots + 2 * self.reads)
        if self.reads:
            # An invalid choice makes all counts negative, so that every rank of the group raises.
            counts = torch.sub(counts[:slots], counts[-1], alpha=self.keys.numel() + 1)
        self.counts = counts.view(call.grid)
        """Row counts by rank and expert: those to send, and after `read` those to receive."""

    def sort(self) -> None:
        self.sorting = _Permutation(self.keys, math.prod(self.call.grid) + 1)
        if not self.call.leaves_out:
            self.rows = self.x.index_select(0, _tokens(self.sorting.order, self.shape))

    def read(self, received: torch.Tensor) -> None:
        """Stores the received counts, and copies the split sizes to the host. That is the call's only host sync."""
        if self.reads:
            self.sent, self.received = (
                list(map(sum, table)) for table in torch.stack([self.counts, received]).tolist()
            )
            if min(self.received) < 0:
                raise out_of_range(self.call.node.experts, self.call.node.source)
        self.counts = received

    def take_rows(self) -> torch.Tensor:
        rows, self.rows = self.rows, None
        return (
            self.x.index_select(0, _tokens(self.sorting.order[: sum(self.sent)], self.shape)) if rows is None else rows
        )

    def regroup(self) -> None:
        if self.call.held > 1:
            room = self.call.grid[1]
            keys = torch.repeat_interleave(self.counts.view(-1), output_size=sum(self.received)).remainder_(room)
            self.regrouping = _Permutation(keys, room)

    def unsorted(self, rows: torch.Tensor) -> torch.Tensor:
        order, inverse, gates = self.sorting.order, self.sorting.inverse, self.gates
        if self.call.leaves_out:
            rows = rows.new_zeros(len(order), *rows.shape[1:]).index_copy_(0, order[: len(rows)], rows)
        elif gates is not None and gates.dtype == rows.dtype in _BAGGED:
            return _combine(rows, gates, order, inverse)
        else:
            rows = _permute(rows, inverse, order)
        rows = rows.view(*self.shape, *rows.shape[1:])
        return rows if gates is None else gated_sum(rows, gates)

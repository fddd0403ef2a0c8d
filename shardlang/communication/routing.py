"""Runs `sl.route`: sorts the rows by expert, sends them to their experts, and brings the results back.

The host reads counts once, and only if rows travel or are left out. Rows move by gathers in both phases, so a
gradient needs neither zeros nor atomic additions.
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
from shardlang.communication.uneven import all_to_all, attach
from shardlang.errors import ShardTypeError, Source, refuse
from shardlang.graph.eager_ops import Route
from shardlang.graph.per_rank import Held
from shardlang.language.chunks import local_size

_COUNTS, _THERE, _BACK = range(3)
_BAGGED = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def out_of_range(experts: int, source: Source | None = None) -> ShardTypeError:
    what = f"sl.route was given a choice outside 0 to {experts - 1}, which are the experts that its weights have."
    return refuse(what, "To skip a choice, give it any expert and a gate of 0.", source)


class _Permutation:
    """The stable sort of some keys. Row `i` of the sorted rows is row `order[i]`, and `inverse` undoes that."""

    def __init__(self, keys: torch.Tensor, limit: int) -> None:
        # A radix sort takes time in proportion to the keys' width.
        narrow = torch.uint8 if limit < 2**8 else torch.int32
        self.order = keys.to(narrow).argsort(stable=True)
        places = torch.arange(keys.numel(), device=keys.device)
        self.inverse = torch.empty_like(places).scatter_(0, self.order, places)


def _sum_of_rows(rows: torch.Tensor, places: torch.Tensor, gates: torch.Tensor | None = None) -> torch.Tensor:
    """`rows[places].sum(1)`, with each row times its gate, but without the copy that indexing makes."""
    if rows.dtype not in _BAGGED or not rows.numel():
        taken = rows[places]
        return (taken if gates is None else taken * _spread(gates, taken)).sum(1)
    if rows.ndim != 2:
        # A view that is made inside an autograd function could not be written into.
        return _sum_of_rows(rows.reshape(len(rows), -1), places, gates).view(len(places), *rows.shape[1:]).clone()
    starts = torch.arange(0, places.numel(), places.shape[1], device=places.device)
    weights = None if gates is None else gates.detach().reshape(-1)
    return torch.embedding_bag(rows.detach(), places.view(-1), starts, False, 0, False, weights)[0]


def _spread(gates: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return gates.reshape(*gates.shape, *[1] * (like.ndim - gates.ndim))


def gated_sum(results: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """From `[tokens, k, ...]` to `[tokens, ...]`. It is summed in the wider dtype, and has that of `results`."""
    return (results * _spread(gates, results)).sum(1).to(results.dtype)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient.index_select(0, *ctx.saved_tensors), None, None


class _Repeat(torch.autograd.Function):
    """Makes the sorted rows. `places` is `[tokens, k]`, and says where each token's copies lie among them."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, tokens: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        check_first_order()
        return _sum_of_rows(gradient, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    """The gated sum of each token's results, straight from the sorted rows."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, gates: torch.Tensor, order: torch.Tensor, places: torch.Tensor) -> Any:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, gates, order, places)
        return _sum_of_rows(rows, places, gates)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        check_first_order()
        rows, gates, order, places = ctx.saved_tensors
        of_rows, of_gates = gradient.contiguous().index_select(0, order // max(gates.shape[1], 1)), None
        if rows is not None:
            n, width = rows.shape[0], math.prod(rows.shape[1:])
            of_gates = torch.bmm(of_rows.view(n, 1, width), rows.reshape(n, width, 1)).view(n)[places]
        scale = _spread(gates.reshape(-1)[order], of_rows)
        return of_rows.mul_(scale), of_gates, None, None


_permute, _repeat, _combine = map(compat.apply_directly, (_Permute, _Repeat, _Combine))


@attrs.frozen(eq=False, slots=False)
class RouteCall(EagerCall[Route]):
    @functools.cached_property
    def held(self) -> int:
        """How many experts this rank has."""
        return local_size(self.node.experts, self.node.splits, self.coords)

    @functools.cached_property
    def grid(self) -> tuple[int, int]:
        """Rows are sorted into slots. These have a line for each member, and room in it for any member's experts."""
        mesh = self.backend.shape
        return mesh.size(*self.axes), local_size(self.node.experts, self.node.splits, dict.fromkeys(mesh.axes, 0))

    @functools.cached_property
    def leaves_out(self) -> bool:
        """Whether ranks outside the group, which have the same tokens, may hold some experts."""
        return any(split.ways > 1 and split.axis not in self.axes for split in self.node.splits)

    @functools.cached_property
    def slots(self) -> torch.Tensor:
        """Each expert's slot, or the one after the last if no member has it. A last entry is for mistakes."""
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

    def apply(self, streams: Any, rows: torch.Tensor, counts: torch.Tensor, weights: Tensors) -> torch.Tensor:
        """The user's function. Its backward reaches the same inputs on every rank, whichever of them it has read."""
        node = self.node
        shape, dtype = (rows.shape[0], *self.shapes[0][1 if node.gated else 2 :]), node.outputs[0].dtype
        if not shape[0]:
            # A kernel may reject empty operands. The weights' gradients are zeros.
            return attach(rows.new_empty(shape, dtype=dtype), rows, *(attach(weight) for weight in weights))
        with self.as_traced(streams):
            result = node.target(rows, counts, *weights)
        if not isinstance(result, torch.Tensor) or (result.shape, result.dtype) != (shape, dtype):
            got = f"{result.dtype} {list(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
            what = f"The function of sl.route returns {got}, where its trace promised {dtype} {list(shape)}."
            raise refuse(what, "It must return one row for each that it gets, of a fixed shape.", node.source)
        return attach(result, rows, *weights) if torch.is_grad_enabled() else result

    @classmethod
    def run(cls, calls: Sequence[RouteCall], streams: Any, inputs: Sequence[Tensors]) -> Tensors:
        first, node = calls[0], calls[0].node
        members = [_Member(call, own) for call, own in zip(calls, inputs)]
        if not node.axes:
            (member,) = members
            member.sort()
            member.read(member.counts)
            return [member.unsorted(member.results(streams, member.take_rows()))]
        # The sorts run while the counts, and then the rows, are under way.
        wire, counts = first.wire(node.axes), [member.counts for member in members]
        for member, own in zip(members, wire.swap(counts, first.watching(_COUNTS)[0], _each(_Member.sort, members))):
            member.read(own)
        sent, received = [member.sent for member in members], [member.received for member in members]
        there = wire, sent, received, first.watching(_THERE), _each(_Member.regroup, members)
        # Each buffer is freed as soon as the next has been made from it.
        rows = all_to_all(*there, *[member.take_rows() for member in members])
        rows = [member.by_expert(own) for member, own in zip(members, rows)]
        rows = [member.results(streams, own) for member, own in zip(members, rows)]
        rows = [member.by_sender(own) for member, own in zip(members, rows)]
        rows = all_to_all(wire, received, sent, first.watching(_BACK), None, *rows)
        return [member.unsorted(own) for member, own in zip(members, rows)]


def _each(step: Callable[[_Member], object], members: Sequence[_Member]) -> Callable[[], Any]:
    return lambda: [step(member) for member in members]


class _Member:
    """One rank's state during one call."""

    sorting: _Permutation
    regrouping: _Permutation | None = None
    """From the order of the senders to that of the experts, where those differ."""
    rows: torch.Tensor | None = None
    sent: Sequence[int] = ()
    received: Sequence[int] = ()

    def __init__(self, call: RouteCall, inputs: Tensors) -> None:
        node, slots = call.node, math.prod(call.grid)
        self.call, self.x, self.shape = call, inputs[0], inputs[1].shape
        self.gates, self.weights = inputs[2] if node.gated else None, inputs[node.first_weight :]
        keys = inputs[1].reshape(-1)
        # Without a read, only the GPU's own assertion in `scatter_add_` can notice a choice that is out of range.
        self.reads = bool(node.axes) or call.leaves_out or keys.is_cpu
        self.keys = call.slots[keys.clamp(-1, node.experts)] if self.reads else keys.long()
        counts = self.keys.new_zeros(slots + 2 * self.reads).scatter_add_(0, self.keys, torch.ones_like(self.keys))
        if self.reads:
            # Negative counts tell the whole group of a mistake, so that all its ranks raise.
            counts = torch.sub(counts[:slots], counts[-1], alpha=self.keys.numel() + 1)
        self.counts = counts.view(call.grid)
        """For each member and each of its experts: the rows for it, and after `read` those from it."""

    def sort(self) -> None:
        self.sorting = _Permutation(self.keys, math.prod(self.call.grid) + 1)
        if not self.call.leaves_out:
            self.rows = _repeat(self.x, self._tokens(), self.sorting.inverse.view(self.shape))

    def _tokens(self) -> torch.Tensor:
        return self.sorting.order // max(self.shape[1], 1)

    def read(self, received: torch.Tensor) -> None:
        """Takes the counts from each member, and makes the one read by the host."""
        if self.reads:
            self.sent, self.received = torch.stack([self.counts, received]).sum(2).tolist()
            if min(self.received) < 0:
                raise out_of_range(self.call.node.experts, self.call.node.source)
        self.counts = received

    def take_rows(self) -> torch.Tensor:
        rows, self.rows = self.rows, None
        return self.x.index_select(0, self._tokens()[: sum(self.sent)]) if rows is None else rows

    def regroup(self) -> None:
        if self.call.held > 1:
            room = self.call.grid[1]
            keys = torch.repeat_interleave(self.counts.view(-1), output_size=sum(self.received)) % room
            self.regrouping = _Permutation(keys, room)

    def by_expert(self, rows: torch.Tensor) -> torch.Tensor:
        return _permute(rows, self.regrouping.order, self.regrouping.inverse) if self.regrouping else rows

    def results(self, streams: Any, rows: torch.Tensor) -> torch.Tensor:
        return self.call.apply(streams, rows, self.counts.sum(0)[: self.call.held], self.weights)

    def by_sender(self, rows: torch.Tensor) -> torch.Tensor:
        return _permute(rows, self.regrouping.inverse, self.regrouping.order) if self.regrouping else rows

    def unsorted(self, rows: torch.Tensor) -> torch.Tensor:
        order, inverse, gates = self.sorting.order, self.sorting.inverse, self.gates
        if self.call.leaves_out:
            rows = rows.new_zeros(len(order), *rows.shape[1:]).index_copy_(0, order[: len(rows)], rows)
        elif gates is not None and gates.dtype == rows.dtype in _BAGGED:
            return _combine(rows, gates, order, inverse.view(self.shape))
        else:
            rows = _permute(rows, inverse, order)
        rows = rows.view(*self.shape, *rows.shape[1:])
        return rows if gates is None else gated_sum(rows, gates)

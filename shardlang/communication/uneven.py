"""All-to-alls in which ranks send different numbers of rows, with their gradients, on both backends.

Each function takes a list with an entry for each member of a group that lives in this process: one on real ranks, and
all of them in the simulator.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch.profiler import record_function

from shardlang import compat
from shardlang.communication.backend import Backend
from shardlang.communication.bucket_buffer import Tensors
from shardlang.communication.distributed import Distributed
from shardlang.communication.local_transfer import check_first_order

Sizes = Sequence[Sequence[int]]
"""For each local member, a number of rows for each member of the group."""


@attrs.frozen
class Watcher:
    """What happens in front of one collective: `before` gets the bytes that the first local member sends."""

    before: Callable[[int], Any]
    label: str


@attrs.frozen(eq=False)
class Wire:
    """One group. `first` is the position in it of the first member that lives in this process."""

    backend: Backend
    axes: tuple[str, ...]
    first: int

    def swap(self, tables: Tensors, watcher: Watcher | None) -> Tensors:
        """An even all-to-all of tensors that have a row for each member."""
        ones = [[1] * len(table) for table in tables]
        # PyTorch's fake process group writes nothing, and the counts must still make sense.
        return self.send(tables, ones, ones, watcher, lambda table, _: table.clone())

    def send(
        self,
        tensors: Tensors,
        sent: Sizes,
        received: Sizes,
        watcher: Watcher | None,
        allocate: Callable[[torch.Tensor, Any], torch.Tensor] = torch.Tensor.new_empty,
    ) -> Tensors:
        x = tensors[0]
        row_bytes = math.prod(x.shape[1:]) * x.itemsize
        if watcher:
            watcher.before((len(x) - sent[0][self.first]) * row_bytes)
        with record_function(watcher.label) if watcher and compat.is_profiling() else contextlib.nullcontext():
            if not isinstance(self.backend, Distributed):
                parts = [tensor.split(list(sizes)) for tensor, sizes in zip(tensors, sent)]
                return [torch.cat([own[member] for own in parts]) for member in range(len(parts))]
            group, sends, receives = self.backend.groups[self.axes], sent[0], received[0]
            if not group.in_order:
                members = sorted(range(len(sends)), key=group.order.__getitem__)
                x, sends = _reordered(x, sends, members)
                receives = [receives[member] for member in members]
            x = x.resolve_conj().resolve_neg().contiguous()
            out = allocate(x, (sum(receives), *x.shape[1:]))
            splits = ([n * row_bytes for n in sizes] for sizes in (receives, sends))
            dist.all_to_all_single(_as_bytes(out), _as_bytes(x), *splits, group=group.process_group)
            return [out if group.in_order else _reordered(out, receives, group.order)[0]]


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _reordered(x: torch.Tensor, sizes: Sequence[int], order: Sequence[int]) -> tuple[torch.Tensor, list[int]]:
    parts = x.split(list(sizes))
    return torch.cat([parts[index] for index in order]), [sizes[index] for index in order]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wire: Wire, sent: Sizes, received: Sizes, watchers: Any, *tensors: torch.Tensor) -> Any:
        ctx.dual = wire, received, sent, watchers[1]
        return *wire.send(tensors[: len(sent)], sent, received, watchers[0]), *tensors[len(sent) :]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        check_first_order()
        wire, sent, received, watcher = ctx.dual
        moved = wire.send(gradients[: len(sent)], sent, received, watcher)
        return None, None, None, None, *moved, *gradients[len(sent) :]


all_to_all = compat.apply_directly(_AllToAll)
"""Takes a `Wire`, the sizes sent and received, a watcher for each phase, and each local member's rows.

Further tensors pass through, so that whatever reads them makes backward run this collective.
"""


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


attach = compat.apply_directly(_Attach)
"""`attach(x, *others)` is `x`, but its backward visits `others` too, so that the rank joins their collectives.

If it gets no gradient itself, `x` gets zeros.
"""

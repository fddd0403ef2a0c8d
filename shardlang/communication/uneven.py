"""All-to-alls in which ranks send different numbers of rows, with their gradients, on both backends.

Each function takes a list with an entry for each member of a group that lives in this process: one on real ranks, and
all of them in the simulator.
"""

from __future__ import annotations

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
"""For each local rank, the number of rows that it sends to, or receives from, each rank of the group."""
Work = Callable[[], Any] | None
"""A callback to overlap with a collective."""

_MOVABLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}
"""Other dtypes travel as bytes, since Gloo and NCCL do not both take them."""


def _options(is_async: bool) -> Any:
    options: Any = dist.AllToAllOptions()
    options.asyncOp = is_async
    return options


_OPTIONS = _options(False), _options(True)


@attrs.frozen
class Watcher:
    """A hook that runs before one collective, and its profiler label. `before` gets the first local rank's bytes."""

    before: Callable[[int], Any]
    label: str


@attrs.frozen(eq=False)
class Wire:
    """Runs all-to-alls over one group. `first` is the index in that group of this process's first rank."""

    backend: Backend
    axes: tuple[str, ...]
    first: int

    def swap(self, tables: Tensors, watcher: Watcher | None, meanwhile: Work = None) -> Tensors:
        """An even all-to-all of tensors that have a row for each member."""
        ones = [[1] * len(tables[0])] * len(tables)
        # PyTorch's fake process group leaves the output unwritten, so start from a copy, which has valid counts.
        return self.send(tables, ones, ones, watcher, meanwhile, lambda table, _: table.clone())

    def send(
        self,
        tensors: Tensors,
        sent: Sizes,
        received: Sizes,
        watcher: Watcher | None,
        meanwhile: Work = None,
        allocate: Callable[[torch.Tensor, Any], torch.Tensor] = torch.Tensor.new_empty,
    ) -> Tensors:
        if watcher:
            rows, *row = tensors[0].shape
            watcher.before((rows - sent[0][self.first]) * math.prod(row) * tensors[0].itemsize)
            if compat.is_profiling():
                with record_function(watcher.label):
                    return self.send(tensors, sent, received, None, meanwhile, allocate)
        if not isinstance(self.backend, Distributed):
            if meanwhile:
                meanwhile()
            parts = [tensor.split(list(sizes)) for tensor, sizes in zip(tensors, sent)]
            return [torch.cat([own[member] for own in parts]) for member in range(len(parts))]
        group, x, sends, receives = self.backend.groups[self.axes], tensors[0], list(sent[0]), list(received[0])
        if not group.in_order:
            members = sorted(range(len(sends)), key=group.order.__getitem__)
            x, sends = reordered(x, sends, members)
            receives = [receives[member] for member in members]
        x = (x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x).contiguous()
        out = allocate(x, (sum(receives), *x.shape[1:]))
        buffers = (out, x) if x.dtype in _MOVABLE else (_as_bytes(out), _as_bytes(x))
        # The checks of `dist.all_to_all_single` would take a tenth of a small layer's time.
        work = group.process_group.alltoall_base(*buffers, receives, sends, _OPTIONS[meanwhile is not None])
        try:
            if meanwhile:
                meanwhile()
        finally:
            # NCCL gives no work for a call that runs on the current stream.
            if work is not None:
                work.wait()
        return [out if group.in_order else reordered(out, receives, group.order)[0]]


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    width = math.prod(x.shape[1:])
    return x.as_strided((len(x), width), (width, 1)).view(torch.uint8)


def reordered(x: torch.Tensor, sizes: Sequence[int], order: Sequence[int]) -> tuple[torch.Tensor, list[int]]:
    """Puts the parts of `x`, which have `sizes` rows, in another order. Returns their new sizes too."""
    if list(order) == sorted(order):
        return x, list(sizes)
    parts = x.split(list(sizes))
    return torch.cat([parts[index] for index in order]), [sizes[index] for index in order]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wire: Wire, sent: Sizes, received: Sizes, watchers: Any, *tensors: Any) -> Any:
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

Further tensors are returned unchanged, so that anything computed from them makes backward run this collective.
"""


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


attach = compat.apply_directly(_Attach)
"""`attach(x, *others)` returns `x` with autograd edges to `others`, so that backward runs their collectives too.

If backward reaches the result without a gradient, `x` gets zeros.
"""

"""Finds the all-to-alls of an `sl.local`, for a plan, by running its function on example tensors.

Each all-to-all is mocked to return the rank's own rows, which is as many as it would receive at an even load.
"""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import attrs
import torch

from shardlang.errors import Source
from shardlang.graph import probing
from shardlang.graph.eager_ops import LocalCall, autocasting
from shardlang.graph.nodes import Reshard, Value
from shardlang.language.layout import Layout
from shardlang.language.sizes import hinted

_LARGEST_EXAMPLE = 2**28
"""The most bytes of real example inputs to allocate. Larger inputs are tried only as meta tensors."""
_HEADER = 3
"""How many integers are in the header that a rank sends to each other rank before the rows."""


@attrs.frozen
class _Sent:
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    flows: bool
    source: Source


@attrs.frozen
class _Loopback:
    """Stands in for the first rank's `Peers`."""

    coords: dict[str, int]
    axes: tuple[str, ...]
    sent: list[_Sent] = attrs.field(factory=list)

    def all_to_all(self, x: torch.Tensor, axes: tuple[str, ...], counts: list[int] | None) -> Any:
        if counts is None:
            raise ValueError("The counts of an all-to-all do not fit its rows")
        flows = x.requires_grad and torch.is_grad_enabled()
        self.sent.append(_Sent(axes, tuple(x.shape), x.dtype, flows, Source.here()))
        return x.clone(), counts


_found: weakref.WeakKeyDictionary[Any, dict[Any, list[_Sent]]] = weakref.WeakKeyDictionary()


def example_exchanges(op: LocalCall) -> list[tuple[Reshard, bool]]:
    """Each all-to-all in order, and whether it has a backward. At worst, each sends all rows to one rank."""
    if not op.axes:
        return []
    op = hinted(op)
    known, shapes = _found.setdefault(op.target, {}), tuple(value.shape for value in op.inputs)
    if shapes not in known:
        known[shapes] = _run_example(op)
    mesh, parts = op.outputs[0].layout.mesh, list[tuple[Reshard, bool]]()
    for index, sent in enumerate(known[shapes]):
        ways, here = mesh.size(*sent.axes), attrs.evolve(op, source=sent.source)
        gathered = mesh.size(*{axis for earlier in known[shapes][:index] for axis in earlier.axes})
        most = mesh.size(*{axis for earlier in known[shapes][: index + 1] for axis in earlier.axes})
        rows = Value(sent.shape[:1], sent.dtype, op.outputs[0].device, Layout.whole(mesh, 1), False)
        load: dict[str, Any] = {"rows": rows, "even": ((ways - 1, ways),) * 2, "worst": (gathered, most)}
        parts.append((here.counts_exchange(sent.axes, _HEADER), False))
        parts.append((here.exchange(sent.axes, "rows", sent.shape[1:], sent.dtype, **load), sent.flows))
    return parts


def _run_example(op: LocalCall) -> list[_Sent]:
    """Runs the function on meta tensors, or failing that on real example tensors, and returns its all-to-alls."""
    first, generator = dict.fromkeys(op.outputs[0].layout.mesh.axes, 0), torch.Generator().manual_seed(0)

    def real(meta: torch.Tensor, device: torch.device) -> torch.Tensor:
        if not meta.is_floating_point():
            return probing.constant_like(meta, device, 1)
        return torch.randn(meta.shape, generator=generator, device="cpu").to(device, meta.dtype)

    with probing.isolated(value.device for value in op.inputs), torch.set_grad_enabled(op.grad_enabled):
        metas = [probing.meta_tensor(value.layout.largest_shape(value.shape), value.dtype) for value in op.inputs]
        is_small, failure = sum(meta.nbytes for meta in metas) <= _LARGEST_EXAMPLE, None
        # Autocast does not act on meta tensors.
        for on_meta in [True] * (not op.autocast or not is_small) + [False] * is_small:
            inputs = [meta if on_meta else real(meta, value.device) for meta, value in zip(metas, op.inputs)]
            peers = _Loopback(first, op.axes)
            try:
                with autocasting(dict(op.autocast)):
                    op.target(peers, *(x.requires_grad_(v.requires_grad) for x, v in zip(inputs, op.inputs)))
            except Exception as error:
                failure = error
            else:
                return peers.sent
    message = (
        f"This plan may lack all-to-alls of sl.local, whose function does not run on example tensors: {failure}\n"
        "sl.record() lists those that really run."
    )
    warnings.warn_explicit(message, UserWarning, op.source.file, op.source.line)
    return peers.sent

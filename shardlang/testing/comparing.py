"""Compares every rank's shard with the reference, and reports the first difference."""

from __future__ import annotations

import attrs
import torch

from shardlang.language.layout import Layout
from shardlang.testing.pieces import Everywhere, Pieces, chunk, indices, place

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Ranks add in another order than one device, so the last few bits differ."""
_SMALLEST_SCALE = 0.1
"""A lower bound on the scale for `atol`. A result that cancels to zero still has its terms' rounding errors."""


@attrs.frozen
class Comparison:
    """Compares values within tolerances. If `atol` is None, it is `rtol` times the reference's largest element."""

    title: str
    rtol: float
    atol: float | None

    def fail(self, subject: str, layout: Layout, what: str) -> AssertionError:
        return AssertionError(f"{self.title}: {subject}, laid out as {layout}, {what}")

    def hold(self, subject: str, got: Everywhere, expected: Pieces) -> None:
        """Raises `AssertionError` unless the replicas of `got` agree, and its value is `expected`."""
        layout, grid = got.layout, got.layout.mesh
        pieces = {at: piece.detach().cpu() for at, piece in expected.items()}
        everyone = [(rank, grid.coords(rank)) for rank in range(grid.ranks)]
        for rank, coords in everyone:
            whole, shard = pieces[place(layout, coords)], got.shards[rank]
            for what, have, want in (
                ("shape", list(got.shapes[rank]), list(whole.shape)),
                ("local shape", list(shard.shape), list(layout.local_shape(whole.shape, coords))),
                ("dtype", shard.dtype, whole.dtype),
            ):
                if have != want:
                    raise self.fail(subject, layout, f"has {what} {have} on {_name(layout, rank)}, not {want}.")
        atol = {at: self.rtol * _scale(piece) if self.atol is None else self.atol for at, piece in pieces.items()}
        for rank, coords in everyone:
            whole, slack = pieces[place(layout, coords)], atol[place(layout, coords)]
            for axis in layout.axes("IR"):
                first = grid.rank({**coords, axis: 0})
                if first != rank and (found := self._difference(got, rank, got.shards[rank], got.shards[first], slack)):
                    what = f"has replicas that differ along {axis!r}: {_name(layout, rank)} from rank {first}."
                    raise self.fail(subject, layout, f"{what}\n{found}")
            if found := self._difference(got, rank, got.summed(rank), chunk(whole, layout, coords), slack):
                terms = got.terms(rank)
                where = f"on {_name(layout, rank)}" + f", summed over ranks {terms}" * (len(terms) > 1)
                raise self.fail(subject, layout, f"differs from one device's {where}.\n{found}")

    def _difference(self, got: Everywhere, rank: int, have: torch.Tensor, want: torch.Tensor, atol: float) -> str:
        if want.is_floating_point() or want.is_complex():
            have, want = _wide(have), _wide(want)
            wrong = ~torch.isclose(have, want, self.rtol, atol, equal_nan=True)
        else:
            wrong = have != want
        if not wrong.any():
            return ""
        local, coords = tuple(wrong.nonzero()[0].tolist()), got.layout.mesh.coords(rank)
        at = [
            int(indices(n, splits, coords, have.device)[i])
            for n, splits, i in zip(got.shapes[rank], got.layout.splits, local)
        ]
        return (
            f"  {int(wrong.sum())} of its {wrong.numel()} elements differ (rtol={self.rtol:g}, atol={atol:g}).\n"
            f"  The first is at {at} of the whole: {have[local].item()}, not {want[local].item()}."
        )


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _scale(x: torch.Tensor) -> float:
    sizes = _wide(x).abs().nan_to_num(0, 0)
    return max(_SMALLEST_SCALE, sizes.max().item() if sizes.numel() else 0)


def _name(layout: Layout, rank: int) -> str:
    return f"rank {rank} ({', '.join(f'{axis}={at}' for axis, at in layout.mesh.coords(rank).items())})"

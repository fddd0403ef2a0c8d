"""Tells from reference counts whether a tensor's memory has another owner, so that a copy can be saved.

PyTorch promises nothing about those counts. They are therefore tested once in each process, on gradients whose
owners are known. If the test fails, every tensor counts as shared.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardlang import compat

Counts = list[int]


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether anything else may hold this gradient or its storage, apart from a base that only it keeps alive."""
    counts = compat.reference_counts(tensor)
    return (limits := _unshared_counts()) is None or _exceeds(counts, limits)


def _exceeds(counts: Counts, limits: dict[int, Counts]) -> bool:
    return any(count > limit for count, limit in zip(counts, limits[len(counts)]))


@functools.cache
def _unshared_counts() -> dict[int, Counts] | None:
    """The counts of an unshared gradient and of an unshared view, by length; None if sharing does not raise them."""
    kept: list[torch.Tensor] = []

    def new() -> torch.Tensor:
        return torch.ones(2, device="cpu")

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept.append(tensor)
        return tensor

    with compat.plain_eager():
        limits = {len(counts): counts for counts in (_counts_of(new), _counts_of(lambda: new()[:]))}
        shared = [
            _counts_of(lambda: keep(new())),
            _counts_of(lambda: keep(new()).detach()),
            _counts_of(lambda: keep(new())[:]),
            _counts_of(lambda: keep(new()[:])),
            # Autograd hands the gradient of a sum to both of its terms.
            _counts_of(new, added_to=new().requires_grad_().clone()),
        ]
    return limits if all(_exceeds(counts, limits) for counts in shared) else None


def _counts_of(gradient: Callable[[], torch.Tensor], added_to: torch.Tensor | None = None) -> Counts:
    """The counts that `shares_memory` would see in a `backward` that is handed the result of `gradient`."""
    found: Counts = []

    def record(tensor: torch.Tensor) -> None:
        found.extend(compat.reference_counts(tensor))

    x = _OnBackward.apply(torch.ones(2, device="cpu", requires_grad=True), record)
    _OnBackward.apply(x if added_to is None else x + added_to, lambda _: gradient()).sum().backward()
    return found


class _OnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, function: Callable[[torch.Tensor], Any]) -> torch.Tensor:
        ctx.function = function
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.function(gradient), None

"""The op with which `no_sync` takes a weight's gradient out of the graph before it is summed over ranks."""

from __future__ import annotations

from typing import Any

import torch

from shardlang import compat


class _Redirect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, sink: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


_redirect = compat.apply_directly(_Redirect)


def redirect_gradient(x: torch.Tensor, sink: torch.Tensor) -> torch.Tensor:
    """Returns `x`, but its gradient goes to `sink`, which has the same shape and is never read."""
    return _redirect(x.detach(), sink)

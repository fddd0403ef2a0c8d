"""The names that generated programs use.

Ranks round differently from one device, so a program must not let the last bit decide anything. These helpers
keep every jump and tie away from the round numbers that cancellation gives.
"""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.programs.promise import Stored, hold
from tests.reference import randn

__all__ = ["Clipped", "F", "Stored", "checkpoint", "classes", "hold", "randn", "sl", "tied", "torch", "untied"]


def _levels(x):
    return (x.detach() * 1.7183 + 0.3183).floor()


def tied(x):
    """Whole numbers, many of them exactly equal, with the gradient of `x`."""
    return x - x.detach() + _levels(x)


def untied(x):
    """`x`, with no two elements equal."""
    return x + torch.arange(x.numel(), dtype=x.dtype).reshape(x.shape).sqrt() * 0.01371


def classes(x, count):
    """Indices below `count`, laid out as `x` is."""
    return _levels(x).long() % count


class Clipped(torch.autograd.Function):
    """Its backward is not linear, so it must see the whole gradient."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.tanh()

"""Holds a function to the promise: it has one device's values and gradients."""

import attrs
import torch

import shardlang as sl
from shardlang.testing.strategies import random_value

RTOL = 1e-7
"""Programs are float64, and a long one can amplify rounding. A fault changes the leading digits."""
RTOL_WITH_FLOAT32 = 1e-3


@attrs.frozen
class Stored:
    """An argument as the caller holds it."""

    shape: tuple
    type: str
    requires_grad: bool = True


def values(mesh, arguments):
    """Random values for `arguments`, which are the same in every process."""
    return [
        random_value(mesh, stored.shape, torch.float64, stored.requires_grad, sl.Type(stored.type), seed)
        for seed, stored in enumerate(arguments)
    ]


def hold(function, shape, arguments, rtol=RTOL, **options):
    mesh = sl.Mesh.simulated(shape)
    sl.testing.check(sl.shard_fn(function, **options), *values(mesh, arguments), mesh=mesh, rtol=rtol)

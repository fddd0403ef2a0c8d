"""Holds a function to the promise: it has one device's values and gradients, at each size that it is called with."""

import contextlib
import io
import re

import attrs
import torch

import shardlang as sl
from shardlang.testing.checking import check_with_cache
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


def values(mesh, arguments, sizes=None, call=0):
    """Random values for one call, the same in every process. `sizes` maps sizes to those that replace them."""
    shapes = [tuple((sizes or {}).get(n, n) for n in stored.shape) for stored in arguments]
    return [
        random_value(mesh, shape, torch.float64, stored.requires_grad, sl.Type(stored.type), seed)
        for seed, (shape, stored) in enumerate(zip(shapes, arguments), 1000 * call)
    ]


def silently():
    return contextlib.redirect_stdout(io.StringIO())


def hold(function, shape, arguments, rtol=RTOL, later=(), **options):
    """Calls one `shard_fn` with `arguments`, and then with new values at each of the `later` sizes.

    Returns the number and the sizes of each call that it checked. It skips sizes at which the function is illegal.
    """
    mesh, fn = sl.Mesh.simulated(shape), sl.shard_fn(function, **options)

    def check(fn, call, sizes):
        with silently():
            check_with_cache(fn, values(mesh, arguments, sizes, call), {}, mesh, rtol, None, 0)

    check(fn, 0, {})
    checked = [(0, {})]
    for call, sizes in enumerate(later, 1):
        try:
            check(fn, call, sizes)
        except Exception:
            if not _fails_for_a_reason(lambda: check(sl.shard_fn(function, **options), call, sizes)):  # noqa: B023
                raise
        else:
            checked.append((call, sizes))
    return checked


def _fails_for_a_reason(first_call):
    """Whether even a first call at these sizes raises, or meets a NaN, such as the mean of an empty piece."""
    try:
        first_call()
    except AssertionError as error:
        return bool(re.search(r"\b(nan|inf)\b", str(error)))
    except (sl.ShardTypeError, RuntimeError, IndexError, ValueError, ZeroDivisionError):
        return True
    return False

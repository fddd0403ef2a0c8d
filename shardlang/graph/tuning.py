"""The options of `shard_fn` that change how a graph runs, and never what it computes."""

from __future__ import annotations

import math
import numbers
from typing import Any

import attrs

from shardlang.errors import refuse


def _switch(_: Any, field: attrs.Attribute[bool], value: Any) -> None:
    if not isinstance(value, bool):
        raise refuse(f"{field.name} must be True or False, but is {value!r}.")


def _megabytes(_: Any, field: attrs.Attribute[Any], value: Any) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or math.isnan(value) or value < 0:
        raise refuse(f"{field.name} must be a number of MiB, such as 25, or 0 for no buckets, but is {value!r}.")


def _chunks(_: Any, field: attrs.Attribute[int], value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise refuse(f"{field.name} must be a whole number, such as 4, or 1 for no chunks, but is {value!r}.")


@attrs.frozen(kw_only=True)
class Tuning:
    """The tuning options. The outermost call's options also apply to every `shard_fn` that it calls."""

    compile: bool = attrs.field(default=False, validator=_switch)
    """Hands each rank's program to `torch.compile`."""
    bucket_mb: float | None = attrs.field(default=None, validator=_megabytes)
    """The most MiB of weights, or of their gradients, that share one collective. 0 gives each its own.

    By default it is 25, or one layer if that is more.
    """
    overlap: bool = attrs.field(default=True, validator=_switch)
    """Starts collectives early and waits for them late, so that they run beside computation."""
    overlap_chunks: int = attrs.field(default=1, validator=_chunks)
    """With `overlap`, pipelines each tensor-parallel collective with its matmul, in this many parts."""
    regather_weights: bool = attrs.field(default=True, validator=_switch)
    """Frees a fully sharded weight after its use, and gathers it again in backward."""
    regather_activations: bool = attrs.field(default=False, validator=_switch)
    """The same for gathered activations, as under sequence parallelism."""

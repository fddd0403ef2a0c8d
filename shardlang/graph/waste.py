"""The records of what a plan wastes."""

from __future__ import annotations

import attrs

from shardlang.errors import Source
from shardlang.graph.nodes import Value


@attrs.frozen
class RepeatedWork:
    """A line whose products every rank along `axes` computes. `share` is their part of a rank's FLOPs."""

    source: Source
    axes: tuple[str, ...]
    share: float


@attrs.frozen
class WholeTensor:
    """A tensor that is not split along `axes`, and takes `bytes` on each rank."""

    source: Source
    axes: tuple[str, ...]
    value: Value
    bytes: int

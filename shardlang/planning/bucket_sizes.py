"""Decides which weights share a bucket, from their names and sizes alone.

The pass that fills buckets and `parallelize`, which stores each bucket's shards together, both follow these rules.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from shardlang.graph.nodes import Graph, Value
from shardlang.planning.ordering import stored_values

_T = TypeVar("_T")
Place = tuple[int, int]
"""The number of a weight's group in `Graph.weight_groups`, and its position there."""

_SHARED_MB = 25.0
"""By default, several layers share a bucket of up to this many MiB."""
_GATHER_SHARE = 8
_SMALL_GATHER = 2**17
"""A bucket of all-gathers holds at most an eighth of all that is gathered, or this many bytes if that is more.

Without the cap, one bucket could gather most of a fully sharded model at once.
"""
_FIRST_SHARE = 4
"""The first bucket of all-gathers is this many times smaller than those that small layers share."""
_SLACK = 128
"""A full bucket still takes a weight that is this many times smaller, such as the gain of a model's last norm."""
_ALONE = 2**30
"""A weight of this many bytes leaves its layer's bucket. Copying it in and out would cost more than a collective."""

_LIST_INDEX = re.compile(r"(?<=[.\['])\d+(?=[.\]])|^\d+(?=\.)")


def layers_of(name: str) -> list[str]:
    """The elements of lists that hold a weight, outermost first, such as "layers.3" for "layers.3.mlp.weight"."""
    return [name[: index.end()] for index in _LIST_INDEX.finditer(name)]


def weight_places(graph: Graph) -> dict[Value, Place]:
    """The place of each weight, and of its views, casts and reshards."""
    places = {value: (i, j) for i, group in enumerate(graph.weight_groups) for j, value in enumerate(group)}
    stored = stored_values(graph)
    for node in graph.nodes:
        if node.inputs and node.inputs[0] in places and stored.issuperset(node.outputs):
            places.update(dict.fromkeys(node.outputs, places[node.inputs[0]]))
    return places


def gather_limit(gathered: int) -> int:
    """The most bytes in one bucket of a function that all-gathers weights of `gathered` bytes."""
    return max(gathered // _GATHER_SHARE, _SMALL_GATHER)


def into_buckets(
    layers: Iterable[Sequence[_T]], size: Callable[[_T], int], bucket_mb: float | None, gathered: int | None
) -> list[list[_T]]:
    """Gives each layer a bucket, cuts those that are too large, and joins neighbours that are small.

    `gathered` is the size of all the weights that are all-gathered, or None if these are not among them.
    """
    # Floats would pin the symbolic size of an argument that counts as a weight.
    most = sys.maxsize if bucket_mb is None else int(min(bucket_mb * 2**20, sys.maxsize))
    most = most if gathered is None else min(most, gather_limit(gathered))
    shared = min(most, int(_SHARED_MB * 2**20)) if bucket_mb is None else most
    runs = [run for layer in layers for run in _cut(layer, size, most)]
    sizes = [sum(map(size, run)) for run in runs]
    # No computation hides the first all-gather or the last reduce-scatter, so those buckets start small.
    first = shared if gathered is None else min(shared, max(shared // _FIRST_SHARE, _SMALL_GATHER))
    if gathered and 2 * sum(sizes) > gathered and first < sizes[0] <= shared:
        count = len(next(_cut(runs[0], size, first)))
        runs[:1] = filter(None, (runs[0][:count], runs[0][count:]))
    buckets: list[list[_T]] = []
    room, slack, before = -1, 0, 0
    for weights in runs:
        needed = sum(map(size, weights))
        # Layers join only if they are much smaller than a bucket. One layer's work cannot hide the gather of two.
        is_layer = bucket_mb is None and len(weights) > 1
        if needed > room and needed < slack:
            slack -= needed
        elif needed > room or not most or (is_layer and needed > first):
            buckets.append([])
            room = min(shared, max(before, first))
            slack = -(-needed // _SLACK) if is_layer else 0
        buckets[-1] += weights
        room, before = room - needed, before + needed
    return buckets


def _cut(layer: Sequence[_T], size: Callable[[_T], int], most: int) -> Iterator[list[_T]]:
    run: list[_T] = []
    room = most
    for weight in layer:
        if size(weight) >= _ALONE:
            yield [weight]
            continue
        if run and (size(weight) > room or not most):
            yield run
            run, room = [], most
        run.append(weight)
        room -= size(weight)
    if run:
        yield run

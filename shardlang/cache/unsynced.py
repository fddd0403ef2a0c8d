"""The form of a cached call that leaves its weights' gradients pending. It needs no new trace."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from shardlang.cache.trace_call import RankTrace
from shardlang.communication.backend import Backend
from shardlang.graph.nodes import Graph, Node
from shardlang.language.sizes import pinned
from shardlang.passes.pipeline import optimise
from shardlang.passes.weights.redirect_gradients import Redirect, redirect_gradients
from shardlang.passes.weights.reduce_at_weights import reduce_at_weights
from shardlang.planning.weights import derived_from, weight_inputs
from shardlang.runtime.gradient_buckets import GradientBucket, Route
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec


@attrs.frozen(eq=False)
class Unsynced:
    graphs: list[Graph]
    """For each local rank. Their last inputs are the sinks."""
    routes: list[tuple[int, Route]]
    """For each sink, its weight's place among the call's tensors, and how its terms are summed."""


def leaves_among(tensors: Sequence[Any]) -> tuple[int, ...]:
    """The places of the tensors that can have a pending `.grad`."""
    return tuple(
        [
            place
            for place, x in enumerate(tensors)
            if type(x) is Sharded and x.view_of is None and (shard := x.shards[0]).requires_grad and shard.is_leaf
        ]
    )


def unsynced(
    backend: Backend, traces: Sequence[RankTrace], picks: Sequence[Sequence[int]], leaves: Collection[int]
) -> Unsynced | None:
    """None if no gradient can be left pending. `picks` has the place of each of a rank's inputs."""
    done: dict[RankTrace, tuple[Graph, list[tuple[int, Route]]]] = {}
    for traced, places in zip(traces, picks):
        if traced not in done:
            done[traced] = _redirected(backend, traced, places, leaves)
    first, *others = (routes for _, routes in done.values())
    if not first or any(routes != first for routes in others):
        return None
    return Unsynced([done[traced][0] for traced in traces], first)


def _redirected(
    backend: Backend, traced: RankTrace, places: Sequence[int], leaves: Collection[int]
) -> tuple[Graph, list[tuple[int, Route]]]:
    graph = traced.rest
    arguments, place = len(places) - len(traced.closed_over), dict(zip(graph.inputs, places))
    # A frozen weight has no sum, but a trained one may be computed with it.
    found = weight_inputs(graph, arguments).intersection(place)
    weights = {v for v in found if not v.requires_grad or (place[v] in leaves and not v.layout.axes("RPV"))}
    moved = reduce_at_weights(graph, derived_from(graph, weights, arguments))
    graph, redirects = redirect_gradients(traced.graph if moved is graph else optimise(moved), weights)
    by_step: dict[Node, list[Redirect]] = collections.defaultdict(list)
    for redirect in redirects:
        by_step[redirect.step].append(redirect)
    routes = {}
    for members in by_step.values():
        bucket = GradientBucket(len(members))
        for position, each in enumerate(members):
            sink, part = each.sink, each.part
            layout = part.transfer.target.dual
            terms = Spec.of(backend, layout, [pinned(sink.shape)] * len(backend.ranks), sink.dtype, sink.device)
            wire_dtype = part.transfer.dual.wire_dtype
            routes[each] = Route(terms, each.weight.layout, wire_dtype, part.source, part.reason, bucket, position)
    return graph, [(place[each.weight], routes[each]) for each in redirects]

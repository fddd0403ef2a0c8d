"""The passes that every traced graph goes through, each a function from a graph to a graph."""

from __future__ import annotations

from shardlang.graph.nodes import Graph
from shardlang.passes.chunk_rows import chunk_rows
from shardlang.passes.drop_no_ops import drop_no_ops
from shardlang.passes.eliminate_dead_code import eliminate_dead_code as eliminate_dead_code
from shardlang.passes.flatten_batch_dims import flatten_batch_dims
from shardlang.passes.fuse_reshards import fuse_reshards
from shardlang.passes.hoist_constants import hoist_constants
from shardlang.passes.merge_repeated_reshards import merge_repeated_reshards
from shardlang.passes.overlap import overlap
from shardlang.passes.reduce_in_place import reduce_in_place
from shardlang.passes.unalias_gradients import unalias_gradients
from shardlang.passes.unalias_outputs import unalias_outputs
from shardlang.passes.weights.cast_before_gathers import cast_before_gathers
from shardlang.passes.weights.defer_weight_gradients import defer_weight_gradients
from shardlang.passes.weights.fill_buckets import fill_buckets
from shardlang.passes.weights.lift_out_of_checkpoints import lift_out_of_checkpoints
from shardlang.passes.weights.regather import regather
from shardlang.passes.weights.sink_weights import sink_weights

PASSES = (
    drop_no_ops,
    merge_repeated_reshards,
    fuse_reshards,
    cast_before_gathers,
    chunk_rows,
    flatten_batch_dims,
    drop_no_ops,
    hoist_constants,
    lift_out_of_checkpoints,
    merge_repeated_reshards,
    sink_weights,
    reduce_in_place,
    fill_buckets,
    defer_weight_gradients,
    overlap,
    regather,
)
"""The optimisations. A graph is right without any of them."""


def optimise(graph: Graph) -> Graph:
    """`graph` must have no dead nodes."""
    for run in (unalias_outputs, *PASSES, unalias_gradients):
        graph = run(graph)
    return graph

"""The passes that every traced graph goes through, each a function from a graph to a graph."""

from __future__ import annotations

from shardlang.graph.nodes import Graph
from shardlang.planning.buckets import fill_buckets, lift_out_of_checkpoints, sink_weights
from shardlang.planning.copies import keep_copies, own_gradients
from shardlang.planning.folding import fold_rows
from shardlang.planning.fusing import cast_before_gathers, reduce_in_place, shorten_chains
from shardlang.planning.overlap import overlap
from shardlang.planning.regathering import regather
from shardlang.planning.simplifying import drop_dead as drop_dead
from shardlang.planning.simplifying import drop_no_ops, hoist_constants, merge_repeats

PASSES = (
    drop_no_ops,
    merge_repeats,
    shorten_chains,
    cast_before_gathers,
    fold_rows,
    drop_no_ops,
    hoist_constants,
    lift_out_of_checkpoints,
    sink_weights,
    reduce_in_place,
    fill_buckets,
    overlap,
    regather,
)
"""The optimisations. A graph is right without any of them."""


def optimise(graph: Graph) -> Graph:
    """`graph` must have no dead nodes."""
    for run in (keep_copies, *PASSES, own_gradients):
        graph = run(graph)
    return graph

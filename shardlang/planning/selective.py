"""What a selective checkpoint has to keep of the nodes that it does not recompute."""

from __future__ import annotations

from shardlang.graph.nodes import Finish, Node, Op, Reshard, ReshardGroup, Value
from shardlang.graph.regions import Region, is_kept
from shardlang.graph.row_chunks import cut_rows, join_rows
from shardlang.planning.alias_analysis import CASTS, aten

_SAVE_NOTHING = {
    *CASTS,
    *(aten.add.Tensor, aten.sub.Tensor, aten.clone.default, aten.alias.default, aten.contiguous.default),
    *(aten.reshape.default, aten.view.default, aten.transpose.int, aten.permute.default, aten.cat.default),
    *(cut_rows, join_rows),
}


def needed_again(region: Region) -> set[Value]:
    """The values whose numbers the region's backward depends on.

    A product that only feeds a kept all-reduce is not among them, nor a sum that is only added to the region's result.
    """
    needed: set[Value] = set()
    for node in reversed(region.nodes):
        if _reads_inputs(node, not needed.isdisjoint(node.outputs)):
            needed.update(node.inputs)
    return needed


def _reads_inputs(node: Node, results_are_needed: bool) -> bool:
    if isinstance(node, Op):
        return results_are_needed or node.target not in _SAVE_NOTHING
    assert isinstance(node, Reshard | ReshardGroup)
    if is_kept(node):
        return False
    return results_are_needed or isinstance(node, Finish) or node.parts[0].transfer.communicates

"""Finds the lines at which ranks repeat each other's work, or each hold all of a large tensor."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from shardlang.errors import Source
from shardlang.graph.nodes import Graph, Op, Reshard, Value
from shardlang.graph.waste import RepeatedWork, WholeTensor
from shardlang.planning.alias_analysis import CASTS, is_view, local_bytes
from shardlang.planning.work import Work

_NOTABLE = 0.05
"""The share of a rank's work, or of its peak memory, from which a line is reported."""
_SMALL = 2**20
"""A tensor of fewer bytes is never reported."""


def repeated_work(work: Work) -> list[RepeatedWork]:
    by_line: collections.Counter[tuple[Source, tuple[str, ...]]] = collections.Counter()
    for found in work.ops:
        if found.repeated_along:
            by_line[found.op.source, found.repeated_along] += max(found.flops)
    flops = work.flops
    return [RepeatedWork(*key, n / flops) for key, n in by_line.most_common() if n and n >= _NOTABLE * flops]


def whole_tensors(graph: Graph, peak_bytes: int) -> list[WholeTensor]:
    """The largest such tensor of each line. Arguments, and the reshards that their types ask for, do not count."""
    found: dict[Source, WholeTensor] = {}
    for tensor in sorted(_whole_tensors(graph), key=lambda tensor: -tensor.bytes):
        if tensor.bytes >= max(_SMALL, _NOTABLE * peak_bytes):
            found.setdefault(tensor.source, tensor)
    return list(found.values())


def _whole_tensors(graph: Graph) -> Iterator[WholeTensor]:
    arguments: set[Value] = set(graph.inputs)
    for node in graph.nodes:
        gathered = node.gathered if isinstance(node, Op) else ()
        rearranges = not isinstance(node, Op) or is_view(node) or node.target in CASTS
        if rearranges and not gathered and arguments.issuperset(node.inputs):
            arguments.update(node.outputs)
            continue
        if gathered and rearranges:
            made = node.inputs
        elif isinstance(node, Op):
            made = () if is_view(node) and node.target not in CASTS else node.outputs
        else:
            made = node.outputs if isinstance(node, Reshard) and node.transfer.action == "all_gather" else ()
        for value in made:
            if axes := graph.mesh.real(value.layout.axes("IR")):
                yield WholeTensor(node.source, axes, value, local_bytes(value))

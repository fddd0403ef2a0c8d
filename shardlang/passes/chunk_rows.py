"""The pass that runs tensor-parallel collectives and their matmuls in chunks of rows, so that each hides the other.

The chunks stay apart through everything else that works row by row, such as residual sums and norms. So in a
transformer one pipeline runs from an attention to the next, and only the attention's operands are cut and joined.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from shardlang.graph.nodes import Graph, Node, Op, Ref, Reshard, Value
from shardlang.graph.row_chunks import chunk_sizes, cut_rows, join_rows
from shardlang.language.chunks import Split
from shardlang.language.layout import Layout
from shardlang.planning.ordering import communicates, relabels
from shardlang.planning.row_wise import REDUCTIONS, RESHAPES, SLICES, Span, find_spans, row_inputs


def chunk_rows(graph: Graph) -> Graph:
    """Repeats each node of a span for `overlap_chunks` chunks of its rows. `overlap` then makes the steps async."""
    if graph.tuning.overlap_chunks == 1 or not graph.tuning.overlap or not (spans := find_spans(graph)):
        return graph
    chunker = _Chunker(graph.tuning.overlap_chunks)
    for node in graph.nodes:
        chunker.add(node, spans.get(node))
    chunker.enter(0)
    outputs = tuple(chunker.whole(value) for value in graph.outputs)
    return attrs.evolve(graph, nodes=tuple(chunker.nodes), outputs=outputs)


def _chunk_of(value: Value, span: Span, part: int) -> Value:
    """One chunk as a matrix. Its layout gives each rank the right number of rows, but not their indices."""
    *leading, last = value.layout.splits
    splits = [Split(split.axis, split.ways) for splits in leading for split in splits]
    # A collective joins or cuts the innermost split.
    splits.sort(key=lambda split: split.axis in span.group)
    rows = span.outer * part * (span.ways_of(value) or 1) * math.prod(split.ways for split in splits)
    layout = Layout(value.layout.mesh, value.layout.kinds, (tuple(splits), last))
    return attrs.evolve(value, shape=(rows, value.shape[-1]), layout=layout)


def _on_chunk(node: Node, inputs: Sequence[Value], outputs: Sequence[Value]) -> Node:
    """The node for one chunk, whose last dimension has another number."""
    node = attrs.evolve(node, inputs=tuple(inputs), outputs=tuple(outputs))
    if isinstance(node, Reshard):
        ends: dict[str, Any] = {"source": inputs[0].layout, "target": outputs[0].layout, "shape": inputs[0].shape}
        return attrs.evolve(node, transfer=attrs.evolve(node.transfer, **ends))
    assert isinstance(node, Op)
    if node.target in REDUCTIONS or node.target in SLICES:
        position, last = (1, [-1]) if node.target in REDUCTIONS else (SLICES[node.target], -1)
        return attrs.evolve(node, args=(*node.args[:position], last, *node.args[position + 1 :]))
    return node


def _delay(node: Node) -> int:
    """How many turns a chunk waits after the node, while the other chunks compute.

    One is enough for a collective that runs only in backward, where weights' gradients help to hide it.
    """
    if not isinstance(node, Reshard) or not communicates(node):
        return 0
    return 2 if node.transfer.communicates else 1


class _Chunker:
    """Rebuilds a graph node by node, and cuts or joins a value wherever it is needed in its other form."""

    def __init__(self, count: int) -> None:
        self.count, self.region = count, 0
        self.nodes: list[Node] = []
        self.chunks: dict[Value, tuple[Node, Span, list[Value]]] = {}
        """For each value that is now computed in chunks: the node that made it, its span, and the chunks."""
        # These are keyed by checkpoint too, because each checkpoint makes its own copies.
        self.cut: dict[tuple[Value, Span, int], list[Value]] = {}
        self.joined: dict[tuple[Value, int], Value] = {}
        self.waiting: list[tuple[int, int, Node]] = []
        """The nodes on chunks that are not placed yet, each after its turn and its stage."""
        self.stages: dict[Value, int] = {}
        """For each result of those, the stage at which it can be read."""

    def enter(self, region: int) -> None:
        if region != self.region:
            self.flush()
            self.region = region

    def add(self, node: Node, span: Span | None) -> None:
        self.enter(node.region)
        only_renames = relabels(node) or (isinstance(node, Op) and node.target in RESHAPES)
        if span is None or (only_renames and not self.is_chunked(node.inputs[0], span)):
            inputs = tuple(self.whole(value) for value in node.inputs)
            self.nodes.append(node if inputs == node.inputs else attrs.evolve(node, inputs=inputs))
            return
        rows, parts = row_inputs(node), self.parts(span)
        operands = [
            self.in_chunks(value, span, node) if index in rows else [self.whole(value)] * len(parts)
            for index, value in enumerate(node.inputs)
        ]
        stage = max(self.stages.get(value, 0) for value in node.inputs)
        if only_renames and isinstance(node, Op):
            results = operands
        else:
            results = [[_chunk_of(value, span, part) for part in parts] for value in node.outputs]
            for index, (inputs, outputs) in enumerate(zip(zip(*operands), zip(*results))):
                self.waiting.append((stage + index, stage, _on_chunk(node, inputs, outputs)))
        for value, chunks in zip(node.outputs, results):
            self.chunks[value] = node, span, chunks
            self.stages[value] = stage + _delay(node)

    def flush(self) -> None:
        """Places the waiting nodes as a pipeline, in which each chunk follows one turn behind the one before it."""
        self.nodes += [node for *_, node in sorted(self.waiting, key=lambda entry: entry[:2])]
        self.waiting, self.stages = [], {}

    def parts(self, span: Span) -> list[int]:
        return chunk_sizes(span.inner, self.count if span.inner >= self.count else int(span.inner))

    def is_chunked(self, value: Value, span: Span) -> bool:
        return value in self.chunks and self.chunks[value][1] is span

    def in_chunks(self, value: Value, span: Span, reader: Node) -> list[Value]:
        if self.is_chunked(value, span):
            return self.chunks[value][2]
        if (value, span, self.region) not in self.cut:
            parts = self.parts(span)
            chunks = self.cut[value, span, self.region] = [_chunk_of(value, span, part) for part in parts]
            args = Ref(0), span.outer, span.ways_of(value), parts
            self.call(cut_rows, [self.whole(value)], chunks, args, reader, picks=tuple(range(len(parts))))
        return self.cut[value, span, self.region]

    def whole(self, value: Value) -> Value:
        if value not in self.chunks:
            return value
        if (value, self.region) not in self.joined:
            if value in self.stages:
                self.flush()
            producer, span, chunks = self.chunks[value]
            result = self.joined[value, self.region] = attrs.evolve(value)
            leading = list(value.layout.largest_shape(value.shape)[:-1])
            args = [Ref(i) for i in range(len(chunks))], span.outer, span.ways_of(value), self.parts(span), leading
            self.call(join_rows, chunks, [result], args, producer)
        return self.joined[value, self.region]

    def call(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        args: tuple[Any, ...],
        neighbour: Node,
        picks: tuple[int, ...] | None = None,
    ) -> None:
        reached = tuple(index for index, value in enumerate(inputs) if value.requires_grad)
        op = Op(
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            source=neighbour.source,
            region=self.region,
            name=function.__name__,
            target=function,
            args=args,
            picks=picks,
            reaches=(reached,) * len(outputs),
        )
        self.nodes.append(op)

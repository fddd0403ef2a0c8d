"""Traces the function of `sl.route` on example rows, to learn what it returns, reads and costs.

The nodes are then thrown away, because at run time the function runs as it is, on however many rows arrive.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph.eager_ops import RowCost
from shardlang.graph.flops import op_flops
from shardlang.graph.flow import gradient_sources
from shardlang.graph.nodes import Graph, Node, Op, Value, map_args
from shardlang.graph.per_rank import PerRank
from shardlang.language.sizes import hinted
from shardlang.planning.alias_analysis import CASTS, alias_info, is_view, local_bytes, shard_sizes
from shardlang.planning.ordering import relabels
from shardlang.rules.factoring import dims_of, named
from shardlang.tracing.builder import Trace
from shardlang.tracing.call_hook import observed
from shardlang.tracing.data_dependent.reads import Read, Reads
from shardlang.tracing.tracer import Tracer, needs_data

_PRIMES = (101, 103, 107, 109, 113)
"""Each expert gets one of these numbers of example rows, so that a dimension of rows can be told from the others."""
_ALONG_A_DIMENSION = ("softmax", "cum", "sort", "topk", "flip", "roll", "fft")
_OWNER = "a weight of sl.route, or a tensor that its function closes over"


@attrs.frozen(eq=False)
class ExpertTrace:
    """The inputs of `graph` are the rows, the weights, and a stand-in for each tensor that the function can reach."""

    graph: Graph
    per_expert: int
    draws: bool

    @property
    def result(self) -> Value:
        return self.graph.outputs[0]

    @property
    def ops(self) -> list[Op]:
        return [node for node in self.graph.nodes if isinstance(node, Op)]

    def read(self) -> set[Value]:
        return {self.result, *(value for node in self.graph.nodes for value in node.inputs)}

    def outside(self) -> set[Value]:
        """The values that it reads and was not given."""
        made = {value for node in self.graph.nodes for value in node.outputs}
        return self.read() - made - set(self.graph.inputs)

    def reached(self) -> list[bool]:
        """For each input, whether the result's gradient flows to it."""
        sources = gradient_sources(self.graph)
        return [bool(sources[value]) for value in self.graph.inputs]

    def _row_dims(self, value: Value) -> list[int]:
        return [dim for dim, n in enumerate(hinted(value.shape)) if n and n % self.per_expert == 0]

    def mixing_op(self) -> Op | None:
        """An op that makes one row's result depend on other rows, such as a mean over them."""
        from_rows = {self.graph.inputs[0]}
        for node in self.graph.nodes:
            if from_rows.isdisjoint(node.inputs) or _reads_no_values(node):
                continue
            from_rows.update(node.outputs)
            dims = next(filter(None, (self._row_dims(v) for v in node.inputs if v in from_rows)), None)
            if not isinstance(node, Op) or not dims or is_view(node):
                continue
            if len(self._row_dims(node.outputs[0])) != 1 or _works_along(node, dims[0]):
                return node
        return None

    def per_row(self) -> tuple[Any, ...]:
        """A row's shape, and the tensors and numbers used. None may depend on how many experts or rows there are."""
        read, numbers = self.read(), set[Any]()
        for op in self.ops:
            if torch.Tag.pointwise in getattr(op.target, "tags", ()) and op.outputs[0].dtype.is_floating_point:
                numbers.update((op.name, arg) for arg in op.args if type(arg) in (int, float) and arg == arg)
        return hinted(self.result.shape[1:]), [value in read for value in self.graph.inputs], numbers, self.outside()

    def is_local_form_of(self, whole: ExpertTrace) -> bool:
        """Whether every rank would run the ops of `whole`, which is a trace on whole tensors of the local shapes."""
        values = [*self.graph.inputs, *(value for node in self.graph.nodes for value in node.outputs)]
        even = all(len(sizes) == 1 for value in values for sizes in shard_sizes(value))
        moves = any(not isinstance(node, Op) and not relabels(node) for node in self.graph.nodes)
        return even and not moves and not self.draws and self._kernels() == whole._kernels()

    def _kernels(self) -> list[Any]:
        first = dict.fromkeys(self.graph.mesh.axes, 0)

        def local(arg: Any) -> Any:
            return repr(arg.at(first) if isinstance(arg, PerRank) else arg)

        def shapes(values: Sequence[Value]) -> list[Any]:
            return [value.layout.largest_shape(value.shape) for value in values]

        calls = [op for op in hinted(self.ops) if not is_view(op) or op.target in CASTS]
        listed = [(op.name, map_args(local, (op.args, op.kwargs)), shapes(op.inputs + op.outputs)) for op in calls]
        return [*listed, shapes(hinted(self.graph.outputs))]

    def cost(self) -> RowCost:
        graph, first = hinted(self.graph), dict.fromkeys(self.graph.mesh.axes, 0)
        rows, sources = graph.inputs[0], gradient_sources(graph)
        forward = backward = scratch = 0
        bases, saved = dict[Value, Value](), set[Value]()
        for node in graph.nodes:
            if not isinstance(node, Op):
                bases[node.outputs[0]] = bases.get(node.inputs[0], node.inputs[0])
                continue
            flops, info, flows = op_flops(node, first), alias_info(node), any(sources[v] for v in node.outputs)
            forward, backward = forward + flops[0], backward + flops[1] * flows
            for value, of in zip(node.outputs, info.views):
                bases[value] = value if of is None else bases.get(node.inputs[of], node.inputs[of])
            if flows:
                kept = [*(node.inputs[i] for i in info.saved_inputs), *(node.outputs[i] for i in info.saved_outputs)]
                saved.update(bases.get(value, value) for value in kept)
                scratch += info.saved_bytes
        saved.difference_update(graph.inputs[1:])
        growing = sum(local_bytes(value) for value in saved if self._row_dims(value))
        return RowCost(rows.shape[0], (forward, backward), growing + scratch, sum(map(local_bytes, saved)) - growing)


def _reads_no_values(node: Node) -> bool:
    """Whether the op takes only a shape, a dtype or a device from the rows."""
    return isinstance(node, Op) and (node.name.startswith("new_") or node.name.endswith("_like"))


def _works_along(op: Op, dim: int) -> bool:
    if not isinstance(op.target, compat.OpOverload):
        return False
    args = vars(named(op.target, op.args, dict(op.kwargs)))
    if "batch_norm" in op.name:
        return bool(args.get("training"))
    along = any(word in op.name for word in _ALONG_A_DIMENSION)
    return along and dim in dims_of(args.get("dim", args.get("dims")), len(op.inputs[0].shape))


def _reads_of_constants(trace: Trace) -> Reads:
    """Lets an op read the sizes of its results, if they follow from the example counts."""
    latest: list[torch.Tensor] = []

    def answer(read: Read) -> torch.Tensor:
        if Tracer.of(trace, read.value) not in trace.constants:
            raise needs_data(read.what)
        with compat.plain_eager():
            latest[:] = [trace.constants.compute(read.value).cpu()]
        return latest[0]

    def integers(_: int | None) -> list[Any]:
        with compat.plain_eager():
            return latest[0].flatten().tolist()

    return Reads(answer, integers, trace.depth)


def trace_experts(
    trace: Trace,
    function: Callable[..., Any],
    row: Value,
    weights: Sequence[Value],
    others: Sequence[Value],
    again: bool,
) -> ExpertTrace:
    """Traces `function(rows, counts, *weights, *others)` on new values like these.

    `row` may have any length. If it is traced `again`, each expert gets another number of rows.
    """
    sizes = hinted([n for value in (*weights, *others) for n in value.shape] + list(row.shape[1:]))
    per_expert = [*(prime for prime in _PRIMES if all(n % prime for n in sizes if n)), *_PRIMES][again]
    experts, start = weights[0].shape[0], len(trace.nodes)
    inputs = [attrs.evolve(row, shape=(experts * per_expert, *row.shape[1:])), *map(attrs.evolve, (*weights, *others))]
    before = trace.reads, trace.keeps, trace.selections
    trace.reads, trace.keeps, trace.selections = _reads_of_constants(trace), None, None
    try:
        counts: Any = torch.full((experts,), per_expert, device=row.device)
        tracers = [Tracer.of(trace, value, owner=_OWNER * bool(index)) for index, value in enumerate(inputs)]
        result = observed(function, tracers[0], counts, *tracers[1:])
        if not isinstance(result, Tracer) or not result.ndim or len(result) != experts * per_expert:
            got = f"shape {list(result.shape)}" if isinstance(result, torch.Tensor) else f"a {type(result).__name__}"
            what = f"The function of sl.route returns {got} for {experts * per_expert} example rows."
            raise refuse(what, "It must return one tensor, with a row for each row that it gets.")
        output, nodes = result.value, trace.nodes[start:]
    except ShardTypeError as error:
        if error.needs_data:
            what = "The function of sl.route may read its counts, but it reads the values of rows or weights."
            raise refuse(
                f"{what}\n{error}", "Use torch.where for a branch, or write the layer with sl.local."
            ) from None
        raise
    finally:
        del trace.nodes[start:]
        trace.reads, trace.keeps, trace.selections = before
    needed, live = {output}, list[Node]()
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    graph = Graph(trace.mesh, tuple(inputs), tuple(reversed(live)), (output,))
    return ExpertTrace(graph, per_expert, any(isinstance(node, Op) and node.random for node in nodes))

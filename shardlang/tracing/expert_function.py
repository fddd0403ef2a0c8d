"""Traces the function of `sl.route` on example rows, to learn what it returns, reads and costs.

The nodes are then thrown away, because at run time the function runs as it is, on however many rows arrive.
"""

from __future__ import annotations

import itertools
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
from shardlang.tracing.builder import Trace
from shardlang.tracing.call_hook import observed
from shardlang.tracing.data_dependent.reads import Read, Reads
from shardlang.tracing.tracer import Tracer, needs_data

_PRIMES = (101, 103, 107, 109, 113)
"""Example counts are multiples of one of these, so that a dimension of rows can be told from the others."""
_OWNER = "a weight of sl.route, or a tensor that its function closes over"


@attrs.frozen(eq=False)
class ExpertTrace:
    """A trace of the function. Its inputs are the rows, the weights, and each tensor that the function can reach."""

    graph: Graph
    weights: int
    """How many of the inputs are weights."""
    counts: Sequence[int]
    counts_value: Value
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

    def row_dims(self, value: Value) -> list[int]:
        return [dim for dim, n in enumerate(hinted(value.shape)) if n and n % self.counts[0] == 0]

    def interface(self) -> tuple[Any, ...]:
        """The shape of a result row, and the tensors read. Neither may depend on the number of experts or rows."""
        read = self.read()
        return hinted(self.result.shape[1:]), [value in read for value in self.graph.inputs], self.outside()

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
        growing = sum(local_bytes(value) for value in saved if self.row_dims(value))
        return RowCost(rows.shape[0], (forward, backward), growing + scratch, sum(map(local_bytes, saved)) - growing)


def other_numbers_of_experts(experts: int, values: Sequence[Any]) -> tuple[int, int]:
    """Two numbers of experts to trace with: a small one, and one of at least `experts`.

    Both are primes that divide no size in `values`, so that a dimension of experts can be told from the others.
    """
    sizes = [n for value in values for n in hinted(tuple(value.shape)) if n]
    primes = (n for n in itertools.count(3) if all(n % d for d in range(2, n)) and n not in _PRIMES)
    usable = (prime for prime in primes if all(n % prime for n in sizes))
    return next(usable), next(prime for prime in usable if prime >= experts)


def _reads_of_constants(trace: Trace) -> Reads:
    """Answers reads of values that depend only on constants, such as the example counts, and refuses all others."""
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

    `row` may have any length. If it is traced `again`, the experts get other numbers of rows, and not all the same.
    """
    sizes = hinted([n for value in (*weights, *others) for n in value.shape] + list(row.shape[1:]))
    per_expert = [*(prime for prime in _PRIMES if all(n % prime for n in sizes if n)), *_PRIMES][again]
    experts, start = weights[0].shape[0], len(trace.nodes)
    numbers = [per_expert * (1 + again * (expert % 2)) for expert in range(experts)]
    inputs = [attrs.evolve(row, shape=(sum(numbers), *row.shape[1:])), *map(attrs.evolve, (*weights, *others))]
    before = trace.reads, trace.keeps, trace.selections
    trace.reads, trace.keeps, trace.selections = _reads_of_constants(trace), None, None
    try:
        counts: Any = torch.tensor(numbers, device="cpu").to(row.device)
        counts_value = counts.value
        tracers = [Tracer.of(trace, value, owner=_OWNER * bool(index)) for index, value in enumerate(inputs)]
        result = observed(function, tracers[0], counts, *tracers[1:])
        if not isinstance(result, Tracer) or not result.ndim or len(result) != sum(numbers):
            got = f"shape {list(result.shape)}" if isinstance(result, torch.Tensor) else f"a {type(result).__name__}"
            what = f"The function of sl.route returns {got} for {sum(numbers)} example rows."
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
    draws = any(isinstance(node, Op) and node.random for node in nodes)
    return ExpertTrace(graph, len(weights), numbers, counts_value, draws)

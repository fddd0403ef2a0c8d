"""Walks a call's graph in the order in which it runs, forward and backward, and puts each node on its stream."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from shardlang.graph.eager_ops import EagerOp
from shardlang.graph.flow import reached_by
from shardlang.graph.linears import DeferredLinear, WeightGradient, linear_operands
from shardlang.graph.nodes import Finish, Node, Op, Regather, Release, Reshard, ReshardGroup, Start, Value
from shardlang.graph.redirect import redirect_gradient
from shardlang.graph.regions import Entry, Region, is_kept, with_regions
from shardlang.graph.transfers import Transfer
from shardlang.planning.alias_analysis import local_bytes
from shardlang.planning.schedule import exchanges_of, starts_regathers
from shardlang.planning.selective import needed_again
from shardlang.simulation.calls import Call, Microbatch
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.op_costs import Kernels, OpCost, is_users, op_cost
from shardlang.simulation.streams import Phase, Streams

Ends = dict[tuple[Reshard, ...], float]
"""When each collective that has started will end."""


def microbatch_time(microbatch: Microbatch, cluster: Cluster, accumulates: bool) -> Phase:
    streams, ends = Streams(cluster), Ends()
    walks = [Walk(call, ends) for call in microbatch.calls]
    for walk in walks:
        walk.forward(streams)
    for walk in reversed(walks):
        walk.backward(streams, accumulates)
    for each in microbatch.sums:
        _step(streams, ends, each.node)
    return streams.phase()


def _step(streams: Streams, ends: Ends, node: Reshard | ReshardGroup, backward: bool = False) -> None:
    parts = node.parts
    transfers = [part.transfer.dual if backward else part.transfer for part in parts]
    if not isinstance(node, Start if backward else Finish):
        ends[parts] = streams.start(transfers, parts[0].spare[backward])
    if not isinstance(node, Finish if backward else Start):
        streams.finish(transfers, ends.pop(parts))


def _run_op(streams: Streams, op: Op, phase: str) -> None:
    """`sl.route` and `sl.local` compute before their last all-to-all, and wait for each."""
    cost = op_cost(op)
    exchanges = [call.transfer for call in exchanges_of(op, phase)] if isinstance(op, EagerOp) else []
    before = len(exchanges) - 1 if phase == "forward" else 1
    for transfer in exchanges[:before]:
        streams.exchange(transfer)
    streams.run(cost.forward if phase == "forward" else cost.backward, cost)
    for transfer in exchanges[before:]:
        streams.exchange(transfer)


class Walk:
    def __init__(self, call: Call, ends: Ends) -> None:
        self.call, self.entries, self.ends = call, with_regions(call.kernels), ends
        self.compiled = call.graph.tuning.compile
        self.bases: dict[Value, Value] = {}
        """For each view, the value whose memory it shares."""
        self.reached: set[Value] = set()
        self.summed: set[Value] = set()
        """The values that have a gradient, to which a further one must be added."""
        self.due: list[Regather] = []
        self.regathering: dict[Value, tuple[list[Transfer], float]] = {}
        """By the handle of its `Release`, each all-gather that backward has started and not waited for."""
        self.released: dict[Value, Value] = {}
        """For each value that is gathered again, that handle."""
        self.deferred: dict[Value, tuple[Kernels, OpCost]] = {}

    def forward(self, streams: Streams) -> None:
        streams.begin("forward")
        for node in self.call.kernels.nodes:
            self._mark(streams, node)
            self._run(streams, [node])

    def backward(self, streams: Streams, accumulates: bool) -> None:
        """If it `accumulates`, the weights have gradients already."""
        streams.begin("backward")
        self.reached = {value for value in self.call.graph.outputs if value.requires_grad}
        self.summed = {value for value, _ in self.call.weights} if accumulates else set()
        self._differentiate(streams, self.entries)

    def _mark(self, streams: Streams, node: Node) -> None:
        if repeat := self.call.marks.get(node):
            streams.mark(repeat, repeat.times)

    def _run(self, streams: Streams, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node, Op):
                _run_op(streams, node, "forward")
                for value, of in zip(node.outputs, op_cost(node).footprint.aliases.views):
                    if of is not None:
                        self._alias(value, node.inputs[of])
            elif isinstance(node, Release):
                self.released |= dict.fromkeys(node.inputs[1::2], node.outputs[0])
            elif not isinstance(node, Regather):
                assert isinstance(node, Reshard | ReshardGroup)
                _step(streams, self.ends, node)
                for part, value in zip(node.parts, () if isinstance(node, Start) else node.outputs):
                    if part.transfer.action == "none":
                        self._alias(value, part.inputs[0])

    def _alias(self, view: Value, of: Value) -> None:
        self.bases[view] = self.bases.get(of, of)

    def _differentiate(self, streams: Streams, entries: Sequence[Entry]) -> None:
        for entry in reversed(entries):
            if isinstance(entry, Regather):
                self.due.append(entry)
            elif isinstance(entry, Release):
                self._await_regather(streams, entry.outputs[0])
            if self.reached.isdisjoint(entry.outputs):
                continue
            while self.due and starts_regathers(entry):
                node = self.due.pop(0)
                transfers = [part.transfer for part in node.parts]
                self.regathering[node.inputs[0]] = transfers, streams.start(transfers)
            for value in entry.inputs if entry.rereads else ():
                self._await_regather(streams, self.released.get(self.bases.get(value, value)))
            if isinstance(entry, Region):
                streams.begin("recompute")
                self._run(streams, self._recomputed(entry))
                streams.begin("backward")
                self._differentiate(streams, entry.nodes)
            elif isinstance(entry, Op):
                self._mark(streams, entry)
                self._differentiate_op(streams, entry)
            else:
                assert isinstance(entry, Reshard | ReshardGroup)
                _step(streams, self.ends, entry, backward=True)
                self._receive(streams, [value for value in entry.inputs if value.requires_grad])
                for each in self.call.sums:
                    if each.after is entry.inputs[0]:
                        _step(streams, self.ends, each.node)

    def _await_regather(self, streams: Streams, handle: Value | None) -> None:
        if handle in self.regathering:
            streams.finish(*self.regathering.pop(handle))

    def _recomputed(self, region: Region) -> list[Node]:
        nodes = [node for node in region.nodes if not is_kept(node)]
        if not self.compiled:
            return nodes
        # The compiler drops what backward does not read, such as a layer's last product.
        needed = needed_again(region)
        plain = {node for node in nodes if isinstance(node, Op) and not is_users(node)}
        return [node for node in nodes if node not in plain or not needed.isdisjoint(node.outputs)]

    def _differentiate_op(self, streams: Streams, op: Op) -> None:
        cost = op_cost(op)
        flowing = [index for index, value in enumerate(op.outputs) if value in self.reached]
        reached = list(dict.fromkeys(value for index in flowing for value in reached_by(op, index)))
        if isinstance(op, DeferredLinear) and (operands := linear_operands(op)):
            weight, product = op.inputs[operands[1]], cost.forward
            self.deferred[weight] = attrs.evolve(product, launches=cost.backward.launches), cost
            streams.run(Kernels(cost.backward.flops - product.flops, product.bytes, cost.backward.launches), cost)
            self.reached.add(weight)
            reached.remove(weight)
        elif isinstance(op, WeightGradient) and op.outputs[0] in self.deferred:
            streams.run(*self.deferred.pop(op.outputs[0]))
        elif op.target is redirect_gradient:
            sink = op.inputs[1]
            streams.move(local_bytes(op.inputs[0]) + 2 * local_bytes(sink), cost.backward.launches + 1)
        else:
            _run_op(streams, op, "backward")
        self._receive(streams, reached)

    def _receive(self, streams: Streams, values: Sequence[Value]) -> None:
        """Autograd adds a value's second gradient to its first. A compiler only reads it, in the next kernel."""
        for value in self.summed.intersection(values):
            streams.move(local_bytes(value) * (1 if self.compiled else 3), not self.compiled)
        self.summed.update(values)
        self.reached.update(values)

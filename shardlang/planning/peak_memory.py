"""Estimates the most memory that a rank holds during one forward and backward, by walking the graph."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

import attrs

from shardlang.graph.linears import DeferredLinear, WeightGradient, linear_operands
from shardlang.graph.nodes import Finish, Graph, Node, Op, Regather, Release, Reshard, ReshardGroup, Start, Value
from shardlang.graph.redirect import redirect_gradient
from shardlang.graph.regions import Entry, Region, is_kept, with_regions
from shardlang.graph.transfers import Transfer
from shardlang.planning.alias_analysis import alias_info, aten, is_view, local_bytes
from shardlang.planning.selective import needed_again

_PASSES_GRADIENT_ON = {aten.add.Tensor, aten.clone.default}


@attrs.frozen(eq=False)
class _Block:
    """One allocation."""

    bytes: int


class _Heap:
    """Reference-counted allocations, with their current and peak total size."""

    def __init__(self) -> None:
        self.refcounts: collections.Counter[_Block] = collections.Counter()
        self.bytes = self.peak = 0

    def hold(self, block: _Block) -> _Block:
        self.bytes += 0 if self.refcounts[block] else block.bytes
        self.refcounts[block] += 1
        self.peak = max(self.peak, self.bytes)
        return block

    def new(self, size: int) -> _Block:
        return self.hold(_Block(size))

    def drop(self, blocks: Iterable[_Block]) -> None:
        for block in blocks:
            self.refcounts[block] -= 1
            self.bytes -= 0 if self.refcounts[block] else block.bytes


def peak_bytes(graph: Graph) -> int:
    """The peak bytes of the first rank, which has the largest shards.

    It counts arguments, their gradients, tensors saved for backward and communication buffers. It leaves out optimiser
    state, kernels' scratch space, and what `torch.compile` saves by fusing.
    """
    simulation = _MemorySimulation()
    for value in (*graph.inputs, *(value for node in graph.constants for value in node.outputs)):
        simulation.blocks[value] = simulation.heap.new(local_bytes(value))
    entries = with_regions(graph)
    simulation.forward(entries, graph.outputs, saves=True)
    simulation.gradients = {
        value: simulation.heap.new(local_bytes(value)) for value in graph.outputs if value.requires_grad
    }
    simulation.backward(entries)
    return simulation.heap.peak


class _MemorySimulation:
    """Replays the allocations and frees of a forward and a backward pass."""

    def __init__(self) -> None:
        self.heap = _Heap()
        self.blocks: dict[Value, _Block] = {}
        self.gradients: dict[Value, _Block] = {}
        self.saved: dict[Entry, list[_Block]] = {}
        self.released: set[_Block] = set()
        self.buffers: dict[tuple[Reshard, ...], list[_Block]] = {}
        """The buffers of each collective that has started and not finished."""
        self.regathered: dict[Value, _Block] = {}
        self.copies: dict[_Block, _Block] = {}
        """For each block that was released in forward, the one into which backward has gathered it again."""
        self.factors: dict[Value, list[_Block]] = {}
        """The two activations that each postponed weight gradient keeps alive."""
        self.kept: dict[Entry, tuple[list[_Block], list[_Block]]] = {}
        """For each node that a selective checkpoint keeps, its results, and what else it saves beside its inputs."""

    def forward(
        self, entries: Sequence[Entry], outputs: Sequence[Value], saves: bool, region: Region | None = None
    ) -> None:
        """`region` is given where `entries` are those of a checkpoint, which `saves` only when it is recomputed."""
        needed = needed_again(region) if region and not saves and any(map(is_kept, region.nodes)) else set()
        last_use = {value: entry for entry in entries for value in (*entry.outputs, *entry.inputs)}
        own = {value for entry in entries for value in entry.outputs}.difference(outputs)
        for entry in entries:
            selected = region is not None and isinstance(entry, Node) and is_kept(entry)
            kept = self.reuse(entry) if selected and saves else self.run(entry)
            if selected and not saves:
                self.keep(entry, kept, needed)
            if saves:
                self.saved[entry] = [self.heap.hold(b) for b in kept if not (entry.rereads and b in self.released)]
            ended = (v for v in {*entry.inputs, *entry.outputs} if v in own and last_use[v] is entry)
            self.heap.drop(self.blocks[value] for value in ended)

    def keep(self, entry: Entry, saved: list[_Block], needed: set[Value]) -> None:
        results = [self.blocks[value] if value in needed else _Block(0) for value in entry.outputs]
        others = [block for block in saved if not any(block is self.blocks[value] for value in entry.inputs)]
        self.kept[entry] = [*map(self.heap.hold, results)], [*map(self.heap.hold, others)]

    def reuse(self, entry: Entry) -> list[_Block]:
        """As `run`, where a selective checkpoint has kept the results."""
        results, others = self.kept[entry]
        self.blocks |= zip(entry.outputs, map(self.heap.hold, results))
        saved = alias_info(entry).saved_inputs if isinstance(entry, Op) else ()
        return [*(self.blocks[entry.inputs[index]] for index in saved), *others]

    def run(self, entry: Entry) -> list[_Block]:
        """Allocates the entry's outputs, and returns the blocks that it would save for backward."""
        heap, inputs = self.heap, [self.blocks[value] for value in entry.inputs]
        if isinstance(entry, Region):
            self.forward(entry.nodes, entry.outputs, saves=False, region=entry)
            return inputs
        if isinstance(entry, Op):
            found = alias_info(entry)
            for value, of in zip(entry.outputs, found.views):
                self.blocks[value] = heap.new(local_bytes(value)) if of is None else heap.hold(inputs[of])
            kept = [inputs[i] for i in found.saved_inputs] + [
                self.blocks[entry.outputs[i]] for i in found.saved_outputs
            ]
            return [*kept, _Block(found.saved_bytes)]
        assert isinstance(entry, Reshard | ReshardGroup)
        parts = entry.parts
        if isinstance(entry, Start | Release):
            self.blocks[entry.outputs[0]] = heap.new(0)
        if isinstance(entry, Release):
            self.released.update(inputs[1::2])
            return inputs[::2]
        if isinstance(entry, Regather):
            self.released.difference_update(self.blocks[part.outputs[0]] for part in parts)
            return []
        transfers = [part.transfer for part in parts]
        if not isinstance(entry, Finish):
            self.start(parts, transfers, inputs, parts[0].spare[0])
        if not isinstance(entry, Start):
            self.blocks |= zip(entry.outputs, self.finish(parts, transfers, entry.outputs))
        return []

    def start(
        self, parts: tuple[Reshard, ...], transfers: Sequence[Transfer], given: list[_Block], spare: bool
    ) -> None:
        """Allocates a collective's buffers, and records them in `buffers` with its results first."""
        first, heap = transfers[0], self.heap
        whole, piece = sum(t.buffer_bytes for t in transfers), sum(t.piece_bytes for t in transfers)
        if first.action == "all_reduce" and not (spare and len(parts) == 1):
            self.buffers[parts] = [heap.new(transfer.buffer_bytes) for transfer in transfers]
        elif first.action in ("none", "all_reduce"):
            self.buffers[parts] = [heap.hold(block) for block in given]
        elif first.communicates:
            sent, reply = (
                piece if first.action == "all_gather" else whole,
                whole if first.action != "reduce_scatter" else piece,
            )
            self.buffers[parts] = [heap.new(reply), heap.hold(given[0]) if len(parts) == 1 else heap.new(sent)]
        else:
            self.buffers[parts] = []

    def finish(self, parts: tuple[Reshard, ...], transfers: Sequence[Transfer], like: Sequence[Value]) -> list[_Block]:
        held, first = self.buffers.pop(parts), transfers[0]
        if first.action in ("none", "all_reduce"):
            return held
        as_received = first.action == "reduce_scatter" or (len(parts) == 1 and _splits_rows(first))
        if as_received:
            self.heap.drop(held)
        results = [self.heap.new(local_bytes(value)) for value in like]
        self.heap.drop(() if as_received else held)
        return results

    def backward(self, entries: Sequence[Entry]) -> None:
        for entry in reversed(entries):
            if isinstance(entry, Regather):
                self.regathered[entry.inputs[0]] = self.heap.new(sum(p.transfer.buffer_bytes for p in entry.parts))
                self.copies |= {self.blocks[p.outputs[0]]: self.regathered[entry.inputs[0]] for p in entry.parts}
            elif isinstance(entry, Release):
                self.heap.drop([self.regathered.pop(entry.outputs[0])])
            elif not self.gradients.keys().isdisjoint(entry.outputs):
                self.differentiate(entry)
            self.heap.drop(self.saved.pop(entry))

    def differentiate(self, entry: Entry) -> None:
        heap = self.heap
        if isinstance(entry, Region):
            self.forward(entry.nodes, (), saves=True, region=entry)
            self.backward(entry.nodes)
            heap.drop(block for node in entry.nodes for blocks in self.kept.pop(node, ()) for block in blocks)
            return
        given = [self.gradients.pop(value) for value in entry.outputs if value in self.gradients]
        self.accumulate(self.gradients_of(entry, given))
        heap.drop(given)

    def gradients_of(self, node: Node, given: list[_Block]) -> Iterable[tuple[Value, _Block]]:
        heap = self.heap
        if isinstance(node, DeferredLinear) and (operands := linear_operands(node)):
            x, weight = (node.inputs[index] for index in operands)
            self.factors[weight] = [heap.hold(given[0]), heap.hold(self.copies.get(self.blocks[x], self.blocks[x]))]
            return [(v, heap.new(0 if v is weight else local_bytes(v))) for v in node.inputs if v.requires_grad]
        if isinstance(node, WeightGradient):
            total = heap.hold(given[0]) if given[0].bytes else heap.new(local_bytes(node.inputs[0]))
            heap.drop(self.factors.pop(node.outputs[0]))
            return [(node.inputs[0], total)]
        if isinstance(node, Op) and node.target is redirect_gradient:
            # It is added to the earlier terms, which the sink stands for.
            return [(node.inputs[1], heap.new(0))]
        if isinstance(node, Op):
            passes = len(given) == 1 and (is_view(node) or node.target in _PASSES_GRADIENT_ON)
            reached = [node.inputs[index] for index in dict.fromkeys(i for own in node.reaches for i in own)]
            sizes = map(local_bytes, reached)
            return zip(reached, [heap.hold(given[0]) if passes and n == given[0].bytes else heap.new(n) for n in sizes])
        assert isinstance(node, Reshard | ReshardGroup)
        transfers = [part.transfer.dual for part in node.parts]
        if not isinstance(node, Start):
            self.start(node.parts, transfers, given, node.parts[0].spare[1])
        if isinstance(node, Finish):
            return [(node.inputs[0], heap.new(0))]
        return zip(node.inputs, self.finish(node.parts, transfers, node.inputs))

    def accumulate(self, gradients: Iterable[tuple[Value, _Block]]) -> None:
        for value, block in gradients:
            if value in self.gradients:
                self.heap.drop([self.gradients[value], block])
                block = self.heap.new(local_bytes(value))
            self.gradients[value] = block


def _splits_rows(transfer: Transfer) -> bool:
    """Whether this is an all-gather along dimension 0, whose output buffer is the result without a copy."""
    return transfer.action == "all_gather" and transfer.source.split(transfer.group[0])[0] == 0

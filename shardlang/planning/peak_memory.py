"""Replays the allocations and frees of a graph's forward and backward, to find the most memory that a rank holds."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from shardlang.graph.linears import DeferredLinear, WeightGradient, linear_operands
from shardlang.graph.nodes import Finish, Graph, Node, Op, Regather, Release, Reshard, ReshardGroup, Start, Value
from shardlang.graph.redirect import redirect_gradient
from shardlang.graph.regions import Entry, Region, is_kept, with_regions
from shardlang.graph.transfers import Transfer
from shardlang.planning.alias_analysis import AliasInfo, aten, is_view, local_bytes
from shardlang.planning.schedule import starts_regathers
from shardlang.planning.selective import needed_again

_PASSES_GRADIENT_ON = {aten.add.Tensor, aten.clone.default}


@attrs.frozen
class Memory:
    """Bytes of live tensors on one rank, by what they are."""

    weights: int = 0
    gradients: int = 0
    """Those of weights, whether or not they have been summed over ranks."""
    optimizer: int = 0
    activations: int = 0
    """Data, what is computed from it, and the gradients of those."""
    buffers: int = 0
    """Collectives' buffers, and gathered or cast copies of weights."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers

    def __add__(self, other: Memory) -> Memory:
        return Memory(*(a + b for a, b in zip(attrs.astuple(self), attrs.astuple(other))))

    def __mul__(self, count: int) -> Memory:
        return Memory(*(n * count for n in attrs.astuple(self)))

    def __sub__(self, other: Memory) -> Memory:
        return self + other * -1


@attrs.frozen
class Footprint:
    """What one op does to memory, beyond allocating its results and its operands' gradients."""

    aliases: AliasInfo
    forward_temporaries: int = 0
    """The bytes that pass from one of its kernels to another, as in `cross_entropy`."""
    backward_temporaries: int = 0
    adds_in_place: bool = False
    """Whether its backward adds into the gradient that an operand has already, as a fused kernel does."""


@attrs.define(eq=False)
class Block:
    """One allocation. Its `kind` is a field of `Memory`."""

    bytes: int
    kind: str = "activations"


class Heap:
    """Reference-counted allocations, with their current and peak sizes."""

    def __init__(self) -> None:
        self._refcounts: collections.Counter[Block] = collections.Counter()
        self._sizes = dict.fromkeys(attrs.fields_dict(Memory), 0)
        self._total = 0
        self.reset_peak()

    @property
    def now(self) -> Memory:
        return Memory(**self._sizes)

    @property
    def peak(self) -> Memory:
        return Memory(**self._peak_sizes)

    def reset_peak(self) -> None:
        self._peak, self._peak_sizes = self._total, dict(self._sizes)

    def hold(self, block: Block) -> Block:
        self._refcounts[block] += 1
        if self._refcounts[block] == 1:
            self._sizes[block.kind] += block.bytes
            self._total += block.bytes
            if self._total > self._peak:
                self.reset_peak()
        return block

    def new(self, size: int, kind: str = "activations") -> Block:
        return self.hold(Block(size, kind))

    def drop(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self._refcounts[block] -= 1
            if not self._refcounts[block]:
                self._sizes[block.kind] -= block.bytes
                self._total -= block.bytes

    def relabel(self, block: Block, kind: str) -> None:
        self._sizes[block.kind] -= block.bytes
        self._sizes[kind] += block.bytes
        block.kind = kind


class Replay:
    """One call of a graph on the first rank, which has the largest shards.

    The caller holds the blocks of the `inputs`. After `run_forward` it holds those of the outputs, in `blocks`, and
    after `run_backward` those of the inputs' `gradients`.
    """

    def __init__(
        self, graph: Graph, heap: Heap, inputs: Mapping[Value, Block], footprint: Callable[[Op], Footprint]
    ) -> None:
        self.graph, self.entries, self.heap, self.footprint = graph, with_regions(graph), heap, footprint
        self.blocks = dict(inputs)
        self.gradients: dict[Value, Block] = {}
        self.on_gradient: Mapping[Value, Callable[[], None]] = {}
        """What to do when an input gets a gradient."""
        self.saved: dict[Entry, list[Block]] = {}
        self.released: set[Block] = set()
        self.buffers: dict[tuple[Reshard, ...], list[Block]] = {}
        """The buffers of each collective that has started and not finished."""
        self.due: list[Regather] = []
        """The all-gathers that backward has passed and not yet started."""
        self.regathered: dict[Value, Block] = {}
        self.copies: dict[Block, Block] = {}
        """For each block that was released in forward, the one into which backward has gathered it again."""
        self.factors: dict[Value, list[Block]] = {}
        """The two activations that each postponed weight gradient keeps alive."""
        self.kept: dict[Entry, tuple[list[Block], list[Block]]] = {}
        """For each node that a selective checkpoint keeps, its results, and what else it saves beside its inputs."""

    def run_forward(self) -> None:
        read = {value for node in self.graph.nodes for value in node.inputs}.union(self.graph.outputs)
        constants = [value for node in self.graph.constants for value in node.outputs if value in read]
        self.blocks |= {value: self.heap.new(local_bytes(value)) for value in constants}
        self.forward(self.entries, self.graph.outputs, saves=True)

    def run_backward(self) -> None:
        """From every output that has a gradient."""
        self.gradients = {v: self.new_gradient(v) for v in dict.fromkeys(self.graph.outputs) if v.requires_grad}
        self.backward(self.entries)

    def new_gradient(self, value: Value) -> Block:
        return self.heap.new(local_bytes(value), self.gradient_kind(value))

    def gradient_kind(self, value: Value) -> str:
        return "activations" if self.blocks[value].kind == "activations" else "gradients"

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

    def keep(self, entry: Entry, saved: list[Block], needed: set[Value]) -> None:
        results = [self.blocks[value] if value in needed else Block(0) for value in entry.outputs]
        others = [block for block in saved if not any(block is self.blocks[value] for value in entry.inputs)]
        self.kept[entry] = [*map(self.heap.hold, results)], [*map(self.heap.hold, others)]

    def reuse(self, entry: Entry) -> list[Block]:
        """As `run`, where a selective checkpoint has kept the results."""
        results, others = self.kept[entry]
        self.blocks |= zip(entry.outputs, map(self.heap.hold, results))
        saved = self.footprint(entry).aliases.saved_inputs if isinstance(entry, Op) else ()
        return [*(self.blocks[entry.inputs[index]] for index in saved), *others]

    def run(self, entry: Entry) -> list[Block]:
        """Allocates the entry's outputs, and returns the blocks that it would save for backward."""
        heap, inputs = self.heap, [self.blocks[value] for value in entry.inputs]
        if isinstance(entry, Region):
            self.forward(entry.nodes, entry.outputs, saves=False, region=entry)
            return inputs
        is_data = not inputs or any(block.kind == "activations" for block in inputs)
        kind = "activations" if is_data else "buffers"
        if isinstance(entry, Op):
            footprint = self.footprint(entry)
            found = footprint.aliases
            for value, of in zip(entry.outputs, found.views):
                self.blocks[value] = heap.new(local_bytes(value), kind) if of is None else heap.hold(inputs[of])
            if extra := footprint.forward_temporaries + found.saved_bytes:
                heap.drop([heap.new(extra, kind)])
            kept = [inputs[i] for i in found.saved_inputs] + [
                self.blocks[entry.outputs[i]] for i in found.saved_outputs
            ]
            return [*kept, Block(found.saved_bytes, kind)]
        assert isinstance(entry, Reshard | ReshardGroup)
        parts = entry.parts
        if isinstance(entry, Start | Release):
            self.blocks[entry.outputs[0]] = heap.new(0, kind)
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
            self.blocks |= zip(entry.outputs, self.finish(parts, transfers, entry.outputs, kind))
        return []

    def start(self, parts: tuple[Reshard, ...], transfers: Sequence[Transfer], given: list[Block], spare: bool) -> None:
        """Allocates a collective's buffers, and records them in `buffers` with its results first."""
        first, heap = transfers[0], self.heap
        whole, piece = sum(t.buffer_bytes for t in transfers), sum(t.piece_bytes for t in transfers)
        if first.action == "all_reduce" and not (spare and len(parts) == 1):
            self.buffers[parts] = [heap.new(transfer.buffer_bytes, "buffers") for transfer in transfers]
        elif first.action in ("none", "all_reduce"):
            self.buffers[parts] = [heap.hold(block) for block in given]
        elif first.communicates:
            sent, reply = (
                piece if first.action == "all_gather" else whole,
                whole if first.action != "reduce_scatter" else piece,
            )
            self.buffers[parts] = [
                heap.new(reply, "buffers"),
                heap.hold(given[0]) if len(parts) == 1 else heap.new(sent, "buffers"),
            ]
        else:
            self.buffers[parts] = []

    def finish(
        self, parts: tuple[Reshard, ...], transfers: Sequence[Transfer], like: Sequence[Value], kind: str
    ) -> list[Block]:
        held, first = self.buffers.pop(parts), transfers[0]
        if first.action == "all_reduce":
            for block in held:
                self.heap.relabel(block, kind)
        if first.action in ("none", "all_reduce"):
            return held
        as_received = first.action == "reduce_scatter" or (len(parts) == 1 and _splits_rows(first))
        if as_received:
            self.heap.drop(held)
        results = [self.heap.new(local_bytes(value), kind) for value in like]
        self.heap.drop(() if as_received else held)
        return results

    def backward(self, entries: Sequence[Entry]) -> None:
        for entry in reversed(entries):
            if isinstance(entry, Regather):
                self.due.append(entry)
            elif isinstance(entry, Release):
                self.regather(node for node in list(self.due) if node.inputs == entry.outputs)
                self.heap.drop([self.regathered.pop(entry.outputs[0])])
            elif not self.gradients.keys().isdisjoint(entry.outputs):
                self.regather(list(self.due) if self.due and starts_regathers(entry) else ())
                self.differentiate(entry)
            self.heap.drop(self.saved.pop(entry))

    def regather(self, nodes: Iterable[Regather]) -> None:
        for node in nodes:
            self.due.remove(node)
            size = sum(part.transfer.buffer_bytes for part in node.parts)
            copy = self.regathered[node.inputs[0]] = self.heap.new(size, "buffers")
            self.copies |= {self.blocks[part.outputs[0]]: copy for part in node.parts}

    def differentiate(self, entry: Entry) -> None:
        heap = self.heap
        if isinstance(entry, Region):
            self.blocks |= {v: self.copies[self.blocks[v]] for v in entry.inputs if self.blocks[v] in self.copies}
            self.forward(entry.nodes, (), saves=True, region=entry)
            self.backward(entry.nodes)
            heap.drop(block for node in entry.nodes for blocks in self.kept.pop(node, ()) for block in blocks)
            return
        given = [self.gradients.pop(value) for value in entry.outputs if value in self.gradients]
        self.accumulate(self.gradients_of(entry, given))
        heap.drop(given)

    def gradients_of(self, node: Node, given: list[Block]) -> Iterable[tuple[Value, Block]]:
        heap = self.heap
        if isinstance(node, DeferredLinear) and (operands := linear_operands(node)):
            x, weight = (node.inputs[index] for index in operands)
            self.factors[weight] = [heap.hold(given[0]), heap.hold(self.copies.get(self.blocks[x], self.blocks[x]))]
            return [(v, heap.new(0) if v is weight else self.new_gradient(v)) for v in node.inputs if v.requires_grad]
        if isinstance(node, WeightGradient):
            total = heap.hold(given[0]) if given[0].bytes else self.new_gradient(node.inputs[0])
            heap.drop(self.factors.pop(node.outputs[0]))
            return [(node.inputs[0], total)]
        if isinstance(node, Op) and node.target is redirect_gradient:
            # It is added to the earlier terms, which the sink stands for.
            return [(node.inputs[1], heap.new(0))]
        if isinstance(node, Op):
            passes = len(given) == 1 and (is_view(node) or node.target in _PASSES_GRADIENT_ON)
            reached = [node.inputs[index] for index in dict.fromkeys(i for own in node.reaches for i in own)]
            footprint = self.footprint(node)
            reached = [value for value in reached if not (footprint.adds_in_place and value in self.gradients)]
            blocks = [
                heap.hold(given[0]) if passes and local_bytes(value) == given[0].bytes else self.new_gradient(value)
                for value in reached
            ]
            if footprint.backward_temporaries:
                heap.drop([heap.new(footprint.backward_temporaries)])
            return zip(reached, blocks)
        assert isinstance(node, Reshard | ReshardGroup)
        transfers = [part.transfer.dual for part in node.parts]
        if not isinstance(node, Start):
            self.start(node.parts, transfers, given, node.parts[0].spare[1])
        if isinstance(node, Finish):
            return [(node.inputs[0], heap.new(0))]
        return zip(node.inputs, self.finish(node.parts, transfers, node.inputs, self.gradient_kind(node.inputs[0])))

    def accumulate(self, gradients: Iterable[tuple[Value, Block]]) -> None:
        for value, block in gradients:
            if value in self.gradients:
                self.heap.drop([self.gradients[value], block])
                block = self.new_gradient(value)
            self.gradients[value] = block
            if value in self.on_gradient:
                self.on_gradient[value]()


def _splits_rows(transfer: Transfer) -> bool:
    """Whether this is an all-gather along dimension 0, whose output buffer is the result without a copy."""
    return transfer.action == "all_gather" and transfer.source.split(transfer.group[0])[0] == 0

"""Chooses which blocks of a module's weights to split, as Megatron-LM does by hand."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import attrs

from shardlang.graph.flow import computed_from
from shardlang.graph.nodes import Op, Value
from shardlang.language.placement import Placement
from shardlang.planner.module_graph import ModuleGraph
from shardlang.planner.propagation import Linear, ParallelBlock, Propagation

_MOST_HEADS = 256


@attrs.frozen
class _Seed:
    """A dimension from which a block is found: the inputs of its last layer, or the outputs of a head."""

    value: Value
    dim: int
    is_head: bool = False

    @property
    def width(self) -> int:
        return self.value.shape[self.dim]


class TensorParallel:
    """The blocks of one graph. They are chosen once, and then checked for each size of the axis."""

    def __init__(self, graph: ModuleGraph) -> None:
        self.graph, self._propagation = graph, Propagation(graph)
        self._linears = list(self._propagation.linears.values())
        self._tables = _token_embeddings(graph)
        self._vocabulary = max((table.shape[0] for table in self._tables), default=0)
        self._inner = {layer.input for layer in self._linears}
        """The values on which some layer's input depends."""
        for node in reversed(graph.nodes):
            if not self._inner.isdisjoint(node.outputs):
                self._inner.update(node.inputs)
        self._chosen = self._without_classifiers(_disjoint([*self._heads(), *self._pairs()]))

    def blocks(self, ways: int | None, vocabulary: bool) -> list[ParallelBlock]:
        """The blocks that `ways` ranks can split. `vocabulary` is as in `infer_types`."""
        found = (
            block if ways is None else self._block(seed, ways)
            for seed, block in self._chosen.items()
            if vocabulary or not seed.is_head
        )
        blocks = [block for block in found if block]
        taken = {weight for block in blocks for weight in block.weights}
        tables = [t for t in self._tables if vocabulary and t not in taken and t.shape[0] >= (ways or 2)]
        return blocks + [ParallelBlock({table: Placement("S", 0)}, (), (), ()) for table in tables]

    def _block(self, seed: _Seed, ways: int) -> ParallelBlock | None:
        block = self._propagation.block(seed.value, seed.dim, ways)
        # `sl.route` gathers a stack of experts unless all ranks get equal shares of it.
        is_stack = any(len(layer.weight.shape) > 2 for layer in block.rows)
        divides = seed.width % ways == 0 if is_stack else seed.width >= ways
        return block if divides and _is_sound(block, seed) else None

    def _at_every_size(self, seed: _Seed) -> list[ParallelBlock]:
        """The block on two ranks, and on each prime number of them that might divide an odd number of heads."""
        odd = () if seed.is_head else _odd_primes_in(seed.width)
        return [self._propagation.block(seed.value, seed.dim, ways) for ways in (2, *odd)]

    def _heads(self) -> Iterator[tuple[_Seed, ParallelBlock]]:
        """The last layers that have about as many outputs as an embedding has tokens."""
        for layer in self._linears:
            seed = _Seed(layer.output, len(layer.output.shape) - 1, is_head=True)
            is_head = layer.output not in self._inner and layer.output.shape and 2 * seed.width > self._vocabulary > 0
            if is_head and (block := _largest(self._at_every_size(seed), seed)):
                yield seed, block

    def _pairs(self) -> list[tuple[_Seed, ParallelBlock]]:
        """Every block that ends in a row-parallel layer. Those that split the most for each collective come first.

        The residual stream is such a block too. It costs far more collectives than the MLPs with which it shares its
        weights, and so loses to them.
        """
        found, seen = [], set[Linear]()
        for layer in self._linears:
            if layer not in seen:
                seed = _Seed(layer.input, layer.input_dim)
                tried = self._at_every_size(seed)
                seen.update(row for block in tried for row in block.rows)
                found += [(seed, block)] if (block := _largest(tried, seed)) else []
        return sorted(found, key=lambda entry: -entry[1].size / entry[1].collectives)

    def _without_classifiers(self, chosen: dict[_Seed, ParallelBlock]) -> dict[_Seed, ParallelBlock]:
        """Leaves out a pooler and its classifier: a narrowing pair at the end of a model that has other blocks."""

        def is_classifier(seed: _Seed, block: ParallelBlock) -> bool:
            first = block.columns[0]
            width = first.input.shape[first.input_dim]
            ends = all(row.output not in self._inner and row.output.shape[-1:] < (width,) for row in block.rows)
            return not seed.is_head and ends and seed.width <= width

        return {seed: block for seed, block in chosen.items() if not is_classifier(seed, block)} or chosen


def _token_embeddings(graph: ModuleGraph) -> list[Value]:
    """The tables that the batch indexes, but not those of positions, which are counted, or small ones of segments."""
    ops = [node for node in graph.nodes if isinstance(node, Op)]
    counted = computed_from(graph.nodes, [op.outputs[0] for op in ops if op.name == "cumsum"])
    lookups = (op.inputs for op in ops if op.name == "embedding")
    tables = [t for t, ids in lookups if t in graph.names and ids in graph.from_batch and ids not in counted]
    return [table for table in dict.fromkeys(tables) if 2 * table.shape[0] > max(t.shape[0] for t in tables)]


def _is_sound(block: ParallelBlock, seed: _Seed) -> bool:
    """Whether a block begins and ends as it should, and exchanges less on the way than it keeps split."""
    if not block.columns or not (seed.is_head or block.rows) or not block.splits_its_rows:
        return False
    kept = [seed.value] if seed.is_head else [layer.input for layer in block.rows]
    return sum(math.prod(value.shape) for value in block.exchanged) < sum(math.prod(value.shape) for value in kept)


def _largest(blocks: Iterable[ParallelBlock], seed: _Seed) -> ParallelBlock | None:
    return max((block for block in blocks if _is_sound(block, seed)), key=lambda block: block.size, default=None)


def _disjoint(blocks: Iterable[tuple[_Seed, ParallelBlock]]) -> dict[_Seed, ParallelBlock]:
    """Each block that shares no weight with an earlier one."""
    chosen, taken = {}, set[Value]()
    for seed, block in blocks:
        if taken.isdisjoint(block.weights):
            chosen[seed] = block
            taken.update(block.weights)
    return chosen


def _odd_primes_in(n: int) -> list[int]:
    primes: list[int] = []
    for divisor in range(3, min(n, _MOST_HEADS) + 1, 2):
        if n % divisor == 0 and all(divisor % prime for prime in primes):
            primes.append(divisor)
    return primes

"""Chooses the layouts of an op's operands and results from its rule. Tensor sizes play no part in the choice."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from shardlang.graph.per_rank import Extent
from shardlang.language.chunks import Split, Splits, local_sizes
from shardlang.language.layout import Layout, latest_stages
from shardlang.language.mesh_shape import MeshShape
from shardlang.rules.factoring import Assignment, Call, Factor, Factoring, Operand, Solution

Factors = tuple[Factor, ...]


@attrs.frozen
class _Candidate:
    """A split that an operand already has."""

    communicates: bool
    priority: int
    depth: int
    factor: Factor
    split: Split


def solve(call: Call, factoring: Factoring, mesh: MeshShape) -> Solution:
    """Chooses the layouts for a call. On an axis where one operand is `V`, no other may be `S` or `P`."""
    return _Solver(call, factoring, mesh).solve()


class _Solver:
    def __init__(self, call: Call, factoring: Factoring, mesh: MeshShape) -> None:
        self.call, self.rule, self.mesh = call, factoring, mesh
        self.stages = latest_stages(operand.layout for operand in call.operands)
        given = [tuple(factoring.operands.get(o, (None,) * o.ndim)) for o in call.operands]
        shapes = [tensor.shape for tensor in call.operands] + [tensor.shape for tensor in call.results]
        sized = [pair for fs, shape in zip([*given, *factoring.results], shapes) for pair in zip(fs, shape)]
        larger = {factor for factor, n in sized if n != 1} if factoring.arrange is None else set()
        self.whole = {None, *factoring.whole, *(f for fs in given for f in fs if fs.count(f) > 1)}
        if factoring.arrange is None:
            # Chunks of dimensions that differ in size do not line up.
            sizes = [pair for pair in sized if pair[1] != 1]
            sizes += [pair for fs, r in zip(factoring.results, call.results) for pair in zip(fs, r.shape)]
            splittable = {f for fs, o in zip(given, call.operands) for f, own in zip(fs, o.layout.splits) if own}
            last = dict(sizes)
            self.whole |= {f for f, n in sizes if f in splittable and f not in self.whole and n != last[f]}
        self.factors: dict[Operand, Factors] = {
            operand: tuple(None if n == 1 and f in larger else f for f, n in zip(factors, operand.shape))
            for operand, factors in zip(call.operands, given)
        }

    def solve(self) -> Solution:
        splits = self.choose_splits()
        modes = [self.mode(axis, splits) for axis in self.mesh.axes]
        # If ranks do different work along an axis, an operand that is whole there must be R, so that its gradient is
        # summed.
        others = ["R" if mode in "RPSV" else mode for mode in modes]
        operands = []
        for operand in self.call.operands:
            kinds = [
                have if have == mode == "V" or (mode == "P" and operand in self.rule.linear) else other
                for have, mode, other in zip(operand.layout.kinds, modes, others)
            ]
            layout = self.layout(kinds, [splits.get(f, ()) for f in self.factors[operand]])
            operands.append(self.at_its_stage(operand.layout) if operand in self.rule.unread else layout)
        pending = ["P" if mode == "S" else mode for mode in modes]
        results = tuple(self.layout(pending, dims) for dims in self.result_splits(splits) or ())
        summed = {s.axis for f in splits for s in splits[f] if any(r.kind(s.axis) == "P" for r in results)}
        contracted = {
            Extent(n, splits[factor]): None
            for operand, factors in self.factors.items()
            for factor, n in zip(factors, operand.shape)
            if factor in splits and splits[factor][0].axis in summed and any(s.ways > 1 for s in splits[factor])
        }
        return Solution(splits, tuple(operands), results, tuple(contracted))

    def at_its_stage(self, layout: Layout) -> Layout:
        """An operand that is not read stays as it is, provided that the op's ranks see its shape."""
        return layout.with_stages({axis: k for axis, k in self.stages.items() if layout.kind(axis) not in "IR"})

    def choose_splits(self) -> Assignment:
        """Gives each axis its best candidate split that is compatible with those already chosen, outermost splits
        first.
        """
        queues = [queue for axis in self.mesh.axes if axis not in self.stages and (queue := self.candidates(axis))]
        splits: dict[Factor, Splits] = {}
        for queue in sorted(queues, key=lambda queue: (queue[0].priority, queue[0].depth)):
            for candidate in queue:
                tried = {**splits, candidate.factor: (*splits.get(candidate.factor, ()), candidate.split)}
                if self.divides(tried, candidate.factor) and self.result_splits(tried) is not None:
                    splits = tried
                    break
        return splits

    def candidates(self, axis: str) -> list[_Candidate]:
        ranked = sorted(self.call.operands, key=lambda o: (o != self.rule.weight, -o.ndim, o.index))
        found = []
        for priority, operand in enumerate(ranked):
            if operand.layout.kind(axis) == "S":
                dim, split = operand.layout.split(axis)
                factor = self.factors[operand][dim]
                if factor not in self.whole:
                    free = all(self.fits(other, factor, split) for other in ranked)
                    depth = operand.layout.splits[dim].index(split)
                    found.append(_Candidate(not free, priority, depth, factor, split))
        return sorted(found, key=lambda candidate: (candidate.communicates, candidate.priority))

    def fits(self, operand: Operand, factor: Factor, split: Split) -> bool:
        """Whether the operand can take this split of a factor without communicating."""
        kind = operand.layout.kind(split.axis)
        if kind in "IR" or operand in self.rule.unread:
            return True
        if kind != "S":
            return False
        dim, own = operand.layout.split(split.axis)
        return own == split and self.factors[operand][dim] == factor

    def divides(self, splits: Assignment, factor: Factor) -> bool:
        sizes = (n for o, factors in self.factors.items() for f, n in zip(factors, o.shape) if f == factor)
        return all(local_sizes(n, splits[factor]) is not None for n in sizes)

    def result_splits(self, splits: Assignment) -> Sequence[Sequence[Splits]] | None:
        if self.rule.arrange is not None:
            return self.rule.arrange(splits)
        return [[splits.get(factor, ()) for factor in factors] for factors in self.rule.results]

    def mode(self, axis: str, splits: Assignment) -> str:
        """How the op runs along an axis: on shards (`S`), on pieces (`V`), on terms of a sum (`P`), whole (`R`, `I`),
        or at one stage.
        """
        if axis in self.stages:
            return Layout.whole(self.mesh, 0).with_stages(self.stages).kind(axis)
        if any(split.axis == axis for nest in splits.values() for split in nest):
            return "S"
        if any(operand.layout.kind(axis) == "V" for operand in self.call.operands):
            return "V"
        linear = self.rule.linear
        # A cast rounds or truncates each term, which is not the cast of their sum.
        one_dtype = len({o.dtype for o in linear} | {r.dtype for r in self.call.results}) == 1
        if linear and one_dtype and all(operand.layout.kind(axis) == "P" for operand in linear):
            return "P"
        read = (operand for operand in self.call.operands if operand not in self.rule.unread)
        return "R" if any(o.layout.kind(axis) == "R" for o in read) and not self.rule.opaque else "I"

    def layout(self, kinds: Sequence[str], dims: Sequence[Splits]) -> Layout:
        splitting = {split.axis for splits in dims for split in splits}
        return Layout(
            self.mesh, tuple("S" if a in splitting else k for a, k in zip(self.mesh.axes, kinds)), tuple(dims)
        )

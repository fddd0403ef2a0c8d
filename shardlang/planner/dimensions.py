"""Which dimensions of an op's operands and results must be split alike, read from the op's sharding rule.

The solver goes from operands to results. This also goes back, from a result to the operands that would give it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.graph.nodes import ATTENTION, Node, Op, Ref, Reshard, Value, map_args
from shardlang.graph.per_rank import Extent
from shardlang.language import limits
from shardlang.language.chunks import Split
from shardlang.language.placement import Placement, proportions
from shardlang.rules import grouped_matmul, reshapes, slices
from shardlang.rules.factoring import Call, Factor, Local, Operand, Result, keeps_groups, named, trailing
from shardlang.rules.pointwise import pointwise
from shardlang.rules.table import KERNEL_WRAPPERS, RULES, Rule, look_up
from shardlang.tracing.custom_ops.calls import CustomOpCall
from shardlang.tracing.custom_ops.elementwise import is_elementwise

Placements = list[tuple[Value, Placement]]
"""The `S` placements of some of an op's tensors along one mesh axis."""


def _op_of(node: Op) -> Any:
    """The op behind a node's target, or the traced call of an `autograd.Function`."""
    wrapped = (op for op, wrapper in KERNEL_WRAPPERS.items() if wrapper is node.target)
    op = grouped_matmul.grouped_matmul if node.target is grouped_matmul.grouped_product else next(wrapped, node.target)
    return op if isinstance(op, compat.OpOverload) else getattr(op, "default", getattr(op, "__self__", op))


def rule_of(node: Op) -> Rule | None:
    op = _op_of(node)
    if not isinstance(op, CustomOpCall):
        return look_up(RULES, op)
    if rule := look_up(RULES, op.function):
        return rule
    args, kwargs = arguments_with(node, [meta_like(value) for value in node.inputs])
    return pointwise if not kwargs and is_elementwise(op, args) else None


def meta_like(value: Value) -> torch.Tensor:
    return torch.empty(value.shape, dtype=value.dtype, device="meta", requires_grad=value.requires_grad)


def arguments_with(node: Op, operands: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The `args` and `kwargs` of an op on whole values, with `operands` in place of its inputs."""

    def fill(arg: Any) -> Any:
        return operands[arg.index] if isinstance(arg, Ref) else arg.at({}) if isinstance(arg, Extent) else arg

    return map_args(fill, node.args), {name: map_args(fill, arg) for name, arg in node.kwargs}


def _call_of(node: Op) -> Call:
    def strides(value: Value) -> tuple[int, ...]:
        return tuple(itertools.accumulate(value.shape[:0:-1], int.__mul__, initial=1))[::-1][: len(value.shape)]

    operands = tuple(
        Operand(index, v.shape, strides(v), v.dtype, v.device, v.layout, v.requires_grad)
        for index, v in enumerate(node.inputs)
    )
    results = tuple(Result(v.shape, strides(v), v.dtype, v.device, ()) for v in node.outputs)
    op, (args, kwargs) = _op_of(node), arguments_with(node, operands)
    return Call(op, named(op, args, kwargs), operands, results, Local(node.target, args, kwargs))


def edges(placement: Placement, n: int) -> set[int]:
    """Where the blocks of a dimension of size `n` begin and end."""
    return {n * end // sum(placement.blocks) for end in itertools.accumulate(placement.blocks, initial=0)}


def with_edges(dim: int, at: Iterable[int]) -> Placement:
    return Placement("S", dim, proportions(b - a for a, b in itertools.pairwise(sorted(set(at)))))


@attrs.frozen
class _Parts:
    """Ranges of one dimension of `whole`, which an op cuts out of it or joins into it."""

    whole: Value
    dim: int
    spans: Sequence[tuple[Value, int, int]]

    def alike(self, value: Value, placement: Placement, ways: int) -> Placements | None:
        """Each part must be made of whole blocks, which is how a fused projection gets its blocks."""
        n = self.whole.shape[self.dim]
        cuts = {0, n, *(end for _, *span in self.spans for end in span)}
        for part, start, stop in [(self.whole, 0, n), *self.spans]:
            if part is value:
                cuts |= {start + edge for edge in edges(placement, stop - start)}
        if len(cuts) > limits.BLOCKS:
            return None
        return [
            (part, with_edges(self.dim, (cut for cut in cuts if start <= cut <= stop)))
            for part, start, stop in [(self.whole, 0, n), *self.spans]
            if start < stop
        ]


@attrs.frozen
class _Interleaved:
    """A slice such as `x[..., 1::2]`, which takes one index from each step of a dimension."""

    whole: Value
    dim: int
    part: Value

    def alike(self, value: Value, placement: Placement, ways: int) -> Placements | None:
        """Each rank must hold whole steps."""
        fits = keeps_groups((Split("", ways, placement.blocks),), self.part.shape[self.dim])
        return [(self.whole, placement), (self.part, placement)] if fits else None


class Dimensions:
    """One node's rule, as a relation between the splits of its tensors."""

    def __init__(self, node: Node) -> None:
        self.node, self.tensors = node, (*node.inputs, *node.outputs)
        self.rule = rule_of(node) if isinstance(node, Op) else None
        call = _call_of(node) if self.rule and isinstance(node, Op) else None
        self.factoring = factoring = self.rule(call) if self.rule and call else None
        self.factors: list[Sequence[Factor]] = [(None,) * len(tensor.shape) for tensor in self.tensors]
        """The factors of each input, and then of each output."""
        self.unread: Collection[Value] = ()
        """The inputs of which the op reads only the shape or the dtype."""
        self._parts = _parts_of(node, call, self.rule) if call else None
        if call and factoring:
            given = [factoring.operands.get(operand, (None,) * operand.ndim) for operand in call.operands]
            self.factors = [*given, *factoring.results]
            self.unread = [node.inputs[operand.index] for operand in factoring.unread]
        elif isinstance(node, Reshard):
            self.factors = [trailing(len(tensor.shape)) for tensor in self.tensors]

    def factor(self, value: Value, dim: int) -> Factor:
        return self.factors[self.tensors.index(value)][dim]

    def alike(self, value: Value, placement: Placement, ways: int) -> Placements | None:
        """The tensors that are split with `value`, so that the op runs on shards. None if it needs `value` whole."""
        split = Split("", ways, placement.blocks)
        if self.rule is reshapes.reshape:
            other = self.tensors[value is self.tensors[0]]
            found = reshapes.splits_after_reshape(value.shape, other.shape, {placement.dim: (split,)})
            carried = [(other, Placement("S", d, s[0].blocks)) for d, s in enumerate(found[0] if found else ()) if s]
            return [(value, placement), *carried] if carried else None
        if self._parts and self._parts.dim == placement.dim:
            return self._parts.alike(value, placement, ways)
        factor, factoring = self.factor(value, placement.dim), self.factoring
        if factor is None or (factoring and factor in factoring.whole):
            return None
        sizes = [
            (tensor, dim, n)
            for tensor, factors in zip(self.tensors, self.factors)
            for dim, (own, n) in enumerate(zip(factors, tensor.shape))
            if own == factor and n != 1
        ]
        if getattr(self.node, "name", "") in ATTENTION:
            # Keys and values may have fewer heads. Each rank takes the ones that it needs if they are whole.
            most = max((n for *_, n in sizes), default=1)
            sizes = [entry for entry in sizes if entry[2] == most or keeps_groups((split,), entry[2])]
        elif factoring and factoring.arrange:
            arranged = factoring.arrange({factor: (split,)})
            if arranged is None or any(own not in ((), (split,)) for result in arranged for own in result):
                return None
        elif len({n for *_, n in sizes}) > 1:
            return None
        found_here = [(tensor, Placement("S", dim, placement.blocks)) for tensor, dim, _ in sizes]
        return found_here if (value, placement) in found_here else None

    def communicates(self, value: Value, dim: int) -> bool:
        """Whether ranks must combine what they compute from a split of this dimension, as in a sum or a norm."""
        if self.rule is reshapes.reshape or self.factoring is None or value in self.unread:
            return False
        factor = self.factor(value, dim)
        summed = any(factor not in factors for factors in self.factoring.results)
        return summed or any(factor in factors for factors, _ in self.factoring.when_split)


def _parts_of(node: Node, call: Call, rule: Rule | None) -> _Parts | _Interleaved | None:
    if rule is slices.slice_:
        dim = call.args.dim % call.x.ndim
        start, stop, _ = slice(call.args.start, call.args.end).indices(call.x.shape[dim])
        if call.args.step == 1:
            return _Parts(node.inputs[0], dim, [(node.outputs[0], start, max(start, stop))])
        takes_every_step = stop == call.x.shape[dim] == call.out.shape[dim] * call.args.step
        return _Interleaved(node.inputs[0], dim, node.outputs[0]) if takes_every_step else None
    if rule is not slices.split and rule is not slices.cat:
        return None
    (whole,), parts = (node.inputs, node.outputs) if rule is slices.split else (node.outputs, node.inputs)
    dim, parts = call.args.dim % len(whole.shape), tuple(p for p in parts if len(p.shape) == len(whole.shape))
    ends = itertools.pairwise(itertools.accumulate((part.shape[dim] for part in parts), initial=0))
    return _Parts(whole, dim, [(part, start, stop) for part, (start, stop) in zip(parts, ends)])

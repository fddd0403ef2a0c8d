"""Ops that reorder, add, drop or broadcast dimensions, or rearrange elements within some of them."""

from __future__ import annotations

from typing import Any

from shardlang.rules.factoring import Args, Call, Factor, Factoring, Local, dims_of, trailing
from shardlang.rules.table import aten, expansion_for, rule, rule_for

rule((aten.tril, aten.triu), "... r c -> ... r c", whole="r c", linear="self")


def _moved(call: Call, result: list[Any], **options: Any) -> Factoring:
    """An op that is linear in its one operand, whose dimensions are the factors 0, 1, 2 and so on."""
    return Factoring({call.x: range(call.x.ndim)}, [result], linear=[call.x], **options)


@rule_for(aten.permute)
def permute(call: Call) -> Factoring:
    return _moved(call, [dim % call.x.ndim for dim in call.args.dims])


@rule_for(aten.transpose.int, aten.t)
def transpose(call: Call) -> Factoring:
    order = list(range(call.x.ndim))
    if order:
        a, b = call.get("dim0", 0), call.get("dim1", -1)
        order[a], order[b] = order[b], order[a]
    return _moved(call, order)


@rule_for(aten.unsqueeze)
def unsqueeze(call: Call) -> Factoring:
    result: list[Factor] = list(range(call.x.ndim))
    result.insert(call.args.dim % call.out.ndim, None)
    return _moved(call, result)


@rule_for(aten.squeeze)
def squeeze(call: Call) -> Factoring:
    asked = [] if call.get("dim") == [] else dims_of(call.get("dim"), call.x.ndim)
    gone = [dim for dim in asked if call.x.shape[dim] == 1]
    # A chunk may have size 1 where the whole does not, so each rank is told which dimensions go.
    local = Local(aten.squeeze.dims, (call.x, gone))
    return _moved(call, [d for d in range(call.x.ndim) if d not in gone], whole=gone, local=lambda _: local)


@rule_for(aten.expand)
def expand(call: Call) -> Factoring:
    return Factoring(
        {call.x: trailing(call.x.ndim)},
        [trailing(call.out.ndim)],
        linear=[call.x],
        local=lambda solution: call.replace(size=solution.local_shape(call)),
    )


@expansion_for(aten.expand_as)
def expand_as(a: Args) -> Any:
    return a.self.expand(a.other.shape)


@rule_for(aten.flip)
def flip(call: Call) -> Factoring:
    return _moved(call, list(range(call.x.ndim)), whole=dims_of(call.args.dims, call.x.ndim))

"""Scans, sorting and searching: ops in which the order of elements along a dimension matters."""

from __future__ import annotations

from shardlang.rules.batches import along
from shardlang.rules.factoring import Call, Factor, Factoring
from shardlang.rules.table import aten, ops_named, rule_for


@rule_for(aten.cumsum.default)
def cumsum(call: Call) -> Factoring:
    return along(call, call.args.dim, linear=[call.x])


@rule_for(*ops_named("cumprod cummax cummin logcumsumexp sort argsort topk glu"))
def along_dim(call: Call) -> Factoring:
    return along(call, call.args.dim)


@rule_for(aten.searchsorted, aten.bucketize)
def search(call: Call) -> Factoring:
    values, table = call.args.self, call.get("sorted_sequence") or call.args.boundaries
    dims = range(call.out.ndim)
    rows: list[Factor] = [*range(table.ndim - 1), None]
    return Factoring({operand: dims if operand is values else rows for operand in call.operands}, [dims])

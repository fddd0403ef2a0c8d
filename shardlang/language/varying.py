"""The advice in the error for an implicit conversion to or from `V`."""

from __future__ import annotations

from shardlang.language.layout import Layout


def varying_advice(axis: str, have: Layout, want: Layout) -> str:
    """Says which explicit calls convert `have` to `want`, on an axis where exactly one of them is `V`."""
    if have.kind(axis) == "V":
        reason = f"Each rank along {axis!r} holds its own value, and nothing says how to combine them.\n"
        if want.kind(axis) == "P":
            return reason + f'Use sl.reinterpret(..., "<{axis}: P>") to read them as the terms of a sum.'
        dim = want.placement(axis).dim
        reason += f'Use sl.all_reduce(..., "{axis}", op="mean") or sl.all_gather(..., "{axis}", dim={dim}), '
        if want.kind(axis) == "S":
            reason += f'read them as chunks with sl.reinterpret(..., "{want.type_on([axis])}", size=...), '
        return reason + f"or declare it <{axis}: V>."
    reason = f"Nothing says which piece of it each rank along {axis!r} should get.\n"
    if have.kind(axis) == "P":
        return (
            reason + f'Take the sum with sl.reshard(..., "<{axis}: R>"), then use sl.reinterpret(..., "<{axis}: V>").'
        )
    if have.kind(axis) != "S":
        return reason + (
            f'Split it with sl.shard(..., "<{axis}: S(0)>"), build it with sl.from_local, '
            f'or give every rank a copy with sl.reinterpret(..., "<{axis}: V>").'
        )
    dim, split = have.split(axis)
    if have.splits[dim][0] == split:
        return reason + f'Use sl.reinterpret(..., "<{axis}: V>") for each rank\'s chunk.'
    order = have.with_split(dim, split, outermost=True).type_on(s.axis for s in have.splits[dim])
    return reason + f'A chunk is a piece only if its split is the outermost: use sl.reshard(..., "{order}") first.'

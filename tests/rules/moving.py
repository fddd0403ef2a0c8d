"""Holds a function to one device's results, and finds what it sends."""

import shardlang as sl
from tests.reference import agrees, without_a_rule


def sent(function, *pairs, ways=3):
    """The result's placement, and the kind and bytes of each forward collective, for (tensor, placement) pairs."""
    result, plan = agrees(function, sl.Mesh.simulated({"a": ways}), *((x, f"a: {placed}") for x, placed in pairs))
    assert not without_a_rule(plan)
    return str(result.type["a"]), [(c.kind, c.bytes) for c in plan.collectives if c.phase == "forward"]


def summing(*counts, ways=3):
    """One all-reduce of so many 8-byte numbers, for each count."""
    return [("all_reduce", -(-2 * (ways - 1) * 8 * count // ways)) for count in counts]

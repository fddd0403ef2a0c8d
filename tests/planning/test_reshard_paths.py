import collections
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardlang as sl
from tests.ranks import counting
from tests.reference import agrees, kinds, randn

TABLE = [
    ("I", "R", [], ["all_reduce"]),
    ("R", "I", [], []),
    ("I", "S(0)", [], ["all_gather"]),
    ("R", "S(0)", [], []),
    ("S(0)", "I", ["all_gather"], []),
    ("S(0)", "R", ["all_gather"], ["reduce_scatter"]),
    ("S(0)", "S(1)", ["all_to_all"], ["all_to_all"]),
    ("P", "I", ["all_reduce"], []),
    ("P", "R", ["all_reduce"], ["all_reduce"]),
    ("P", "S(0)", ["reduce_scatter"], ["all_gather"]),
    ("I", "P", [], []),
    ("R", "P", [], []),
    ("S(0)", "P", [], []),
]


def identity(x):
    return x


@pytest.mark.parametrize(("source", "target", "forward", "backward"), TABLE)
def test_each_step_makes_the_collectives_of_the_table(source, target, forward, backward):
    mesh = sl.Mesh.simulated({"a": 3})
    _, plan = agrees(identity, mesh, (randn(5, 4), f"a: {source}"), out_types=f"a: {target}")
    assert (kinds(plan, "forward"), kinds(plan, "backward")) == (forward, backward)


def test_bytes_are_what_a_rank_sends_on_a_ring():
    def sent(source, target):
        x = sl.shard(torch.empty(8, 16, device="meta"), f"a: {source}", sl.Mesh.abstract({"a": 4}))
        return sl.shard_fn(identity, out_types=f"a: {target}").plan(x).collectives[0].bytes

    assert [sent("P", "I"), sent("S(0)", "I"), sent("P", "S(0)"), sent("S(0)", "S(1)")] == [768, 384, 384, 96]


def test_a_change_slices_before_it_gathers():
    mesh = sl.Mesh.simulated({"a": 2, "b": 4})
    _, plan = agrees(identity, mesh, (randn(8, 8), "<a: S(0)>"), out_types="<a: I, b: S(1)>")
    assert plan.collectives[0].bytes == 4 * 2 * 8


def test_an_axis_of_size_one_costs_nothing():
    _, plan = agrees(identity, sl.Mesh.simulated({"a": 1}), (randn(4, 4), "a: P"), out_types="a: S(1)")
    assert not plan.collectives
    assert " = " not in plan.code


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("a: S(0), one: S(0)", "one: S(0), a: S(0)"),
        ("one: S(0), a: S(0)", "one: I, a: S(0)"),
        ("one: P, a: S(0)", "one: S(0), a: S(0)"),
        ("one: S(0, blocks=2), a: S(0)", "one: S(0), a: S(0)"),
    ],
)
def test_a_split_over_one_rank_enters_and_leaves_a_nest_without_moving_the_others(source, target):
    _, plan = agrees(identity, sl.Mesh.simulated({"a": 3, "one": 1}), (randn(8, 4), source), out_types=target)
    assert not plan.collectives


@st.composite
def reshards(draw):
    shape = {axis: draw(st.integers(1, 3)) for axis in "abc"[: draw(st.integers(1, 3))]}
    sizes = draw(st.lists(st.sampled_from([0, 1, 2, 3, 5, 6, 12, 24]), max_size=3))
    splits = [f"S({d}{b})" for d in range(len(sizes)) for b in ("", "", "", ", blocks=2", ", blocks=(2, 1)")]
    placements = st.sampled_from(["I", "R", "P", *splits])
    types = [", ".join(f"{axis}: {draw(placements)}" for axis in draw(st.permutations(list(shape)))) for _ in "st"]
    return shape, sizes, *types


def with_real_terms(x):
    """`x` with its pending sums spread over the ranks, so that no rank's term is zero."""
    grid, shards = x.mesh.backend.shape, [shard.detach().clone() for shard in x.shards]
    for axis in (axis for axis in x.type if str(x.type[axis]) == "P"):
        for first, *others in grid.groups([axis]):
            for step, other in enumerate(others, 1):
                shards[first] -= step
                shards[other] += step
    return sl.from_local([shard.requires_grad_() for shard in shards], x.type, x.mesh)


@settings(max_examples=400)
@given(reshards(), st.booleans())
def test_every_reshard_gives_each_rank_its_chunk_and_the_right_gradient(case, traced):
    shape, sizes, source, target = case
    mesh, whole, cotangent = sl.Mesh.simulated(shape), randn(*sizes), randn(*sizes, seed=1).detach()
    try:
        x, expected = with_real_terms(sl.shard(whole, source, mesh)), sl.shard(whole, target, mesh)
    except sl.ShardTypeError as error:
        assert "do not divide" in str(error)
        return
    y = sl.shard_fn(identity, out_types=target)(x) if traced else sl.reshard(x, target)
    assert y.type == expected.type
    torch.testing.assert_close(y.full(), whole)
    if "P" not in target:
        torch.testing.assert_close(y.shards, expected.shards)
    y.backward(with_real_terms(sl.shard(cotangent, y.cotangent(y.shards).type, mesh)))
    torch.testing.assert_close(x.grad.full(), cotangent)
    if "R" not in source:
        torch.testing.assert_close(x.grad.shards, sl.shard(cotangent, x.grad.type, mesh).shards)


def reshard_between_all_layouts(sizes):
    mesh = sl.Mesh.distributed({"a": 2, "b": -1})
    layouts = ["a: I, b: P", "a: P, b: R", "a: S(0), b: S(0)", "b: S(0), a: S(0)", "a: S(1), b: S(0)"]
    layouts += ["a: P, b: P", "a: S(1), b: S(1)", "a: R, b: S(1, blocks=(2, 1))"]
    groups = {("a",): (mesh.rank % 2, mesh.rank % 2 + 2), ("b",): (mesh.rank // 2 * 2, mesh.rank // 2 * 2 + 1)}
    checked = 0
    for source, target in itertools.permutations(layouts, 2):
        _, plan = agrees(identity, mesh, (randn(*sizes), source), out_types=target)
        x, fn = sl.shard(randn(*sizes), source, mesh), sl.shard_fn(identity, out_types=target)
        with counting() as calls:
            fn(x).backward(torch.ones(sizes, dtype=torch.float64))
        planned = [(c.kind, groups.get(c.axes, (0, 1, 2, 3))) for c in plan.collectives]
        assert [(call.kind, call.ranks) for call in calls] == planned, (source, target)
        checked += len(planned)
    return checked


@pytest.mark.parametrize("sizes", [(4, 12), (1, 3)])
def test_real_ranks_reshard_rightly_with_exactly_the_calls_of_the_plan(ranks, sizes):
    assert min(ranks.run(reshard_between_all_layouts, sizes)) > 100


def move_every_dtype():
    mesh, moved = sl.Mesh.distributed({"a": 4}), collections.Counter()
    for dtype in (torch.bool, torch.int8, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64):
        whole = (torch.arange(15).view(5, 3) % 3).to(dtype)
        for source, target in [("S(0)", "I"), ("S(0)", "S(1)"), ("P", "I"), ("P", "S(1)")]:
            y = sl.reshard(sl.shard(whole, f"a: {source}", mesh), f"a: {target}").full()
            moved[y.dtype == dtype and torch.equal(y.to(torch.complex64), whole.to(torch.complex64))] += 1
    return moved


def test_real_ranks_move_dtypes_that_gloo_lacks(ranks):
    assert ranks.run(move_every_dtype) == [{True: 24}] * 4

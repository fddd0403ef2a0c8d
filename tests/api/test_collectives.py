"""The named collectives and `reinterpret`, in values and gradients."""

import pytest
import torch

import shardlang as sl
from tests.ranks import counting
from tests.reference import randn

SHAPE = {"a": 2, "b": 2}


def everyone(value):
    return lambda xs: [value(xs)] * len(xs)


def exchanged(split, concat):
    return lambda xs: [torch.cat([x.chunk(len(xs), split)[i] for x in xs], concat) for i in range(len(xs))]


# Each collective, what it does to a group's pieces, and whether its result is one value for the group.
CASES = {
    "sum": (lambda x, a: sl.all_reduce(x, a), everyone(sum), True),
    "mean": (lambda x, a: sl.all_reduce(x, a, op="mean"), everyone(lambda xs: sum(xs) / len(xs)), True),
    "max": (lambda x, a: sl.all_reduce(x, a, op="max"), everyone(lambda xs: torch.stack(xs).amax(0)), True),
    "min": (lambda x, a: sl.all_reduce(x, a, op="min"), everyone(lambda xs: torch.stack(xs).amin(0)), True),
    "gather": (lambda x, a: sl.all_gather(x, a, -1), everyone(lambda xs: torch.cat(xs, -1)), True),
    "scatter": (lambda x, a: sl.reduce_scatter(x, a, 1), lambda xs: sum(xs).chunk(len(xs), 1), False),
    "all_to_all": (lambda x, a: sl.all_to_all(x, a, 0, 1), exchanged(0, 1), False),
    "all_to_all_in_place": (lambda x, a: sl.all_to_all(x, a, 1, 1), exchanged(1, 1), False),
    "ppermute": (
        lambda x, a: sl.ppermute(x, a, [(0, 1)]),
        lambda xs: [xs[0] * (i == 1) + x * 0 for i, x in enumerate(xs)],
        False,
    ),
}
GROUPS = {"b": [[0, 1], [2, 3]], ("a", "b"): [[0, 1, 2, 3]], ("b", "a"): [[0, 2, 1, 3]], "absent": [[0], [1], [2], [3]]}


def run_case(name, axis, mesh):
    collective, reference, whole = CASES[name]
    # Rounding makes ties, which share the gradient of a maximum.
    pieces = [randn(4, 8, seed=rank).detach().round().requires_grad_() for rank in range(4)]
    expected, loss = {}, 0
    for group in GROUPS[axis]:
        results = reference([pieces[rank] for rank in group])
        expected.update(zip(group, results))
        loss = loss + sum(y.sin().sum() for y in results[: 1 if whole else None])
    loss.backward()
    local = range(4) if mesh.backend.lock_step else [mesh.rank]
    x = sl.from_local([pieces[rank].detach().requires_grad_() for rank in local], "a: V, b: V", mesh)

    @sl.shard_fn
    def fn(x):
        y = collective(x, axis)
        return y.detach(), y.sin().sum()

    with counting() as calls:
        y, total = fn(x)
        total.backward()
    torch.testing.assert_close(y.shards, [expected[rank] for rank in local])
    torch.testing.assert_close(x.grad.shards, [pieces[rank].grad for rank in local])
    return [call.kind for call in calls], [c.kind.replace("ppermute", "all_to_all") for c in fn.plan(x).collectives]


@pytest.mark.parametrize("axis", GROUPS)
@pytest.mark.parametrize("name", CASES)
def test_a_named_collective_has_the_right_value_and_gradient(name, axis):
    if (name, axis) == ("ppermute", "absent"):
        with pytest.raises(sl.ShardTypeError, match="names rank 1, but absent has ranks 0 to 0"):
            run_case(name, axis, sl.Mesh.simulated(SHAPE))
    else:
        assert bool(run_case(name, axis, sl.Mesh.simulated(SHAPE))[1]) == (axis != "absent")


def run_all_cases():
    return [run_case(name, axis, sl.Mesh.distributed(SHAPE)) for name in CASES for axis in ("b", ("b", "a"))]


def test_real_ranks_run_the_named_collectives_as_planned(ranks):
    for results in ranks.run(run_all_cases):
        assert all(called == planned for called, planned in results)


def extremes_with_nan():
    mesh = sl.Mesh.distributed({"a": 4})
    piece = torch.tensor([-1.0 - mesh.rank, float("nan") if mesh.rank == 2 else 0, -torch.inf], dtype=torch.bfloat16)
    return [str(sl.all_reduce(sl.from_local(piece, "a: V", mesh), "a", op).local.tolist()) for op in ("max", "min")]


def test_a_nan_on_one_real_rank_wins_a_maximum(ranks):
    assert ranks.run(extremes_with_nan) == [["[-1.0, nan, -inf]", "[-4.0, nan, -inf]"]] * 4


def test_axis_index_and_size_describe_the_rank():
    with sl.Mesh.simulated({"a": 2, "b": 3}):
        index = sl.shard_fn(lambda: sl.axis_index(("B", "a")) * sl.axis_size("b") + sl.axis_index("absent"))()
        assert (str(index.type), [s.item() for s in index.shards]) == ("<a: V, b: V>", [0, 6, 12, 3, 9, 15])
        assert (sl.axis_size(("a", "b")), sl.axis_size("absent")) == (6, 1)


def test_without_a_mesh_collectives_act_on_one_rank():
    x = torch.arange(3.0)
    assert all(torch.equal(CASES[name][0](x[None], "a"), x[None]) for name in CASES if name != "ppermute")
    assert (sl.ppermute(x, "a", []).tolist(), sl.axis_index("a").item(), sl.axis_size("a")) == ([0, 0, 0], 0, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v, s: sl.all_reduce(s, "a"), r"got <a: S\(0\)>(.|\n)*sl.reshard"),
        (lambda v, s: sl.all_reduce(v, "a", "avg"), "'sum', 'mean', 'max', 'min'"),
        (lambda v, s: sl.all_reduce(v, 0), "does not name mesh axes"),
        (lambda v, s: sl.all_reduce(v, ("a", "A")), "twice"),
        (lambda v, s: sl.all_gather(v, "a", 1), "no dimension 1"),
        (lambda v, s: sl.all_gather(v, "a"), "pieces of equal shape"),
        (lambda v, s: sl.ppermute(v, "a", [(0, 1)]), "pieces of equal shape"),
        (lambda v, s: sl.ppermute(v, "a", [(0, 1), (1, 1)]), "receives twice"),
        (lambda v, s: sl.ppermute(v, "a", [1, 0]), r"\(from, to\) pairs"),
        (lambda v, s: sl.reshard(v, "a: R"), "all_reduce"),
        (lambda v, s: sl.reshard(s, "a: V"), "sl.reinterpret"),
        (lambda v, s: sl.reinterpret(v, "a: I"), "cannot read <a: V> as <a: I>"),
        (lambda v, s: sl.reinterpret(v, "a: S(0)"), "needs the global size"),
        (lambda v, s: sl.reinterpret(v, "a: S(0)", size=7), "the chunk rule gives it 4 of 7"),
    ],
)
@pytest.mark.parametrize("traced", [False, True])
def test_a_misused_collective_is_refused(call, message, traced):
    mesh = sl.Mesh.simulated({"a": 2})
    v, s = sl.from_local([torch.ones(3), torch.ones(2)], "a: V", mesh), sl.shard(torch.ones(4), "a: S(0)", mesh)
    with pytest.raises(sl.ShardTypeError, match=message):
        (sl.shard_fn(call) if traced else call)(v, s)


def test_reinterpret_goes_to_pieces_and_back():
    mesh, whole = sl.Mesh.simulated({"a": 2}), randn(5)
    x, w = sl.shard(whole, "a: S(0)", mesh), sl.shard(randn(1), "", mesh)

    @sl.shard_fn
    def fn(x, w):
        piece = sl.reinterpret(x, "a: V") * sl.reinterpret(w, "a: V")
        return sl.reinterpret(piece, "a: S(0)", size=5), sl.reinterpret(piece.sum(), "a: P")

    joined, total = fn(x, w)
    torch.testing.assert_close((joined.full(), total.full()), (whole * randn(1), (whole * randn(1)).sum()))
    total.backward()
    torch.testing.assert_close(w.grad.shards, [whole.sum()[None]] * 2)
    assert str(sl.reinterpret(sl.reinterpret(w, "a: V"), "a: P").type) == "<a: P>"

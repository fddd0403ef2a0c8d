"""`shard`, `from_local`, and what a `Sharded` does outside a `shard_fn`."""

import pytest
import torch

import shardlang as sl
from tests.ranks import counting
from tests.reference import randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


def test_shard_copies_and_describes_its_value():
    whole = randn(3, 4, 5)
    x = sl.shard(whole, "<tp: S(-1)>", MESH)
    assert (x.shape, x.dtype, x.mesh, x.requires_grad) == ((3, 4, 5), torch.float64, MESH, True)
    assert (str(x.type["TP"]), sl.Type(str(x.type))) == ("S(2)", x.type)
    assert all(shard.is_leaf for shard in x.shards)
    assert len({t.untyped_storage().data_ptr() for t in [whole, *x.shards]}) == 5


def test_shard_keeps_a_tied_tensor_tied():
    w = randn(4)
    tree = sl.shard({"a": w, "b": [w, 3]}, "tp: S(0)", MESH)
    assert tree["a"] is tree["b"][0] and tree["b"][1] == 3
    with pytest.raises(sl.ShardTypeError, match="one trainable tensor"):
        sl.shard([w, w], ["tp: S(0)", "tp: I"], MESH)


@pytest.mark.parametrize(("type", "dual"), [("I", "I"), ("R", "P"), ("P", "R"), ("S(0)", "S(0)")])
def test_backward_seeds_the_cotangent_of_the_results_type(type, dual):
    x = sl.shard(torch.tensor([3.0], requires_grad=True), f"tp: {type}", MESH)
    sl.shard_fn(lambda x: x * x, out_types=f"dp: {type}, tp: {type}")(x).backward()
    assert (str(x.grad.type["tp"]), x.grad.full().item()) == (dual, 6)


def test_full_is_differentiable():
    x = sl.shard(randn(5), "tp: S(0)", MESH)
    x.full().square().sum().backward()
    torch.testing.assert_close(x.grad.shards, (x * 2).shards)


def test_operators_work_where_they_need_no_communication():
    whole = randn(4, 2)
    x, p = sl.shard(whole, "tp: S(0)", MESH), sl.shard(whole, "tp: P", MESH)
    torch.testing.assert_close(
        ((2 - x) * x / 3 + whole * x - 1 / -x).full(), (2 - whole) * whole / 3 + whole**2 + 1 / whole
    )
    assert str((p + p * 2).type["tp"]) == "P"
    torch.testing.assert_close((p + p * 2).full(), 3 * whole)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x, p, v: p.item(), "never communicates"),
        (lambda x, p, v: v.item(), r"\.shards"),
        (lambda x, p, v: v.full(), "no whole"),
        (lambda x, p, v: x.local, r"\.shards"),
        (lambda x, p, v: x.backward(), "needs a gradient"),
        (lambda x, p, v: x.backward(torch.ones(3)), "does not fit"),
        (lambda x, p, v: sl.local_tensors([p]), "stepped wrongly"),
        (lambda x, p, v: sl.local_tensors(sl.reshard(x, "tp: R")), "stepped wrongly"),
        (lambda x, p, v: sl.reshard(iter([x]), "tp: I"), "pytrees of them, but got a list_iterator"),
        (lambda x, p, v: sl.reshard(torch.nn.Linear(2, 2), "tp: S(0)", MESH), r"(?s)got a Linear.*state_dict"),
        (lambda x, p, v: sl.shard(torch.ones(4), "dp: V", MESH), "nothing says how to cut"),
        (lambda x, p, v: sl.shard(torch.ones(4), "dp: I"), "No mesh is in force"),
        (lambda x, p, v: sl.from_local(torch.ones(4), "dp: V", MESH), "a list of 4 tensors"),
        (lambda x, p, v: sl.from_local([torch.full((1,), r) for r in range(4)], "dp: V", MESH), "ranks 0 and 1 differ"),
        (lambda x, p, v: sl.from_local([torch.ones(r) for r in range(4)], "dp: P, tp: P", MESH), "do not fit"),
        (lambda x, p, v: sl.from_local([torch.ones(2)] * 4, "tp: S(0)", MESH, shape=[5]), "chunk rule gives 3, 2"),
    ],
)
def test_a_misused_value_is_refused(action, message):
    x, p = sl.shard(randn(4), "tp: S(0)", MESH), sl.shard(randn(1), "tp: P", MESH)
    with pytest.raises(sl.ShardTypeError, match=message):
        action(x, p, sl.from_local([torch.ones(())] * 4, "dp: V", MESH))


def test_a_tensor_that_is_listed_for_two_replicas_gets_its_gradient_and_its_step_once():
    a, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    x = sl.from_local([a, a, b, b], "dp: V", MESH)
    sl.shard_fn(lambda x: x.sum())(x).backward()
    assert a.grad.tolist() == b.grad.tolist() == [1, 1]
    torch.optim.SGD(sl.local_tensors(x), lr=0.25).step()
    assert [shard.tolist() for shard in x.shards] == [[0.75, 0.75]] * 4


def from_uneven_chunks(sizes):
    mesh = sl.Mesh.distributed({"dp": 4})
    try:
        x = sl.from_local(torch.full((sizes[mesh.rank], 2), mesh.rank), "dp: S(0)", mesh)
    except sl.ShardTypeError as error:
        return "chunk rule" in str(error)
    with counting() as calls:
        repr(x)
    return tuple(x.shape), x.full()[:, 0].tolist(), calls


def test_real_ranks_work_out_an_uneven_global_shape_or_all_refuse_it(ranks):
    assert ranks.run(from_uneven_chunks, [2, 2, 1, 0]) == [((5, 2), [0, 0, 1, 1, 2], [])] * 4
    assert ranks.run(from_uneven_chunks, [2, 2, 0, 1]) == [True] * 4

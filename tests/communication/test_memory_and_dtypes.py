"""Traced programs on real ranks, where collectives are particular about memory and dtypes."""

import torch

import shardlang as sl
from tests.reference import agrees, randn

PROGRAMS = [
    lambda x, w: (x @ w).T[::2].tanh(),
    lambda x, w: (x @ w)[:, :1].expand(-1, 3).sin(),
    lambda x, w: (pending := x @ w).tanh() + sl.reshard(pending * 2, "<tp: S(0)>"),
    # One incoming gradient, expanded from a scalar, goes to a reduction and to another consumer.
    lambda x, w: (sl.reshard(whole := (x @ w).tanh(), "<tp: R>") + whole.T.T).sum(),
]


def reduce_views_and_shared_buffers():
    mesh = sl.Mesh.distributed({"tp": 4})
    for program in PROGRAMS:
        agrees(program, mesh, (randn(3, 5), "<tp: S(1)>"), (randn(5, 4), "<tp: S(0)>"))
    x = sl.from_local(torch.ones(3, 2).T, "<tp: V>", mesh)
    assert sl.all_reduce(x, "tp").local.eq(4).all() and x.local.eq(1).all()


def test_a_reduction_corrupts_no_view_no_argument_and_no_shared_gradient(ranks):
    ranks.run(reduce_views_and_shared_buffers, timeout=90)


def move_awkward_dtypes():
    mesh = sl.Mesh.distributed({"tp": 4})
    for dtype in (torch.int16, torch.float8_e4m3fn, torch.bool):
        whole = torch.arange(15).reshape(5, 3).to(dtype)
        x = sl.shard(whole, "<tp: S(0)>", mesh)
        assert torch.equal(sl.reshard(x, "<tp: S(1)>").full().float(), whole.float())
    counts = sl.from_local(torch.tensor(torch.distributed.get_rank()), "<tp: V>", mesh)
    assert sl.all_reduce(counts, "tp", op="mean").item() == 1.5


def test_uneven_shards_move_in_dtypes_that_gloo_rejects_and_integers_are_averaged(ranks):
    ranks.run(move_awkward_dtypes, timeout=90)

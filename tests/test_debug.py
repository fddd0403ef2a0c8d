"""`sl.debug.print` prints whole values in every call, once and in order."""

import contextlib
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.reference import randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


def printed(function, *args):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        function(*args)
    return out.getvalue().replace(", device='cuda:0'", "").splitlines()


def block(x, w):
    sl.debug.print("weight {} of {}", w.sum(0).round(decimals=3), w.shape)
    y = (x @ w).tanh()
    sl.debug.print("mean {mean:.4f}, {0[tag]}", {"tag": "first"}, mean=y.mean())
    return y @ w.T


def step(x, w, reentrant=False):
    sl.debug.print("start")
    loss = checkpoint(block, x, w, use_reentrant=reentrant).square().sum()
    sl.debug.print("loss {:.4f}, unused {}", loss, (x > 0).sum(1))
    return loss


def check_prints(kind, **options):
    mesh, fn = getattr(sl.Mesh, kind)({"dp": 2, "tp": 2}), sl.shard_fn(step, **options)
    for seed in (0, 1):
        x, w = randn(3, 4, seed=seed), randn(4, 2)
        args = sl.shard(x, "<dp: S(0)>", mesh), sl.shard(w, "<tp: S(1)>", mesh)
        expected = printed(lambda: step(x, w).backward())  # noqa: B023
        assert len(expected) == 4
        assert printed(lambda: fn(*args).backward()) == expected * (mesh.backend.ranks[0] == 0)  # noqa: B023
        torch.testing.assert_close((args[0].grad.full(), args[1].grad.full()), (x.grad, w.grad))
    assert printed(fn.plan, *args) == []


@pytest.mark.parametrize("options", [{}, {"compile": True}], ids=["eager", "compiled"])
def test_each_call_prints_what_one_device_does_and_recomputation_nothing(options):
    # Inductor would take half a minute.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        check_prints("simulated", **options)


def test_only_the_first_real_rank_prints(ranks):
    ranks.run(check_prints, "distributed")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_call_does_not_print_again(reentrant):
    fn, x, w = sl.shard_fn(block), sl.shard(randn(3, 4), "<dp: S(0)>", MESH), sl.shard(randn(4, 2), "<>", MESH)
    assert len(printed(lambda: checkpoint(fn, x, w, use_reentrant=reentrant).sum().backward())) == 2


def test_a_print_adds_only_its_own_forward_collectives():
    def loss(x, shows):
        if shows:
            sl.debug.print("{}", x)
        return x.square().sum()

    x = sl.shard(randn(4), "<dp: S(0)>", MESH)
    (added, *others), before = (sl.shard_fn(loss).plan(x, shows).collectives for shows in (True, False))
    assert others == before and (added.kind, added.reason) == ("all_gather", "sl.debug.print: <dp: S(0)> to <dp: I>")
    sl.shard_fn(lambda x: sl.debug.print("{}", x), collectives="explicit").plan(x)


def test_each_piece_is_printed_after_its_rank_inside_and_outside_a_function():
    pieces = sl.reinterpret(sl.shard(torch.arange(6).view(3, 2), "<dp: S(0), tp: S(1)>", MESH), "<dp: V>")
    expected = ["[dp=0] tensor([1, 5])", "[dp=1] tensor([9])"]

    def show(x):
        sl.debug.print("{}", x.sum(1))

    assert printed(sl.shard_fn(show), pieces) == printed(show, pieces) == expected


def test_under_vmap_the_batch_is_printed():
    fn = sl.shard_fn(torch.vmap(lambda x: sl.debug.print("{}", x.sum()) or x))
    assert printed(fn, sl.shard(torch.ones(2, 3).long(), "<dp: S(0)>", MESH)) == ["tensor([3, 3])"]


def test_text_stays_text():
    text = "\"'''\\n); raise SystemExit  # from 0 {{}} {}"
    fn = sl.shard_fn(lambda x: sl.debug.print(text, "{0}\x00"))
    x = sl.shard(randn(2), "<>", MESH)
    assert printed(fn, x) == [text.format("{0}\x00")] and "SystemExit" not in fn.plan(x).code


@pytest.mark.parametrize("text", ["{} {}", "{loss}", "{:.3f}", "{0.nothing}", "{", torch.ones(1)])
def test_a_format_that_cannot_be_filled_is_refused_before_anything_runs(text):
    with pytest.raises(sl.ShardTypeError, match=r"test_debug.py:\d+"):
        sl.shard_fn(lambda x: sl.debug.print(text, x)).plan(sl.shard(randn(2), "<>", MESH))

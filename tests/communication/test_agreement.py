"""Ranks that disagree are refused without being asked to check, and ranks that agree are left alone."""

import contextlib
import inspect
import itertools
import time

import pytest
import torch
import torch.distributed as dist

import shardlang as sl
from shardlang.communication import rendezvous
from shardlang.communication.checksums import are_close, sketch, tolerances
from tests.ranks import counting

TIMEOUT = 3
_meshes = itertools.count()


def new_mesh(shape=None, timeout=100, **options):
    """A mesh whose groups have run nothing yet, because no other has its time-out."""
    dist.barrier()
    return sl.Mesh.distributed(shape or {"dp": 4}, timeout=timeout + next(_meshes) / 1000, **options)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(
        torch.get_default_device()
    )


def refusal(function, *args):
    with pytest.raises(sl.ShardTypeError) as caught:
        function(*args)
    return str(caught.value)


@sl.shard_fn
def local_loss(x: "<dp: V>", w: "<dp: R>"):
    return (x @ w).square().sum()


@sl.shard_fn
def global_loss(x: "<dp: S(0)>", w):
    return (x @ w).square().mean()


def heads_in_another_order(kind):
    """Each process walks a set of names in an order of its own, as string hashes make it."""
    mesh = new_mesh()
    names = ["a", "b"] if mesh.rank != 1 else ["b", "a"]
    whole = {name: randn(4, 4, seed=seed).requires_grad_(kind != "metrics") for seed, name in enumerate("ab")}
    heads = sl.shard(whole, "<dp: S(0)>" if kind in ("split", "closed over") else "<>", mesh)

    @sl.shard_fn
    def loss(x: "<dp: V>", given):
        if kind == "metrics":
            return {name: sl.all_reduce((x @ given[name]).sum(), "dp") for name in names}
        return sum((x @ sl.reshard((given or heads)[name], "<dp: R>")).square().sum() * ord(name) for name in names)

    with mesh:
        message = refusal(lambda: loss(randn(2, 4, seed=mesh.rank), {} if kind == "closed over" else heads).backward())
    assert "ranks 0 and 1 do not match" in message and "sorted(" in message
    assert all(head.grad is None for head in heads.values())


@pytest.mark.parametrize("kind", ["whole", "split", "closed over", "metrics"])
def test_a_set_walked_in_another_order_is_refused_on_every_rank(ranks, kind):
    ranks.run(heads_in_another_order, kind)


def seeded_by_rank():
    mesh = new_mesh()
    torch.manual_seed(mesh.rank)
    model = sl.parallelize(torch.nn.Linear(3, 2), inputs={"input": "<dp: V>"}, mesh=mesh)
    x = randn(2, 3)
    message = refusal(lambda: model(x).sum().backward())
    assert "The parameter weight is taken as whole along 'dp'" in message and "sl.broadcast_" in message
    sl.broadcast_(model)
    model(x).sum().backward()
    torch.testing.assert_close(model.bias.grad.full(), torch.full((2,), 8.0))


def test_a_module_seeded_by_rank_is_refused_by_the_first_step_until_it_is_broadcast(ranks):
    ranks.run(seeded_by_rank)


def own_batch_typed_as_split(rows, how):
    with new_mesh() as mesh:
        message = refusal(global_loss, randn(rows[mesh.rank], 3, seed=int(mesh.rank == 3)), randn(3, 2))
    assert message.startswith(f"The argument x of global_loss() is taken as whole along 'dp', but {how}")
    assert "sl.from_local" in message and "<dp: V>" in message and "test_agreement.py" in message


@pytest.mark.parametrize(("rows", "how"), [([4] * 4, "its values differ"), ([4, 4, 4, 8], "is float32[4, 3] and")])
def test_each_ranks_own_batch_is_refused_for_a_split_input(ranks, rows, how):
    ranks.run(own_batch_typed_as_split, rows, how)


def whole_on_one_axis_of_two():
    total = sl.shard_fn(lambda x, w: (x * w).sum())
    with new_mesh({"dp": 2, "tp": 2}) as mesh:
        x, w = sl.shard(randn(4, 4), "<dp: S(0), tp: S(1)>"), sl.shard(randn(4), "<tp: S(0)>")
        assert [c.axes for c in total.plan(x, w).collectives] == [("dp", "tp")]
        torch.testing.assert_close(total(x, w).full(), (randn(4, 4) * randn(4)).sum())
        w.local.add_(mesh.rank == 3)
        assert "whole along 'dp', but its values differ on ranks 1 and 3" in refusal(total, x, w)


def test_a_group_of_several_axes_compares_a_value_only_along_those_that_replicate_it(ranks):
    ranks.run(whole_on_one_axis_of_two)


def checked_steps(check_ranks):
    mesh = new_mesh(check_ranks=check_ranks)
    w, checks = randn(3, 2).requires_grad_(), mesh.backend.groups["dp",].agreement._rendezvous
    checked = []
    for step in range(1, 18):
        before = checks.completed
        # Rank 2 traces again in most steps, and rank 0 also runs a forward of its own.
        with mesh, counting() as calls:
            loss = local_loss(randn(1 + step // 2 * (mesh.rank == 2), 3), w)
            if mesh.rank == 0:
                local_loss(randn(1, 3), randn(3, 2, seed=step).requires_grad_())
            loss.backward()
        assert [call.kind for call in calls] == ["all_reduce"]
        checked += [step] * (checks.completed - before)
    return checked


@pytest.mark.filterwarnings("ignore:local_loss")
@pytest.mark.parametrize(("check_ranks", "steps"), [(None, [1, 2, 4, 8, 16]), (False, [])])
def test_checks_thin_out_follow_collectives_rather_than_calls_and_are_not_collectives(ranks, check_ranks, steps):
    assert ranks.run(checked_steps, check_ranks) == [steps] * 4


def ragged_forwards_before_their_backwards():
    with new_mesh() as mesh:
        for step, rows in enumerate([1, 2, 1 + (mesh.rank == 1)]):
            w = randn(3, 2, seed=step).requires_grad_()
            for loss in [local_loss(randn(rows, 3), w) for _ in range(3)]:
                loss.backward()
    return w.grad


@pytest.mark.filterwarnings("ignore:local_loss")
def test_a_check_never_compares_the_weights_of_different_steps(ranks):
    w = randn(3, 2, seed=2).requires_grad_()
    sum(3 * (randn(rows, 3) @ w).square().sum() for rows in (1, 2, 1, 1)).backward()
    torch.testing.assert_close(ranks.run(ragged_forwards_before_their_backwards), [w.grad] * 4)


def drifting_replicas():
    with new_mesh() as mesh:
        w = (randn(3, 2) * (1 + 1e-6 * mesh.rank)).requires_grad_()
        local_loss(randn(2, 3), w).backward()
        w = (randn(3, 2) * (1 + 1e-2 * mesh.rank)).requires_grad_()
        assert "its values differ" in refusal(local_loss(randn(2, 3), w).backward)


def test_replicas_may_differ_by_rounding_and_no_more(ranks):
    ranks.run(drifting_replicas)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64, torch.bool], ids=str)
def test_a_sketch_tells_apart_tensors_with_the_same_elements_in_another_order(dtype):
    x = (randn(600_000) * 3).round().to(dtype)

    def same(a, b):
        return are_close(sketch(a), sketch(b), *tolerances(a, 0))

    assert same(x, x.clone()) and same(x.view(1000, 600).T, x.view(1000, 600).T.contiguous())
    assert not same(x, x.flip(0)) and not same(x[: 1 << 19], x[: 1 << 19].roll(1 << 18))


def test_a_sketch_sees_past_infinities_and_into_large_integers():
    mask = torch.tensor([0.0, -torch.inf, torch.finfo(torch.float32).min, torch.nan, 1.0])
    seed = torch.tensor([2**62])
    for x, other in ((mask, mask * 2), (mask, mask.flip(0)), (seed, seed + 1)):
        assert are_close(sketch(x), sketch(x.clone()), *tolerances(x, 0))
        assert not are_close(sketch(x), sketch(other), *tolerances(x, 0))


def steady(mesh):
    """A step that has run often enough for the next three to go unchecked."""
    w = randn(3, 2).requires_grad_()
    for _ in range(4):
        local_loss(sl.from_local(randn(2, 3), "<dp: V>", mesh), w).backward()
    return lambda: local_loss(sl.from_local(randn(2, 3), "<dp: V>", mesh), w).backward()


ALONE = {
    "full": lambda x: x.full(),
    "tensor op": lambda x: x.norm(),
    "named collective": lambda x: sl.all_reduce(sl.reinterpret(x, "<dp: V>"), "dp"),
    "move": lambda x: sl.reshard(x, "<>", sl.Mesh.distributed({"other": 4})),
    "from_local": lambda x: sl.from_local(x.local, "<dp: S(0)>", x.mesh),
    "broadcast_": lambda x: sl.broadcast_(x.local, mesh=x.mesh),
    "clip_grad_norm_": lambda x: sl.clip_grad_norm_(x, 1.0),
}


def rank_zero_alone_beside_another_op(large):
    sl.Mesh.distributed({"other": 4})
    with a_large_job(large):
        mesh = new_mesh()
        x = sl.shard(randn(8, 2), "<dp: S(0)>", mesh)
        x.full()
        for name, alone in ALONE.items():
            with pytest.raises(sl.ShardTypeError) as caught:
                if mesh.rank == 0:
                    alone(x)
                x.full()
            assert f"test_agreement.py:{alone.__code__.co_firstlineno}" in str(caught.value) or name == "full"
            assert "if rank == 0:" in str(caught.value)
        with counting() as calls:
            torch.testing.assert_close(x.full(), randn(8, 2))
        assert len(calls) == 1 + large


@contextlib.contextmanager
def a_large_job(large):
    with pytest.MonkeyPatch.context() as patch:
        if large:
            patch.setattr(rendezvous, "PROCESSES_ON_THE_STORE", 2)
        yield


@pytest.mark.parametrize("large", [False, True])
def test_an_op_of_one_rank_never_pairs_with_the_next_op_of_the_others(ranks, large):
    ranks.run(rank_zero_alone_beside_another_op, large)


def rank_zero_alone_beside_a_step(large):
    with a_large_job(large):
        steady(new_mesh())
        mesh = new_mesh(timeout=TIMEOUT)
        step, pending = steady(mesh), sl.shard(randn(3, 2), "<dp: P>", mesh)
    start, line = time.monotonic(), inspect.currentframe().f_lineno + 3
    with pytest.raises((sl.ShardTypeError, RuntimeError)) as caught:
        if mesh.rank == 0:
            pending.full()  # The very all-reduce that the step has.
        step()
    assert time.monotonic() - start < 5 * TIMEOUT
    assert (f"test_agreement.py:{line}" in str(caught.value)) == (mesh.rank == 0)


@pytest.mark.parametrize("large", [False, True])
def test_an_op_of_one_rank_never_pairs_with_an_unchecked_collective_of_the_others(ranks, large):
    ranks.run(rank_zero_alone_beside_a_step, large)


def in_both_branches():
    mesh = new_mesh()
    x = sl.shard(randn(8).requires_grad_(), "<dp: S(0)>", mesh)

    def with_an_early_return():
        if mesh.rank:
            return x.full()
        with torch.no_grad():
            return x.full()

    if mesh.rank == 0:  # noqa: SIM108
        whole = x.full().detach()
    else:
        whole = x.full()
    torch.testing.assert_close([whole, with_an_early_return()], [randn(8)] * 2)


def test_ranks_may_make_one_collective_from_the_two_branches_of_an_if(ranks):
    ranks.run(in_both_branches)


def one_batch_more(check_ranks, folder):
    mesh = new_mesh(timeout=100 if check_ranks else TIMEOUT, check_ranks=check_ranks)
    model = sl.shard_module(torch.nn.Linear(3, 2), mesh=mesh)
    step = steady(mesh)
    with pytest.raises(sl.ShardTypeError if check_ranks or mesh.rank != 1 else RuntimeError):
        if mesh.rank == 1:
            step()
        model.save_checkpoint(folder)


@pytest.mark.parametrize("check_ranks", [True, None])
def test_a_rank_with_one_batch_more_while_the_others_save_is_an_error(ranks, check_ranks, tmp_path):
    ranks.run(one_batch_more, check_ranks, tmp_path)
    assert not list(tmp_path.glob("*/.metadata"))


def unchecked():
    with new_mesh(check_ranks=False) as mesh:
        x = sl.shard(randn(8), "<dp: S(0)>")
        global_loss(randn(4, 3, seed=mesh.rank), randn(3, 2))
        for alone in ("full", "tensor op", "named collective", "from_local", "broadcast_"):
            ALONE[alone](x)
    return mesh.backend.groups["dp",].agreement._rendezvous.completed


def test_false_turns_every_check_off(ranks):
    assert ranks.run(unchecked) == [0] * 4

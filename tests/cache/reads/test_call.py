"""Calls that read values: which trace runs, how often each collective does, and what ranks that branch apart get."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.modules.models import traces
from tests.reference import agrees, kinds, randn


def calls(log):
    return [(c.kind, c.axes, c.phase, c.bytes) for c in log.collectives]


def own(mesh, pieces):
    """A `V` value, given every rank's piece."""
    return sl.from_local(pieces if mesh.backend.lock_step else pieces[mesh.rank], "<dp: V>", mesh)


def layers(x, w):
    for _ in range(3):
        x = (x @ w).tanh()
        if (total := x.sum()) > 0:
            x = x - total / 7
    return x.square().sum()


def checkpointed(x, w):
    return checkpoint(layers, x, w, use_reentrant=False)


def check_each_collective_runs_once(mesh, function):
    fn, paths = sl.shard_fn(function), set()
    for seed in (0, 1, 2, 3, 0, 1):
        x, w = randn(8, 4, seed=seed), randn(4, 4)
        args = sl.shard(x, "<dp: S(0)>", mesh), sl.shard(w, "<dp: I>", mesh)
        with sl.record() as log:
            (loss := fn(*args)).backward()
        (expected := layers(x, w)).backward()
        torch.testing.assert_close((loss.full(), args[0].grad.full(), args[1].grad.full()), (expected, x.grad, w.grad))
        plan = fn.plan(*args)
        assert calls(log) == calls(plan)
        assert len(plan.reads) == 3
        assert kinds(plan, "forward").count("all_reduce") == 4
        paths.add(plan.code)
    assert len(paths) > 1


@pytest.mark.parametrize("function", [layers, checkpointed])
def test_each_collective_under_a_read_runs_once_and_is_in_the_plan(on_four, function):
    on_four(check_each_collective_runs_once, function)


def test_answers_that_were_seen_before_are_not_traced_again():
    mesh, fn = sl.Mesh.simulated({"dp": 2}), sl.shard_fn(lambda x: x * 2 if x.amax() else x + 1)
    values = [sl.shard(torch.full((4,), n), "<dp: S(0)>", mesh) for n in (0.0, 3.0, 5.0, 0.0)]
    fn(values[0]), fn(values[1])
    with traces() as made:
        assert [fn(x).full()[0].item() for x in values] == [1, 6, 10, 1]
    assert not made


def test_python_state_is_still_guarded():
    mesh, settings = sl.Mesh.simulated({"dp": 2}), {"limit": 0}
    fn = sl.shard_fn(lambda x: x if x.sum() > settings["limit"] else -x)
    x = sl.shard(torch.ones(4), "<dp: S(0)>", mesh)
    assert fn(x).full().sum() == 4
    settings["limit"] = 10
    assert fn(x).full().sum() == -4


def test_the_retracing_warning_names_the_read():
    mesh, fn = sl.Mesh.simulated({"dp": 2}), sl.shard_fn(lambda x: x * x.sum().item())
    with pytest.warns(UserWarning, match=r"the answer of item\(\) at test_call.py"):
        for n in range(8):
            fn(sl.shard(torch.full((2,), n / 3), "<dp: S(0)>", mesh))


def test_the_function_cannot_catch_what_interrupts_its_trace():
    def careful(x):
        try:
            return x * x.sum().item()
        except BaseException:
            return x

    agrees(careful, sl.Mesh.simulated({"dp": 2}), (randn(4), "<dp: S(0)>"))


def noisy(x):
    noise = torch.rand_like(x)
    skips = torch.rand([]) < 0.5
    if noise.sum() > 4:
        x = x + 1
    return (x if skips else F.dropout(x + 1)), noise, skips, torch.rand_like(x)


def check_draws(mesh):
    fn, x = sl.shard_fn(noisy), sl.shard(torch.zeros(8), "<dp: S(0)>", mesh)
    runs = []
    for plans in (False, True):
        mesh.manual_seed(0)
        runs.append([])
        for _ in range(6):
            if plans:
                fn.plan(x)
            runs[-1].append([out.full() for out in fn(x)])
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)
    for y, noise, skips, later in runs[0]:
        base = float(noise.sum() > 4)
        assert set(y.tolist()) <= ({base} if skips else {0, 2 * base + 2})
        assert not torch.equal(noise, later)
    assert {bool(skips) for _, _, skips, _ in runs[0]} == {False, True}


def test_the_numbers_that_were_read_are_the_ones_used_whether_cached_or_not(on_four):
    on_four(check_draws)


def test_whole_draws_are_those_of_one_device():
    mesh, fn = sl.Mesh.simulated({"dp": 2}), sl.shard_fn(noisy, rng="whole")
    mesh.manual_seed(3)
    results = [[out.full() for out in fn(sl.shard(torch.zeros(8), "<dp: S(0)>", mesh))] for _ in range(6)]
    torch.manual_seed(3)
    torch.testing.assert_close(results, [list(noisy(torch.zeros(8))) for _ in range(6)])


def on_own_rows(x, w):
    y = (x[x[:, 0] > 0] @ w).sum()
    for _ in range(int((y.detach() * 3).abs()) % 3):
        y = y.sin() if x.sum() > y else y.cos()
    return y


def check_own_branches(mesh):
    fn = sl.shard_fn(lambda x, w: sl.all_reduce(on_own_rows(x, w), "dp") * (1 if w.sum() > 0 else -1))
    # Ranks come back to old pieces at different times, so some retrace while the others do not.
    for step in range(4):
        pieces, w = [randn(3, 4, seed=9 * rank + step % (rank + 1)).detach() for rank in range(4)], randn(4, 2)
        weight = sl.shard(w, "<dp: I>", mesh)
        (loss := fn(own(mesh, pieces), weight)).backward()
        expected = sum(on_own_rows(x, w) for x in pieces) * w.sum().sign()
        expected.backward()
        torch.testing.assert_close((loss.full(), weight.grad.full()), (expected, w.grad))


def test_ranks_may_take_their_own_branches(on_four):
    on_four(check_own_branches)


def image_or_not(x, w):
    return (x @ w).sum() if x.sum() > 0 else x.sum()


def second_read_or_not(x, w):
    return (x @ w).sum() * (x.sum() > 0 or bool(sl.all_reduce(x.sum(), "dp") > 0))


def number_reaches_a_whole(x, w):
    return w.sum() * x.sum().item()


def fails_alone(x, w):
    torch._check_tensor_all(x > 0, lambda: "negative input")
    return (x @ w).sum()


def check_divergence(mesh, function):
    fn, w = sl.shard_fn(function), sl.shard(randn(2, 2), "<dp: I>", mesh)
    alike, apart = (own(mesh, [torch.full((3, 2), n).double() for n in ns]) for ns in ([1] * 4, [1, 1, -1, 1]))
    for _ in range(3):
        fn(alike, w)
        with pytest.raises((sl.ShardTypeError, RuntimeError), match=r"go different ways|negative input"):
            fn(apart, w)
    assert w.grad is None


@pytest.mark.parametrize("function", [image_or_not, second_read_or_not, number_reaches_a_whole, fails_alone])
def test_all_ranks_raise_in_every_call_in_which_their_branches_do_not_match(on_four, function):
    on_four(check_divergence, function)


def check_replicas_draw_alike(mesh):
    maybe_draws = sl.shard_fn(lambda x: F.dropout(x) if x.sum() > 0 else x)
    maybe_draws(own(mesh, [torch.ones(2) * (rank % 2) for rank in range(4)]))
    with mesh:
        everyones = sl.shard_fn(lambda: sl.all_gather(sl.reinterpret(torch.rand(1), "<dp: V>"), "dp"))()
    assert len(set(everyones.full().tolist())) == 1


def test_a_draw_in_one_ranks_branch_leaves_shared_draws_equal(on_four):
    on_four(check_replicas_draw_alike)


def dtensor_call():
    device_mesh, x = sl.Mesh.distributed({"dp": 4}).device_mesh, randn(8, 2).detach()
    fn = sl.shard_fn(lambda x: x[x > 0].sum())
    for whole in (x, -x, x):
        result = fn(distribute_tensor(whole, device_mesh, [Shard(0)]))
        torch.testing.assert_close(result.full_tensor(), whole[whole > 0].sum())


def test_dtensors_can_be_read(ranks):
    ranks.run(dtensor_call)


def test_explicit_collectives_forbid_the_one_under_a_read():
    x = sl.shard(torch.ones(4), "<dp: S(0)>", sl.Mesh.simulated({"dp": 2}))
    with pytest.raises(sl.ShardTypeError, match=r"(?s)item\(\) reads it.*Read sl.reshard"):
        sl.shard_fn(lambda x: x * x.sum().item(), collectives="explicit")(x)


def test_without_data_a_plan_takes_assertions_to_hold_and_masks_to_select_all():
    def loss(x, w, mask):
        torch._check_tensor_all(x < 9)
        return (x[mask] @ w).sum()

    with sl.Mesh.abstract({"dp": 64}):
        x, mask = sl.shard(
            [torch.empty(128, 100, 8, device="meta"), torch.empty(128, 100, device="meta") > 0], "<dp: S(0)>"
        )
        plan = sl.shard_fn(loss).plan(x, torch.empty(8, 5, device="meta"), mask)
        with pytest.raises(sl.ShardTypeError, match="a value on an abstract mesh has none"):
            sl.shard_fn(lambda x: x if x.sum() > 0 else -x).plan(x)
    assert kinds(plan, "forward") == ["all_reduce"] * 3
    assert plan.flops == 2 * 200 * 8 * 5
    assert [read.split(" at ")[0] for read in plan.reads] == ["item()", "Indexing by a mask"]


def selected_loss(x, w):
    rows = x[x[..., 0] > 0]
    return (rows @ w).tanh().sum(0).square().sum()


def by_counts(x, w):
    parts = x.flatten(0, 1).split((counts := torch.bincount((x[..., 0] > 0).flatten().long())).tolist())
    return (parts[0] @ w).sum() + (parts[1] @ w).square().sum() + x.flatten(0, 1)[: counts[0]].sum()


def by_distinct_values(x, w):
    return (x.detach() * 9).long().unique().sum() * (x @ w)[torch.where(x[..., 0] > 0)].sum()


def check_new_counts(mesh, function, type):
    varying, counts = "V" in type, []
    fn = sl.shard_fn(lambda x, w: sl.all_reduce(function(x, w), "dp") if varying else function(x, w))
    with traces() as made:
        for step in range(9):
            x, whole = randn(4, 24 + 4 * (step % 3), 3, seed=step).detach(), randn(3, 2)
            (expected := sum(function(piece, whole) for piece in x.chunk(4 if varying else 1))).backward()
            w = sl.shard(whole, "<dp: I>", mesh)
            (loss := fn(own(mesh, list(x.chunk(4))) if varying else sl.shard(x, type, mesh), w)).backward()
            torch.testing.assert_close((loss.full(), w.grad.full()), (expected, whole.grad))
            counts.append(sum(not call.args[0].builtin for call in made))
    assert counts[-1] == counts[2], counts


@pytest.mark.parametrize(
    ("function", "type"),
    [
        (selected_loss, "<dp: S(0)>"),
        (selected_loss, "<dp: V>"),
        (by_counts, "<dp: I>"),
        (by_distinct_values, "<dp: I>"),
    ],
)
def test_new_counts_and_lengths_are_no_new_traces(on_four, function, type):
    on_four(check_new_counts, function, type)


def test_an_abstract_mesh_reads_a_batch_of_plain_tensors():
    @sl.shard_fn
    def loss(x: "<dp: S(0)>", mask: "<dp: S(0)>", w):
        return (x[mask] @ w).sum() if mask.any() else x.sum()

    x, w = torch.empty(16, 10, 8, device="meta"), torch.empty(8, 5, device="meta")
    with sl.Mesh.abstract({"dp": 8}):
        flops = [loss.plan(x, (torch.arange(10) < n).expand(16, 10), w).flops for n in (3, 0)]
        with pytest.raises(sl.ShardTypeError, match="With the answer that a plan assumes"):
            sl.shard_fn(lambda x: x[x > 0].view(7)).plan(x)
    assert flops == [2 * 6 * 8 * 5, 0]


class Captions(torch.nn.Linear):
    def forward(self, x):
        rows = x[x[:, 0] > 0]
        return super().forward(rows).unbind(), torch.tensor(len(rows))


def own_results():
    mesh = sl.Mesh.distributed({"dp": 4})
    torch.manual_seed(0)
    model = sl.parallelize(Captions(2, 2), inputs={"x": "<dp: V>"}, mesh=mesh)
    rows, count = model(torch.ones(mesh.rank + 1, 2))
    sum(rows).sum().backward()
    return len(rows), int(count), model.bias.grad.full().tolist()


def test_processes_may_return_different_numbers_of_their_own_results(ranks):
    assert ranks.run(own_results) == [(n, n, [10, 10]) for n in (1, 2, 3, 4)]


def test_what_a_function_reads_and_stores_is_stored_in_every_call():
    mesh, log, latest = sl.Mesh.simulated({"dp": 2}), [], {}

    def logs(x):
        log.append(x.sum().item())
        return x

    def notes(x):
        latest["count"] = x.sum().item()
        return x

    counts, functions = [3, 3, 5, 3, 5, 5, 3], [sl.shard_fn(logs), sl.shard_fn(notes)]
    for count in counts:
        for function in functions:
            function(sl.shard(torch.tensor([count, 0]), "<dp: S(0)>", mesh))
        assert latest == {"count": count}
    assert log == counts


def counts_calls(state, x):
    state.calls += 1
    state.total += (x > 0).sum().item()


def also_keeps_a_tensor(state, x):
    state.total += x.sum().item()
    state.last = x * 2


def logs_an_array(state, x):
    state.log.append(x.argmax().numpy())


def assigns_a_number(state, x):
    state.total = (x > 0).sum().item()


def assigns_a_list(state, x):
    state.total = (x > 0).tolist()


@pytest.mark.parametrize("store", [counts_calls, also_keeps_a_tensor, logs_an_array, assigns_a_number, assigns_a_list])
def test_a_function_that_reads_changes_its_state_once_in_each_call(store):
    plain, state = (types.SimpleNamespace(calls=0, total=0, log=[]) for _ in range(2))
    fn = sl.shard_fn(lambda x: store(state, x))
    with sl.Mesh.simulated({"dp": 2}):
        for positive in (2, 0, 0, 3, 3, 0, 3):
            if positive == 0:
                plain.total = state.total = 0
            x = torch.arange(4) - 3 + positive
            store(plain, x), fn(x)
            assert (state.calls, state.total, state.log) == (plain.calls, plain.total, plain.log)


def test_pytorchs_own_state_does_not_make_a_function_that_reads_trace_again():
    layer, seen = torch.nn.Linear(4, 4), []

    @sl.shard_fn
    def fn(x):
        seen.append(None)
        with layer.register_forward_hook(lambda module, args, result: result * 2):
            return checkpoint(layer, x, use_reentrant=False) if x.any() else x

    with sl.Mesh.simulated({"dp": 2}):
        fn(randn(4, 4).float()), fn(randn(4, 4).float())
        seen.clear()
        fn(randn(4, 4).float())
    assert not seen


def test_the_error_of_an_op_under_a_read_is_raised_even_if_the_function_catches_it():
    @sl.shard_fn
    def fn(x):
        try:
            return x * torch.linalg.cholesky(x).sum().item()
        except RuntimeError:
            return x

    with sl.Mesh.simulated({"dp": 2}):
        for _ in range(2):
            with pytest.raises(torch.linalg.LinAlgError):
                fn(-torch.eye(2))
            torch.testing.assert_close(fn(torch.eye(2)).full(), 2 * torch.eye(2))


def masks_a_split_piece():
    mesh, w = sl.Mesh.distributed({"dp": 2, "tp": 2}), randn(4, 6)

    @sl.shard_fn
    def fn(x: "<dp: V>", w: "<tp: S(1)>"):
        y = x @ w
        return y[y > 0].square().sum()

    for seed, lengths in enumerate([(3, 3), (3, 5), (4, 6), (1, 7)]):
        x = randn(lengths[mesh.rank // 2], 4, seed=seed)
        torch.testing.assert_close(fn(sl.from_local(x, "<dp: V>", mesh), w).local, fn(x, w))


def test_a_mask_on_ragged_pieces_may_be_split_along_another_axis(ranks):
    ranks.run(masks_a_split_piece)

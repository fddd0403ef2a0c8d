"""What each pass saves shows in the plan, and values and gradients stay those of one device."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.reference import agrees, kinds, randn
from tests.stacks import assert_same_gradients, stack, stack_inputs

DP = sl.Mesh.simulated({"dp": 2})
GRID = sl.Mesh.simulated({"dp": 2, "tp": 2})


def calls(plan):
    return [(collective.phase, collective.kind, collective.axes) for collective in plan.collectives]


def step_code(plan):
    """The function that runs in every call."""
    return plan.code.rpartition("def ")[2]


def planned_stack(function=stack, stored="<dp: S(0)>", **options):
    whole, args = stack_inputs(DP, stored)
    fn = sl.shard_fn(function, **options)
    fn(*args).backward()
    function(*whole).backward()
    assert_same_gradients(args, whole)
    return fn.plan(*args)


def test_sums_over_two_axes_asked_for_one_by_one_are_one_call():
    def total(x):
        return sl.reshard(sl.reshard(x.sum(), "<dp: I>"), "<tp: I>")

    _, plan = agrees(total, GRID, (randn(4, 6), "<dp: S(0), tp: S(1)>"))
    assert calls(plan) == [("forward", "all_reduce", ("dp", "tp"))]


def test_a_gradient_is_summed_over_two_axes_in_one_call():
    def scale(x, w: "<dp: R>"):
        return x * w

    _, plan = agrees(scale, GRID, (randn(4, 6, 3), "<dp: S(0), tp: S(1)>"), (randn(3), "<dp: I>"))
    assert calls(plan) == [("backward", "all_reduce", ("dp", "tp"))]


def test_an_all_reduce_and_a_slice_are_a_reduce_scatter():
    def product(x, w):
        return sl.reshard(sl.reshard(x @ w, "<dp: I>"), "<dp: S(0)>")

    _, plan = agrees(product, DP, (randn(5, 4), "<dp: S(1)>"), (randn(4, 3), "<dp: S(0)>"))
    assert calls(plan) == [("forward", "reduce_scatter", ("dp",)), ("backward", "all_gather", ("dp",))]


def test_an_all_reduce_and_a_slice_in_backward_are_a_reduce_scatter():
    def shift(x, w: "<dp: I>"):
        return x + w

    _, plan = agrees(shift, DP, (randn(4, 5), "<dp: S(0)>"), (randn(5), "<dp: S(0)>"))
    assert calls(plan) == [("forward", "all_gather", ("dp",)), ("backward", "reduce_scatter", ("dp",))]


def test_dead_reshards_and_round_trips_send_nothing():
    def wander(x):
        sl.reshard(x, "<dp: S(1)>")
        return sl.reshard(sl.reshard(x.sin(), "<dp: I>"), "<dp: S(0)>").cos()

    assert not agrees(wander, DP, (randn(5, 4), "<dp: S(0)>"))[1].collectives


def test_a_repeated_collective_runs_once():
    @sl.shard_fn
    def twice(x: "<dp: V>"):
        return sl.all_gather(x, "dp").sin() + sl.all_gather(x, "dp").cos()

    whole = randn(4, 3).detach()
    x = sl.shard(whole, "<dp: S(0)>", DP)
    torch.testing.assert_close(twice(x).full(), whole.sin() + whole.cos())
    assert kinds(twice.plan(x), "forward") == ["all_gather"]


@pytest.mark.parametrize("readers", [1, 2])
def test_a_gather_travels_in_the_lower_precision_and_its_gradient_in_the_higher(readers):
    def mixed(x, w: "<dp: R>"):
        return sum(x * (n + 1) * w.bfloat16() for n in range(readers)).double()

    x, w = torch.tensor([[1.0] * 4, [2.0**-12] * 4], dtype=torch.bfloat16), torch.full((4,), 1.001).requires_grad_()
    args = sl.shard((x, w), "<dp: S(0)>", DP)
    fn = sl.shard_fn(mixed)
    result = fn(*args)
    result.backward(torch.ones(2, 4, dtype=torch.float64))
    assert torch.equal(result.full(), mixed(x, w))
    # A sum in bfloat16 would lose the second rank's term.
    assert args[1].grad.full().tolist() == [(1 + 2.0**-12) * sum(range(readers + 1))] * 4
    assert [(c.kind, c.bytes) for c in fn.plan(*args).collectives] == [("all_gather", 4), ("reduce_scatter", 8)]


@pytest.mark.parametrize("product", [F.linear, lambda x, w: x @ w.T], ids=["linear", "transposed"])
def test_under_autocast_a_weight_is_gathered_and_gathered_again_as_bfloat16(product):
    def layer(x, w: "<dp: R>"):
        with torch.autocast("cpu", torch.bfloat16):
            return product(x, w)

    whole = [torch.arange(12.0).view(4, 3).requires_grad_() for _ in range(2)]
    fn, args = sl.shard_fn(layer), sl.shard(whole, "<dp: S(0)>", DP)
    fn(*args).full().sum().backward()
    layer(*whole).sum().backward()
    torch.testing.assert_close([arg.grad.full() for arg in args], [leaf.grad for leaf in whole])
    sent = [(c.kind, c.bytes) for c in fn.plan(*args).collectives]
    assert sent == [("all_gather", 12), ("all_gather", 12), ("reduce_scatter", 12)]


def test_a_gather_that_is_also_read_as_it_is_keeps_its_precision():
    def mixed(w: "<dp: I>"):
        return w.bfloat16().double() + w

    assert agrees(mixed, DP, (randn(4), "<dp: S(0)>"))[1].collectives[0].bytes == 16


@pytest.mark.parametrize(("bucket_mb", "count"), [(25, 1), (2 * 512 / 2**20, 2), (0, 4)])
def test_gradients_share_a_call_up_to_the_bucket_size_and_send_the_same_bytes(bucket_mb, count):
    plan = planned_stack(stored="<dp: I>", bucket_mb=bucket_mb)
    assert [c.bytes for c in plan.collectives if c.phase == "backward"] == [4 * 512 // count] * count


def test_small_weights_are_gathered_together():
    plan = planned_stack()
    assert kinds(plan, "forward") == ["all_gather", "all_reduce"]
    assert kinds(plan, "backward") == ["all_gather", "reduce_scatter"]
    assert plan.collectives[0].reason.startswith("bucket of 4, from argument weights[0]")


def test_weights_behind_different_results_share_no_bucket():
    fn = sl.shard_fn(lambda x, a, b: ((x * a).sum(), (x * b).sum()))
    x, a, b = sl.shard(randn(4, 3).detach(), "<dp: S(0)>", DP), *sl.shard([randn(3), randn(3)], "<dp: I>", DP)
    first, second = fn(x, a, b)
    first.backward()
    assert a.grad is not None and b.grad is None
    second.backward()
    torch.testing.assert_close(b.grad.full(), x.full().sum(0))


def test_the_next_weight_is_on_its_way_while_a_layer_runs():
    events = re.findall(r"start|finish|linear", step_code(planned_stack(bucket_mb=0)))
    assert events == ["start", "linear", "finish"] * 3 + ["linear"]
    assert "start" not in step_code(planned_stack(bucket_mb=0, overlap=False))


def test_backward_gathers_one_weight_ahead_and_reduces_as_it_goes():
    gather, scatter = "all_gather", "reduce_scatter"
    assert kinds(planned_stack(bucket_mb=0), "backward") == [gather, *[gather, scatter] * 3, scatter]
    assert kinds(planned_stack(bucket_mb=0, overlap=False), "backward") == [gather, scatter] * 4
    assert kinds(planned_stack(bucket_mb=0, regather_weights=False), "backward") == [scatter] * 4


def test_a_collective_starts_when_its_input_exists_and_ends_at_its_first_use():
    def branches(x, w):
        early = x.sin().sum(0)
        other = (x @ w) @ w
        return other * early.cos()

    _, plan = agrees(branches, DP, (randn(4, 3), "<dp: S(0)>"), (randn(3, 3).detach(), "<dp: I>"))
    assert re.findall(r"start|finish|matmul|cos", step_code(plan)) == ["start", "matmul", "matmul", "finish", "cos"]


def test_checkpointed_layers_are_prefetched_and_gathered_twice_in_all():
    def checkpointed(x, weights):
        for weight in weights:
            x = checkpoint(lambda x, w: F.linear(x, sl.reshard(w, "<dp: R>")).tanh(), x, weight, use_reentrant=False)
        return x.square().sum()

    plan = planned_stack(checkpointed, bucket_mb=0)
    assert [kinds(plan, phase).count("all_gather") for phase in ("forward", "backward")] == [4, 4]
    assert step_code(plan).count("start") == 3


def test_a_weight_that_backward_does_not_read_is_not_gathered_again():
    def look_up(tokens, table: "<dp: R>"):
        return F.embedding(tokens, table)

    _, plan = agrees(look_up, DP, (torch.tensor([0, 4, 2]), "<dp: S(0)>"), (randn(5, 3), "<dp: S(0)>"))
    assert kinds(plan, "backward") == ["reduce_scatter"]


@pytest.mark.parametrize("again", [False, True])
def test_activations_are_gathered_again_only_on_request(again):
    def column(x: "<dp: R>", w):
        return F.linear(x, w)

    pairs = (randn(2, 5, 4), "<dp: S(1)>"), (randn(6, 4), "<dp: S(0)>")
    _, plan = agrees(column, DP, *pairs, regather_activations=again)
    assert kinds(plan, "backward") == ["all_gather"] * again + ["reduce_scatter"]


def test_constants_are_made_once():
    def masked(x):
        return x * torch.ones(5, 5, dtype=x.dtype).tril().cumsum(1)

    _, plan = agrees(masked, DP, (randn(5, 5), "<dp: S(0)>"))
    assert "tril" in plan.code and re.findall(r"= (\w+)\(", step_code(plan)) == ["mul"]


def test_a_constant_that_is_returned_is_the_callers_to_change():
    fn, x = sl.shard_fn(lambda x: (x, torch.arange(4).view(2, 2))), sl.shard(torch.ones(2), "<dp: S(0)>", DP)
    fn(x)[1].shards[0].zero_()
    assert fn(x)[1].full().tolist() == [[0, 1], [2, 3]]


def test_views_and_casts_that_change_nothing_are_dropped():
    def fussy(x):
        return x.view(4, 6).expand(4, 6)[:, :9].to(x.dtype, copy=True).view(4, 2, 3).view(4, 6).sin()

    _, plan = agrees(fussy, DP, (randn(4, 6), "<dp: S(0)>"))
    assert re.findall(r"= (\w+)\(", step_code(plan)) == ["sin"]


def test_activations_stay_matrices_between_linear_layers():
    def block(x, a, b):
        return F.linear(F.rms_norm(F.linear(x, a).relu() + 1, [6]), b)

    whole = (randn(6, 3), "<dp: I>"), (randn(3, 6), "<dp: I>")
    assert agrees(block, GRID, (randn(4, 6, 3), "<dp: S(0), tp: S(1)>"), *whole)[1].code.count("reshape(") == 2
    assert agrees(block, GRID, (randn(3, 5, 3), "<dp: S(0), tp: S(1)>"), *whole)[1].code.count("reshape(") == 0


@pytest.mark.parametrize("option", [{"bucket_mb": -1}, {"bucket_mb": "25MB"}, {"overlap": "no"}, {"compile": 1}])
def test_a_bad_option_is_named(option):
    with pytest.raises(sl.ShardTypeError, match=f"(?s){next(iter(option))} must be.*test_passes.py"):
        sl.shard_fn(stack, **option)

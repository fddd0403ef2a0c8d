"""A plan counts a rank's floating-point operations, and points at the lines that waste work or memory."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import shardlang as sl
from tests.display.reading import Page


def plan_of(function, sizes, *arguments):
    """Each argument is (shape, type), or (shape, type, False) for one that needs no gradient."""
    with sl.Mesh.abstract(sizes):
        args = [sl.shard(torch.empty(s, device="meta", requires_grad=not frozen), t) for s, t, *frozen in arguments]
        return sl.shard_fn(function).plan(*args)


def on_one_device(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        result = function(*(torch.ones(shape, requires_grad=not frozen) for shape, _, *frozen in arguments))
        result.sum().backward()
    return counter.get_total_flops()


def mlp(x, w1, w2):
    return F.linear(F.gelu(F.linear(x, w1)), w2)


def convolve(x, w):
    return F.conv2d(x, w, padding=1, groups=2)


def partly_detached(x, w1, w2):
    return F.linear(F.linear(x, w1).detach(), w2)


MLP = ((8, 16), "<dp: S(0)>"), ((32, 16), "<tp: S(0)>"), ((16, 32), "<tp: S(1)>")


@pytest.mark.parametrize(
    ("function", "arguments", "redundancy"),
    [
        (mlp, MLP, 1),
        (mlp, [(*MLP[0], False), *MLP[1:]], 1),
        (partly_detached, MLP, 1),
        (mlp, [MLP[0], ((32, 16), "<tp: I>"), ((16, 32), "<tp: I>")], 4),
        (mlp, [((8, 16), "<dp: I>"), *MLP[1:]], 2),
        (convolve, [((4, 6, 5, 5), "<dp: S(0)>"), ((8, 3, 3, 3), "<tp: I>")], 4),
        (lambda a, b: torch.einsum("bij,bjk->bik", a, b), [((8, 3, 5), "<dp: S(0), tp: S(0)>"), ((8, 5, 2), "<>")], 1),
    ],
)
def test_ranks_share_the_operations_that_pytorch_counts_on_one_device(function, arguments, redundancy):
    plan = plan_of(function, {"dp": 2, "tp": 4}, *arguments)
    assert plan.redundancy == redundancy
    assert plan.flops * 8 == on_one_device(function, *arguments) * redundancy


def test_uneven_shards_make_the_first_rank_busier_and_repeat_nothing():
    arguments = ((5, 16), "<dp: S(0)>"), ((9, 16), "<tp: S(0)>"), ((16, 9), "<tp: S(1)>")
    plan = plan_of(mlp, {"dp": 2, "tp": 4}, *arguments)
    assert (plan.flops, plan.redundancy) == (2 * 3 * 2 * (3 * 16 * 3), 1)


def test_a_checkpoint_runs_its_forward_twice():
    plain = plan_of(mlp, {"dp": 2, "tp": 4}, *MLP)
    repeated = plan_of(lambda *args: checkpoint(mlp, *args, use_reentrant=False), {"dp": 2, "tp": 4}, *MLP)
    assert (repeated.flops * 3, repeated.redundancy) == (plain.flops * 4, 1)


def test_each_piece_is_work_of_its_own():
    with sl.Mesh.simulated({"dp": 2}):
        x = sl.from_local([torch.ones(3, 4), torch.ones(3, 4)], "<dp: V>")
        plan = sl.shard_fn(F.linear).plan(x, torch.ones(5, 4))
    assert (plan.flops, plan.redundancy) == (2 * 3 * 4 * 5, 1)


def test_causal_attention_counts_only_the_visible_scores():
    heads = [((2, 4, 10, 8), "<tp: S(1)>")] * 3
    full = plan_of(F.scaled_dot_product_attention, {"tp": 4}, *heads)
    causal = plan_of(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), {"tp": 4}, *heads)
    assert full.flops == 7 * 2 * (2 * 10 * 10 * 8) and causal.flops == full.flops * 55 // 100


def test_a_good_layout_gets_no_note():
    sizes = ((8192, 4096), "<dp: S(0), tp: S(0)>"), ((2**17, 4096), "<tp: S(0)>"), ((4096, 2**17), "<tp: S(1)>")
    plan = plan_of(mlp, {"dp": 2, "tp": 4}, *sizes)
    assert plan.waste == plan.fallbacks == []


def sorted_then_projected(x, w):
    rows = x.sort(0).values
    return F.linear(rows, w)


def test_a_gather_inside_a_rule_is_listed_with_the_work_and_memory_that_it_wastes():
    plan = plan_of(sorted_then_projected, {"dp": 64}, ((2**16, 1024), "<dp: S(0)>"), ((512, 1024), "<dp: I>"))
    first = sorted_then_projected.__code__.co_firstlineno
    sort, linear = f"test_work.py:{first + 1}", f"test_work.py:{first + 2}"
    assert plan.fallbacks == [f"sort at {sort}, whose rule cannot keep the split over dp"]
    assert plan.redundancy == 64
    assert plan.waste == [
        f"{linear}: every rank along dp does the same work, which is 100% of its FLOPs",
        f"{sort}: every rank along dp holds the same 512.0 MiB of int64[65536, 1024]",
        f"{linear}: every rank along dp holds the same 128.0 MiB of float32[65536, 512]",
    ]
    for text in (str(plan), Page(plan).text):
        assert all(note in text for note in (*plan.fallbacks, *plan.waste)) and "206.2 GFLOP" in text


def test_a_tensor_that_is_made_at_the_global_size_is_pointed_at():
    plan = plan_of(
        lambda x: x * torch.ones(x.shape, device=x.device).cumsum(0), {"dp": 64}, ((2**16, 64), "<dp: S(0)>")
    )
    assert len(plan.waste) == 1 and "dp holds the same 16.0 MiB of float32[65536, 64]" in plan.waste[0]

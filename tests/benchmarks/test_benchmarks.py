"""The benchmarks measure what they say, and their peers are right. Nothing here depends on a time."""

import argparse

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import shardlang as sl
from shardlang.passes.pipeline import PASSES
from tests.benchmarks import harness, passes, peers
from tests.benchmarks.work import Contender, check, make_work, with_shardlang
from tests.memory import peak_memory


def test_contenders_take_turns_and_the_order_rotates():
    order = []
    steps = {name: lambda name=name: order.append(name) for name in "abc"}
    times = harness.interleave(steps, argparse.Namespace(device="cpu", clock="cpu", rounds=3, turn=0))
    assert "".join(order[-9:]) == "abcbcacab"
    assert [len(seconds) for seconds in times.values()] == [3, 3, 3]


def test_ratios_are_taken_within_each_round():
    assert harness.ratio([2, 30, 400], [1, 10, 100]) == [2.5, 3, 3.5]


def test_peak_memory_counts_what_lives_at_once_and_a_view_as_nothing():
    kept = torch.zeros(100, dtype=torch.uint8)

    def step():
        for _ in range(3):
            torch.zeros(1000, dtype=torch.uint8).view(10, 100)
        kept.add_(1)

    assert peak_memory(step) == 1100


def test_the_check_names_a_contender_with_a_wrong_gradient():
    reference = peers.one_device(make_work(64, "cpu"))
    *right, last = reference.results()
    with pytest.raises(AssertionError, match="skewed differs from one device in gradient 36"):
        check({"skewed": Contender(None, lambda: [*right, last * 1.01])}, reference)


def test_every_pass_has_a_benchmark():
    assert {run.__name__ for run in PASSES} == passes.CASES.keys()


def check_tensor_parallel(sequence_parallel):
    work = make_work(64, "cpu", sequence_parallel=sequence_parallel)
    entries = {
        "hand-written": peers.by_hand(work),
        "DTensor": peers.with_dtensor(work, init_device_mesh("cpu", (4,))),
        "shardlang": with_shardlang(work, sl.Mesh.distributed({"tp": 4})),
    }
    check(entries, peers.one_device(work))


def check_data_parallel():
    work = make_work(64, "cpu", batch=4)
    entries = {
        "DDP": peers.with_ddp(work),
        "FSDP2": peers.with_fsdp2(work, init_device_mesh("cpu", (4,))),
        "shardlang": with_shardlang(work, sl.Mesh.distributed({"dp": 4}), fsdp=True),
    }
    check(entries, peers.one_device(work))


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_tensor_parallel_contenders_equal_one_device(ranks, sequence_parallel):
    ranks.run(check_tensor_parallel, sequence_parallel)


def test_the_data_parallel_contenders_equal_one_device(ranks):
    ranks.run(check_data_parallel)

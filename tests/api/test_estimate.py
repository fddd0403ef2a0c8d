"""`plan.estimate` against rings worked out on paper."""

import copy

import pytest
import torch

import shardlang as sl

MESH = sl.Mesh.abstract({"dp": 8, "tp": 4, "pp": 1})


def plan_of(source, target):
    x = sl.shard(torch.empty(1024, 1024, device="meta", requires_grad=True), source, MESH)
    return sl.shard_fn(lambda x: x * 2, out_types=target).plan(x)


def test_a_gather_and_its_scatter_each_take_three_hops_of_a_quarter():
    time = plan_of("<tp: S(0)>", "<tp: R>").estimate(bandwidth=2**20, latency=0.5)
    assert (time, time.forward, time.backward) == (9.0, 4.5, 4.5)
    assert time.by_axis == {"dp": 0, "tp": 9.0, "pp": 0} == copy.deepcopy(time).by_axis
    assert "9.00 s of communication" in str(time) and f"{time:.1f}" == "9.0"


def test_an_all_reduce_goes_round_twice():
    time = plan_of("<dp: P>", "<dp: I>").estimate({"dp": 2**20}, {"dp": 1})
    assert (time.forward, time.backward) == (7 + 14, 0)


def test_a_collective_over_two_axes_has_the_worse_figures_of_each():
    time = plan_of("<dp: P, tp: P>", "<dp: I, tp: I>").estimate({"dp": 2**20, "tp": 1e12}, {"dp": 0, "tp": 1})
    assert time.by_axis["dp,tp"] == time == 2 * 4 * 31 / 32 + 62


def test_axes_match_in_any_case_and_those_that_the_mesh_lacks_are_dropped():
    plan = plan_of("<tp: S(0)>", "<tp: I>")
    assert plan.estimate({"TP": 2**20, "ep": 1}) == plan.estimate(2**20) == 3


def test_a_plan_with_no_collective_takes_no_time():
    assert plan_of("<tp: S(0)>", "<tp: S(0)>").estimate({}, 1) == 0


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        ({"bandwidth": {"dp": 1e9}}, r"communicates over 'tp', but bandwidth has figures only for \['dp'\]"),
        ({"bandwidth": "50 GB/s"}, "bytes a second, such as 50e9, but is '50 GB/s'"),
        ({"bandwidth": 0}, "positive"),
        ({"bandwidth": {"tp": float("nan")}}, "positive"),
        ({"bandwidth": 1, "latency": -1}, "latency must be a number of seconds"),
    ],
)
def test_bad_figures_are_refused(figures, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        plan_of("<tp: S(0)>", "<tp: I>").estimate(**figures)

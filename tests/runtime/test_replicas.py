"""Results are copies on both backends, and the simulator refuses replicas that differ."""

import numpy as np
import pytest
import torch

import shardlang as sl

double = sl.shard_fn(lambda w: w * 2)


def full_is_a_copy(mesh):
    for type in ("<dp: I>", "<dp: R>", "<dp: S(0)>"):
        w = sl.shard(torch.ones(4, requires_grad=True), type, mesh)
        best = w.full().detach()
        with torch.no_grad():
            for shard in w.shards:
                shard.add_(1)
        assert best.tolist() == [1] * 4


def test_full_is_a_copy(on_four):
    on_four(full_is_a_copy)


ON_ONE_RANK = [
    lambda x, axis: sl.ppermute(x, axis, [(0, 0)]),
    lambda x, axis: sl.all_reduce(x, axis),
    lambda x, axis: sl.all_gather(x, axis),
    lambda x, axis: sl.reduce_scatter(x, axis),
    lambda x, axis: sl.all_to_all(x, axis, 0, 0),
]


def collectives_over_one_rank_copy(mesh):
    mesh = getattr(sl.Mesh, mesh.backend.kind)({"dp": 4, "one": 1})
    for index, collective in enumerate(ON_ONE_RANK):
        for axis in ("absent", "one"):
            for call in (collective, sl.shard_fn(collective)):
                x = sl.reinterpret(sl.shard(torch.ones(4), "<>", mesh), "<dp: V, one: V>")
                result = call(x, axis)
                for shard in x.shards:
                    shard.add_(1)
                assert result.shards[0].tolist() == [1] * 4, (index, axis, call)


def test_a_collective_over_one_rank_or_an_absent_axis_is_a_copy(on_four):
    on_four(collectives_over_one_rank_copy)


def results_are_new_each_time(mesh):
    constants = sl.shard_fn(lambda x: (x + 1, np.arange(3), {"seen"}))
    with mesh:
        _, array, names = constants(torch.ones(2))
        array += 1
        names.clear()
        _, array, names = constants(torch.ones(2))
    assert (array.tolist(), names) == ([0, 1, 2], {"seen"})


def test_a_numpy_array_that_a_function_returns_is_new_in_each_call(on_four):
    on_four(results_are_new_each_time)


@pytest.mark.parametrize("calls", [0, 5])
@pytest.mark.parametrize("type", ["<dp: I, tp: S(0)>", "<dp: R, tp: S(0)>"])
def test_the_simulator_refuses_replicas_that_a_write_made_different(type, calls):
    w = sl.shard(torch.ones(4), type, sl.Mesh.simulated({"dp": 2, "tp": 2}))
    triple = sl.shard_fn(lambda w: w * 3)
    for _ in range(calls):
        for shard in w.shards:
            shard.add_(1)
        triple(w)
    for rank, shard in enumerate(w.shards):
        shard.add_(rank == 3)
    for _ in range(2):
        with pytest.raises(sl.ShardTypeError, match=r"argument w .* along 'dp', but .* on ranks 1 and 3"):
            triple(w)
    sl.broadcast_(w)
    assert triple(w).full().tolist() == [3 * (1 + calls)] * 4


def test_the_simulator_takes_equal_nans_for_equal_replicas():
    w = sl.shard(torch.ones(2), "<>", sl.Mesh.simulated({"dp": 2}))
    for shard in w.shards:
        shard[0] = torch.nan
    assert double(w).full().isnan().tolist() == [True, False]

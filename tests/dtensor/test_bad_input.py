"""Every rank refuses alike, before anything is sent."""

import copy
import pickle
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardlang as sl
from tests.dtensor.support import grid, on_ranks, randn, refused, spread

double = sl.shard_fn(lambda x: 2 * x)
add = sl.shard_fn(lambda x, y: x + y)
TAKERS = [
    double,
    double.plan,
    sl.from_dtensor,
    sl.broadcast_,
    lambda x: sl.shard(x, "<tp: S(0)>"),
    lambda x: sl.reshard(x, "<tp: I>"),
]


@on_ranks
def test_a_device_mesh_without_axis_names():
    nameless = init_device_mesh("cpu", (4,))
    x, value = spread(randn(4), nameless, Shard(0)), sl.shard(randn(4), "<>", grid(tp=4))
    others = [
        lambda _: sl.Mesh.from_device_mesh(nameless),
        lambda _: sl.to_placements("<tp: S(0)>", nameless),
        lambda _: sl.to_dtensor(value, nameless),
        lambda x: sl.all_reduce(x, "dp"),
    ]
    for function in TAKERS + others:
        with refused("no axis names"):
            function(x)
    with refused("argument y of .* has no axis names"):
        add(value, x)


@on_ranks
def test_unrelated_meshes():
    # In the third, two ranks have the same partner as in the first, and two do not.
    root, crossed, renamed = grid(dp=2, tp=2), grid(dp=2, tp=2, order=(0, 2, 1, 3)), grid(ep=2, cp=2)
    half_alike = grid(dp=2, tp=2, order=(0, 1, 3, 2))
    x = spread(randn(4), root["tp"], Shard(0))
    for other in (crossed["tp"], crossed["dp"], half_alike["tp"], renamed["cp"]):
        y = spread(randn(4), other, Shard(0))
        with refused("unrelated"):
            add(x, y)
    with refused("unrelated"):
        sl.from_dtensor(x, crossed)
    value = sl.from_dtensor(x, root)
    with refused("unrelated"):
        sl.to_dtensor(value, half_alike["tp"])
    with refused("no axis 'tp'"):
        sl.from_dtensor(x, renamed)


@on_ranks
def test_axis_sizes_that_disagree():
    root = grid(dp=2, tp=2)
    x, y = spread(randn(4), root["tp"], Shard(0)), spread(randn(4), grid(tp=4), Shard(0))
    value = sl.from_dtensor(y)
    for function in (
        lambda: add(x, y),
        lambda: add(value, x),
        lambda: sl.from_dtensor(y, root),
        lambda: sl.shard(y, "<dp: S(0)>", root),
        lambda: sl.to_dtensor(value, root),
        lambda: sl.broadcast_([y], mesh=root),
    ):
        with refused("'tp' has size . in the first and . in the second"):
            function()
    with refused("'tp' has size 2 in the first and 4"), sl.Mesh.from_device_mesh(grid(tp=4)):
        double(x)


class Interleaved(Shard):
    """A library's own placement."""


@on_ranks
def test_a_placement_that_we_do_not_know():
    x = DTensor.from_local(randn(2), grid(tp=4), [Interleaved(0)], shape=(8,), stride=(1,))
    for function in TAKERS:
        with refused("placement Interleaved on 'tp'"):
            function(x)


@on_ranks
def test_a_simulated_mesh():
    x = spread(randn(4), grid(tp=4), Shard(0))
    for mesh in (sl.Mesh.simulated({"tp": 4}), sl.Mesh.abstract({"tp": 4})):
        value = sl.shard(randn(4), "<tp: S(0)>", mesh)
        for function in TAKERS:
            with refused(f"{mesh.backend.kind}.* has no DeviceMesh"), mesh:
                function(x)
        for function in (add, lambda x, value: sl.to_dtensor(value), lambda x, value: sl.reshard(x, "<>", value.mesh)):
            with refused("has no DeviceMesh"):
                function(x, value)


@on_ranks
def test_values_of_the_wrong_kind():
    root = grid(dp=2, tp=2)
    x, pieces = spread(randn(6), root["tp"], Shard(0)), sl.from_local(randn(2), "<dp: V>", root)
    for cause, function in {
        "takes a DTensor, but got a Tensor": lambda: sl.from_dtensor(randn(2)),
        "takes a Sharded, but got a Tensor": lambda: sl.to_dtensor(randn(2)),
        "Expected a DeviceMesh, but got a Mesh": lambda: sl.to_dtensor(pieces, pieces.mesh),
        "cannot be <dp: V>": lambda: sl.to_dtensor(pieces, root),
        "cannot be read as split": lambda: sl.from_dtensor(x, type="<dp: S(0)>"),
        "Use sl.from_dtensor": lambda: sl.from_local(x, "<dp: V>", root),
        "no placements for": lambda: sl.reshard(x, "<tp: S(0, blocks=3)>"),
        "cannot be a DTensor": lambda: sl.shard(randn(6).requires_grad_(), "<>", root).backward(x),
        "inside a shard_fn": lambda: sl.shard_fn(lambda x: sl.to_dtensor(x))(x),
    }.items():
        with refused(cause):
            function()


@on_ranks
def test_check_ranks_shares_what_only_some_ranks_can_see():
    uneven = DTensor.from_local(randn(1 + (dist.get_rank() == 0)), grid(tp=4), [Shard(0)])
    misfit = DTensor.from_local(randn(2), grid(tp=4), [Shard(0)], shape=(7,), stride=(1,))
    drifted = DTensor.from_local(randn(2, seed=dist.get_rank()), grid(tp=4), [Replicate()])
    for x, cause in [(uneven, "do not make the same call"), (misfit, "call for"), (drifted, "values differ")]:
        with pytest.raises(sl.ShardTypeError, match=cause), sl.Mesh.from_device_mesh(grid(tp=4), check_ranks=True):
            double(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: sl.shard(x, "<tp: S(3)>"),
        lambda x: sl.reshard(x, "<tp: S(3)>"),
        lambda x: sl.all_reduce(x, "tp"),
        lambda x: sl.from_local([x], "<tp: V>"),
        lambda x: sl.to_dtensor(sl.shard(x, "<>")),
        lambda x: sl.shard_fn(lambda x: x.data_ptr())(x),
    ],
)
def test_a_refusal_ends_at_the_public_function_that_the_user_called(call):
    with pytest.raises(sl.ShardTypeError) as caught, sl.Mesh.simulated({"tp": 2}):
        call(torch.ones(2))
    ours = [frame.name for frame in traceback.extract_tb(caught.tb) if frame.filename != __file__]
    assert len(ours) <= 1, ours


@on_ranks
def test_dtensors_own_machinery_inside_a_shard_fn_is_refused_with_the_way_out():
    tp = grid(tp=4)
    x = spread(randn(4, 4), tp, Replicate())
    hooked = parallelize_module(torch.nn.Linear(4, 4).double(), tp, ColwiseParallel())
    for body in (lambda x: hooked(x), lambda x: DTensor.from_local(x, tp, [Shard(0)])):
        with refused("parallelize_module"):
            sl.shard_fn(body)(x)
    with refused("a module that FSDP2 runs"):
        sl.shard_module(torch.nn.Sequential(fully_shard(torch.nn.Linear(4, 4), mesh=tp)), mesh=tp)
    with pytest.raises(AttributeError, match="is no DTensor"):
        sl.shard_fn(lambda x: x.to_local())(x)


@on_ranks
def test_a_distributed_value_is_copied_but_not_pickled():
    x = sl.shard(randn(8), "<tp: S(0)>", grid(tp=4))
    with refused("torch.distributed.checkpoint"):
        pickle.dumps(x)
    assert copy.copy(x).local is x.local
    copy.deepcopy(x).local.zero_()
    assert x.full().equal(randn(8))

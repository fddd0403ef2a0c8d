"""`sl.shard` of what is sharded already, against `fully_shard` over `parallelize_module`."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardlang as sl
from tests.dtensor.support import grid, on_eight_ranks, on_ranks, randn, refused, same, silent, spread


def parallel_linear(rows, columns, root, style):
    layer = nn.Linear(columns, rows, bias=False, dtype=torch.float64)
    layer.weight.data = randn(rows, columns)
    return parallelize_module(layer, root["tp"], style, src_data_rank=None)


def agrees_with_fsdp2(root, rows, columns, style, type):
    layer = parallel_linear(rows, columns, root, style())
    with silent():
        ours = [sl.shard(layer.weight, type), sl.shard(sl.from_dtensor(layer.weight), type)]
    theirs = fully_shard(layer, mesh=root[root.mesh_dim_names[:-1]]).weight
    for x in ours:
        assert x.requires_grad and x.local.is_leaf and x.mesh.shape == dict(zip(root.mesh_dim_names, root.shape))
        same(x.local.flatten(), theirs.to_local().flatten())
        same(x, randn(rows, columns))
    return x, theirs


def converts_both_ways(x, theirs):
    with silent():
        exported, imported = sl.to_dtensor(x), sl.from_dtensor(theirs)
    assert (exported.placements, exported.device_mesh) == (theirs.placements, theirs.device_mesh)
    assert imported.type == x.type
    same(imported.local, x.local)


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@on_ranks
def test_each_rank_gets_fsdp2s_rows_without_communication(style):
    for rows, columns in [(8, 4), (10, 6), (9, 5), (7, 3), (3, 2), (2, 2)]:
        converts_both_ways(*agrees_with_fsdp2(grid(dp=2, tp=2), rows, columns, style, "<dp: S(0)>"))


@on_eight_ranks
def test_hybrid_sharding_replicates_over_a_third_axis():
    for rows, style, tp in [(8, ColwiseParallel, 0), (9, ColwiseParallel, 0), (5, RowwiseParallel, 1)]:
        type = f"<rep: I, tp: S({tp}), dp: S(0)>"
        converts_both_ways(*agrees_with_fsdp2(grid(rep=2, dp=2, tp=2), rows, 6, style, type))


@on_eight_ranks
def test_an_order_that_dtensor_cannot_express_is_resharded_on_export_and_read_as_fsdp2_holds_it():
    # The last rank along dp holds no row of the first tp shard and one of the second. The strides say the reverse.
    root = grid(dp=4, tp=2)
    x, theirs = agrees_with_fsdp2(root, 9, 2, ColwiseParallel, "<dp: S(0)>")
    exported = sl.to_dtensor(x)
    assert exported.placements == (Shard(0), Shard(0))
    same(exported, randn(9, 2))
    with silent():
        imported = sl.from_dtensor(theirs)
    assert imported.type == x.type
    same(imported, randn(9, 2))


@on_eight_ranks
def test_fsdp2s_weights_of_any_size_are_read_differentiated_and_loaded():
    for root, rows in [(grid(dp=4, tp=2), 9), (grid(dp=4, tp=2), 17), (grid(dp=2, tp=4), 10), (grid(dp=2, tp=4), 11)]:
        layer = fully_shard(parallel_linear(rows, 2, root, ColwiseParallel()), mesh=root["dp"])
        same(sl.from_dtensor(layer.weight), randn(rows, 2))
        sl.shard_fn(lambda w: w.square().sum())(layer.weight).backward()
        assert layer.weight.grad.placements == layer.weight.placements
        same(layer.weight.grad.to_local(), 2 * layer.weight.to_local())
        module = sl.shard_module(nn.Linear(2, rows, bias=False, dtype=torch.float64), fsdp="tp", mesh=root)
        module.load_state_dict(layer.state_dict())
        same(module.params["weight"], randn(rows, 2))


@on_eight_ranks
def test_strided_shards_that_are_not_cut_as_fsdp2s_are_refused_where_that_shows():
    root = grid(dp=4, tp=2)
    dt = spread(randn(9), root, *sl.to_placements("<tp: S(0), dp: S(0)>", root))
    if root.get_local_rank("dp") == 3:
        with refused("as fully_shard cuts them"):
            sl.from_dtensor(dt)
    else:
        same(sl.from_dtensor(dt).local, sl.shard(randn(9), "<tp: S(0), dp: S(0)>", root).local)


@on_eight_ranks
def test_three_axes_on_one_dimension_are_exported_rightly_in_any_order():
    root = grid(rep=2, dp=2, tp=2)
    for rows in (16, 11):
        for order in ("tp rep dp", "dp tp rep", "tp dp rep", "rep tp dp"):
            x = sl.shard(randn(rows), ", ".join(f"{axis}: S(0)" for axis in order.split()), root)
            dt = sl.to_dtensor(x)
            same(dt.to_local(), spread(randn(rows), root, *dt.placements).to_local())
            same(sl.from_dtensor(dt), randn(rows))


@on_ranks
def test_a_new_split_that_the_type_puts_outermost_is_resharded():
    root = grid(dp=2, tp=2)
    x = sl.shard(spread(randn(10), root["tp"], Shard(0)), "<dp: S(0), tp: S(0)>")
    same(x.local, spread(randn(10), root, Shard(0), Shard(0)).to_local())


@on_ranks
def test_the_new_value_is_a_copy_on_the_mesh_given_or_in_force():
    dt, mesh = spread(randn(10), grid(dp=2, tp=2)["tp"], Shard(0)), sl.Mesh.distributed({"dp": 2, "tp": 2})
    with mesh:
        values = [sl.shard(dt, "<>"), sl.shard(sl.from_dtensor(dt, dt.device_mesh), "<dp: I>")]
    values.append(sl.shard({"w": dt}, "<dp: S(0)>", mesh)["w"])
    dt.zero_()
    for x in values:
        assert x.mesh == mesh
        same(x, randn(10))

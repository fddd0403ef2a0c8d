"""`broadcast_` makes replicas agree, and leaves shards as they are."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import shardlang as sl
from tests.dtensor.support import grid, on_ranks, randn, refused, same


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)
        self.norm.register_buffer("scale", torch.ones(4))

    def forward(self, x):
        return self.down(self.up(self.norm(x)).relu()) * self.positions.to_local() + self.steps


@pytest.mark.parametrize("src", [0, 3])
@on_ranks
def test_the_buffers_of_a_model_under_fsdp2_and_sequence_parallelism(src):
    root, rank = grid(dp=2, tp=2), dist.get_rank()
    torch.manual_seed(0)
    styles = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    model = parallelize_module(Block(), root["tp"], styles)

    def drifted(device_mesh, *placements):
        return DTensor.from_local(torch.full((3, 4), float(rank)), device_mesh, placements)

    model.norm.scale = drifted(root["tp"], Replicate())
    model.register_buffer("positions", drifted(root["tp"], Shard(0)))
    model.register_buffer("by_replica", drifted(root, Shard(0), Replicate()))
    model.register_buffer("terms", drifted(root, Partial(), Shard(1)))
    model.register_buffer("steps", torch.tensor(rank))
    model.register_buffer("mask", torch.eye(4, dtype=torch.bool).roll(rank, 0).T[:, ::2])
    fully_shard(model, mesh=root["dp"])
    sl.broadcast_(model.buffers(), src)
    senders = {
        "norm.scale": src,
        "positions": src // 2 * 2 + rank % 2,
        "by_replica": rank // 2 * 2 + src % 2,
        "terms": rank,
    }
    assert {name: model.get_buffer(name).to_local().unique().item() for name in senders} == senders
    assert model.steps == src and model.mask.equal(torch.eye(4, dtype=torch.bool).roll(src, 0).T[:, ::2])
    outputs = [torch.empty(2, 3, 4) for _ in range(2)]
    dist.all_gather(outputs, model(randn(2, 3, 4, seed=rank % 2).float()).detach(), root.get_group("dp"))
    assert outputs[0].equal(outputs[1])


@on_ranks
def test_plain_tensors_alone_are_broadcast_to_every_process():
    rank = dist.get_rank()
    layer, expanded = nn.BatchNorm1d(2), torch.tensor([rank], dtype=torch.int16).expand(3)
    nn.init.constant_(layer.weight, rank)
    layer.running_mean += rank
    sl.broadcast_([layer], src=2)
    sl.broadcast_({"a": [expanded, torch.empty(0)], "note": "static"}, src=1)
    assert layer.weight.tolist() == layer.running_mean.tolist() == [2, 2] and expanded.tolist() == [1, 1, 1]


@on_ranks
def test_src_is_a_rank_of_the_mesh_whatever_the_order_of_its_processes():
    root, rank = grid(dp=2, tp=2, order=(3, 1, 0, 2)), dist.get_rank()
    plain, pieces = torch.tensor(rank), sl.from_local(torch.tensor(rank), "<tp: V>", root)
    sl.broadcast_([plain, pieces])
    assert (plain, pieces.item()) == (3, (3, 1)[root.get_coordinate()[1]])
    within = torch.tensor(rank)
    sl.broadcast_(within, 1, root["tp"])
    assert within == root["tp"].mesh[1]
    for src in (4, -1, "0"):
        with refused("src must be a rank"):
            sl.broadcast_(plain, src, root)


@on_ranks
def test_what_cannot_be_broadcast_is_refused_on_every_rank():
    with refused("but got a set"):
        sl.broadcast_({torch.ones(2)})
    with refused("Sparse"):
        sl.broadcast_([torch.ones(2), torch.eye(2, device="cpu").to_sparse()], mesh=grid(tp=4))
    mesh = sl.Mesh.from_device_mesh(grid(tp=4), check_ranks=True)
    with pytest.raises(sl.ShardTypeError, match=r"Ranks 0 and 3 .* \[2\], and the other .* \[3\]"):
        sl.broadcast_([torch.ones(2), torch.ones(2 + (dist.get_rank() == 3))], mesh=mesh)


@on_ranks
def test_the_shards_of_a_sharded_module_are_not_taken_for_whole_tensors():
    layer = nn.Linear(3, 4, bias=False, dtype=torch.float64)
    layer.weight.data = randn(4, 3, seed=dist.get_rank() // 2)
    layer.register_buffer("rank", torch.tensor(dist.get_rank()))
    for select in (
        lambda m: [m.params, m.sharded_buffers],
        lambda m: [m.parameters(), m.buffers()],
        lambda m: m,
        sl.ShardedModule.state_dict,
    ):
        module = sl.shard_module(layer, {"weight": "<tp: S(0)>"}, mesh=sl.Mesh.from_device_mesh(grid(dp=2, tp=2)))
        sl.broadcast_(select(module))
        same(module.params["weight"], randn(4, 3))
        assert module.sharded_buffers["rank"].item() == 0


def test_simulated_replicas_agree_and_shards_stay():
    x = sl.shard(randn(4), "<dp: R, tp: S(0)>", sl.Mesh.simulated({"dp": 2, "tp": 2}))
    for rank, shard in enumerate(x.shards):
        shard.fill_(rank)
    sl.broadcast_({"x": x, "plain": randn(2)}, src=2)
    same(torch.cat(x.shards), torch.tensor([2.0, 2, 3, 3, 2, 2, 3, 3]).double())

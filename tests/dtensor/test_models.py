"""A `shard_fn` inside a model under PyTorch's own parallelism, and distributed checkpoints."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardlang as sl
from tests.dtensor.support import grid, on_eight_ranks, on_ranks, randn, same


@sl.shard_fn
def mlp(x: "<dp: V>", up: "<tp: S(0)>", bias: "<tp: S(0)>", down: "<tp: S(1)>") -> "<dp: V, tp: I>":
    return x + F.linear(F.gelu(F.linear(x, up, bias)), down)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 10), nn.Linear(10, 6, bias=False)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class ByArguments(Block):
    def forward(self, x):
        return mlp(x, self.up.weight, self.up.bias, self.down.weight).to_local()


class ByAttributes(Block):
    def forward(self, x):
        return self.body(DTensor.from_local(x, self.up.weight.device_mesh)).to_local()

    @sl.shard_fn
    def body(self, x):
        return mlp(x, self.up.weight, self.up.bias, self.down.weight)


def model_with(middle, root=None):
    torch.manual_seed(0)
    model = nn.Sequential(Block(), middle(), Block()).double()
    if root is not None:
        for block in model:
            parallelize_module(block, root["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            fully_shard(block, mesh=root["dp"])
        fully_shard(model, mesh=root["dp"])
    return model


def train(model, rows):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for step in range(4):
        loss = model(randn(8, 6, seed=step)[rows]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize("middle", [ByArguments, ByAttributes])
@on_ranks
def test_a_replaced_block_trains_as_the_original_does(middle):
    root = grid(dp=2, tp=2)
    rows = slice(root.get_local_rank("dp"), None, 2)
    single, original, replaced = model_with(Block), model_with(Block, root), model_with(middle, root)
    train(single, slice(None))
    same(train(replaced, rows), train(original, rows))
    for ours, theirs, whole in zip(replaced.parameters(), original.parameters(), single.parameters()):
        same(ours.to_local(), theirs.to_local())
        same(sl.from_dtensor(ours), whole)


WHOLES = {"up.weight": randn(10, 6), "up.bias": randn(10), "down.weight": randn(6, 10)}
SAVED = {
    "up.weight": "<tp: S(0), dp: S(0)>",
    "up.bias": "<tp: S(0, blocks=2), dp: R>",
    "down.weight": "<tp: S(1, blocks=(3, 1, 1))>",
}


def save(folder):
    dcp.save(sl.to_dtensor(sl.shard(WHOLES, SAVED, grid(dp=2, tp=2))), checkpoint_id=folder)


@on_ranks
def test_a_checkpoint_loads_on_another_mesh_and_blocks_survive(tmp_path):
    save(tmp_path)
    types = {"up.weight": "<tp: S(1, blocks=3)>", "up.bias": "<tp: S(0, blocks=2)>", "down.weight": "<tp: S(0)>"}
    for mesh in (grid(tp=4), grid(dp=2, tp=2, order=(3, 1, 0, 2))):
        state = sl.to_dtensor(sl.shard({name: torch.zeros_like(w) for name, w in WHOLES.items()}, types, mesh))
        dcp.load(state, checkpoint_id=tmp_path)
        loaded, expected = sl.from_dtensor(state, type=types), sl.shard(WHOLES, types, mesh)
        for name in WHOLES:
            assert loaded[name].type == expected[name].type
            same(loaded[name].local, expected[name].local)


@on_ranks
def test_a_checkpoint_loads_into_plain_fsdp2_and_one_of_fsdp2_loads_here(tmp_path):
    save(tmp_path / "ours")
    model = fully_shard(Block().double(), mesh=grid(dp=4))
    state = model.state_dict()
    dcp.load(state, checkpoint_id=tmp_path / "ours")
    model.load_state_dict(state)
    for name, parameter in model.named_parameters():
        assert parameter.placements == (Shard(0),)
        same(parameter, WHOLES[name])
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "theirs")
    zeros = sl.shard(
        {name: torch.zeros_like(w) for name, w in WHOLES.items()}, "<tp: S(0), dp: S(0)>", grid(dp=2, tp=2)
    )
    dcp.load(sl.to_dtensor(zeros), checkpoint_id=tmp_path / "theirs")
    for name, whole in WHOLES.items():
        same(zeros[name], whole)


def nested_splits_are_saved_and_loaded(folder, root, type):
    wholes = {str(rows): randn(rows, 2) for rows in range(1, 18)}
    zeros = {name: torch.zeros_like(whole) for name, whole in wholes.items()}
    dcp.save(sl.to_dtensor(sl.shard(wholes, type, root)), checkpoint_id=folder)
    state = sl.to_dtensor(sl.shard(zeros, type, root))
    dcp.load(state, checkpoint_id=folder)
    dcp.load(zeros, checkpoint_id=folder)
    same(zeros, wholes)
    same({name: x.full() for name, x in sl.from_dtensor(state).items()}, wholes)


@on_ranks
def test_fsdp2s_order_of_splits_is_saved_rightly_at_every_size(tmp_path):
    nested_splits_are_saved_and_loaded(tmp_path, grid(dp=2, tp=2), "<tp: S(0), dp: S(0)>")


@on_eight_ranks
def test_nested_splits_on_eight_ranks_are_saved_rightly_at_every_size(tmp_path):
    nested_splits_are_saved_and_loaded(tmp_path / "a", grid(dp=4, tp=2), "<tp: S(0), dp: S(0)>")
    nested_splits_are_saved_and_loaded(tmp_path / "b", grid(rep=2, dp=2, tp=2), "<tp: S(0), rep: S(0), dp: S(0)>")

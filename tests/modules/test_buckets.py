"""Each layer of a fully sharded module has one bucket, whose shards lie together and are gathered without a copy."""

import collections
import copy
import io
import pickle
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang.communication.bucket_buffer import BucketBuffer
from shardlang.communication.flat_storage import allocation_of
from shardlang.modules.parallel import unfilled
from tests.memory import LiveMemory
from tests.reference import randn

WIDTH, LAYERS = 6, 9
LAYER_MB = 8 * 4 * (2 * 2 * WIDTH + 4 * 2) / 2**20
"""The size of a layer's bucket on four ranks, of which the third has rows of padding and the last has only those."""


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.checkpointed = nn.ModuleList(Layer().double() for _ in range(LAYERS)), checkpointed

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        return x.square().sum()


def parallel(mesh, model=None, batch="<dp: S(0)>"):
    return sl.parallelize(model or Net(), fsdp="dp", inputs={"x": batch}, mesh=mesh, bucket_mb=LAYER_MB)


def copies_in(model, expected):
    """How many of a step's all-gathers copy their shards in. The step must equal that of the plain model."""
    x, actions, packed = randn(8, WIDTH).detach().to(next(expected.parameters()).dtype), [], BucketBuffer._packed

    def watched(self, tensors):
        actions.append(self.first.action)
        return packed(self, tensors)

    for each in (model, expected):
        each.zero_grad()
    with mock.patch.object(BucketBuffer, "_packed", watched):
        (loss := model(x)).backward()
    (wanted := expected(x)).backward()
    torch.testing.assert_close(loss, wanted)
    for ours, theirs in zip(model.parameters(), expected.parameters()):
        torch.testing.assert_close(None if ours.grad is None else ours.grad.full(), theirs.grad, rtol=1e-4, atol=1e-4)
    return actions.count("all_gather") / len(next(model.parameters()).shards)


def check_no_copy(mesh):
    model, plain = parallel(mesh), Net()
    assert len({allocation_of(weight.shards[0]) for weight in model.parameters()}) == LAYERS
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.1) for each in (model, plain)]
    for _ in range(2):
        assert copies_in(model, plain) == 0
        for optimizer in optimizers:
            optimizer.step()
    model.load_state_dict((plain := Net()).state_dict())
    assert copies_in(model, plain) == 0


def test_shards_are_gathered_from_where_they_lie_while_they_are_trained_and_loaded(on_four):
    on_four(check_no_copy)


def check_replaced(mesh):
    model, plain = parallel(mesh), Net()
    for each in (model, plain):
        each.layers[1].up.weight.data = randn(WIDTH, WIDTH).detach()
        first, second = each.layers[2].up.weight, each.layers[2].down.weight
        first.data, second.data = second.data, first.data
    # Each of the two layers is gathered in forward and again in backward.
    assert copies_in(model, plain) == 4
    for shard in model.layers[3].norm.weight.shards:
        shard.data = shard.data * 2
    plain.layers[3].norm.weight.data *= 2
    assert copies_in(model, plain) == 6
    # In float32 two layers fit into a bucket.
    assert copies_in(model.float(), plain.float()) == 5 + 4


def test_a_parameter_whose_storage_has_been_replaced_is_copied_in(on_four):
    on_four(check_replaced)


def test_a_model_from_the_meta_device_is_filled_one_weight_at_a_time():
    mesh = sl.Mesh.simulated({"dp": 4})
    with torch.device("meta"):
        model = Net()
    parallel(mesh, model)
    model.layers[0].up.load_state_dict(Net().layers[0].up.state_dict())
    assert unfilled(model)[0] == "layers.0.down.weight"
    model.load_state_dict((plain := Net()).state_dict())
    assert copies_in(model, plain) == 0
    model.to_empty(device=mesh.device).load_state_dict(plain.state_dict())
    assert copies_in(model, plain) == 2 * LAYERS - 1


def test_a_model_from_the_meta_device_allocates_its_buckets_and_nothing_else():
    """Shards that were made first and moved later would leave holes, which the process's heap does not give back."""
    with torch.device("meta"):
        model = Net()
    with LiveMemory() as live:
        parallel(sl.Mesh.simulated({"dp": 4}), model)
    assert live.peak == LAYERS * LAYER_MB * 2**20


def test_a_mesh_on_the_meta_device_needs_no_storage():
    assert all(weight.is_meta for weight in parallel(sl.Mesh.simulated({"dp": 4}, "meta")).parameters())


def test_backward_minds_a_write_into_a_weight_that_it_reads_and_not_into_its_neighbour():
    model = parallel(sl.Mesh.simulated({"dp": 4}))
    x, layer = randn(8, WIDTH), model.layers[4]
    for written, raises in ((layer.up.bias, False), (layer.up.weight, True)):
        loss = model(x)
        with torch.no_grad():
            written.add_(1)
        if not raises:
            loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_saved_or_copied_shard_takes_only_its_own_bytes():
    model, plain = parallel(sl.Mesh.simulated({"dp": 4})), Net()
    shards = {name: weight.detach().shards[i % 4] for i, (name, weight) in enumerate(model.named_parameters())}
    torch.save(shards, file := io.BytesIO())
    file.seek(0)
    for loaded in (torch.load(file), copy.deepcopy(shards), safetensors.torch.load(safetensors.torch.save(shards))):
        torch.testing.assert_close(loaded, shards, check_device=False)
        assert all(x.untyped_storage().nbytes() == x.nbytes for x in loaded.values())
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with torch.no_grad():
        model.layers[0].up.weight.zero_()
    for twin in twins:
        copies_in(twin, plain)


def test_a_parameter_that_stays_in_a_second_parallelize_keeps_its_aliases():
    mesh, plain = sl.Mesh.simulated({"dp": 4}), Net()
    model = Net()
    sl.parallelize(model.layers[0].up, fsdp="dp", mesh=mesh)
    alias = model.layers[0].up.weight.detach()
    parallel(mesh, model)
    alias.zero_()
    plain.layers[0].up.weight.data.zero_()
    assert copies_in(model, plain) == 2


def test_frozen_weights_and_trained_ones_each_lie_together():
    model, plain = Net(), Net()
    for each in (model, plain):
        for layer in each.layers:
            layer.down.requires_grad_(False)
    sl.parallelize(model, fsdp="dp", inputs={"x": "<dp: S(0)>"}, mesh=sl.Mesh.simulated({"dp": 4}))
    assert copies_in(model, plain) == 0


def check_own_batches(mesh, checkpointed):
    model, plain = parallel(mesh, Net(checkpointed), "<dp: V>"), Net()
    pieces = [randn(rank + 1, WIDTH).detach() for rank in range(4)]
    x = sl.from_local(pieces if mesh.backend.kind == "simulated" else pieces[mesh.rank], "<dp: V>", mesh)
    plan = sl.plan(model, x)
    with sl.record() as log:
        model(x).backward()
    sum(map(plain, pieces)).backward()
    torch.testing.assert_close([w.grad.full() for w in model.parameters()], [w.grad for w in plain.parameters()])
    assert [(c.kind, c.phase) for c in log.collectives] == [(c.kind, c.phase) for c in plan.collectives]
    counts = collections.Counter((c.kind, c.phase) for c in plan.collectives)
    assert list(counts.values()) == [LAYERS, LAYERS - 1, LAYERS]
    assert plan.code.count(" start_all_gather") == LAYERS - 1


@pytest.mark.parametrize("checkpointed", [False, True])
def test_with_ragged_batches_each_layer_is_prefetched_and_the_last_is_gathered_once(on_four, checkpointed):
    on_four(check_own_batches, checkpointed)

"""State that `forward` updates is kept in buffers, and is refused anywhere else."""

import copy

import pytest
import torch
from torch import nn

import shardlang as sl
from tests.modules.models import assert_same_gradients, build
from tests.reference import randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


class Averaging(nn.Module):
    """Updates one buffer in place and one by assignment, after using both in a product."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(6))
        self.register_buffer("mean", torch.ones(6))
        self.register_buffer("peak", torch.ones(6))
        self.register_buffer("calls", torch.tensor(0), persistent=False)

    def forward(self, x):
        result = x * self.gain * self.peak + self.mean * self.calls
        self.mean.lerp_(x.detach().mean(0), 0.5)
        self.peak = torch.maximum(self.peak, x.detach().amax(0))
        self.calls += 1
        return result


def test_buffers_are_updated_in_place_and_by_assignment_and_backward_sees_their_old_values():
    model = build(Averaging)
    reference = copy.deepcopy(model)
    sharded = sl.shard_module(model, {"mean": "<tp: S(0)>"}, {"x": "<dp: S(0)>"}, mesh=MESH)
    view = sharded.state_dict()["mean"]
    sharded.plan(randn(5, 6))
    results = [sharded(randn(5, 6, seed=seed)).full() for seed in range(3)]
    expected = [reference(randn(5, 6, seed=seed)) for seed in range(3)]
    torch.testing.assert_close(results, expected)
    for outputs in (results, expected):
        sum(outputs).sum().backward()
    assert_same_gradients(sharded, reference, 1e-10)
    torch.testing.assert_close(sharded.full_state_dict(), reference.state_dict())
    torch.testing.assert_close(view.full_tensor(), reference.mean)
    assert (sharded.sharded_buffers["calls"].item(), model.calls) == (3, 0)


def test_a_buffer_cannot_take_a_different_value_on_each_rank():
    sharded = sl.shard_module(build(Averaging), {}, {"x": "<dp: V>"}, mesh=MESH)
    with pytest.raises(sl.ShardTypeError, match=r"updates a buffer(.|\n)*<dp: S\(0\)>"):
        sharded(sl.shard(randn(4, 6), "<dp: S(0)>", MESH))


class Running(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.total = body, torch.zeros(())
        self.weight = nn.Parameter(torch.ones(3))
        self.aliases = [self.weight]
        self.register_buffer("table", torch.ones(3))

    def forward(self, x, notes=None):
        return self.body(self, x, notes)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda m, x, notes: m.weight.detach().mul_(2), "writes into the parameter weight"),
        (lambda m, x, notes: x * m.aliases[0], "reaches weight through a reference of its own"),
        (lambda m, x, notes: x.mul_(2), "writes into the argument"),
        (lambda m, x, notes: setattr(m, "table", torch.ones(4)), "gives table another shape"),
        (lambda m, x, notes: m.table.add_(m.weight), "gradient"),
        (lambda m, x, notes: setattr(m, "total", m.total + x.sum()) or m.total, "keep it in a buffer"),
        (lambda m, x, notes: notes.append(x), "changes the list that it is given as notes"),
    ],
)
def test_state_that_cannot_be_kept_is_refused_and_the_module_is_unharmed(body, message):
    model = Running(body)
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.shard_module(model, {}, mesh=MESH)(torch.ones(3), [])
    assert (model.weight + model.table + model.total).tolist() == [2, 2, 2]

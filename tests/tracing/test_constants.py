"""Tensors that follow from constants may be read while tracing. Tensors from outside are inputs, and may not."""

import numpy
import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.reference import agrees, randn

MESH = sl.Mesh.simulated({"tp": 3})


def written_through_a_view(x):
    mask = torch.zeros(3, 2)
    early = mask[1]
    mask[1:, 0] = 5
    return early.sum().item()


READS = {
    "item": lambda x: torch.arange(len(x)).max().item(),
    "bool": lambda x: 2 if (torch.arange(4).diff() == 1).all() else 3,
    "tolist": lambda x: sum(torch.tensor([1, 2]).cumsum(0).tolist()),
    "numpy": lambda x: float(torch.ones(3).numpy().sum()),
    "int, float": lambda x: int(torch.tensor(2.5)) + float(torch.full((), 0.25)),
    "format": lambda x: len(f"{torch.tensor(1 / 3):.4f}"),
    "like a split tensor": lambda x: torch.ones_like(x).cumsum(0).sum().item(),
    "new_full": lambda x: x.new_full((2,), 3).prod().item(),
    "resharded": lambda x: sl.reshard(torch.arange(5.0), "<tp: S(0)>").mean().item() if sl.axis_size("tp") > 1 else 2,
    "equal": lambda x: 1 + torch.equal(torch.eye(2), torch.ones(2).diag()),
    "in": lambda x: 1 + (3 in torch.arange(5)),
    "a size": lambda x: x[: torch.tensor(2)].sum(),
    "a scalar argument": lambda x: torch.arange(torch.tensor(4)),
    "a mask": lambda x: x[torch.arange(5) % 2 == 0].sum(0),
    "a mask of columns": lambda x: x[:, torch.tensor([True, False, True, True])].sum(),
    "nonzero": lambda x: x[torch.tensor([0, 3, 0, 1]).nonzero()[:, 0]].sum(0),
    "unique": lambda x: torch.tensor([3, 1, 3]).unique().sum(),
    "repeats": lambda x: torch.arange(2).repeat_interleave(torch.tensor([1, 3])),
    "one_hot": lambda x: F.one_hot(torch.tensor(3)),
    "requires_grad": lambda x: 1 + torch.zeros(2, requires_grad=True).requires_grad,
    "view": written_through_a_view,
}


@pytest.mark.parametrize("name", READS)
def test_a_constant_may_be_read(name):
    agrees(lambda x: x * READS[name](x), MESH, (randn(5, 4), "<tp: S(0)>"))


SCALE = torch.tensor(2.0)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: SCALE.item(),
        lambda x: SCALE.tolist(),
        lambda x: SCALE.numpy(),
        lambda x: bool(SCALE),
        lambda x: torch.Tensor([SCALE]),
        lambda x: torch.full((2,), SCALE).sum().item(),
        lambda x: torch.rand(()).item(),
        lambda x: torch.ones(2).bernoulli_(0.5).tolist(),
        lambda x: F.dropout(torch.ones(())).item(),
        lambda x: torch.empty_strided((), ()).mul(0).gt(1).item(),
        lambda x: sl.axis_index("tp") * int(sl.axis_index("tp")),
        lambda x: torch.zeros(()).add_(x.sum()).item(),
        lambda x: sl.reinterpret(torch.ones(()), "<tp: V>").item(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
    ],
)
def test_a_value_that_may_change_between_calls_or_ranks_is_read_in_each_call(read):
    assert sl.shard_fn(read).plan(sl.shard(torch.ones(5), "<tp: S(0)>", MESH)).reads


def test_an_array_of_a_constant_cannot_be_written():
    with MESH, pytest.raises(ValueError, match="read-only"):
        sl.shard_fn(lambda: torch.ones(2).numpy().fill(0))()


def test_a_tensor_from_outside_is_held_by_reference_and_gets_its_gradient():
    weight, scale, array = randn(4), torch.tensor(2.0), numpy.ones(4)

    def scaled(x):
        return x * weight * torch.tensor([scale, 1, 1, x[0, 0]]) * torch.from_numpy(array)

    fn, x = sl.shard_fn(scaled), randn(5, 4).detach()
    for _ in range(2):
        result, expected = fn(sl.shard(x, "<tp: S(0)>", MESH)).full(), scaled(x)
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weight) for y in (result, expected)))
        scale += 1
        array += 1
        weight.data = weight.data * 3


def test_a_sharded_value_from_outside_keeps_its_type():
    weight = sl.shard(randn(6, 4), "<tp: S(0)>", MESH)
    with MESH:
        result = sl.shard_fn(lambda x: F.linear(x, weight))(torch.ones(2, 4, dtype=torch.float64))
    result.full().sum().backward()
    assert str(result.type["tp"]) == "S(1)" and weight.grad.full().eq(2).all()

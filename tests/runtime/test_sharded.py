"""`Sharded` on real ranks."""

import pytest
import torch

import shardlang as sl


def seed_with_a_dtensor():
    mesh = sl.Mesh.distributed({"tp": 4})
    x = sl.shard(torch.zeros(8, requires_grad=True), "<tp: S(0)>", mesh)
    gradient = sl.to_dtensor(sl.shard(torch.arange(8.0), "<tp: S(0)>", mesh))
    with pytest.raises(sl.ShardTypeError, match="from_dtensor"):
        x.backward(gradient)
    x.backward(sl.from_dtensor(gradient, mesh))
    return x.grad.local.tolist()


def test_a_dtensor_is_a_gradient_only_once_it_is_converted(ranks):
    assert ranks.run(seed_with_a_dtensor) == [[0, 1], [2, 3], [4, 5], [6, 7]]

"""A call without gradients runs below autograd, and its caller cannot tell."""

import pytest
import torch
from torch import nn

import shardlang as sl
from shardlang.cache.inference import can_skip_autograd

MESH = sl.Mesh.simulated({"dp": 1})


def several_ops(x):
    return (x.sin() + 1).cos() * 2


def two_views(x):
    y = several_ops(x)
    return y[:2], y[1:]


@pytest.mark.parametrize(
    "function, skips",
    [
        (lambda x: (several_ops(x)[1:], x * 2), True),
        (lambda x: (several_ops(x), x[1:]), False),
        (two_views, False),
    ],
)
def test_results_that_share_memory_keep_autograd_on(function, skips):
    with MESH:
        assert can_skip_autograd(sl.shard_fn(function).plan(torch.ones(3)).graph, 0) is skips


def test_backward_notices_a_write_that_was_made_below_autograd():
    class Adding(nn.Module):
        def forward(self, total, x):
            total.add_(several_ops(x))

    total, weight = torch.zeros(3), torch.ones(3, requires_grad=True)
    loss = (total * weight).sum()
    sl.parallelize(Adding(), mesh=MESH)(total, torch.ones(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

"""Losses, convolution and padding where chunks are uneven or empty, in the simulator and on real ranks."""

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.reference import agrees, randn

ONE = randn(1, 2, 6)
CASES = {
    "mse_loss": (lambda x, y: F.mse_loss(x, y), (randn(5, 2), "S(0)"), (randn(5, 2, seed=1), "S(0)")),
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b), (ONE, "S(0)"), (randn(3, 2, 3), "I"), (randn(3), "I")),
    "reflection_pad": (lambda x: F.pad(x, (2, 1), "reflect"), (ONE, "S(0)")),
    "conv1d_channels": (lambda x, w: F.conv1d(x, w), (ONE, "S(1)"), (randn(3, 2, 3), "S(1)")),
    "batch_norm": (lambda x, w: F.batch_norm(x, None, None, w, training=True), (ONE, "S(0)"), (randn(2), "I")),
    "cumsum": (lambda x: x.cumsum(0), (randn(5, 2), "S(0)")),
    "index_select": (lambda x: x.index_select(0, torch.tensor([4, 0])), (randn(5, 2), "S(0)")),
    "index_add": (lambda x, y: x.index_add(0, torch.tensor([4, 0]), y), (randn(5, 2), "I"), (randn(2, 2), "S(0)")),
    "scatter": (lambda x, y: x.scatter(0, torch.tensor([4, 0]), y), (randn(5), "S(0)"), (randn(2), "I")),
    "topk": (lambda x: x.topk(2).values.sum(), (ONE, "S(1)")),
    "cholesky": (lambda x: torch.linalg.cholesky(x @ x.mT).mean(), (ONE, "S(0)")),
}


def gathers(name, mesh):
    function, *pairs = CASES[name]
    _, plan = agrees(function, mesh, *((x, f"dp: {placement}") for x, placement in pairs))
    return [c for c in plan.collectives if (c.kind, c.phase) == ("all_gather", "forward")]


@pytest.mark.parametrize("name", CASES)
def test_an_op_is_right_on_three_ranks_without_gathering(name):
    assert not gathers(name, sl.Mesh.simulated({"dp": 3}))


def gathering_on_real_ranks():
    mesh = sl.Mesh.distributed({"dp": 4})
    return [name for name in CASES if gathers(name, mesh)]


def test_a_real_rank_with_nothing_neither_raises_nor_hangs(ranks):
    assert ranks.run(gathering_on_real_ranks) == [[]] * 4

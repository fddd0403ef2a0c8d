"""Over a split batch, a loss sends its total and nothing else."""

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.reference import randn
from tests.rules.moving import sent, summing

SIGNS = torch.tensor([1.0, -1, -1, 1, 1], dtype=torch.float64)
CLASSES = torch.tensor([3, 0, 2, 2, 1])
X, Y = randn(5, 4), randn(5, 4, seed=1)

LOSSES = {
    "mse": (F.mse_loss, X, Y),
    "l1": (F.l1_loss, X, Y),
    "smooth_l1": (F.smooth_l1_loss, X, Y),
    "huber": (F.huber_loss, X, Y),
    "binary": (lambda x, y, **k: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), **k), X, Y),
    "binary_with_logits": (lambda x, y, **k: F.binary_cross_entropy_with_logits(x, y.sigmoid(), **k), X, Y),
    "poisson": (F.poisson_nll_loss, X, Y),
    "gaussian": (lambda x, y, **k: F.gaussian_nll_loss(x, y, y.square(), eps=0.1, **k), X, Y),
    "soft_margin": (F.soft_margin_loss, randn(5), SIGNS),
    "hinge": (F.hinge_embedding_loss, randn(5), SIGNS),
    "ranking": (F.margin_ranking_loss, randn(5), randn(5, seed=1), SIGNS),
    "cosine": (F.cosine_embedding_loss, X, Y, SIGNS),
    "triplet": (F.triplet_margin_loss, X, Y, randn(5, 4, seed=2)),
    "multi_margin": (F.multi_margin_loss, X, CLASSES),
}


@pytest.mark.parametrize("ways", [3, 4], ids=["uneven", "empty"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_over_a_split_batch_sums_one_number(name, ways):
    loss, *tensors = LOSSES[name]
    pairs = [(tensor, "S(0)") for tensor in tensors]
    assert sent(lambda *xs: loss(*xs, reduction="none"), *pairs, ways=ways) == ("S(0)", [])
    assert sent(lambda *xs: loss(*xs, reduction="sum"), *pairs, ways=ways) == ("I", summing(1, ways=ways))
    assert sent(lambda *xs: loss(*xs), *pairs, ways=ways) == ("I", summing(1, ways=ways))


def test_a_weighted_mean_also_sums_the_weights():
    weights = (randn(4).detach().abs(), "I")
    assert sent(lambda x, t, w: F.nll_loss(x, t, w), (X, "S(0)"), (CLASSES, "S(0)"), weights) == ("I", summing(1, 1))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("lengths", [list, torch.tensor])
@pytest.mark.parametrize("targets", [[[1, 2], [3, 0], [2, 2], [0, 0]], [1, 2, 3, 2, 2]], ids=["padded", "joined"])
def test_ctc_splits_by_batch(targets, lengths, reduction):
    def loss(x):
        sizes = lengths([6, 5, 6, 4]), lengths([2, 1, 2, 0])
        return F.ctc_loss(x.log_softmax(2), torch.tensor(targets), *sizes, reduction=reduction)

    assert sent(loss, (randn(6, 4, 5), "S(1)")) == ("I", summing(1))


def test_a_negative_variance_raises_as_on_one_device():
    x = sl.shard(X, "a: S(0)", sl.Mesh.simulated({"a": 2}))
    with pytest.raises(ValueError, match="negative"):
        sl.shard_fn(lambda x: F.gaussian_nll_loss(x, x, x))(x)

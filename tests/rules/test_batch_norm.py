"""Batch norm and its kin use the statistics of the whole tensor, and send only those."""

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.reference import randn
from tests.rules.moving import sent, summing

X, WEIGHT, BIAS = randn(4, 6, 5), randn(6), randn(6, seed=1)
MEAN, VARIANCE = randn(6, seed=2).detach(), randn(6, seed=3).detach().exp()


@pytest.mark.parametrize(("placement", "moved"), [("S(0)", summing(6, 6)), ("S(1)", []), ("S(2)", summing(6, 6))])
def test_batch_norm_sends_a_mean_and_a_variance_for_each_channel(placement, moved):
    def norm(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True)

    assert sent(norm, (X, placement), (WEIGHT, "I"), (BIAS, "I")) == (placement, moved)


@pytest.mark.parametrize("placement", ["I", "S(0)", "S(1)", "S(2)"])
@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
def test_running_statistics_are_updated_with_those_of_the_whole_batch(norm, placement):
    def updated(x, mean, variance):
        mean, variance = mean.clone(), variance.clone()
        norm(x, mean, variance, None, None, True, 0.3)
        return torch.stack([mean, variance])

    _, moved = sent(updated, (X, placement), (MEAN, "I"), (VARIANCE, "I"))
    assert {kind for kind, _ in moved} <= {"all_reduce"}


def test_batch_norm_with_running_statistics_sends_nothing():
    assert sent(lambda *xs: F.batch_norm(*xs), (X, "S(0)"), (MEAN, "I"), (VARIANCE, "I")) == ("S(0)", [])


def test_running_statistics_that_are_arguments_are_not_written():
    x, mean = sl.shard(X, "a: S(0)", sl.Mesh.simulated({"a": 2})), MEAN.clone()
    with pytest.raises(sl.ShardTypeError, match="writes into"):
        sl.shard_fn(lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True))(x, mean, VARIANCE)
    assert mean.equal(MEAN)


@pytest.mark.parametrize(("placement", "moved"), [("S(0)", []), ("S(1)", []), ("S(2)", summing(12, 12))])
def test_group_norm_sends_statistics_only_where_a_group_is_split(placement, moved):
    assert sent(lambda x, w: F.group_norm(x, 3, w), (X, placement), (WEIGHT, "I")) == (placement, moved)


def test_the_statistics_of_a_frozen_input_require_a_gradient_as_on_one_device():
    x = sl.shard(X.detach(), "a: S(2)", sl.Mesh.simulated({"a": 2}))
    results = sl.shard_fn(lambda x, w: torch.native_group_norm(x, w, None, 4, 6, 5, 3, 1e-5))(x, WEIGHT)
    expected = torch.native_group_norm(X.detach(), WEIGHT, None, 4, 6, 5, 3, 1e-5)
    torch.testing.assert_close([result.full() for result in results], list(expected))
    assert [result.requires_grad for result in results] == [t.requires_grad for t in expected]

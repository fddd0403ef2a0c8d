"""Statistics are accumulated in float32, as in PyTorch's own kernels, however many ranks or elements they span."""

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.reference import randn

MESH = sl.Mesh.simulated({"dp": 4})
CLASSES, WEIGHT = torch.arange(8), torch.linspace(0.5, 2, 8, dtype=torch.bfloat16)
STATISTICS = {
    "mean": lambda x: x.mean(),
    "var_mean": lambda x: torch.var_mean(x),
    "norm": lambda x: x.norm(),
    "logsumexp": lambda x: x.logsumexp((0, 1)),
    "softmax": lambda x: (x.softmax(0), x.log_softmax(1)),
    "layer_norm": lambda x: (F.layer_norm(x, (8, 8)), F.rms_norm(x, (8, 8))),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "cumsum": lambda x: (x.cumsum(0), x.cumsum(1)),
    "mse_loss": lambda x: F.mse_loss(x, x.sin()),
    "cross_entropy": lambda x: F.cross_entropy(x, CLASSES),
    "weighted nll_loss": lambda x: F.nll_loss(x, CLASSES, WEIGHT),
    "weighted and smoothed cross_entropy": lambda x: F.cross_entropy(x, CLASSES, WEIGHT, label_smoothing=0.1),
    "cross_entropy with probabilities": lambda x: F.cross_entropy(x, x.sigmoid()),
}


def forward_bytes(function, dim, reduce_dtype):
    x = sl.shard(randn(8, 8).detach().bfloat16(), f"<dp: S({dim})>", MESH)
    return sum(c.bytes for c in sl.shard_fn(function, reduce_dtype=reduce_dtype).plan(x).collectives)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", STATISTICS)
def test_ranks_add_statistics_in_float32(name, dim):
    assert forward_bytes(STATISTICS[name], dim, None) == forward_bytes(STATISTICS[name], dim, torch.float32)


def test_ranks_add_the_terms_of_a_sum_in_its_own_dtype_unless_told_otherwise():
    assert 2 * forward_bytes(lambda x: x.sum(0), 0, None) == forward_bytes(lambda x: x.sum(0), 0, torch.float32) > 0


@pytest.mark.parametrize("dim", [0, 1])
def test_a_mean_loss_in_float16_is_finite_although_its_total_and_its_count_overflow(dim):
    logits, targets = torch.zeros(70_000, 4, dtype=torch.float16), torch.zeros(70_000, dtype=torch.int64)
    fn = sl.shard_fn(lambda x: F.cross_entropy(x, targets, torch.ones(4, dtype=torch.float16)))
    assert fn(sl.shard(logits, f"<dp: S({dim})>", MESH)).full() == torch.tensor(4.0).log().half()


@pytest.mark.parametrize(("mode", "expected"), [("sum", 4096), ("mean", 1)])
def test_a_long_bag_of_embeddings_keeps_growing(mode, expected):
    def bag(table):
        return F.embedding_bag(torch.arange(4096) % 4, table, torch.tensor([0]), mode=mode)

    table = torch.ones(4, 2, dtype=torch.bfloat16)
    assert sl.shard_fn(bag)(sl.shard(table, "<dp: S(0)>", MESH)).full().tolist() == [[expected] * 2]


def test_running_statistics_are_rounded_once():
    def track(x, mean):
        mean = mean.clone()
        F.batch_norm(x, mean, torch.ones_like(mean), training=True)
        return mean

    x, mean = randn(8, 64).detach().bfloat16(), randn(64, seed=1).detach().bfloat16()
    found = sl.shard_fn(track)(sl.shard(x, "<dp: S(0)>", MESH), mean).full()
    torch.testing.assert_close(found, track(x.float(), mean.float()).bfloat16(), rtol=0, atol=0)


def test_a_product_into_rows_works_on_shards_of_one_row():
    def product(x, source):
        return x.index_reduce(1, torch.tensor([0, 0, 1]), source, "prod")

    x, source = torch.ones(4, 2, dtype=torch.bfloat16), torch.full((4, 3), 3, dtype=torch.bfloat16)
    assert sl.shard_fn(product)(sl.shard(x, "<dp: S(0)>", MESH), source).full().tolist() == [[9, 3]] * 4

"""Slices of a split dimension stay split, so a loss that is computed in chunks lowers a rank's peak memory."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.reference import agrees, kinds, randn

MESH = sl.Mesh.simulated({"dp": 3, "tp": 2})
fused = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this PyTorch has no linear_cross_entropy")


def written(x):
    y = x.clone()
    y[3:11:2] = x[:4].sin()
    y[1:].mul_(2)
    return y


SLICES = {
    "shift": lambda x: x[1:] * x[:-1],
    "step": lambda x: x[1::2],
    "chunk": lambda x: sum(part.square().sum(0) * i for i, part in enumerate(x.chunk(3))),
    "long and short": lambda x: torch.cat([part * i for i, part in enumerate(x.split([1, 0, 17, 2]))]),
    "narrow": lambda x: x.narrow(0, 2, 9),
    "written": written,
}


@pytest.mark.parametrize("name", SLICES)
@pytest.mark.parametrize("type", ["dp: S(0)", "tp: S(0), dp: S(0)", "dp: S(0, blocks=2), tp: S(1)", "dp: S(0), tp: P"])
def test_a_slice_across_chunks_equals_one_device(name, type):
    _, plan = agrees(SLICES[name], MESH, (randn(20, 13), type))
    assert "all_to_all" in kinds(plan, "forward")


def test_a_slice_is_split_evenly_again_and_nothing_is_gathered():
    result, plan = agrees(lambda x: x[2:11], MESH, (randn(12, 6), "dp: S(0)"))
    assert [len(shard) for shard in result.shards] == [3] * 6
    assert kinds(plan, "forward") == ["all_to_all"] * 2 and not plan.fallbacks


def test_the_last_position_of_a_long_sequence_is_all_that_is_gathered():
    result, plan = agrees(lambda x: x[:, -1:], MESH, (randn(2, 300, 6), "dp: S(1)"))
    assert str(result.type["dp"]) == "I" and plan.collectives[1].bytes == 2 * (2 * 2 * 8)


def whole_loss(h, w, labels):
    return F.cross_entropy(F.linear(h.flatten(0, 1), w).float(), labels.flatten(), reduction="sum")


def chunked_loss(h, w, labels):
    def one(rows, targets):
        return F.cross_entropy(F.linear(rows, w).float(), targets, reduction="sum")

    pairs = zip(h.flatten(0, 1).chunk(8), labels.flatten().chunk(8))
    return sum(checkpoint(one, *pair, use_reentrant=False) for pair in pairs)


def fused_loss(h, w, labels):
    return F.linear_cross_entropy(h.flatten(0, 1), w, labels.flatten(), options=torch.nn.LinearCrossEntropyOptions())


def llama_head(loss, dp, tp):
    with sl.Mesh.abstract({"dp": dp, "tp": tp}):
        h, w = (torch.empty(s, device="meta", dtype=torch.bfloat16) for s in [(dp, 8192, 4096), (128256, 4096)])
        labels = torch.empty(dp, 8192, device="meta", dtype=torch.int64)
        args = sl.shard([h.requires_grad_(), w.requires_grad_(), labels], ["<dp: S(0)>", "<tp: S(0)>", "<dp: S(0)>"])
        return sl.shard_fn(loss).plan(*args)


@pytest.mark.parametrize("tp", [1, 8])
@pytest.mark.parametrize("loss", [chunked_loss, pytest.param(fused_loss, marks=fused)])
def test_chunking_lowers_the_peak_at_any_number_of_ranks(loss, tp):
    few, many, unchunked = llama_head(loss, 2, tp), llama_head(loss, 64, tp), llama_head(whole_loss, 64, tp)
    assert many.peak_bytes < 0.5 * unchunked.peak_bytes and many.peak_bytes < 1.02 * few.peak_bytes
    assert (many.flops, many.redundancy) == (few.flops, 1) and many.flops * 3 <= unchunked.flops * 4


def test_a_weight_that_every_chunk_uses_has_its_gradient_reduced_once():
    chunked, unchunked = (
        sum(c.bytes for c in llama_head(loss, 64, 1).collectives) for loss in (chunked_loss, whole_loss)
    )
    assert chunked < 1.15 * unchunked


def check_fused(mesh, types, reduction, classes):
    x, w, b, scale = (
        randn(7, 4),
        randn(classes, 4, seed=1),
        randn(classes, seed=2),
        randn(classes, seed=3).detach().abs(),
    )
    target = torch.tensor([0, 1, -100, 4, 2, 4, 3]).fmod(classes).index_fill(0, torch.tensor(2), -100)
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2, allow_retain_graph=True)

    @sl.shard_fn
    def loss(x, w, b, target):
        weighted = {"linear_bias": b, "weight": scale} if classes == 5 else {}
        return F.linear_cross_entropy(x, w, target, reduction=reduction, options=options, **weighted)

    args = [sl.shard(x, types[0], mesh), sl.shard(w, types[1], mesh), b, target]
    sl.testing.check(loss, *args, mesh=mesh)
    return loss.plan(*args)


@fused
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("types", "classes"),
    [
        (("<dp: S(0)>", "<tp: I>"), 5),
        (("<dp: S(0)>", "<tp: S(0)>"), 5),
        (("<dp: S(0), tp: S(0)>", "<tp: S(0, blocks=2)>"), 6),
        (("<dp: I>", "<dp: S(0), tp: S(0)>"), 2),
        (("<tp: S(1)>", "<dp: S(0), tp: S(1)>"), 5),
    ],
)
def test_a_fused_loss_equals_one_device(types, classes, reduction):
    check_fused(MESH, types, reduction, classes)


@fused
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("type", ["<tp: I>", "<tp: S(0)>"])
def test_a_fused_mean_of_many_rows_is_right_in_half_precision_and_under_autocast(dtype, type):
    x, w, target = 8 * randn(30_000, 4).detach(), randn(6, 4, seed=1).detach(), torch.arange(30_000) % 6
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=4096)
    loss = sl.shard_fn(lambda x, w, target: F.linear_cross_entropy(x, w, target, options=options))
    with torch.autocast("cpu", enabled=dtype == torch.float32):
        result = loss(sl.shard(x.to(dtype), "<dp: S(0)>", MESH), sl.shard(w.to(dtype), type, MESH), target).full()
    assert result.dtype == dtype
    torch.testing.assert_close(result, F.cross_entropy(F.linear(x, w), target).to(dtype))


def on_real_ranks():
    mesh = sl.Mesh.distributed({"dp": 2, "tp": 2})
    sl.testing.check(sl.shard_fn(written), sl.shard(randn(20, 13), "<tp: S(0), dp: S(0)>", mesh))
    if hasattr(F, "linear_cross_entropy"):
        assert not check_fused(mesh, ("<dp: S(0)>", "<tp: S(0)>"), "mean", 5).fallbacks


def test_real_ranks_agree(ranks):
    ranks.run(on_real_ranks)

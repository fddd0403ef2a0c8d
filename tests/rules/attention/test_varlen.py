"""`varlen_attn` over packed documents, on a dense stand-in for its kernel, which only GPUs have."""

import pytest
import torch
from torch.nn.attention.varlen import AuxRequest, varlen_attn

import shardlang as sl
from shardlang.rules.attention import heads
from tests.reference import agrees, randn
from tests.rules.attention import dense

pytestmark = pytest.mark.cpu_only("FlashAttention has no float64")
SAME = torch.tensor([0, 5, 5, 6, 17, 24, 24], dtype=torch.int32)
OTHER = torch.tensor([0, 7, 9, 9, 14, 22, 24], dtype=torch.int32)
LAYOUTS = ["cp: S(0), tp: S(1)", "cp: S(0, blocks=2), tp: S(0)", "cp: S(1)", "tp: S(2)"]


def varlen_agrees(mesh, layout, window, keys=SAME, key_heads=4):
    def attend(q, k, v, queries, keys):
        options = {"enable_gqa": True} if key_heads != 4 else {}
        return varlen_attn(q * 2, k * 2, v, queries, keys, 11, 11, window_size=window, **options)

    tensors = [randn(24, n, 2, seed=i) for i, n in enumerate((4, key_heads, key_heads))]
    with dense.flash_attention_kernel():
        result, plan = agrees(attend, mesh, *((x, layout) for x in tensors), (SAME, "<>"), (keys, "<>"))
    return result, plan


@pytest.mark.parametrize("keys", [SAME, OTHER], ids=["self", "cross"])
@pytest.mark.parametrize("window", [(-1, 0), (-1, -1), (3, 0), (2, 3), (-1, 1), (2, -1)])
def test_documents_may_straddle_ranks(window, keys):
    result, plan = varlen_agrees(sl.Mesh.simulated({"cp": 3}), "cp: S(0, blocks=2)", window, keys)
    assert str(result.type) == "<cp: S(0, blocks=2)>" and not plan.fallbacks


@pytest.mark.skipif(torch.__version__ < "2.13", reason="varlen_attn has no enable_gqa")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_grouped_heads_are_right_under_any_layout(layout):
    varlen_agrees(sl.Mesh.simulated({"cp": 3, "tp": 2}), layout, (-1, 0), key_heads=2)


def in_rounds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heads, "GATHERED_KEY_BYTES", 0)
        _, plan = varlen_agrees(sl.Mesh.distributed({"cp": 2, "tp": 2}), LAYOUTS[0], (-1, 0))
    return sum(c.kind == "all_gather" and c.phase == "backward" for c in plan.collectives)


def test_real_ranks_gather_keys_again_in_backward(ranks):
    assert min(ranks.run(in_rounds)) >= 2


def test_the_log_sum_exp_is_split_as_the_queries_are():
    def sums(x, offsets):
        return varlen_attn(x, x, x, offsets, offsets, 11, 11, window_size=(-1, 0), return_aux=AuxRequest(lse=True))[1]

    x = randn(24, 4, 2).detach()
    with dense.flash_attention_kernel():
        result = sl.shard_fn(sums)(sl.shard(x, LAYOUTS[0], sl.Mesh.simulated({"cp": 3, "tp": 2})), SAME)
    assert str(result.type) == "<cp: S(1), tp: S(0)>"
    torch.testing.assert_close(result.full(), dense.varlen(x, x, x, SAME, SAME, right=0)[1].float())


def test_each_data_rank_may_pack_its_own_documents():
    @sl.shard_fn
    def attend(x: "<dp: V>", offsets: "<dp: V>") -> "<dp: V>":
        return varlen_attn(x, x, x, offsets, offsets, 11, 11, window_size=(-1, 0))

    x, offsets = randn(48, 2, 2), torch.cat([SAME, OTHER])
    with sl.Mesh.simulated({"dp": 2}), dense.flash_attention_kernel():
        arguments = sl.shard([x, offsets], "<dp: S(0)>")
        results, plan = attend(*arguments).shards, attend.plan(*arguments)
    for result, rows, own in zip(results, x.chunk(2), (SAME, OTHER), strict=True):
        torch.testing.assert_close(result, dense.varlen(rows, rows, rows, own, own, right=0)[0])
    assert not plan.collectives

"""`scaled_dot_product_attention` with the sequence split, and with heads that the ranks do not divide."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers

import shardlang as sl
from shardlang.graph.nodes import ATTENTION
from shardlang.rules.attention import heads
from tests.modules.models import llama
from tests.reference import agrees, kinds, randn

causal = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
LAYOUTS = ["cp: S(-2)", "cp: S(-2, blocks=3)", "cp: S(-2, blocks=2), tp: S(-2)", "cp: S(-2), tp: S(-3)"]
SHAPES = {
    "grouped": [(2, 4, 18, 4), (2, 2, 18, 4), (2, 2, 18, 4)],
    "fewer keys": [(1, 2, 24, 4), (1, 2, 10, 4), (1, 2, 10, 4)],
    "more keys": [(1, 2, 6, 4), (1, 1, 11, 4), (1, 1, 11, 4)],
    "wider values": [(1, 6, 24, 4), (1, 3, 10, 4), (1, 3, 10, 6)],
    "no batch": [(2, 12, 4)] * 3,
    "broadcast": [(2, 3, 2, 12, 4), (3, 2, 12, 4), (1, 1, 2, 12, 4)],
}


def causal_agrees(mesh, shapes, layout, **options):
    tensors = [randn(*shape, seed=i) for i, shape in enumerate(shapes)]
    types = [layout if x.shape[-2] % 6 == 0 else "cp: S(-2)" for x in tensors]
    return agrees(lambda q, k, v: causal(q * 2, k * 2, v * 2), mesh, *zip(tensors, types), **options)[1]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", SHAPES)
def test_causal_attention_is_right_wherever_the_queries_lie(name, layout):
    causal_agrees(sl.Mesh.simulated({"cp": 3, "tp": 2}), SHAPES[name], layout)


def in_rounds(kind):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heads, "GATHERED_KEY_BYTES", 0)
        shapes, mesh = [(2, 8, 12, 4), (2, 4, 12, 4), (2, 4, 12, 4)], getattr(sl.Mesh, kind)({"cp": 2, "tp": 2})
        plan = causal_agrees(mesh, shapes, "cp: S(2, blocks=2), tp: S(1)")
        mask = (randn(8, 12, 12), "cp: S(1)")
        masked = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
        agrees(masked, mesh, *((randn(*shape, seed=i), "cp: S(2)") for i, shape in enumerate(shapes)), mask)
    assert kinds(plan, "forward") == ["all_gather"] * 4
    assert sorted(kinds(plan, "backward")) == ["all_gather"] * 4 + ["reduce_scatter"] * 4


def test_long_keys_are_gathered_a_head_at_a_time_and_again_in_backward(ranks):
    in_rounds("simulated")
    ranks.run(in_rounds, "distributed")


def test_dropout_leaves_later_keys_hidden():
    q, k = (sl.shard(randn(1, 2, 12, 4), "cp: S(2, blocks=2)", sl.Mesh.simulated({"cp": 3})) for _ in range(2))
    weights = sl.shard_fn(lambda q, k: causal(q, k, torch.eye(12).double()[None, None], dropout_p=0.5))(q, k).full()
    assert not weights.triu(1).any() and 40 < weights.count_nonzero() < 116


def test_backward_is_left_no_mask_and_no_gathered_keys():
    x, saved = sl.shard(randn(1, 2, 64, 4), "cp: S(2, blocks=2)", sl.Mesh.simulated({"cp": 4})), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        sl.shard_fn(lambda x: causal(x, x.sin(), x.cos()))(x)
    assert max(tensor.untyped_storage().nbytes() for tensor in saved) == x.shards[0].nbytes


def attention_plan(cp, tokens, layout="cp: S(2)"):
    shapes = [(1, count, tokens, 128) for count in (32, 8, 8)]
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes]
    return sl.plan(sl.shard_fn(lambda *qkv: causal(*qkv)), *sl.shard(tensors, layout, sl.Mesh.abstract({"cp": cp})))


def test_causal_attention_over_128k_tokens_builds_no_mask():
    small, large = attention_plan(2, 2**14), attention_plan(16, 2**17)
    assert large.peak_bytes < 2 * small.peak_bytes < 2**17 * 2**17 // 8 and not large.fallbacks


def test_a_mask_that_the_model_makes_has_only_a_ranks_own_rows():
    def window(x):
        positions = torch.arange(x.shape[2], device=x.device)
        behind = positions[:, None] - positions
        return F.scaled_dot_product_attention(x, x, x, (behind >= 0) & (behind < 3))

    agrees(window, sl.Mesh.simulated({"cp": 2}), (randn(1, 2, 12, 4), "cp: S(2, blocks=2)"))
    x = sl.shard(torch.empty(1, 1, 2**17, 8, device="meta"), "cp: S(2)", sl.Mesh.abstract({"cp": 64}))
    assert sl.plan(sl.shard_fn(window), x).peak_bytes < 2**17 * 2**17 // 4


def test_blocks_balance_the_causal_work():
    even = attention_plan(1, 2**17).flops / 8
    assert attention_plan(8, 2**17).flops > 1.8 * even
    assert even < attention_plan(8, 2**17, "cp: S(2, blocks=8)").flops < 1.15 * even


def llama_plan(mesh, tokens, inputs, **settings):
    config = transformers.LlamaConfig(num_hidden_layers=2, max_position_embeddings=tokens, use_cache=False, **settings)
    with torch.device("meta"):
        model, ids = transformers.LlamaForCausalLM(config).bfloat16(), torch.zeros(1, tokens, dtype=torch.int64)
    inputs = dict.fromkeys(["input_ids", "labels"], inputs)
    sl.parallelize(model, sl.types_from_tp_plan(model), inputs, fsdp="cp", mesh=sl.Mesh.abstract(mesh))
    return sl.plan(model, input_ids=ids, labels=ids)


def test_llama_needs_under_twice_the_memory_for_eight_times_the_ranks_and_tokens():
    settings = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 256}
    small, large = (llama_plan({"cp": cp}, 2**13 * cp, "<cp: S(1, blocks=8)>", **settings) for cp in (2, 16))
    assert large.peak_bytes < 1.2 * small.peak_bytes and large.redundancy < 1.01


def test_transformers_builds_a_mask_only_for_a_padded_batch():
    single, ids = llama(num_hidden_layers=1), torch.arange(16).view(2, 8)
    inputs = dict.fromkeys(["input_ids", "attention_mask"], "<cp: S(1, blocks=2)>")
    model = sl.parallelize(copy.deepcopy(single), {}, inputs, mesh=sl.Mesh.simulated({"cp": 2}))
    for padded in (False, True, False):
        batch = {"input_ids": ids, "attention_mask": (ids != 15) | (not padded), "use_cache": False}
        torch.testing.assert_close(model(**batch).logits.full(), single(**batch).logits)
        calls = [n for n in sl.plan(model, **batch).graph.nodes if getattr(n, "name", "") in ATTENTION]
        assert [len(call.inputs) for call in calls] == [4 if padded else 3]


def has_mask(plan):
    return {len(n.inputs) == 4 for n in plan.graph.nodes if getattr(n, "name", "") in ATTENTION} == {True}


def own_batches(kind, name):
    torch.manual_seed(0)
    single, mesh = llama(num_hidden_layers=1, use_cache=False), getattr(sl.Mesh, kind)({"dp": 2, "cp": 2})
    inputs = dict.fromkeys(["input_ids", "labels", name], "<dp: V, cp: S(1)>")
    model = sl.parallelize(copy.deepcopy(single), {}, inputs, fsdp=("dp", "cp"), mesh=mesh)
    ids = torch.arange(16).view(2, 1, 8)
    plain, other = (torch.arange(8), torch.arange(8) % 5) if name == "position_ids" else (ids[0, 0] < 8, ids[0, 0] < 6)
    for masked in ([False, False], [False, True]):
        batches = [{"input_ids": x, "labels": x, name: (other if m else plain)[None]} for x, m in zip(ids, masked)]
        sum(single(**batch).loss for batch in batches).backward()
        if kind == "simulated":
            pieces = {key: [half for b in batches for half in b[key].chunk(2, 1)] for key in inputs}
            # The plan is the busiest rank's.
            own, batch = 1, {key: sl.from_local(pieces[key], inputs[key], mesh=mesh) for key in inputs}
        else:
            batch = batches[own := torch.distributed.get_rank() // 2]
        model(**batch).loss.backward()
        assert has_mask(sl.plan(model, **batch)) == masked[own]
        for weight, whole in zip(model.parameters(), single.parameters(), strict=True):
            torch.testing.assert_close(weight.grad.full(), whole.grad)


def test_only_the_ranks_whose_own_batch_is_padded_or_packed_build_a_mask(ranks):
    own_batches("simulated", "position_ids")
    ranks.run(own_batches, "distributed", "attention_mask")


def test_a_plan_has_no_mask_if_it_can_read_the_batch_and_otherwise_only_a_ranks_rows():
    tokens, inputs = 2**14, dict.fromkeys(["input_ids", "position_ids"], "<cp: S(1, blocks=8)>")
    model = sl.parallelize(llama(num_hidden_layers=1, use_cache=False), {}, inputs, mesh=sl.Mesh.abstract({"cp": 32}))
    positions = torch.arange(tokens)[None]
    plain, unknown = (sl.plan(model, input_ids=x, position_ids=x) for x in (positions, positions.to("meta")))
    assert not has_mask(plain) and has_mask(unknown)
    assert plain.peak_bytes < unknown.peak_bytes < tokens * tokens // 2


def test_attention_stays_split_with_28_heads_on_8_ranks():
    settings = {"num_key_value_heads": 4, "head_dim": 128, "hidden_size": 3584, "intermediate_size": 64}
    uneven, even = (
        llama_plan({"tp": 8}, 4096, "<>", num_attention_heads=n, vocab_size=256, **settings) for n in (28, 32)
    )
    assert uneven.flops <= even.flops and uneven.peak_bytes < 1.1 * even.peak_bytes


def block(x, q, k, o):
    q, k = (F.linear(x, w).view(*x.shape[:2], -1, 4).transpose(1, 2) for w in (q, k))
    return F.linear(causal(q, k, k.sin()).transpose(1, 2).flatten(2), o)


def uneven_heads(kind, query_heads, key_heads):
    weights = [(randn(4 * query_heads, 5), "tp: S(0)"), (randn(4 * key_heads, 5), "tp: S(0)")]
    out = (randn(5, 4 * query_heads), "tp: S(1)")
    _, plan = agrees(block, getattr(sl.Mesh, kind)({"tp": 4}), (randn(2, 6, 5), "tp: I"), *weights, out)
    assert kinds(plan, "forward").count("all_to_all") >= 4 and "all_reduce" in kinds(plan, "forward")


@pytest.mark.parametrize("counts", [(6, 2), (6, 6), (7, 1), (10, 5)])
def test_heads_that_the_ranks_do_not_divide_are_right(counts):
    uneven_heads("simulated", *counts)


def test_a_real_rank_without_a_head_joins_the_others(ranks):
    ranks.run(uneven_heads, "distributed", 6, 2)

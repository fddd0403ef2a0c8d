"""`flex_attention`, against PyTorch's own forward, and against a dense equivalent for gradients."""

import functools

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, flex_attention

import shardlang as sl
from shardlang.rules.attention import flex_kernels, heads
from tests.reference import kinds, randn
from tests.rules.attention import dense

pytestmark = [pytest.mark.cpu_only("the fused kernel has no float64"), pytest.mark.filterwarnings("ignore:flex_att")]
compiled = torch.compile(flex_attention)
DOCUMENTS = torch.tensor([[0] * 5 + [1] * 7, [0] * 2 + [1] * 9 + [2]])
LAYOUTS = ["a: S(0), b: S(1)", "a: S(2, blocks=2), b: S(1)", "a: S(1), b: S(2)", "a: S(2), b: S(2)"]


def causal(b, h, q, kv):
    return q >= kv


def within(documents):
    return and_masks(causal, lambda b, h, q, kv: (documents[b, q] == documents[b, kv]) & (q - kv <= 3 + h))


def biased(slopes, table):
    return lambda score, b, h, q, kv: 3 * torch.tanh(score / 3) - slopes[h] * (q - kv) + table[(1 - kv + q) % 5] * b


def operands():
    return [randn(2, 4, 12, 4), randn(2, 2, 12, 4), randn(2, 2, 12, 3), randn(4), randn(5)]


def gradients_agree(mesh, layout, inside, attention=compiled, **options):
    def make(documents):
        return create_block_mask(within(documents), 2, 4, 12, 12, "cpu", BLOCK_SIZE=5)

    def attend(q, k, v, slopes, table, mask):
        mask = make(mask) if inside else mask
        out, aux = attention(q, k, v, biased(slopes, table), mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return out * aux.lse.unsqueeze(-1)

    wholes, function = operands(), sl.shard_fn(attend, **options)
    args = [sl.shard(x, type, mesh) for x, type in zip(wholes, [layout] * 3 + ["b: S(0)"] * 2)]
    mask = sl.shard(DOCUMENTS, "a: S(0)", mesh) if inside else make(DOCUMENTS)
    result = function(*args, mask)
    out, lse = dense.flex(*wholes[:3], biased(*wholes[3:]), within(DOCUMENTS))
    expected = out * lse.unsqueeze(-1)
    torch.testing.assert_close(result.full(), expected)
    for root in (result, expected):
        root.backward(randn(*expected.shape).detach())
    torch.testing.assert_close([arg.grad.full() for arg in args], [whole.grad for whole in wholes])
    assert result.type == args[0].type
    return function.plan(*args, mask)


@pytest.mark.parametrize("inside", [True, False], ids=["mask made inside", "mask passed in"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_indices_stay_global_and_captured_tensors_get_gradients(layout, inside):
    assert not gradients_agree(sl.Mesh.simulated({"a": 3, "b": 2}), layout, inside).fallbacks


def in_rounds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heads, "GATHERED_KEY_BYTES", 0)
        plan = gradients_agree(sl.Mesh.distributed({"a": 4}), "a: S(2)", True, flex_attention)
    return kinds(plan, "backward").count("all_gather")


def test_real_ranks_gather_keys_a_head_at_a_time_and_again_in_backward(ranks):
    assert min(ranks.run(in_rounds)) >= 2


def test_the_forward_is_pytorchs_own():
    q, k, v, slopes, table = (x.detach() for x in operands())
    mask = create_block_mask(lambda b, h, q, kv: (q > kv) & (DOCUMENTS[b, q] > 0), 2, None, 12, 12, "cpu")

    def attend(q, k, v):
        return flex_attention(q, k, v, biased(slopes, table), mask, scale=0.3, enable_gqa=True)

    result = sl.shard_fn(attend)(*sl.shard([q, k, v], LAYOUTS[1], sl.Mesh.simulated({"a": 3, "b": 2})))
    torch.testing.assert_close(result.full(), attend(q, k, v))


def test_a_tensor_that_is_indexed_by_batch_head_or_query_is_not_gathered():
    def attend(x, bias):
        return compiled(x, x, x, lambda score, b, h, q, kv: score + bias[b, h, q, kv])

    x, bias = randn(2, 4, 6, 2), randn(2, 4, 6, 6)
    args = sl.shard([x, bias], "a: S(0), b: S(1)", sl.Mesh.simulated({"a": 2, "b": 2}))
    assert not sl.plan(sl.shard_fn(attend), *args).collectives
    torch.testing.assert_close(sl.shard_fn(attend)(*args).full(), dense.attention(x, x, x, True, bias.add)[0])


@pytest.mark.parametrize("attention, sees", [(compiled, "its block"), (flex_attention, "everything")])
def test_tables_without_a_function_mean_what_they_do_on_one_device(attention, sees):
    ones, diagonal = torch.ones(1, 1, 3, dtype=torch.int32), torch.arange(3, dtype=torch.int32).view(1, 1, 3, 1)
    mask, x = BlockMask.from_kv_blocks(ones, diagonal.expand(1, 1, 3, 3), BLOCK_SIZE=4), randn(1, 1, 12, 2)
    attend = sl.shard_fn(lambda x: attention(x, x, x, block_mask=mask))
    expected, _ = dense.flex(x, x, x, mask_mod=lambda b, h, q, kv: (q // 4 == kv // 4) | (sees == "everything"))
    torch.testing.assert_close(attend(sl.shard(x, "a: S(2)", sl.Mesh.simulated({"a": 2}))).full(), expected)


def test_a_mask_that_is_returned_has_pytorchs_tables():
    def make(documents):
        return create_block_mask(within(documents), 2, 4, 12, 12, "cpu", BLOCK_SIZE=(5, 2))

    with sl.Mesh.simulated({"a": 2}):
        tables = sl.shard_fn(lambda documents: make(documents).as_tuple()[2:10])(sl.shard(DOCUMENTS, "a: S(0)"))
    torch.testing.assert_close([table.full() for table in tables], list(make(DOCUMENTS).as_tuple()[2:10]))


def test_a_rank_gives_the_fused_kernel_the_tables_of_its_own_queries():
    rows = torch.tensor([2, 3, 4, 5, 6, 9, 10, 11])
    whole = create_block_mask(causal, None, None, 12, 12, "cpu", BLOCK_SIZE=2)
    own = create_block_mask(lambda b, h, q, kv: rows[q] >= kv, None, None, 8, 12, "cpu", BLOCK_SIZE=2)
    tables = flex_kernels.tables_of_blocks(flex_kernels.blocks_of_tables(rows, whole.as_tuple()[2:6], 2, 6), 2)
    torch.testing.assert_close(tables, list(own.as_tuple()[2:10]))


class Attend(torch.nn.Module):
    def forward(self, x, mask):
        return compiled(x, x, x, block_mask=mask)


@pytest.mark.parametrize("as_module", [False, True])
def test_the_next_batchs_mask_needs_no_new_trace_unless_a_number_in_it_changes(as_module):
    def window(documents, size):
        return and_masks(lambda b, h, q, kv: documents[q] == documents[kv], functools.partial(near, size=size))

    def near(b, h, q, kv, size):
        return (q - kv).abs() < size

    mesh, x = sl.Mesh.simulated({"a": 2}), randn(1, 2, 12, 2)
    attend = sl.parallelize(Attend(), {}, mesh=mesh) if as_module else sl.shard_fn(Attend().forward)
    graphs, split = [], sl.shard(x, "a: S(2)", mesh)
    for documents, size in [(DOCUMENTS[0], 3), (DOCUMENTS[1], 3), (DOCUMENTS[1], 4)]:
        mask = create_block_mask(window(documents, size), None, None, 12, 12, "cpu", BLOCK_SIZE=4)
        torch.testing.assert_close(attend(split, mask).full(), dense.flex(x, x, x, mask_mod=mask.mask_mod)[0])
        graphs.append(sl.plan(attend, split, mask).graph)
    assert graphs[0] is graphs[1] is not graphs[2]


def test_changes_to_a_closed_over_mask_and_to_its_settings_are_seen():
    x, settings = randn(1, 2, 12, 2), {"window": 3}
    mask = create_block_mask(causal, None, None, 12, 12, "cpu")
    attend, split = sl.shard_fn(lambda x: Attend()(x, mask)), sl.shard(x, "a: S(2)", sl.Mesh.simulated({"a": 2}))

    def near(b, h, q, kv):
        return (q >= kv) & (q - kv < settings["window"])

    for mask.mask_mod, settings["window"] in [(causal, 3), (near, 3), (near, 5)]:
        torch.testing.assert_close(attend(split).full(), dense.flex(x, x, x, mask_mod=mask.mask_mod)[0])


def test_a_mask_over_128k_tokens_is_made_for_a_ranks_own_queries():
    def attend(q, k, documents):
        tokens = len(documents)
        mask_mod = and_masks(causal, lambda b, h, q, kv: documents[q] == documents[kv])
        return compiled(q, k, -k, block_mask=create_block_mask(mask_mod, 1, 1, tokens, tokens), enable_gqa=True)

    def plan(cp, tokens):
        with sl.Mesh.abstract({"cp": cp}), torch.device("meta"):
            q, k = (torch.empty(1, n, tokens, 128, dtype=torch.bfloat16, requires_grad=True) for n in (32, 8))
            args = *sl.shard([q, k], "cp: S(2, blocks=8)"), torch.empty(tokens, dtype=torch.int32)
        return sl.plan(sl.shard_fn(attend), *args)

    assert plan(16, 2**17).peak_bytes < 2 * plan(2, 2**14).peak_bytes


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"score_mod": lambda score, b, h, q, kv: score if q > kv else -score}, "cannot branch"),
        ({"score_mod": lambda score, b, h, q, kv: Doubled.apply(score)}, "autograd.Function"),
        ({"score_mod": lambda score, b, h, q, kv: score * torch.ones(2)}, "no dimensions"),
        ({"block_mask": create_block_mask(causal, None, None, 3, 6, "cpu")}, "whole tensors' sizes"),
        ({"key": torch.ones(1, 1, 6, 2), "value": torch.ones(1, 1, 6, 2)}, "enable_gqa"),
    ],
)
def test_bad_arguments_are_refused_at_the_users_line(arguments, message):
    x = sl.shard(torch.ones(1, 2, 6, 2), "a: S(2)", sl.Mesh.simulated({"a": 2}))
    with pytest.raises(sl.ShardTypeError, match=message) as raised:
        sl.shard_fn(lambda x: flex_attention(x, **{"key": x, "value": x} | arguments))(x)
    assert "test_flex.py" in str(raised.value)

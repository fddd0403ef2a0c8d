"""Attention with the sequence split, on the fused kernels, against dense attention in float64."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import shardlang as sl
from tests.rules.attention import dense

TOKENS = 320
"""With two blocks on two ranks, a rank's ranges straddle the kernels' tiles."""
HAS_KERNELS = torch.cuda.is_available() and torch.version.cuda is not None
OFFSETS = [0, 70, 70, 250, TOKENS]


def agrees(function, reference, device, shapes, dim, real_ranks=False, **options):
    generator = torch.Generator().manual_seed(0)
    *tensors, cotangent = (torch.randn(shape, generator=generator).bfloat16().to(device) for shape in shapes)
    mesh = sl.Mesh.distributed({"cp": 2}) if real_ranks else sl.Mesh.simulated({"cp": 2}, device=device)
    wholes = [x.double().requires_grad_() for x in tensors]
    args = sl.shard([x.requires_grad_() for x in tensors], f"<cp: S({dim}, blocks=2)>", mesh)
    result, expected = sl.shard_fn(function, **options)(*args), reference(*wholes)
    result.backward(cotangent)
    expected.backward(cotangent.double())
    for got, wanted in zip([result, *(arg.grad for arg in args)], [expected, *(whole.grad for whole in wholes)]):
        assert (got.full().double() - wanted).norm() < 2 * torch.finfo(torch.bfloat16).eps * wanted.norm()


def causal(b, h, q, kv):
    return q >= kv


def causal_agrees(device, backend, key_heads, **options):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=key_heads != 4)

    shapes = [(2, heads, TOKENS, 32) for heads in (4, key_heads, key_heads, 4)]
    with sdpa_kernel(backend) if HAS_KERNELS and device == "cuda" else contextlib.nullcontext():
        agrees(attend, lambda *qkv: dense.flex(*qkv, mask_mod=causal)[0], device, shapes, 2, **options)


@pytest.mark.parametrize("backend, key_heads", [(SDPBackend.FLASH_ATTENTION, 2), (SDPBackend.EFFICIENT_ATTENTION, 4)])
def test_causal_attention_runs_on_each_fused_kernel(device, backend, key_heads):
    causal_agrees(device, backend, key_heads)


def flex_agrees(device, **options):
    documents = torch.bucketize(torch.arange(TOKENS), torch.tensor(OFFSETS), right=True).to(device)
    slopes, compiled = torch.linspace(0.01, 0.04, 4).to(device), torch.compile(flex_attention)

    def same_document(b, h, q, kv):
        return (q >= kv) & (documents[q] == documents[kv])

    def alibi(score, b, h, q, kv):
        return score - slopes[h] * (q - kv)

    def attend(q, k, v):
        mask = create_block_mask(same_document, None, None, TOKENS, TOKENS, q.device)
        return compiled(q, k, v, alibi, mask, enable_gqa=True)

    shapes = [(2, heads, TOKENS, 32) for heads in (4, 2, 2, 4)]
    agrees(attend, lambda *qkv: dense.flex(*qkv, alibi, same_document)[0], device, shapes, 2, **options)


def test_flex_attention_has_the_gradients_of_its_dense_equivalent(device):
    flex_agrees(device)


def test_flex_attention_runs_within_a_compiled_function(device):
    if device == "cpu":
        pytest.skip("the CPU has no fused kernel to keep apart, and compiling takes long")
    flex_agrees(device, compile=True)


def varlen_agrees(device, window, **options):
    offsets = torch.tensor(OFFSETS, dtype=torch.int32, device=device)

    def attend(q, k, v):
        return varlen_attn(q, k, v, offsets, offsets, 180, 180, window_size=window)

    def reference(q, k, v):
        return dense.varlen(q, k, v, offsets, offsets, *window)[0]

    with dense.flash_attention_kernel():
        agrees(attend, reference, device, [(TOKENS, 2, 32)] * 4, 0, **options)


@pytest.mark.parametrize("window", [(-1, 0), (-1, -1), (40, 9)])
def test_packed_documents_may_straddle_ranks(device, window):
    varlen_agrees(device, window)


def on_real_ranks(device):
    causal_agrees(device, SDPBackend.FLASH_ATTENTION, 2, real_ranks=True)
    flex_agrees(device, real_ranks=True)
    varlen_agrees(device, (-1, 0), real_ranks=True)


def test_real_ranks_run_all_three(pair, device):
    pair.run(on_real_ranks, device)

"""The simulator on one device, in bfloat16 with fused attention."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardlang as sl
from shardlang.examples import llama

CONFIG = llama.Config(vocab=64, width=128, hidden=96, layers=2, heads=4, kv_heads=2)
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def loss(params, tokens):
    return llama.loss(params, tokens, tokens, CONFIG)


def assert_near_one_device(device, dtype, **options):
    mesh = sl.Mesh.simulated({"dp": 2, "tp": 2}, device=device)
    whole = llama.init(CONFIG, dtype=dtype, device=device)
    tokens = torch.randint(CONFIG.vocab, (4, 32), generator=torch.Generator().manual_seed(0)).to(device)
    args = sl.shard((whole, tokens), (llama.storage_types(CONFIG), llama.BATCH), mesh)
    with sdpa_kernel(FUSED), torch.autocast(device, torch.bfloat16, enabled=dtype != torch.bfloat16):
        ours, theirs = sl.shard_fn(loss, **options)(*args), loss(whole, tokens)
    ours.backward()
    theirs.backward()
    assert ours.device.type == device and ours.item() == pytest.approx(theirs.item(), rel=2e-2)
    for (name, weight), reference in zip(llama.named(args[0]).items(), llama.named(whole).values()):
        # bfloat16 has 8 bits, and the sums are taken in another order.
        assert (weight.grad.full() - reference.grad).float().norm() < 5e-2 * reference.grad.float().norm(), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "autocast"])
def test_a_fully_sharded_llama_has_the_gradients_of_one_device(device, dtype):
    assert_near_one_device(device, dtype, regather_activations=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_same_compiled_for_the_gpu():
    assert_near_one_device("cuda", torch.bfloat16, compile=True)


def test_dropout_differs_between_shards_and_not_between_replicas(device):
    mesh = sl.Mesh.simulated({"dp": 2, "tp": 2}, device=device)
    shards = sl.shard_fn(lambda x: F.dropout(x))(sl.shard(torch.ones(256, device=device), "<dp: S(0)>", mesh)).shards
    assert torch.equal(shards[0], shards[1]) and not torch.equal(shards[0], shards[2])

"""torchtitan's dense models, unmodified, against one device. They are skipped unless it is installed:

pip install --no-deps torchtitan==0.4.0 spmd_types==0.3.1 torch_remat==0.2.2 einops
"""

import contextlib
import dataclasses
import importlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed import pipelining

import shardlang as sl
from tests.rules.attention import dense

pytest.importorskip("torchtitan")
pytestmark = pytest.mark.cpu_only("the models are built for the CPU")

TENSOR = {
    "tok_embeddings.weight": "<tp: S(0)>",
    "*.wqkv.weight": "<tp: S(0)>",
    "*.w13.weight": "<tp: S(1)>",
    "*.wo.weight": "<tp: S(1)>",
    "*.w2.weight": "<tp: S(1)>",
    "lm_head.weight": "<tp: S(0)>",
}
SEQUENCE = {"layers.*": "<tp: S(0)> -> <tp: S(0)>"}
CONTEXT = dict.fromkeys(["tokens", "positions"], "<cp: S(0, blocks=2)>")
OWN_BATCHES = dict.fromkeys(CONTEXT, "<dp: V, cp: S(0, blocks=2)>") | {"attention_metadata": "<dp: V>"}
RECIPES = {
    "fsdp": ({"dp": 4}, {}, dict.fromkeys(["tokens", "positions"], "<dp: S(0)>")),
    "tensor": ({"tp": 4}, TENSOR, {}),
    "sequence": ({"tp": 4}, TENSOR | SEQUENCE, {}),
    "context": ({"cp": 4}, {}, CONTEXT),
    "all": ({"cp": 2, "tp": 2}, TENSOR | SEQUENCE, CONTEXT),
}


def configure(family, flavor, attention, tokens, layers):
    # torchtitan follows PyTorch's nightly builds. It imports these two names for its mixtures of experts.
    with pytest.MonkeyPatch.context() as patch:
        for name in {"analyze_pipeline_activation_liveness", "PipelineStageInfo"} - vars(pipelining).keys():
            patch.setattr(pipelining, name, object, raising=False)
        models = importlib.import_module(f"torchtitan.models.{family}")
    from torchtitan.config.parallelism import ParallelismConfig

    config = models.build_model_config(flavor, parallelism=ParallelismConfig(), seq_len=tokens, attn_backend=attention)
    return dataclasses.replace(config, layers=config.layers[:layers])


def batch(model, lengths):
    positions = torch.cat([torch.arange(n) for n in lengths])
    tokens = torch.randint(2048, positions.shape, generator=torch.Generator().manual_seed(lengths[0]))
    with torch.compiler.set_stance("force_eager"):
        metadata = model._get_attention_metadata(positions, max_num_documents=4, max_context_length=32)
    return {"tokens": tokens, "positions": positions, "attention_metadata": metadata}


@contextlib.contextmanager
def dense_flex():
    """For the model on one device, since flex attention has no backward on the CPU."""
    from torchtitan.models.common.attention import FlexInnerAttention

    def attend(q, k, v, block_mask, **_):
        return dense.flex(q, k, v, mask_mod=block_mask.mask_mod)[0], None

    with mock.patch.object(FlexInnerAttention, "_compiled_flex_attn", attend):
        yield


def loss_of(model, given):
    return F.cross_entropy(model(**given), given["tokens"].roll(1))


def trains_as_on_one_device(kind, family, attention, recipe):
    config, (shape, types, inputs) = configure(family, "debugmodel", attention, 32, 2), recipe
    with torch.device("meta"):
        model, single = config.build(), config.build()
    mesh = getattr(sl.Mesh, kind)(shape)
    sl.parallelize(model, types, inputs, fsdp=("dp", "cp"), mesh=mesh)
    single.to_empty(device="cpu")
    with torch.no_grad():
        for each in (model, single):
            each.init_states(buffer_device=mesh.device)
    single.load_state_dict({name: weight.full() for name, weight in model.state_dict().items()})
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, single)]
    # The model itself casts the operands of `varlen_attn` to bfloat16.
    tolerance, graphs = 1e-2 if attention == "varlen" else 1e-5, set()
    own, count = (torch.distributed.get_rank() // 2, 2) if inputs == OWN_BATCHES else (0, 1)
    for lengths in ([[5, 20, 7], [32]], [[13, 19], [1, 2, 29]]):
        batches = [batch(single, each) for each in lengths[:count]]
        with dense.flash_attention_kernel():
            loss = loss_of(model, batches[own])
            with dense_flex():
                expected = [loss_of(single, given) for given in batches]
            for each in (loss, sum(expected)):
                each.backward()
        assert loss.item() == pytest.approx(expected[own].item(), rel=tolerance / 10)
        for (name, weight), whole in zip(model.named_parameters(), single.parameters(), strict=True):
            assert (weight.grad.full() - whole.grad).norm() < tolerance * whole.grad.norm(), name
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        plan = sl.plan(model, **batches[own])
        graphs.add(plan.graph)
    assert len(graphs) == 1 and not plan.fallbacks and plan.redundancy == 1


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("attention", ["flex", "varlen"])
@pytest.mark.parametrize("family", ["llama3", "qwen3"])
def test_a_model_trains_from_the_meta_device(family, attention, recipe):
    trains_as_on_one_device("simulated", family, attention, RECIPES[recipe])


@pytest.mark.parametrize("family, attention", [("llama3", "varlen"), ("qwen3", "flex")])
def test_a_model_trains_on_real_ranks(ranks, family, attention):
    ranks.run(trains_as_on_one_device, "distributed", family, attention, RECIPES["all"])


@pytest.mark.parametrize("family, attention", [("llama3", "flex"), ("qwen3", "varlen")])
def test_each_data_rank_may_bring_its_own_documents(ranks, family, attention):
    ranks.run(trains_as_on_one_device, "distributed", family, attention, ({"dp": 2, "cp": 2}, {}, OWN_BATCHES))


def test_llama_3_8b_needs_no_more_memory_for_eight_times_the_ranks_and_tokens():
    config = configure("llama3", "8B", "varlen", 2**17, 4)
    from torchtitan.models.common.attention import VarlenAttentionMetadata, VarlenInnerAttention

    def plan(cp, tokens):
        with torch.device("meta"):
            model, ids = config.build(), torch.zeros(tokens, dtype=torch.int64)
            offsets = torch.zeros(65, dtype=torch.int32)
        inputs, mesh = dict.fromkeys(CONTEXT, "<cp: S(0, blocks=8)>"), sl.Mesh.abstract({"cp": cp, "tp": 8})
        sl.parallelize(model, TENSOR | SEQUENCE, inputs, fsdp="cp", mesh=mesh, param_dtype=torch.bfloat16)
        metadata = VarlenAttentionMetadata(offsets, offsets, tokens, tokens)
        return sl.plan(model, ids, ids, {VarlenInnerAttention: metadata})

    short, long = plan(2, 2**14), plan(16, 2**17)
    assert long.peak_bytes < 1.2 * short.peak_bytes and not long.fallbacks and long.redundancy == 1

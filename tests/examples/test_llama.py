"""The model equals one device on every mesh, and communicates no more than Megatron-LM."""

from collections import Counter

import attrs
import pytest
import torch

import shardlang as sl
from shardlang.examples import llama
from tests.ranks import counting
from tests.reference import without_a_rule

EVEN = llama.Config(vocab=16, width=32, hidden=24, layers=1, heads=8, kv_heads=4)
# Nothing here divides by 2 or 4, and 3 key heads or 3 sequences leave one of 4 ranks empty.
UNEVEN = llama.Config(vocab=13, width=18, hidden=11, layers=1, heads=3, kv_heads=3)
SIZES = {"even": (EVEN, 4, 8), "uneven": (UNEVEN, 3, 5)}
MESHES = {"dp4": {"dp": 4}, "tp4": {"tp": 4}, "dp2_tp2": {"dp": 2, "tp": 2}}


def inputs(config, batch, length):
    generator = torch.Generator().manual_seed(0)
    return list(torch.randint(config.vocab, (2, batch, length), generator=generator))


def compare_with_one_device(make_mesh, shape, sizes, sequence_parallel=True, fsdp=True):
    mesh = getattr(sl.Mesh, make_mesh)(shape)
    config, batch, length = SIZES[sizes]
    config = attrs.evolve(config, sequence_parallel=sequence_parallel)
    whole, data = llama.init(config, dtype=torch.float64, device=mesh.device), inputs(config, batch, length)
    params = sl.shard(whole, llama.storage_types(config, fsdp), mesh=mesh)
    args = (params, *sl.shard(data, llama.BATCH, mesh=mesh), config)
    plan = llama.loss.plan(*args)
    with counting() as calls:
        loss = llama.loss(*args)
        loss.backward()
    expected = llama.loss(whole, *data, config)
    expected.backward()
    torch.testing.assert_close(
        {"loss": loss.full()} | {name: weight.grad.full() for name, weight in llama.named(params).items()},
        {"loss": expected} | {name: weight.grad for name, weight in llama.named(whole).items()},
        rtol=1e-10,
        atol=1e-12,
    )
    assert not without_a_rule(plan)
    return Counter(call.kind for call in calls), Counter(c.kind for c in plan.collectives)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("mesh", MESHES)
def test_simulated_loss_and_gradients_equal_one_device(mesh, sizes):
    compare_with_one_device("simulated", MESHES[mesh], sizes)


@pytest.mark.parametrize(("sequence_parallel", "fsdp"), [(False, False), (False, True), (True, False)])
def test_sequence_parallelism_and_fsdp_can_each_be_left_out(sequence_parallel, fsdp):
    compare_with_one_device("simulated", MESHES["dp2_tp2"], "uneven", sequence_parallel, fsdp)


@pytest.mark.parametrize(("mesh", "sizes"), [("dp2_tp2", "even"), ("dp2_tp2", "uneven"), ("tp4", "uneven")])
def test_real_ranks_equal_one_device_and_call_the_collectives_of_the_plan(ranks, mesh, sizes):
    for called, planned in ranks.run(compare_with_one_device, "distributed", MESHES[mesh], sizes):
        assert called == planned


def layer_collectives(scale, sequence_parallel):
    """One layer's collectives, forward and backward, and the most bytes that its norms' gradients take."""
    if scale == "toy":
        mesh, config, shape, device = sl.Mesh.simulated({"tp": 2}), EVEN, (2, 8), "cpu"
    else:
        config = llama.Config(width=4096, hidden=14_336, layers=1, heads=32, kv_heads=8)
        mesh, shape, device = sl.Mesh.abstract({"tp": 8}), (8, 4096), "meta"
    config = attrs.evolve(config, sequence_parallel=sequence_parallel)
    params = sl.shard(llama.init(config, device=device), llama.storage_types(config), mesh=mesh)
    x = torch.zeros(*shape, config.width, device=device, requires_grad=True)
    plan = llama.decoder.plan(params["layers"], sl.shard(x, config.residual, mesh=mesh), config)
    tp = mesh.shape["tp"]
    return plan.collectives, 2 * (2 * config.width * 4 * (tp - 1) // tp)


@pytest.mark.parametrize("scale", ["toy", "large"])
def test_a_tensor_parallel_layer_takes_four_all_reduces(scale):
    collectives, _ = layer_collectives(scale, sequence_parallel=False)
    assert Counter((c.kind, c.phase) for c in collectives) == {
        ("all_reduce", "forward"): 2,
        ("all_reduce", "backward"): 2,
    }


@pytest.mark.parametrize("scale", ["toy", "large"])
def test_a_sequence_parallel_layer_takes_four_gathers_four_scatters_and_the_norms_gradients(scale):
    collectives, norm_bytes = layer_collectives(scale, sequence_parallel=True)
    assert Counter((c.kind, c.phase) for c in collectives if c.kind != "all_reduce") == {
        (kind, phase): 2 for kind in ("all_gather", "reduce_scatter") for phase in ("forward", "backward")
    }
    reductions = [c for c in collectives if c.kind == "all_reduce"]
    assert {c.phase for c in reductions} == {"backward"}
    assert sum(c.bytes for c in reductions) == norm_bytes


def test_the_model_is_the_llama_of_transformers():
    import transformers  # here, since each rank imports this file

    config = attrs.evolve(EVEN, layers=2)
    params, (tokens, _) = llama.init(config), inputs(config, 2, 8)
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=config.vocab,
            hidden_size=config.width,
            intermediate_size=config.hidden,
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            num_key_value_heads=config.kv_heads,
            rms_norm_eps=1e-5,
        )
    )
    order = ["q", "k", "v", "out", "gate", "up", "down", "attention_norm", "mlp_norm"]
    layers = [weights[name] for weights in params["layers"] for name in order]
    ours = [params["embedding"], *layers, params["norm"], params["head"]]
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours, strict=True)))
    torch.testing.assert_close(llama.logits(params, tokens, config), theirs(tokens).logits)


def test_the_largest_model_has_70_billion_parameters_and_needs_no_memory():
    weights = llama.named(llama.init(llama.LLAMA_70B, device="meta")).values()
    assert all(weight.is_meta for weight in weights)
    assert round(sum(weight.numel() for weight in weights) / 1e9, 1) == 70.6

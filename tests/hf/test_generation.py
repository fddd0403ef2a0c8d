"""`generate` on a parallel model gives one device's tokens."""

import pytest
import torch
import transformers

import shardlang as sl
from tests.modules.models import INPUTS, TENSOR_PARALLEL, grid, llama, on_real_ranks, pair, traces

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps changing", "ignore:`past_key_values` is deprecated")
MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})
PROMPTS = torch.tensor([[5, 9, 14, 3], [0, 0, 7, 21]])
WAYS = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 20, "temperature": 2.0, "repetition_penalty": 1.2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "static cache": {"cache_implementation": "static"},
    "beams with a static cache": {"cache_implementation": "static", "num_beams": 2},
}


def untied():
    return llama(tie_word_embeddings=False, num_hidden_layers=1)


def generate(model, prompts=PROMPTS, seed=0, **options):
    torch.manual_seed(seed)
    options = {"max_new_tokens": 3, "eos_token_id": None, "pad_token_id": 0, "disable_compile": True} | options
    return model.eval().generate(prompts, attention_mask=prompts.ne(0).long(), **options)


def generates(mesh, way):
    reference, model = pair(untied, TENSOR_PARALLEL[llama] | {"lm_head.weight": "<tp: S(0)>"}, INPUTS, None, grid(mesh))
    tokens = generate(model, seed=mesh.rank, disable_compile=False, **WAYS[way])
    assert type(tokens) is torch.Tensor and tokens.equal(generate(reference, **WAYS[way]))


@pytest.mark.parametrize("way", WAYS)
def test_padded_prompts_continue_as_on_one_device(way):
    generates(MESH, way)


@pytest.mark.parametrize("way", ["sampling", "beams with a static cache"])
def test_real_ranks_generate_one_devices_tokens_however_they_were_seeded(ranks, way):
    ranks.run(on_real_ranks, generates, way)


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4, "vocab_size": 37}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def translates(mesh, way):
    types = {"*.[qkv].weight": "<tp: S(0)>", "*.o.weight": "<tp: S(1)>", "shared.weight": "<tp: S(0)>"}
    reference, model = pair(t5, types, INPUTS, "dp", grid(mesh))
    got, expected = (
        generate(m, output_scores=True, return_dict_in_generate=True, **WAYS[way]) for m in (model, reference)
    )
    assert got.sequences.equal(expected.sequences)
    torch.testing.assert_close(got.scores, expected.scores, rtol=1e-4, atol=1e-4)


def test_an_encoder_decoder_generates_as_on_one_device(on_four):
    on_four(translates, "beams")


def own_prompts():
    mesh = sl.Mesh.distributed({"dp": 2, "tp": 2})
    reference, model = pair(untied, TENSOR_PARALLEL[llama], dict.fromkeys(INPUTS, "<dp: V>"), "dp", mesh)
    row = mesh.rank // 2
    prompts, options = (PROMPTS, PROMPTS[:1, :3])[row], {"do_sample": True, "max_new_tokens": 2 + 2 * row}
    tokens, after = generate(model, prompts, seed=mesh.rank, **options), torch.rand(()).item()
    assert tokens.equal(generate(reference, prompts, seed=2 * row, **options))
    return after


def test_data_ranks_sample_from_prompts_of_their_own_and_stop_at_different_times(ranks):
    assert len(set(ranks.run(own_prompts))) == 4


def test_prompts_may_be_sharded():
    mesh = sl.Mesh.simulated({"dp": 2})
    reference, model = pair(untied, {}, INPUTS, "dp", mesh)
    assert generate(model, sl.shard(PROMPTS, "<dp: S(0)>", mesh)).equal(generate(reference))


def test_a_cache_of_the_users_is_filled_reset_and_used_again_without_a_trace():
    reference, model = pair(untied, TENSOR_PARALLEL[llama], mesh=MESH)
    cache, expected = transformers.StaticCache(model.config, max_cache_len=8), generate(reference)
    for attempt in range(3):
        with torch.inference_mode(), traces() as made:
            assert generate(model, past_key_values=cache).equal(expected)
            cache.reset()
        assert attempt < 2 or not made

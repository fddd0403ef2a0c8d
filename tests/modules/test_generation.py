"""Greedy decoding on a tensor-parallel mesh, with a key-value cache."""

import pytest
import torch
import transformers

import shardlang as sl
from shardlang.cache import entry
from tests.modules.models import INPUTS, TENSOR_PARALLEL, batch, build, gpt2, llama, phi3
from tests.reference import without_a_rule

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
PROMPT = torch.tensor([[5, 9, 14, 3], [30, 7, 7, 21]])
NEW = 10


@torch.no_grad()
def decode(sharded, cache, prompt=PROMPT, mask=None):
    tokens = [prompt]
    for _ in range(NEW):
        logits = sharded(tokens[-1], attention_mask=mask, past_key_values=cache, logits_to_keep=1).logits
        tokens.append(logits.full().argmax(-1))
    return torch.cat(tokens, 1)


def on_one_device(model, prompt=PROMPT, mask=None):
    mask = torch.ones_like(prompt) if mask is None else mask
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "max_new_tokens": NEW}
    return model.eval().generate(prompt, attention_mask=mask, **settings)


def static_cache(model):
    return transformers.StaticCache(model.config, max_cache_len=PROMPT.shape[1] + NEW)


def train_then_decode(make, make_mesh):
    model = build(make, vocab_size=37, tie_word_embeddings=False)
    training = sl.shard_module(model, TENSOR_PARALLEL[make], INPUTS, "dp", make_mesh({"dp": 4}))
    training(**batch(model)).loss.backward()
    torch.optim.SGD(training.parameters(), 0.03).step()
    untrained = on_one_device(model)
    model.load_state_dict(training.full_state_dict())
    expected = on_one_device(model)
    assert not expected.equal(untrained) and len(expected[:, -NEW:].unique()) > 2
    serving = sl.shard_module(training, TENSOR_PARALLEL[make], INPUTS, mesh=make_mesh({"dp": 2, "tp": 2})).eval()
    cache = static_cache(model)
    assert decode(serving, cache).equal(expected)
    assert cache.layers[0].keys.type == sl.Type("<dp: S(0), tp: S(1)>")


@pytest.mark.parametrize("make", [llama, gpt2, phi3])
def test_a_trained_model_moves_to_another_mesh_and_decodes_as_one_device_does(make):
    train_then_decode(make, sl.Mesh.simulated)


def test_real_ranks_decode_as_one_device_does(ranks):
    ranks.run(train_then_decode, llama, sl.Mesh.distributed)


@pytest.mark.parametrize("ways", [2, 3])
def test_a_cache_of_fixed_size_takes_one_trace_for_the_prompt_and_one_for_all_tokens(ways, monkeypatch):
    traces, trace_rank = [], entry.trace_rank
    monkeypatch.setattr(entry, "trace_rank", lambda *args: traces.append(trace_rank(*args)) or traces[-1])
    model = build(llama, tie_word_embeddings=False)
    sharded = sl.shard_module(model, TENSOR_PARALLEL[llama], mesh=sl.Mesh.simulated({"tp": ways})).eval()
    for prompt in (PROMPT, PROMPT.flip(1)):
        cache = static_cache(model)
        assert decode(sharded, cache, prompt).equal(on_one_device(model, prompt))
    assert len(traces) == 2
    with torch.no_grad():
        plan = sharded.plan(PROMPT[:, :1], attention_mask=None, past_key_values=cache, logits_to_keep=1)
    assert not without_a_rule(plan) and (ways == 3 or {c.kind for c in plan.collectives} == {"all_reduce"})


def test_prompts_that_are_padded_on_the_left_decode_as_on_one_device():
    model = build(llama, tie_word_embeddings=False)
    sharded = sl.shard_module(model, TENSOR_PARALLEL[llama], mesh=sl.Mesh.simulated({"tp": 2})).eval()
    mask = torch.ones(2, PROMPT.shape[1] + NEW, dtype=torch.long)
    mask[1, :2] = 0
    with torch.inference_mode():
        tokens = decode(sharded, static_cache(model), mask=mask)
    assert tokens.equal(on_one_device(model, mask=mask[:, : PROMPT.shape[1]]))


def test_a_growing_cache_is_right_and_needs_no_trace_for_each_token(monkeypatch):
    traces, trace_rank = [], entry.trace_rank
    monkeypatch.setattr(entry, "trace_rank", lambda *args: traces.append(trace_rank(*args)) or traces[-1])
    model = build(llama, tie_word_embeddings=False)
    sharded = sl.shard_module(model, TENSOR_PARALLEL[llama], mesh=sl.Mesh.simulated({"tp": 2})).eval()
    assert decode(sharded, transformers.DynamicCache()).equal(on_one_device(model)) and len(traces) <= 3


def test_a_cache_cannot_be_updated_from_inside_another_shard_fn():
    model, mesh = build(llama), sl.Mesh.simulated({"tp": 2})
    sharded, cache = sl.shard_module(model, TENSOR_PARALLEL[llama], mesh=mesh), static_cache(model)
    with mesh, pytest.raises(sl.ShardTypeError, match="inside another shard_fn"):
        sl.shard_fn(lambda ids: sharded(ids, past_key_values=cache).logits)(PROMPT)
    assert cache.get_seq_length() == 0

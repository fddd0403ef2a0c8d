"""Models of transformers whose `forward` reads values, trained as they are, against one device."""

import copy

import pytest
import torch

import shardlang as sl
from tests.architectures.building import build, loss_of
from tests.architectures.sweep import differences_of
from tests.hf import architectures
from tests.modules.models import traces

ROPE = {"rope_theta": 100.0, "factor": 2.0}
LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 14, **ROPE}


def step(model, batch):
    model.zero_grad()
    loss = loss_of(model(**batch))
    loss.backward()
    found = {f"the gradient of {name}": x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: x.full() if isinstance(x, sl.Sharded) else x for name, x in (found | {"the loss": loss}).items()}


def assert_trains_alike(model, batches, **options):
    mesh = sl.Mesh.simulated({"dp": 2})
    parallel = sl.parallelize(
        copy.deepcopy(model), None, dict.fromkeys(batches[0], "<dp: S(0)>"), "dp", mesh, **options
    )
    torch.manual_seed(0)
    expected = [step(model, batch) for batch in batches]
    mesh.manual_seed(0)
    for batch, wanted in zip(batches, expected):
        found = step(parallel, batch)
        assert found.keys() == wanted.keys()
        assert not differences_of(found, wanted)
    return parallel, expected


@pytest.mark.parametrize("name", ["llava", "gemma3", "qwen2_5_vl", "idefics3", "longformer"])
def test_a_model_that_looks_at_its_batch_trains(name):
    model, batch, _ = build(name)
    assert_trains_alike(model, [batch(4)] * 2)


def test_layer_drop_skips_the_layers_that_one_device_skips():
    model, batch, _ = build("wav2vec2", layerdrop=0.5, mask_time_prob=0.0)
    _, expected = assert_trains_alike(model.train(), [batch(4)] * 5, rng="whole")
    assert len({len(found) for found in expected}) > 1


@pytest.mark.parametrize(("kind", "given_positions"), [("dynamic", True), ("longrope", False)])
def test_rotary_frequencies_follow_the_longest_position(kind, given_positions):
    half = build("llama").model.config.head_dim // 2
    factors = {"short_factor": [1.0] * half, "long_factor": [3.0] * half}
    rope = {"rope_type": "dynamic", **ROPE} if kind == "dynamic" else LONG_ROPE | factors
    model, batch, _ = build("llama", rope_parameters=rope, max_position_embeddings=14 if kind == "dynamic" else 28)
    batches = [batch(2, length) for length in (10, 18, 16, 10)]
    for each in batches if given_positions else ():
        each["position_ids"] = torch.arange(each["input_ids"].shape[1]).repeat(2, 1)
    parallel, _ = assert_trains_alike(model, [*batches, batches[-1], batches[-1]])
    with traces() as made:
        step(parallel, batches[-1])
    assert not [call for call in made if not call.args[0].builtin]


def test_hooks_that_the_first_call_installs_are_installed_once():
    """A read of the mask makes that call trace again, and transformers installs hooks to collect the states."""
    reference = architectures.make("llama")
    model = sl.parallelize(copy.deepcopy(reference), mesh=sl.Mesh.simulated({"dp": 2}))
    ids, mask = torch.arange(12).view(2, 6), torch.tensor([[1] * 4 + [0] * 2, [1] * 6])
    expected = reference(ids, mask, output_hidden_states=True).hidden_states
    for _ in range(2):
        torch.testing.assert_close(model(ids, mask, output_hidden_states=True).hidden_states, expected)

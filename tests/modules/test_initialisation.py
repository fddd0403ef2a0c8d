"""A model on the meta device is parallelised, and then initialised by its own code or loaded."""

import pytest
import torch
from torch import nn

import shardlang as sl
from shardlang.modules.parallel import unfilled
from tests.modules.models import INPUTS, MLP, TENSOR_PARALLEL, batch, build, gpt2, grid, llama, mlp, step_both, whole
from tests.ranks import counting

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


def initialised(make, mesh):
    with torch.device("meta"):
        model = make(vocab_size=64)
    sl.parallelize(model, TENSOR_PARALLEL[make], INPUTS, "dp", mesh)
    mesh.manual_seed(1)
    model.init_weights()
    assert unfilled(model) == []
    return model


def starts_from_scratch(mesh, make):
    torch.manual_seed(mesh.rank)
    model, elsewhere = initialised(make, grid(mesh)), initialised(make, mesh)
    state = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    torch.testing.assert_close({name: whole(tensor) for name, tensor in elsewhere.state_dict().items()}, state)
    torch.manual_seed(0)
    reference = make(vocab_size=64)
    for name, expected in reference.state_dict().items():
        assert state[name].std().item() == pytest.approx(expected.std().item(), rel=0.3), name
        assert state[name].mean().item() == pytest.approx(expected.mean().item(), abs=0.01), name
    embedding = model.get_input_embeddings().weight
    assert len(whole(embedding).unique(dim=0)) == 64 and embedding is model.lm_head.weight
    reference.load_state_dict(state)
    step_both(model, reference, lambda module: module(**batch(module)).loss, 1e-4)


@pytest.mark.parametrize("make", [llama, gpt2])
def test_init_weights_gives_one_devices_distribution_and_the_same_weights_on_any_mesh(on_four, make):
    on_four(starts_from_scratch, make)


def initialises_without_gathering():
    with torch.device("meta"):
        model = llama(vocab_size=512, num_hidden_layers=1, tie_word_embeddings=False)
    sl.parallelize(model, TENSOR_PARALLEL[llama], INPUTS, "dp", sl.Mesh.distributed({"dp": 2, "tp": 2}))
    with counting() as calls:
        model.init_weights()
    assert sum(call.numel for call in calls) <= 4 * model.config.hidden_size
    assert whole(model.model.embed_tokens.weight).any(1).tolist() == [False] + [True] * 511


def test_initialising_sends_no_more_than_an_embeddings_padding_row(ranks):
    ranks.run(initialises_without_gathering)


def meta_mlp():
    with torch.device("meta"):
        model = nn.Sequential(*mlp(), nn.BatchNorm1d(6))
    return sl.parallelize(model, MLP, mesh=MESH)


@pytest.mark.parametrize("to_empty", [False, True])
def test_reset_parameters_gives_replicas_equal_numbers_and_shards_different_ones(to_empty):
    model = meta_mlp().to_empty(device=MESH.device) if to_empty else meta_mlp()
    model.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    first, second, replica, _ = model[0].weight.shards
    assert first.equal(replica) and not first[:4].equal(second) and 0.3 < first.abs().max() <= 6**-0.5
    assert model(torch.randn(4, 6)).isfinite().all()


def test_a_call_with_a_weight_still_unfilled_is_refused_and_a_plan_is_not():
    model = meta_mlp()
    assert sl.plan(model, torch.ones(4, 6)).collectives
    model.load_state_dict(build(mlp, torch.float32).state_dict(), strict=False)
    model[3].reset_running_stats()
    model[3].bias.data.zero_()
    assert unfilled(model) == ["3.weight"]
    with pytest.raises(sl.ShardTypeError, match=r"Nothing has been written into 3\.weight"):
        model(torch.ones(4, 6))
    nn.init.ones_(model[3].weight)
    assert model(torch.randn(4, 6)).isfinite().all()


def test_converting_an_unfilled_module_does_not_count_as_filling_it():
    model = meta_mlp().double()
    with pytest.raises(sl.ShardTypeError, match=r"Nothing has been written into 0\.weight"):
        model(torch.ones(4, 6).double())

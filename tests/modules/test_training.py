"""Optimisers and clipping train a sharded module as they train the original, or are stopped."""

import pytest
import torch
from torch import nn

import shardlang as sl
from tests.modules.models import INPUTS, TENSOR_PARALLEL, batch, build, llama, mlp
from tests.reference import randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


@pytest.mark.filterwarnings("ignore:The original module's .* has changed")
@pytest.mark.parametrize("clipped", ["params", "parameters"])
def test_accumulation_clipping_and_an_optimiser_train_as_on_one_device(clipped):
    model = build(llama)
    sharded = sl.shard_module(model, TENSOR_PARALLEL[llama], INPUTS, "dp", MESH)
    ours = sharded.params if clipped == "params" else list(sharded.parameters())
    clips = {model: (nn.utils.clip_grad_norm_, list(model.parameters())), sharded: (sl.clip_grad_norm_, ours)}
    norms = {model: [], sharded: []}
    for module, (clip, parameters) in clips.items():
        groups = [[p for name, p in module.named_parameters() if ("norm" in name) == bare] for bare in (False, True)]
        optimizer = torch.optim.SGD([{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1]}], 0.1, 0.9)
        for step in range(3):
            for part in range(2):
                (module(**batch(model, seed=2 * step + part)).loss / 2).backward()
            norms[module].append(clip(parameters, 0.5).item())
            optimizer.step()
            module.zero_grad()
    assert min(norms[model]) > 0.5
    assert norms[sharded] == pytest.approx(norms[model], rel=1e-5)
    torch.testing.assert_close(sharded.full_state_dict(), model.state_dict(), rtol=1e-5, atol=1e-6)


def test_pytorchs_clipping_by_norm_is_refused_and_by_value_is_not():
    sharded = sl.shard_module(nn.Linear(6, 4).double(), fsdp="dp", mesh=MESH)
    sharded(randn(4, 6)).full().sum().backward()
    with pytest.raises(sl.ShardTypeError, match=r"sl\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(sharded.parameters(), 1.0)
    nn.utils.clip_grad_value_(sharded.parameters(), 0.5)
    assert sharded.params["bias"].grad.full().eq(0.5).all()


def test_a_gradient_hook_on_the_original_is_refused():
    model = nn.Linear(6, 4)
    model.weight.register_hook(torch.zeros_like)
    with pytest.raises(sl.ShardTypeError, match="weight has a gradient hook"):
        sl.shard_module(model, mesh=MESH)


def after_backward():
    model = build(mlp)
    sharded = sl.shard_module(model, {"0.*": "<tp: S(0)>"}, fsdp="dp", mesh=MESH)
    sharded(randn(4, 6)).full().square().sum().backward()
    return model, sharded


def test_a_module_of_either_kind_is_clipped_as_its_parameters_are():
    model, sharded = after_backward()
    model(randn(4, 6)).square().sum().backward()
    expected = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    for module in (model, sharded):
        torch.testing.assert_close(sl.clip_grad_norm_(module, 0.5), expected)
        assert sl.clip_grad_norm_(module, 0.5).item() == pytest.approx(0.5)


def test_an_optimiser_that_has_lost_ranks_in_a_dict_of_names_is_refused():
    model, sharded = after_backward()
    with pytest.raises(sl.ShardTypeError, match="only some of the simulated ranks"):
        torch.optim.SGD(dict(sharded.named_parameters()).values(), lr=0.1).step()
    torch.testing.assert_close(sharded.full_state_dict(), model.state_dict())


@pytest.mark.filterwarnings("error")
def test_an_optimiser_of_the_originals_parameters_warns_unless_they_have_gradients():
    model, _ = after_backward()
    with pytest.warns(UserWarning, match="the original module's parameters") as caught:
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert caught[0].filename == __file__
    model(randn(4, 6)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

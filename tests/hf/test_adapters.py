"""PEFT's adapters on a parallel model train, switch and merge as on one device."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers

import shardlang as sl
from shardlang.cache.entry import CacheEntry
from tests.modules.models import (
    INPUTS,
    TENSOR_PARALLEL,
    assert_same_weights,
    batch,
    build,
    checkpointed,
    gpt2,
    grid,
    llama,
    on_real_ranks,
    step_both,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_embeddings)")
MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


def base(make=llama):
    return build(make, vocab_size=38, tie_word_embeddings=False, num_hidden_layers=1)


def config(**changes):
    settings = {"r": 4, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**settings | changes)


def adapted(model, **changes):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**changes))


def loss(model):
    model.zero_grad()
    return model(**batch(model)).loss


def both(mesh, order, make=llama, **changes):
    reference = adapted(base(make), **changes)
    if order == "after":
        return reference, adapted(sl.parallelize(base(make), TENSOR_PARALLEL[make], INPUTS, "dp", mesh), **changes)
    model = copy.deepcopy(reference)
    return reference, sl.parallelize(model, sl.types_from_tp_plan(model), INPUTS, "dp", mesh)


def test_the_plan_of_a_peft_model_splits_adapters_as_the_layers_that_they_adapt():
    model = adapted(base(), use_dora=True, modules_to_save=["lm_head"])
    types, layer = sl.types_from_tp_plan(model), "base_model.model.model.layers.*.self_attn"
    found = {name.removeprefix(layer): text for name, text in types.items() if name.startswith(layer)}
    assert found == {
        ".q_proj.base_layer.weight": "<tp: S(0)>",
        ".q_proj.lora_B.default.weight": "<tp: S(0)>",
        ".q_proj.lora_magnitude_vector.default.weight": "<tp: S(0)>",
        ".k_proj.weight": "<tp: S(0)>",
        ".v_proj.weight": "<tp: S(0)>",
        ".o_proj.base_layer.weight": "<tp: S(1)>",
        ".o_proj.lora_A.default.weight": "<tp: S(1)>",
    }
    assert types["base_model.model.lm_head.modules_to_save.default.weight"] == "<tp: S(0)>"


def trains_and_merges(mesh, order, dora):
    reference, model = both(grid(mesh), order, use_dora=dora)
    optimizers = [torch.optim.SGD(module.parameters(), 0.3) for module in (reference, model)]
    step_both(model, reference, loss, 1e-5)
    for optimizer in optimizers:
        optimizer.step()
    expected = loss(reference)
    for change in ("merge_adapter", "unmerge_adapter"):
        for module in (reference, model):
            getattr(module, change)()
        torch.testing.assert_close(loss(model), expected, rtol=1e-5, atol=1e-5)
    merged, reference = model.merge_and_unload(), reference.merge_and_unload()
    torch.testing.assert_close(loss(merged), expected, rtol=1e-5, atol=1e-5)
    reference.zero_grad()
    assert_same_weights(merged, reference, 1e-5)
    assert merged.model.layers[0].self_attn.o_proj.weight.type == sl.Type("<dp: S(0), tp: S(1)>")


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("order", ["before", "after"])
def test_an_adapter_trains_merges_and_unloads_as_on_one_device(order, dora):
    trains_and_merges(MESH, order, dora)


@pytest.mark.parametrize(("order", "dora"), [("before", True), ("after", False)])
def test_real_ranks_train_merge_and_unload_an_adapter(ranks, order, dora):
    ranks.run(on_real_ranks, trains_and_merges, order, dora)


def adds_dora_where_batches_are_own():
    mesh, own = sl.Mesh.distributed({"dp": 2, "tp": 2}), dict.fromkeys(INPUTS, "<dp: V>")
    reference = adapted(base(), use_dora=True)
    model = adapted(sl.parallelize(base(), TENSOR_PARALLEL[llama], own, "dp", mesh), use_dora=True)
    model(**batch(model, seed=mesh.rank // 2)).loss.backward()
    sum(reference(**batch(model, seed=seed)).loss for seed in range(2)).backward()
    assert_same_weights(model, reference, 1e-5)
    assert_same_weights(model.merge_and_unload(), reference.merge_and_unload(), 1e-5)


def test_an_adapter_is_added_trained_and_merged_where_each_process_has_its_own_batch(ranks):
    ranks.run(adds_dora_where_batches_are_own)


@pytest.mark.parametrize("order", ["before", "after"])
def test_adapters_are_added_switched_disabled_and_deleted(order):
    reference, model = both(MESH, order)
    first = loss(model).item()
    for module in (reference, model):
        torch.manual_seed(2)
        module.add_adapter("other", config(target_modules=["v_proj", "down_proj", "embed_tokens"]))
        module.set_adapter("other")
    step_both(model, reference, loss, 1e-5)
    with model.disable_adapter():
        assert loss(model).item() == pytest.approx(loss(base()).item(), abs=1e-5)
    assert loss(model).item() == pytest.approx(loss(reference).item(), abs=1e-5) != first
    model.set_adapter("default")
    model.merge_adapter()
    with model.disable_adapter():
        assert loss(model).item() == pytest.approx(loss(base()).item(), abs=1e-5)
    model.delete_adapter("other")
    assert loss(model).item() == pytest.approx(first, abs=1e-5)
    assert loss(model.unload()).item() == pytest.approx(loss(base()).item(), abs=1e-5)


@pytest.mark.filterwarnings("error:.*Later calls will not notice")
def test_an_adapted_model_is_traced_again_only_after_a_change():
    reference, model = both(sl.Mesh.simulated({"dp": 1, "tp": 2}), "before")

    def double_the_mlp(module):
        mlp = module.base_model.model.model.layers[0].mlp
        mlp.forward = lambda x: 2 * type(mlp).forward(mlp, x)

    changes = [
        lambda module: module.base_model.disable_adapter_layers(),
        lambda module: module.base_model.enable_adapter_layers(),
        double_the_mlp,
        lambda module: module.requires_grad_(False),
    ]
    losses = [loss(model)]
    for change in changes:
        change(reference), change(model)
        losses.append(loss(model))
        with mock.patch.object(CacheEntry, "__init__", side_effect=AssertionError("traced again")):
            torch.testing.assert_close([losses[-1], loss(model)], [loss(reference)] * 2, rtol=1e-5, atol=1e-5)
    assert losses[1] != losses[0] and losses[3] != losses[2]
    assert losses[3].requires_grad and not losses[4].requires_grad


def test_an_adapter_follows_types_written_by_hand_for_transposed_and_fused_weights():
    reference, model = both(MESH, "after", gpt2, target_modules=["c_attn", "c_proj"], modules_to_save=["lm_head"])
    step_both(model, reference, loss, 1e-5)


@pytest.mark.parametrize("order", ["before", "after"])
def test_no_activation_is_gathered_for_an_adapter(order):
    _, model = both(sl.Mesh.simulated({"tp": 2}), order)
    short, long = (sl.plan(model, **batch(model, length=length)).collectives for length in (8, 16))
    assert short and [c.bytes for c in short if c.kind != "all_reduce"] == [
        c.bytes for c in long if c.kind != "all_reduce"
    ]


def test_an_adapter_trains_under_gradient_checkpointing_and_generates():
    reference, model = both(MESH, "before")
    for module in (reference, model):
        checkpointed(module, reentrant=True).enable_input_require_grads()
    step_both(model, reference, loss, 1e-5)
    prompt = batch(model)["input_ids"][:1]
    tokens = [module.eval().generate(prompt, max_new_tokens=3) for module in (reference, model)]
    assert tokens[0].equal(tokens[1])


def test_adapters_on_the_meta_device_are_initialised_by_peft():
    with torch.device("meta"):
        model = adapted(llama(num_hidden_layers=1), init_lora_weights=True)
    sl.parallelize(model, sl.types_from_tp_plan(model), INPUTS, "dp", MESH)
    model.load_state_dict(
        {name: x for name, x in adapted(llama(num_hidden_layers=1)).state_dict().items() if "lora" not in name}, False
    )
    with pytest.raises(sl.ShardTypeError, match=r"Nothing has been written into .*q_proj\.lora_A"):
        loss(model)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.reset_lora_parameters("default", True)
    with model.disable_adapter():
        expected = loss(model)
    assert loss(model) == expected and layer_a(model).full().std() > 0.05


def layer_a(model):
    return model.get_parameter("base_model.model.model.layers.0.self_attn.o_proj.lora_A.default.weight")


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize("copied", [None, ["lm_head"]])
def test_a_model_with_tied_embeddings_merges_and_exports(copied, tmp_path):
    model = sl.parallelize(build(llama), TENSOR_PARALLEL[llama], mesh=sl.Mesh.simulated({"tp": 2}))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=copied))
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.add_(0.1 * torch.randn(parameter.shape))
    ids = torch.arange(3, 9)[None]
    expected = model(input_ids=ids).logits.full()
    model.merge_and_unload().save_pretrained(tmp_path)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(merged(ids).logits, expected, rtol=1e-5, atol=1e-5)

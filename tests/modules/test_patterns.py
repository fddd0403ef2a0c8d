"""Types as people write them, and the plans that Hugging Face models carry."""

import pytest
import torch
import transformers
from torch import nn

import shardlang as sl
from tests.modules.models import SIZES, TOKENS, agrees, bert, build, llama, mlp, phi3
from tests.reference import randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ({"*.qproj.weight": "<tp: S(0)>"}, r"matches no parameter(.|\n)*nearest are 'model.layers.\*.self_attn.q_proj"),
        ({"q_proj.weight": "<tp: S(0)>"}, r"nearest are 'model.layers.\*.self_attn.q_proj.weight'"),
        ({"*.q_proj": "<tp: S(0)>"}, "It matches a submodule"),
        ({"*.q_proj.weight": "<tp: I> -> <tp: I>"}, "It matches a parameter"),
        ({"*.mlpp": "<tp: I> -> <tp: I>"}, r"matches no submodule(.|\n)*'model.layers.\*.mlp'"),
        ({"model.layers": "<tp: I> -> <tp: I>"}, r"matches no submodule(.|\n)*'model.layers.\*'"),
        ({"*.mlp": "<tp: I> -> <tp: I> -> <tp: I>"}, "more than one arrow"),
        ({"*.norm.weight": "<tp: S(1)>"}, r"model.norm.weight has shape \[16\]"),
        ({"*.norm.weight": "<tp: V>"}, "a weight is one value"),
        ({"*.norm.weight": 0}, "Expected a type"),
        ({"*.embed_tokens.weight": "<tp: S(0)>", "lm_head.weight": "<tp: S(1)>"}, "are tied"),
        ("<tp: S(0)>", "types must be a dict"),
    ],
)
def test_a_wrong_entry_in_types_is_explained(types, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.shard_module(build(llama), types, mesh=MESH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"input_id": "<dp: S(0)>"}}, r"no argument 'input_id'(.|\n)*'input_ids'"),
        ({"inputs": "<dp: S(0)>"}, "inputs must be a dict"),
        ({"fsdp": True}, "fsdp names mesh axes"),
        ({"in_types": "<dp: S(0)>"}, "Use inputs="),
        ({"mesh": None}, "No mesh is in force"),
    ],
)
def test_a_wrong_option_is_explained(options, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.shard_module(build(llama), {}, **{"mesh": MESH} | options)


def test_an_fsdp_axis_that_the_mesh_lacks_is_dropped_and_the_plan_lists_it():
    sharded = sl.shard_module(build(mlp), {}, fsdp="data", mesh=MESH)
    assert sharded.plan(randn(4, 6)).dropped == ("data",)


def test_the_last_match_wins_and_untidy_text_means_the_same():
    types = {"*": "tp: Shard(0),", " 2.weight ": "{TP: s(1)}", "2.bias": "<>", "": "dp: S(0) --> dp: I"}
    model, x = build(mlp), randn(4, 6)
    sharded = sl.shard_module(model, types, fsdp=" DP ", mesh=MESH)
    placed = [str(value.type["tp"]) for value in sharded.params.values()]
    assert placed == ["S(0)", "S(0)", "S(1)", "I"] and sharded.params["2.bias"].type["dp"].kind == "S"
    assert sharded(x).type == sl.Type("<dp: I, tp: I>")
    torch.testing.assert_close(sharded(x).full(), model(x))


def test_a_lazy_module_and_one_that_changes_after_sharding_are_refused():
    with pytest.raises(sl.ShardTypeError, match="has no shape yet"):
        sl.shard_module(nn.LazyLinear(3), {}, mesh=MESH)
    model = build(mlp)
    sharded = sl.shard_module(model, {}, mesh=MESH)
    sharded(randn(4, 6))
    model.append(nn.Linear(6, 6))
    with pytest.raises(sl.ShardTypeError, match=r"3\.bias has been added"):
        sharded(randn(4, 6))


@pytest.mark.parametrize("tied", [False, True])
def test_llamas_own_plan_splits_its_layers_and_gathers_no_activation(tied):
    model = build(llama, tie_word_embeddings=tied, attention_bias=True)
    types = sl.types_from_tp_plan(model)
    assert types["model.layers.*.self_attn.q_proj.weight"] == types["model.layers.*.self_attn.q_proj.bias"]
    assert types["model.layers.*.self_attn.q_proj.weight"] == types["lm_head.weight"] == "<tp: S(0)>"
    assert types["model.layers.*.mlp.down_proj.weight"] == "<tp: S(1)>"
    assert "model.layers.*.self_attn.o_proj.bias" not in types
    plan = agrees(model, MESH, types, fsdp="dp")
    assert {c.kind for c in plan.collectives if "tp" in c.axes} == {"all_reduce"}


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_neox"])
def test_the_plans_of_other_families_need_only_all_reduces(family):
    config = transformers.AutoConfig.for_model(
        family, **SIZES, **TOKENS, vocab_size=37, num_key_value_heads=2, head_dim=4
    )
    model = build(lambda: transformers.AutoModelForCausalLM.from_config(config))
    plan = agrees(model, MESH, sl.types_from_tp_plan(model))
    assert {c.kind for c in plan.collectives if "tp" in c.axes} == {"all_reduce"}


def test_phis_own_plan_is_right_on_an_axis_of_any_name():
    model = build(phi3)
    plan = agrees(model, sl.Mesh.simulated({"model": 2}), sl.types_from_tp_plan(model, axis="model"))
    assert {c.axes for c in plan.collectives} == {("model",)}


def test_a_model_with_no_plan_is_refused_and_an_unknown_style_warns():
    with pytest.raises(sl.ShardTypeError, match="BertForMaskedLM carries no tensor-parallel plan"):
        sl.types_from_tp_plan(build(bert))
    model = mlp()
    model.tp_plan = {"0": "packed_colwise", "2": "diagonal"}
    with pytest.warns(UserWarning, match="'diagonal' has no type"):
        assert sl.types_from_tp_plan(model) == dict.fromkeys(("0.weight", "0.bias"), "<tp: S(0, blocks=2)>")

"""transformers' mixtures of experts, as they are, against one device."""

import copy

import pytest
import torch
import transformers

import shardlang as sl
from shardlang import hf

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "use_cache": False}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
FIELDS = {
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0},
    "gpt_oss": {"num_local_experts": 3, "head_dim": 8},
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"moe_intermediate_size": 8, "q_lora_rank": 8, "kv_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4},
}
EXPERTS = {"*.experts.*": "<ep: S(0)>"}


def tiny(name, experts_implementation="eager"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **HEADS, **FIELDS[name], initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts_implementation)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.data.normal_()
    return model.train()


def batch(rows=4, masked=False):
    ids = torch.randint(32, (rows, 8), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "labels": ids} | (
        {"attention_mask": (torch.arange(8) < 5 + ids[:, :1] % 4).long()} if masked else {}
    )


def compare(plain, mesh, types, split, fsdp=None, masked=False, **options):
    given = {name: x.to(mesh.device) for name, x in batch(masked=masked).items()}
    model = sl.parallelize(copy.deepcopy(plain), types, dict.fromkeys(given, split), fsdp, mesh, **options)
    losses = [each(**given).loss for each in (model, plain.to(mesh.device))]
    torch.testing.assert_close(*losses)
    for loss in losses:
        loss.backward()
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters()):
        torch.testing.assert_close(ours.grad.full(), theirs.grad, msg=lambda text, name=name: f"{name}: {text}")
    return sl.plan(model, **given)


def gathered(plan, axis):
    return [c.reason for c in plan.collectives if c.kind == "all_gather" and axis in c.axes]


@pytest.mark.parametrize(("name", "masked"), [("mixtral", False), ("mixtral", True), ("deepseek_v3", False)])
def test_under_fsdp_a_rank_runs_its_own_tokens_and_the_auxiliary_loss_is_the_whole_batchs(name, masked):
    plan = compare(tiny(name), sl.Mesh.simulated({"dp": 4}), None, "<dp: S(0)>", "dp", masked)
    assert plan.redundancy == pytest.approx(1, abs=0.01) and not plan.fallbacks
    assert all("the weight" in reason for reason in gathered(plan, "dp"))


def check_stored_over_both_axes(kind):
    mesh = getattr(sl.Mesh, kind)({"dp": 2, "ep": 2})
    plan = compare(tiny("deepseek_v3"), mesh, EXPERTS, "<dp: S(0), ep: S(0)>", ("dp", "ep"), bucket_mb=0)
    assert any(".experts." in reason for reason in gathered(plan, "dp"))
    assert not any(".experts." in reason for reason in gathered(plan, "ep"))
    assert [c.axes for c in plan.collectives if c.kind == "all_to_all"] == [("ep",)] * 5


def test_fsdp_gathers_no_expert_over_its_own_axis():
    check_stored_over_both_axes("simulated")


def test_on_real_ranks(ranks):
    ranks.run(check_stored_over_both_axes, "distributed")


@pytest.mark.filterwarnings("ignore:The plan's style 'mla_kv_a_proj'")
@pytest.mark.parametrize(("name", "implementation"), [("gpt_oss", "eager"), ("deepseek_v3", "grouped_mm")])
def test_the_models_own_plans_compose(name, implementation):
    plain, mesh = tiny(name, experts_implementation=implementation), sl.Mesh.simulated({"ep": 2, "cp": 2, "tp": 2})
    types = sl.types_from_tp_plan(plain)
    assert types["model.layers.*.mlp.experts.gate_up_proj"].startswith("<ep: S(0), tp: S(")
    plan = compare(plain, mesh, types, "<ep: S(0), cp: S(1)>", remat={"model.layers.*": "full"})
    assert not any("route" in text for text in (*plan.fallbacks, *gathered(plan, "tp"), *gathered(plan, "cp")))


def test_a_pretrained_mixture_is_loaded_by_its_expert_plan(tmp_path):
    (plain := tiny("mixtral")).save_pretrained(tmp_path)
    mesh, inputs = sl.Mesh.simulated({"ep": 2}), dict.fromkeys(batch(), "<ep: S(0)>")
    model = hf.from_pretrained(transformers.AutoModelForCausalLM, tmp_path, mesh, inputs=inputs)
    assert [len(shard) for shard in model.model.layers[0].mlp.experts.down_proj.shards] == [2, 2]
    given = {name: x.to(mesh.device) for name, x in batch().items()}
    torch.testing.assert_close(model(**given).loss, plain.to(mesh.device)(**given).loss)
    assert not sl.plan(model, **given).dropped


def own_batches():
    plain, rank, mesh = tiny("deepseek_v3"), torch.distributed.get_rank(), sl.Mesh.distributed({"dp": 4})
    model = sl.parallelize(copy.deepcopy(plain), {"*.experts.*": "<dp: S(0)>"}, {"input_ids": "<dp: V>"}, mesh=mesh)
    ids = batch(1 + rank)["input_ids"][:, rank:].to(mesh.device)
    torch.testing.assert_close(model(ids).logits, plain.to(mesh.device)(ids).logits)


def test_each_process_may_bring_a_batch_of_its_own_size(ranks):
    ranks.run(own_batches)


def test_new_sizes_need_no_new_trace():
    plain, inputs = tiny("deepseek_v3"), dict.fromkeys(batch(), "<ep: S(0)>")
    model = sl.parallelize(copy.deepcopy(plain), EXPERTS, inputs, mesh=sl.Mesh.simulated({"ep": 2}))
    for rows in (4, 6, 8):
        torch.testing.assert_close(model(**batch(rows)).loss, plain(**batch(rows)).loss)
    assert set(sl.plan(model, **batch(10)).symbolic_sizes.values()) == {10}


def test_a_mixture_generates():
    plain = tiny("mixtral").eval()
    plain.config.output_router_logits = False
    model = sl.parallelize(copy.deepcopy(plain), EXPERTS, mesh=sl.Mesh.simulated({"ep": 2}))
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0, "use_cache": True}
    ids = batch()["input_ids"].clamp(min=1)
    assert torch.equal(model.generate(ids, **options), plain.generate(ids, **options))

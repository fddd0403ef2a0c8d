"""`shardlang.hf.from_pretrained` gives the model that transformers gives, or says why it cannot."""

import json
import math
import subprocess
import sys
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import shardlang as sl
from shardlang.checkpoint import safetensors_files
from shardlang.hf import from_pretrained
from tests.hf.architectures import ARCHITECTURES, assert_same_model, auto_class, grid, make, output, whole

pytestmark = pytest.mark.filterwarnings("ignore:.*(tensor-parallel plan|has no type)")
MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for kind in ARCHITECTURES:
        make(kind).save_pretrained(root / kind, max_shard_size="8KB")
    return root


def check(cls, folder, mesh=MESH, **kwargs):
    model, reference = from_pretrained(cls, folder, mesh, fsdp="dp", **kwargs), cls.from_pretrained(folder, **kwargs)
    assert_same_model(model, reference)
    assert model.config.to_dict() == reference.config.to_dict()
    return model, reference


def rewritten(folder, model, change):
    model.save_pretrained(folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_model_equals_that_of_transformers(folders, kind):
    model, reference = check(auto_class(kind), folders / kind)
    assert all(isinstance(p, sl.Sharded) and p.type["dp"].kind == "S" for p in model.parameters())
    torch.testing.assert_close(output(model), output(reference))


def check_several(mesh, folders):
    for kind in ("gemma2", "mixtral", "nomic_bert"):
        check(auto_class(kind), folders / kind, grid(mesh))


def test_real_ranks_load_the_same(on_four, folders):
    on_four(check_several, folders)


def test_the_models_own_plan_splits_it_unless_types_are_given(folders):
    def split(mesh=MESH, **kwargs):
        model = from_pretrained(transformers.LlamaForCausalLM, folders / "llama", mesh, **kwargs)
        return [str(layer.weight.type) for layer in (model.model.layers[0].mlp.down_proj, model.model.norm)]

    assert split() == ["<dp: I, tp: S(1)>", "<dp: I, tp: I>"]
    assert split(types={"model.norm.weight": "<tp: S(0)>"}) == ["<dp: I, tp: I>", "<dp: I, tp: S(0)>"]
    assert split(sl.Mesh.simulated({"model": 2}), tp_axis="model") == ["<model: S(1)>", "<model: I>"]
    with MESH:
        assert split(None, types={}) == ["<dp: I, tp: I>"] * 2


def test_a_model_without_a_plan_warns_only_where_an_axis_would_be_wasted(folders):
    with pytest.warns(UserWarning, match="ResNetForImageClassification carries no tensor-parallel plan") as caught:
        from_pretrained(auto_class("resnet"), folders / "resnet", MESH)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        from_pretrained(auto_class("resnet"), folders / "resnet", sl.Mesh.simulated({"dp": 2, "tp": 1}))


def test_each_argument_reaches_parallelize_or_transformers(tmp_path):
    saved = make("llama")
    saved.generation_config.max_new_tokens = 3
    saved.save_pretrained(tmp_path / "inner", variant="ema")
    theirs = {"subfolder": "inner", "variant": "ema", "attn_implementation": "eager", "rms_norm_eps": 0.5}
    ours = {"inputs": {"input_ids": "<dp: S(0)>"}, "bucket_mb": 1, "reduce_dtype": torch.float32}
    model = from_pretrained(AutoModelForCausalLM, tmp_path, MESH, dtype="float64", **theirs, **ours)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float64", **theirs)
    assert_same_model(model, reference)
    assert model.config._attn_implementation == "eager" and model.generation_config.max_new_tokens == 3
    assert model(input_ids=torch.ones(2, 3, dtype=torch.long)).logits.type["dp"].kind == "S"


@pytest.mark.parametrize("kind, dtype", [("mixtral", torch.bfloat16), ("t5", torch.float16)])
def test_weights_get_the_dtypes_that_transformers_gives_them(folders, kind, dtype):
    model, _ = check(auto_class(kind), folders / kind, dtype=dtype)
    assert {p.dtype for p in model.parameters()} == ({dtype, torch.float32} if kind == "t5" else {dtype})


def test_old_names_and_the_base_models_prefix_are_understood(tmp_path, folders):
    def old(key):
        return key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    def bare(state):
        return {old(key).removeprefix("bert."): x for key, x in state.items()}

    check(auto_class("bert"), rewritten(tmp_path, make("bert"), bare))
    check(AutoModel, folders / "llama")


@pytest.mark.parametrize("case", ["equal", "different", "head only"])
def test_tied_weights_follow_what_the_files_hold(tmp_path, case):
    def change(state):
        table = (state.pop if case == "head only" else state.get)("model.embed_tokens.weight")
        return state | {"lm_head.weight": table + (case == "different")}

    model, _ = check(AutoModelForCausalLM, rewritten(tmp_path, make("gemma2"), change))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (case != "different")


def test_pickled_weights_load_too(tmp_path):
    model = make("gemma2")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    check(AutoModelForCausalLM, tmp_path)


@pytest.mark.parametrize("dora", [False, True])
def test_an_adapters_folder_gives_its_base_model_with_the_adapter(tmp_path, folders, dora):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False, use_dora=dora)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folders / "llama"), config).save_pretrained(tmp_path)
    if dora:
        with pytest.raises(sl.ShardTypeError, match=r"(?s)lora_magnitude_vector.*PeftModel.from_pretrained"):
            from_pretrained(AutoModelForCausalLM, tmp_path, MESH)
        bases = check(AutoModelForCausalLM, folders / "llama")
        model, reference = (peft.PeftModel.from_pretrained(base, tmp_path) for base in bases)
        torch.testing.assert_close(output(model), output(reference))
        return
    model, reference = check(AutoModelForCausalLM, tmp_path)
    assert model.model.layers[0].self_attn.q_proj.lora_B.default.weight.type["tp"].kind == "S"
    torch.testing.assert_close(output(model), output(reference))


def check_new_head(mesh, folder):
    torch.manual_seed(mesh.rank)
    options = {"num_labels": 300, "initializer_range": 0.5, "output_loading_info": True}
    model, info = from_pretrained(AutoModelForSequenceClassification, folder, grid(mesh), fsdp="dp", **options)
    reference, expected = AutoModelForSequenceClassification.from_pretrained(folder, **options)
    assert_same_model(model, reference, but=["score.weight"])
    assert info == expected and set(info["missing_keys"]) == {"score.weight"}
    head = whole(model.score.weight)
    assert head.shape == (300, 16) and abs(head.std() - 0.5) < 0.03 and len(head.unique()) > 4700
    assert all(head.equal(other) for other in mesh.backend.share([head]))


def test_a_new_head_is_initialised_by_the_models_code_and_alike_on_all_ranks(on_four, folders):
    on_four(check_new_head, folders / "llama")


class DrawsPlainTensors(transformers.LlamaForSequenceClassification):
    def _init_weights(self, module):
        if module is getattr(self, "score", None):
            module.weight = torch.nn.Parameter(torch.randn(module.weight.shape))


def check_plain_draws(mesh, folder):
    torch.manual_seed(mesh.rank)
    model = from_pretrained(DrawsPlainTensors, folder, grid(mesh))
    head = model.score.weight.shards[0].cpu()
    assert head.std() > 0.5 and all(head.equal(other) for other in mesh.backend.share([head]))


def test_an_initialiser_may_assign_a_plain_random_tensor(on_four, folders):
    on_four(check_plain_draws, folders / "llama")


def test_a_weight_of_another_shape_is_an_error_unless_it_may_be_initialised(folders):
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        from_pretrained(auto_class("vit"), folders / "vit", MESH, num_labels=5)
    model = from_pretrained(auto_class("vit"), folders / "vit", MESH, num_labels=5, ignore_mismatched_sizes=True)
    assert whole(model.classifier.bias).tolist() == [0] * 5 and output(model).isfinite().all()


def check_elements_read(mesh, folder):
    read, original = [], safetensors_files._slice

    def counted(opened, key, index):
        read.append(math.prod(side.stop - side.start for side in index))
        return original(opened, key, index)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(safetensors_files, "_slice", counted)
        types = {"*.gate_up_proj": "<tp: S(1, blocks=2)>", "*.down_proj": "<tp: S(2)>"}
        model = from_pretrained(AutoModelForCausalLM, folder, grid(mesh), types=types, fsdp="dp", dtype="bfloat16")
    experts = model.model.layers[0].mlp.experts.gate_up_proj
    assert experts.local.numel() == experts.numel() // 4, experts.type
    assert sum(read) == sum(p.local.numel() for p in model.parameters()), read


def on_ranks(check, *args):
    check(sl.Mesh.distributed({"dp": 4}), *args)


def test_a_rank_reads_only_its_share_even_of_joined_tensors(ranks, folders):
    ranks.run(on_ranks, check_elements_read, folders / "mixtral")


def check_one_rank_fails(mesh, folder):
    with pytest.raises(OSError, match="no file named"):
        from_pretrained(AutoModelForCausalLM, folder, mesh, variant="absent" if mesh.rank == 2 else None)


def test_an_error_on_one_rank_is_raised_on_all(ranks, folders):
    ranks.run(on_ranks, check_one_rank_fails, folders / "llama")


def test_an_abstract_mesh_gives_a_model_to_plan(folders):
    model = from_pretrained(AutoModelForCausalLM, folders / "llama", sl.Mesh.abstract({"tp": 2}))
    assert "all_reduce" in str(sl.plan(model, input_ids=torch.ones(2, 3, dtype=torch.long)))


@pytest.mark.parametrize("method", ["bitsandbytes", "fp8", "never heard of"])
def test_a_quantised_model_is_refused(tmp_path, method):
    make("llama").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": method}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(sl.ShardTypeError, match="quantised: its config has a quantization_config"):
        from_pretrained(AutoModelForCausalLM, tmp_path, MESH)


def test_quantised_files_are_refused_even_if_the_config_is_silent(tmp_path):
    def quantise(state):
        narrow = state["lm_head.weight"].to(torch.float8_e4m3fn)
        return state | {"lm_head.weight": narrow, "lm_head.weight_scale": torch.tensor(2.0)}

    with pytest.raises(sl.ShardTypeError, match=r"quantised model.*lm_head.weight comes with lm_head.weight_scale"):
        from_pretrained(AutoModelForCausalLM, rewritten(tmp_path, make("llama"), quantise), MESH)


@pytest.mark.parametrize(
    "cls, kwargs, message",
    [
        (AutoModelForCausalLM, {"device_map": "auto"}, "takes no device_map"),
        (AutoModelForCausalLM, {"tp_plan": "auto"}, "takes no tp_plan"),
        (AutoModelForCausalLM, {"quantization_config": {"load_in_4bit": True}}, "takes no quantization_config"),
        (AutoModelForCausalLM, {"types": {"lm_haed.weight": "<tp: S(0)>"}}, "lm_head"),
        (transformers.AutoTokenizer, {}, "model class of transformers first, but got AutoTokenizer"),
        ("llama", {}, "but got a str"),
    ],
)
def test_bad_arguments_are_refused_and_leave_transformers_as_it_was(folders, cls, kwargs, message):
    with pytest.raises(sl.ShardTypeError, match=message) as caught:
        from_pretrained(cls, folders / "llama", MESH, **kwargs)
    assert "test_loading.py" in str(caught.value)
    assert type(AutoModelForCausalLM.from_pretrained(folders / "llama").lm_head.weight) is torch.nn.Parameter


def test_importing_shardlang_does_not_import_transformers():
    code = "import sys, shardlang.hf; assert not {'transformers', 'peft'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)

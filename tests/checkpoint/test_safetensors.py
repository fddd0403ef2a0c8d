"""A folder of safetensors files loads as `from_pretrained` loads it, or is refused with the cause."""

import json

import pytest
import torch
from safetensors.torch import save_file, save_model

import shardlang as sl
from shardlang.checkpoint.safetensors_files import read_box, stored_tensors
from shardlang.runtime.boxes import Box
from tests.modules.models import build, llama, mlp

MESH = sl.Mesh.simulated({"dp": 2})
FLOAT8 = torch.float8_e4m3fn


def sharded(model):
    return sl.shard_module(model, {}, fsdp="dp", mesh=MESH)


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def name_the_file_in_the_config(old, new, folder):
    new.save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "best.safetensors")
    save_model(old, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "best.safetensors"}))


HISTORIES = {
    "parts, then one file": lambda old, new, at: (
        old.save_pretrained(at, max_shard_size="10KB"),
        new.save_pretrained(at),
    ),
    "one file, then parts": lambda old, new, at: (
        old.save_pretrained(at),
        new.save_pretrained(at, max_shard_size="10KB"),
    ),
    "a variant beside it": lambda old, new, at: (old.save_pretrained(at, variant="fp16"), new.save_pretrained(at)),
    "another file beside parts": lambda old, new, at: (
        new.save_pretrained(at, max_shard_size="10KB"),
        save_model(old, at / "consolidated.safetensors"),
    ),
    "a file that the config names": name_the_file_in_the_config,
}


@pytest.mark.parametrize("history", HISTORIES)
def test_a_folder_with_several_sets_of_weights_loads_as_from_pretrained_does(history, tmp_path, recwarn):
    HISTORIES[history](llama(), build(llama, torch.float32), tmp_path)
    model = sharded(llama())
    assert model.load_safetensors(tmp_path) == ([], [])
    assert_equal(model.full_state_dict(), type(model.module).from_pretrained(tmp_path).state_dict())
    assert any("two sets of weights" in str(w.message) for w in recwarn) == (history == "one file, then parts")


def test_a_tied_weight_that_is_stored_twice_must_be_equal(tmp_path):
    untied, model = build(llama, tie_word_embeddings=False), sharded(build(llama, tie_word_embeddings=True))
    untied.save_pretrained(tmp_path)
    with pytest.raises(sl.ShardTypeError, match=r"embed_tokens\.weight and lm_head\.weight are one weight .* differ"):
        model.load_safetensors(tmp_path)
    untied.lm_head.weight.data.copy_(untied.model.embed_tokens.weight)
    untied.save_pretrained(tmp_path)
    model.load_safetensors(tmp_path)
    assert_equal(model.full_state_dict(), untied.state_dict())


def test_a_weight_does_not_take_the_key_of_another_by_dropping_the_prefix(tmp_path):
    model = torch.nn.ModuleDict({"base": mlp(), "0": torch.nn.Linear(6, 9)})
    model.base_model_prefix = "base"
    save_file({name: w for name, w in model.state_dict().items() if name != "base.0.bias"}, tmp_path / "w.safetensors")
    with pytest.raises(sl.ShardTypeError, match=r"lacks base\.0\.bias"):
        sharded(model).load_safetensors(tmp_path)


def narrow(dtype, *shape):
    return torch.ones(shape or (9, 6)).to(dtype)


ONE = torch.ones(1)
QUANTISED = {
    "float8 in blocks": {"0.weight": narrow(FLOAT8), "0.weight_scale_inv": ONE},
    "float8 with a scale of another name": {"0.weight": narrow(FLOAT8), "0.s": ONE},
    "float8 with scales elsewhere": {"0.weight": narrow(FLOAT8), "scales.layer0": ONE},
    "bitsandbytes, 8 bits": {"0.weight": narrow(torch.int8), "0.SCB": ONE},
    "bitsandbytes, 4 bits": {"0.weight": narrow(torch.uint8, 27, 1), "0.weight.absmax": ONE},
    "integers alone": {"0.weight": narrow(torch.int8)},
    "GPTQ": {"0.qweight": narrow(torch.int32, 1, 9), "0.scales": ONE},
    "packed": {"0.weight_packed": narrow(torch.int32, 9, 1), "0.weight_scale": ONE},
    "ternary in bfloat16": {"0.weight": narrow(torch.bfloat16), "0.weight_scale": ONE},
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("scheme", QUANTISED)
def test_quantised_weights_are_refused_before_any_is_written(scheme, strict, tmp_path):
    state, model = {name: w * 0 for name, w in mlp().state_dict().items() if name != "0.weight"}, sharded(build(mlp))
    save_file(state | QUANTISED[scheme], tmp_path / "model.safetensors")
    with pytest.raises(sl.ShardTypeError, match=r"holds a quantised model.*0\.weight"):
        model.load_safetensors(tmp_path, strict)
    assert_equal(model.full_state_dict(), build(mlp).state_dict())


def test_float8_weights_load_without_scales_or_into_a_module_that_has_the_scales(tmp_path):
    plain, file = build(mlp, torch.float32), tmp_path / "model.safetensors"
    state = {name: w.to(FLOAT8) for name, w in plain.state_dict().items()}
    save_file(state | {"unused.head": ONE}, file)
    model = sharded(plain)
    assert model.load_safetensors(tmp_path) == ([], ["unused.head"])
    assert_equal(model.full_state_dict(), {name: w.float() for name, w in state.items()})

    plain.to(FLOAT8)[0].register_buffer("weight_scale_inv", ONE * 0)
    save_file(state | {"0.weight_scale_inv": ONE}, file)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    model = sharded(plain)
    assert model.load_safetensors(tmp_path) == ([], [])
    assert_equal(model.sharded_buffers["0.weight_scale_inv"].full(), ONE)


@pytest.mark.parametrize(
    ("weights", "beside", "text", "message"),
    [
        ("model.safetensors", "adapter_config.json", "{}", "an adapter beside the model"),
        ("model.safetensors", "config.json", '{"quantization_config": {"bits": 2}}', "quantization_config in config"),
        ("model.safetensors", "hf_quant_config.json", "{}", "quantised.*hf_quant_config.json"),
        ("model.fp16.safetensors", "pytorch_model.bin", "", "only pytorch_model.bin"),
        ("model-00001-of-00002.safetensors", "notes.txt", "", "only 1 of the 2 files"),
        ("a.safetensors", "model.safetensors.index.json", '{"weight_map": ["a.safetensors"]}', 'needs a "weight_map"'),
    ],
)
def test_a_folder_that_means_more_than_its_file_is_refused_and_the_file_still_loads(
    weights, beside, text, message, tmp_path
):
    state, model = build(mlp).state_dict(), sharded(mlp().double())
    save_file(state, tmp_path / weights)
    (tmp_path / beside).write_text(text)
    with pytest.raises(sl.ShardTypeError, match=message):
        model.load_safetensors(tmp_path, strict=False)
    model.load_safetensors(tmp_path / weights)
    assert_equal(model.full_state_dict(), state)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_loads_as_an_editor_saves_it(encoding, tmp_path):
    save_file({"w": ONE}, tmp_path / "modèle.safetensors")
    text = json.dumps({"weight_map": {"w": "modèle.safetensors"}}, indent=2, ensure_ascii=False)
    (tmp_path / "model.safetensors.index.json").write_text(text, encoding, newline="\r\n")
    assert list(stored_tensors(tmp_path)) == ["w"]


def test_a_box_of_a_stored_tensor_is_read_into_any_view(tmp_path):
    whole, target = torch.arange(60.0).view(5, 4, 3), torch.zeros(3, 2, 2, dtype=torch.float64)
    save_file({"w": whole}, tmp_path / "w.safetensors")
    (tmp_path / "._w.safetensors").write_text("what macOS leaves")
    read_box(stored_tensors(tmp_path)["w"], Box(torch.Size([1, 2, 0]), target.permute(2, 1, 0)))
    assert_equal(target.permute(2, 1, 0), whole[1:3, 2:].double())

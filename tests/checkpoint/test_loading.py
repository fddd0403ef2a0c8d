"""State dicts, and modules that start on the meta device."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import shardlang as sl
from shardlang.checkpoint import safetensors_files
from tests.memory import peak_memory
from tests.modules.models import INPUTS, TENSOR_PARALLEL, batch, bert, build, gpt2, llama, mlp, phi3
from tests.ranks import counting
from tests.reference import randn

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
MESH = sl.Mesh.simulated({"dp": 3, "tp": 2})


def blank(make, mesh=MESH, **changes):
    with torch.device("meta"):
        model = make(**changes).double()
    return sl.shard_module(model, TENSOR_PARALLEL.get(make, {}), INPUTS if make is not mlp else {}, "dp", mesh)


def assert_same_model(sharded, model):
    torch.testing.assert_close(sharded.full_state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(sharded(**batch(model)).loss.full(), model(**batch(model)).loss, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("make", [llama, gpt2, phi3, bert])
def test_a_meta_module_loads_from_the_files_of_save_pretrained(make, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_files, "SLAB_ELEMENTS", 100)
    model, sharded = build(make, vocab_size=37), blank(make, vocab_size=37)
    model.save_pretrained(tmp_path, max_shard_size="10KB", save_original_format=False)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert sharded.load_safetensors(tmp_path) == ([], [])
    assert_same_model(sharded, model)


def test_the_files_of_a_base_model_load_into_the_model_with_a_head(tmp_path):
    model, sharded = build(gpt2, vocab_size=37), blank(gpt2, vocab_size=37)
    model.transformer.save_pretrained(tmp_path)
    sharded.load_safetensors(str(tmp_path / "model.safetensors"))
    assert_same_model(sharded, model)


def test_files_with_other_names_load_by_rename(tmp_path):
    model, sharded = build(mlp), blank(mlp)
    state = {name.replace("bias", "beta"): tensor for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    for rename, message in [(None, r"(?s)lacks 0\.bias.*rename="), (lambda name: name[2:], "'beta' for both")]:
        with pytest.raises(sl.ShardTypeError, match=message):
            sharded.load_safetensors(tmp_path, rename=rename)
    assert sharded.load_safetensors(tmp_path, rename=lambda name: name.replace("beta", "bias")) == ([], [])
    torch.testing.assert_close(sharded.full_state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("saved", ["by PyTorch from the original", "from a sharded module"])
def test_a_meta_module_loads_from_a_distributed_checkpoint(saved, tmp_path):
    model, sharded = build(phi3), blank(phi3)
    other = sl.shard_module(model, TENSOR_PARALLEL[phi3], mesh=sl.Mesh.simulated({"tp": 4}))
    dcp.save((model if "original" in saved else other).state_dict(), checkpoint_id=tmp_path)
    assert sharded.load_checkpoint(tmp_path) is None
    assert_same_model(sharded, model)


def test_what_a_sharded_module_saves_loads_into_the_original_without_shardlang(tmp_path):
    model, fresh = build(phi3), phi3().double()
    sharded = sl.shard_module(model, TENSOR_PARALLEL[phi3], fsdp="dp", mesh=MESH)
    saving = dcp.async_save(sharded.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    sharded.load_state_dict(fresh.state_dict())
    saving.result()
    dcp.load(fresh.state_dict(), checkpoint_id=tmp_path)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("source", ["whole", "another layout", "another mesh"])
def test_load_state_dict_takes_any_layout_and_the_whole_loads_into_the_original(source):
    model, sharded = build(phi3), blank(phi3)
    optimizer = torch.optim.SGD(sharded.parameters(), 0.1)
    mesh = MESH if source == "another layout" else sl.Mesh.simulated({"tp": 4})
    other = sl.shard_module(model, {"*_proj.weight": "<tp: S(1)>"}, mesh=mesh)
    sharded.load_state_dict((model if source == "whole" else other).state_dict())
    assert_same_model(sharded, model)
    for module, stepper in ((sharded, optimizer), (model, torch.optim.SGD(model.parameters(), 0.1))):
        module(**batch(model)).loss.backward()
        stepper.step()
    fresh = phi3().double()
    fresh.load_state_dict(sharded.full_state_dict())
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=1e-6, atol=1e-6)


def test_a_module_with_weights_that_were_never_loaded_refuses_to_run_or_to_save(tmp_path):
    sharded, state = blank(mlp), build(mlp).state_dict()
    assert sharded.load_state_dict({"0.weight": state["0.weight"], "odd": 1}, strict=False) == (
        ["0.bias", "2.weight", "2.bias"],
        ["odd"],
    )
    for use in (lambda: sharded(randn(3, 6)), sharded.full_state_dict, lambda: sharded.save_checkpoint(tmp_path)):
        with pytest.raises(sl.ShardTypeError, match=r"Nothing has been loaded into 0\.bias"):
            use()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("2.bias"), r"lacks 2\.bias"),
        (lambda state: state.update({"2.bias": torch.zeros(7)}), r"2\.bias has shape \[6\], but .* has \[7\]"),
    ],
)
@pytest.mark.parametrize("route", ["dict", "safetensors", "checkpoint"])
def test_weights_that_do_not_fit_are_refused_before_any_is_written(route, change, message, tmp_path):
    model = build(mlp)
    sharded = sl.shard_module(model, {}, fsdp="dp", mesh=MESH)
    state = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
    change(state)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    dcp.save(state, checkpoint_id=tmp_path)
    load = {"safetensors": sharded.load_safetensors, "checkpoint": sharded.load_checkpoint}
    with pytest.raises(sl.ShardTypeError, match=message):
        load[route](tmp_path) if route in load else sharded.load_state_dict(state)
    torch.testing.assert_close(sharded.full_state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("notes.txt", "", "There is no safetensors file"),
        ("model.safetensors", "version https://git-lfs", "Cannot read .* as safetensors"),
        ("model.safetensors.index.json", "{", "Cannot read .* as an index"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "lost.safetensors"}}', "Cannot read .*lost"),
    ],
)
def test_a_folder_without_readable_weights_is_explained(name, contents, message, tmp_path):
    (tmp_path / name).write_text(contents)
    with pytest.raises(sl.ShardTypeError, match=message):
        blank(mlp).load_safetensors(tmp_path)


def test_an_entry_of_a_state_dict_is_the_weight_and_an_unloaded_one_cannot_be_read(tmp_path):
    model = build(mlp)
    entry = sl.shard_module(model, {}, fsdp="dp", mesh=MESH).state_dict()["0.bias"]
    torch.testing.assert_close([entry.full_tensor(), (entry + 1).full()], [model[0].bias, model[0].bias + 1])
    state = blank(mlp).state_dict()
    for use in (
        state["0.bias"].full_tensor,
        lambda: blank(mlp).load_state_dict(state),
        lambda: dcp.save(state, checkpoint_id=tmp_path),
        lambda: dcp.async_save(state, checkpoint_id=tmp_path, no_dist=True),
    ):
        with pytest.raises((sl.ShardTypeError, dcp.CheckpointException), match="Nothing has been loaded into"):
            use()


def test_a_sharded_module_is_not_pickled(tmp_path):
    with pytest.raises(sl.ShardTypeError, match=r"full_state_dict\(\)"):
        torch.save(sl.shard_module(build(mlp), mesh=MESH), tmp_path / "file")


LARGER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 6}


def load_a_share(folder):
    mesh, model = sl.Mesh.distributed({"dp": 2, "tp": 2}), build(llama, **LARGER)
    sharded = blank(llama, mesh, **LARGER)
    sharded.load_safetensors(folder)
    assert_same_model(sharded, model)
    saved = sharded.save_checkpoint(folder / "saves")
    other = blank(llama, sl.Mesh.distributed({"dp": 4}), **LARGER)
    peak = peak_memory(lambda: other.load_checkpoint(saved))
    assert_same_model(other, model)
    return peak / sum(parameter.nbytes for parameter in model.parameters())


def test_a_real_rank_loads_its_share_and_holds_little_else(ranks, tmp_path):
    build(llama, **LARGER).save_pretrained(tmp_path)
    assert all(0.24 < fraction < 0.3 for fraction in ranks.run(load_a_share, tmp_path))


def move_a_module():
    model = build(mlp)
    trainer = sl.shard_module(model, {"0.*": "<tp: S(0)>"}, fsdp="dp", mesh=sl.Mesh.distributed({"dp": 2, "tp": 2}))
    generator = sl.Mesh.distributed({"tp": 4})
    with counting() as calls:
        serving = sl.shard_module(trainer, {"*": "<tp: S(-1)>"}, mesh=generator)
    torch.testing.assert_close(serving.full_state_dict(), model.state_dict(), rtol=0, atol=0)
    return {call.kind for call in calls}


def test_a_module_moves_between_real_meshes_without_gathering_a_weight(ranks):
    assert ranks.run(move_a_module) == [{"all_to_all"}] * 4

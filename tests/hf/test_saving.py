"""`shardlang.hf.save_pretrained` writes what one device would, and never leaves a mix of two saves."""

import copy
import itertools
import os
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM
from transformers.core_model_loading import ConversionOps, WeightConverter

import shardlang as sl
from shardlang.checkpoint import lazy_tensors, safetensors_writing
from shardlang.hf import from_pretrained, save_pretrained
from tests.hf.architectures import ARCHITECTURES, assert_same_model, auto_class, grid, make, output, tensors, whole
from tests.ranks import counting

pytestmark = pytest.mark.filterwarnings("ignore:.*(tensor-parallel plan|has no type|save_embedding_layers)")
MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


def parallel(model, mesh=MESH):
    return sl.parallelize(copy.deepcopy(model), fsdp=("dp", "tp"), mesh=mesh)


def contents(folder):
    def read(path):
        if path.suffix == ".safetensors":
            return {key: (x.dtype, x.shape, x.tolist()) for key, x in load_file(path).items()}
        return path.read_text()

    return {str(path.relative_to(folder)): read(path) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_files_are_those_that_one_device_writes(tmp_path, kind):
    reference = make(kind)
    save_pretrained(parallel(reference), tmp_path / "ours")
    reference.save_pretrained(tmp_path / "theirs")
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")


def check_round_trip(mesh, root, kind):
    cls, options = auto_class(kind), {"max_shard_size": "4KB", "variant": "tuned"}
    model = from_pretrained(cls, root / "start", grid(mesh), fsdp="dp", dtype=torch.bfloat16)
    reference = cls.from_pretrained(root / "start", dtype=torch.bfloat16)
    for each in (model, reference):
        for parameter in each.parameters():
            parameter.data.mul_(2)
    with pytest.MonkeyPatch.context() as patch, counting() as calls:
        patch.setattr(lazy_tensors, "SLAB_ELEMENTS", 150)
        save_pretrained(model, root / "end", **options)
    assert_same_model(cls.from_pretrained(root / "end", variant="tuned"), reference)
    assert len(list((root / "end").glob("model.tuned-*"))) > 1
    sent = [call.numel for call in calls if call.kind == "all_to_all"]
    assert bool(sent) == (mesh.backend.kind == "distributed") and max(sent, default=0) <= 150 * 2


@pytest.mark.parametrize("kind", ["gemma2", "mixtral"])
def test_a_changed_model_comes_back_though_it_is_sent_in_small_slabs(on_four, tmp_path, kind):
    make(kind).save_pretrained(tmp_path / "start")
    on_four(check_round_trip, tmp_path, kind)


def check_adapters(mesh, root, order):
    def adapted(model):
        torch.manual_seed(1)
        options = {"r": 2, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(**options, modules_to_save=["lm_head"]))
        model.add_adapter("other", peft.LoraConfig(**options))
        return model.eval()

    def base():
        return AutoModelForCausalLM.from_pretrained(root / "base")

    reference = adapted(base())
    if order == "adapted first":
        model = sl.parallelize(adapted(base()), sl.types_from_tp_plan(reference), fsdp="dp", mesh=grid(mesh))
    else:
        model = adapted(from_pretrained(AutoModelForCausalLM, root / "base", grid(mesh), fsdp="dp"))
    for each in (model, reference):
        each.base_model.lm_head.modules_to_save.default.weight.data.mul_(2)
    save_pretrained(model, root / "adapter")
    loaded = peft.PeftModel.from_pretrained(base(), root / "adapter")
    loaded.load_adapter(root / "adapter" / "other", "other")
    expected = {name: whole(x) for name, x in tensors(reference).items()}
    torch.testing.assert_close({name: whole(x) for name, x in tensors(loaded).items()}, expected, rtol=0, atol=0)
    merged = model.merge_and_unload()
    with pytest.raises(sl.ShardTypeError, match="holds an adapter"):
        save_pretrained(merged, root / "adapter")
    save_pretrained(merged, root / "merged")
    torch.testing.assert_close(output(AutoModelForCausalLM.from_pretrained(root / "merged")), output(reference))


@pytest.mark.parametrize("order", ["adapted first", "parallel first"])
def test_peft_loads_the_adapters_and_transformers_the_merged_model(on_four, tmp_path, order):
    make("llama").save_pretrained(tmp_path / "base")
    on_four(check_adapters, tmp_path, order)


class ReverseRows(ConversionOps):
    def convert(self, input_dict, target_patterns, **_):
        ((tensor,),) = input_dict.values()
        return {target_patterns[0]: tensor[torch.arange(len(tensor), device=tensor.device).flip(0)]}

    @property
    def reverse_op(self):
        return self


def test_a_conversion_may_make_tensors_of_its_own(tmp_path):
    reference = make("llama")
    model = parallel(reference)
    model._weight_conversions = [WeightConverter("old_head.weight", "lm_head.weight", [ReverseRows()])]
    save_pretrained(model, tmp_path)
    assert load_file(tmp_path / "model.safetensors")["old_head.weight"].equal(reference.lm_head.weight.flip(0))


def test_weights_that_were_tied_or_untied_by_hand_keep_their_values(tmp_path):
    tied, untied = make("llama"), make("gemma2")
    tied.lm_head.weight = tied.model.embed_tokens.weight
    untied.lm_head.weight = torch.nn.Parameter(untied.lm_head.weight.detach() + 1)
    for model in (tied, untied):
        save_pretrained(parallel(model), tmp_path)
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("before, after", list(itertools.permutations(["1GB", "6KB", "3KB"], 2)))
def test_nothing_of_the_earlier_model_is_left_and_other_files_stay(tmp_path, before, after):
    others = {"tokenizer.json": "{}", "README.md": "mine", "model.fp16.safetensors.bak": "mine"}
    make("gemma2").save_pretrained(tmp_path / "used", max_shard_size=before)
    for name in ("pytorch_model.bin", "shard-00001-model-00001-of-00001.safetensors"):
        (tmp_path / "used" / name).touch()
    for name, text in others.items():
        (tmp_path / "used" / name).write_text(text)
    model = parallel(make("llama").model)
    for folder in ("used", "fresh"):
        save_pretrained(model, tmp_path / folder, max_shard_size=after)
    assert contents(tmp_path / "used") == contents(tmp_path / "fresh") | others


def at_every_moment(folder, save):
    """Copies of the folder as a kill would leave it, before each rename or removal."""
    copies = []

    def watched(function):
        def call(*args, **kwargs):
            copies.append(shutil.copytree(folder, folder.with_name(f"moment-{len(copies)}")))
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
            # Python 3.10's pathlib holds these functions itself.
            patch.setattr(type(folder), name, watched(getattr(type(folder), name)))
        save()
    return list({str(sorted(path.relative_to(c) for path in c.rglob("*"))): c for c in copies}.values())


@pytest.mark.parametrize("before, after, eps", [("1GB", "1GB", 1), ("1GB", "8KB", 1), ("8KB", "8KB", 2)])
def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new_one(tmp_path, before, after, eps):
    def which(model):
        same = [m for m in (old, new) if all(whole(x).equal(tensors(m)[n]) for n, x in tensors(model).items())]
        assert [m.config.rms_norm_eps for m in same] == [model.config.rms_norm_eps]
        return "old" if same[0] is old else "new"

    old, new = make("llama", rms_norm_eps=1.0), make("llama", seed=1, rms_norm_eps=float(eps))
    old.save_pretrained(tmp_path / "model", max_shard_size=before)
    model, plain, ours = parallel(new), [], []
    for moment in at_every_moment(
        tmp_path / "model", lambda: save_pretrained(model, tmp_path / "model", max_shard_size=after)
    ):
        try:
            plain.append(which(AutoModelForCausalLM.from_pretrained(moment)))
        except OSError:
            plain.append("error")
        ours.append(which(from_pretrained(AutoModelForCausalLM, moment, sl.Mesh.simulated({"dp": 1}))))
    assert ours == sorted(ours, reverse=True) and {*ours} == {"old", "new"}
    assert ("error" in plain) == (after != "1GB")


def check_full_disk(mesh, folder, before):
    def fail(file, weights, metadata):
        write(file, dict(list(weights.items())[:2]))
        raise OSError("No space left on device")

    model, write = parallel(make("llama", seed=1), grid(mesh)), safetensors_writing.write
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(safetensors_writing, "write", fail)
        save_pretrained(model, folder)
    assert contents(folder) == before


def test_a_failed_save_raises_on_every_rank_and_changes_nothing(on_four, tmp_path):
    make("llama").save_pretrained(tmp_path)
    on_four(check_full_disk, tmp_path, contents(tmp_path))


def check_own_method(mesh, folder):
    reference = make("gemma2")
    model = parallel(reference, grid(mesh))
    if mesh.backend.kind == "simulated":
        model.save_pretrained(folder / "model")
        assert_same_model(AutoModelForCausalLM.from_pretrained(folder / "model"), reference)
    else:
        with pytest.raises(sl.ShardTypeError, match=r"shardlang\.hf\.save_pretrained\(model, folder\) on every rank"):
            model.save_pretrained(folder / "model")
        assert not (folder / "model").exists()
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"]))
    with pytest.raises(sl.ShardTypeError, match=r"shardlang\.hf\.save_pretrained"):
        wrapped.save_pretrained(folder / f"adapter-{mesh.rank}")


def test_the_models_own_method_is_right_or_points_to_ours(on_four, tmp_path):
    on_four(check_own_method, tmp_path)


def check_submeshes(folder):
    devices = torch.distributed.init_device_mesh(torch.get_default_device().type, (2, 2), mesh_dim_names=("job", "dp"))
    job = devices.get_local_rank("job")
    reference = make("llama", seed=job)
    save_pretrained(parallel(reference, sl.Mesh.from_device_mesh(devices["dp"])), folder / str(job))
    assert_same_model(AutoModelForCausalLM.from_pretrained(folder / str(job)), reference)


def test_a_mesh_without_the_jobs_first_rank_saves_too(ranks, tmp_path):
    ranks.run(check_submeshes, tmp_path)


def test_what_cannot_be_saved_is_refused(tmp_path):
    model = make("llama")
    with torch.device("meta"):
        blank = AutoModel.from_config(model.config)
    (tmp_path / "file").touch()
    for given, folder, kwargs, message in [
        (model, "new", {}, "not a parallel module"),
        (parallel(torch.nn.Linear(4, 4)), "new", {}, "Linear is not a model of transformers"),
        (parallel(blank), "new", {}, "Nothing has been written into embed_tokens.weight"),
        (parallel(model, sl.Mesh.abstract({"dp": 2})), "new", {}, "abstract mesh"),
        (parallel(model), "new", {"distributed_checkpoint": True}, "sl.save_checkpoint"),
        (parallel(model), "file", {}, "is a file"),
    ]:
        with pytest.raises(sl.ShardTypeError, match=message):
            save_pretrained(given, tmp_path / folder, **kwargs)
    assert os.listdir(tmp_path) == ["file"]

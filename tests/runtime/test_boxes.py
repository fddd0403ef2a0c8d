"""`torch.distributed.checkpoint` saves and loads sharded values."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shardlang as sl
from tests.modules.models import build, mlp
from tests.reference import randn

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def export(mesh, folder):
    types = {"0.*": "<dp: S(0, blocks=3)>", "2.weight": "<dp: S(1, blocks=(2, 1))>"}
    state = sl.shard_module(build(mlp), types, mesh=mesh).state_dict()
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True, enable_consolidation=True)
    dcp.save(state, storage_writer=writer)
    with pytest.raises(dcp.CheckpointException, match="save_distributed=True"):
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "whole")))
    if mesh.backend.kind == "distributed":
        dist.barrier()


def test_the_huggingface_writer_keeps_every_block(on_four, tmp_path):
    on_four(export, tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    torch.testing.assert_close(load_file(file), build(mlp).state_dict(), rtol=0, atol=0, check_device=False)


WHOLES = {"split": randn(5, 6), "blocks": randn(2, 12), "copies": randn(3), "scalar": randn(), "empty": randn(0, 4)}
WHOLES = {name: whole.detach() for name, whole in WHOLES.items()}
SAVED = {
    "split": "<dp: S(0)>",
    "blocks": "<dp: S(1, blocks=3)>",
    "copies": "<dp: R>",
    "scalar": "<>",
    "empty": "<dp: S(1)>",
}
LOADED = {"split": "<b: S(1), a: S(1)>", "blocks": "<a: S(0)>", "copies": "<b: S(0)>", "scalar": "<>", "empty": "<>"}


def save_and_load(mesh, folder):
    group = dist.new_group(backend="gloo") if mesh.backend.kind == "distributed" else None
    saves = {
        "at once": lambda state, path: dcp.save(state, checkpoint_id=path),
        "staged": lambda state, path: dcp.async_save(state, checkpoint_id=path, process_group=group),
        "staged by the writer": lambda state, path: dcp.async_save(
            state, storage_writer=dcp.FileSystemWriter(path), process_group=group
        ),
    }
    for name, save in saves.items():
        values = sl.shard({key: whole.clone() for key, whole in WHOLES.items()}, SAVED, mesh)
        saving = save({"values": values, "step": 3}, folder / name)
        for value in values.values():
            value.zero_()
        if name != "at once":
            saving.result()
        other = getattr(sl.Mesh, mesh.backend.kind)({"a": 2, "b": 2})
        state = {"values": sl.shard({key: whole * 0 for key, whole in WHOLES.items()}, LOADED, other), "step": 0}
        dcp.load(state, checkpoint_id=folder / name)
        for key, value in state["values"].items():
            torch.testing.assert_close(value.shards, sl.shard(WHOLES[key], LOADED[key], other).shards, rtol=0, atol=0)
        assert state["step"] == 3


def test_values_load_in_other_layouts_as_they_were_when_the_save_began(on_four, tmp_path):
    on_four(save_and_load, tmp_path)


def refuse_what_has_no_boxes(mesh, folder):
    whole = sl.shard(torch.ones(8), "<dp: S(0)>", mesh)
    dcp.save({"x": whole}, checkpoint_id=folder / "good")
    for kind, message in [("P", "pending sum"), ("V", "has no whole")]:
        pieces = torch.ones(8) if mesh.backend.kind == "distributed" else list(torch.ones(4, 8))
        state = {"x": sl.from_local(pieces, f"<dp: {kind}>", mesh)}
        for step, path in [(dcp.save, "bad"), (dcp.load, "good")]:
            with pytest.raises(dcp.CheckpointException, match=message):
                step(state, checkpoint_id=folder / path)
    with pytest.raises(dcp.CheckpointException, match="its shards are copies"):
        dcp.load({"x": sl.shard(torch.ones(12), "<dp: S(0)>", mesh)[1:9]}, checkpoint_id=folder / "good")


def test_pending_sums_pieces_and_copied_views_are_refused(on_four, tmp_path):
    on_four(refuse_what_has_no_boxes, tmp_path)

"""`torch.distributed.checkpoint` saves and loads sharded values."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shardlang as sl
from tests.modules.models import build, mlp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def export(mesh, folder):
    types = {"0.*": "<dp: S(0, blocks=3)>", "2.weight": "<dp: S(1, blocks=(2, 1))>"}
    state = sl.shard_module(build(mlp), types, mesh=mesh).state_dict()
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True, enable_consolidation=True)
    dcp.save(state, storage_writer=writer)
    with pytest.raises(dcp.CheckpointException, match="save_distributed=True"):
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "whole")))
    if dist.is_initialized():
        dist.barrier()


def test_the_huggingface_writer_keeps_every_block(on_four, tmp_path):
    on_four(export, tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    torch.testing.assert_close(load_file(file), build(mlp).state_dict(), rtol=0, atol=0, check_device=False)

"""Saving and resuming where a GPU is visible."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardlang as sl
from tests.modules.models import build, mlp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def start(device, ranks, fsdp=None):
    model = sl.shard_module(build(mlp).to(device), fsdp=fsdp, mesh=sl.Mesh.simulated({"dp": ranks}, device))
    return model, torch.optim.Adafactor(model.parameters())


def step(model, optimizer):
    model(torch.arange(12.0, dtype=torch.float64, device=model.mesh.device).view(2, 6).sin()).full().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("route", ["state dict", "checkpoint"])
def test_an_adafactor_of_whole_weights_resumes(device, route, tmp_path):
    saved, resumed = start(device, 2), start(device, 3)
    step(*saved)
    if route == "checkpoint":
        saved[0].save_checkpoint(tmp_path, saved[1])
        resumed[0].load_checkpoint(tmp_path, resumed[1])
    else:
        states = [{"model": m.state_dict(), "optimizer": m.optimizer_state_dict(o)} for m, o in (saved, resumed)]
        dcp.save(states[0], checkpoint_id=tmp_path, no_dist=True)
        dcp.load(states[1], checkpoint_id=tmp_path, no_dist=True)
        resumed[0].load_optimizer_state_dict(resumed[1], states[1]["optimizer"])
    for run in (saved, resumed):
        step(*run)
    torch.testing.assert_close(resumed[0].full_state_dict(), saved[0].full_state_dict())


def test_an_adafactor_of_split_weights_is_refused_with_the_cause(device):
    model, optimizer = start(device, 2, "dp")
    with pytest.raises(sl.ShardTypeError, match="elementwise optimiser"):
        model.optimizer_state_dict(optimizer)

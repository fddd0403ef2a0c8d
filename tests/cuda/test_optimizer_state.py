"""Optimiser state where a GPU is visible, which sends PyTorch's optimisers down other paths."""

import copy

import pytest
import torch
from torch import nn

import shardlang as sl


def step(module, optimizer, x):
    result = module(x)
    (result.full() if isinstance(result, sl.Sharded) else result).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("make, type", [(torch.optim.Adafactor, "<>"), (torch.optim.AdamW, "<tp: S(0)>")])
def test_training_resumes_from_an_optimizer_state_dict(device, make, type):
    mesh, x = sl.Mesh.simulated({"tp": 2}, device=device), torch.randn(3, 4, device=device)
    single = nn.Linear(4, 6, bias=False, device=device)
    first, second = (sl.shard_module(copy.deepcopy(single), {"weight": type}, mesh=mesh) for _ in range(2))
    optimizers = {module: make(module.parameters(), lr=0.1) for module in (single, first, second)}
    for module in (single, single, first):
        step(module, optimizers[module], x)
    second.load_state_dict(first.state_dict())
    second.load_optimizer_state_dict(optimizers[second], first.optimizer_state_dict(optimizers[first]))
    step(second, optimizers[second], x)
    torch.testing.assert_close(second(x).full(), single(x))

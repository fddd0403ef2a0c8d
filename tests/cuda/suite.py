"""A pytest plugin that runs every test that takes the `ranks` fixture, on NCCL ranks whose tensors are on GPUs."""

import functools

import pytest
import torch
from torch.overrides import TorchFunctionMode


class _SeededOnTheCpu(TorchFunctionMode):
    """Tests draw their inputs from generators on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("generator") is None or any(isinstance(arg, torch.Tensor) for arg in args):
            return function(*args, **kwargs)
        drawn = function(*args, **{**kwargs, "device": "cpu"})
        return drawn.detach().to(kwargs.get("device") or "cuda").requires_grad_(drawn.requires_grad)


def _compare_across_devices():
    torch.testing.assert_close = functools.partial(torch.testing.assert_close, check_device=False)


def _use_the_gpu():
    torch.set_default_device("cuda")
    _SeededOnTheCpu().__enter__()
    _compare_across_devices()


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if "ranks" in item.fixturenames]
    _compare_across_devices()


@pytest.fixture(scope="session", autouse=True)
def on_gpus(ranks):
    # The pool starts its processes on first use. Tests that ask for a DeviceMesh on the CPU still find Gloo.
    ranks.backend, ranks.prepare = "cpu:gloo,cuda:nccl", _use_the_gpu

"""A pytest plugin that moves tests that were written for the CPU to the GPU.

Every pool of ranks uses NCCL, and a rank's tensors are on its GPU. In a test without ranks, tensors and simulated
meshes are on the GPU. The tests in this folder choose their own devices, and are left as they are.
"""

import contextlib
import functools

import pytest
import torch
from torch.overrides import TorchFunctionMode

import shardlang as sl
from shardlang import errors
from tests.ranks import Ranks


class _SeededOnTheCpu(TorchFunctionMode):
    """Tests draw their inputs from generators on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_cpu = kwargs.get("generator") is not None and kwargs["generator"].device.type == "cpu"
        if not on_cpu or any(isinstance(arg, torch.Tensor) for arg in args):
            return function(*args, **kwargs)
        drawn = function(*args, **{**kwargs, "device": "cpu"})
        return drawn.detach().to(kwargs.get("device") or "cuda").requires_grad_(drawn.requires_grad)


@contextlib.contextmanager
def _on_the_gpu():
    simulated = sl.Mesh.simulated
    with pytest.MonkeyPatch.context() as patch, torch.device("cuda"), _SeededOnTheCpu():
        patch.setattr(sl.Mesh, "simulated", lambda shape, device="cuda": simulated(shape, device))
        patch.setattr(torch.testing, "assert_close", functools.partial(torch.testing.assert_close, check_device=False))
        # An error names the test's own line, and not that of the mode above.
        patch.setattr(errors, "_PLUMBING", (*errors._PLUMBING, __file__))
        yield


_for_good = contextlib.ExitStack()


def _prepare_a_rank():
    _for_good.enter_context(_on_the_gpu())


def pytest_configure():
    # A test that asks for a mesh on the CPU still finds Gloo.
    Ranks.backend, Ranks.prepare = "cpu:gloo,cuda:nccl", staticmethod(_prepare_a_rank)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A run without real ranks also has the tensors and meshes that modules make at import on the GPU."""
    moves = collector.config.option.markexpr == "not real_ranks" and collector.path.parent.name != "cuda"
    with _on_the_gpu() if moves and isinstance(collector, pytest.Module) else contextlib.nullcontext():
        return (yield)


@pytest.fixture(autouse=True)
def on_the_gpu(request):
    if marker := request.node.get_closest_marker("cpu_only"):
        pytest.skip(f"for the CPU only: {marker.args[0]}")
    stays = request.node.get_closest_marker("real_ranks") or request.node.get_closest_marker("cuda")
    with contextlib.nullcontext() if stays else _on_the_gpu():
        yield

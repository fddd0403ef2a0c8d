"""Which device a process and its tensors are on, and what follows from a GPU's having its own threads and generator."""

import contextlib
import os
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang import compat
from shardlang.examples import llama
from tests.cuda.conftest import NEEDS_A_GPU
from tests.ranks import counting


@sl.shard_fn
def average(x: "<dp: V>") -> "<dp: I>":
    return sl.all_reduce(x, "dp") / 2


@contextlib.contextmanager
def mesh_in_force(how):
    """`how` is "with" or "set_mesh". "older PyTorch" takes the way for releases that cannot pass it to a thread."""
    mesh = sl.Mesh.distributed({"dp": 2})
    with pytest.MonkeyPatch.context() as patch:
        if how == "older PyTorch":
            patch.setattr(compat.SharedWithBackward, "HOLDS_OBJECTS", False)
        if how == "set_mesh":
            sl.set_mesh(mesh)
            yield mesh
            sl.set_mesh(None)
        else:
            with mesh:
                yield mesh
        assert sl.current_mesh() is None and torch.autograd.is_multithreading_enabled()


def averaged_in_a_hook(device, how):
    def hook(gradient):
        with sl.Mesh.simulated({"other": 1}):
            assert sl.current_mesh().shape == {"other": 1}
        return average(gradient).local

    with mesh_in_force(how) as mesh:
        w = torch.ones(1, device=device, requires_grad=True)
        w.register_hook(hook)
        (w * (mesh.rank + 1)).sum().backward()
    return w.grad.item()


HOW = pytest.mark.parametrize("how", ["with", "set_mesh", "older PyTorch"])


@HOW
def test_a_gradient_hook_sees_the_mesh_in_force(pair, device, how):
    assert pair.run(averaged_in_a_hook, device, how) == [1.5, 1.5]


def checkpointed(device, how, reentrant):
    with mesh_in_force(how) as mesh:
        x = torch.full((1,), mesh.rank + 1.0, device=device, requires_grad=True)
        checkpoint(lambda x: average(x * x).local.square(), x, use_reentrant=reentrant).sum().backward()
    return x.grad.item()


@HOW
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_on_the_mesh_in_force(pair, device, how, reentrant):
    assert pair.run(checkpointed, device, how, reentrant) == [5, 10]


def test_each_thread_lends_its_own_mesh_to_backward(device):
    seen, both_have_one = {}, threading.Barrier(2, timeout=60)

    def train(size):
        sl.set_mesh((size and sl.Mesh.simulated({"dp": size})) or None)
        x = torch.ones(1, device=device, requires_grad=True)
        x.register_hook(lambda _: seen.update({size: sl.current_mesh() and sl.current_mesh().size}))
        if size:
            both_have_one.wait()
        (x * 2).sum().backward()

    for sizes in ([2, 3], [0]):
        threads = [threading.Thread(target=train, args=(size,)) for size in sizes]
        for method in (threading.Thread.start, threading.Thread.join):
            list(map(method, threads))
    assert seen == {2: 2, 3: 3, 0: None}


def checked_calls_that_name_the_device(device):
    mesh = sl.Mesh.distributed({"tp": 2}, check_ranks=True)
    x = sl.shard(torch.ones(4, device=device), "<tp: S(0)>", mesh)
    made_inside = sl.shard_fn(lambda x: x + torch.arange(4, device=x.device) + torch.ones(4).to(x.device))(x)
    passed_in = sl.shard_fn(lambda x, device: x + torch.arange(4, device=device))(x, mesh.device)
    config = llama.Config(vocab=16, width=16, hidden=16, layers=1, heads=2, kv_heads=2)
    whole, tokens = llama.init(config, device=device), torch.arange(8, device=device).view(2, 4)
    params = sl.shard(whole, llama.storage_types(config), mesh)
    loss = sl.shard_fn(llama.loss)(params, tokens, tokens, config)
    assert loss.item() == pytest.approx(llama.loss(whole, tokens, tokens, config).item(), rel=1e-4)
    return made_inside.full().tolist(), passed_in.full().tolist()


def test_ranks_on_different_gpus_make_the_same_call(pair, device):
    assert pair.run(checked_calls_that_name_the_device, device) == [([2, 3, 4, 5], [1, 2, 3, 4])] * 2


@sl.shard_fn
def weighted_loss(w: "<dp: R>", x: "<dp: V>", count: "<dp: V>", scale):
    return sl.all_reduce((x @ w).sum(), "dp") * scale / sl.all_reduce(count, "dp")


def step_on_a_cpu_batch(device):
    mesh = sl.Mesh.distributed({"dp": 2})
    w = sl.shard(torch.ones(2, 2, device=device, requires_grad=True), "<dp: S(0)>", mesh)
    x = torch.full((3, 2), mesh.rank + 1.0, requires_grad=True)
    for _ in range(2):
        loss = weighted_loss(w, x, torch.tensor(3), torch.tensor(2.0))
        loss.backward()
    assert loss.device == mesh.device and x.grad.is_cpu
    with mesh:
        assert sl.reshard(torch.arange(4), "<dp: S(0)>").full().device == mesh.device
    return loss.item(), w.grad.full()[0, 0].item(), x.grad[0, 0].item()


def test_a_batch_on_the_cpu_is_moved_to_the_meshs_device(pair, device):
    assert pair.run(step_on_a_cpu_batch, device) == [pytest.approx((12, 6, 4 / 3))] * 2


def mixed_devices():
    x, table = sl.shard(torch.ones(4, 4), "<dp: S(0)>", sl.Mesh.distributed({"dp": 2})), torch.ones(4, 4)
    for function in (lambda x: x.sum(0) + torch.arange(4), lambda x: x.sum(0) @ table):
        with counting() as calls, pytest.raises(sl.ShardTypeError, match=r"one device, but gets cpu and cuda:\d"):
            sl.shard_fn(function)(x)
        assert not calls
    allowed = sl.shard_fn(lambda x: x[torch.arange(2)] * torch.tensor(2.0) + table[:2].to(x.device))
    return allowed(x).full().sum().item()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_A_GPU)], indirect=True)
def test_a_cpu_tensor_in_a_gpu_op_is_refused_before_any_collective(pair):
    assert pair.run(mixed_devices) == [24, 24]


def chosen_gpu(gpus, environment):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: gpus)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "set_device", lambda device: None)
        patch.setattr(os, "environ", environment)
        return sl.runtime.mesh._local_device("cuda").index


def test_a_process_that_sees_one_gpu_takes_it_whatever_its_local_rank():
    assert not dist.is_initialized()
    torchrun = {"LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "run"}
    assert chosen_gpu(1, {"LOCAL_RANK": "1"}) == chosen_gpu(1, {**torchrun, "CUDA_VISIBLE_DEVICES": "1"}) == 0
    assert chosen_gpu(2, torchrun) == 1
    with pytest.raises(sl.ShardTypeError, match="needs GPU 1, but its machine has 1"):
        chosen_gpu(1, torchrun)


@NEEDS_A_GPU
def test_a_call_that_draws_is_refused_under_graph_capture_and_its_advice_works():
    mesh = sl.Mesh.simulated({"dp": 2}, device="cuda")
    x = sl.shard(torch.ones(8), "<dp: S(0)>", mesh)
    drop, masked = sl.shard_fn(lambda x: F.dropout(x)), sl.shard_fn(lambda x, mask: x * mask)
    masked(x, mask := drop(x))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        result = masked(x, mask)
        with pytest.raises(sl.ShardTypeError, match="cannot be captured in a CUDA graph"):
            drop(x)
    assert result.shape == (8,) and mesh.random.calls == 1

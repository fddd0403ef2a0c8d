"""The backend's collectives through real process groups: NCCL on CUDA, and Gloo on the CPU."""

import itertools
import types

import pytest
import torch
import torch.distributed as dist

import shardlang as sl
from shardlang.communication.distributed import _COLLECTIVES
from shardlang.graph.transfers import COLLECTIVES
from tests.cuda.conftest import BACKENDS
from tests.ranks import Ranks
from tests.stacks import assert_same_gradients, stack, stack_inputs, step_as_planned

SUMMED = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.complex64]
MOVED = [*SUMMED, torch.int16, torch.bool, torch.float8_e4m3fn]


def in_a_group_of_one(device):
    """A mesh skips an axis of size 1, so this calls the backend's own collectives."""
    group = types.SimpleNamespace(process_group=dist.group.WORLD, order=[0])
    transfer = types.SimpleNamespace(source=types.SimpleNamespace(holder={"x": 0}))
    for kind, early in itertools.product(COLLECTIVES, (False, True)):
        exchange = types.SimpleNamespace(
            action=kind, combine="sum", member=0, group=("x",), pairs=((0, 0),), transfer=transfer
        )
        for dtype in SUMMED if "reduce" in kind else MOVED:
            sent = torch.arange(6, device=device).view(1, 6).to(dtype)
            reply, work = _COLLECTIVES[kind](group, exchange, sent.clone(), early)
            if early:
                work.wait()
            assert torch.equal(reply.view(-1).view(torch.uint8), sent.view(-1).view(torch.uint8)), (kind, dtype)


def test_a_real_group_takes_every_collective_and_dtype(device):
    with Ranks(1, BACKENDS[device]) as pool:
        pool.run(in_a_group_of_one, device)


def every_reshard(device):
    mesh = sl.Mesh.distributed({"tp": 2})
    types = [f"<tp: {placement}>" for placement in ("I", "R", "P", "S(0)", "S(1)")]
    for source, target, dtype in itertools.product(types, types, (torch.float32, torch.bfloat16)):
        whole = torch.arange(15.0, device=device, dtype=dtype).view(3, 5)
        x = sl.shard(whole.requires_grad_(), source, mesh)
        result = sl.reshard(x, target).full()
        result.backward(whole.detach())
        assert result.device.type == device and torch.equal(result, whole) and torch.equal(x.grad.full(), whole)


def test_every_reshard_is_right_on_uneven_shards(pair, device):
    pair.run(every_reshard, device)


def named_collectives(device):
    mesh = sl.Mesh.distributed({"tp": 2})
    x = sl.from_local(torch.tensor([mesh.rank + 1.0, -mesh.rank], device=device), "<tp: V>", mesh)
    results = sl.all_reduce(x, "tp", op="max"), sl.ppermute(x, "tp", [(0, 1)]), sl.all_to_all(x, "tp", 0, 0)
    return [result.local.tolist() for result in results]


def test_named_collectives_are_right(pair, device):
    assert pair.run(named_collectives, device) == [[[2, 0], [0, 0], [1, 2]], [[2, 0], [1, 0], [0, -1]]]


def overlapped_steps(stored, options):
    whole, args = stack_inputs(sl.Mesh.distributed({"dp": 2}), stored, layers=8, rows=255, width=255)
    fn = sl.shard_fn(stack, **options)
    # From the second step on the allocator has freed buffers to hand out, which a stream in flight may still use.
    for _ in range(3):
        step_as_planned(fn, *args)
        stack(*whole).backward()
    assert_same_gradients(args, whole)


@pytest.mark.parametrize("stored", ["<dp: S(0)>", "<dp: I>"])
@pytest.mark.parametrize("bucket_mb", [0, 1])
def test_overlapped_collectives_keep_their_buffers(pair, stored, bucket_mb):
    pair.run(overlapped_steps, stored, {"bucket_mb": bucket_mb})

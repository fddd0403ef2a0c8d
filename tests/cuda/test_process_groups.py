"""Process groups and checks between ranks under NCCL's rules."""

import os

import pytest
import torch
import torch.distributed as dist

import shardlang as sl
from shardlang.communication.process_groups import Groups
from shardlang.language.mesh_shape import MeshShape
from tests.cuda.conftest import NEEDS_A_GPU
from tests.ranks import GROUP_TIMEOUT, Ranks

pytestmark = NEEDS_A_GPU


@pytest.fixture(scope="module")
def pool():
    with Ranks(3, "nccl") as pool:
        yield pool


def group_of_two_in_a_bound_world(path):
    rank, device = dist.get_rank(), torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    dist.barrier()
    dist.destroy_process_group()
    store = dist.FileStore(path, 3)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=3, timeout=GROUP_TIMEOUT, device_id=device)
    total = torch.ones(1, device=device)
    if rank < 2:
        dist.all_reduce(total, group=Groups(MeshShape(("dp",), (2,)), device, (0, 1))["dp",].process_group)
    assert dist.group.WORLD.bound_device_id == device
    return total.item()


def test_a_group_needs_only_its_members_after_init_process_group_with_a_device_id(pool, tmp_path):
    assert pool.run(group_of_two_in_a_bound_world, str(tmp_path / "store")) == [2, 2, 1]


def checks_with_and_without_capture():
    mesh = sl.Mesh.distributed({"dp": -1})
    x = sl.shard(torch.ones(3), "<dp: S(0)>", mesh)
    checks = mesh.backend.groups["dp",].agreement._rendezvous
    x.full()
    before = checks.completed
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.full()
    return before, checks.completed


def test_a_collective_under_graph_capture_is_not_checked(pool):
    assert pool.run(checks_with_and_without_capture) == [(1, 1)] * 3

"""A rank makes only the process groups that it uses, and only with their members."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardlang as sl
from shardlang import compat
from shardlang.communication.process_groups import Groups
from shardlang.language.mesh_shape import MeshShape
from tests.ranks import GROUP_TIMEOUT, counting


@pytest.fixture
def large_job():
    dist.init_process_group("fake", store=FakeStore(), rank=9000, world_size=16384)
    yield
    dist.destroy_process_group()


def group_sizes():
    return sorted(group.size() for group in c10d._world.pg_map if group is not dist.group.WORLD)


def test_a_large_mesh_makes_one_group_for_each_axis_and_others_when_they_first_run(large_job):
    mesh = sl.Mesh.distributed({"pp": 4, "dp": 256, "cp": 2, "tp": 8}, device="cpu")
    assert group_sizes() == [2, 4, 8, 256]
    assert dist.get_process_group_ranks(mesh.device_mesh.get_group("pp")) == [808, 4904, 9000, 13096]
    w = torch.ones(2, requires_grad=True, device="cpu")
    with mesh:
        loss = sl.shard_fn(lambda x, w: (x * w).sum(), in_types=("<dp: V, cp: V>", None))(w.detach(), w)
    assert group_sizes() == [2, 4, 8, 256]
    loss.backward()
    assert group_sizes() == [2, 4, 8, 256, 512]


def test_from_local_learns_an_even_shape_from_two_numbers(large_job):
    mesh = sl.Mesh.distributed({"dp": 2048, "tp": 8}, device="cpu")
    with counting() as calls:
        x = sl.from_local(torch.ones(2, 3, device="cpu"), "<dp: S(0), tp: S(1)>", mesh)
    assert x.shape == (4096, 24) and [(call.kind, call.numel) for call in calls] == [("all_reduce", 2)]


def group_used_by_some_ranks():
    """Ranks 0 and 1 make a group that the others never hear of, and then all four make one."""
    root = sl.Mesh.distributed({"stage": 2, "row": 2}).device_mesh
    if dist.get_rank() < 2:
        own = Groups(MeshShape(("solo",), (2,)), torch.get_default_device(), (0, 1))
        dist.all_reduce(total := torch.ones(1), group=own["solo",].process_group)
        assert total.item() == 2
    x = sl.shard(torch.arange(4.0), "<stage: S(0), row: S(0)>", sl.Mesh.from_device_mesh(root))
    assert x.full().tolist() == [0, 1, 2, 3]


def test_ranks_that_have_made_different_groups_before_still_meet(ranks):
    ranks.run(group_used_by_some_ranks)


def timeouts():
    meshes = [sl.Mesh.distributed({"a": 2, "b": 2}, timeout=timeout) for timeout in (None, 77)]
    return [
        {compat.timeout_of(mesh.backend.groups[axes].process_group) for axes in [("a",), ("a", "b")]} for mesh in meshes
    ]


def test_groups_have_the_timeout_of_init_process_group_unless_the_mesh_has_its_own(ranks):
    assert ranks.run(timeouts) == [[{GROUP_TIMEOUT}, {datetime.timedelta(seconds=77)}]] * 4


def connections():
    with open("/proc/self/net/tcp") as table:
        established = {f"socket:[{row[9]}]" for row in map(str.split, table) if row[3] == "01"}
    return sum(os.path.realpath(entry.path).rpartition("/")[2] in established for entry in os.scandir("/proc/self/fd"))


def gloo_beside_a_gpu():
    before = connections()
    group = Groups(MeshShape(("unused",), (4,)), torch.device("cuda"), range(4))["unused",].process_group
    made = connections()
    dist.barrier()
    dist.all_reduce(total := torch.ones(1, device="cpu"), group=group)
    assert before == made < connections() and total.item() == 4 and "TORCH_GLOO_LAZY_INIT" not in os.environ


@pytest.mark.skipif(not os.path.exists("/proc/self/net/tcp"), reason="counts sockets in /proc")
def test_gloo_beside_a_gpu_connects_only_when_a_cpu_tensor_is_sent(ranks):
    ranks.run(gloo_beside_a_gpu)

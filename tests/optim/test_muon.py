"""`sl.Muon` steps as `torch.optim.Muon` does on one device, and shares the work and the traffic between ranks."""

import copy
import inspect
import itertools
import math
from unittest import mock

import pytest
import torch
from torch import nn

import shardlang as sl
from shardlang import compat
from shardlang.language.layout import Layout, resolve
from shardlang.language.mesh_shape import MeshShape
from shardlang.optim import owners
from tests.eager.support import matrix, on_both, on_mesh, whole
from tests.ranks import counting

LAYOUTS = [
    ((5, 6), "<a: S(0), b: S(0)>"),
    ((1, 7), "<a: S(0), b: S(1)>"),
    ((12, 3), "<b: S(0, blocks=3), a: S(0)>"),
    ((6, 10), "<a: S(0, blocks=2), b: S(1, blocks=2)>"),
    ((9, 4), "<b: S(1), a: S(1)>"),
    *[((3 + n, 4), "<b: S(0)>") for n in range(5)],
    *[((4, 3 + n), "<a: I>") for n in range(3)],
    ((2, 5), "<a: S(1)>"),
    ((4, 4), None),
]
"""Uneven and empty shards, blocks, both axes in either order, replicas, and a plain tensor."""


def parameters(sharded, layouts=LAYOUTS, dtype=torch.float32):
    plain = [matrix(seed, shape).to(dtype) for seed, (shape, _) in enumerate(layouts)]
    return nn.ParameterList(sl.shard(x, t) if sharded and t else x for x, (_, t) in zip(plain, layouts))


def set_gradients(weights, step, missing=()):
    for index, weight in enumerate(weights):
        weight.grad = None if index in missing else matrix(100 * step + index, weight.shape).to(weight.dtype)


def train(weights, kind, steps=range(3), state=None, **options):
    groups = [{"params": weights[::2]}, {"params": weights[1::2], "lr": 0.3, "ns_steps": 3, "momentum": 0.5}]
    optimizer = kind([{**group, "params": list(group["params"])} for group in groups], **{"lr": 0.1, **options})
    if state:
        optimizer.load_state_dict(copy.deepcopy(state))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    for step in steps:
        assert optimizer.step(lambda step=step: set_gradients(weights, step, range(step, 99, 4)) or step) == step
        scheduler.step()
    return optimizer


def assert_equal(got, expected):
    """Only the last bit may differ, where a kernel fuses a multiply and an add for some strides."""
    for ours, theirs in zip(got, expected, strict=True):
        tolerance = 2 * torch.finfo(theirs.dtype).eps
        torch.testing.assert_close(whole(ours).detach(), whole(theirs).detach(), rtol=tolerance, atol=tolerance)


def momenta(optimizer):
    return [state["momentum_buffer"] for _, state in sorted(optimizer.state_dict()["state"].items())]


def check_equals_one_device(mesh, options, dtype, round_elements):
    ours, theirs = parameters(True, dtype=dtype), parameters(False, dtype=dtype)
    exchange = inspect.getmodule(sl.optim.muon.map_on_owners)
    exchange._routes.cache_clear()
    with mock.patch.object(owners, "ROUND_ELEMENTS", round_elements):
        got = train(ours, sl.Muon, **copy.deepcopy(options))
    exchange._routes.cache_clear()
    expected = train(theirs, torch.optim.Muon, **copy.deepcopy(options))
    assert_equal([*ours, *momenta(got)], [*theirs, *momenta(expected)])
    assert not torch.allclose(theirs[0].double(), matrix(0), atol=1e-2)


@pytest.mark.parametrize(
    ("options", "dtype", "round_elements"),
    [
        ({}, torch.float32, owners.ROUND_ELEMENTS),
        ({"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0}, torch.float64, 1),
        ({"lr": torch.tensor([0.2]), "eps": 10.0, "ns_coefficients": (2, -1.5, 0.5)}, torch.float32, 40),
        ({}, torch.bfloat16, 40),
    ],
)
def test_it_steps_as_pytorch_does_on_one_device(ranks, options, dtype, round_elements):
    on_both(ranks, check_equals_one_device, options, dtype, round_elements)


def check_shuffled_ranks():
    grid = torch.distributed.DeviceMesh(torch.get_default_device().type, [[0, 2], [1, 3]], mesh_dim_names=("a", "b"))
    with sl.Mesh.from_device_mesh(grid) as mesh:
        check_equals_one_device(mesh, {}, torch.float32, 40)


def test_the_ranks_of_a_mesh_may_be_in_any_order(ranks):
    ranks.run(check_shuffled_ranks)


def test_it_has_the_arguments_of_pytorchs_and_is_found_under_optim():
    assert inspect.signature(sl.Muon) == inspect.signature(torch.optim.Muon) and sl.optim.Muon is sl.Muon


def check_state_dicts(mesh):
    expected = parameters(False)
    train(expected, torch.optim.Muon, [2, 3], train(expected, torch.optim.Muon, [0, 1]).state_dict())
    # From one device to a mesh, and from there back.
    plain, sharded = parameters(False), parameters(True)
    state = train(plain, torch.optim.Muon, [0, 1]).state_dict()
    sharded.load_state_dict(plain.state_dict())
    state = train(sharded, sl.Muon, [2], state).state_dict()
    plain.load_state_dict({name: whole(x) for name, x in sharded.state_dict().items()})
    state["state"] = {key: {name: whole(x) for name, x in own.items()} for key, own in state["state"].items()}
    train(plain, torch.optim.Muon, [3], state)
    assert_equal(plain, expected)


def test_its_state_dict_is_interchangeable_with_pytorchs(ranks):
    on_both(ranks, check_state_dicts)


def test_a_checkpoint_resumes_on_another_mesh_with_either_class(tmp_path):
    def run(kind, shape, steps, load):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(3)))
        model = sl.parallelize(model, fsdp="dp", mesh=sl.Mesh.simulated(shape)) if shape else model
        optimizer = kind(model.parameters(), lr=0.1)
        if load:
            sl.load_checkpoint(tmp_path, model, optimizer)
        for step in steps:
            set_gradients(list(model.parameters()), step)
            optimizer.step()
        return model, optimizer

    sl.save_checkpoint(tmp_path, *run(sl.Muon, {"dp": 4}, [0], False))
    expected = run(torch.optim.Muon, None, [0, 1], False)
    assert_equal(run(sl.Muon, {"dp": 3}, [1], True)[0].parameters(), expected[0].parameters())
    assert_equal(momenta(run(torch.optim.Muon, {"dp": 2}, [1], True)[1]), momenta(expected[1]))


def check_traffic(mesh, stored, share):
    weights = parameters(True, [((8, 12), stored)] * 8)
    optimizer = sl.Muon(weights)
    set_gradients(weights, 0)
    watched = mock.patch.object(compat, "newton_schulz", wraps=compat.newton_schulz)
    with watched as newton_schulz, sl.record() as log, counting() as calls:
        optimizer.step()
    line = inspect.currentframe().f_lineno - 1
    orthogonalised = sum(call.args[0].shape == (8, 12) for call in newton_schulz.call_args_list)
    assert orthogonalised == 2 * len(mesh.backend.ranks)
    assert [(c.kind, c.axes, c.line.line) for c in log.collectives] == [("all_to_all", ("a", "b"), line)] * 2
    assert [c.bytes for c in log.collectives] == [2 * 8 * 96 * part for part in share]
    assert [call.kind for call in calls] == ["all_to_all"] * 2 * (mesh.backend.kind == "distributed")


@pytest.mark.parametrize(
    ("stored", "share"),
    [("<a: S(0), b: S(1)>", [3 / 16, 3 / 16]), ("<b: S(0)>", [1 / 8, 3 / 8]), ("<a: I>", [0, 3 / 4])],
)
def test_each_matrix_is_orthogonalised_once_and_the_record_lists_what_was_sent(ranks, stored, share):
    on_both(ranks, check_traffic, stored, share)


def llama_8b_owners(shape):
    grid = MeshShape.of(shape)
    layer = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
    layout = resolve(sl.Type("<dp: S(0)>"), Layout.whole(grid, 2), layer[0], "")
    matrices = [owners.Matrix(layout, size, min(size) ** 2 * (2 * max(size) + min(size))) for size in layer * 32]
    return matrices, owners.choose_owners(matrices)


@pytest.mark.parametrize("shape", [{"dp": 8}, {"dp": 32}, {"replica": 4, "dp": 8}])
def test_the_ranks_of_a_real_model_have_equal_work_and_bounded_buffers(shape):
    matrices, chosen = llama_8b_owners(shape)
    loads = [0] * math.prod(shape.values())
    for index, owner in itertools.chain(*chosen.rounds):
        loads[owner] += matrices[index].work
    assert sum(loads) == sum(m.work for m in matrices) and max(loads) < 1.01 * min(loads)
    for owned in chosen.rounds:
        assert sum(math.prod(matrices[i].shape) for i, owner in owned if owner == 0) <= owners.ROUND_ELEMENTS


def test_with_more_ranks_than_matrices_an_owner_serves_only_the_replicas_of_its_team():
    _, chosen = llama_8b_owners({"replica": 512, "dp": 8})
    assert chosen.replicas == 16
    assert {member["replica"] for member in chosen.team({"replica": 37, "dp": 3})} == set(range(32, 48))


def check_other_gradients(mesh):
    weights = parameters(True, [((4, 4), "<a: S(0), b: S(0)>")] * 3)
    set_gradients(weights, 0, missing=[int(mesh.rank == 3)])
    with pytest.raises(sl.ShardTypeError, match=r"(?s)do not match.*2 matrices for Muon.step\(\).*test_muon.py"):
        sl.Muon(weights).step()
    assert_equal(weights, parameters(False, [((4, 4), None)] * 3))


def check_bad_setting(mesh):
    weights = parameters(True, LAYOUTS[:1])
    set_gradients(weights, 0)
    with pytest.raises(ValueError, match="less than 100"):
        sl.Muon(weights, ns_steps=100).step()


@pytest.mark.parametrize("check", [check_other_gradients, check_bad_setting])
def test_a_step_that_cannot_be_taken_raises_on_every_rank(ranks, check):
    ranks.run(on_mesh, "distributed", check)


def test_each_piece_of_a_varying_parameter_is_a_matrix_of_its_own():
    pieces = [nn.Parameter(matrix(seed).float()) for seed in range(2)]
    weight = nn.Parameter(sl.from_local([x.detach().clone() for x in pieces], "<a: V>", sl.Mesh.simulated({"a": 2})))
    for x in (*pieces, weight):
        x.grad = x.detach().cos()
    sl.Muon([weight], lr=0.1).step()
    torch.optim.Muon(pieces, lr=0.1).step()
    torch.testing.assert_close(list(weight.shards), pieces, rtol=0, atol=3e-3)

"""`from_dtensor`, `to_dtensor` and `to_placements`, against DTensor's own shards."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import shardlang as sl
from tests.dtensor.support import grid, on_ranks, randn, refused, same, silent, spread
from tests.ranks import counting

MESHES = [
    {"tp": 4},
    {"dp": 2, "tp": 2},
    {"dp": 2, "cp": 1, "tp": 2},
    {"dp": 2, "tp": 2, "order": (0, 2, 1, 3)},
    {"dp": 2, "tp": 2, "order": (3, 1, 0, 2)},
    {"tp": 4, "order": (2, 0, 3, 1)},
]


@st.composite
def layouts(draw):
    mesh, shape = draw(st.sampled_from(MESHES)), draw(st.lists(st.integers(0, 9), max_size=3))
    choices = ["I", "P", *(f"S({dim})" for dim in range(len(shape)) for _ in range(2))]
    axes = draw(st.permutations([axis for axis in mesh if axis != "order"]))
    return mesh, shape, {axis: draw(st.sampled_from(choices)) for axis in axes}


def dtensors_own(whole, device_mesh, placements):
    """DTensor's shards, of which the rank at `i` along a `Partial` axis of `n` holds the share `2i + 1` in `n^2`."""
    dt = spread(whole, device_mesh, *(Replicate() if p.is_partial() else p for p in placements))
    local = dt.to_local()
    for placement, position, size in zip(placements, device_mesh.get_coordinate(), device_mesh.shape):
        local = local * (2 * position + 1) / size**2 if placement.is_partial() else local
    return DTensor.from_local(local, device_mesh, placements, shape=dt.shape, stride=dt.stride())


def from_dtensor_and_back(mesh, shape, type):
    device_mesh, whole = grid(**mesh), randn(*shape)
    names = {"I": Replicate(), "P": Partial()}
    placements = tuple(names.get(type[axis]) or Shard(int(type[axis][2])) for axis in device_mesh.mesh_dim_names)
    dt = dtensors_own(whole, device_mesh, placements).requires_grad_()
    with silent():
        x = sl.from_dtensor(dt)
        back = sl.to_dtensor(x)
    assert (back.placements, back.shape, back.device_mesh) == (placements, dt.shape, device_mesh)
    assert x.local.data_ptr() == back.to_local().data_ptr() == dt.to_local().data_ptr()
    same(x, whole)
    gradient = spread(randn(*shape, seed=1), device_mesh, *(Replicate() if p.is_partial() else p for p in placements))
    with silent():
        back.backward(gradient)
    assert dt.grad.placements == gradient.placements
    same(dt.grad.to_local().flatten(), gradient.to_local().flatten())


def to_dtensor_and_back(mesh, shape, type):
    device_mesh, whole = grid(**mesh), randn(*shape)
    text = ", ".join(f"{axis}: {placement.replace('P', 'R')}" for axis, placement in type.items())
    dt = sl.to_dtensor(sl.shard(whole, text, device_mesh))
    same(dt.to_local().flatten(), spread(whole, device_mesh, *dt.placements).to_local().flatten())
    assert dt.placements == sl.to_placements(text, device_mesh)
    same(sl.from_dtensor(dt), whole)


@settings(max_examples=100)
@given(layouts())
def test_a_dtensor_survives_a_round_trip_without_a_copy_and_so_does_its_gradient(ranks, layout):
    ranks.run(from_dtensor_and_back, *layout)


@settings(max_examples=100)
@given(layouts())
def test_an_exported_value_has_the_shards_that_dtensor_would_cut(ranks, layout):
    ranks.run(to_dtensor_and_back, *layout)


@on_ranks
def test_an_axis_that_the_device_mesh_lacks_is_not_translated():
    assert sl.to_placements("<dp: V, tp: S(0)>", grid(tp=4)) == (Shard(0),)
    root, piece = grid(dp=2, tp=2), randn(3, 2, seed=dist.get_rank())
    x = sl.from_local(piece, "<dp: V, tp: S(0)>", root)
    with silent():
        exported = [sl.to_dtensor(x), sl.to_dtensor(x, root["tp"])]
    for dt in exported:
        assert (dt.placements, dt.device_mesh, dt.shape) == ((Shard(0),), root["tp"], (6, 2))
        assert dt.to_local().data_ptr() == piece.data_ptr()
    assert sl.from_dtensor(dt, type="<dp: V>").type == x.type


@on_ranks
def test_a_value_that_is_v_on_every_axis_is_exported_as_a_plain_tensor():
    piece = randn(dist.get_rank())
    assert sl.to_dtensor(sl.from_local(piece, "<dp: V, tp: V>", grid(dp=2, tp=2))) is piece


@on_ranks
def test_types_translate_to_placements():
    root = grid(dp=2, tp=2)
    table = {
        "<>": (Replicate(), Replicate()),
        "<DP: R, ep: V, tp: P>": (Replicate(), Partial()),
        "<tp: S(-1), dp: S(-2)>": (Shard(-2), Shard(-1)),
        "<dp: S(1), tp: S(1)>": (Shard(1), Shard(1)),
        "<tp: S(0), dp: S(0)>": (_StridedShard(0, split_factor=2), Shard(0)),
    }
    assert {type: sl.to_placements(type, root) for type in table} == table
    for type in ("<dp: V>", "<tp: S(0, blocks=3)>"):
        with refused("has no placement"):
            sl.to_placements(type, root)
    with refused("splits one dimension twice"):
        sl.to_placements("<tp: S(-1), dp: S(0)>", root)


@on_ranks
def test_a_partial_dtensor_keeps_its_gradient_through_a_round_trip():
    weights = randn(3)
    for op in ("sum", "avg", "max"):
        gradients = []
        for convert in (lambda dt: dt, lambda dt: sl.to_dtensor(sl.from_dtensor(dt))):
            dt = DTensor.from_local(randn(3, seed=dist.get_rank()), grid(tp=4), [Partial(op)]).requires_grad_()
            (convert(dt).full_tensor() * weights).sum().backward()
            gradients.append(dt.grad.full_tensor())
        same(gradients[1], weights)
        same(gradients[1], gradients[0])


@pytest.mark.parametrize("op", ["sum", "avg", "max", "min", "product"])
@on_ranks
def test_each_kind_of_partial_has_its_value_and_only_sums_stay_pending(op):
    root, terms = grid(dp=2, tp=2), randn(2, 5)
    reduce = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "product": torch.prod}[op]
    local = terms[root.get_local_rank("dp")].chunk(2)[root.get_local_rank("tp")]
    dt = DTensor.from_local(local.clone(), root, [Partial(op), Shard(0)], shape=(5,), stride=(1,))
    with counting() as calls:
        x = sl.from_dtensor(dt)
    assert (str(x.type["dp"]), len(calls)) == (("P", 0) if op in ("sum", "avg") else ("I", 1))
    same(x, reduce(terms, 0))
    same(dt.to_local(), local)


@on_ranks
def test_type_says_what_a_dtensor_is_on_the_axes_that_it_lacks():
    root, terms = grid(dp=2, tp=2), randn(2, 5)
    dt = spread(terms[root.get_local_rank("dp")], root["tp"], Shard(0), grad=True)
    assert str(sl.from_dtensor(dt).type) == "<tp: S(0)>" == str(sl.typeof(dt))
    assert str(sl.from_dtensor(dt, root).type) == "<dp: I, tp: S(0)>"
    total = sl.from_dtensor({"w": dt, "step": 3}, type="<dp: P, tp: I>")["w"].full()
    same(total, terms.sum(0))
    (total * terms[0]).sum().backward()
    assert dt.grad.placements == (Shard(0),)
    same(dt.grad, terms[0])


@pytest.mark.parametrize("type", ["<dp: R, tp: S(0, blocks=3)>", "<dp: P, tp: S(1)>", "<tp: S(0), dp: S(0)>"])
@on_ranks
def test_an_export_to_any_part_of_the_mesh_has_the_value_and_takes_a_gradient_in_any_placements(type):
    root, whole, gradient = grid(dp=2, tp=2), randn(9, 3), randn(9, 3, seed=1)
    for device_mesh in (root, root["tp"], root["dp"]):
        for placement in (Replicate(), Shard(1), Partial()):
            x = sl.shard(whole.clone().requires_grad_(), type, root)
            dt = sl.to_dtensor(x, device_mesh)
            assert dt.device_mesh is device_mesh
            same(dt, whole)
            dt.backward(dtensors_own(gradient, device_mesh, [placement] * device_mesh.ndim))
            same(x.grad, gradient)


@on_ranks
def test_a_value_on_a_slice_is_exported_to_the_whole_mesh_as_replicas():
    root = grid(dp=2, tp=2)
    x = sl.shard(randn(5), "<tp: S(0)>", root["tp"])
    with silent():
        dt = sl.to_dtensor(x, root)
    assert dt.placements == (Replicate(), Shard(0))
    same(dt, randn(5))


@on_ranks
def test_a_transposed_shard_is_exported_with_strides_that_dtensor_can_reshape_by():
    whole = randn(8, 3, 2)
    x = sl.from_dtensor(spread(whole, grid(tp=4), Shard(0)).transpose(1, 2))
    same(sl.to_dtensor(x).reshape(8, 6), whole.transpose(1, 2).reshape(8, 6))


@on_ranks
def test_the_result_of_a_collective_that_is_still_running_is_waited_for():
    dt = spread(randn(8, 2), grid(tp=4), Shard(0)).redistribute(placements=[Replicate()], async_op=True)
    local = sl.from_dtensor(dt).local
    assert type(local) is torch.Tensor
    same(local, randn(8, 2))


@on_ranks
def test_strided_shards_that_are_no_order_of_the_axes_come_in_as_blocks():
    x = sl.from_dtensor(spread(randn(24), grid(tp=4), _StridedShard(0, split_factor=3)))
    assert x.type == sl.Type("<tp: S(0, blocks=3)>")
    same(x, randn(24))


@on_ranks
def test_a_mesh_and_its_device_mesh_lead_to_each_other():
    mesh = sl.Mesh.distributed({"dp": 2, "cp": 1, "tp": 2})
    assert sl.Mesh.from_device_mesh(mesh.device_mesh) == mesh
    assert mesh.device_mesh.mesh.tolist() == [[[0, 1]], [[2, 3]]]
    dt = spread(randn(5), mesh.device_mesh["tp"], Shard(0))
    same(dt, randn(5))
    same(sl.from_dtensor(dt, mesh), randn(5))
    patient = sl.Mesh.distributed({"dp": 2, "cp": 1, "tp": 2}, timeout=600)
    assert sl.Mesh.from_device_mesh(patient.device_mesh) == patient
    with refused("timeout must be a positive number"):
        sl.Mesh.distributed({"tp": 4}, timeout="60")
    shuffled = grid(dp=2, tp=2, order=(3, 1, 0, 2))
    assert sl.Mesh.from_device_mesh(shuffled).rank == (3, 1, 0, 2).index(dist.get_rank())
    assert sl.Mesh.from_device_mesh(shuffled).device_mesh == shuffled


@on_ranks
def test_writing_into_an_export_never_gives_a_wrong_gradient():
    x = sl.shard(randn(8).requires_grad_(), "<tp: S(0)>", grid(tp=4))
    needed, unneeded = sl.to_dtensor(sl.shard_fn(lambda x: x.exp())(x)), sl.to_dtensor(sl.shard_fn(lambda x: -x)(x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        needed.mul_(2).sum().backward()
    unneeded.mul_(2).sum().backward()
    same(x.grad, torch.full((8,), -2.0).double())


@on_ranks
def test_writing_into_an_imported_dtensor_never_gives_a_wrong_gradient():
    x, w = spread(randn(8), grid(tp=4), Shard(0)), spread(randn(8), grid(tp=4), Shard(0), grad=True)
    product = sl.shard_fn(lambda x, w: x * w)
    for written in (x, w):
        y = product(x, w) + product(w, w)
        with torch.no_grad():
            written.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@on_ranks
def test_the_partial_results_of_dtensors_own_ops_come_in_reduced():
    table, tokens = randn(8, 3), torch.tensor([1, 7, 4])
    rows = spread(table, grid(tp=4), Shard(0))
    same(sl.from_dtensor(F.embedding(spread(tokens, grid(tp=4), Replicate()), rows)), table[tokens])
    same(sl.from_dtensor(torch.linalg.vector_norm(rows)), table.norm())


@on_ranks
def test_two_leaves_that_get_one_gradient_accumulate_it_apart():
    dtensors = [spread(randn(8), grid(tp=4), Shard(0), grad=True) for _ in range(2)]
    values = [sl.shard(randn(8).requires_grad_(), "<tp: S(0)>", grid(tp=4)) for _ in range(2)]
    for _ in range(2):
        (3 * sl.shard_fn(lambda x, y: x + y)(*dtensors)).to_local().sum().backward()
        (3 * (sl.to_dtensor(values[0]) + sl.to_dtensor(values[1]))).to_local().sum().backward()
    for leaf in dtensors + values:
        same(leaf.grad, torch.full((8,), 6.0).double())


@on_ranks
def test_a_gradient_that_nothing_else_holds_is_not_copied():
    w, addresses = spread(randn(8, 3), grid(tp=4), Shard(0), grad=True), []
    local = sl.from_dtensor(w).local
    local.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    F.linear(randn(5, 3), local).sum().backward()
    assert addresses == [w.grad.to_local().data_ptr()]

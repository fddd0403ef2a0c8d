"""A `shard_fn` and the other public functions, given DTensors."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.dtensor.support import grid, on_eight_ranks, on_ranks, randn, refused, same, silent, spread
from tests.ranks import counting


@sl.shard_fn
def center(x: "<dp: V, tp: S(0)>") -> "<dp: V, tp: S(0)>":
    return x - x.mean(0)


@sl.shard_fn
def mlp(x: "<dp: V, tp: S(-1)>", w1: "<tp: S(0)>", w2: "<tp: S(1)>") -> "<dp: V, tp: S(-1)>":
    return F.linear(F.gelu(F.linear(x, w1)), w2)


def on_one_device(function, *wholes):
    """The result, and the gradients of the sum of its squares."""
    wholes = [whole.clone().requires_grad_() for whole in wholes]
    result = function(*wholes)
    return result.detach(), torch.autograd.grad(result.square().sum(), wholes)


@pytest.mark.parametrize(
    "sizes",
    [
        {"tp": 4},
        {"dp": 4},
        {"dp": 2, "tp": 2},
        {"TP": 2, "DP": 2},
        {"cp": 2, "dp": 1, "tp": 2},
        {"dp": 2, "cp": 2, "tp": 1},
    ],
    ids=str,
)
@on_ranks
def test_one_signature_serves_a_device_mesh_with_any_of_its_axes(sizes):
    device_mesh, whole = grid(**sizes), randn(7, 5)
    axes = [axis.lower() for axis in sizes]
    x = spread(whole, device_mesh, *({"dp": Shard(1), "tp": Shard(0)}.get(a, Replicate()) for a in axes), grad=True)
    expected, (gradient,) = on_one_device(center.__wrapped__, whole)
    y = center(x)
    assert center.plan(x).dropped == tuple(axis for axis in ("dp", "tp") if axis not in axes)
    if axes == ["dp"]:
        assert type(y) is torch.Tensor
    else:
        assert y.device_mesh.mesh_dim_names == tuple(axis for axis in sizes if axis.lower() != "dp")
        assert y.placements == sl.to_placements("<dp: V, tp: S(0)>", y.device_mesh)
    if "dp" in axes:
        line = device_mesh[list(sizes)[axes.index("dp")]]
        expected = spread(expected, line, Shard(1)).to_local()
    same(y, expected)
    y.square().sum().backward()
    assert x.grad.placements == x.placements
    same(x.grad, gradient)


@on_ranks
def test_on_a_slice_the_other_axes_of_the_root_are_left_to_the_caller():
    root = grid(dp=2, tp=2)
    wholes = randn(3 + root.get_local_rank("dp"), 4), randn(7, 4), randn(4, 7)
    args = [spread(whole, root["tp"], Shard(dim), grad=True) for whole, dim in zip(wholes, (1, 0, 1))]
    expected, gradients = on_one_device(mlp.__wrapped__, *wholes)
    with counting() as calls:
        y = mlp(*args)
        y.to_local().square().sum().backward()
    assert [call.kind for call in calls] == [collective.kind for collective in mlp.plan(*args).collectives]
    assert {call.ranks for call in calls} == {tuple(root["tp"].mesh.tolist())}
    assert (y.device_mesh, y.placements) == (root["tp"], (Shard(1),))
    for actual, wanted in zip([y, *(arg.grad for arg in args)], [expected, *gradients]):
        same(actual, wanted)


@on_ranks
def test_under_the_whole_mesh_the_gradient_of_a_shared_weight_is_summed_over_the_pieces():
    root, wholes = grid(dp=2, tp=2), (randn(2, 3, 4), randn(7, 4), randn(4, 7))
    mine = root.get_local_rank("dp")
    args = [spread(w, root["tp"], Shard(dim), grad=True) for w, dim in zip((wholes[0][mine], *wholes[1:]), (1, 0, 1))]
    expected, gradients = on_one_device(mlp.__wrapped__, *wholes)
    with sl.Mesh.from_device_mesh(root):
        y = mlp(*args)
    y.square().sum().backward()
    for actual, wanted in zip([y, *(arg.grad for arg in args)], [expected[mine], gradients[0][mine], *gradients[1:]]):
        same(actual, wanted)


@on_ranks
def test_a_named_collective_brings_in_its_axis_of_the_root_mesh():
    @sl.shard_fn
    def total(x: "<dp: V>"):
        return sl.all_reduce(x, "dp") / sl.axis_size("dp") + sl.all_reduce(x * 0, ("dp", "ep"))

    @sl.shard_fn
    def swapped(x: "<dp: V>"):
        return sl.ppermute(x, "dp", [(0, 1), (1, 0)])

    root, pieces = grid(dp=2, tp=2), randn(2, 5)
    mine = root.get_local_rank("dp")
    x = spread(pieces[mine], root["tp"], Shard(0))
    assert total(x).placements == (Replicate(), Shard(0))
    same(total(x), pieces.mean(0))
    same(swapped(x), pieces[1 - mine])
    same(sl.all_reduce(x, "dp"), pieces.sum(0))
    same(sl.all_gather(x, "dp"), pieces.flatten())
    same(sl.reinterpret(x, "<dp: P>"), pieces.sum(0))
    same(sl.shard_fn(lambda x: sl.reinterpret(x, "<dp: P>"), in_types="<dp: V>")(x), pieces.sum(0))
    # The same slice of a mesh whose other axis is not dp.
    same(sl.all_reduce(spread(pieces[mine], grid(cp=2, tp=2)["tp"], Shard(0)), "dp"), pieces[mine])
    with refused("takes a value that is <tp: V>"):
        sl.all_reduce(x, "tp")


@on_ranks
def test_a_signature_never_redistributes_to_or_from_v_however_many_axes_change():
    root = grid(dp=2, tp=2)
    whole, pieces = spread(randn(4, 4), root, Replicate(), Shard(0)), spread(randn(4, 4), root["tp"], Shard(0))
    for tp in ("S(0)", "S(1)", "I", "R", "P"):
        with refused("dp: V"):
            sl.shard_fn(lambda x: x, in_types=f"<dp: V, tp: {tp}>")(whole)
        with refused("dp: V"):
            sl.shard_fn(lambda x: x, out_types=f"<dp: V, tp: {tp}>")(whole)
        for dp in ("S(0)", "I", "R", "P"):
            with refused("dp: V"), sl.Mesh.from_device_mesh(root):
                sl.shard_fn(lambda x: x, in_types="<dp: V>", out_types=f"<dp: {dp}, tp: {tp}>")(pieces)
    with refused("dp: V"):
        sl.reshard(whole, "<dp: V, tp: S(1)>")


@on_ranks
def test_every_change_of_placements_works_in_value_and_gradient_and_that_to_p_too():
    root, whole = grid(dp=2, tp=2), randn(5, 3)
    for start, (dp, tp) in itertools.product(
        [(Replicate(), Shard(0)), (Shard(0), Shard(0))], itertools.product(["P", "R", "S(1)"], repeat=2)
    ):
        x, type = spread(whole, root, *start, grad=True), f"<dp: {dp}, tp: {tp}>"
        for y in (sl.shard_fn(lambda x: x, out_types=type)(x), sl.reshard(x, type)):
            assert y.placements == sl.to_placements(type, root)
            same(y, whole)
            (gradient,) = torch.autograd.grad(y.full_tensor().square().sum(), x)
            assert gradient.placements == start
            same(gradient, 2 * whole)


@on_ranks
def test_one_call_mixes_plain_tensors_sharded_values_and_dtensors_on_different_slices():
    def layer(x, w, scale, bias):
        return F.linear(x, w) * scale + bias

    root, wholes = grid(dp=2, tp=2), (randn(5, 4), randn(3, 4), randn(3), randn(3, seed=1))
    expected, gradients = on_one_device(layer, *wholes)
    for mesh in (root["tp"], root, sl.Mesh.distributed({"dp": 2, "tp": 2})):
        x, w = spread(wholes[0], root["dp"], Shard(0), grad=True), spread(wholes[1], root["tp"], Shard(0), grad=True)
        scale, bias = (
            sl.shard(wholes[2].clone().requires_grad_(), "<tp: S(0)>", mesh),
            wholes[3].clone().requires_grad_(),
        )
        y = sl.shard_fn(layer)(x, w, bias=bias, scale=scale)
        assert (y.device_mesh, y.placements) == (root, (Shard(0), Shard(1)))
        y.square().sum().backward()
        assert (x.grad.device_mesh, w.grad.device_mesh) == (root["dp"], root["tp"])
        for actual, wanted in zip([y, x.grad, w.grad, scale.grad, bias.grad], [expected, *gradients]):
            same(actual, wanted)


@on_ranks
def test_a_flattened_axis_is_an_axis_like_any_other():
    flat = grid(dp=2, cp=2, tp=1)["dp", "cp"]._flatten("batch")
    x, w = spread(randn(6, 3), flat, Shard(0)), spread(randn(2, 3), grid(dp=2, cp=2, tp=1)["tp"], Shard(0))
    y = sl.shard_fn(lambda x, w: F.linear(x, w))(x, w)
    assert y.device_mesh.mesh_dim_names == ("batch", "tp")
    same(y, randn(6, 3) @ randn(2, 3).T)


@on_ranks
def test_a_function_may_close_over_a_dtensor():
    w = spread(randn(6, 3), grid(tp=4), Shard(0), grad=True)
    fn, x = sl.shard_fn(lambda x: x @ w.T), spread(randn(2, 3), grid(tp=4), Replicate())
    expected, (gradient,) = on_one_device(lambda w: randn(2, 3) @ w.T, randn(6, 3))
    fn(x).square().sum().backward()
    same(w.grad, gradient)
    with torch.no_grad():
        w.mul_(2)
    same(fn(x), 2 * expected)


@on_ranks
def test_a_call_is_traced_once_for_each_placement():
    traces = []

    @sl.shard_fn
    def double(x):
        traces.append(None)
        return {"y": 2 * x, "note": "static"}

    for seed, placement in enumerate([Shard(0), Shard(1), Shard(0), Shard(1)]):
        x = spread(randn(5, 6, seed=seed), grid(tp=4), placement)
        with silent():
            result = double(x)
        assert (result["y"].placements, result["note"]) == ((placement,), "static")
        same(result["y"], 2 * randn(5, 6, seed=seed))
    assert len(traces) == 2


@on_ranks
def test_the_plan_lists_what_the_boundary_sends():
    fn = sl.shard_fn(lambda x: x, out_types="<tp: S(0, blocks=2)>")
    x = DTensor.from_local(torch.arange(8.0) * dist.get_rank(), grid(tp=4), [Partial("max")])
    with silent():
        plan = fn.plan(x)
    with counting() as calls:
        y = fn(x)
    assert calls[0].kind == "all_reduce" and "Partial(max)" in str(plan)
    assert [call.kind for call in calls] == [collective.kind for collective in plan.collectives]
    assert y.placements == (Shard(0),)
    same(y, torch.arange(8.0) * 3)


@on_ranks
def test_a_call_on_ranks_out_of_order_goes_by_their_coordinates():
    root, wholes = grid(dp=2, tp=2, order=(3, 1, 0, 2)), (randn(5, 3), randn(3, 7))
    x, w = spread(wholes[0], root, Shard(0), Shard(1), grad=True), spread(wholes[1], root["tp"], Shard(0), grad=True)
    expected, gradients = on_one_device(torch.matmul, *wholes)
    y = sl.shard_fn(lambda x, w: x @ w, out_types="<dp: I, tp: S(1)>")(x, w)
    y.to_local().square().sum().backward()
    for actual, wanted in zip([y, x.grad, w.grad], [expected, *gradients]):
        same(actual.to_local(), spread(wanted, actual.device_mesh, *actual.placements).to_local())


@on_ranks
def test_dropout_on_dtensors_differs_between_calls_and_follows_the_seed():
    fn, x = sl.shard_fn(lambda x: F.dropout(x)), spread(torch.ones(64), grid(tp=4), Shard(0))
    draws = []
    for _ in range(2):
        sl.Mesh.from_device_mesh(grid(tp=4)).manual_seed(5)
        draws += [fn(x).full_tensor(), fn(x).full_tensor()]
    assert not draws[0].equal(draws[1]) and draws[0].equal(draws[2])


@on_ranks
def test_value_and_grad_gives_dtensors_for_dtensors():
    w = spread(randn(5, 3), grid(tp=4), Shard(0))
    value, grads = sl.value_and_grad(sl.shard_fn(lambda params: params["w"].square().sum()))({"w": w})
    same(value, randn(5, 3).square().sum())
    assert grads["w"].placements == (Shard(0),) and w.grad is None
    same(grads["w"], 2 * randn(5, 3))


@on_ranks
def test_clipping_and_stepping_count_each_element_once_over_values_of_every_kind():
    root, wholes = grid(dp=2, tp=2), [randn(5, seed=seed).requires_grad_() for seed in range(5)]
    params = [
        spread(wholes[0].detach(), root, Replicate(), Shard(0), grad=True),
        spread(wholes[1].detach(), root["dp"], Shard(0), grad=True),
        spread(wholes[2].detach(), root["tp"], Replicate(), grad=True),
        sl.shard(wholes[3], "<tp: S(0)>", root),
        wholes[4].detach().clone().requires_grad_(),
    ]
    loss = sl.shard_fn(lambda params: sum(p.square().sum() for p in params))
    loss(params).backward()
    loss(wholes).backward()
    params[2].grad = DTensor.from_local(params[2].grad.to_local() / 2, root["tp"], [Partial()])
    same(sl.clip_grad_norm_(params, 0.5), torch.nn.utils.clip_grad_norm_(wholes, 0.5))
    for tensors in (sl.local_tensors(params), wholes):
        torch.optim.SGD(tensors, lr=1, foreach=False).step()
    for actual, expected in zip(params, wholes):
        same(actual, expected)


@on_ranks
def test_a_call_under_activation_checkpointing_and_inference_mode():
    wholes = randn(3, 8), randn(7, 8), randn(8, 7)
    args = [spread(whole, grid(tp=4), Shard(dim), grad=True) for whole, dim in zip(wholes, (1, 0, 1))]
    expected, gradients = on_one_device(mlp.__wrapped__, *wholes)
    with torch.inference_mode():
        same(mlp(spread(wholes[0], grid(tp=4), Shard(1)), *args[1:]), expected)
    checkpoint(mlp, *args, use_reentrant=False).to_local().square().sum().backward()
    for arg, gradient in zip(args, gradients):
        same(arg.grad, gradient)


@on_eight_ranks
def test_each_stage_of_a_pipeline_runs_on_its_own_two_axes():
    root = grid(pp=2, dp=2, tp=2)
    wholes = randn(5, 4, seed=root.get_local_rank("pp")), randn(7, 4), randn(4, 7)
    stage = root["dp", "tp"]
    args = [spread(wholes[0], stage, Shard(0), Shard(1), grad=True)]
    args += [spread(w, root["tp"], Shard(dim), grad=True) for w, dim in zip(wholes[1:], (0, 1))]
    expected, gradients = on_one_device(lambda *args: mlp(*args).sum(), *wholes)
    total = sl.shard_fn(lambda *args: sl.reinterpret(mlp(*args).sum(), "<dp: P>"))(*args)
    assert (total.device_mesh, total.placements) == (stage, (Replicate(), Replicate()))
    total.square().backward()
    for actual, wanted in zip([total, *(arg.grad for arg in args)], [expected, *gradients]):
        same(actual, wanted)
    pieces = center(spread(randn(7, 4), root, Replicate(), Shard(1), Shard(0)))
    assert (pieces.device_mesh, pieces.placements) == (root["pp", "tp"], (Replicate(), Shard(0)))
    same(pieces, center(randn(7, 4)).chunk(2, 1)[root.get_local_rank("dp")])

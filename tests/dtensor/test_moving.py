"""`reshard(..., mesh=)`: from a trainer's mesh to a generator's."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardlang as sl
from tests.dtensor.support import grid, on_ranks, randn, refused, same, silent, spread
from tests.memory import peak_memory
from tests.ranks import counting

SHAPES = [{"tp": 4}, {"dp": 2, "tp": 2}, {"tp": 2, "ep": 2}, {"dp": 4, "tp": 1}]


@st.composite
def ends(draw):
    """A mesh shape, the order of its processes, and a type for a matrix whose rows `blocks=3` may divide."""
    shape = draw(st.sampled_from(SHAPES))
    first, *rest = draw(st.permutations(list(shape)))
    choices = ["I", "R", "P", "S(0)", "S(1)", "S(1)"]
    entries = [f"{first}: {draw(st.sampled_from([*choices, 'S(0, blocks=3)']))}"]
    entries += [f"{axis}: {draw(st.sampled_from(choices))}" for axis in rest]
    return shape, draw(st.sampled_from([None, (2, 0, 3, 1)])), ", ".join(entries)


def moves(make_mesh, source, target, shape):
    whole, gradient = randn(*shape), randn(*shape, seed=1)
    here, there = (make_mesh(order, **sizes) for sizes, order, _ in (source, target))
    x = sl.shard(whole.clone().requires_grad_(), source[2].replace("P", "R"), here)
    y = sl.reshard(sl.reshard(x, source[2]), target[2], mesh=there)
    assert y.type == sl.Type(target[2]) and y.mesh.shape == target[0]
    same(y, whole)
    y.backward(gradient)
    same(x.grad, gradient)


sizes = st.tuples(st.sampled_from([0, 3, 6, 15]), st.integers(1, 5))


@settings(max_examples=50)
@given(ends(), ends(), sizes)
def test_a_move_between_real_meshes_keeps_value_and_gradient(ranks, source, target, shape):
    ranks.run(moves, grid, source, target, shape)


@settings(max_examples=50)
@given(ends(), ends(), sizes)
def test_a_move_between_simulated_meshes_keeps_value_and_gradient(source, target, shape):
    moves(lambda order, **sizes: sl.Mesh.simulated(sizes), source, target, shape)


@pytest.mark.parametrize(
    "source, target",
    [
        ("<tp: S(0), dp: S(0)>", "<tp: S(0)>"),
        ("<tp: S(0)>", "<tp: S(0)>"),
        ("<dp: S(0)>", "<tp: S(0)>"),
        ("<dp: S(0), tp: S(1)>", "<tp: S(1)>"),
        ("<tp: S(0, blocks=3)>", "<tp: S(1)>"),
    ],
)
@on_ranks
def test_each_rank_is_sent_only_what_it_lacks_and_never_holds_the_whole(source, target):
    indices = torch.arange(66 * 30).view(66, 30)
    x, generator = sl.shard(indices, source, grid(dp=2, tp=2)), grid(tp=4)
    with counting() as calls:
        y = sl.reshard(x, target, mesh=generator)
    same(y, indices)
    lacked = set(y.local.flatten().tolist()) - set(x.local.flatten().tolist())
    totals = torch.tensor([len(lacked), sum(call.numel for call in calls) // indices.element_size()])
    dist.all_reduce(totals)
    assert totals[0] == totals[1] and len(calls) <= 1
    # Gloo's thread may be late in letting go of the previous move's buffers.
    peak = min(peak_memory(lambda: sl.reshard(x, target, mesh=generator)) for _ in range(3))
    assert peak - x.local.nbytes < indices.nbytes


TYPES = {"embedding": "<tp: S(0)>", "up": "<tp: S(0)>", "down": "<tp: S(1)>"}


@sl.shard_fn(in_types=(TYPES, "<dp: V>"), out_types="<dp: V, tp: I>")
def logits(weights, tokens):
    h = F.embedding(tokens, weights["embedding"])
    return F.linear(h + F.linear(F.gelu(F.linear(h, weights["up"])), weights["down"]), weights["embedding"])


@pytest.mark.parametrize("as_dtensors", [False, True])
@on_ranks
def test_a_trainer_and_a_generator_take_turns_in_one_process(as_dtensors):
    trainer, generator = sl.Mesh.from_device_mesh(grid(dp=2, tp=2)), sl.Mesh.from_device_mesh(grid(tp=4))
    wholes = {"embedding": randn(11, 4), "up": randn(6, 4), "down": randn(4, 6)}
    wholes = {name: whole.requires_grad_() for name, whole in wholes.items()}
    weights = sl.shard(sl.shard(wholes, TYPES, trainer), "<dp: S(0)>")
    if as_dtensors:
        weights = {name: dt.detach().requires_grad_() for name, dt in sl.to_dtensor(weights).items()}
    optimizers = [torch.optim.SGD(sl.local_tensors(tree), lr=1e-4) for tree in (weights, wholes)]
    tokens, mine = torch.arange(12).view(2, 6) % 11, trainer.device_mesh.get_local_rank("dp")
    for _ in range(2):
        with trainer:
            scores = logits(sl.reshard(weights, "<dp: R>"), tokens[mine])
            (scores.to_local() if as_dtensors else scores.local).square().sum().backward()
        logits(wholes, tokens).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with torch.inference_mode():
            expected = logits(wholes, tokens)
            with trainer:
                moved = sl.reshard(weights, TYPES, mesh=generator)
                with counting() as calls:
                    result = logits(moved, tokens)
                plan = logits.plan(moved, tokens)
            local = result.to_local() if as_dtensors else result.local
        assert isinstance(moved["up"], DTensor) == as_dtensors
        assert [(c.kind, c.phase) for c in plan.collectives] == [(call.kind, "forward") for call in calls]
        assert type(local) is torch.Tensor and not local.requires_grad
        same(local, expected)


@on_ranks
def test_a_dtensor_on_a_slice_moves_as_a_replica_and_a_tie_moves_once():
    w = spread(randn(6, 5), grid(dp=2, tp=2)["tp"], Shard(0), grad=True)
    with counting() as calls:
        moved = sl.reshard(
            {"a": w, "b": w, "plain": randn(4), "step": 1}, {"a": "tp: S(1)", "b": "tp: S(1)"}, grid(tp=4)
        )
    assert moved["a"] is moved["b"] and len(calls) == 1 and moved["step"] == 1
    assert (moved["a"].device_mesh, moved["a"].placements) == (grid(tp=4), (Shard(1),))
    same(moved["a"], randn(6, 5))
    same(moved["plain"], randn(4))
    moved["a"].square().sum().backward()
    assert w.grad.device_mesh == w.device_mesh
    same(w.grad, 2 * randn(6, 5))
    with silent():
        assert sl.reshard(w, "<dp: S(1)>", mesh=grid(dp=2, tp=2)).placements == (Shard(1), Shard(0))
    assert sl.reshard(w, "<>", mesh=grid(tp=4)).placements == (Replicate(),)


@on_ranks
def test_every_dtype_moves_unchanged():
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64):
        whole = (torch.arange(15).view(5, 3) % 4).to(dtype)
        moved = sl.reshard(sl.shard(whole, "<dp: S(1)>", grid(dp=2, tp=2)), "<tp: S(0)>", mesh=grid(tp=4))
        assert moved.local.tolist() == sl.shard(whole, "<tp: S(0)>", grid(tp=4)).local.tolist()


@on_ranks
def test_a_tree_that_cannot_move_is_refused_before_any_of_it_is_sent():
    root, line = grid(dp=2, tp=2), grid(tp=4)
    x, pieces = sl.shard(randn(4, 4), "<tp: S(0)>", root), sl.from_local(randn(2, 2), "<dp: V>", root)
    for cause, last, mesh in [
        ("cannot move between meshes as <dp: V>", pieces, line),
        ("has no dimension 1", sl.shard(randn(4), "<>", root), line),
        ("over the same ranks", x, root["tp"]),
        ("over the same ranks", x, sl.Mesh.simulated({"tp": 4})),
    ]:
        with refused(cause):
            sl.reshard([x, last], "<tp: S(1)>", mesh=mesh)
    with refused("inside a shard_fn"):
        sl.shard_fn(lambda x: sl.reshard(x, "<>", mesh=line))(x)

"""`check` passes what is right, and fails what is wrong with a message that says where."""

import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang.testing import check
from shardlang.tracing.builder import active

MESH = sl.Mesh.simulated({"dp": 2, "tp": 3})
WEIGHT = sl.shard(torch.ones(2), "<tp: S(0)>", MESH)


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def traced():
    """Lets a function misbehave on the mesh alone."""
    return active.trace is not None


@sl.shard_fn
def mlp(x: "<dp: V, tp: S(1)>", w1: "<tp: S(0)>", w2: "<tp: S(1)>") -> "<dp: V, tp: S(1)>":
    return F.linear(F.gelu(F.linear(x, w1)), w2)


@sl.shard_fn
def wrong_value(x: "<tp: S(0)>"):
    return {"fine": x, "off": x + (torch.arange(5) == 4) * traced()}


@sl.shard_fn
def wrong_gradient(x: "<tp: S(0)>", w: "<dp: R>"):
    return x * (w + (w - w.detach()) * traced())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_right_function_passes_with_ragged_pieces_cut_from_whole_tensors(dtype):
    y = check(mlp, randn(5, 4, dtype=dtype), randn(7, 4, dtype=dtype), randn(4, 7, dtype=dtype), mesh=MESH)
    assert [tuple(shard.shape) for shard in y.shards] == [(3, 2), (3, 2), (3, 0), (2, 2), (2, 2), (2, 0)]


def test_a_wrong_value_names_the_output_the_rank_the_layout_and_the_element():
    with pytest.raises(AssertionError) as failure:
        check(wrong_value, randn(5), mesh=MESH)
    for part in ("wrong_value() on dp=2, tp=3", "result['off']", "<dp: I, tp: S(0)>", "rank 2 (dp=0, tp=2)", "at [4]"):
        assert part in str(failure.value)


def test_a_wrong_gradient_names_the_argument_and_the_ranks_whose_terms_were_summed():
    with pytest.raises(
        AssertionError, match=r"gradient of w from the result, laid out as <dp: P, tp: I>.*summed over ranks \[0, 3\]"
    ):
        check(wrong_gradient, randn(5), randn(5), mesh=MESH)


def test_cotangents_are_random_so_a_gradient_that_is_right_only_in_sum_fails():
    fn = sl.shard_fn(lambda x: x.detach() + (x - x.detach()).flip(0) if traced() else x * 1)
    with pytest.raises(AssertionError, match="gradient of x"):
        check(fn, randn(4), mesh=MESH)


def test_a_gradient_that_is_wrong_only_from_one_result_alone_names_that_result():
    def function(x):
        ghost = (x - x.detach()) * traced()
        return x.sin(), x.cos() + ghost

    with pytest.raises(AssertionError, match=r"gradient of x from the result\[1\]"):
        check(sl.shard_fn(function), randn(4), mesh=MESH)


def test_zeros_where_one_device_has_no_gradient_fail():
    with pytest.raises(AssertionError, match=r"gradient of w .* is zeros, but None on one device"):
        check(sl.shard_fn(lambda x, w: x + w * 0 if traced() else x * 1), randn(4), randn(4), mesh=MESH)


def test_a_kernel_that_is_wrong_only_on_a_later_call_fails():
    class Drifts(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + offsets[0]

        @staticmethod
        def backward(ctx, gradient):
            offsets[0] = int(not gradient.is_meta)
            return gradient

    offsets = [0]
    with pytest.raises(AssertionError, match="result of a second call"):
        check(sl.shard_fn(lambda x: Drifts.apply(x)), randn(4), mesh=MESH)


def test_many_shapes_do_not_count_as_retracing():
    fn = sl.shard_fn(lambda x: x * 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [check(fn, randn(n), mesh=MESH).shape[0] for n in range(10)] == list(range(10))


def test_replicas_that_differ_fail():
    x = sl.shard(randn(4).detach(), "<tp: R>", MESH)
    x.shards[2][1] += 1
    with pytest.raises(sl.ShardTypeError, match="its values differ"):
        check(sl.shard_fn(lambda x: x * 2), x)
    # With the call's own check off, the result's replicas are compared.
    differing = pytest.raises(
        AssertionError, match=r"replicas that differ along 'tp': rank 2 \(dp=0, tp=2\) from rank 0"
    )
    with differing, sl.Mesh(MESH.backend, check_ranks=False) as unchecked:
        check(sl.shard_fn(lambda x: x * 2), x, mesh=unchecked)


@pytest.mark.parametrize(
    ("on_mesh", "message"),
    [
        (lambda x: x[1:], r"has shape \[3\]"),
        (lambda x: x.float(), "has dtype torch.float32"),
        (lambda x: x.detach(), "has requires_grad=False"),
        (lambda x: (x, x), "it returns"),
        (lambda x: x * torch.nan, "nan, not"),
    ],
)
def test_a_result_of_another_form_fails(on_mesh, message):
    with pytest.raises(AssertionError, match=message):
        check(sl.shard_fn(lambda x: on_mesh(x) if traced() else x * 1), randn(4), mesh=MESH)


def test_the_gradient_of_a_closed_over_tensor_is_checked_and_no_grad_is_touched():
    w, x = randn(4), randn(3, 4)
    w.grad = before = torch.ones_like(w)
    check(sl.shard_fn(lambda x: x * w, in_types="<tp: S(0)>"), x, mesh=MESH)
    assert w.grad is before and before.tolist() == [1] * 4 and x.grad is None
    with pytest.raises(AssertionError, match=r"an outside tensor of shape \[4\]"):
        check(sl.shard_fn(lambda x: x * (w + (w - w.detach()) * traced())), x, mesh=MESH)


def test_a_pending_argument_has_terms_that_differ_and_sum_exactly():
    x = randn(6, 4)
    y = check(sl.shard_fn(lambda x: x, in_types="<tp: P>", out_types="<tp: P>"), x, mesh=MESH)
    assert torch.equal(sum(y.shards[:3]), x)
    assert not torch.equal(sum(term.relu() for term in y.shards[:3]), x.relu())


COLLECTIVES = {
    "sum": lambda x: sl.all_reduce(x, "tp"),
    "mean": lambda x: sl.all_reduce(x, ("tp", "dp"), "mean"),
    "max": lambda x: sl.all_reduce(x, "TP", op="max"),
    "gather": lambda x: sl.all_gather(x, ("tp", "dp"), dim=-1),
    "scatter": lambda x: sl.reduce_scatter(x, "tp", 1),
    "all_to_all": lambda x: sl.all_to_all(x, "tp", 1, 0),
    "ppermute": lambda x: sl.ppermute(x, "tp", [(0, 2), (2, 1)]),
    "index": lambda x: x * sl.axis_index(("tp", "dp")) * sl.axis_size("tp"),
    "absent": lambda x: sl.all_reduce(x, "ep") * sl.axis_size("ep"),
    "pending": lambda x: sl.reinterpret(x, "<tp: P>").sin(),
    "chunks": lambda x: sl.reinterpret(x, "<tp: S(1, blocks=2)>", size=12).cumsum(1),
    "reentrant": lambda x: checkpoint(lambda x: sl.all_gather(x.sin(), "tp").cos(), x, use_reentrant=True),
    "checkpoint": lambda x: checkpoint(lambda x: sl.all_gather(x.sin(), "tp").cos(), x, use_reentrant=False),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_named_collectives_have_their_meaning_in_the_reference(name):
    collective = COLLECTIVES[name]
    check(sl.shard_fn(lambda x: collective(x), in_types="<dp: V, tp: V>"), randn(12, 4), mesh=MESH)


def test_a_wrong_collective_fails():
    fn = sl.shard_fn(lambda x: sl.ppermute(x, "dp", [(0, 1), (1, 0)] if traced() else [(0, 1)]), in_types="<dp: V>")
    with pytest.raises(AssertionError, match=r"<dp: V, tp: I>, differs from one device's on rank 0"):
        check(fn, randn(4), mesh=MESH)


def test_pieces_that_arise_inside_the_function_follow_the_traced_layout():
    @sl.shard_fn
    def piece_norms(x: "<tp: V>"):
        return sl.all_reduce(x.square().sum().sqrt(), "tp")

    @sl.shard_fn
    def outer(x: "<tp: S(0)>"):
        return piece_norms(x.T), sl.reinterpret(x, "<tp: V>").sum(), str(sl.typeof(x.T))

    assert check(outer, randn(5, 4), mesh=MESH)[2] == "<dp: I, tp: S(1)>"


def test_methods_keywords_pytrees_and_the_mesh_in_force_are_taken():
    class Model:
        @sl.shard_fn
        def apply(self, x: "<dp: S(0)>", *, weights: "<tp: S(0)>", scale=1):
            return x @ weights["a"][0] * scale

    with MESH:
        y = check(Model().apply, randn(3, 4), kwargs={"weights": {"a": [randn(4, 2)]}, "scale": 2})
        assert sl.current_mesh() is MESH
    assert y.shape == (3, 2)


def test_every_piece_finds_the_same_whole_stream():
    def function(x, w):
        return sl.all_reduce(x * F.dropout(w), "dp") * F.dropout(w)

    check(sl.shard_fn(function, in_types=("<dp: V>", "<tp: S(0)>"), rng="whole"), randn(4, 9), randn(9), mesh=MESH)


def test_random_ops_are_compared_under_whole_rng_and_otherwise_refused():
    state = torch.get_rng_state()
    check(sl.shard_fn(lambda x: F.dropout(x), in_types="<tp: S(0)>", rng="whole"), randn(7, 4), mesh=MESH, seed=3)
    with pytest.raises(sl.ShardTypeError, match='rng="whole"'):
        check(sl.shard_fn(lambda x: F.dropout(x), in_types="<tp: S(0)>"), randn(7, 4), mesh=MESH)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check(sl.shard_fn(lambda x: x * WEIGHT), randn(2), mesh=MESH), "closes over a sharded value"),
        (lambda: check(torch.sin, randn(2), mesh=MESH), "takes a shard_fn"),
        (lambda: check(wrong_value, randn(5)), "mesh"),
        (lambda: check(wrong_value, randn(5), mesh=sl.Mesh.abstract({"tp": 2})), "only plans"),
        (lambda: check(sl.shard_fn(lambda x: x, in_types="<dp: V>"), randn(), mesh=MESH), "scalar cannot be cut"),
        (lambda: check(wrong_value, sl.shard(randn(5), "", MESH), mesh=sl.Mesh.simulated({"tp": 2})), "is on Mesh"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        call()


def check_on_ranks():
    mesh = sl.Mesh.distributed({"dp": 2, "tp": 2})
    check(mlp, randn(5, 4), randn(7, 4), randn(4, 7), mesh=mesh)
    check(sl.shard_fn(lambda x: sl.all_to_all(x, "dp", 1, 0), in_types="<dp: V>"), randn(4, 5), mesh=mesh)
    x = sl.to_dtensor(sl.shard(randn(5, 4), "<dp: S(0), tp: S(1)>", mesh))
    check(sl.shard_fn(lambda x: x.softmax(0)), x)
    with pytest.raises(AssertionError) as failure:
        check(wrong_value, randn(5), mesh=mesh)
    return str(failure.value)


def test_on_real_ranks_every_process_reports_the_same_failure(ranks):
    (message,) = set(ranks.run(check_on_ranks))
    assert "rank 1 (dp=0, tp=1)" in message


def test_importing_shardlang_gives_testing_without_importing_hypothesis():
    code = "import sys, shardlang as sl; sl.testing.check, sl.testing.meshes; assert 'hypothesis' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)

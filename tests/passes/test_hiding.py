"""Tensor-parallel collectives run beside matmuls, by deferred weight gradients and in chunks, and stay right."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import shardlang as sl
from shardlang.examples import llama
from tests.ranks import counting
from tests.reference import agrees, randn

TP = sl.Mesh.simulated({"tp": 2})
RESIDUALS = {"tensor parallel": "<tp: I>", "sequence parallel": "<tp: S(1)>"}
WEIGHT_TYPES = ["<tp: I>", "<tp: S(0)>", "<tp: S(0)>", "<tp: S(1)>", "<tp: I>"]
EITHER_STYLE = pytest.mark.parametrize("residual", RESIDUALS.values(), ids=RESIDUALS)


def block(x, gain, up, up_bias, down, down_bias):
    h = sl.reshard(F.rms_norm(x, x.shape[-1:], gain, 0.1), "<tp: R>")
    return x + F.linear(F.linear(h, up, up_bias).tanh(), down, down_bias)


def blocks(x, layers):
    for weights in layers:
        x = block(x, *weights)
    return x


def checkpointed(x, layers):
    for weights in layers:
        x = checkpoint(block, x, *weights, use_reentrant=False)
    return x


def selectively_checkpointed(x, layers):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "mm" in op.__name__ else CheckpointPolicy.PREFER_RECOMPUTE

    for weights in layers:
        x = checkpoint(
            block, x, *weights, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy)
        )
    return x


def block_inputs(mesh, residual, leading=(2, 12), width=4, hidden=8, types=WEIGHT_TYPES, frozen=()):
    """The arguments of `blocks`, whole and sharded. `frozen` numbers the weights of a layer that get no gradient."""
    shapes = [(width,), (hidden, width), (hidden,), (width, hidden), (width,)]
    layers = [
        [
            (randn(*shape, seed=seed) / width**0.5).detach().requires_grad_(i not in frozen)
            for i, shape in enumerate(shapes)
        ]
        for seed in range(2)
    ]
    whole = randn(*leading, width), layers
    return whole, sl.shard(whole, (residual, [types] * 2), mesh)


def leaves(inputs):
    return [leaf for leaf in (inputs[0], *inputs[1][0], *inputs[1][1]) if leaf.requires_grad]


def assert_same(ours, theirs, tolerance=1e-10):
    found = [value.full() for value in ours]
    torch.testing.assert_close(found, list(theirs), rtol=tolerance, atol=tolerance, check_device=False)


def step(function, whole, args, tolerance=1e-10, **options):
    """Forward and backward must equal one device's, and run the plan's collectives in order. Returns the plan."""
    fn, expected = sl.shard_fn(function, **options), function(*whole)
    with sl.record() as log, counting() as calls:
        loss = sl.shard_fn(lambda *inputs: fn(*inputs).square().sum(), **options)
        result = loss(*args)
        result.backward()
    plan = loss.plan(*args)
    assert [(c.kind, c.phase, c.bytes) for c in log.collectives] == [
        (c.kind, c.phase, c.bytes) for c in plan.collectives
    ]
    if result.mesh.backend.kind == "distributed":
        assert [call.kind for call in calls] == [c.kind for c in plan.collectives]
    expected.square().sum().backward()
    assert_same(
        [result, *(x.grad for x in leaves(args))],
        [expected.square().sum(), *(x.grad for x in leaves(whole))],
        tolerance,
    )
    return plan


def events(plan, words):
    return re.findall(rf"= (?:yield )?({words})", plan.code.rpartition("def ")[2])


def llama_plan(sequence_parallel, width=1024, mesh={"tp": 4}, tokens=(4, 256), **options):  # noqa: B006
    config = llama.Config(width=width, hidden=3 * width, kv_heads=8, sequence_parallel=sequence_parallel)
    with sl.Mesh.abstract(mesh):
        layers = sl.shard(llama.init(config, device="meta")["layers"], llama.storage_types(config)["layers"])
        x = sl.shard(torch.empty(*tokens, width, device="meta"), config.residual)
        return sl.shard_fn(llama.decoder.__wrapped__, **options).plan(layers, x, config)


def products_beside_each_backward_collective(plan):
    """How many weight gradients lie between each start and its finish."""
    order = " ".join(events(plan, r"start\w+_tp|finish\w+_tp|weight_gradient"))
    return [found.count("weight_gradient") for found in re.findall(r"start.*?finish", order)]


@pytest.mark.parametrize(("sequence_parallel", "counts"), [(False, [4, 3, 4, 3]), (True, [4, 1, 2, 2, 2, 1, 2])])
@pytest.mark.parametrize("mesh", [{"tp": 4}, {"dp": 2, "tp": 4}], ids=["tp", "with FSDP"])
def test_by_default_weight_gradients_are_computed_while_a_collective_runs(sequence_parallel, counts, mesh):
    plan, plain = (llama_plan(sequence_parallel, mesh=mesh, overlap=on) for on in (True, False))
    assert products_beside_each_backward_collective(plan) == counts
    assert sorted((c.kind, c.bytes) for c in plan.collectives) == sorted((c.kind, c.bytes) for c in plain.collectives)
    assert "weight_gradient" not in plain.code


def test_the_weights_alone_decide_whether_their_gradients_are_deferred():
    assert "weight_gradient" in llama_plan(False, tokens=(1, 1)).code
    assert "weight_gradient" not in llama_plan(False, width=64, tokens=(64, 4096)).code


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_chunks_send_the_same_bytes_in_four_times_the_calls_and_meet_only_at_attention(sequence_parallel):
    whole, cut = (llama_plan(sequence_parallel, overlap_chunks=chunks) for chunks in (1, 4))
    large = [sorted((c.phase, c.kind, c.bytes) for c in plan.collectives if c.bytes > 10**5) for plan in (whole, cut)]
    assert large[1] == [(phase, kind, size // 4) for phase, kind, size in large[0] for _ in range(4)]
    assert events(cut, "cut|join") == ["cut", *["join", "join", "join", "cut"] * 2, "join"]


def test_each_chunk_travels_while_the_next_is_multiplied():
    def row(x: "<tp: S(1)>", w: "<tp: S(1)>") -> "<tp: I>":
        return F.linear(x, w)

    def column(x: "<tp: R>", w: "<tp: S(0)>"):
        return F.linear(x, w)

    pairs = (randn(6, 4).detach(), "<tp: S(1)>"), (randn(5, 4).detach(), "<tp: S(1)>")
    order = events(agrees(row, TP, *pairs, overlap_chunks=3)[1], "linear|start|finish|all_reduce")
    assert order == ["linear", "start"] * 3 + ["finish"] * 3
    pairs = (randn(6, 4).detach(), "<tp: S(0)>"), (randn(5, 4).detach(), "<tp: S(0)>")
    order = events(agrees(column, TP, *pairs, overlap_chunks=3)[1], "linear|start|finish|all_gather")
    assert order == ["start"] * 3 + ["finish", "linear"] * 3


def test_the_gradient_of_an_argument_is_reduced_beside_the_weights():
    def column(x: "<tp: R>", w):
        return F.linear(x, w)

    _, plan = agrees(column, TP, (randn(3, 512), "<tp: I>"), (randn(512, 512), "<tp: S(0)>"))
    assert products_beside_each_backward_collective(plan) == [1]


SIZES = {
    "even": {},
    "rows that the chunks do not divide": {"leading": (3, 20)},
    "fewer rows than chunks": {"leading": (1, 8)},
    "uneven rows": {"leading": (2, 7)},
    "a rank without rows": {"leading": (2, 3)},
    "no rows": {"leading": (0, 8)},
    "a rank without weights": {"hidden": 3},
    "frozen matrices": {"frozen": (1, 3)},
    "one frozen matrix": {"frozen": (0, 1, 2)},
}


def in_every_size(kind, residual):
    mesh = getattr(sl.Mesh, kind)({"tp": 4})
    for sizes in SIZES.values():
        step(blocks, *block_inputs(mesh, residual, **sizes), overlap_chunks=3)
    plan = step(blocks, *block_inputs(mesh, residual, (1, 4), width=512, hidden=1024), tolerance=1e-8)
    assert len(events(plan, "deferred")) == 4
    step(blocks, *block_inputs(mesh, residual), overlap_chunks=3, regather_activations=True)
    plan = step(checkpointed, *block_inputs(mesh, residual), overlap_chunks=3)
    assert sum(c.reason.startswith("checkpoint repeats") for c in plan.collectives) >= 6
    plan = step(selectively_checkpointed, *block_inputs(mesh, residual), overlap_chunks=3)
    assert len(re.findall(r"deferred_linear\(.*slot=", plan.code)) == 12


@pytest.fixture(params=["simulated", pytest.param("distributed", marks=pytest.mark.real_ranks)])
def on_either(request):
    """Runs `check(kind of mesh, ...)` on the simulator, or on four real ranks."""
    if request.param == "simulated":
        return lambda check, *args: check("simulated", *args)
    return lambda check, *args: request.getfixturevalue("ranks").run(check, "distributed", *args)


@EITHER_STYLE
def test_a_step_equals_one_device_and_its_plan(on_either, residual):
    on_either(in_every_size, residual)


def asked_in_parts(kind, residual):
    whole, args = block_inputs(getattr(sl.Mesh, kind)({"tp": 4}), residual)
    loss = sl.shard_fn(lambda *inputs: blocks(*inputs).square().sum(), overlap_chunks=2)(*args)
    expected = blocks(*whole).square().sum()
    for wanted in ([0], [2], [9, 4], [0, 7]):
        ours, theirs = (
            torch.autograd.grad(result, [leaves(inputs)[index] for index in wanted], retain_graph=True)
            for result, inputs in ((loss, args), (expected, whole))
        )
        assert_same(ours, theirs)
    for result in (loss, expected):
        result.backward(retain_graph=True)
        (3 * result).backward()
    assert_same([x.grad for x in leaves(args)], [x.grad for x in leaves(whole)])


@EITHER_STYLE
def test_gradients_can_be_asked_for_in_parts_and_again(on_either, residual):
    on_either(asked_in_parts, residual)


def with_ragged_batches(kind, residual, stored):
    mesh = getattr(sl.Mesh, kind)({"dp": 2, "tp": 2})
    types = [f"{type[:-1]}, dp: {stored}>" for type in WEIGHT_TYPES]
    (_, whole), (_, layers) = block_inputs(mesh, "<>", types=types)
    # The second replica has too few rows to cut, so it runs other collectives over tp than the first.
    pieces = [randn(2, 8, 4).detach(), randn(1, 1, 4).detach()]
    x = sl.from_local(
        [pieces[r // 2] for r in range(4)] if kind == "simulated" else pieces[mesh.rank // 2], "<dp: V>", mesh
    )

    @sl.shard_fn(overlap_chunks=4, bucket_mb=0)
    def loss(x, layers: "<dp: R>") -> "<dp: V>":
        return blocks(sl.reshard(x, residual), layers).square().sum()

    loss(x, layers).backward()
    sum(blocks(piece, whole).square().sum() for piece in pieces).backward()
    assert_same([w.grad for layer in layers for w in layer], [w.grad for layer in whole for w in layer])
    return loss.plan(x, layers).code


@EITHER_STYLE
@pytest.mark.parametrize("stored", ["I", "S(0)"])
def test_replicas_with_ragged_batches_may_cut_them_differently(on_either, residual, stored):
    code = on_either(with_ragged_batches, residual, stored)
    assert "cut_rows" in str(code) and "weight_gradient" in str(code)


@EITHER_STYLE
def test_under_autocast_the_chunks_travel_as_bfloat16(residual):
    def mixed(x, layers):
        with torch.autocast(x.device.type, torch.bfloat16):
            return blocks(x.float(), [[w.float() for w in weights] for weights in layers]).double()

    def errors(**options):
        whole, args = block_inputs(sl.Mesh.simulated({"tp": 2}), residual)
        fn = sl.shard_fn(lambda *inputs: mixed(*inputs).square().sum(), **options)
        fn(*args).backward()
        blocks(*whole).square().sum().backward()
        found = [(a.grad.full() - b.grad).norm() / b.grad.norm() for a, b in zip(leaves(args), leaves(whole))]
        return max(found), fn.plan(*args)

    (plain_error, plain), (error, plan) = errors(), errors(overlap_chunks=2)
    assert error < 2 * plain_error
    assert sum(c.bytes for c in plan.collectives) == sum(c.bytes for c in plain.collectives)
    assert len(plan.collectives) >= len(plain.collectives) + 4


def conv1d(x, w, b):
    """How GPT-2 writes a linear layer."""
    return torch.addmm(b, x.view(-1, x.shape[-1]), w).view(*x.shape[:-1], -1)


PRODUCTS = {
    "transposed": lambda x, w, b: x @ w.T + b,
    "mm": lambda x, w, b: torch.mm(x.flatten(0, 1), w.T.contiguous()).view(*x.shape[:-1], -1) + b,
    "addmm": lambda x, w, b: conv1d(x, w.T, b),
}


@EITHER_STYLE
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_other_ways_to_write_a_layer_are_cut_and_deferred_too(residual, product):
    def spelled_out(x, layers):
        for gain, up, up_bias, down, down_bias in layers:
            h = sl.reshard(x * (x.pow(2).mean(2, keepdim=True) + 0.1).rsqrt() * gain, "<tp: R>")
            x = x + product(product(h, up, up_bias).tanh(), down, down_bias)
        return x

    plan = step(spelled_out, *block_inputs(TP, residual), overlap_chunks=2)
    assert events(plan, "cut|join") == ["cut", "join"]
    assert len(events(plan, "deferred")) == 8


def test_a_second_derivative_is_right_where_no_collective_lies_on_its_way():
    def local(x: "<tp: R>", up, down) -> "<tp: P>":
        return F.linear(F.linear(x, up).tanh(), down)

    whole = randn(4, 3), randn(4, 3, seed=1), randn(3, 4)
    args = sl.shard(whole, ("<tp: I>", "<tp: S(0)>", "<tp: S(1)>"), sl.Mesh.simulated({"tp": 2}))
    fn, cotangent = sl.shard_fn(local, overlap_chunks=2), randn(4, 3, seed=5).detach()
    assert "weight_gradient" in fn.plan(*args).code

    def second(results, weights):
        first = torch.autograd.grad(results, weights, [cotangent] * len(results), create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), weights)

    ours = second(fn(*args).shards, [*args[1].shards, *args[2].shards])
    torch.testing.assert_close((torch.cat(ours[:2]), torch.cat(ours[2:], 1)), second([local(*whole)], whole[1:]))
    with pytest.raises(sl.ShardTypeError, match="Double backward"):
        torch.autograd.grad(fn(*args).shards, args[0].shards, [cotangent] * 2, create_graph=True)


def test_no_product_is_postponed_past_a_kernel_that_writes_into_its_gradient():
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient.mul_(2)

    def branches(x: "<tp: R>", first, second):
        doubled = Doubles.apply(F.linear(x, first))
        return (doubled + F.linear(x, second)).sin()

    weights = [(randn(1024, 256, seed=seed), "<tp: S(0)>") for seed in range(2)]
    _, plan = agrees(branches, TP, (randn(2, 256), "<tp: I>"), *weights)
    assert events(plan, "deferred|linear") == ["deferred", "linear"]


@pytest.mark.parametrize("bad", [0, 2.0, True, "4"])
def test_a_bad_number_of_chunks_is_named(bad):
    with pytest.raises(sl.ShardTypeError, match="overlap_chunks must be a whole number"):
        sl.shard_fn(blocks, overlap_chunks=bad)


def test_a_compiled_step_in_chunks_equals_one_device_and_its_plan():
    # Inductor would take many seconds more, and sees only ordinary ops.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        plan = step(blocks, *block_inputs(TP, "<tp: S(1)>"), overlap_chunks=2, compile=True)
    assert len(events(plan, "deferred")) == 8


@EITHER_STYLE
def test_a_trace_with_symbolic_sizes_sends_what_a_static_one_would(residual):
    def loss(x, layers):
        for _, up, _, down, _ in layers:
            x = x + F.linear(F.linear(sl.reshard(x, "<tp: R>"), up).tanh(), down)
        return x.square().sum()

    fn = sl.shard_fn(loss, overlap_chunks=3)
    for length in (12, 14, 22, 4, 13):
        whole, args = block_inputs(TP, residual, (2, length), frozen=(0, 2, 4))
        with sl.record() as log:
            fn(*args).backward()
        loss(*whole).backward()
        assert_same([x.grad for x in leaves(args)], [x.grad for x in leaves(whole)])
        static = sl.shard_fn(loss, overlap_chunks=3).plan(*args)
        assert [(c.kind, c.bytes) for c in log.collectives] == [(c.kind, c.bytes) for c in static.collectives]

"""`compile=True` gives Inductor one graph, which makes the plan's calls and has the values of one device."""

import gc
import sys

import attrs
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang.codegen.opaque_calls import OpaqueCalls
from shardlang.codegen.torch_compile import MOST_STRIDES
from shardlang.examples import llama
from tests.passes.test_unalias import Scaled
from tests.reference import agrees, randn
from tests.stacks import assert_same_gradients, stack, stack_inputs, step_as_planned

DP = sl.Mesh.simulated({"dp": 2})


def assert_one_graph():
    assert counters["stats"]["unique_graphs"] == counters["aot_autograd"]["ok"] == 1 and not counters["graph_break"]
    # The stand-in for CUDA stops before Inductor.
    assert counters["inductor"] or "tests.cuda.stand_in.installed" in sys.modules


def train_llama():
    config = attrs.evolve(llama.Config(vocab=16, width=16, hidden=8, layers=1, heads=2, kv_heads=2))
    mesh, whole = sl.Mesh.distributed({"dp": 2, "tp": 2}), llama.init(config, dtype=torch.float64)
    tokens = torch.randint(config.vocab, (2, 4), generator=torch.Generator().manual_seed(0))
    args = sl.shard((whole, tokens), (llama.storage_types(config), llama.BATCH), mesh)
    fn = sl.shard_fn(lambda params, tokens: llama.loss(params, tokens, tokens, config), compile=True, bucket_mb=0.002)
    counters.clear()
    for _ in range(2):
        step_as_planned(fn, *args)
        llama.loss(whole, tokens, tokens, config).backward()
    assert_one_graph()
    gradients = {name: weight.grad.full() for name, weight in llama.named(args[0]).items()}
    torch.testing.assert_close(gradients, {name: weight.grad for name, weight in llama.named(whole).items()})


def test_a_fully_sharded_llama_is_one_graph_on_real_ranks(ranks):
    ranks.run(train_llama, timeout=600)


def train_with_an_empty_shard():
    whole, args = stack_inputs(sl.Mesh.distributed({"dp": 4}), layers=3, rows=3, width=6)
    counters.clear()
    step_as_planned(sl.shard_fn(stack, compile=True, bucket_mb=0), *args)
    assert_one_graph()
    stack(*whole).backward()
    assert_same_gradients(args, whole)


def test_a_rank_with_nothing_to_compute_still_makes_every_call(ranks):
    ranks.run(train_with_an_empty_shard, timeout=600)


class Clamped(torch.autograd.Function):
    """Its backward reads a value, which no compiler could trace."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / max(1.0, gradient.abs().max().item())


def test_checkpoints_and_custom_functions_are_part_of_the_one_graph():
    def block(x, w: "<dp: R>"):
        return Clamped.apply(checkpoint(lambda x: F.linear(x, w).sum(0).sin(), x, use_reentrant=False)) * 9

    counters.clear()
    agrees(block, DP, (randn(4, 6), "<dp: S(0)>"), (randn(5, 6), "<dp: S(0)>"), compile=True)
    assert_one_graph()


def test_a_kernel_may_keep_what_it_returns_and_write_into_what_it_saved():
    table = torch.arange(4.0, dtype=torch.float64)

    class Table(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return table

    def block(x):
        return (Table.apply(x.detach()) + Scaled.apply(x, torch.arange(4.0, dtype=x.dtype))).neg()

    agrees(block, DP, (randn(4), "<dp: I>"), compile=True)
    assert table.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("rng", ["local", "whole"])
def test_dropout_draws_the_numbers_that_it_draws_uncompiled(rng):
    def two_calls(compile):
        mesh = sl.Mesh.simulated({"dp": 2})
        fn, x = sl.shard_fn(lambda x: F.dropout(x), compile=compile, rng=rng), sl.shard(randn(8, 8), "dp: S(0)", mesh)
        first = fn(x).full()
        # Offloading keeps only a copy of what is saved.
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            results = torch.stack([first, fn(x).full()])
        results.square().sum().backward()
        return results, x.grad.full()

    torch.testing.assert_close(two_calls(True), two_calls(False))


def test_weights_are_freed_after_a_compiled_forward():
    def saved_shapes(**options):
        _, args = stack_inputs(DP, layers=2, rows=6)
        fn, shapes = sl.shard_fn(stack, compile=True, **options), set()
        fn.plan(*args)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (shapes.add(t.shape), t.detach())[1], lambda t: t):
            fn(*args)
        return shapes

    assert (8, 8) not in saved_shapes() and (8, 8) in saved_shapes(regather_weights=False)


def test_a_module_can_be_compiled():
    module, x = torch.nn.Linear(4, 6).double(), randn(3, 4)
    expected = module(x)
    counters.clear()
    result = sl.shard_module(module, {"weight": "<dp: S(0)>"}, mesh=DP, compile=True)(x)
    assert_one_graph()
    torch.testing.assert_close(result.full(), expected)


def through_views(x, w, bias):
    """Backward reads views of `x`, of `w` and of the result, and does not read `bias`."""
    return (F.linear(x, w[:2]) + bias).flatten().exp().view(-1, 3, 2)


def write_before_backward(mesh, compile):
    fn, outcomes = sl.shard_fn(through_views, compile=compile), {}
    for written in ("x", "w", "bias", "result"):
        whole = {"x": randn(4, 3, 6), "w": randn(4, 6), "bias": randn(2)}
        values = sl.shard(whole, {"x": "<dp: S(0)>", "w": "<dp: I>", "bias": "<dp: I>"}, mesh)
        values["result"] = fn(**values)
        with torch.no_grad():
            for shard in values[written].shards:
                shard.mul_(2)
        try:
            values["result"].full().sum().backward()
        except RuntimeError as error:
            assert "inplace" in str(error)
            outcomes[written] = "raises"
        else:
            (expected,) = torch.autograd.grad(through_views(**whole).sum(), whole["w"])
            torch.testing.assert_close(values["w"].grad.full(), expected)
            outcomes[written] = "right"
    return outcomes


def test_a_write_between_forward_and_backward_raises_if_backward_reads_the_tensor():
    expected = {"x": "raises", "w": "raises", "bias": "right", "result": "raises"}
    assert write_before_backward(DP, compile=False) == write_before_backward(DP, compile=True) == expected


def write_before_backward_on_a_rank():
    return write_before_backward(sl.Mesh.distributed({"dp": 4}), compile=True)


def test_every_real_rank_raises_after_a_write_between_forward_and_backward(ranks):
    outcomes = ranks.run(write_before_backward_on_a_rank, timeout=600)
    assert [outcome["w"] for outcome in outcomes] == ["raises"] * 4


def test_one_shape_may_come_with_any_number_of_strides():
    fn, mesh = sl.shard_fn(lambda x, w: x @ w, compile=True), sl.Mesh.simulated({"dp": 1})
    counters.clear()
    for width in [*range(3, 14), 3, 13]:
        wide, w = randn(2, width).detach(), randn(3, 1).detach()
        x = sl.Sharded(mesh, sl.shard(wide[:, :3], "<dp: S(0)>", mesh).spec, (wide[:, :3],))
        torch.testing.assert_close(fn(x, w).full(), wide[:, :3] @ w)
    assert counters["stats"]["unique_graphs"] == MOST_STRIDES


def test_a_forgotten_program_serves_its_last_backward_and_is_then_freed():
    def step():
        class Doubled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

            @staticmethod
            def backward(ctx, gradient):
                return gradient * 2

        x = sl.shard(randn(4), "<dp: I>", DP)
        result = sl.shard_fn(lambda x: Doubled.apply(x), compile=True)(x).full()
        gc.collect()
        result.sum().backward()
        assert x.grad.full().tolist() == [2] * 4

    def graphs_and_programs():
        # One collection frees a program, and the next what the compiler had kept for it.
        gc.collect(), gc.collect()
        kinds = torch.fx.GraphModule, OpaqueCalls
        return [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]

    step()
    before = graphs_and_programs()
    step()
    assert [thing for thing in graphs_and_programs() if thing not in before] == []

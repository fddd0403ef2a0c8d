"""`remat=` and selective checkpoints: the same gradients, with what the policy says run once."""

import collections
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import shardlang as sl
from tests.benchmarks import harness
from tests.memory import peak_memory
from tests.modules.models import (
    INPUTS,
    MLP,
    TENSOR_PARALLEL,
    assert_same_weights,
    batch,
    build,
    grid,
    llama,
    mlp,
    pair,
    step_both,
    traces,
)
from tests.reference import agrees, kinds, randn

aten = torch.ops.aten
TP = sl.Mesh.simulated({"tp": 2})
SEQUENCE_PARALLEL = TENSOR_PARALLEL[llama] | {"model.layers.*": "<tp: S(1)> -> <tp: S(1)>"}


def traffic(collectives):
    return collections.Counter((c.phase, c.kind, c.axes, c.bytes) for c in collectives)


def repeated(plan):
    return [c.kind for c in plan.collectives if c.reason.startswith("checkpoint repeats")]


def llama_is_right(mesh, policy):
    reference, model = pair(llama, SEQUENCE_PARALLEL, INPUTS, "dp", grid(mesh), remat={"model.layers.*": policy})
    # Three tokens leave the ranks with uneven parts of the sequence.
    arguments = {**batch(model, length=3), "use_cache": False}
    with sl.record() as log:
        for module in (reference, model):
            module(**arguments).loss.backward()
    plan = sl.plan(model, **arguments)
    assert traffic(log.collectives) == traffic(plan.collectives)
    # Four for each layer, and the sum of the embeddings as they enter the first.
    assert len(repeated(plan)) == (9 if policy == "full" else 0)
    assert_same_weights(model, reference, 2e-6)


def test_a_selective_llama_has_one_devices_gradients_and_repeats_no_collective(on_four):
    on_four(llama_is_right, "selective")


def test_a_full_checkpoint_repeats_the_collectives_that_its_plan_lists():
    llama_is_right(sl.Mesh.simulated({"dp": 4}), "full")


def test_one_trace_serves_every_length_and_a_read_is_not_repeated():
    class Branches(nn.Sequential):
        def forward(self, x, reads=False):
            y = super().forward(x)
            return (y.sin() if reads and y.sum() > 0 else y.cos()).sum()

    reference, model = pair(lambda: Branches(*mlp()), MLP, mesh=TP, remat={"": [aten.addmm.default]})
    with traces() as traced, sl.record() as log:
        for rows in (3, 5, 7, 11):
            step_both(model, reference, lambda module, rows=rows: module(randn(rows, 6).detach()))
        assert len(traced) == 2
        step_both(model, reference, lambda module: module(randn(3, 6).detach(), reads=True))
    assert repeated(log) == []


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op] += 1
        return op(*args, **(kwargs or {}))


def every_other_product():
    seen = collections.Counter()

    def policy(context, op, *args, **kwargs):
        seen[context.is_recompute, op] += 1
        return op is aten.mm.default and seen[context.is_recompute, op] % 2 == 0

    return policy


def nothing_at_all(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_RECOMPUTE


def products_only(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is aten.mm.default else CheckpointPolicy.MUST_RECOMPUTE


@pytest.mark.parametrize(
    ("make_policy", "products", "collectives"),
    [
        (list, 2, []),
        (lambda: [aten.mm.default], 0, []),
        (every_other_product, 1, []),
        (lambda: nothing_at_all, 2, ["all_reduce"]),
        (lambda: products_only, 0, ["all_reduce"]),
    ],
)
def test_a_users_policy_decides_what_runs_again(make_policy, products, collectives):
    def block(x, up, down):
        return F.linear(F.linear(x, up).tanh(), down).sin()

    def function(*args):
        return checkpoint(
            block, *args, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(make_policy())
        )

    pairs = (randn(2, 3, 4), "<>"), (randn(6, 4), "<tp: S(0)>"), (randn(4, 6), "<tp: S(1)>")
    _, plan = agrees(function, TP, *pairs)
    assert repeated(plan) == collectives and plan.flops == (6 + products) * 2 * 6 * 4 * 3
    result = sl.shard_fn(function)(*(sl.shard(x, type, TP) for x, type in pairs)).full().sum()
    for retain_graph in (True, False):
        with Kernels() as kernels:
            result.backward(retain_graph=retain_graph)
        assert kernels.counts[aten.mm.default] == 2 * (4 + products)


def test_any_op_can_be_kept_and_dropout_draws_the_same_again():
    def make():
        return nn.Sequential(nn.Linear(6, 9), nn.Dropout(), nn.LayerNorm(9), nn.Dropout(), nn.Linear(9, 6))

    mesh, found = sl.Mesh.simulated({"dp": 4}), []
    for policy in (None, "selective", CheckpointPolicy.MUST_SAVE, [aten.native_layer_norm.default]):
        model = sl.parallelize(build(make), None, {"input": "<dp: S(0)>"}, "dp", mesh, remat={"": policy})
        mesh.manual_seed(0)
        # The last rank has no rows.
        model(randn(3, 6).detach()).full().square().sum().backward()
        found.append([p.grad.full() for p in model.parameters()])
    torch.testing.assert_close(found[1:], found[:1] * 3)


@functools.cache
def measured_and_estimated(policy):
    with harness.fake_ranks(2):
        made = llama(hidden_size=64, intermediate_size=256, num_hidden_layers=3)
        mesh, remat = sl.Mesh.distributed({"tp": 2}), {"model.layers.*": policy}
        model = sl.parallelize(made, TENSOR_PARALLEL[llama], mesh=mesh, remat=remat)
        ids = batch(model, 8, 64)["labels"].clamp(0)
        arguments = {"input_ids": ids, "labels": ids, "use_cache": False}
        plan = sl.plan(model, **arguments)
        return peak_memory(lambda: model.zero_grad() or model(**arguments).loss.backward()), plan.peak_bytes


def test_the_plans_peak_is_within_a_tenth_of_what_a_step_holds():
    (full, selective, none), estimates = zip(*map(measured_and_estimated, ("full", "selective", None)))
    assert estimates == pytest.approx((full, selective, none), rel=0.1)
    assert full < 0.8 * selective and selective < 0.8 * none


def test_selective_sends_what_no_checkpoint_does_even_with_weights_kept_or_activations_freed():
    def planned(policy, **options):
        mesh, remat = sl.Mesh.abstract({"dp": 2, "tp": 2}), {"model.layers.*": policy}
        model = sl.parallelize(
            llama(num_hidden_layers=1), SEQUENCE_PARALLEL, INPUTS, "dp", mesh, remat=remat, bucket_mb=0, **options
        )
        return sl.plan(model, **batch(model), use_cache=False)

    for options in ({}, {"regather_weights": False}, {"regather_activations": True}):
        assert traffic(planned("selective", **options).collectives) == traffic(planned(None, **options).collectives)


def test_the_last_match_wins_and_copies_and_direct_calls_keep_their_checkpoints():
    made = nn.Sequential(*(nn.Sequential(*mlp(), nn.Tanh()) for _ in range(3)))
    types = {f"*.{name}": type for name, type in MLP.items()}
    model, x = sl.parallelize(made, types, mesh=TP, remat={"*": "full", "1": None}), torch.ones(2, 6)
    assert len(repeated(sl.plan(model, x))) == len(repeated(sl.plan(copy.deepcopy(model), x))) == 2
    assert [kinds(sl.plan(layer, x), "backward") for layer in model] == [["all_reduce"], [], ["all_reduce"]]


@pytest.mark.parametrize(
    ("remat", "message"),
    [
        ({"layer.*": "full"}, "'layer.\\*' in remat matches no submodule"),
        ({"0.weight": "full"}, "matches no submodule"),
        ("full", "must be a dict"),
        ({"0": "some"}, "the policy 'some'"),
        ({"0": [aten.mm]}, "aten.mm.default"),
        ({"0": lambda *args, **kwargs: "save"}, "must return a CheckpointPolicy"),
    ],
)
def test_a_bad_remat_is_refused(remat, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.parallelize(mlp(), mesh=TP, remat=remat)(torch.ones(2, 6))

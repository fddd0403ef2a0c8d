"""`accumulate`: the gradients of the plain loop, summed once, and a plan that lists what the step sends."""

import collections

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.benchmarks import harness
from tests.memory import peak_memory
from tests.modules.models import INPUTS, MLP, TENSOR_PARALLEL, assert_same_weights, batch, llama, mlp, pair, whole
from tests.reference import randn

DP = sl.Mesh.simulated({"dp": 2})
ROWS = {"input": "<dp: S(0)>"}


def traffic(collectives):
    return [(c.phase, c.kind, c.axes, c.bytes) for c in collectives]


def runs_as_planned(mesh, reference, model, loss, batches, tolerance=1e-10):
    """Returns the plan, once the step has matched it and one device."""
    step = sl.accumulate(lambda each: loss(model, each))
    with sl.record() as log:
        plan = step.plan(batches)
    assert log.collectives == [] and all(p.grad is None for p in model.parameters())
    with sl.record() as log:
        results = step(iter(batches))
    # The simulator runs a collective when it is waited for, so only real ranks keep the order.
    order = list if mesh.backend.kind == "distributed" else collections.Counter
    assert order(traffic(log.collectives)) == order(traffic(plan.collectives))
    expected = [loss(reference, each) for each in batches]
    sum(expected).backward()
    assert all(type(result) is torch.Tensor and not result.requires_grad for result in results)
    torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance)
    assert all(p.grad.type == p.type for p in model.parameters())
    assert_same_weights(model, reference, tolerance)
    return plan


def llama_step():
    mesh = sl.Mesh.distributed({"dp": 2, "tp": 2})
    reference, model = pair(llama, TENSOR_PARALLEL[llama], INPUTS, "dp", mesh, bucket_mb=0.01)
    batches = [batch(model, seed=seed) for seed in range(3)]
    plan = runs_as_planned(mesh, reference, model, lambda module, each: module(**each).loss / 3, batches, 2e-6)
    single = sl.plan(model, **batches[0])
    sums = [
        [c for c in traffic(p.collectives) if c[:3] == ("backward", "reduce_scatter", ("dp",))] for p in (plan, single)
    ]
    assert sums[0] == sums[1] and len(sums[0]) > 2 and plan.flops == 3 * single.flops
    # The first bucket leaves while backward still has layers to go through.
    last_activation = max(i for i, c in enumerate(plan.collectives) if c.axes == ("tp",))
    assert traffic(plan.collectives).index(sums[0][0]) < last_activation
    assert "accumulated gradient" in str(plan)


def test_a_llama_sums_its_gradients_once_and_during_the_last_backward(ranks):
    ranks.run(llama_step)


def replicated_shards(mesh):
    def loss(module, x):
        return F.mse_loss(whole(module(module(x))), x)

    mesh = getattr(sl.Mesh, mesh.backend.kind)({"replica": 2, "dp": 2})
    modules = pair(mlp, None, {"input": "<replica: S(0), dp: S(0)>"}, "dp", mesh, bucket_mb=0)
    plan = runs_as_planned(mesh, *modules, loss, [randn(rows, 6).detach() for rows in (4, 7)])
    assert [c.kind for c in plan.collectives if "accumulated" in c.reason].count("all_reduce") == 4


def test_several_calls_and_plain_code_between_them_on_microbatches_of_different_sizes(on_four):
    on_four(replicated_shards)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "interleaved", "zero-bubble"])
def test_without_stages_every_schedule_is_the_plain_loop(schedule):
    weights = [sl.shard(randn(3), "<>", DP) for _ in range(2)]
    fn = sl.shard_fn(lambda x, w: (x * w).sum(), out_types="<dp: P>")
    step = sl.accumulate(lambda index: fn(sl.shard(torch.ones(2, 3), "<dp: S(0)>", DP), weights[index]), schedule)
    with sl.record() as log:
        torch.testing.assert_close(step([0, 0, 1]), [2 * randn(3).sum()] * 3)
    # One sum for each weight, and one for all the losses.
    assert len(log.collectives) == len(step.plan([0, 0, 1]).collectives) == 3
    assert [(str(w.grad.type), w.grad.tolist()) for w in weights] == [("<dp: I>", [4] * 3), ("<dp: I>", [2] * 3)]
    assert step([]) == []


def test_within_no_sync_a_step_and_a_plan_sum_nothing():
    _, model = pair(mlp, None, ROWS, mesh=DP)
    step, batches = sl.accumulate(lambda x: model(x).sum()), [randn(4, 6).detach()] * 2
    with sl.no_sync(), sl.record() as log:
        step(batches)
        plans = step.plan(batches), sl.plan(model, batches[0])
    assert all(c.phase == "forward" for each in (log, *plans) for c in each.collectives)
    assert str(model[0].weight.grad.type) == "<dp: P>"


def test_a_plan_needs_no_ranks_and_leaves_buffers_alone():
    def make():
        return torch.nn.Sequential(*mlp(), torch.nn.BatchNorm1d(6))

    plans = []
    for kind in (sl.Mesh.abstract, sl.Mesh.simulated):
        model = sl.parallelize(make(), MLP, ROWS, "dp", kind({"dp": 2, "tp": 2}))
        plans.append(sl.accumulate(lambda x, model=model: model(x).square().mean()).plan([torch.ones(4, 6)] * 2))
    assert traffic(plans[0].collectives) == traffic(plans[1].collectives) != []
    assert model[3].running_var.tolist() == [1] * 6


@pytest.mark.parametrize("fsdp", [None, "dp"])
def test_the_plans_peak_counts_the_pending_gradients(fsdp):
    with harness.fake_ranks(4):
        layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(16)))
        model = sl.parallelize(layers, None, ROWS, fsdp, sl.Mesh.distributed({"dp": 4}), bucket_mb=0.1)
        step, batches = sl.accumulate(lambda x: model(x).sum()), [torch.ones(64, 128)] * 3
        measured = peak_memory(lambda: model.zero_grad() or step(batches))
        assert step.plan(batches).peak_bytes == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: sl.accumulate(torch.sum, "1f2b"), "schedule must be '1f1b', 'gpipe'"),
        (lambda: sl.accumulate([]), "takes a function"),
        (lambda: sl.accumulate(torch.sum)({"x": 1}), "microbatches in a list"),
        (lambda: sl.accumulate(lambda x: {"loss": x})([1]), "must return a tensor"),
        (lambda: sl.accumulate(torch.sum).plan([]), "batches is empty"),
    ],
)
def test_a_mistake_is_refused(mistake, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        mistake()

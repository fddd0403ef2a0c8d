"""The plan of a pipeline's step: its collectives, its schedule, and the memory of each stage."""

import collections
import itertools
import re

import pytest
import torch
import transformers

import shardlang as sl
from shardlang.planning.pipeline_schedules import orders, timed
from tests.memory import peak_memory
from tests.pipelines.models import SCHEDULES, TENSOR_PARALLEL, on, on_ranks, stack, tokens

ROWS = {"tokens": "<dp: S(0)>", "labels": "<dp: S(0)>"}


def step_of(mesh, schedule="1f1b", depth=4, width=8, **options):
    model = sl.parallelize(stack(depth, width), mesh=mesh, **{"pipeline": "pp", **options})
    return sl.accumulate(lambda batch: model(batch, batch), schedule), model


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("ranks", "each"), [(2, 1), (3, 1), (4, 1), (2, 2), (4, 3)])
def test_every_count_of_microbatches_gets_an_order_that_runs(schedule, ranks, each):
    for count in range(1, 3 * ranks + 2):
        ran = [
            (t.action.kind, t.action.stage, t.action.microbatch)
            for t in timed(orders(schedule, ranks, ranks * each, count))
        ]
        kinds = "FIW" if schedule == "zero-bubble" else "FB"
        assert sorted(ran) == sorted((k, s, m) for k in kinds for s in range(ranks * each) for m in range(count))
        assert all(ran.index((a, s, m)) < ran.index((b, s, m)) for _, s, m in ran for a, b in itertools.pairwise(kinds))


def planned_and_run(mesh):
    step, _ = step_of(on(mesh, {"pp": 2, "dp": 2}), fsdp="dp", inputs=ROWS)
    batches = tokens((2, 4), (4, 6), (2, 4))
    with sl.record() as planning:
        plan = step.plan(batches)
    with sl.record() as log:
        step(batches)
    assert not planning.collectives
    return [[(c.kind, c.axes, c.bytes) for c in each.collectives] for each in (plan, log)]


def test_a_plan_lists_what_one_rank_of_every_stage_runs(ranks):
    (plan, first), _, (_, second), _ = ranks.run(on_ranks, planned_and_run)
    # Both stages join the send of the tied weight, that of its gradient, and the broadcast of the losses.
    together = collections.Counter(plan) - (collections.Counter(first) + collections.Counter(second))
    twice = collections.Counter(first) + collections.Counter(second) - collections.Counter(plan)
    assert not together and sorted(kind for kind, _, _ in twice.elements()) == ["broadcast", "send", "send"]


def test_a_plan_draws_its_schedule_with_the_bubble_and_each_stages_peak():
    mesh, batches = sl.Mesh.abstract({"pp": 4}), tokens(*[(2, 4)] * 8)
    plans = {
        name: step_of(mesh, name, 8, pipeline={"pp": 8} if name == "interleaved" else "pp")[0].plan(batches)
        for name in SCHEDULES
    }
    assert plans["1f1b"].bubble == plans["gpipe"].bubble == pytest.approx(3 / 11)
    assert plans["interleaved"].bubble == pytest.approx(3 / 19) and plans["zero-bubble"].bubble == pytest.approx(3 / 27)
    text = repr(plans["1f1b"])
    assert "1f1b over 4 stages and 8 microbatches: a bubble of 27%" in text
    assert re.search(r"pp=3  \|\.{6}F0B0--F1B1--.*\|  peak \d", text) and text.count("  peak ") == 4
    assert plans["1f1b"]._repr_html_().count("<rect") == 4 * 16
    assert plans["1f1b"].code.count("def Stack_stage") == 4


def peaks(mesh, schedule, count):
    step, model = step_of(on(mesh, {"pp": 4}), schedule, width=32)
    batches = tokens(*[(8, 32)] * count)
    return peak_memory(lambda: (model.zero_grad(), step(batches))), step.plan(batches).stage_peak_bytes[mesh.rank]


def test_under_1f1b_memory_does_not_grow_with_the_microbatches_and_is_as_planned(ranks):
    few, many, gpipe = (ranks.run(on_ranks, peaks, *case) for case in [("1f1b", 8), ("1f1b", 24), ("gpipe", 24)])
    tokens_bytes = 16 * 2 * 8 * 32 * 8 * 2
    assert all(b <= 1.02 * a + tokens_bytes and c > 3 * b for (a, _), (b, _), (c, _) in zip(few, many, gpipe))
    assert all(planned == pytest.approx(measured, rel=0.25) for measured, planned in [*few, *gpipe])


def test_a_simulated_pipeline_has_a_bubble_that_more_microbatches_shrink():
    mesh, cluster = sl.Mesh.abstract({"pp": 4, "tp": 2}), sl.Cluster("H100")
    with torch.device("meta"):
        steps = {name: step_of(mesh, name, 8, 4096, types=TENSOR_PARALLEL)[0] for name in ("1f1b", "zero-bubble")}
    few, many, split = (
        steps[name].plan(tokens(*[(4, 2048)] * count)).simulate(cluster)
        for name, count in [("1f1b", 4), ("1f1b", 16), ("zero-bubble", 16)]
    )
    assert few.time.bubble / few.seconds > 2 * many.time.bubble / many.seconds > 0
    assert many.time.compute == pytest.approx(4 * few.time.compute) and many.peak_bytes == few.peak_bytes
    assert split.seconds < many.seconds and list(many.timeline.lanes) == ["pp=0", "pp=1", "pp=2", "pp=3"]


def test_llama_3_70b_in_a_pipeline_holds_and_sends_what_an_expert_would_write():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, num_hidden_layers=80, vocab_size=128256)
        )
    total, mesh = sum(p.numel() for p in model.parameters()), sl.Mesh.abstract({"pp": 8, "dp": 16, "tp": 8})
    rows = {"input_ids": "<dp: S(0)>", "labels": "<dp: S(0)>"}
    options = {"param_dtype": torch.bfloat16, "remat": {"model.layers.*": "full"}}
    sl.parallelize(model, sl.types_from_tp_plan(model), rows, "dp", mesh, "pp", **options)
    batch = torch.zeros(16, 8192, dtype=torch.int64, device="cpu")
    plan = sl.accumulate(lambda x: model(x, labels=x, use_cache=False).loss).plan([batch] * 16)
    sends = [c.bytes for c in plan.collectives if c.kind == "send"]
    assert sends == [8192 * 8192 * 2] * (2 * 7 * 16)
    # Each weight is gathered once in bfloat16, and its gradient summed once.
    used = total / 8
    assert sum(c.bytes for c in plan.collectives if c.axes == ("dp",)) == pytest.approx(
        2 * 2 * used * 15 / 16, rel=0.01
    )
    assert plan.redundancy == pytest.approx(1, abs=0.01) and plan.peak_bytes < 32 * 2**30

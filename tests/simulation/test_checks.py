"""The calibration and the two checks of docs/simulation.md work. Nothing here depends on how long anything takes."""

import itertools
from unittest import mock

import pytest
import torch

from shardlang.simulation import calibration
from shardlang.simulation.cluster import Cluster
from tests.benchmarks import harness
from tests.benchmarks.link import Link
from tests.memory import peak_memory
from tests.simulation import machine, published
from tests.simulation.__main__ import PAGE, with_table

EAGER = [name for name, layout in machine.LAYOUTS.items() if not layout.options.get("compile")]
RUNS = (
    "model,layers,hidden,heads,kv_heads,ffn,vocab,tied,gpus,dp,tp,pp,cp,micro_batch,grad_accum,seq_len,"
    "activation_checkpointing,precision,compile,memory_per_gpu,tokens_s_gpu\n"
    "small,2,64,4,2,128,256,0,8,8,1,1,1,2,1,32,selective (per op),bf16,1,1.0,1000\n"
    "eight bits,2,64,4,2,128,256,0,8,8,1,1,1,2,1,32,full,float8 linears,1,1.0,1000\n"
)


def measured(**options):
    with mock.patch.dict(calibration._SIZES, cpu=calibration._Sizes(16, 16, 8, 16, 1000, 1)):
        return Cluster.measure("cpu", **options)


def test_calibration_finds_the_figures_of_a_link_and_leaves_the_random_stream_alone():
    ticks, state = itertools.count(), torch.get_rng_state()
    link = Link("cpu", rate=1e3, latency=2.0)
    steady = mock.patch("time.process_time", lambda: next(ticks) * 1e-6)
    with harness.fake_ranks(4), link.installed(), torch.no_grad(), steady:
        cluster = measured(clock=link.now)
    assert (cluster.node_bandwidth, cluster.latency) == pytest.approx((1e3, 2.0), rel=0.01)
    assert (cluster.gpus, cluster.network_bandwidth) == (4, None) and torch.equal(torch.get_rng_state(), state)


def test_real_ranks_measure_both_links_and_agree(ranks):
    clusters = ranks.run(measured, gpus_per_node=2)
    assert len(set(clusters)) == 1 and (cluster := clusters[0]) == eval(repr(cluster))
    assert (cluster.nodes, cluster.gpus_per_node) == (2, 2) and cluster.node_bandwidth and cluster.network_bandwidth


@pytest.mark.parametrize("name", EAGER[-7:])
def test_the_simulated_peak_is_within_a_tenth_of_a_real_steps(name):
    layout = machine.LAYOUTS[name]
    layout = layout.but(width=64, layers=2, length=32, vocab=layout.vocab // 8)
    with harness.fake_ranks(machine.RANKS):
        step, plan, _ = machine.step_and_plan(layout)
        simulated = plan.simulate(Cluster("H100"), "adam" if layout.adam else None)
        assert simulated.peak_bytes == pytest.approx(peak_memory(step), rel=0.1)


def test_the_published_check_has_a_row_for_each_run_without_float8(tmp_path):
    (tmp_path / "runs.csv").write_text(RUNS)
    table = published.table(tmp_path / "runs.csv")
    assert [line.split(" | ")[0] for line in table.splitlines()[2:]] == ["| small"]
    page = PAGE.read_text("utf-8")
    rewritten = with_table(with_table(page, "published", table), "machine", "| nothing |")
    assert table in rewritten and "| tensor parallel" in page and "| tensor parallel" not in rewritten
